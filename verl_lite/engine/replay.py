"""Routing replay: each token goes to the experts that the rollout chose for it, with the trainer's own weights."""

import copy
import inspect
import logging
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from verl_lite.devices.collectives import sum_over_ranks
from verl_lite.devices.compiler import mark_dynamic
from verl_lite.devices.transfer import to_device
from verl_lite.engine.packing import Pack
from verl_lite.engine.padding import PaddedRows

log = logging.getLogger("verl_lite")


class Weighting(NamedTuple):
    """How a router turns its logits into the weights of the experts that it has chosen."""

    is_sigmoid: bool
    is_normalised: bool
    scale: float

    def __call__(self, logits: Tensor, chosen: Tensor) -> Tensor:
        scores = logits.float().sigmoid() if self.is_sigmoid else logits.float().softmax(-1)
        weights = scores.gather(1, chosen)
        if self.is_normalised:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * self.scale


class Replay:
    """A router keeps its layer's choices until the next micro-batch, so a recomputed layer finds them too."""

    def __init__(self, routers: list[Any], weighting: Weighting, device: torch.device) -> None:
        self._routers = routers
        self._device = device
        self._counts = torch.zeros(2, dtype=torch.int64, device=device)  # Tokens replayed, and those that it changed.
        for router in routers:
            router.register_forward_hook(partial(_replace_choice, weighting))

    @classmethod
    def of(cls, routers: list[Any], device: torch.device) -> "Replay | None":
        are_alike = len({(type(router), router.top_k) for router in routers}) == 1
        weighting = _weighting_of(routers[0], device) if are_alike else None
        if weighting is None:
            log.warning("This model's routers weigh their experts in an unknown way, so routing is not replayed.")
            return None
        return cls(routers, weighting, device)

    def prepare(self, inputs: Pack | PaddedRows, routes: list[np.ndarray | None]) -> None:
        """`routes` are each row's [token, layer, choice]. A token that has none, or -1, is routed by the router."""
        unknown = np.full((len(self._routers), self._routers[0].top_k), -1, np.int16)
        by_layer = to_device(inputs.lay_out(routes, unknown).swapaxes(0, 1), self._device, torch.int16)
        for router, replayed in zip(self._routers, by_layer, strict=True):
            router.replayed = replayed.long().contiguous()
            mark_dynamic([router.replayed], dimension=0)

    def count(self, inputs: Pack | PaddedRows) -> None:
        """After a forward pass. Only the tokens that are trained on count."""
        loss_mask = inputs.column("loss_mask")
        if loss_mask is None:
            return
        was_replayed = (self._routers[0].replayed[:, 0] >= 0)[inputs.sources] * loss_mask
        was_changed = torch.stack([router.would_differ for router in self._routers]).any(0)[inputs.sources]
        self._counts += torch.stack([was_replayed.sum(), (was_replayed * was_changed).sum()])

    def take_metrics(self) -> dict[str, float]:
        """Every rank must call it."""
        replayed, changed = sum_over_ranks(self._counts.clone()).cpu().numpy().tolist()
        self._counts.zero_()
        return {"router_replay/changed_tokens": changed / replayed} if replayed else {}


def _replace_choice(weighting: Weighting, router: Any, _: Any, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    logits, own_weights, own_choice = outputs
    chosen = torch.where(router.replayed >= 0, router.replayed, own_choice)
    router.would_differ = (chosen[:, :, None] != own_choice[:, None]).all(-1).any(-1)
    return logits, weighting(logits, chosen).to(own_weights.dtype), chosen


@torch.no_grad()
def _weighting_of(router: Any, device: torch.device) -> Weighting | None:
    """The one that gives the router's own results. Its weights are sharded, so a copy with others is asked."""
    generator = torch.Generator().manual_seed(0)

    def random_like(*shape: int) -> Tensor:
        return (0.3 * torch.randn(shape, generator=generator) / shape[-1] ** 0.25).to(device)

    trial = copy.copy(router)
    trial._parameters = {
        name: one if one is None else random_like(*one.shape) for name, one in router._parameters.items()
    }
    if list(trial.children()) or len(inspect.signature(trial.forward).parameters) > 1:
        return None
    outputs = trial.forward(4 * random_like(8, router.weight.shape[1]))
    if len(outputs) != 3 or outputs[2].is_floating_point():
        return None
    logits, weights, chosen = outputs
    scale = getattr(router, "routed_scaling_factor", 1.0)
    for is_sigmoid, is_normalised in product((False, True), repeat=2):
        weighting = Weighting(is_sigmoid, is_normalised, scale)
        if torch.allclose(weighting(logits, chosen), weights.float(), atol=1e-5):
            return weighting
    return None
