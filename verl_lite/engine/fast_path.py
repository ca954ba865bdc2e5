"""An optimisation that the run can do without."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from verl_lite.progress import compiling

log = logging.getLogger("verl_lite")
# The largest relative gap to the plain path that rounding explains.
TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.05}


class FastPath:
    """It is dropped for the rest of the run, with one warning, when it raises or disagrees with the plain path.

    fused = FastPath("The fused kernel", enabled=True, switch="some.key=false")
    fused.check(lambda: relative_gap([kernel(x)], [plain(x)]), limit=1e-3)
    result = kernel(x) if fused.enabled else plain(x)
    """

    def __init__(self, name: str, enabled: bool, switch: str) -> None:
        """`switch` is the override that turns it off."""
        self.name, self.enabled, self._switch = name, enabled, switch

    def check(self, measure_gap: Callable[[], float], limit: float) -> bool:
        """Returns whether the path is still in use."""
        if self.enabled:
            with self.attempt(), compiling():
                if not (gap := measure_gap()) <= limit:
                    self._drop(f"it differs from the plain path by {gap:.2g}, where rounding explains {limit:.2g}")
        return self.enabled

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """An error in the block drops the path, unless the plain one would fail after it too."""
        try:
            yield
        except Exception as error:
            if is_machine_fault(error):
                if isinstance(error, torch.AcceleratorError):
                    error.add_note(f"{self.name} was running, and CUDA cannot recover from this. Try {self._switch}.")
                raise
            self._drop(f"{type(error).__name__}: " + " ".join(str(error).strip().splitlines()[:3])[:400])

    def _drop(self, cause: str) -> None:
        if self.enabled:
            log.warning(f"{self.name} is off, so the run is slower ({self._switch} skips this trial). Cause: {cause}")
        self.enabled = False


def is_machine_fault(error: Exception) -> bool:
    """Whether the network, the device or its memory failed. No trial may take that for a verdict on what it tries."""
    if isinstance(error, torch.AcceleratorError):
        return "captur" not in str(error)  # A refused capture leaves the device usable.
    # gloo's own errors are plain RuntimeErrors that name its source file.
    return isinstance(error, dist.DistError | torch.OutOfMemoryError) or "/gloo/" in str(error)


def relative_gap(ours: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The norm of the difference over the norm of what is expected, for all the tensors together."""
    pairs = [(one.detach().float(), other.detach().float()) for one, other in zip(ours, expected, strict=True)]
    error, size = torch.stack([torch.stack([(one - other).norm(), other.norm()]) for one, other in pairs]).norm(dim=0)
    return (error / (size + 1e-30)).item()
