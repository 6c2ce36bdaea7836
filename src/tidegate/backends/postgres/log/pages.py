"""Decode a range of the log once, and buffer its changes by table."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib import import_module
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from tidegate.backends.postgres import catalog
from tidegate.backends.postgres.log.positions import SnapshotPosition
from tidegate.model.changes import BATCH_BYTES
from tidegate.model.schema import Table, TableName

if TYPE_CHECKING:
    from tidegate.backends.postgres.log.pgoutput import RelationMessage
    from tidegate.runtime.spools import Kept, Spool

_ROWS = frozenset(b"IUD")
_BEGIN = ord("B")
_COMMIT = ord("C")
_RELATION = ord("R")
_TRUNCATE = ord("T")
_MOST_WAITING = 2 * BATCH_BYTES  # bytes of unparsed messages, over all tables
_head = itemgetter(slice(5))  # a message's letter, and the oid of a row's table
_parser = ThreadPoolExecutor(1, "tidegate-parse")


class Commit(NamedTuple):
    lsn: int
    time: int  # in microseconds


class Page(Struct, frozen=True):
    """Consecutive rows that have the same columns, or a truncate if `rows` is None."""

    first: int
    last: int
    time: int = 0
    shape: RelationMessage | None = None
    rows: Kept | None = None


class LogRange(Struct, frozen=True):
    """A table's pages, limited to the commits in `[start, until)` that are not in `left_out`."""

    pages: list[Page]
    start: int
    until: int
    left_out: frozenset[int]
    end: int  # after loading this range, the table has every commit before this LSN
    last_commit: Commit | None  # to any published table, before `until`
    # If the values are binary, this reads the same range from the log again, as text.
    read_text: Callable[[], LogRange] | None = None

    @property
    def is_binary(self) -> bool:
        return self.read_text is not None

    def in_text(self) -> LogRange:
        if self.read_text:
            return self.read_text()
        return self


@dataclass
class _TableBuffer:
    oids: frozenset[bytes]
    pages: list[Page] = field(default_factory=list)
    latest: int = -1
    shape: RelationMessage | None = None  # of the messages that wait to be parsed
    messages: list[bytes] = field(default_factory=list)
    lsns: array[int] = field(default_factory=lambda: array("q"))
    times: array[int] = field(default_factory=lambda: array("q"))


def _oids(table: Table) -> frozenset[bytes]:
    return frozenset(oid.to_bytes(4) for oid in (int(catalog.oid_of(table)), *table.parts))


def start_parser() -> None:
    """Import Arrow, which is slow, while the server decodes."""
    _parser.submit(import_module, "tidegate.backends.postgres.log.pgoutput")


