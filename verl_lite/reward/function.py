"""verl's contract for a reward function: how it is found and what it is passed."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from verl_lite.reward import scorers
from verl_lite.reward.results import Outcome, read_batch_result, read_result
from verl_lite.supervisor.calls import Handler, UnusableProgramError
from verl_lite.supervisor.imports import import_source

ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info", "messages")
BATCH_ARGUMENTS = ("data_sources", "solution_strs", "ground_truths", "extra_infos", "messages")
# verl does not pass these, so `**kwargs` that go on to another function must not catch them.
ONLY_BY_NAME = {"messages"}


@dataclass(frozen=True)
class FunctionSpec:
    path: str | None  # A file, or `pkg://` and a module. None is the built-in scorers.
    name: str
    kwargs: dict[str, Any]
    batched: bool

    def __str__(self) -> str:
        return f"{self.name} in {self.path}" if self.path else "the built-in scorer"

    def load(self) -> tuple[Handler, bool]:
        """The handler takes the values of `ARGUMENTS` in order. The fact is whether it needs a ground truth."""
        function = _import_function(self.path, self.name) if self.path else scorers.compute_score
        offered, signature = BATCH_ARGUMENTS if self.batched else ARGUMENTS, inspect.signature(function)
        wanted = self._wanted(offered, signature)

        def read(result: Any, values: tuple[Any, ...]) -> list[Outcome]:
            return read_batch_result(result, len(values[0])) if self.batched else [read_result(result)]

        async def read_later(result: Awaitable[Any], values: tuple[Any, ...]) -> list[Outcome]:
            return read(await result, values)

        def call(values: tuple[Any, ...]) -> Any:
            result = function(**{name: values[offered.index(name)] for name in wanted} | self.kwargs)
            return (read_later if inspect.isawaitable(result) else read)(result, values)

        truth = offered[ARGUMENTS.index("ground_truth")]
        return call, truth in signature.parameters and truth not in self.kwargs

    def _wanted(self, offered: tuple[str, ...], signature: inspect.Signature) -> list[str]:
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        wanted = [name for name in offered if name in signature.parameters or (takes_any and name not in ONLY_BY_NAME)]
        try:
            signature.bind(**dict.fromkeys([*wanted, *self.kwargs]))
        except TypeError as error:
            advice = f"It is called by keyword with any of {', '.join(offered)}, and all of its reward_kwargs."
            if ({*ARGUMENTS, *BATCH_ARGUMENTS} - set(offered)) & set(signature.parameters):
                advice += f" Its names suggest reward.reward_manager.name={'naive' if self.batched else 'batch'}."
            raise UnusableProgramError(f"its signature {signature} does not fit: {error}.\n{advice}") from None
        return wanted


def _import_function(source: str, name: str) -> Callable[..., Any]:
    module = import_source(source, "reward.custom_reward_function.path")
    if not callable(getattr(module, name, None)):
        defined = [key for key, value in inspect.getmembers(module, inspect.isfunction) if not key.startswith("_")]
        raise UnusableProgramError(
            f"the file has no such function. It has: {', '.join(defined) or 'none'}. "
            "Check reward.custom_reward_function.name."
        )
    return getattr(module, name)
