"""Tiny random vision models with their published chat templates, and what stock transformers makes of them."""

import json
from functools import cache

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests import plain
from tests.agents.scripted import TEMPLATES
from tests.models.families import DELTA_NET, QWEN_VISION, SIGLIP, UNTIED
from tests.runs import ACTOR, MODEL, VARIED
from tests.tiny import SHAPE

QWEN_TOKENS = ["<|im_end|>", "<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
QWEN_IDS = {"vision_start_token_id": 3, "vision_end_token_id": 4, "image_token_id": 5, "video_token_id": 6}
QWEN_PIXELS = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 14,
    "size": {"shortest_edge": 28 * 28, "longest_edge": 112 * 112},
}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}}
QWEN3_VISION = QWEN_VISION | {"depth": 2, "patch_size": 14, "num_position_embeddings": 16}
TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
GEMMA_NAMES = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
# Each has its model type, its template, its special tokens from id 1 on, and the settings of its parts.
FAMILIES = {
    "Qwen2.5-VL": {
        "type": "qwen2_5_vl",
        "template": "qwen2_5_vl",
        "tokens": QWEN_TOKENS,
        "text": MROPE,
        "whole": QWEN_IDS | {"vision_config": QWEN_VISION | {"depth": 2, "fullatt_block_indexes": [1]}},
        "pixels": QWEN_PIXELS,
    },
    "Qwen3-VL": {
        "type": "qwen3_vl",
        "template": "qwen3_vl",
        "tokens": QWEN_TOKENS,
        # The published config says so. transformers takes it for granted, and vLLM does not.
        "text": {"rope_parameters": MROPE["rope_parameters"] | {"mrope_interleaved": True}},
        "whole": QWEN_IDS | {"vision_config": QWEN3_VISION | {"deepstack_visual_indexes": [0]}},
        "pixels": QWEN_PIXELS,
    },
    "Qwen3.5": {
        "type": "qwen3_5",
        "template": "qwen3_5_nothink",
        "tokens": QWEN_TOKENS,
        "text": DELTA_NET,
        "whole": QWEN_IDS | {"vision_config": QWEN3_VISION},
        "pixels": QWEN_PIXELS,
    },
    "Gemma 3": {
        "type": "gemma3",
        "template": "gemma3",
        "tokens": ["<end_of_turn>", "<start_of_turn>", *GEMMA_NAMES.values()],
        "names": GEMMA_NAMES,
        "text": {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]} | UNTIED,
        "whole": {"boi_token_index": 3, "eoi_token_index": 4, "image_token_index": 5, "mm_tokens_per_image": 4}
        | {"vision_config": SIGLIP | {"image_size": 28, "patch_size": 14}},
        "pixels": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 28, "width": 28}},
        "processor": {"image_seq_length": 4},
    },
    "SmolVLM": {
        "type": "idefics3",
        "template": "smolvlm",
        "tokens": [
            "<end_of_utterance>",
            "<|im_start|>",
            "<fake_token_around_image>",
            "<global-img>",
            "<image>",
            *TILES,
        ],
        "text": {"model_type": "llama"},
        "whole": {"image_token_id": 5, "scale_factor": 2, "pad_token_id": 0}
        | {"vision_config": SIGLIP | {"image_size": 28, "patch_size": 7}},
        "pixels": {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 56}}
        | {"max_image_size": {"longest_edge": 28}},
        "processor": {"image_seq_len": 4},
    },
}
PICTURE_TOKEN = 5


def save_vision_model(folder, name):
    family = FAMILIES[name]
    symbols = ["<pad>", *family["tokens"], *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    core.add_special_tokens(["<pad>", *family["tokens"]])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=(TEMPLATES / f"{family['template']}.jinja").read_text(),
        **{"pad_token": "<pad>", "bos_token": "<pad>", "eos_token": symbols[1], **family.get("names", {})},
    ).save_pretrained(folder)

    # Qwen3.5's tokenizer adds a token of its own.
    text = SHAPE | {"vocab_size": len(symbols) + 1, "initializer_range": 0.1, "max_position_embeddings": 2048}
    config = transformers.AutoConfig.for_model(family["type"], text_config=text | family["text"], **family["whole"])
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for weight_name, weight in model.state_dict().items():
        if "multi_modal_projector" in weight_name or "merger.mlp" in weight_name or "merger.linear" in weight_name:
            weight.normal_(std=0.1)  # They start too small for a picture to matter.
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(family["pixels"]))
    (folder / "processor_config.json").write_text(json.dumps(family.get("processor", {})))
    return folder


