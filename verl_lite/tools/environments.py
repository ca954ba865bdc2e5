"""The user's environment classes, and what they may return. This runs in a supervised process."""

import inspect
import reprlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import ModuleType
from typing import Any

from verl_lite.reward.results import plain, plain_text
from verl_lite.supervisor.worker import call_without_blocking
from verl_lite.tools.calls import Message, Observation

RESET_ARGUMENTS = ("data_source", "ground_truth", "extra_info", "messages")


def environment_classes(module: ModuleType) -> dict[str, type]:
    classes = inspect.getmembers(module, inspect.isclass)
    return {name: found for name, found in classes if callable(getattr(found, "step", None))}


def signature_problem(kind: type, kwargs: dict[str, Any]) -> str | None:
    """Calls that could never succeed are found before any model loads."""
    reset, step = (inspect.getattr_static(kind, name, None) for name in ("reset", "step"))
    calls: dict[str, tuple[Any, tuple[Any, ...], dict[str, Any]]] = {}
    if inspect.isfunction(kind.__init__):  # type: ignore[misc]
        calls["its constructor gets environment.kwargs"] = kind, (), kwargs
    if inspect.isfunction(reset):
        offered = _accepted(reset, dict.fromkeys(RESET_ARGUMENTS))
        calls[f"reset gets any of {', '.join(RESET_ARGUMENTS)}"] = reset, (None,), offered
    if inspect.isfunction(step):
        calls["step gets the model's reply"] = step, (None, ""), {}
    for rule, (function, positional, named) in calls.items():
        try:
            inspect.signature(function).bind(*positional, **named)
        except TypeError as error:
            return f"{kind.__name__} cannot be used, because {rule}: {error}."
    return None


class Environment:
    """One episode's instance. Its plain methods all run in one thread, as a database connection may require."""

    def __init__(self, longest_observation: int) -> None:
        self._longest, self._thread = longest_observation, ThreadPoolExecutor(1)
        self._instance: Any = None

    async def reset(self, kind: Any, kwargs: dict[str, Any], row: dict[str, Any]) -> Observation:
        if inspect.iscoroutinefunction(kind.step):  # Its constructor may need the event loop.
            self._instance = kind(**kwargs)
        else:
            self._instance = await call_without_blocking(partial(kind, **kwargs), self._thread)
        if not (reset := getattr(self._instance, "reset", None)):
            return Observation([])
        first = await call_without_blocking(partial(reset, **_accepted(reset, row)), self._thread)
        return Observation(self._messages(first))

    async def step(self, reply: str) -> Observation:
        result = await call_without_blocking(partial(self._instance.step, reply), self._thread)
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise TypeError(f"step must return (observation, reward, done), not {reprlib.repr(result)}")
        observation, reward, done = result
        if not isinstance(number := 0 if reward is None else plain(reward), int | float):
            raise TypeError(f"step returned the reward {reprlib.repr(reward)}, which is not a finite number")
        return Observation([] if done else self._messages(observation), float(number), bool(done))

    async def close(self) -> None:
        try:
            if close := getattr(self._instance, "close", None):
                await call_without_blocking(close, self._thread)
        finally:
            self._thread.shutdown(wait=False)

    def _messages(self, observation: Any) -> list[Message] | None:
        if isinstance(observation, str):
            observation = [{"role": "user", "content": observation}]
        messages = [observation] if isinstance(observation, Mapping) else [] if observation is None else observation
        if not isinstance(messages, list) or not all(map(_is_a_message, messages)):
            raise TypeError(
                "An observation must be text, a list of messages that each have a role and text as content, or None, "
                f"not {reprlib.repr(observation)}"
            )
        if sum(len(message["content"]) for message in messages) > self._longest:
            return None
        return [
            {name: plain_text(one[name]) for name in ("role", "name", "content") if name in one} for one in messages
        ]


def _is_a_message(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(value.get(name), str) for name in ("role", "content"))


def _accepted(function: Any, offered: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in offered.items() if takes_any or name in parameters}
