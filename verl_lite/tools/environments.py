"""The user's environment classes, and what they may return. This runs in a supervised process."""

import inspect
import reprlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

from verl_lite.data.messages import Part, content_of, with_texts_changed
from verl_lite.registry import TOOL_MARK
from verl_lite.reward.results import plain, plain_text
from verl_lite.supervisor.worker import call_without_blocking
from verl_lite.tools.calls import Message, Observation
from verl_lite.tools.returns import is_a_picture, is_number, metrics_of, picture_of, reward_of
from verl_lite.utils.redaction import for_the_model

RESET_ARGUMENTS = ("data_source", "ground_truth", "extra_info", "messages")
STEP_RESULT = (
    "step must return (observation, reward, done), in that order, with True or False as done. A dict may follow them"
)


def environment_classes(module: ModuleType) -> dict[str, type]:
    classes = inspect.getmembers(module, inspect.isclass)
    return {name: found for name, found in classes if callable(getattr(found, "step", None))}


def signature_problem(kind: type, kwargs: dict[str, Any]) -> str | None:
    """Calls that could never succeed are found before any model loads."""
    reset, step = (inspect.getattr_static(kind, name, None) for name in ("reset", "step"))
    calls: dict[str, tuple[Any, tuple[Any, ...], dict[str, Any]]] = {}
    if inspect.isfunction(kind.__init__):  # type: ignore[misc]
        calls[f"its constructor gets {'environment.kwargs' if step else 'no arguments'}"] = kind, (), kwargs
    if inspect.isfunction(reset) and not hasattr(reset, TOOL_MARK):
        offered = _accepted(reset, dict.fromkeys(RESET_ARGUMENTS))
        calls[f"reset gets any of {', '.join(RESET_ARGUMENTS)}"] = reset, (None,), offered
    if inspect.isfunction(step):
        calls["step gets the model's reply, and may ask for its reasoning"] = step, (None, ""), _reasoning_for(step, "")
    for rule, (function, positional, named) in calls.items():
        try:
            inspect.signature(function).bind(*positional, **named)
        except TypeError as error:
            return f"{kind.__name__} cannot be used, because {rule}: {error}."
    return None


class Instance:
    """One episode's object of a class. Its plain methods all run in one thread, as a database may require."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1)
        self.object: Any = None

    async def start(self, kind: Any, kwargs: dict[str, Any], row: dict[str, Any]) -> Any:
        """Returns what the object's `reset` does."""
        works = [kind.step] if hasattr(kind, "step") else vars(kind).values()
        if any(map(inspect.iscoroutinefunction, works)):  # Its constructor may need the event loop.
            self.object = kind(**kwargs)
        else:
            self.object = await call_without_blocking(partial(kind, **kwargs), self.thread)
        reset = getattr(self.object, "reset", None)
        if not reset or hasattr(reset, TOOL_MARK):
            return None
        return await call_without_blocking(partial(reset, **_accepted(reset, row)), self.thread)

    async def close(self) -> None:
        close = getattr(self.object, "close", None)
        try:
            if close and not hasattr(close, TOOL_MARK):
                await call_without_blocking(close, self.thread)
        finally:
            self.thread.shutdown(wait=False)


class Environment(Instance):
    def __init__(self, name: str, longest_observation: int, max_pixels: int | None) -> None:
        super().__init__()
        self.name = name
        self._longest = longest_observation
        self._max_pixels = max_pixels

    async def reset(self, kind: Any, kwargs: dict[str, Any], row: dict[str, Any]) -> Observation:
        first = await self.start(kind, kwargs, row)
        if not (isinstance(first, Mapping) and set(first) == {"prompt"}):
            return self._observation(first)
        if not first["prompt"]:
            raise TypeError("reset returned an empty prompt")
        return replace(self._observation(first["prompt"]), replaces_prompt=True)

    async def step(self, reply: str, reasoning: str) -> Observation:
        step = self.object.step
        result = await call_without_blocking(partial(step, reply, **_reasoning_for(step, reasoning)), self.thread)
        if not _is_a_steps_result(result):
            raise TypeError(f"{STEP_RESULT}. It returned {reprlib.repr(result)}")
        observation, reward, done = result[:3]
        metrics = metrics_of(result[3]) if len(result) == 4 else {}
        return replace(self._observation(None if done else observation, reward_of(reward), bool(done)), metrics=metrics)

    def _observation(self, given: Any, reward: float = 0.0, done: bool = False) -> Observation:
        messages = list(map(self._message, _as_messages(given)))
        if sum(len(message["content"]) for message in messages) > self._longest:
            return Observation(None, reward, done)
        masked = [with_texts_changed(message, for_the_model) for message in messages]
        return Observation(masked, reward, done, was_masked=masked != messages)

    def _message(self, given: Mapping[str, Any]) -> Message:
        names = {key: plain_text(for_the_model(str(given[key]))) for key in ("role", "name") if key in given}
        content = given["content"]
        return names | content_of(map(self._part, content if isinstance(content, list) else [content]))

    def _part(self, part: Any) -> Part:
        if is_a_picture(part):
            return picture_of(part, self._max_pixels)
        text = part.get("text") if isinstance(part, Mapping) else part
        if not isinstance(text, str):
            raise TypeError(f"A message's content must be text or pictures, not {reprlib.repr(part)}")
        return plain_text(text)


def _is_a_steps_result(result: Any) -> bool:
    if not isinstance(result, tuple | list) or len(result) not in (3, 4):
        return False
    return _is_in_order(*result[:3]) and all(isinstance(info, Mapping | None) for info in result[3:])


def _is_in_order(observation: Any, reward: Any, done: Any) -> bool:
    """A reward may be True or False, and `done` may be 1 or 0. Both at once mean that the two were swapped."""
    if is_number(observation) and reward is None:
        return False
    flag = plain(done)
    if isinstance(flag, bool):
        return True
    if isinstance(flag, int | float):
        return isinstance(flag, int) and flag in (0, 1) and not isinstance(plain(reward), bool)
    # Others count by their truth, as a match does. But "False" would be true, and a dict is a misplaced `info`.
    return not (isinstance(flag, Mapping) or (isinstance(flag, str) and flag))


def _as_messages(observation: Any) -> list[Any]:
    if observation is None:
        return []
    messages = observation if isinstance(observation, list) else [observation]
    if isinstance(observation, str) or any(map(is_a_picture, messages)):
        return [{"role": "user", "content": observation}]
    if not all(map(_is_a_message, messages)):
        raise TypeError(
            "An observation must be text, pictures, a list of messages that each have a role and content, or None, "
            f"not {reprlib.repr(observation)}"
        )
    return messages


def _reasoning_for(step: Any, reasoning: str) -> dict[str, str]:
    return {"reasoning": reasoning} if "reasoning" in inspect.signature(step).parameters else {}


def _is_a_message(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("role"), str) and value.get("content") is not None


def _accepted(function: Any, offered: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in offered.items() if takes_any or name in parameters}