def noise(seed, size=(84, 56)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)).resize(size)


def save_picture_rows(folder):
    """Rows with one, no and two pictures. The first two differ only in their picture."""
    for seed, size in enumerate([(84, 56), (84, 56), (56, 112), (60, 30)]):
        noise(seed, size).save(folder / f"{seed}.png")
    rows = [
        {"prompt": "<image>What?", "images": ["0.png"]},
        {"prompt": "<image>What?", "images": ["1.png"]},
        {"prompt": "Nothing to see.", "images": []},
        {"prompt": "Is <image> like <image>?", "images": ["2.png", "3.png"]},
    ]
    lines = [json.dumps(row | {"number": number}) + "\n" for number, row in enumerate(rows)]
    (folder / "rows.jsonl").write_text("".join(lines))
    (folder / "reward.py").write_text(
        "import zlib\n\ndef compute_score(response_ids, number):\n"
        "    return {'score': zlib.crc32(str(response_ids).encode()) % 100 / 100, 'number': number}\n"
    )
    return folder / "rows.jsonl"


def picture_overrides(model, rows):
    """One step that leaves its gradient. They follow `Tiny.overrides`."""
    return [
        *VARIED,
        f"{MODEL}.path={model}",
        f"data.train_files={rows}",
        "data.val_files=null",
        "data.train_batch_size=4",
        "data.max_prompt_length=200",
        "data.max_response_length=4",
        "actor_rollout_ref.rollout.n=2",
        f"reward.custom_reward_function.path={rows.with_name('reward.py')}",
        "reward.custom_reward_function.name=compute_score",
        "reward.num_workers=0",
        "trainer.total_training_steps=1",
        "trainer.save_freq=1",
        f"{ACTOR}.optim.clip_grad=1e9",
    ]


@cache
def stock_processor(folder):
    """Qwen's also has one for video, which needs torchvision."""
    kind = transformers.PROCESSOR_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]
    parts = classmethod(lambda _: ["image_processor", "tokenizer"])
    return type(kind.__name__, (kind,), {"get_attributes": parts}).from_pretrained(folder)


def stock_prompt(folder, row, rows_folder):
    """The row's tokens and its pictures, by the processor alone."""
    images = [Image.open(rows_folder / name) for name in row["images"]]
    first, *rest = row["prompt"].split("<image>")
    content = [{"type": "text", "text": first}] * bool(first)
    for text in rest:
        content += [{"type": "image"}, {"type": "text", "text": text}]
    processor = stock_processor(folder)
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return processor(text=[text], images=[images] if images else None, add_special_tokens=False).input_ids[0], images


def stock_log_probs(model, prompt, response, images, sampled=None):
    """The stock forward fails on a picture token that was sampled, so only the embedding sees those."""
    processor = stock_processor(model.name_or_path)
    real = torch.tensor([[*prompt, *response]])
    is_sampled = torch.tensor([False] * len(prompt) + list(sampled or [True] * len(response)))
    tokens = real.masked_fill(is_sampled & (real == PICTURE_TOKEN), 0)
    inputs = {}
    if images:
        processed = processor(text=[processor.image_token * len(images)], images=[images], return_tensors="pt")
        inputs = {name: value for name, value in processed.items() if "pixel" in name or "grid" in name}
        inputs |= {name: (tokens == PICTURE_TOKEN).long() for name in processed if "token_type" in name}
    with model.get_input_embeddings().register_forward_pre_hook(lambda *_: (real,)):
        logits = model(input_ids=tokens, **inputs).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(response)), response]


def stock_gradient(folder, lines, pictures_of):
    """GRPO's at the first update, for each weight that it reaches."""
    model, total = plain.load(folder), 0
    for line, advantage in zip(lines, plain.grpo_advantages(lines), strict=True):
        log_probs = stock_log_probs(
            model, line["prompt_ids"], line["response_ids"], pictures_of(line), plain.sampled(line).tolist()
        )
        total += -advantage * log_probs[plain.sampled(line)].sum()
    gradient = plain.gradient_of(model, total / sum(plain.sampled(line).sum() for line in lines))
    return {name: torch.zeros_like(model.get_parameter(name)) if one is None else one for name, one in gradient.items()}
