"""A DuckDB transaction, for reading or for writing."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from tidegate.backends.duckdb.connection import Connection
from tidegate.backends.duckdb.dialect import MISFIT, DuckDBDialect, column_of
from tidegate.changes import Batches, Chunk
from tidegate.dialect import listed, quote
from tidegate.errors import LoadError, UsageError
from tidegate.schema import Column, Table, TableName
from tidegate.source import Row
from tidegate.streams import read_ahead
from tidegate.target import Transaction
from tidegate.values import Misfit

if TYPE_CHECKING:
    import pyarrow as pa


class DuckDBSession(Transaction):
    """Tables get no key constraint and no index: both slow a load down, and the merge needs neither."""

    dialect: DuckDBDialect

    def __init__(self, connection: Connection, dialect: DuckDBDialect, lock: Callable[[TableName], None]) -> None:
        self._connection, self.dialect, self._lock = connection, dialect, lock
        self.temporaries: list[str] = []

    def query(self, sql: str) -> list[Row]:
        return self._connection.query(sql)

    def execute(self, sql: str) -> int:
        return self._connection.execute(sql)

    def _named(self, name: TableName, column: str = "table_name") -> str:
        def same(column: str, value: str) -> str:
            return f"lower({column}) = lower({self.dialect.text(value)}) AND strlen({column}) = {len(value.encode())}"

        return (
            f"database_name = current_database() AND {same('schema_name', name.schema)} AND {same(column, name.name)}"
        )

    def describe(self, name: TableName) -> Table | None:
        found = self.query(
            f"SELECT table_name, '' FROM duckdb_tables() WHERE {self._named(name)}"
            f" UNION ALL SELECT view_name, md5(sql) FROM duckdb_views() WHERE {self._named(name, 'view_name')}"
        )
        found = [row for row in found if self.dialect.fold(row[0]) == self.dialect.fold(name.name)]
        if not found:
            return None
        described = self.query(f"DESCRIBE {self.dialect.table(name)}")
        columns = tuple(column_of(row[0], row[1], row[2] == "YES") for row in described)
        required = {column.name for column in columns if not column.nullable}
        unique = self.query(
            "SELECT constraint_type <> 'PRIMARY KEY', constraint_column_names FROM duckdb_constraints()"
            f" WHERE {self._named(name)} AND constraint_type IN ('PRIMARY KEY', 'UNIQUE') UNION ALL"
            " SELECT true, list_transform(CAST(expressions AS VARCHAR[]), lambda name: trim(name, '\"'))"
            f" FROM duckdb_indexes() WHERE {self._named(name)} AND is_unique ORDER BY ALL"
        )
        keys = tuple(tuple(names) for _, names in unique if required.issuperset(names))
        return Table(name, columns, keys, is_view=bool(found[0][1]), lineage=found[0][1])

    def estimate(self, table: Table) -> int | None:
        return None if table.is_view else self.count(table)

    def native(self, value: str, column: Column) -> str:
        # Arrow counts an interval in nanoseconds, which overflow, and has no form at all for some types.
        return f"CAST({value} AS VARCHAR)" if re.search("INTERVAL|ENUM|TIMESTAMPTZ_NS", column.native) else value

    def batches(self, sql: str, columns: Sequence[Column]) -> Batches:
        return read_ahead(self._connection.stream(sql))

    def chunks(self, sql: str) -> Generator[Chunk, None, None]:
        with closing(read_ahead(self._connection.stream(sql))) as batches:
            for batch in batches:
                yield Chunk(batch.rename_columns([f"c{number}" for number in range(batch.num_columns)]), len(batch))

    def _insert(self, relation: str, columns: Sequence[Column], values: str, batches: Iterator[pa.RecordBatch]) -> None:
        names = listed(column.name for column in columns)
        self._connection.consume(f"INSERT INTO {relation} ({names}) SELECT {values} FROM incoming", batches)

    def write(self, relation: str, columns: Sequence[Column], batches: Iterator[pa.RecordBatch]) -> None:
        values = ", ".join(self.dialect.parse(f"c{number}", column, number) for number, column in enumerate(columns))
        try:
            self._insert(relation, columns, values, batches)
        except LoadError as error:
            if refused := re.search(rf"{MISFIT} (\d+) (.*)\.$", str(error), re.DOTALL):
                column = columns[int(refused[1])]
                raise Misfit(column.name, refused[2], column.native) from error
            raise

    def write_chunks(self, relation: str, columns: Sequence[Column], chunks: Iterator[Chunk]) -> None:
        self._insert(relation, columns, "*", (chunk.data for chunk in chunks))

    def lock(self, name: TableName) -> None:
        self._lock(name)

    def ensure_schema(self, name: str) -> None:
        self.execute(f"CREATE SCHEMA IF NOT EXISTS {quote(name)}")

    def column_of_type(self, name: str, native: str) -> Column:
        try:
            return column_of(name, self.query(f"SELECT typeof(CAST(NULL AS {native}))")[0][0])
        except LoadError:
            raise UsageError(f'--type: DuckDB has no type "{native}".', "bad_option") from None

    def create_temporary(self, name: str, definition: str) -> None:
        super().create_temporary(name, definition)
        self.temporaries.append(name)

    @contextmanager
    def _without_indexes(self, table: Table) -> Iterator[None]:
        """DuckDB will not alter a table that has any."""
        indexes = self.query(f"SELECT index_name, sql FROM duckdb_indexes() WHERE {self._named(table.name)}")
        for name, _ in indexes:
            self.execute(f"DROP INDEX {self.dialect.table(TableName(table.name.schema, name))}")
        yield
        for _, sql in indexes:
            self.execute(sql)

    def converted(self, old: Column, new: Column) -> str:
        if new.type.holds(old.type):
            return super().converted(old, new)
        return self.dialect.parse(self.dialect.render(quote(old.name), old), new, 0)

    def retype(self, table: Table, column: Column, value: str) -> None:
        with self._without_indexes(table):
            self.execute(
                f"ALTER TABLE {self.relation(table)} ALTER {quote(column.name)} TYPE {column.native} USING {value}"
            )

    def update(self, table: Table, values: Mapping[str, str], where: str, joined: str = "") -> int:
        # UPDATE rewrites every row group that it touches, while a delete only marks its row.
        if table.keys or "rowid" in map(self.dialect.fold, table.names):
            return super().update(table, values, where, joined)
        outputs = ", ".join(f"{values.get(name, f't.{quote(name)}')} AS {quote(name)}" for name in table.names)
        others = f", {joined} AS s" if joined else ""
        changed = self.temporary(
            f"AS SELECT t.rowid AS rowid, {outputs} FROM {self.relation(table)} AS t{others} WHERE {where}"
        )
        if not self.query(f"SELECT 1 FROM {changed} LIMIT 1"):
            return 0
        self.execute(f"DELETE FROM {self.relation(table)} WHERE rowid IN (SELECT rowid FROM {changed})")
        return self.execute(f"INSERT INTO {self.relation(table)} BY NAME SELECT * EXCLUDE (rowid) FROM {changed}")
