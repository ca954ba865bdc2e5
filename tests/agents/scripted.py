"""Real templates with a real tokenizer, and a script that stands for the model."""

import asyncio
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from verl_lite.config.schema import Config
from verl_lite.rollout.interface import Completion

CHATML = (
    "<|im_end|> <|endoftext|>",
    "<|im_start|>",
    "<tool_call> </tool_call> <tool_response> </tool_response> <think>",
)
# For each template: its stop tokens, its other special tokens, and added tokens that are not special.
FAMILIES = {
    **dict.fromkeys(("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "smollm2"), CHATML),
    "llama3_1": ("<|eot_id|> <|eom_id|>", "<|start_header_id|> <|end_header_id|> <|python_tag|>", ""),
    "phi3": ("<|end|> <|endoftext|>", "<|user|> <|assistant|>", ""),
    "glm4_7": ("<|user|> <|observation|>", "<|assistant|> <|system|> [gMASK] <sop>", CHATML[2]),
    "gemma3": ("<end_of_turn> <eos>", "<start_of_turn>", ""),
    "glm4moe": ("<|user|> <|observation|>", "<|assistant|> <|system|> [gMASK] <sop>", CHATML[2]),
    "gptoss": ("<|return|> <|call|>", "<|start|> <|end|> <|channel|> <|message|> <|constrain|>", ""),
    "mistral_medium_3_5": ("</s>", "[INST] [/INST] [TOOL_CALLS] [ARGS] [TOOL_RESULTS] [THINK] [/THINK]", ""),
    "olmo3_instruct_training": ("<|im_end|>", "<|im_start|>", "<function_calls> </function_calls>"),
    "lfm2_v2": ("<|im_end|>", "<|im_start|> <|tool_call_start|> <|tool_call_end|>", ""),
    "gemma4_v5": (
        "<turn|> <|tool_response> <eos>",
        '<|turn> <|tool_call> <tool_call|> <|"|> <|channel> <channel|>',
        "",
    ),
}


TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")


@cache
def tokenizer_of(family):
    """A byte-level BPE that has learned the template's own text, so that it merges across the edges of messages."""
    template = (TEMPLATES / f"{family}.jinja").read_text()
    stops, special, added = map(str.split, FAMILIES[family])
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    alphabet, lessons = pre_tokenizers.ByteLevel.alphabet(), ["user\n5\n", "\n\nGo on", "assistant\n", "\n\n"] * 9
    trainer = trainers.BpeTrainer(vocab_size=280, initial_alphabet=alphabet, show_progress=False)
    bpe.train_from_iterator(lessons, trainer)
    bpe.add_tokens([AddedToken(token, normalized=False) for token in added])
    bpe.add_special_tokens([*stops, *special])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, chat_template=template, bos_token="<bos>", eos_token=stops[-1]
    )


def config_with(length=4000, template_kwargs=(), **multi_turn):
    data = {
        "max_prompt_length": 4000,
        "max_response_length": length,
        "apply_chat_template_kwargs": dict(template_kwargs),
    }
    return Config(data=data, actor_rollout_ref={"rollout": {"multi_turn": multi_turn}})


def stops_of(family):
    return tuple(tokenizer_of(family).convert_tokens_to_ids(FAMILIES[family][0].split()))


class Script:
    """A turn is text, or a list of pieces that are tokenized apart, or a number of seconds to take."""

    def __init__(self, turns, tokenizer, end_tokens):
        self.remaining = list(turns)
        self.contexts = []
        self.aborted = 0
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens

    async def __call__(self, context, room, stop=()):
        turn = self.remaining.pop(0)
        self.contexts.append(context.tokens.tolist())
        try:
            await asyncio.sleep(turn if isinstance(turn, float) else 0)
        except asyncio.CancelledError:
            self.aborted += 1
            raise
        turn = "waited<|im_end|>" if isinstance(turn, float) else turn
        pieces = turn if isinstance(turn, list) else [turn]
        tokens = np.concatenate(self._tokenizer(pieces, add_special_tokens=False).input_ids)[:room]
        text = self._tokenizer.decode(tokens, skip_special_tokens=True)
        has_stopped = tokens[-1] in self._end_tokens or any(map(text.endswith, stop))
        columns = {"rollout_log_probs": -np.ones(len(tokens)), "rollout_versions": np.zeros(len(tokens), int)}
        return Completion(0, tokens, columns, "stop" if has_stopped else "length"), text
