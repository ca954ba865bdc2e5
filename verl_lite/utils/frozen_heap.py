"""Keeps the garbage collector from walking the same live objects again and again during a long piece of work."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# A large step holds 300,000 objects until it ends. At Python's default of 700, it pays for 500 collections.
OBJECTS_BETWEEN_COLLECTIONS = 50_000


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Collections are rare in this block, and leave out the objects that it began with, such as torch's modules.

    Afterwards those objects can be collected again, unless the program had frozen some of its own.
    """
    was_frozen = gc.get_freeze_count() > 0
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        if not was_frozen:
            gc.unfreeze()
