"""Fast paths: each is checked against the plain path before it is used, and dropped if it fails."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from verl_lite.utils.progress import compiling

log = logging.getLogger("verl_lite")
# The largest relative gap to the plain path that rounding explains.
TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.05}
_recordings: list[list["FastPath"]] = []


class FastPath:
    """An optimisation that the run can do without.

    A path that raises, or disagrees with the plain path, is dropped for the rest of the run with one warning.

        fused = FastPath("The fused kernel", enabled=True, switch="some.key=false")
        fused.check(lambda: relative_gap([kernel(x)], [plain(x)]), limit=1e-3)
        result = kernel(x) if fused.enabled else plain(x)
    """

    def __init__(self, name: str, enabled: bool, switch: str) -> None:
        """`switch` is the config override that turns the path off."""
        self.name = name
        self.enabled = enabled
        self.switch = switch
        self.gap: float | None = None  # The largest gap that a check has seen.
        self.cause: str | None = None  # Why the path was dropped.

    def check(self, measure_gap: Callable[[], float], limit: float) -> bool:
        """Returns whether the path is still in use."""
        if not self.enabled:
            return False
        self._record()
        with self.attempt(), compiling():
            gap = measure_gap()
            self.gap = max(gap, self.gap or 0)
            if not gap <= limit:  # A gap of NaN must fail too.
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
                    error.add_note(f"{self.name} was running, and CUDA cannot recover from this. Try {self.switch}.")
                raise
            first_lines = str(error).strip().splitlines()[:3]
            summary = " ".join(first_lines)[:400]
            self._drop(f"{type(error).__name__}: {summary}")

    def _drop(self, cause: str) -> None:
        if self.enabled:
            log.warning(f"{self.name} is off, so the run is slower ({self.switch} skips this trial). Cause: {cause}")
            self.cause = cause
            self._record()
        self.enabled = False

    def _record(self) -> None:
        for paths in _recordings:
            if self not in paths:
                paths.append(self)


@contextmanager
def recorded_trials() -> Iterator[list[FastPath]]:
    """Yield a list that gains each path that is checked or dropped in the block."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def is_machine_fault(error: Exception) -> bool:
    """Whether the network, the device or its memory failed. No trial may take that for a verdict on what it tries."""
    if isinstance(error, torch.AcceleratorError):
        return "captur" not in str(error)  # A refused capture leaves the device usable.
    # gloo's own errors are plain RuntimeErrors that name its source file.
    return isinstance(error, dist.DistError | torch.OutOfMemoryError) or "/gloo/" in str(error)


def relative_gap(ours: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The norm of the difference over the norm of what is expected, for all the tensors together."""
    norms = []
    for actual, wanted in zip(ours, expected, strict=True):
        actual = actual.detach().float()
        wanted = wanted.detach().float()
        norms.append(torch.stack([(actual - wanted).norm(), wanted.norm()]))
    error, size = torch.stack(norms).norm(dim=0)
    return (error / (size + 1e-30)).item()


def largest_gap(gaps: Sequence[float]) -> float:
    """Unlike Python's `max`, this gives NaN if any gap is NaN."""
    return torch.tensor(gaps).max().item()
