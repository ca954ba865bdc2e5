"""Makes text fit to be shown or shared: it holds no secret that this process knows, and cannot steer a terminal."""

import json
import logging
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, quote_plus, unquote

MASK = "***"
SHORTEST_SECRET = 6  # A shorter one, such as `EMPTY`, also occurs in ordinary text.
# Control characters other than tab and newline, and the marks that break or reorder a line.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

_masks: dict[str, str] = {}  # Each spelling of each secret, and what replaces it.


def remember(secret: str, mask: str = MASK) -> None:
    """From now on `redact` replaces it, also where a URL, `repr` or JSON has escaped it."""
    secret = secret.strip()
    if len(secret) >= SHORTEST_SECRET:
        spellings = {secret, repr(secret)[1:-1], unquote(secret)}
        spellings |= {encode(secret, errors="replace") for encode in (quote, quote_plus)}
        for spelling in spellings | {json.dumps(spelling)[1:-1] for spelling in spellings}:
            if mask != MASK or spelling not in _masks:
                _masks[spelling] = mask


def known_masks() -> dict[str, str]:
    """What another process needs to `adopt`, to know the same secrets."""
    return dict(_masks)


def adopt(masks: dict[str, str]) -> None:
    _masks.update(masks)


def redact(text: str) -> str:
    """
    >>> remember("hunter2")
    >>> redact("401: the key hunter2 is wrong")
    '401: the key *** is wrong'
    """
    return _replace_secrets(text, lambda match: _masks[match[0]])


def for_the_model(text: str) -> str:
    """As `redact`, but it never names the variable that holds a secret, which a model with a shell could print."""
    return _replace_secrets(text, lambda _: MASK)


def values_for_the_model(value: Any, key: str = "") -> Any:
    """Masks each text in messages or schemas. Names stay, since the model must write them to make a call."""
    if not _masks:
        return value
    if isinstance(value, dict):
        return {name: values_for_the_model(child, name) for name, child in value.items()}
    if isinstance(value, list):
        return [values_for_the_model(child, key) for child in value]
    is_masked = isinstance(value, str) and key not in ("name", "required", "type", "role")
    return for_the_model(value) if is_masked else value


def _replace_secrets(text: str, mask_of: Callable[[re.Match[str]], str]) -> str:
    found = sorted((spelling for spelling in list(_masks) if spelling in text), key=len, reverse=True)
    # A secret of digits alone must not match a part of a number, such as a metric's decimals.
    patterns = [rf"(?<![\d.]){one}(?!\.?\d)" if one.isdigit() else re.escape(one) for one in found]
    return re.sub("|".join(patterns), mask_of, text) if found else text


def redact_values(value: Any) -> Any:
    """Redact each string in nested dicts and lists, their keys too."""
    if not _masks or (isinstance(value, list) and set(map(type, value)) == {int}):  # Token ids are many.
        return value
    if isinstance(value, dict):
        return {redact_values(name): redact_values(child) for name, child in value.items()}
    if isinstance(value, list | tuple):
        return [redact_values(child) for child in value]
    return redact(value) if isinstance(value, str) else value


def printable(text: str) -> str:
    """The redacted text, with each control character written as an escape such as `\\x1b`."""
    return CONTROLS.sub(lambda match: repr(match[0])[1:-1], redact(text))


def one_line(text: str) -> str:
    """For a name within a line of ours, where a newline could pass for another such line."""
    return printable(text).replace("\n", r"\n")


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg = printable(record.getMessage())
    record.args = ()
    return True


# A filter on the logger comes before every handler, those of a program that calls us too.
logging.getLogger("verl_lite").addFilter(_make_printable)
