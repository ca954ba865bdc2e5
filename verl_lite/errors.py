"""The errors that a user sees, each with its exit code."""

import signal as signals
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from verl_lite.utils.redaction import printable, redact, redact_values

FailureKind = Literal["raised", "died", "deadlock", "stalled", "node_lost", "reward", "tool", "diverged"]


class VerlLiteError(Exception):
    """An error whose message is complete, so the command line prints it without a traceback."""

    exit_code = 1

    def __str__(self) -> str:
        return printable(super().__str__())


class RefusedError(VerlLiteError):
    """The run was refused before training."""

    exit_code = 2


class ConfigError(RefusedError):
    """A key, a value or a combination of them cannot work."""


class DataError(RefusedError):
    """A prompt file cannot be used."""


class ModelError(RefusedError):
    """A model is missing or does not fit the config."""


class ClusterError(RefusedError):
    """The machine or cluster lacks what the run needs."""


class CheckpointError(RefusedError):
    """A checkpoint is damaged, or belongs to another run."""


@dataclass
class Failure:
    """The content of failure.json. `stacks` has one for each rank that gave any, or the driver's under "driver".

    Where the rollout has workers of its own, `group` says whether the ranks are the trainer's or the rollout's.
    """

    kind: FailureKind
    message: str
    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    method: str | None = None
    step: int | None = None
    signal: str | None = None
    stacks: dict[Any, str] = field(default_factory=dict)
    group: str | None = None

    def __post_init__(self) -> None:
        self.message = redact(self.message)

    def to_dict(self) -> dict[str, Any]:
        return redact_values({name: value for name, value in asdict(self).items() if name != "group" or value})

    def __str__(self) -> str:
        facts = {name: getattr(self, name) for name in ("group", "rank", "host", "pid", "method", "step")}
        where = ", ".join(f"{name} {value}" for name, value in facts.items() if value is not None)
        headline = f"The run failed ({self.kind})" + (f": {where}" if where else "")
        return "\n".join(filter(None, [format_stacks(self.stacks), headline, self.message]))


class RunFailedError(VerlLiteError):
    """The run started and then failed. `failure` holds the report."""

    exit_code = 3

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


class WorkerError(RunFailedError):
    """A worker raised, died, deadlocked, stalled or was lost with its node."""


class RewardError(RunFailedError):
    """The reward function raised, crashed, hung or gave no finite score."""


class ToolError(RunFailedError):
    """A tool crashed, hung or kept failing, or an environment did, or raised."""


class DivergedError(RunFailedError):
    """Several gradients in a row were not finite."""


class StoppedError(VerlLiteError):
    """A signal asked the run to stop."""

    def __init__(self, signal_number: int, detail: str = "") -> None:
        super().__init__(f"Stopped by {signals.Signals(signal_number).name}. {detail}".strip())
        self.exit_code = 128 + signal_number


def name_ranks(ranks: list[int]) -> str:
    """[0, 1, 2, 5] -> 'ranks 0-2, 5'."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(spans)}"


def format_stacks(stacks: dict[Any, str]) -> str:
    """Each distinct stack once, the rarest last because it is usually the culprit's."""
    if "driver" in stacks:
        return f"Stack of the driver:\n{stacks['driver']}\n"
    ranks_by_stack: dict[str, list[int]] = {}
    for rank, stack in stacks.items():
        ranks_by_stack.setdefault(stack, []).append(rank)
    ordered = sorted(ranks_by_stack.items(), key=lambda item: -len(item[1]))
    return "\n".join(f"Stack of {name_ranks(ranks)}:\n{stack.rstrip()}\n" for stack, ranks in ordered)
