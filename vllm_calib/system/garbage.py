"""Spare the garbage collector from searching all imports, which takes seconds of a start."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_blocks = 0
"""Those of `heap_frozen` that are open."""


@contextmanager
def importing() -> Iterator[None]:
    """Collect no garbage inside the block, and count what it made as old afterwards."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        with heap_frozen():
            if was_enabled:
                gc.enable()


@contextmanager
def heap_frozen() -> Iterator[None]:
    """Hide all present objects from the collector. A forked engine would search them nine times."""
    global _blocks
    was_frozen = _blocks or gc.get_freeze_count()  # which is slow if there are many
    gc.freeze()
    _blocks += 1
    try:
        yield
    finally:
        _blocks -= 1
        if not was_frozen:
            gc.unfreeze()
