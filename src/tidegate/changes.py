"""The value that passes from a tracker to a mode, and the stream of rows that it names."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tidegate.filters import EVERYTHING, NOTHING, Filter
from tidegate.results import Notice
from tidegate.schema import Column

if TYPE_CHECKING:
    import pyarrow as pa

Position = dict[str, Any]  # stored as JSON; only the tracker that wrote it can read it
Batches = Generator["pa.RecordBatch", None, None]
BATCH_BYTES = 2 << 20


@dataclass(frozen=True)
class Chunk:
    """Some rows in a database's own form, which only a database of the same kind can take."""

    data: Any
    rows: int


@dataclass(frozen=True)
class Rows:
    """A lazy stream. Its reader calls one of the two functions, once, and closes what it gets.

    `batches` gives Arrow batches of about `BATCH_BYTES`, every value as text (see `tidegate.values`).
    """

    columns: tuple[Column, ...]
    batches: Callable[[], Batches]
    chunks: Callable[[], Generator[Chunk, None, None]] | None = None


@dataclass(frozen=True)
class Changes:
    """What a tracker found. Nothing is read until the rows are asked for, so `plan` and `verify` use it too."""

    rows: Filter  # the source rows to upsert
    reason: str
    position: Position | None = None  # what to save with them
    watermark: str | None = None
    # The keys that `rows` describes completely: target rows among them that it lacks were deleted.
    # Never a cursor range, which rows move out of.
    covers: Filter = NOTHING
    finds_deletes: bool = False  # `covers` has every key that was deleted, so no scan need look for more
    deletes_within: Filter = EVERYTHING  # the only target rows that may be deleted
    mends: bool = False  # the target is known to be damaged, so it may even hold a key twice
    groups: tuple[str, ...] = ()  # read all rows that share these columns with one of `rows`
    share: float | None = None  # what part of the table `rows` is, where the tracker knows
    gap: bool = False  # the position no longer serves, so `rows` is a full read that nobody asked for
    warnings: tuple[Notice, ...] = ()

    @property
    def is_full(self) -> bool:
        return self.rows == EVERYTHING


@dataclass(frozen=True)
class Counts:
    read: int = 0
    inserted: int = 0
    updated: int = 0
    deleted: int = 0

    def __add__(self, other: Counts) -> Counts:
        return Counts(
            self.read + other.read,
            self.inserted + other.inserted,
            self.updated + other.updated,
            self.deleted + other.deleted,
        )
