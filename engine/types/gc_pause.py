"""Holds Python's garbage collection back for a moment."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    if was_enabled:  # or another thread has paused it, and may resume it at any moment
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
