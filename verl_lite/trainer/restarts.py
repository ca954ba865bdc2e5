"""Whether a worker's failure is worth another try, under `trainer.max_restarts`."""

import logging

from verl_lite.errors import Failure
from verl_lite.run.stopping import StopRequest

log = logging.getLogger("verl_lite")


class Restarts:
    """Replacing the rollout's workers counts as one, as does starting all workers again."""

    def __init__(self, allowed: int, stop: StopRequest) -> None:
        self._allowed = allowed
        self._stop = stop
        self.earlier: list[Failure] = []

    @property
    def is_stopping(self) -> bool:
        return self._stop.signal_number is not None

    def repeats(self, failure: Failure) -> bool:
        return _essence(failure) in map(_essence, self.earlier)

    def allows(self, failure: Failure) -> bool:
        return len(self.earlier) < self._allowed and not (self.is_stopping or self.repeats(failure))

    def note(self, failure: Failure, action: str) -> None:
        self.earlier.append(failure)
        log.warning(f"{failure}\n{action} ({len(self.earlier)} of {self._allowed}).", extra={"event": "restart"})


def _essence(failure: Failure) -> tuple[object, ...]:
    exception = failure.message.partition(":")[0] if failure.kind == "raised" else None
    return failure.kind, failure.group, failure.step, failure.method, failure.signal, exception
