"""Trained weights and AdamW state in `torch.distributed.checkpoint` files, which load on any number of ranks."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from verl_lite.devices.collectives import with_all_experts
from verl_lite.utils.checksums import Checksum
from verl_lite.utils.progress import report_progress

MOMENTS = ("exp_avg", "exp_avg_sq")


def save(weights: dict[str, nn.Parameter], optimizer: torch.optim.Optimizer, folder: Path) -> dict[Path, str]:
    """Returns the checksum of each shard file that this rank wrote, so that nobody has to read it again."""
    writer: Any = dcp.FileSystemWriter(folder)
    streams: dict[Path, _SummingStream] = {}

    @contextmanager
    def create_stream(path: Path, mode: str) -> Iterator[_SummingStream]:
        with Path(path).open("wb") as file:
            stream = _SummingStream(file)
            streams[Path(path)] = stream
            try:
                yield stream
            except RuntimeError as error:  # torch.save turns the system's error into one about a file position.
                raise stream.error or error from None

    writer.fs.create_stream = create_stream
    dcp.save(_state(weights, optimizer), storage_writer=writer)
    return {path: str(stream.checksum) for path, stream in streams.items() if path.suffix == ".distcp"}


def load(weights: dict[str, nn.Parameter], optimizer: torch.optim.Optimizer | None, folder: Path) -> None:
    state = _state(weights, optimizer) if optimizer else {"model": _detached(weights)}
    dcp.load(state, checkpoint_id=folder)


def load_weights_alone(weights: dict[str, nn.Parameter], folder: Path) -> None:
    """Load into a whole model, in this process alone."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load({"model": _detached(weights)}, checkpoint_id=folder, no_dist=True)


def weight_names(folder: Path) -> set[str]:
    keys = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    return {key.removeprefix("model.") for key in keys if key.startswith("model.")}


def shard_sizes(folder: Path) -> dict[Path, int]:
    """Each file that the folder's `.metadata` refers to, and how long it must be."""
    sizes: dict[Path, int] = {}
    for place in dcp.FileSystemReader(folder).read_metadata().storage_data.values():
        path = folder / place.relative_path
        sizes[path] = max(sizes.get(path, 0), place.offset + place.length)
    return sizes


def allocate_moments(optimizer: torch.optim.Optimizer) -> None:
    """AdamW would wait for its first step, by when the rollout has sized itself to memory that is not there."""
    for weight in optimizer.param_groups[0]["params"]:
        if not optimizer.state[weight]:
            moments = {name: torch.zeros_like(weight) for name in MOMENTS}
            optimizer.state[weight].update(moments, step=torch.zeros((), device=weight.device))


class _SummingStream:
    """A file that can only be appended to, and that keeps a checksum of what is written."""

    def __init__(self, file: BinaryIO) -> None:
        self.checksum = Checksum()
        self.error: OSError | None = None
        self.tell = file.tell
        self.close = file.close
        self._file = file

    def write(self, data: Any) -> int:
        report_progress()
        self.checksum.update(data)
        return self._noting_errors(self._file.write, data)

    def flush(self) -> None:
        self._noting_errors(self._file.flush)

    def fileno(self) -> int:
        """torch asks for the descriptor in order to fsync, which would miss what is still in the buffer."""
        self.flush()
        return self._file.fileno()

    def _noting_errors(self, operation: Any, *arguments: Any) -> Any:
        try:
            return operation(*arguments)
        except OSError as error:
            self.error = OSError(error.errno, error.strerror, os.fspath(self._file.name))
            raise self.error from None


def _state(weights: dict[str, nn.Parameter], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The live tensors, so loading fills them in place. These names are part of the checkpoint format."""
    optimizer_state = {name: _detached(optimizer.state[weight]) for name, weight in weights.items()}
    return {"model": _detached(weights), "optimizer": optimizer_state}


def _detached(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: with_all_experts(weight.detach()) for name, weight in weights.items()}
