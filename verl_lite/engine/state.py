"""Trained weights and AdamW state in `torch.distributed.checkpoint` files, which load on any number of ranks."""

import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

MOMENTS = ("exp_avg", "exp_avg_sq")


def save(weights: dict[str, nn.Parameter], optimizer: torch.optim.Optimizer, folder: Path) -> None:
    dcp.save(_state(weights, optimizer), checkpoint_id=folder)


def load(weights: dict[str, nn.Parameter], optimizer: torch.optim.Optimizer, folder: Path) -> None:
    dcp.load(_state(weights, optimizer), checkpoint_id=folder)


def load_weights_alone(weights: dict[str, nn.Parameter], folder: Path) -> None:
    """Into a whole model, in this process alone."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load({"model": _detached(weights)}, checkpoint_id=folder, no_dist=True)


def allocate_moments(optimizer: torch.optim.Optimizer) -> None:
    """AdamW would wait for its first step, and only the second update would show the real peak of memory."""
    for weight in optimizer.param_groups[0]["params"]:
        if not optimizer.state[weight]:
            moments = {name: torch.zeros_like(weight) for name in MOMENTS}
            optimizer.state[weight].update(moments, step=torch.zeros((), device=weight.device))


def _state(weights: dict[str, nn.Parameter], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The live tensors, so loading fills them in place. These names are part of the checkpoint format."""
    return {"model": _detached(weights), "optimizer": {name: optimizer.state[w] for name, w in weights.items()}}


def _detached(weights: dict[str, nn.Parameter]) -> dict[str, torch.Tensor]:
    return {name: weight.detach() for name, weight in weights.items()}
