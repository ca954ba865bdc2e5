"""Remembers which values came from `${oc.env:...}`, so that files can hold the reference and not the value."""

import os
import re
from typing import Any

from omegaconf.grammar_parser import parse

from verl_lite.config.keys import map_strings, value_in
from verl_lite.config.schema import Config

VARIABLE = re.compile(r"\$\{\s*oc\.env\s*:\s*['\"]?(\w+)")
INTERPOLATION = re.compile(r"(?<!\\)(?:\\\\)*\$\{")
PLACEHOLDERS = "_placeholders_"


class Placeholders:
    """Stands in for each reference to the environment while OmegaConf fills in all other interpolations.

    With `a: ${oc.env:KEY}`, the value `${a}-${now:%Y}` is filled in to `_placeholders_0_-2025`, and `restore` turns
    that into `${oc.env:KEY}-2025`.
    """

    def __init__(self) -> None:
        self._references: list[str] = []

    def insert(self, text: str) -> str:
        # The outermost interpolation is kept whole, as in `${oc.decode:${oc.env:N}}`.
        for found in reversed(parse(text).text().interpolation() if "oc.env" in text else []):
            start = found.start.start
            end = found.stop.stop + 1
            if "oc.env" in text[start:end]:
                self._references.append(text[start:end])
                text = f"{text[:start]}${{{PLACEHOLDERS}.{len(self._references) - 1}}}{text[end:]}"
        return text

    def as_settings(self) -> dict[str, list[str]]:
        return {PLACEHOLDERS: [f"{PLACEHOLDERS}{index}_" for index in range(len(self._references))]}

    def restore(self, text: str) -> str:
        pattern = rf"(\\*){PLACEHOLDERS}(\d+)_"
        return re.sub(pattern, lambda match: 2 * match[1] + self._references[int(match[2])], escape(text))


def escape(text: str) -> str:
    """Text in which OmegaConf finds nothing to fill in."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def unresolved(config: Config) -> dict[str, Any]:
    """Every key, as OmegaConf reads it back. A value that was replaced after loading has lost its reference."""
    present = config.model_dump()
    tree = map_strings(present, escape)
    for key, (written, loaded) in config.references.by_key.items():
        section, _, name = key.rpartition(".")
        value_in(tree, section)[name] = _as_written(value_in(present, key), loaded, written)
    return tree


def _as_written(value: Any, loaded: Any, written: Any) -> Any:
    if isinstance(value, dict) and isinstance(written, dict):
        return {name: _as_written(child, loaded.get(name), written.get(name)) for name, child in value.items()}
    if "${" not in str(written):
        return map_strings(value, escape)
    if value == loaded:
        return written
    if isinstance(value, list) and isinstance(loaded, list):
        items = written if isinstance(written, list) else [written]  # One file may be given without a list.
        if len(value) == len(loaded) == len(items):
            return list(map(_as_written, value, loaded, items))
    if isinstance(value, str) and isinstance(loaded, str) and os.path.isabs(value):
        # The pre-flight has made the path absolute, so that it holds from any working directory.
        path = os.path.expanduser(loaded)
        if os.path.realpath(path) == os.path.realpath(value):
            return written if os.path.isabs(path) else f"{escape(os.getcwd())}/{written}"
    return map_strings(value, escape)
