"""Finds the files that hold a checkpoint's weights, in a folder or on the hub."""

import json
from pathlib import Path

from safetensors import safe_open
from transformers.utils import cached_file

WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def file_of(path: str, name: str) -> str | None:
    return cached_file(path, name, _raise_exceptions_for_missing_entries=False)


def files_by_tensor(path: str) -> dict[str, str]:
    """The name of each tensor's safetensors file. As in transformers, a whole file comes before an index."""
    whole = file_of(path, WHOLE)
    if whole:
        with safe_open(whole, "pt") as weights:
            return dict.fromkeys(weights.keys(), WHOLE)
    index = file_of(path, INDEX)
    if not index:
        return {}
    return json.loads(Path(index).read_bytes())["weight_map"]
