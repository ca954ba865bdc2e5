"""Finds the secrets in a config by their names and their shapes, and masks them. docs/secrets.md has the rules."""

import json
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal

from verl_lite.config.keys import FIELDS, OPEN_DICTS, flatten, nest, value_of
from verl_lite.config.references import INTERPOLATION, VARIABLE, unresolved
from verl_lite.config.schema import Config
from verl_lite.utils.redaction import MASK, redact, remember

# These are searched in a name whose words are in lower case and joined by underscores.
SECRET_NAME = re.compile(
    r"(^|_)(secrets?|pwd|auth|authorization|bearer|credentials?|cookies?|(access|secret|private)_?keys?)$"
    r"|(^|_)(auth|access|api|hf|refresh|session)_?token$"
    r"|(api_?keys?|passwords?|passwd|passphrase)($|_(?!file|path|env|var|name|header|len))"
)
TOKEN_NAME = re.compile(r"token$|_pass$")
KEY_NAME = re.compile(r"keys?$|(^|_)(tokens|sig|signature)$")
ORDINARY_NAME = re.compile(
    r"(^|_)(eos|bos|eot|pad|unk|sep|cls|mask|start|begin|end|stop|special|think|image|video|audio|yes|no|good|bad|step"
    r"|first|last|next|per|max|min|num|prompt|answer|response|label|score|reward|fn|sort|cache)_(token|key)s?$"
)
MODEL_TOKEN = re.compile(r"\W.*\W|\W*[^\W\d]{0,10}\W*|-?[\d.]{1,7}")  # Such as `</think>`, `Yes` or an id.
SOURCE_OF_A_MIX = re.compile(r"^\.?data\.sources\.[^.]+")  # A task may be called guess_password.
URL_USER = re.compile(r"://([^\s/:@]*)(?::([^\s/]+))?@")
URL_PARAMETER = re.compile(r"[?&;]([\w.-]+)=([^\s&#;]+)")
WELL_KNOWN = re.compile(r"(?<=\bBearer )[\w.~+/=-]{8,}|\bsk-[\w-]{16,}|\b(?:hf|ghp)_[A-Za-z0-9]{30,}")
ASSIGNMENT = re.compile(r"\b([\w-]+)['\"]?\s*[=:]\s*(?=(\S*))")
COMMAND = "agent.command"
COMMAND_OPTION = re.compile(r"""(?:(?<!\S)--?([\w-]+)(?:=|\s+)|(?<!\S)(\w+)=)['"]?([^\s'"-][^\s'"]*)""")
# A name and its value in an error's text, as in `?key=...` or `{'x-api-key': '...'}`.
NAMED_VALUE = re.compile(
    r"(?P<start>[?&]|\b)(?P<name>[\w-]{1,64}+)['\"]?(?: ?[=:] ?)['\"]?(?=(?P<value>[\w.~+/=%-]{1,512}))"
)
OPAQUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w-]{20,}")
DEFAULT = re.compile(VARIABLE.pattern + r"['\"]?\s*,\s*['\"]?((?:(?!\$\{)[^}'\"])+)['\"]?\s*\}")


def shareable(config: Config) -> dict[str, Any]:
    """The nested config as JSON holds it, for checkpoints and loggers: references unresolved, and secrets masked.

    A key that takes a number or a boolean has its value even if a variable gave it, so that runs can be compared.
    """
    remember_secrets(config)
    written = masked(unresolved(config))
    numbers = {}
    for key in config.references.by_key:
        value = value_of(config, key)
        if isinstance(value, int | float):
            numbers[key] = value
    return json.loads(json.dumps(nest(written | numbers), default=str))


def has_literal_secret(config: Config) -> bool:
    """Whether `config_to_yaml` gives text that only its owner should read."""
    return bool(literal_secret_keys(config))


def literal_secret_keys(config: Config) -> list[str]:
    return [key for key, value in flatten("", unresolved(config)) if any(secrets_in(value, key))]


def remember_secrets(config: Config) -> None:
    """Teach `redact` the secrets of this config, and those in the environment, which the user's code may read too."""
    remember_literals(config.model_dump())
    remember_variables({key: written for key, (written, _) in config.references.by_key.items()})


def remember_literals(value: Any, key: str = "") -> None:
    for secret in secrets_in(value, key):
        remember(secret)


def remember_variables(written: dict[str, Any]) -> None:
    """`written` holds unresolved values by dotted key. A secret that they refer to is shown as its reference."""
    uses = [
        (name, key)
        for top, tree in written.items()
        for key, value in _leaves(tree, top)
        for name in VARIABLE.findall(str(value))
    ]
    in_plain_sight = {name for name, key in uses if key in FIELDS and key not in OPEN_DICTS}
    for name, value in os.environ.items():
        keys = [key for variable, key in uses if variable == name]
        is_opaque = bool(keys) and name not in in_plain_sight and _looks_random(value)
        if is_opaque or (keys and any(_is_secret(key, value) for key in [name, *keys])):
            remember(value, f"${{oc.env:{name}}}")
        for secret in secrets_in(value, name):
            if keys or secret != value or _looks_random(value):  # `PASSWORD=ubuntu` is no reason to mask that word.
                remember(secret)


