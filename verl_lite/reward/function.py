"""Finds the reward functions and calls them. This runs in a supervised process, unless `reward.num_workers` is 0."""

import inspect
import pickle
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache, partial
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
    manager: str = "naive"
    use_threads: bool = False
    given: tuple[Function, ...] | bytes = ()
    judge: tuple[str, bool] | None = None  # The judge's path, and whether its own code may run.

    def describe(self, *names: str) -> str:
        if not self.path:
            return "the built-in scorer"
        listed = ", ".join(names or self.names)
        if self.path == FROM_PYTHON:
            return listed
        return f"{listed} in {self.path}"

    def load(self) -> tuple[Handler, list[Wants]]:
        """The handler takes a function's index and its requests, and gives an outcome for each."""
        functions = self._functions()
        judge_tokenizer = cache(partial(_tokenizer_of, *self.judge)) if self.judge else None
        all_arguments = [
            Arguments(function, name, self.manager, self.kwargs, judge_tokenizer)
            for function, name in zip(functions, self.names, strict=True)
        ]
        self._check_kwargs_are_used(all_arguments)
        for arguments in all_arguments:
            _check_form(arguments)

        def handle(payload: tuple[int, list[RewardRequest]]) -> Any:
            index, requests = payload
            return self._call(functions[index], all_arguments[index], requests)

        return handle, [arguments.wants for arguments in all_arguments]

    def _check_kwargs_are_used(self, all_arguments: list[Arguments]) -> None:
        for key in self.kwargs:
            if not any(key in arguments.kwargs for arguments in all_arguments):
                signatures = " or ".join(str(arguments.signature) for arguments in all_arguments)
                raise UnusableProgramError(
                    f"its signature {signatures} does not fit: unexpected keyword argument {key!r}."
                )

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
            given = pickle.loads(self.given) if isinstance(self.given, bytes) else self.given
            by_name = dict(zip(names_of(given), given, strict=True))
            for name in self.names:  # A source of a mix may choose among them.
                if name not in by_name:
                    raise UnusableProgramError(f"reward_fn has no function {name}, only: {', '.join(by_name)}.")
            return [by_name[name] for name in self.names]
        module = import_source(self.path, "reward.custom_reward_function.path")
        missing = [name for name in self.names if not callable(getattr(module, name, None))]
        if missing:
            defined = [key for key, _ in inspect.getmembers(module, inspect.isfunction) if not key.startswith("_")]
            which = f" as {missing[0]}" if len(self.names) > 1 else ""
            raise UnusableProgramError(
                f"the file has no such function{which}. It has: "
                f"{', '.join(defined) or 'none'}. Check reward.custom_reward_function.name."
            )
        return [getattr(module, name) for name in self.names]


def names_of(functions: tuple[Function, ...]) -> list[str]:
    """For functions that were given from Python. Those of one name are numbered."""
    plain = [getattr(getattr(one, "func", one), "__name__", type(one).__name__).strip("<>") for one in functions]
    return [name if plain.count(name) == 1 else f"{name}_{place + 1}" for place, name in enumerate(plain)]


def _tokenizer_of(path: str, trust_remote_code: bool) -> Any:
    from verl_lite.data.tokenizer import load_tokenizer  # Few functions want it, and transformers is slow to import.

    return load_tokenizer(path, trust_remote_code)


def _check_form(arguments: Arguments) -> None:
    """Refuses a signature that is written for the other reward manager, or that cannot be called by keyword."""
    names_of_other_form = {"single": [PLURAL[name] for name in VERLS], "batch": list(VERLS), "trl": []}[arguments.form]
    mistaken = [name for name in arguments.wants.required_columns if name in names_of_other_form]
    parameters = arguments.signature.parameters.values()
    positional = [parameter for parameter in parameters if parameter.kind is parameter.POSITIONAL_ONLY]
    if mistaken:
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
