"""Names a run's folder after its swept values."""

import hashlib
import json
import re
from typing import Any

from verl_lite.config.short_keys import short_keys

# Such a name needs no quotes in a shell or in an override, and is valid on every file system.
PLAIN = re.compile(r"[A-Za-z0-9.-]+(_[A-Za-z0-9.-]+)*")
LONGEST_VALUE, LONGEST_NAME = 32, 120


def run_name(values: dict[str, str]) -> str:
    """The name depends on nothing but these values, so other runs can join the sweep.

    >>> run_name({"trainer.seed": "2", "actor_rollout_ref.actor.optim.lr": "1e-06"})
    'lr-1e-06_seed-2'
    """
    parts = sorted(f"{_plain(short)}-{_short_value(values[key])}" for key, short in short_keys(values).items())
    name = "_".join(parts) or "run"
    return name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 7]}-{checksum(values)[:6]}"


def checksum(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:10]


def _short_value(value: str) -> str:
    """A path is known by its last part. The checksum keeps values apart that were shortened to the same text."""
    if PLAIN.fullmatch(value) and len(value) <= LONGEST_VALUE:
        return value
    readable = _plain(value.rstrip("/").rpartition("/")[2])[:LONGEST_VALUE]
    return f"{readable}-{checksum(value)[:6]}".lstrip("-")


def _plain(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._]+", "-", text).strip("-")