def secrets_in(tree: Any, key: str = "") -> Iterator[str]:
    """The literal secrets in a value that stands under the dotted `key`. A reference is not one, but its default is."""
    for name, value in _leaves(tree, key):
        text = str(value)
        if name.endswith(COMMAND):
            options = [(flag or variable, word) for flag, variable, word in COMMAND_OPTION.findall(text)]
            yield from (word for option, word in options if "$" not in word and _is_secret(option, word))
        if INTERPOLATION.search(text) and VARIABLE.search(text):
            defaults = [pair for pair in DEFAULT.findall(text) if pair[1] != "null"]
            yield from (value for variable, value in defaults if _is_secret(name, value) or _is_secret(variable, value))
        elif _is_secret(name, value):
            yield text
            yield from re.findall(r"^(?:Basic|Bearer|Token) (.+)", text, re.IGNORECASE)
        found = [password or (user if _looks_random(user) else "") for user, password in URL_USER.findall(text)]
        found += [value for parameter, value in URL_PARAMETER.findall(text) if _is_secret(parameter, value)]
        yield from (secret for secret in found + WELL_KNOWN.findall(text) if secret and "${" not in secret)


def masked(tree: Any, key: str = "") -> Any:
    if isinstance(tree, dict):
        return {name: masked(child, f"{key}.{name}") for name, child in tree.items()}
    if isinstance(tree, list | tuple):
        in_command = list(secrets_in(tree, key)) if key.endswith(COMMAND) else []
        return [MASK if child in in_command else masked(child, key) for child in tree]
    for secret in sorted(secrets_in(tree, key), key=len, reverse=True):
        # Delimiters stand around it, and a short password may also be a part of the host's name.
        tree = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", MASK, str(tree))
    return redact(tree) if isinstance(tree, str) else tree


def masked_line(text: str) -> str:
    """For text that could not be parsed. Nothing says where a secret in it ends, so all after its name is masked."""
    for assignment in ASSIGNMENT.finditer(text):
        if _is_secret(assignment[1], assignment[2].strip("'\"")) and not VARIABLE.search(text[assignment.end() :]):
            return masked(text[: assignment.end()]) + MASK
    return masked(text)


def masked_error(text: str) -> str:
    """Masks what has the shape of a secret in an exception's text, where libraries quote the request that failed.

    It finds keys that no config names, such as one in a tool's source. `redact` finds those that are known.
    """
    spans = [found.span() for found in WELL_KNOWN.finditer(text)]
    for found in URL_USER.finditer(text):
        if found[2] or _looks_random(found[1]):
            spans.append(found.span(2 if found[2] else 1))
    for found in NAMED_VALUE.finditer(text):
        value = found["value"]
        if found["start"]:  # A URL's key may go by any name, such as `appid`.
            is_secret = _is_secret(found["name"], value) or bool(OPAQUE.fullmatch(value))
        else:
            is_secret = _looks_random(value) and _is_secret(found["name"], value)
        if is_secret:
            spans.append(found.span("value"))
    pieces = []
    position = 0
    for start, end in sorted(spans):
        if start >= position:
            pieces += [text[position:start], MASK]
        position = max(position, end)
    return "".join([*pieces, text[position:]])


def _leaves(tree: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, dict):
        for name, child in tree.items():
            yield from _leaves(child, f"{key}.{name}")
    elif isinstance(tree, list | tuple) and key.endswith(COMMAND):
        yield key, " ".join(map(str, tree))  # An option and its value are two items.
    elif isinstance(tree, list | tuple):
        for child in tree:
            yield from _leaves(child, key)
    else:
        yield key, tree


def _is_secret(key: str, value: Any) -> bool:
    """All that stands under a secret's name is secret, as in `credentials: {user: ..., pin: ...}`."""
    if isinstance(value, float) or str(value).strip().lower() in ("", "none", "true", "false"):
        return False
    kinds = [_kind_of_name(name) for name in SOURCE_OF_A_MIX.sub("", key).split(".")]
    text = str(value)
    is_named = "secret" in kinds or (kinds[-1] == "key" and _looks_random(text))
    is_named |= kinds[-1] == "token" and not MODEL_TOKEN.fullmatch(text)
    return is_named and not (os.path.isabs(text) and os.path.exists(text))


@lru_cache(maxsize=4096)
def _kind_of_name(name: str) -> Literal["secret", "token", "key"] | None:
    words = "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    if ORDINARY_NAME.search(words):
        return None
    if SECRET_NAME.search(words):
        return "secret"
    return "token" if TOKEN_NAME.search(words) else "key" if KEY_NAME.search(words) else None


def _looks_random(text: str) -> bool:
    """Whether the text is long, and is no sentence, column name, number, special token, path or model name."""
    is_path = "/" in text and "://" not in text and not re.search(r"[A-Za-z0-9+]{16}", text)
    return len(text) >= 12 and not is_path and not re.fullmatch(r"(?s).*\s.*|[a-z_.]+|[\d.e+-]+|<.*>", text.strip())
