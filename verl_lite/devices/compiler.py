"""torch.compile, as we use it: one whole graph, for any number of tokens. Only this file uses its private names."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from verl_lite.utils.progress import compiling

BACKEND: Any = "inductor"
# All roles' layers share one cache: an entry for each model and kind of layer, with and without gradients.
MOST_VARIANTS = 64
INDUCTOR_OPTIONS: dict[str, Any] = {
    # A mixed-order reduction holds for a range of sizes only, so a larger size would compile anew.
    "triton.mix_order_reduction": False,
    # The compiled layers must round where the plain ones do.
    "emulate_precision_casts": True,
}
# While torch compiles, this stack holds the context that reports progress to the watchdog.
_while_compiling = ExitStack()


def compile_whole(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile at the first call, with no graph breaks. Every size is fixed, except those given to `mark_dynamic`."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, MOST_VARIANTS)
    if _on_compile_start not in torch._dynamo.callback_handler.start_callbacks:
        torch._dynamo.on_compile_start(_on_compile_start)
        torch._dynamo.on_compile_end(_on_compile_end)
    options = INDUCTOR_OPTIONS if BACKEND == "inductor" else None
    return torch.compile(function, fullgraph=True, dynamic=False, backend=BACKEND, options=options)


def mark_dynamic(tensors: Iterable[Tensor], dimension: int) -> None:
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)


def _on_compile_start(_: object) -> None:
    _while_compiling.enter_context(compiling())


def _on_compile_end(_: object) -> None:
    _while_compiling.close()
