"""Finds the files that hold a checkpoint's weights, in a folder or on the hub."""

import json
from collections.abc import Iterator
from pathlib import Path

from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
PICKLED_WHOLE = "pytorch_model.bin"
PICKLED_INDEX = "pytorch_model.bin.index.json"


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


def stored_tensor(path: str, name: str) -> Tensor | None:
    """One tensor of a checkpoint in either format, or None if it has none of that name."""
    if files := files_by_tensor(path):
        if name not in files:
            return None
        with safe_open(file_of(path, files[name]), "pt") as weights:
            return weights.get_tensor(name)
    file = file_of(path, PICKLED_WHOLE)
    if not file and (index := file_of(path, PICKLED_INDEX)):
        shard = json.loads(Path(index).read_bytes())["weight_map"].get(name)
        file = shard and file_of(path, shard)
    return load_state_dict(file).get(name) if file else None


def fp32_tensors(path: str) -> Iterator[tuple[str, Tensor]]:
    for file in sorted(set(files_by_tensor(path).values())):
        with safe_open(file_of(path, file), "pt") as weights:
            for name in weights.keys():  # noqa: SIM118
                if weights.get_slice(name).get_dtype() == "F32":
                    yield name, weights.get_tensor(name)
