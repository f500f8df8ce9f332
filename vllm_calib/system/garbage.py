"""Python looks for garbage through all that is imported, which takes seconds of a start."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """It does not look meanwhile, and what was made counts as old afterwards."""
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
    """A forked engine collects garbage nine times as it starts, each time through all imports."""
    was_frozen = gc.get_freeze_count()
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()
