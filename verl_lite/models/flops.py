"""The two sides of model FLOPs utilization: what an update must compute, and what the device can."""

import time
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn

from verl_lite.attention.traits import head_size, layer_types
from verl_lite.batch import Batch
from verl_lite.batch.prefix_tree import branches_of
from verl_lite.devices.cpu_products import linear
from verl_lite.models.layers import layers_of

# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first name that the device's own contains counts.
DATA_SHEETS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "H800": 989, "H20": 148,
    "GB200": 2500, "B200": 2250, "A100-": 312, "A100 ": 312, "A800": 312, "L40S": 362,
}  # fmt: skip
# A product of such matrices keeps the whole device busy.
MATRIX_SIDE = {"cpu": 768, "cuda": 8192}


class FlopCounter:
    """Counts an update's FLOPs as we compute them: a shared prefix once, and logits for trained tokens only.

    Recomputation does not count.
    """

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        layers = layers_of(model)
        self._per_token = sum(_product_flops(layer, config) for layer in layers)
        self._per_response_token = _product_flops(model.get_output_embeddings() or nn.Identity(), config)
        self._per_pair = 0
        if hasattr(config, "num_attention_heads"):
            self._per_pair = 12 * config.num_attention_heads * head_size(config)
        windows = _attention_windows(config, len(layers))
        self._windows, self._layers_per_window = np.unique(windows, return_counts=True)

    def of_update(self, batch: Batch) -> float:
        """The FLOPs of a forward and a backward pass over these rows."""
        branches = branches_of(batch)
        starts = np.array([branch.start for branch in branches])
        stops = np.array([branch.stop for branch in branches])
        pairs = self._pairs(stops) - self._pairs(starts)
        targets = batch["loss_mask"].values.sum() if "loss_mask" in batch else batch["response_ids"].lengths.sum()

        layer_flops = float((stops - starts).sum()) * self._per_token
        output_flops = float(targets) * self._per_response_token
        attention_flops = pairs * self._per_pair
        return layer_flops + output_flops + attention_flops

    def _pairs(self, lengths: np.ndarray) -> float:
        """The pairs of a query and a key that it sees, in sequences of these lengths, over all layers."""
        seen = np.minimum(lengths[:, None], self._windows)
        in_first_window = seen * (seen + 1) / 2
        after_first_window = (lengths[:, None] - seen) * seen
        return float(((in_first_window + after_first_window) * self._layers_per_window).sum())


def _attention_windows(config: Any, layers: int) -> list[float]:
    """How far each layer with softmax attention looks back."""
    sliding_window = getattr(config, "sliding_window", None) or np.inf
    windows = []
    for kind in layer_types(config) or ["sliding_attention"] * layers:
        if kind == "sliding_attention":
            windows.append(sliding_window)
        elif "linear" not in kind:
            windows.append(np.inf)
    return windows


def _product_flops(module: nn.Module, config: Any) -> float:
    """For a token, a matrix costs 2 FLOPs a weight in each of three products. A frozen one needs only two."""
    total = 0.0
    for name, weight in module.named_parameters():
        if weight.ndim < 2:
            continue
        used: float = weight.numel()
        if weight.ndim == 3 and "experts" in name:
            used *= getattr(config, "num_experts_per_tok", len(weight)) / len(weight)
        total += used * (6 if weight.requires_grad else 4)
    return total


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """From the data sheet, or else the rate of the best of a few large products."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    if dtype == torch.bfloat16:
        for listed_name, teraflops in DATA_SHEETS.items():
            if listed_name in name:
                return teraflops * 1e12
    return product_rate(device, dtype, repeats=4)


def product_rate(device: torch.device, dtype: torch.dtype, repeats: int) -> float:
    """In FLOP/s, for the fastest of the repeats."""
    size = MATRIX_SIDE[device.type]
    matrix = torch.linspace(-1, 1, size * size, device=device).sin_().view(size, size).to(dtype)
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        linear(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
