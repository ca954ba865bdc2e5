"""Applies a chat template so that no message loses its text, and so that the date in it stays the same."""

import json
import string
from collections.abc import Iterator
from datetime import datetime
from itertools import combinations
from typing import Any, NamedTuple
from uuid import uuid4

from verl_lite.data.messages import PICTURES, with_typed_parts, without_pictures
from verl_lite.data.records import BadRow, Record

ROLES = ("user", "system", "assistant", "tool")
# The pre-flight of tools tries a template on made-up turns of these roles, and judges by itself what is lost.
HISTORY_ROLES = ("assistant", "tool")
MARK = uuid4().hex  # No template holds it, and none of a template's filters changes it.
# transformers hands a template data and no functions, so this macro takes the place of its clock.
CLOCK = (
    "{% macro strftime_now(format) %}{% set now = namespace(text=format) %}"
    "{% for code, value in run_date.items() %}{% set now.text = now.text.replace(code, value) %}{% endfor %}"
    "{{ now.text }}{% endmacro %}\n"
)
DATE_CODES = [f"%{flag}{letter}" for flag in ("", "-") for letter in string.ascii_letters]


class Form(NamedTuple):
    """How a template wants its messages: whose content is a list of typed parts, and whether arguments are JSON."""

    roles_with_parts: tuple[str, ...] = ()
    arguments_as_text: bool = False


class Chat:
    """Templates do not say which form they read, and one that gets another often prints nothing in its place.

    So each kind of conversation is tried once, with marks for its texts, until a form shows them all.
    """

    def __init__(self, tokenizer: Any, date: str | None) -> None:
        self._tokenizer = tokenizer
        day = datetime.fromisoformat(date) if date else datetime.now()
        self._date = {code: day.strftime(code) for code in DATE_CODES}
        self._forms: dict[tuple[Any, ...], Form | None] = {}

    def render(self, messages: list[Record], **kwargs: Any) -> str:
        """Raises where a text is lost, unless its role is in `HISTORY_ROLES`."""
        kind = [(message["role"], bool(message.get("content")), "tool_calls" in message) for message in messages]
        key = (*kind, bool(kwargs.get("tools")))
        form = self._forms.get(key)
        if form is None:
            form = self._find_form(messages, kwargs)
            self._forms[key] = form
        return self._apply(messages, form or Form(), kwargs)

    def _find_form(self, messages: list[Record], kwargs: dict[str, Any]) -> Form | None:
        """None where the template raises for every form. The real messages then show its error."""
        marked = with_marks(messages)
        losses: dict[Form, list[str]] = {}
        for form in _forms_for(messages):
            try:
                text = self._apply(marked, form, kwargs)
            except BadRow:
                continue
            losses[form] = lost_roles(marked, text)
            if not losses[form]:
                return form
        if not losses:
            return None
        best = min(losses, key=lambda form: len(losses[form]))
        others = [role for role in losses[best] if role not in HISTORY_ROLES]
        if others:
            raise dropped(others[0])
        return best

    def _apply(self, messages: list[Record], form: Form, kwargs: dict[str, Any]) -> str:
        shaped = [_in_form(message, form) for message in messages]
        try:
            template = self._tokenizer.get_chat_template(kwargs.get("chat_template"), kwargs.get("tools"))
            if "strftime_now" in template:
                kwargs = kwargs | {"chat_template": CLOCK + template, "run_date": self._date}
            return str(self._tokenizer.apply_chat_template(shaped, tokenize=False, **kwargs))
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRow(f"the chat template failed with {type(error).__name__}: {error}") from error


def with_marks(messages: list[Record]) -> list[Record]:
    """The messages, with a mark of its own in place of each text."""
    return [
        message | {"content": f"{MARK}x{index}x"} if message.get("content") else message
        for index, message in enumerate(without_pictures(messages))
    ]


def lost_roles(marked: list[Record], text: str) -> list[str]:
    """The role of each marked message that `text` lacks, or shows only as Python's spelling of a list of parts."""
    shown = text.replace(f"'text': '{MARK}", "")
    return [message["role"] for message in marked if (message.get("content") or "") not in shown]


def dropped(role: str, what: str = "text") -> BadRow:
    if role not in ROLES:
        return BadRow(f"the chat template drops the role {role!r}; use system, user or assistant")
    return BadRow(
        f"the chat template drops the {what} of a message with the role {role!r}. Change that message, or use "
        "another template (for the policy, actor_rollout_ref.model.custom_chat_template)"
    )


def _forms_for(messages: list[Record]) -> Iterator[Form]:
    """The forms to try, plainest first."""
    roles = [role for role in ROLES if any(message["role"] == role for message in messages)]
    has_calls = any("tool_calls" in message for message in messages)
    for count in range(len(roles) + 1):
        for some in combinations(roles, count):
            yield Form(some)
            if has_calls:
                yield Form(some, arguments_as_text=True)


def _in_form(message: Record, form: Form) -> Record:
    if PICTURES in message:
        message = with_typed_parts(message, lambda _: {"type": "image"})
    elif message["role"] in form.roles_with_parts:
        message = message | {"content": [{"type": "text", "text": message.get("content") or ""}]}
    if form.arguments_as_text and "tool_calls" in message:
        message = message | {"tool_calls": list(map(_with_arguments_as_text, message["tool_calls"]))}
    return message


def _with_arguments_as_text(call: Record) -> Record:
    if "function" in call:
        return call | {"function": _with_arguments_as_text(call["function"])}
    return call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)}
