"""Keeps the garbage collector away from torch and transformers."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def heavy_imports() -> Iterator[None]:
    """These imports leave 700,000 objects, and walking them would slow the import, every large step, and the exit.

    What exists afterwards is never collected, so this is only for the start of a process that is ours.
    """
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        gc.enable()
