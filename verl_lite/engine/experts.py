"""The routers of a mixture of experts: how they spread the tokens that are trained on, and the loss that evens that."""

from typing import Any

import torch
from torch import Tensor, nn

from verl_lite.devices.collectives import sum_over_ranks
from verl_lite.engine.packing import Pack
from verl_lite.engine.padding import PaddedRows


def routers_of(model: nn.Module) -> list[Any]:
    """The routers of transformers' usual form, which return their logits, their weights and the chosen experts."""
    return [module for module in model.modules() if _is_router(module)]


def watch_routers(model: nn.Module) -> list[Any]:
    """After a forward pass, each has its logits and its choices in `routing`."""
    routers = routers_of(model)
    _watch(routers)
    return routers


def _watch(routers: list[Any]) -> None:
    for router in routers:
        router.routing = None
        router.register_forward_hook(_keep_routing)


def _is_router(module: nn.Module) -> bool:
    chooses_experts = hasattr(module, "top_k") and hasattr(module, "num_experts")
    return chooses_experts and "weight" in module._parameters and not isinstance(module, nn.Linear)


class Routers:
    """Counts the tokens that each layer's router sends to each expert.

    Only the tokens in `loss_mask` count, so that neither padding nor a shared prompt changes a result.
    """

    def __init__(self, routers: list[Any], device: torch.device) -> None:
        self._routers = routers
        self._counts = torch.zeros(len(routers), routers[0].num_experts, dtype=torch.int64, device=device)
        _watch(routers)

    def read(self, inputs: Pack | PaddedRows, loads: Tensor | None) -> dict[str, Tensor]:
        """Count the choices of the last forward pass. With `loads`, also return each target's `router_aux_loss`.

        The loss is the Switch Transformer's: each expert's probability times its load, as a mean over the layers.
        """
        loss_mask = inputs.column("loss_mask")
        layer_losses = []
        for layer, router in enumerate(self._routers):
            logits, chosen = router.routing
            router.routing = None
            if loss_mask is not None:
                chosen = chosen[inputs.sources]
                is_counted = loss_mask[:, None].expand_as(chosen)
                self._counts[layer].index_add_(0, chosen.flatten(), is_counted.flatten())
            if loads is not None:
                probabilities = logits[inputs.sources].float().softmax(-1)
                layer_losses.append(probabilities @ loads[layer])
        if not layer_losses:
            return {}
        return {"router_aux_loss": torch.stack(layer_losses).mean(0)}

    def forget(self) -> None:
        """A recomputed layer notes its routing again, which would keep all its activations to the end of the pass."""
        for router in self._routers:
            router.routing = None

    def start_counting(self) -> None:
        """The passes before an update are no part of its loads."""
        self._counts.zero_()

    def take_loads(self) -> Tensor:
        """[layer, expert]: all ranks' tokens since the last call, where 1 is an even share. Every rank must call it."""
        counts = sum_over_ranks(self._counts.float())
        self._counts.zero_()
        return counts / counts.mean(1, keepdim=True).clamp(min=1e-9)


def load_metrics(loads: Tensor) -> dict[str, float]:
    return {
        "expert_load/max": loads.amax(1).mean().item(),
        "expert_load/min": loads.amin(1).mean().item(),
        "expert_load/unused": (loads == 0).float().mean().item(),
    }


def _keep_routing(router: Any, _: Any, outputs: tuple[Tensor, ...]) -> None:
    """An attribute of the router, unlike a list of ours, lets all compiled layers share one graph."""
    logits = outputs[0]
    chosen = next(output for output in outputs if not output.is_floating_point())
    router.routing = (logits, chosen)
