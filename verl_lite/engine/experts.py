"""The routers of a mixture of experts: how they spread the tokens that are trained on, and the loss that evens that."""

from typing import Any

import torch
from torch import Tensor, nn

from verl_lite.engine.packing import Pack
from verl_lite.engine.padding import PaddedRows
from verl_lite.engine.sharding import sum_over_ranks


def routers_of(model: nn.Module) -> list[Any]:
    """Those of transformers' usual form, which return their logits, their weights and the experts that they chose."""
    routers = [one for one in model.modules() if hasattr(one, "top_k") and hasattr(one, "num_experts")]
    return [one for one in routers if "weight" in one._parameters and not isinstance(one, nn.Linear)]


class Routers:
    """Only the tokens in `loss_mask` count, so that neither padding nor a shared prompt changes a result."""

    def __init__(self, routers: list[Any], device: torch.device) -> None:
        self._routers = routers
        self._counts = torch.zeros(len(routers), routers[0].num_experts, dtype=torch.int64, device=device)
        for router in routers:
            router.routing = None
            router.register_forward_hook(_keep_routing)

    def read(self, rows: Pack | PaddedRows, loads: Tensor | None) -> dict[str, Tensor]:
        """Count the choices of the last forward pass. With `loads`, it gives each target's `router_aux_loss`.

        That is the Switch Transformer's loss: each expert's probability times its load, as a mean over the layers.
        """
        mask, terms = rows.column("loss_mask"), []
        for layer, router in enumerate(self._routers):
            (logits, chosen), router.routing = router.routing, None
            if mask is not None:
                chosen = chosen[rows.sources]
                self._counts[layer].index_add_(0, chosen.flatten(), mask[:, None].expand_as(chosen).flatten())
            if loads is not None:
                terms.append(logits[rows.sources].float().softmax(-1) @ loads[layer])
        return {"router_aux_loss": torch.stack(terms).mean(0)} if terms else {}

    def take_loads(self) -> Tensor:
        """[layer, expert]: all ranks' tokens since the last call, where 1 is an even share. Every rank must call it."""
        counts = sum_over_ranks(self._counts.float())
        self._counts.zero_()
        return counts / counts.mean(1, keepdim=True).clamp(min=1e-9)


def load_metrics(loads: Tensor) -> dict[str, float]:
    found = {"max": loads.amax(1).mean(), "min": loads.amin(1).mean(), "unused": (loads == 0).float().mean()}
    return {f"expert_load/{name}": value.item() for name, value in found.items()}


def _keep_routing(router: Any, _: Any, outputs: tuple[Tensor, ...]) -> None:
    """An attribute, unlike a list of ours, lets all compiled layers share one graph."""
    router.routing = outputs[0], next(one for one in outputs if not one.is_floating_point())
