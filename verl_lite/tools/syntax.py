"""Reads a model's text from left to right, and the values in it. Whatever does not fit raises `ValueError`."""

import json
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

Item = TypeVar("Item")

SPACE = re.compile(r"\s*+")
NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*+)(?P<fraction>(?:\.[0-9]++)?(?:[eE][+-]?[0-9]++)?)")
CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
CONSTANT = re.compile("|".join(CONSTANTS))
QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""", re.DOTALL)
ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "\\": "\\", "/": "/", "'": "'", '"': '"'}
GEMMA_QUOTE = '<|"|>'
GEMMA_KEY = re.compile(r"[^:,<{}\[\]]++")


def unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Of two values for one name, nobody can say which was meant."""
    mapping = {}
    for name, value in pairs:
        if name in mapping:
            raise ValueError(f"{name[:64]!r} is given twice")
        mapping[name] = value
    return mapping


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError("a number is not finite")
    return number


JSON = json.JSONDecoder(object_pairs_hook=unique, parse_float=_finite, parse_constant=_finite)


class Cursor:
    """A place in a text that only moves forward, so reading takes linear time. Space before a token is skipped."""

    def __init__(self, text: str, position: int = 0) -> None:
        self.text = text
        self.position = position

    @property
    def is_at_end(self) -> bool:
        self._skip_space()
        return self.position == len(self.text)

    def sees(self, token: str) -> bool:
        self._skip_space()
        return self.text.startswith(token, self.position)

    def takes(self, token: str) -> bool:
        if not self.sees(token):
            return False
        self.position += len(token)
        return True

    def expect(self, token: str) -> None:
        if not self.takes(token):
            raise ValueError(f"{token} is missing")

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        self._skip_space()
        found = pattern.match(self.text, self.position)
        if found:
            self.position = found.end()
        return found

    def read(self, pattern: re.Pattern[str], what: str) -> str:
        found = self.match(pattern)
        if not found:
            raise ValueError(f"{what} is missing")
        return found[0]

    def until(self, token: str) -> str:
        """The text before the token, space and all. The cursor moves past the token."""
        end = self.text.find(token, self.position)
        if end < 0:
            raise ValueError(f"{token} is missing")
        text = self.text[self.position : end]
        self.position = end + len(token)
        return text

    def items(self, read_item: Callable[["Cursor"], Item], close: str) -> list[Item]:
        """Items between commas, up to the closing bracket."""
        items = []
        while not self.takes(close):
            items.append(read_item(self))
            if not self.sees(close) and not self.takes(","):
                raise ValueError(f"a comma or {close} is missing")
        return items

    def _skip_space(self) -> None:
        if found := SPACE.match(self.text, self.position):
            self.position = found.end()


def json_value(cursor: Cursor) -> Any:
    cursor.match(SPACE)
    try:
        value, cursor.position = JSON.raw_decode(cursor.text, cursor.position)
    except json.JSONDecodeError as error:
        raise ValueError(f"its JSON is not valid ({error.msg.removesuffix(' at')})") from None
    return value


def python_value(cursor: Cursor) -> Any:
    """A literal of Python or of JSON. Templates mix the two within one call, so neither language's parser will do."""
    if cursor.takes("["):
        return cursor.items(python_value, "]")
    if cursor.takes("("):
        return cursor.items(python_value, ")")
    if cursor.takes("{"):
        return unique(cursor.items(_python_pair, "}"))
    if quoted := cursor.match(QUOTED):
        return _unquoted(quoted[0])
    return _scalar(cursor)


def gemma_value(cursor: Cursor) -> Any:
    """Gemma 4 writes JSON with bare keys, and puts text between special tokens with no escapes."""
    if cursor.takes("["):
        return cursor.items(gemma_value, "]")
    if cursor.takes("{"):
        return unique(cursor.items(_gemma_pair, "}"))
    if cursor.takes(GEMMA_QUOTE):
        return cursor.until(GEMMA_QUOTE)
    return _scalar(cursor)


def _python_pair(cursor: Cursor) -> tuple[str, Any]:
    name = _unquoted(cursor.read(QUOTED, "a key in quotes"))
    cursor.expect(":")
    return name, python_value(cursor)


def _gemma_pair(cursor: Cursor) -> tuple[str, Any]:
    name = cursor.until(GEMMA_QUOTE) if cursor.takes(GEMMA_QUOTE) else cursor.read(GEMMA_KEY, "a key").rstrip()
    cursor.expect(":")
    return name, gemma_value(cursor)


def _scalar(cursor: Cursor) -> Any:
    if number := cursor.match(NUMBER):
        return _finite(number[0]) if number["fraction"] else int(number[0])
    return CONSTANTS[cursor.read(CONSTANT, "a value")]


def _unquoted(quoted: str) -> str:
    text = ESCAPE.sub(_unescaped, quoted[1:-1])
    # JSON writes an emoji as two escapes, which this joins.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _unescaped(escape: re.Match[str]) -> str:
    """As in Python, a backslash that begins no escape stays."""
    if len(escape[1]) > 1:
        return chr(int(escape[1][1:], 16))
    return ESCAPES.get(escape[1], escape[0])
