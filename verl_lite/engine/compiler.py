"""torch.compile, as we use it: one whole graph, for any number of tokens. Its private names are used only here."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from verl_lite.progress import compiling

BACKEND: Any = "inductor"
# All roles' layers share one cache: an entry for each model and kind of layer, with and without gradients.
MOST_VARIANTS = 64
INDUCTOR_OPTIONS: dict[str, Any] = {
    "triton.mix_order_reduction": False,  # It holds for a range of sizes only, so a larger one would compile anew.
    "emulate_precision_casts": True,  # The compiled layers then round where the plain ones do.
}
_meanwhile = ExitStack()


def compile_whole(function: Callable[..., Any]) -> Callable[..., Any]:
    """Every size is fixed, except those given to `mark_dynamic`. It compiles at its first call."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, MOST_VARIANTS)
    if _started not in torch._dynamo.callback_handler.start_callbacks:
        torch._dynamo.on_compile_start(_started)
        torch._dynamo.on_compile_end(lambda _: _meanwhile.close())
    options = INDUCTOR_OPTIONS if BACKEND == "inductor" else None
    return torch.compile(function, fullgraph=True, dynamic=False, backend=BACKEND, options=options)


def mark_dynamic(tensors: Iterable[Tensor], dimension: int) -> None:
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)


def _started(_: object) -> None:
    _meanwhile.enter_context(compiling())
