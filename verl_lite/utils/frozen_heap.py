"""Keeps the garbage collector away from the objects that a long piece of work starts with."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def frozen_heap() -> Iterator[None]:
    """A large step makes enough objects for several full collections, and each would walk all that torch imported.

    Afterwards the objects can be collected again, unless the program had frozen some of its own.
    """
    was_frozen = gc.get_freeze_count() > 0
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()