class Pages:
    """The decoded changes of every commit from `start` up to `reached`."""

    def __init__(self, start: int, tables: Iterable[Table], is_binary: bool) -> None:
        self.is_binary = is_binary
        self.start = self.reached = start
        self._buffers: dict[TableName, _TableBuffer] = {}
        self._buffers_by_oid: dict[bytes, list[_TableBuffer]] = {}
        self._last_commits: dict[bytes, int] = {}  # the last commit to each relation
        self._shapes: dict[bytes, RelationMessage] = {}
        self._lsns = array("q")
        self._xids = array("L")
        self._times = array("q")
        self._lsn = 0
        self._time = 0
        self._waiting = 0
        self._spool: Spool | None = None
        self._parsing: Future[Kept] | None = None
        for table in tables:
            self.cover(table, start)

    def cover(self, table: Table, start: int) -> bool:
        """Buffer the table's changes from now on. Return False if some were already missed.

        Only changes from `start` on count as missed.
        """
        known = self._buffers.get(table.name) or _TableBuffer(frozenset())
        oids = _oids(table)
        if start < self.start or any(
            self._last_commits.get(oid, -1) >= start for oid in oids ^ known.oids
        ):
            return False
        if oids != known.oids:
            known.oids = oids
            self._buffers[table.name] = known
            self._buffers_by_oid = {}
            for buffer in self._buffers.values():
                for oid in buffer.oids:
                    self._buffers_by_oid.setdefault(oid, []).append(buffer)
        return True

    def add(self, messages: list[bytes]) -> None:
        if not messages:
            return
        from tidegate.backends.postgres.log import pgoutput

        for head, group in groupby(messages, _head):
            letter = head[0]
            if letter in _ROWS:
                self._add_rows(head[1:], list(group))
                continue
            for message in group:
                if letter == _BEGIN:
                    self._begin(*pgoutput.begin(message))
                elif letter == _COMMIT:
                    self.reached = max(self.reached, self._lsn + 1)
                elif letter == _RELATION:
                    self._add_shape(head[1:], pgoutput.relation(message))
                elif letter == _TRUNCATE:
                    self._add_truncate(pgoutput.truncated(message))
        self._waiting += sum(map(len, messages)) + 100 * len(messages)
        if self._waiting > _MOST_WAITING:
            for buffer in self._buffers.values():
                self._parse(buffer)
            self._waiting = 0

    @property
    def _is_repeated(self) -> bool:
        """Whether the transaction at hand was received before. A peek repeats earlier peeks."""
        return self._lsn < self.reached

    def _begin(self, lsn: int, time: int, xid: int) -> None:
        self._lsn = lsn
        self._time = time
        if not self._is_repeated:
            self._lsns.append(lsn)
            self._xids.append(xid)
            self._times.append(time)

    def _add_shape(self, oid: bytes, shape: RelationMessage) -> None:
        """Equal shapes become one object, which is quick to compare."""
        equal_shapes = (known for known in self._shapes.values() if known == shape)
        self._shapes[oid] = next(equal_shapes, shape)

    def _add_rows(self, oid: bytes, messages: list[bytes]) -> None:
        if self._is_repeated:
            return
        self._last_commits[oid] = self._lsn
        for buffer in self._buffers_by_oid.get(oid, ()):
            if buffer.shape is not self._shapes[oid]:
                self._parse(buffer)
                buffer.shape = self._shapes[oid]
            buffer.messages += messages
            buffer.lsns += array("q", [self._lsn]) * len(messages)
            buffer.times += array("q", [self._time]) * len(messages)

    def _add_truncate(self, oids: list[bytes]) -> None:
        if self._is_repeated:
            return
        for oid in oids:
            self._last_commits[oid] = self._lsn
            for buffer in self._buffers_by_oid.get(oid, ()):
                self._parse(buffer)
                buffer.pages.append(Page(self._lsn, self._lsn, self._time))
                buffer.latest = self._lsn

    def _parse(self, buffer: _TableBuffer) -> None:
        if not buffer.messages:
            return
        from tidegate.backends.postgres.log import pgoutput
        from tidegate.runtime.spools import Spool

        assert buffer.shape
        self._spool = self._spool or Spool()
        spool = self._spool
        arguments = (buffer.messages, buffer.lsns, buffer.times, buffer.shape, self.is_binary)
        if self._parsing:
            self._parsing.result()  # one at a time, or messages would pile up
        # Arrow releases the GIL while it parses, so the next messages are received meanwhile.
        parsed = _parser.submit(lambda: spool.keep(pgoutput.rows(*arguments)))
        self._parsing = parsed
        buffer.pages.append(
            Page(
                first=buffer.lsns[0],
                last=buffer.lsns[-1],
                shape=buffer.shape,
                rows=lambda: parsed.result()(),
            )
        )
        buffer.latest = buffer.lsns[-1]
        buffer.messages = []
        buffer.lsns = array("q")
        buffer.times = array("q")

    def latest(self) -> dict[TableName, int]:
        """Return the LSN of each table's last commit, even if only a part of it has arrived."""
        return {
            name: buffer.lsns[-1] if buffer.lsns else buffer.latest
            for name, buffer in self._buffers.items()
        }

    def between(
        self, table: Table, start: int, before: SnapshotPosition, now: SnapshotPosition
    ) -> LogRange:
        """Return the commits from `start` on that are visible in `now` but not in `before`."""
        buffer = self._buffers[table.name]
        self._parse(buffer)
        first = bisect_left(self._lsns, start)
        last = bisect_left(self._lsns, now.lsn)
        known = bisect_left(self._lsns, before.lsn)
        unseen = [
            lsn
            for lsn, xid in zip(self._lsns[first:last], self._xids[first:last], strict=True)
            if not now.sees(lsn, xid)
        ]
        seen = [
            lsn
            for lsn, xid in zip(self._lsns[first:known], self._xids[first:known], strict=True)
            if before.sees(lsn, xid)
        ]
        pages = [page for page in buffer.pages if page.last >= start and page.first < now.lsn]
        return LogRange(
            pages=pages,
            start=start,
            until=now.lsn,
            left_out=frozenset(unseen + seen),
            end=min(unseen, default=now.lsn),
            last_commit=self.last_commit(before=now.lsn),
        )

    def last_commit(self, before: int) -> Commit | None:
        count = bisect_left(self._lsns, before)
        if not count:
            return None
        return Commit(self._lsns[count - 1], self._times[count - 1])

    def forget(self, before: int) -> None:
        if before <= self.start:
            return
        self.start = before
        self._spool = None  # the old spool is freed with its last page
        self.reached = max(self.reached, before)
        count = bisect_left(self._lsns, before)
        del self._lsns[:count], self._xids[:count], self._times[:count]
        for buffer in self._buffers.values():
            buffer.pages = [page for page in buffer.pages if page.last >= before]
