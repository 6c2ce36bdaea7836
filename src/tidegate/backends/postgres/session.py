"""A PostgreSQL transaction, for reading or for writing."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tidegate.backends.postgres import (
    catalog,
    copy,
    definitions,
    heap,
    key_indexes,
    lost_sessions,
    restores,
    upserts,
    views,
)
from tidegate.backends.postgres.connection import Connection
from tidegate.backends.postgres.copy_masks import row_masker
from tidegate.backends.postgres.dialect import PostgresDialect
from tidegate.errors import LoadError, Transient, UsageError
from tidegate.interfaces.snapshot import RangeSums
from tidegate.model.changes import Batches, Chunk, Position, TextMask
from tidegate.model.filters import NOTHING, Filter, Ranges
from tidegate.model.labels import NO_LABEL, comment_for, new_label
from tidegate.model.schema import (
    NUMBERS,
    OWN_PREFIX,
    TEXT,
    Column,
    Index,
    Kind,
    Table,
    TableName,
    Type,
)
from tidegate.runtime.streams import read_ahead
from tidegate.sql.altering import index_name
from tidegate.sql.applying import Upsert
from tidegate.sql.dialect import listed, quote
from tidegate.sql.source import Query, Row
from tidegate.sql.target import Transaction, being_loaded

if TYPE_CHECKING:
    import pyarrow as pa

FEWEST_TYPED_ROWS = 100_000  # for fewer, the decoder takes longer to start than it saves
_MOST_TYPED_COLUMNS = 100  # a batch of more has so few rows that text is faster
_SAMPLE_ROWS = 20_000
_SYSTEM_COLUMNS = ("tableoid", "xmin", "cmin", "xmax", "cmax", "ctid")


class PostgresSession(Transaction):
    copies_natively = True
    masks_natively = True
    can_digest_text = True
    may_create_key = False
    dialect: PostgresDialect

    def __init__(self, connection: Connection, dialect: PostgresDialect) -> None:
        self.dialect = dialect
        self._connection = connection
        self._created: set[str] = set()
        self._locked: list[TableName] = []
        self._last_write = ""

    def query(self, sql: str) -> list[Row]:
        return self._connection.query(sql)

    def execute(self, sql: str) -> int:
        self._last_write = sql
        return self._connection.execute(sql)

    @property
    def last_written(self) -> TableName | None:
        """The target table of the last statement that tried to write."""
        return next(
            (name for name in self._locked if self.dialect.table(name) in self._last_write), None
        )

    @cached_property
    def _history_mark(self) -> Position | None:
        server = restores.server(self._connection)
        return restores.mark(self._connection, server) if server else None

    def history_mark(self) -> Position | None:
        return self._history_mark

    def definition_as_read(self, table: Table) -> tuple[str, ...]:
        return (*table.definition, *definitions.facts(self._connection, table))

    def describe(self, name: TableName) -> Table | None:
        return catalog.describe(self._connection, name)

    def has_table(self, name: TableName) -> bool:
        return catalog.has_table(self._connection, name)

    def describe_all(self, names: Sequence[TableName]) -> dict[TableName, Table]:
        return catalog.describe_all(self._connection, names)

    def describe_query(self, sql: str) -> tuple[Column, ...]:
        return catalog.describe_query(self._connection, sql)

    def hides_rows(self, table: Table) -> bool:
        # With row_security off, a policy raises an error instead of filtering rows.
        self.execute("SAVEPOINT probe; SET LOCAL row_security = off")
        try:
            self.execute(f"SELECT FROM {self.relation(table)} AS t LIMIT 0")
        except LoadError as error:
            if (
                getattr(getattr(error.__cause__, "diag", None), "source_function", None)
                != "check_enable_rls"
            ):
                raise
            hides = True
        else:
            hides = False
        self.execute("ROLLBACK TO probe")
        return hides

    def estimate(self, table: Table) -> int | None:
        return self._estimate_rows(table, row_bytes=100)

    def _estimate_rows(self, table: Table, row_bytes: int) -> int | None:
        """Estimate the row count, using `row_bytes` if the table was never analyzed."""
        oids = ", ".join([catalog.oid_of(table), *map(str, table.parts)])
        pages = "pg_relation_size(oid) / current_setting('block_size')::int"
        guess = f"pg_relation_size(oid) / {row_bytes}"
        rows = (
            f"CASE WHEN reltuples > 0 AND relpages > 0 THEN reltuples / relpages * ({pages}) ELSE"
            f" {guess} END"
        )
        found = self.query(
            f"SELECT sum({rows}) FROM pg_class WHERE oid IN ({oids}) AND relkind IN ('r', 'm')"
        )[0][0]
        return None if found is None else round(found)

    def exceeds(self, table: Table, rows: Filter, count: int) -> bool:
        if count >= _SAMPLE_ROWS:
            most_rows = self._estimate_rows(table, row_bytes=28)  # the smallest possible row
            if most_rows is not None and most_rows * 1.25 < count:
                return False
        return super().exceeds(table, rows, count)

    def share(self, table: Table, rows: Filter) -> float:
        size = self.estimate(table) or 0
        if size <= _SAMPLE_ROWS or table.where or not table.has_row_versions:
            return super().share(table, rows)
        found = self.query(
            f"SELECT avg(CASE WHEN {self.dialect.where(table, rows)} THEN 1 ELSE 0 END)"
            f" FROM {self.relation(table)}"
            f" AS t TABLESAMPLE SYSTEM ({100 * _SAMPLE_ROWS / size:f}) REPEATABLE (0)"
        )
        return float(found[0][0] or 0)

    def has_row_addresses(self, table: Table) -> bool:
        return heap.can_read_pages(self._connection, table)

    def address_after(self, table: Table, low: int | None, count: int) -> int | None:
        return heap.page_after(self._connection, table, low, count, self.estimate(table) or 0)

    def between_addresses(self, table: Table, low: int | None, high: int | None) -> Filter:
        return heap.between_pages(low, high)

    def _summary(self, table: Table, ranges: Ranges, aggregate: str, rows: Filter) -> str:
        if not ranges.columns:
            return super()._summary(table, ranges, aggregate, rows)
        # The planner expects as many ranges as keys, and so no gain from parallel workers. A UNION
        # hides the keys.
        used = [quote(name) for name in table.names if quote(name) in aggregate]
        outputs = ", ".join([f"{self.dialect.range_of(table, ranges)} AS _tidegate_range", *used])
        both = " UNION ALL ".join(self.select(table, outputs, part) for part in (rows, NOTHING))
        return f"SELECT _tidegate_range, count(*), {aggregate} FROM ({both}) AS ranged"

    def native(self, value: str, column: Column) -> str:
        if column.native == "text" and column.type.kind is Kind.OTHER:
            # concat prints the value as COPY does, which a cast may not. num_nulls is used because
            # IS NULL is also true for a composite of NULLs.
            return (
                f"CASE WHEN num_nulls({value}) = 0 THEN"
                f" concat({self.dialect.printed(value, column)}) END"
            )
        if column.native == "text[]" and column.local:
            value = self.dialect.printed(value, column)
        return f"CAST({value} AS {column.native})"

    def batches(self, sql: str, columns: Sequence[Column]) -> Batches:
        return copy.read_batches(self._connection, sql, len(columns))

    def typed_batches(
        self, table: Table, columns: Sequence[Column], positions: Collection[int], sql: Query
    ) -> Batches:
        typed = [columns[at] for at in positions if self._has_usual_type(columns[at])]
        # A column that is read twice must have one form.
        is_worthwhile = typed and len(set(columns)) == len(columns) <= _MOST_TYPED_COLUMNS
        if not is_worthwhile or (self.estimate(table) or 0) < FEWEST_TYPED_ROWS:
            yield from super().typed_batches(table, columns, positions, sql)
            return
        from tidegate.backends.postgres.typed_rows import decode

        def output(value: str, column: Column) -> str:
            if column in typed:
                return f"CAST({value} AS {column.native})"
            return self.dialect.as_text(value, column)

        types = [column.type if column in typed else TEXT for column in columns]
        with closing(read_ahead(copy.read_binary_rows(self._connection, sql(output)))) as chunks:
            for chunk in chunks:
                yield decode(chunk, types)

    def _has_usual_type(self, column: Column) -> bool:
        """Whether the column's binary form is the one that its neutral type suggests."""
        without_precision = re.sub(r"\(\d\)", "", column.native)
        return without_precision == self.dialect.column(column.name, column.type).native

    def digest_text(self, table: Table, columns: Sequence[Column], rows: Filter) -> RangeSums:
        return self.summarize(table, Ranges(), self.dialect.text_digest(columns), rows)

    def chunks(self, sql: str) -> Generator[Chunk, None, None]:
        return read_ahead(copy.read_binary(self._connection, sql))

    def masked_chunks(self, sql: str, masks: Sequence[TextMask]) -> Generator[Chunk, None, None]:
        return read_ahead(copy.read_binary(self._connection, sql, row_masker(masks)))

    def _copy_into(self, relation: str, columns: Sequence[Column], format: str) -> str:
        # With frozen rows, neither the index build nor the first query has to rewrite every page.
        self._last_write = relation
        freeze = ", FREEZE" if relation in self._created else ""
        return (
            f"COPY {relation} ({listed(column.name for column in columns)})"
            f" FROM STDIN (FORMAT {format}{freeze})"
        )

    def write(
        self, relation: str, columns: Sequence[Column], batches: Iterator[pa.RecordBatch]
    ) -> None:
        money = [column.name for column in columns if column.native.startswith("money")]
        if money and not self.query("SELECT CAST(CAST('1.0' AS money) AS numeric) = 1")[0][0]:
            raise LoadError(
                f'column "{money[0]}" is money, and under the target\'s lc_monetary a decimal'
                f' point would be misread. Add --type "{money[0]}=numeric".',
                "inexact_value",
            )
        with closing(read_ahead(copy.as_csv(batches, columns), 2)) as chunks:
            copy.write(self._connection, self._copy_into(relation, columns, "csv"), chunks)

    def write_chunks(
        self, relation: str, columns: Sequence[Column], chunks: Iterator[Chunk]
    ) -> None:
        copy.write(
            self._connection,
            self._copy_into(relation, columns, "binary"),
            (chunk.data for chunk in chunks),
        )

    def upsert(self, table: Table, rows: Upsert) -> tuple[int, int]:
        if upserts.is_numbered(table, rows.key):
            return upserts.upsert_numbered(self, table, rows)
        return super().upsert(table, rows)

    def lock(self, name: TableName) -> None:
        digest = hashlib.md5(
            f"tidegate {self.dialect.table(name)}".encode(), usedforsecurity=False
        ).digest()
        if not self.query(f"SELECT pg_try_advisory_xact_lock({int.from_bytes(digest[:7])})")[0][0]:
            raise (
                lost_sessions.obstacle(self._connection.url, "this table's lock") or being_loaded()
            )
        self._locked.append(name)

    def definitions(self, columns: Sequence[Column]) -> str:
        for column in columns:
            if column.name in _SYSTEM_COLUMNS:
                raise LoadError(
                    f'PostgreSQL reserves the column name "{column.name}". Leave the column out'
                    " with --exclude, or"
                    f' rename it with --transform "SELECT * RENAME ({column.name} AS'
                    f' {column.name}_) FROM changes".',
                    "name_collision",
                )
        return super().definitions(columns)

    def ensure_schema(self, name: str) -> None:
        # IF NOT EXISTS would ask for the privilege to create even when the schema is there.
        if not self.query(f"SELECT 1 FROM pg_namespace WHERE nspname = {self.dialect.text(name)}"):
            self.execute(f"CREATE SCHEMA {quote(name)}")

    def column_of_type(self, name: str, native: str) -> Column:
        try:
            return replace(self.describe_query(f"SELECT CAST(NULL AS {native})")[0], name=name)
        except Transient:
            raise
        except LoadError:
            raise UsageError(f'--type: PostgreSQL has no type "{native}".', "bad_option") from None

    def create_table(self, name: TableName, columns: Sequence[Column], index: Index) -> None:
        # Declaring NOT NULL now saves a scan when the primary key is added. Free space on each page
        # lets an update leave the indexes alone.
        declared = ", ".join(
            self.definitions([column])
            + (" NOT NULL" if index.primary and column.name in index.columns else "")
            for column in columns
        )
        room = " WITH (fillfactor = 95)" if index.columns else ""
        self.execute(f"CREATE TABLE {self.dialect.table(name)} ({declared}){room}")
        self._created.add(self.dialect.table(name))

    def add_label(self, name: TableName) -> str:
        relation = self.dialect.table(name)
        if not self._owns(relation):  # only its owner may comment on a table
            return NO_LABEL
        label = new_label()
        self.execute(f"COMMENT ON TABLE {relation} IS {self.dialect.text(comment_for(label))}")
        return label

    def _owns(self, relation: str) -> bool:
        if relation in self._created:
            return True
        oid = f"{self.dialect.text(relation)}::regclass"
        ((is_owner,),) = self.query(
            f"SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = {oid}"
        )
        return bool(is_owner)

    def rename_table(self, table: Table, name: TableName) -> None:
        index = self.dialect.table(TableName(name.schema, index_name(table.name)))
        super().rename_table(table, name)
        self.execute(f"ALTER INDEX IF EXISTS {index} RENAME TO {quote(index_name(name))}")

    def create_temporary(self, name: str, definition: str) -> None:
        if definition.startswith("("):
            ending = f"{definition} ON COMMIT DROP"
        else:
            ending = f"ON COMMIT DROP {definition}"
        super().create_temporary(name, ending)

    def prepare_lookup(self, relation: str, names: Sequence[str]) -> None:
        # A join needs only the number of rows and of keys, which a small sample gives.
        self.execute(
            f"SET LOCAL default_statistics_target = 10; ANALYZE {relation} ({listed(names)});"
            " SET LOCAL default_statistics_target TO DEFAULT"
        )

    @contextmanager
    def _altering(self, table: Table) -> Iterator[None]:
        """Lock the table with a short time-out, since new queries queue behind a waiting ALTER."""
        self.execute(f"SET LOCAL lock_timeout = '1s'; LOCK TABLE {self.relation(table)}")
        yield
        self.execute("SET LOCAL lock_timeout = '5s'")

    def add_column(self, table: Table, column: Column) -> None:
        with self._altering(table):
            super().add_column(table, column)

    def drop_column(self, table: Table, name: str) -> None:
        if users := views.using(self._connection, catalog.oid_of(table), name):
            raise LoadError(
                f'Column "{name}" is to be removed from the target, but the view'
                f" {', '.join(users)} uses it. Drop the view, or make it anew without that column,"
                " then run again.",
                "schema_change",
            )
        with self._altering(table):
            super().drop_column(table, name)

    def converted(self, old: Column, new: Column) -> str:
        if new.type.holds(old.type):
            return super().converted(old, new)
        if old.type.kind is Kind.BOOL and new.type.kind in NUMBERS:
            return f"CAST(CAST({quote(old.name)} AS integer) AS {new.native})"
        if new.type.kind is Kind.TEXT:
            return self.native(quote(old.name), Column(old.name, Type(Kind.OTHER), "text"))
        value = (
            f"CAST({self.dialect.render(quote(old.name), replace(old, type=Type(old.type.kind)))}"
            " AS text)"
        )
        # Convert through text, since most pairs of types have no direct cast.
        if new.type.kind is Kind.INT:
            # A cast to integer rejects "5.00", but a cast to numeric accepts it.
            value = f"CAST({value} AS numeric)"
        return f"CAST({value} AS {new.native})"

    def retype(self, table: Table, column: Column, value: str) -> None:
        with (
            self._altering(table),
            views.set_aside(self._connection, catalog.oid_of(table), column.name),
        ):
            self.execute(
                f"ALTER TABLE {self.relation(table)}"
                f" ALTER {quote(column.name)} TYPE {column.native} USING {value}"
            )

    def create_index(self, table: Table, index: Index) -> None:
        if not index.columns or any(set(key) == set(index.columns) for key in table.keys):
            return
        is_new = self.relation(table) in self._created or table.name.name.startswith(OWN_PREFIX)
        key_indexes.create(self._connection, table, index, as_primary_key=index.primary and is_new)

    def drop_index(self, table: Table, index: Index) -> None:
        with self._altering(table):
            key_indexes.drop(self._connection, table, index.columns)
