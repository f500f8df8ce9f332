"""Let the steps of a copy, such as hashing and writing, run beside each other."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from typing import TypeVar

T = TypeVar("T")


def beside(work: Callable[[T], object], items: Iterable[T]) -> Iterator[T]:
    """Yield each item while a thread does `work` on it. All of that is done when this ends."""
    with ThreadPoolExecutor(1) as pool:
        last: Future[object] | None = None
        for item in items:
            if last is not None:
                last.result()
            last = pool.submit(work, item)
            yield item
        if last is not None:
            last.result()


@contextmanager
def flushing(descriptor: int) -> Iterator[None]:
    """The disk takes a file while it is written, so that its sync has little left to wait for."""
    ended = Event()

    def flush() -> None:
        while not ended.wait(0.05):
            os.fdatasync(descriptor)

    with ThreadPoolExecutor(1) as pool:
        flushed = pool.submit(flush)
        try:
            yield
        finally:
            ended.set()
        flushed.result()
