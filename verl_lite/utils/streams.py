"""Output that nobody reads any more must not end a run."""

import os
import sys
from typing import Any, TextIO

from verl_lite.utils.redaction import printable


def on_a_terminal() -> bool:
    return sys.stdout is not None and not sys.stdout.closed and sys.stdout.isatty()


def write_line(text: str, stream: TextIO) -> None:
    """tqdm keeps a progress bar whole, but under one lock, with which a blocked stdout would silence stderr too."""
    text = printable(text)
    if on_a_terminal():
        from tqdm import tqdm

        tqdm.write(text, stream)
    else:
        print(text, file=stream, flush=True)


def forgive_lost_output() -> None:
    """From now on, what cannot be written to stdout or stderr is dropped, whoever prints it."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        if getattr(sys, name) is None:  # It was closed at the start, so the next file opened would take its place.
            _to_nowhere(descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w", closefd=False))
        stream = getattr(sys, name)
        if not isinstance(stream, _Forgiving):
            setattr(sys, name, _Forgiving(stream))


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, operation: Any, *arguments: str) -> None:
        try:
            operation(*arguments)
        except OSError:  # The reader has gone, or the disk is full.
            _to_nowhere(self._stream.fileno())


def _to_nowhere(descriptor: int) -> None:
    nowhere = os.open(os.devnull, os.O_WRONLY)
    if nowhere != descriptor:
        os.dup2(nowhere, descriptor)
        os.close(nowhere)
    os.set_inheritable(descriptor, True)
