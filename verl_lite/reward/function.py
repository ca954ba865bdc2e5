"""Finds the reward functions and calls them. This runs in a supervised process, unless `reward.num_workers` is 0."""

import inspect
import pickle
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from verl_lite.reward import scorers
from verl_lite.reward.arguments import OFFERED, PLURAL, VERLS, Arguments, RewardRequest, Wants
from verl_lite.reward.results import Outcome, read_batch_result, read_result
from verl_lite.supervisor.calls import Handler, UnusableProgramError
from verl_lite.supervisor.imports import import_source
from verl_lite.supervisor.worker import call_without_blocking

Function = Callable[..., Any]
FROM_PYTHON = "python://"


@dataclass(frozen=True)
class FunctionSpec:
    """`path` is a file, or `pkg://` and a module, or None for the built-in scorers.

    With `FROM_PYTHON` as the path, the functions are `given`: themselves, or pickled for another process.
    """

    path: str | None
    names: tuple[str, ...]
    kwargs: dict[str, Any]
    batched: bool = False
    use_threads: bool = False
    given: tuple[Function, ...] | bytes = ()

    def describe(self, *names: str) -> str:
        listed = ", ".join(names or self.names)
        return (
            "the built-in scorer"
            if not self.path
            else listed
            if self.path == FROM_PYTHON
            else f"{listed} in {self.path}"
        )

    def load(self) -> tuple[Handler, list[Wants]]:
        """The handler takes a function's number and its requests, and gives an outcome for each."""
        functions = self._functions()
        arguments = [
            Arguments(one, name, self.batched, self.kwargs) for one, name in zip(functions, self.names, strict=True)
        ]
        if unused := [key for key in self.kwargs if not any(key in one.kwargs for one in arguments)]:
            signatures = " or ".join(str(one.signature) for one in arguments)
            raise UnusableProgramError(
                f"its signature {signatures} does not fit: unexpected keyword argument {unused[0]!r}."
            )
        for one in arguments:
            _check_form(one)
        return lambda payload: self._call(functions[payload[0]], arguments[payload[0]], payload[1]), [
            one.wants for one in arguments
        ]

    def _call(self, function: Function, arguments: Arguments, requests: list[RewardRequest]) -> Any:
        is_a_part = len(self.names) > 1

        def read(result: Any) -> list[Outcome]:
            if arguments.form == "single":
                return [read_result(result, is_a_part)]
            return read_batch_result(result, len(requests), is_a_part)

        async def read_later(result: Awaitable[Any]) -> list[Outcome]:
            return read(await result)

        call = partial(function, **arguments.of(requests))
        result = call_without_blocking(call) if self.use_threads else call()
        return read_later(result) if inspect.isawaitable(result) else read(result)

    def _functions(self) -> list[Function]:
        if not self.path:
            return [scorers.compute_score]
        if self.path == FROM_PYTHON:
            if not self.given:
                raise UnusableProgramError(
                    "the run got it from Python. Pass it as reward_fn again, or set reward.custom_reward_function.path."
                )
            return list(pickle.loads(self.given) if isinstance(self.given, bytes) else self.given)
        module = import_source(self.path, "reward.custom_reward_function.path")
        if missing := [name for name in self.names if not callable(getattr(module, name, None))]:
            defined = [key for key, _ in inspect.getmembers(module, inspect.isfunction) if not key.startswith("_")]
            raise UnusableProgramError(
                f"the file has no such function{f' as {missing[0]}' * (len(self.names) > 1)}. It has: "
                f"{', '.join(defined) or 'none'}. Check reward.custom_reward_function.name."
            )
        return [getattr(module, name) for name in self.names]


def _check_form(arguments: Arguments) -> None:
    others = {"single": [PLURAL[name] for name in VERLS], "batch": list(VERLS), "trl": []}[arguments.form]
    positional = [one for one in arguments.signature.parameters.values() if one.kind is one.POSITIONAL_ONLY]
    if mistaken := [name for name in arguments.wants.required_columns if name in others]:
        manager = "batch" if arguments.form == "single" else "naive"
        problem = f"there is no argument {mistaken[0]!r}. Its names suggest reward.reward_manager.name={manager}"
    elif positional:
        problem = f"{positional[0].name!r} cannot be passed by keyword"
    else:
        return
    raise UnusableProgramError(
        f"its signature {arguments.signature} does not fit: {problem}.\n{how_it_is_called(arguments.wants)}"
    )


def how_it_is_called(wants: Wants) -> str:
    offered = ", ".join(OFFERED[wants.form])
    return f"It is called by keyword with any of {offered}, the row's columns, and its reward_kwargs."
