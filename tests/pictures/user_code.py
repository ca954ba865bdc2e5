"""A tool, an environment and agents that show the model pictures."""

import base64
import io

from PIL import Image

import verl_lite


def picture(number):
    return Image.linear_gradient("L").rotate(40 * number).resize((56 + 28 * number, 56)).convert("RGB")


def in_base64(number):
    file = io.BytesIO()
    picture(number).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


@verl_lite.function_tool
def zoom():
    """Look closer."""
    return [picture(1), "Closer, with no <image> or <|image_pad|>.", picture(2)]


@verl_lite.register_tool_parser("always")
def always(text):
    return [{"name": "zoom", "arguments": {}}]


class Gallery:
    def reset(self):
        return ["First", picture(1)]

    def step(self, reply):
        return picture(2), 0.0, False


class Rewrites(Gallery):
    def reset(self, messages):
        return {"prompt": [{"role": "user", "content": ["Think. ", messages[0]["content"], picture(1)]}]}


def on_openai(base_url, api_key, messages):
    import openai

    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    reply = client.chat.completions.create(model="any", messages=messages).choices[0].message.content
    parts = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{in_base64(one)}"}} for one in (1, 2)]
    messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": parts}]
    client.chat.completions.create(model="any", messages=messages)
