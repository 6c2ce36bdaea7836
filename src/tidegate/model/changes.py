"""The changes that a tracker passes to a mode, and the streams of rows and events in them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from tidegate.model.filters import EVERYTHING, NOTHING, Filter, any_of
from tidegate.model.results import Notice
from tidegate.model.schema import Column

if TYPE_CHECKING:
    import pyarrow as pa

Position = dict[str, Any]  # stored as JSON; only the tracker that wrote it can read it
Batches = Generator["pa.RecordBatch", None, None]
BATCH_BYTES = 2 << 20


class Chunk(Struct, frozen=True):
    """Rows in a database's own format, which only a database of the same kind can read."""

    data: Any
    rows: int


TextMask = Callable[[bytes], bytes]  # masks one text in UTF-8


class Rows(Struct, frozen=True):
    """A lazy stream of rows.

    The caller calls one of its functions, once, and closes the generator that it gets.
    `batches` gives Arrow batches of about `BATCH_BYTES`, with every value as text (see
    `tidegate.values`).
    """

    columns: tuple[Column, ...]
    batches: Callable[[], Batches]
    chunks: Callable[[], Generator[Chunk, None, None]] | None = None
    # Like `chunks`, with the text columns at these positions masked and moved to the front.
    masked_chunks: Callable[[Mapping[int, TextMask]], Generator[Chunk, None, None]] | None = None
    masked_first: tuple[int, ...] = ()  # those positions, if `chunks` is such a stream
    # Like `batches`, but the columns at these positions may be typed (see `tidegate.values.typed`).
    typed_batches: Callable[[Collection[int]], Batches] | None = None


def moved_to_front(columns: Sequence[Column], positions: Sequence[int]) -> list[Column]:
    others = [column for position, column in enumerate(columns) if position not in positions]
    return [*(columns[position] for position in positions), *others]


UPSERT = "u"
MOVED = "m"
DELETE = "d"
TRUNCATE = "t"


class NativeEvents(Struct, frozen=True):
    """Events whose values have the database's own format, for a database of the same kind."""

    read: Callable[[Sequence[Column]], Batches]  # as `Events.read`, but the values are opaque
    # Encodes batches of such values, which may have int64 columns too.
    chunks: Callable[[Batches], Generator[Chunk, None, None]]


class Events(Struct, frozen=True):
    """Changes in the order of their commits, none collapsed.

    Unlike `Rows`, they can be read more than once.

    `read` gives batches that have the columns asked for, as text, and then these:

        kind       string  one of:
                           UPSERT
                           DELETE, which needs only the key, or the whole row if there is no key
                           MOVED, an upsert of a row whose old key the DELETE just before it removed
                           TRUNCATE
        commit     int64   the same for events that became visible together
        time       int64   of the commit, in microseconds since 1970; NULL if unknown
        unchanged  string  NULL, or a JSON array of the columns that the source left out because
                           their values did not change
    """

    read: Callable[[Sequence[Column]], Batches]
    count: int
    unchanged: frozenset[str] = frozenset()  # the columns that some event leaves out
    native: NativeEvents | None = None  # the same events, if none leaves out a column


class Reject(Struct, frozen=True):
    """A message or line that could not be read."""

    origin: str  # where to find it: a file and line, or a partition and offset
    reason: str
    content: bytes
    key: bytes | None = None


class Changes(Struct, frozen=True):
    """What a tracker found.

    Nothing is read until the rows are asked for, so `plan` and `verify` use it too.
    """

    rows: Filter  # the source rows to upsert
    reason: str
    position: Position | None = None  # what to save with them
    watermark: str | None = None
    # The keys for which `rows` is complete: a target row that matches `covers` and is not in `rows`
    # was deleted. This is never a cursor range, because rows move out of such a range.
    covers: Filter = NOTHING
    # `covers` has every key that was deleted, so no scan need look for more.
    finds_deletes: bool = False
    has_lost_rows: bool = False  # rows are known to have gone, as with a partition that was dropped
    defers_deletes: bool = False  # the load does not search for deletes, since the audit finds them
    deletes_within: Filter = EVERYTHING  # the only target rows that may be deleted
    mends: bool = False  # the target is known to be damaged, so it may even hold a key twice
    groups: tuple[str, ...] = ()  # read all rows that share these columns with one of `rows`
    share: float | None = None  # what part of the table `rows` is, where the tracker knows
    # Whether each of `rows` is known to have been written since the last run. `verify` calls only
    # those pending.
    are_written: bool = True
    # Rows that the last run read too, and how many they were then.
    window: tuple[Filter, int] | None = None
    # The saved position cannot be used any more, so `rows` is a full read that nobody asked for.
    gap: bool = False
    warnings: tuple[Notice, ...] = ()
    events: Events | None = None  # applied before `rows`
    # Like `covers`, for keys that no filter can select in the target. It takes the key's columns,
    # and returns their values.
    touched: Callable[[Sequence[Column]], Rows] | None = None
    rejects: Callable[[], Iterable[Reject]] | None = None  # for the quarantine, if there are any
    acknowledge: Callable[[], None] | None = None  # tells the source, once a sync has committed
    # The source has no table behind its changes, so no fuller read can take their place.
    is_all: bool = False
    # These changes are also all that the source still has.
    starts_over: bool = False

    @property
    def is_full(self) -> bool:
        return self.rows == EVERYTHING or self.starts_over

    def after(self, earlier: Changes | None) -> Changes:
        """Combine these changes with a tracker's `earlier` ones, and keep the tracker's position.

        If the tracker must read all rows, its changes are left for a later run.
        """
        if earlier is None or earlier.is_full or self.position == {}:
            return self
        return replace(
            earlier,
            rows=any_of(earlier.rows, self.rows),
            reason=self.reason,
            covers=self.covers,
            finds_deletes=self.finds_deletes and earlier.finds_deletes,
            deletes_within=self.deletes_within if earlier.finds_deletes else EVERYTHING,
            mends=self.mends,
            warnings=(*earlier.warnings, *self.warnings),
        )


class Counts(Struct, frozen=True):
    read: int = 0
    inserted: int = 0
    updated: int = 0
    deleted: int = 0

    @property
    def changed(self) -> int:
        return self.inserted + self.updated + self.deleted

    def __sub__(self, other: Counts) -> Counts:
        return Counts(
            read=self.read - other.read,
            inserted=self.inserted - other.inserted,
            updated=self.updated - other.updated,
            deleted=self.deleted - other.deleted,
        )

    def __add__(self, other: Counts) -> Counts:
        return Counts(
            read=self.read + other.read,
            inserted=self.inserted + other.inserted,
            updated=self.updated + other.updated,
            deleted=self.deleted + other.deleted,
        )
