"""A source that has SQL. It does in the database what a plain `Snapshot` does in this process."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from msgspec.structs import replace

from tidegate.interfaces.snapshot import Probe, RangeSums, Snapshot
from tidegate.interfaces.source import Source
from tidegate.model.changes import Batches, Chunk, Rows, TextMask, moved_to_front
from tidegate.model.filters import EVERYTHING, NOTHING, Bound, Filter, Groups, Ranges, Raw, all_of
from tidegate.model.schema import OWN_PREFIX, Column, Kind, Table, TableName
from tidegate.sql.dialect import Dialect, listed, quote
from tidegate.sql.drift import may_drift

Row = tuple[Any, ...]
Output = Callable[[str, Column], str]  # makes the expression that selects a column's value
Query = Callable[[Output], str]  # makes a scan's SQL


def _column_value(table: Table, column: Column) -> str:
    if column.name == table.flag:
        return "true" if column.type.kind is Kind.BOOL else "1"
    return f"{quote(table.name.name)}.{quote(column.name)}"


class SqlSnapshot(Snapshot):
    """A snapshot that runs SQL. A backend must write `describe`, `query` and `batches`."""

    dialect: Dialect
    # Whether the backend has `chunks` and `write_chunks`, which skip the text form of values.
    copies_natively = False
    masks_natively = False  # likewise, for `masked_chunks`

    @abstractmethod
    def query(self, sql: str) -> list[Row]:
        """Run a query in this snapshot, and return all its rows as tuples."""

    @abstractmethod
    def batches(self, sql: str, columns: Sequence[Column]) -> Batches:
        """Stream a query's result as Arrow batches of text (see `tidegate.values`).

        The query has one output for each of `columns`, made by `dialect.render`. If the read fails,
        the stream must raise. It must never just end early.
        """

    def chunks(self, sql: str) -> Generator[Chunk, None, None]:
        """Stream a query's result in the database's own format.

        The query's outputs are made by `native`. The chunks go to `Transaction.write_chunks` of a
        database of the same kind. This is called only if `copies_natively` is true.
        """
        raise NotImplementedError

    def masked_chunks(self, sql: str, masks: Sequence[TextMask]) -> Generator[Chunk, None, None]:
        """Like `chunks`, with one mask applied to each of the first outputs, which are text.

        This is called only if `masks_natively` is true.
        """
        raise NotImplementedError

    def typed_batches(
        self, table: Table, columns: Sequence[Column], positions: Collection[int], sql: Query
    ) -> Batches:
        """Like `batches`, but the columns at `positions` may be typed (see `values.typed`)."""
        return self.batches(sql(self.dialect.render), columns)

    def native(self, value: str, column: Column) -> str:
        """Return the SQL expression that selects `value` for `chunks`."""
        return value

    def has_table(self, name: TableName) -> bool:
        """Return whether `describe` would find the table. Override this if there is a cheaper way."""
        return self.describe(name) is not None

    def relation(self, table: Table) -> str:
        """Return the SQL that names the table, or its query, after FROM."""
        return self.dialect.relation(table)

    def select(self, table: Table, outputs: str, rows: Filter = EVERYTHING) -> str:
        """Build a SELECT of `outputs` over the rows that match `rows`, and belong to the table.

        The table's alias is its own name, because the user's `where` may refer to that name.
        """
        user_filter = Raw(table.where) if table.where else EVERYTHING
        condition = self.dialect.where(table, all_of(rows, user_filter, table.subset or EVERYTHING))
        alias = quote(table.name.name)
        return f"SELECT {outputs} FROM {self.relation(table)} AS {alias} WHERE {condition}"

    def may_drift(self, where: str) -> bool:
        return may_drift(where)

    def check_readable(self, table: Table) -> None:
        self.query(f"{self.select(table, '1')} LIMIT 0")

    def read(self, table: Table, columns: Sequence[Column], rows: Filter) -> Batches:
        return self.scan(table, columns, rows).batches()

    def scan(
        self,
        table: Table,
        columns: Sequence[Column],
        rows: Filter | Groups,
        limit: int | None = None,
    ) -> Rows:
        def sql(output: Output, order: Sequence[Column] = columns) -> str:
            outputs = ", ".join(output(_column_value(table, column), column) for column in order)
            if isinstance(rows, Groups):
                parts = self._groups(table, rows)
            else:
                parts = [rows]
            union = " UNION ALL ".join(self.select(table, outputs, part) for part in parts)
            return union if limit is None else f"{union} LIMIT {limit}"

        def batches() -> Batches:
            return self.batches(sql(self.dialect.render), columns)

        if not self.copies_natively:
            return Rows(tuple(columns), batches)

        def masked_chunks(masks: Mapping[int, TextMask]) -> Generator[Chunk, None, None]:
            order = moved_to_front(columns, list(masks))
            return self.masked_chunks(sql(self.native, order), list(masks.values()))

        return Rows(
            columns=tuple(columns),
            batches=batches,
            chunks=lambda: self.chunks(sql(self.native)),
            masked_chunks=masked_chunks if self.masks_natively else None,
            typed_batches=lambda positions: self.typed_batches(table, columns, positions, sql),
        )

    def _groups(self, table: Table, groups: Groups) -> list[Filter]:
        """Return the filters that together select every row of the groups.

        Groups with a NULL get their own filter, so the first stays simple enough for an index.
        """
        aliases = [f"{OWN_PREFIX}{number}" for number in range(len(groups.columns))]
        columns = [f"{quote(table.name.name)}.{quote(name)}" for name in groups.columns]
        pairs = zip(columns, aliases, strict=True)
        outputs = ", ".join(f"{column} AS {alias}" for column, alias in pairs)
        changed = self.select(table, outputs, all_of(groups.rows, groups.within))
        conditions = [f"({', '.join(columns)}) IN ({changed})"]
        if any(table.column(name).nullable for name in groups.columns):
            same_group = " AND ".join(map(self.dialect.equal_or_null, columns, aliases))
            row_has_null = " OR ".join(f"{column} IS NULL" for column in columns)
            group_has_null = " OR ".join(f"{alias} IS NULL" for alias in aliases)
            conditions.append(
                f"({row_has_null}) AND EXISTS (SELECT 1 FROM ({changed}) AS {OWN_PREFIX}changed"
                f" WHERE ({group_has_null}) AND {same_group})"
            )
        return [all_of(Raw(condition), groups.within) for condition in conditions]

    def count(self, table: Table, rows: Filter = EVERYTHING) -> int:
        if rows == NOTHING:
            return 0
        return int(self.query(self.select(table, "count(*)", rows))[0][0])

    def exists(self, table: Table, rows: Filter = EVERYTHING) -> bool:
        return rows != NOTHING and bool(self.query(self.select(table, "1", rows) + " LIMIT 1"))

    def exceeds(self, table: Table, rows: Filter, count: int) -> bool:
        return bool(self.query(f"{self.select(table, '1', rows)} LIMIT 1 OFFSET {count}"))

    def extreme(
        self, table: Table, function: str, name: str, kind: Kind, rows: Filter = EVERYTHING
    ) -> str | None:
        value = self.dialect.render(f"{function}({quote(name)})", table.column(name))
        found = self.query(self.select(table, f"CAST({value} AS TEXT)", rows))[0][0]
        return None if found is None else str(found)

    def probe(self, probes: Sequence[Probe]) -> list[tuple[int, int]]:
        if not probes:
            return []
        selects = [self._probe_query(number, probe) for number, probe in enumerate(probes)]
        answers = self.query(" UNION ALL ".join(selects))
        return [(count, int(value)) for _, count, value in sorted(answers)]

    def _probe_query(self, number: int, probe: Probe) -> str:
        dialect = self.dialect
        aggregate = "0"
        outputs = "1 AS one"
        if probe.matching is not None:
            aggregate = "count(written)"
            outputs = (
                f"CASE WHEN {dialect.where(probe.table, probe.matching)} THEN 1 END AS written"
            )
        elif probe.digested:
            aggregate = dialect.digest(probe.digested)
            outputs = listed(column.name for column in probe.digested)
        rows = f"{self.select(probe.table, outputs, probe.rows)} LIMIT {probe.limit}"
        return (
            f"SELECT {number}, count(*), CAST({aggregate} AS {dialect.text_type})"
            f" FROM ({rows}) AS asked"
        )

    def nth_key(
        self, table: Table, key: tuple[str, ...], rows: Filter, position: int
    ) -> Bound | None:
        dialect = self.dialect
        keys = f"{self.select(table, listed(key), rows)} ORDER BY {listed(key)}"
        texts = ", ".join(dialect.key_text(quote(name), table.column(name)) for name in key)
        found = self.query(f"SELECT {texts} FROM ({keys} LIMIT 1 OFFSET {position - 1}) AS last")
        if not found:
            return None
        # A key that does not survive a round trip through text is no bound, since ranges might then
        # overlap. An example is a blob in a text column.
        bound = found[0]
        if not all(isinstance(text, str) and "\0" not in text for text in bound):
            return None
        pairs = zip(key, dialect.key_literals(table, key, bound), strict=True)
        same_key = [Raw(f"{quote(name)} = {value}") for name, value in pairs]
        if not self.exists(table, all_of(rows, *same_key)):
            return None
        return bound

    def rowid(self, table: Table) -> str | None:
        """Return the name of the hidden integer column that has each row's address, if any."""
        return None

    def has_row_addresses(self, table: Table) -> bool:
        return self.rowid(table) is not None

    def address_after(self, table: Table, low: int | None, count: int) -> int | None:
        rowid = self.rowid(table)
        assert rowid
        # The user's filter would cost a read of the rows.
        whole = replace(table, where=None, subset=None)
        rest = self.select(whole, rowid, self.between_addresses(table, low, None))
        found = self.query(f"{rest} ORDER BY {rowid} LIMIT 1 OFFSET {count - 1}")
        return int(found[0][0]) if found else None

    def between_addresses(self, table: Table, low: int | None, high: int | None) -> Filter:
        rowid = self.rowid(table)
        bounds = []
        if low is not None:
            bounds.append(Raw(f"{rowid} > {low}"))
        if high is not None:
            bounds.append(Raw(f"{rowid} <= {high}"))
        return all_of(*bounds)

    def repeats_key(self, table: Table, key: Sequence[str]) -> bool:
        groups = f"{self.select(table, '1')} GROUP BY {listed(key)}"
        return bool(self.query(f"{groups} HAVING count(*) > 1 LIMIT 1"))

    @property
    def has_md5(self) -> bool:
        return self.dialect.has_md5

    def count_ranges(self, table: Table, ranges: Ranges, rows: Filter) -> RangeSums:
        return self.summarize(table, ranges, "0", rows)

    def digest_ranges(
        self, table: Table, ranges: Ranges, columns: Sequence[Column], rows: Filter
    ) -> RangeSums:
        return self.summarize(table, ranges, self.dialect.digest(columns), rows)

    def digest_keys(self, table: Table, ranges: Ranges, name: str, rows: Filter) -> RangeSums:
        low = self.dialect.bit_and(f"CAST({quote(name)} AS {self.dialect.integer_type})", 1048575)
        aggregate = f"sum(({low} * {low} % 1000003 + 1) * ({low} + 7) % 2147483647)"
        return self.summarize(table, ranges, aggregate, rows)

    def summarize(self, table: Table, ranges: Ranges, aggregate: str, rows: Filter) -> RangeSums:
        """Return the row count and the value of `aggregate` for each range, by its number.

        Ranges that have none of `rows` are left out.
        """
        sql = self._summary(table, ranges, aggregate, rows)
        if ranges.columns:
            sql += " GROUP BY 1"
        found = self.query(sql)
        return {int(number): (count, int(value)) for number, count, value in found if count}

    def _summary(self, table: Table, ranges: Ranges, aggregate: str, rows: Filter) -> str:
        range_number = self.dialect.range_of(table, ranges)
        return self.select(table, f"{range_number}, count(*), {aggregate}", rows)


def with_sql(snapshot: Snapshot) -> SqlSnapshot:
    """Return the snapshot of a source that is known to have SQL, as one with a changelog is."""
    assert isinstance(snapshot, SqlSnapshot)
    return snapshot


class SqlSource(Source):
    """A connection to a database that has SQL."""

    dialect: Dialect

    @abstractmethod
    def snapshot(self, tables: Sequence[Table] = ()) -> AbstractContextManager[SqlSnapshot]:
        """See `Source.snapshot`."""

    def narrowed(self, table: Table, rows: Filter) -> Table:
        """Add the filter to `where`, which a log can apply to its events too."""
        user_filter = Raw(table.where) if table.where else EVERYTHING
        return replace(table, where=self.dialect.where(table, all_of(rows, user_filter)))
