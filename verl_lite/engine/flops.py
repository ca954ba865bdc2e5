"""The two sides of model FLOPs utilization: what an update must compute, and what the device can."""

import time
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn

from verl_lite.batch import Batch
from verl_lite.batch.partition import rows_by
from verl_lite.engine.layers import layers_of
from verl_lite.engine.traits import head_size

# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first name that the device's own contains counts.
DATA_SHEETS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "H800": 989, "H20": 148,
    "GB200": 2500, "B200": 2250, "A100-": 312, "A100 ": 312, "A800": 312, "L40S": 362,
}  # fmt: skip


class FlopCounter:
    """It counts a group's prompt once and logits for response tokens only, as we compute them, and no recomputation."""

    def __init__(self, model: Any) -> None:
        config, layers = model.config.get_text_config(), layers_of(model)
        self._per_token = sum(_product_flops(layer, config) for layer in layers)
        self._per_response_token = _product_flops(model.get_output_embeddings() or nn.Identity(), config)
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(layers)
        window = getattr(config, "sliding_window", None) or np.inf
        windows = [window if kind == "sliding_attention" else np.inf for kind in kinds if "linear" not in kind]
        self._windows, self._layers_with = np.unique(windows, return_counts=True)
        self._per_pair = (
            12 * config.num_attention_heads * head_size(config) if hasattr(config, "num_attention_heads") else 0
        )

    def of_update(self, batch: Batch) -> float:
        """A forward and a backward pass over these rows."""
        prompts, responses = batch["prompt_ids"].lengths, batch["response_ids"].lengths
        shared = prompts[[rows[0] for rows in rows_by(batch, "prefix")]]
        tokens = shared.sum() + (responses - 1).sum()
        pairs = self._pairs(shared) + self._pairs(prompts + responses - 1) - self._pairs(prompts)
        return (
            float(tokens) * self._per_token + float(responses.sum()) * self._per_response_token + pairs * self._per_pair
        )

    def _pairs(self, lengths: np.ndarray) -> float:
        """The pairs of a query and a key that it sees, in sequences of these lengths, over all layers."""
        seen = np.minimum(lengths[:, None], self._windows)
        return float(((seen * (seen + 1) / 2 + (lengths[:, None] - seen) * seen) * self._layers_with).sum())


def _product_flops(module: nn.Module, config: Any) -> float:
    """For a token, a matrix costs 2 FLOPs a weight in each of three products. A frozen one needs only two."""
    total = 0.0
    for name, weight in module.named_parameters():
        used: float = weight.numel() * (weight.ndim > 1)
        if weight.ndim == 3 and "experts" in name:
            used *= getattr(config, "num_experts_per_tok", len(weight)) / len(weight)
        total += used * (6 if weight.requires_grad else 4)
    return total


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """From the data sheet, or else the rate of the best of a few large products."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    if dtype == torch.bfloat16 and (listed := next((rate for key, rate in DATA_SHEETS.items() if key in name), None)):
        return listed * 1e12
    size, seconds = 8192 if device.type == "cuda" else 768, []
    matrix = torch.linspace(-1, 1, size * size, device=device).sin_().view(size, size).to(dtype)
    for _ in range(4):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
