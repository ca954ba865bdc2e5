"""What is wrong with a config, and how that is told."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from verl_lite.errors import ConfigError
from verl_lite.utils.redaction import redact

Fix = dict[str, Any]


@dataclass
class Violation:
    """`fixes` are alternatives, the preferred one first."""

    key: str
    reason: str
    fixes: list[Fix] = field(default_factory=list)

    def __str__(self) -> str:
        options = "\n     or  ".join(map(as_overrides, self.fixes))
        return f"{self.key}: {self.reason}" + (f"\n    use  {options}" if options else "")


def violation(key: str, reason: str, *valid_values: Any) -> Violation:
    return Violation(key, reason, [{key: value} for value in valid_values])


def as_overrides(fix: Fix) -> str:
    return " ".join(f"{key}={as_text(value)}" for key, value in fix.items())


def as_text(value: Any) -> str:
    """A value as it is written in an override."""
    is_plain = isinstance(value, str) and re.fullmatch(r"[\w./+-]+", value)
    return value if is_plain else json.dumps(value, separators=(",", ":"), default=str)


def preferred_fix(violations: Sequence[Violation]) -> Fix:
    return {key: value for found in violations if found.fixes for key, value in found.fixes[0].items()}


def refuse(violations: Sequence[Violation]) -> None:
    """Raise one ConfigError for all of them, if there are any."""
    if not violations:
        return
    lines = [f"The config has {len(violations)} problem{'s' if len(violations) > 1 else ''}:"]
    lines += [f"- {found}" for found in violations]
    if len(violations) > 1 and all(found.fixes for found in violations):
        lines.append(f"To fix them all, add: {as_overrides(preferred_fix(violations))}")
    raise ConfigError(redact("\n".join(lines)))
