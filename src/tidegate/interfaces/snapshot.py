"""The interface of a snapshot: one consistent view of a source's tables.

A source must write `describe` and `read`. All other methods have defaults that are built on those
two, and work in this process. Override them where the database can do the work itself.
"""

from __future__ import annotations

import hashlib
import heapq
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import cast

from msgspec import Struct

from tidegate.errors import UsageError
from tidegate.model.changes import Batches, Position, Rows
from tidegate.model.filters import (
    EVERYTHING,
    NOTHING,
    All,
    Bound,
    Filter,
    Groups,
    NotNull,
    Ranges,
    all_of,
)
from tidegate.model.schema import Column, Kind, Table, TableName

# For each key range that has rows, by its number: the count of its rows, and a sum over them.
RangeSums = dict[int, tuple[int, int]]


class Probe(Struct, frozen=True):
    """A question about a small table. The answer is its count of `rows`, and one more number."""

    table: Table
    limit: int  # the count may stop here, and the other number then means nothing
    rows: Filter = EVERYTHING
    # The other number is the count of these rows, or the digest of these columns, or else 0.
    matching: Filter | None = None
    digested: tuple[Column, ...] = ()


class Snapshot(ABC):
    """One consistent, read-only view of a source.

    Every read in a snapshot must see the same committed data. Callers keep at most one of its
    streams open at a time.
    """

    # The source keeps old versions only for a while, so a long read may go on with newer rows.
    may_expire = False
    can_digest_text = False  # whether the backend has `digest_text`

    @abstractmethod
    def describe(self, name: TableName) -> Table | None:
        """Return the definition of a table or view, or None if it does not exist."""

    @abstractmethod
    def read(self, table: Table, columns: Sequence[Column], rows: Filter) -> Batches:
        """Stream these columns of `rows`, in any order, as text (see `tidegate.values`).

        `rows` has only the conditions that `can_filter` accepted, so by default it is `EVERYTHING`.
        If the read fails, the stream must raise. It must never just end early.
        """

    def can_filter(self, table: Table, rows: Filter) -> bool:
        """Return whether `read` can apply this condition exactly. If not, `scan` applies it."""
        return False

    # Definitions

    def describe_all(self, names: Sequence[TableName]) -> dict[TableName, Table]:
        """Describe many tables, and leave out those that do not exist.

        Override this if the catalog can answer for all of them at once.
        """
        return {name: table for name in names if (table := self.describe(name))}

    def existing(self, name: TableName) -> Table:
        """Describe a table that must exist, or raise `UsageError`."""
        table = self.describe(name)
        if table is None:
            raise UsageError(f'Table "{name.name}" does not exist any more.', "no_such_table")
        return table

    def describe_query(self, sql: str) -> tuple[Column, ...]:
        """Return the columns of the result of the user's `query`, in order."""
        raise UsageError(
            "This source has no SQL, so it cannot have --query.", "conflicting_options"
        )

    def check_readable(self, table: Table) -> None:
        """Raise if the table cannot be read, or if its `where` is wrong. Read no rows.

        A source that accepts a `where` here must apply it in `read`.
        """
        if table.where:
            raise UsageError(
                "This source has no SQL, so it cannot have --where.", "conflicting_options"
            )

    def may_drift(self, where: str) -> bool:
        """Return whether a `where` may depend on more than the row, such as on the time."""
        return True

    def has_nested_field(self, table: Table, name: str) -> bool:
        """Return whether `exclude` or `mask` with this name would find a field inside a value."""
        return False

    def hides_rows(self, table: Table) -> bool:
        """Return whether row-level security applies to a table under this view or query."""
        return False

    def definition_as_read(self, table: Table) -> tuple[str, ...]:
        """Return `Table.definition`, with the facts that depend on how the table is read.

        Add the facts that matter only because of the table's `query`, `where` or `flag`.
        """
        return table.definition

    def signs_of_ddl(self, table: Table) -> tuple[str, ...]:
        """Return more facts for `Table.definition`, for a table tracked by a cursor or flag.

        The other trackers notice DDL themselves, so they do not need these facts.
        """
        return ()

    def history_mark(self) -> Position | None:
        """Return a point in the database's history, at or after all that this snapshot shows.

        The mark is stored as JSON, and a later run passes it to `Source.went_back` and
        `Source.is_unrelated`. Return None if the database has no such point.
        """
        return None

    # Rows

    def scan(
        self,
        table: Table,
        columns: Sequence[Column],
        rows: Filter | Groups,
        limit: int | None = None,
    ) -> Rows:
        """Return a lazy stream of these columns of `rows`, in no particular order.

        Nothing is read until the caller asks the stream for its batches or chunks.
        """

        def batches() -> Batches:
            if isinstance(rows, Groups):
                found = self._read_groups(table, columns, rows)
            else:
                found = self._read_matching(table, columns, rows)
            left = limit
            with closing(found):
                for batch in found:
                    yield batch.slice(0, left)
                    if left is not None:
                        left -= len(batch)
                        if left <= 0:
                            return

        return Rows(tuple(columns), batches)

    def _read_matching(self, table: Table, columns: Sequence[Column], rows: Filter) -> Batches:
        from tidegate.values import matching

        conditions = _conditions(all_of(rows, table.subset or EVERYTHING))
        if NOTHING in conditions:
            return
        in_source = [part for part in conditions if self.can_filter(table, part)]
        rest = all_of(*(part for part in conditions if part not in in_source))
        tested = matching.columns_in(rest)
        test = matching.predicate(table, rest)
        needed = _with_columns(table, columns, tested)
        names = [column.name for column in needed]
        with closing(self.read(table, needed, all_of(*in_source))) as batches:
            for batch in batches:
                if rest != EVERYTHING:
                    batch = matching.kept_rows(batch, names, tested, test)
                if len(batch):
                    yield batch.select(range(len(columns)))

    def _read_groups(self, table: Table, columns: Sequence[Column], groups: Groups) -> Batches:
        from tidegate.values import matching

        changed = set(self._values(table, groups.columns, all_of(groups.rows, groups.within)))
        if not changed:
            return
        tested = set(groups.columns)
        needed = _with_columns(table, columns, tested)
        names = [column.name for column in needed]

        def is_changed(row: matching.TextRow) -> bool:
            return tuple(row[name] for name in groups.columns) in changed

        with closing(self._read_matching(table, needed, groups.within)) as batches:
            for batch in batches:
                if len(kept := matching.kept_rows(batch, names, tested, is_changed)):
                    yield kept.select(range(len(columns)))

    def _values(
        self, table: Table, names: Sequence[str], rows: Filter
    ) -> Iterator[tuple[str | None, ...]]:
        """Yield the values of these columns, row by row."""
        columns = [table.column(name) for name in names]
        with closing(self.scan(table, columns, rows).batches()) as batches:
            for batch in batches:
                yield from zip(*(values.to_pylist() for values in batch.columns), strict=True)

    # Counts

    def _count(self, table: Table, rows: Filter, limit: int | None) -> int:
        with closing(self.scan(table, table.columns[:1], rows, limit).batches()) as batches:
            return sum(map(len, batches))

    def count(self, table: Table, rows: Filter = EVERYTHING) -> int:
        """Return the exact number of `rows`."""
        return self._count(table, rows, limit=None)

    def exists(self, table: Table, rows: Filter = EVERYTHING) -> bool:
        """Return whether the table has at least one of `rows`."""
        return self.exceeds(table, rows, 0)

    def exceeds(self, table: Table, rows: Filter, count: int) -> bool:
        """Return whether there are more than `count` of `rows`, without reading the rest."""
        return self._count(table, rows, limit=count + 1) > count

    def estimate(self, table: Table) -> int | None:
        """Return the table's approximate number of rows, or None if that is not cheap."""
        return None

    def share(self, table: Table, rows: Filter) -> float:
        """Return the fraction of the table that `rows` is, from 0 to 1. An estimate is enough."""
        return self.count(table, rows) / max(self.count(table), 1)

    def probe(self, probes: Sequence[Probe]) -> list[tuple[int, int]]:
        """Answer each probe. Override this if the database can answer all of them at once."""
        return [self._answer(probe) for probe in probes]

    def _answer(self, probe: Probe) -> tuple[int, int]:
        count = self._count(probe.table, probe.rows, probe.limit)
        if not 0 < count < probe.limit:
            return count, 0
        if probe.matching is not None:
            return count, self.count(probe.table, all_of(probe.rows, probe.matching))
        if probe.digested:
            return self.digest_ranges(probe.table, Ranges(), probe.digested, probe.rows)[0]
        return count, 0

    # Order

    def extreme(
        self, table: Table, function: str, name: str, kind: Kind, rows: Filter = EVERYTHING
    ) -> str | None:
        """Return the `min` or `max` of a column among `rows`, in text form.

        The column is compared as `kind`. Return None if it has no value among those rows.
        """
        from tidegate.values.ordering import sort_key

        texts = (text for (text,) in self._values(table, [name], rows) if text is not None)
        pick = min if function == "min" else max
        return pick(texts, key=lambda text: sort_key(text, kind), default=None)

    def nth_key(
        self, table: Table, key: tuple[str, ...], rows: Filter, position: int
    ) -> Bound | None:
        """Return the key at `position` among `rows` in key order, counting from 1.

        Return None if there are fewer rows. The key comes back in a `KeyBound`, so a source that
        orders keys in its own way must apply those filters itself. The default scans the table for
        each key range, so a source of large tables should override it.
        """
        from tidegate.values.ordering import key_order

        kinds = [table.column(name).type.kind for name in key]
        with_key = all_of(rows, *map(NotNull, key))
        keys = cast(Iterator[Bound], self._values(table, key, with_key))
        lowest = heapq.nsmallest(position, keys, key=lambda values: key_order(values, kinds))
        if len(lowest) < position:
            return None
        return lowest[-1]

    def repeats_key(self, table: Table, key: Sequence[str]) -> bool:
        """Return whether two rows have the same values in these columns."""
        seen = set()
        for values in self._values(table, key, EVERYTHING):
            if values in seen:
                return True
            seen.add(values)
        return False

    # Row addresses: where rows are stored. They split a large table that has no key.

    def has_row_addresses(self, table: Table) -> bool:
        """Return whether the rows between two addresses can be read without a scan of the rest.

        An address is an integer. A row may have another one in the next snapshot.
        """
        return False

    def address_after(self, table: Table, low: int | None, count: int) -> int | None:
        """Return the address about `count` rows after `low`, or None if fewer rows are left."""
        raise NotImplementedError

    def between_addresses(self, table: Table, low: int | None, high: int | None) -> Filter:
        """Return the rows above `low`, up to and including `high`. A bound of None is open."""
        raise NotImplementedError

    # Key ranges

    @property
    def has_md5(self) -> bool:
        """Whether rows can be put in ranges by MD5. If not, `Sha256Ranges` are used."""
        return True

    def count_ranges(self, table: Table, ranges: Ranges, rows: Filter) -> RangeSums:
        """Count `rows` in each range. The sums are 0."""
        return self._sum_ranges(table, ranges, table.names[:1], rows, lambda values: 0)

    def digest_ranges(
        self, table: Table, ranges: Ranges, columns: Sequence[Column], rows: Filter
    ) -> RangeSums:
        """Digest these columns of `rows` in each range.

        A digest is stored, and compared only with others of the same kind of database. It must be a
        sum over the rows, since the digests of ranges are added up modulo 2**63.
        """
        names = [column.name for column in columns]
        return self._sum_ranges(table, ranges, names, rows, _row_digest)

    def digest_text(self, table: Table, columns: Sequence[Column], rows: Filter) -> RangeSums:
        """Like `digest_ranges` with one range, but databases of any kind compute the same sum.

        In each value's text form, "|" is doubled and "|," is appended. NULL is "|-". The sum is
        over the first 60 bits of the MD5 of each row's joined texts.
        """
        raise NotImplementedError

    def digest_keys(self, table: Table, ranges: Ranges, name: str, rows: Filter) -> RangeSums:
        """Digest an integer key in each range. Every database must give the same sums."""
        return self._sum_ranges(table, ranges, [name], rows, _key_digest)

    def _sum_ranges(
        self,
        table: Table,
        ranges: Ranges,
        names: Sequence[str],
        rows: Filter,
        term: Callable[[Sequence[str | None]], int],
    ) -> RangeSums:
        from tidegate.values.matching import range_number

        read_names = [*names, *(name for name in ranges.columns if name not in names)]
        sums: RangeSums = {}
        for values in self._values(table, read_names, rows):
            number = range_number(ranges, dict(zip(read_names, values, strict=True)))
            if number is not None:
                count, total = sums.get(number, (0, 0))
                sums[number] = (count + 1, (total + term(values[: len(names)])) % 2**63)
        return sums


def _conditions(rows: Filter) -> list[Filter]:
    """Split a filter into the conditions that must all hold."""
    if isinstance(rows, All):
        return [condition for part in rows.parts for condition in _conditions(part)]
    return [rows]


def _with_columns(table: Table, columns: Sequence[Column], names: set[str]) -> list[Column]:
    """Return `columns`, followed by those of `names` that they lack."""
    lacking = names - {column.name for column in columns}
    return [*columns, *map(table.column, sorted(lacking))]


def _row_digest(values: Sequence[str | None]) -> int:
    """These digests are stored, so this function must never change."""
    digest = hashlib.blake2b(json.dumps(values).encode(), digest_size=8).digest()
    return int.from_bytes(digest)


def _key_digest(values: Sequence[str | None]) -> int:
    """The keys are scattered first, since in a plain sum two new keys could hide two deleted ones.

    `SqlSnapshot.digest_keys` has the same formula.
    """
    low = int(values[0] or 0) & 1048575
    return (low * low % 1000003 + 1) * (low + 7) % 2147483647
