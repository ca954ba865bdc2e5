"""FP8 and MXFP4 checkpoints, which transformers dequantizes as it loads them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

FORMATS = {"fp8": "FP8", "mxfp4": "MXFP4"}


def format_of(quantization: dict[str, Any]) -> str:
    """The name of a checkpoint's quantization format. Raises for a format that cannot be trained."""
    method = quantization.get("quant_method") or "bitsandbytes"  # Its older checkpoints name no method.
    if method not in FORMATS:
        raise ValueError(
            f"it is quantized with {method}, and only FP8 and MXFP4 checkpoints can be dequantized for training. "
            "Use the model's bf16 release. To save memory, set actor_rollout_ref.model.lora_rank."
        )
    if method == "fp8" and not find_spec("accelerate"):
        raise ValueError("transformers needs accelerate to read an FP8 checkpoint. Run pip install accelerate.")
    return FORMATS[method]


@contextmanager
def partial_blocks_allowed(quantization: dict[str, Any]) -> Iterator[None]:
    """transformers divides a weight evenly among its scales, but the last block may be short, as in DeepSeek-V3."""
    block = quantization.get("weight_block_size")
    if not block:
        yield
        return
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    dequantize = Fp8Dequantize._dequantize_one

    def in_whole_blocks(operation: Any, weight: Tensor, scales: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        rows, columns = weight.shape[-2:]
        block_counts = (math.ceil(rows / block[0]), math.ceil(columns / block[1]))
        if not weight.is_floating_point() or scales.shape[-2:] != block_counts:
            return dequantize(operation, weight, scales, *args, **kwargs)
        padded = pad(weight.float(), (0, -columns % block[1], 0, -rows % block[0]))
        dequantized = dequantize(operation, padded, scales, *args, **kwargs)
        return dequantized[..., :rows, :columns].contiguous()

    Fp8Dequantize._dequantize_one = in_whole_blocks
    try:
        yield
    finally:
        Fp8Dequantize._dequantize_one = dequantize
