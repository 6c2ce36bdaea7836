"""Overlap reading with writing, in bounded memory."""

from __future__ import annotations

import itertools
import queue
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import TypeVar

T = TypeVar("T")


def read_ahead(
    items: Generator[T, None, None], depth: int = 4, meanwhile: Callable[[], object] | None = None
) -> Generator[T, None, None]:
    """`items`, produced in a thread of their own, at most `depth` ahead. Errors arrive in their place.

    `meanwhile` is called if the first item is slow to come.
    """
    ready: queue.Queue[tuple[T] | BaseException | None] = queue.Queue(depth)
    abandoned = threading.Event()

    def produce() -> None:
        try:
            with closing(items):
                for item in items:
                    ready.put((item,))
                    if abandoned.is_set():
                        break
        except BaseException as error:
            ready.put(error)
        ready.put(None)

    threading.Thread(target=produce, name="tidegate-read", daemon=True).start()
    try:
        entry = ready.get(timeout=0.05 if meanwhile else None)
    except queue.Empty:
        assert meanwhile
        meanwhile()
        entry = ready.get()
    try:
        while entry is not None:
            if isinstance(entry, BaseException):
                raise entry
            yield entry[0]
            entry = ready.get()
    finally:
        # Wait for the producer to let go: its connection is about to be used by another thread.
        abandoned.set()
        while entry is not None:
            entry = ready.get()


def unless_empty(items: Iterator[T]) -> Iterator[T] | None:
    for first in items:
        return itertools.chain([first], items)
    return None
