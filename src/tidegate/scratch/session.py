"""A DuckDB transaction, for reading or for writing."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tidegate.errors import LoadError, UsageError
from tidegate.model.changes import Batches, Chunk, Position
from tidegate.model.labels import comment_for, new_label
from tidegate.model.schema import NUMBERS, OWN_PREFIX, Column, Kind, Table, TableName
from tidegate.runtime.streams import read_ahead
from tidegate.scratch import catalog, merging
from tidegate.scratch.connection import Connection
from tidegate.scratch.dialect import DOES_NOT_FIT, DuckDBDialect, column_of
from tidegate.sql.applying import Upsert
from tidegate.sql.brackets import bracketed, named, with_new_names
from tidegate.sql.dialect import listed, quote
from tidegate.sql.source import Row
from tidegate.sql.target import Transaction
from tidegate.values import ValueDoesNotFit, typed

if TYPE_CHECKING:
    import pyarrow as pa

# To delete one row, DuckDB keeps a mark for each row of its vector until the checkpoint, and cannot
# spill them.
_VECTOR_ROWS = 2048
_MARK_BYTES = 8
# This many marks fit in the memory that DuckDB has anyway, where they only displace its cache.
_SPARE_MARKS = 6_000_000


class DuckDBSession(Transaction):
    """A DuckDB transaction.

    Tables get no key constraint and no index: both slow a load down, and the merge needs neither.
    """

    copies_natively = True
    takes_typed_batches = True
    dialect: DuckDBDialect

    def __init__(
        self, connection: Connection, dialect: DuckDBDialect, lock: Callable[[TableName], None]
    ) -> None:
        self._connection = connection
        self.dialect = dialect
        self._lock = lock
        self.temporaries: list[str] = []
        self.purged: set[TableName] = set()  # see `purge_old_versions`

    def query(self, sql: str) -> list[Row]:
        return self._connection.query(sql)

    def execute(self, sql: str) -> int:
        return self._connection.execute(sql)

    def _named(self, name: TableName, column: str = "table_name") -> str:
        def same(column: str, value: str) -> str:
            return (
                f"lower({column}) = lower({self.dialect.text(value)})"
                f" AND strlen({column}) = {len(value.encode())}"
            )

        return (
            f"database_name = current_database() AND {same('schema_name', name.schema)}"
            f" AND {same(column, name.name)}"
        )

    def describe(self, name: TableName) -> Table | None:
        return self._described([name]).get(name)

    def describe_all(self, names: Sequence[TableName]) -> dict[TableName, Table]:
        return self._described(names)

    def _described(self, names: Sequence[TableName]) -> dict[TableName, Table]:
        tables = catalog.describe_all(self.query, self.dialect, names, self._connection.is_source)
        most_columns = max((len(table.columns) for table in tables.values()), default=0)
        self._connection.expect_columns(most_columns)
        return tables

    def _follow_deletes(self, stage: str, key: Sequence[str], pieces: Sequence[str]) -> None:
        """Take the rows that were deleted from a split stage out of its pieces too."""
        counts = [self.query(f"SELECT count(*) FROM {table}")[0][0] for table in (stage, *pieces)]
        if counts[0] == sum(counts[1:]):
            return
        match = " AND ".join(
            self.dialect.equal_or_null(f"t.{quote(name)}", f"s.{quote(name)}") for name in key
        )
        keys = f"(SELECT {listed(key)} FROM {stage})"
        for piece in pieces:
            self.delete(piece, f"NOT EXISTS (SELECT 1 FROM {keys} AS s WHERE {match})")

    def history_mark(self) -> Position | None:
        if not self._connection.is_source:
            return None
        return self._connection.file.mark()

    def describe_query(self, sql: str) -> tuple[Column, ...]:
        described = self.query(f"DESCRIBE ({sql}\n)")
        return tuple(
            column_of(name, "VARCHAR" if native == '"NULL"' else native)
            for name, native, *_ in described
        )

    def arrow(self, sql: str) -> pa.Table:
        return self._connection.arrow(sql)

    def keep(self, name: str, rows: pa.Table) -> None:
        self._connection.keep(name, rows)

    def estimate(self, table: Table) -> int | None:
        return None if table.is_view else self.count(table)

    def rowid(self, table: Table) -> str | None:
        if table.is_view or "rowid" in map(self.dialect.fold, table.names):
            return None
        return "rowid"

    def native(self, value: str, column: Column) -> str:
        if column.native.startswith("UNION") and column.native.endswith(")"):
            # Arrow would turn a NULL member into a NULL union. A struct that leads with the tag
            # casts back.
            names = [named(member)[0] for member in bracketed(column.native)[1]]
            members = ", ".join(
                f"{quote(name)} := union_extract({value}, {self.dialect.text(name)})"
                for name in names
            )
            tag = f"CAST(enum_code(union_tag({value})) AS UTINYINT)"
            return (
                f"CASE WHEN {value} IS NOT NULL THEN struct_pack({OWN_PREFIX}tag := {tag},"
                f" {members}) END"
            )
        # Arrow counts an interval in nanoseconds, which overflow, and has no form at all for some
        # types.
        if re.search("INTERVAL|ENUM|TIMESTAMPTZ_NS", column.native):
            return f"CAST({value} AS VARCHAR)"
        return value

    def batches(self, sql: str, columns: Sequence[Column]) -> Batches:
        return read_ahead(self._connection.stream(sql))

    def chunks(self, sql: str) -> Generator[Chunk, None, None]:
        with closing(read_ahead(self._connection.stream(sql))) as batches:
            for batch in batches:
                names = [f"c{number}" for number in range(batch.num_columns)]
                yield Chunk(batch.rename_columns(names), len(batch))

    def _insert(
        self,
        relation: str,
        columns: Sequence[Column],
        values: str,
        batches: Iterator[pa.RecordBatch],
    ) -> None:
        names = listed(column.name for column in columns)
        self._connection.consume(
            f"INSERT INTO {relation} ({names}) SELECT {values} FROM incoming", batches
        )

    def write(
        self, relation: str, columns: Sequence[Column], batches: Iterator[pa.RecordBatch]
    ) -> None:
        first = next(batches, None)
        if first is None:
            return
        pairs = enumerate(zip(columns, first.schema.types, strict=True))
        values = ", ".join(self._incoming(number, *pair) for number, pair in pairs)
        batches = chain([first], batches)
        if any(map(typed.is_moment, first.schema.types)):
            batches = map(typed.flattened, batches)  # DuckDB reads a struct's fields slowly
        try:
            self._insert(relation, columns, values, batches)
        except LoadError as error:
            if refused := re.search(rf"{DOES_NOT_FIT} (\d+) (.*)\.$", str(error), re.DOTALL):
                column = columns[int(refused[1])]
                raise ValueDoesNotFit(column.name, refused[2], column.native) from error
            raise

    def _incoming(self, number: int, column: Column, arrow_type: pa.DataType) -> str:
        """Return SQL that gives a batch's column the type of `column`."""
        value = f"c{number}"
        if typed.is_moment(arrow_type):
            text = quote(f"{value}.text")
            usual = self.dialect.cast(quote(f"{value}.typed"), column, number)
            rare = self.dialect.parse(text, column, number)
            return f"CASE WHEN {text} IS NULL THEN {usual} ELSE {rare} END"
        if typed.is_typed(arrow_type):
            return self.dialect.cast(value, column, number)
        return self.dialect.parse(value, column, number)

    def write_chunks(
        self, relation: str, columns: Sequence[Column], chunks: Iterator[Chunk]
    ) -> None:
        self._insert(relation, columns, "*", (chunk.data for chunk in chunks))

    def lock(self, name: TableName) -> None:
        self._lock(name)

    def purge_old_versions(self, name: TableName) -> None:
        self.purged.add(name)

    def rewrite(self, table: Table) -> None:
        """Store a table anew. DuckDB only marks a deleted row, and keeps its values."""
        first = table.columns[0]
        self._rebuild(table, replace(first, native=first.local or first.native), quote(first.name))

    def ensure_schema(self, name: str) -> None:
        # Without the catalog, a schema that has the file's name would be ambiguous.
        ((catalog,),) = self.query("SELECT current_database()")
        self.execute(f"CREATE SCHEMA IF NOT EXISTS {quote(catalog)}.{quote(name)}")

    def column_of_type(self, name: str, native: str) -> Column:
        try:
            return column_of(name, self.query(f"SELECT typeof(CAST(NULL AS {native}))")[0][0])
        except LoadError:
            raise UsageError(f'--type: DuckDB has no type "{native}".', "bad_option") from None

    def add_label(self, name: TableName) -> str:
        label = new_label()
        self.execute(
            f"COMMENT ON TABLE {self.dialect.table(name)} IS"
            f" {self.dialect.text(comment_for(label))}"
        )
        return label

    def create_temporary(self, name: str, definition: str) -> None:
        super().create_temporary(name, definition)
        self.temporaries.append(name)

    def _indexes_and_comments(self, table: Table, without: str | None = None) -> list[str]:
        """Return the statements that restore a table's indexes and comments after a rebuild.

        Those on the column `without` are left out.
        """
        where = self._named(table.name)
        relation = self.relation(table)
        statements = []
        indexes = self.query(
            f"SELECT sql, CAST(expressions AS VARCHAR) FROM duckdb_indexes() WHERE {where}"
        )
        for sql, expressions in indexes:
            if without and re.search(
                rf"(?<!\w){re.escape(without)}(?!\w)", expressions, re.IGNORECASE
            ):
                continue
            statements.append(sql)
        for (comment,) in self.query(
            f"SELECT comment FROM duckdb_tables() WHERE {where} AND comment <> ''"
        ):
            statements.append(f"COMMENT ON TABLE {relation} IS {self.dialect.text(comment)}")
        for name, comment in self.query(
            f"SELECT column_name, comment FROM duckdb_columns() WHERE {where}"
        ):
            if comment and name != without:
                statements.append(
                    f"COMMENT ON COLUMN {relation}.{quote(name)} IS {self.dialect.text(comment)}"
                )
        return statements

    def _rebuild(self, table: Table, column: Column, value: str | None) -> None:
        """Create the table again from its own definition, with the type of one column changed.

        If `value` is None, the column and its indexes are dropped instead. Views keep working,
        because they find the table by name.
        """
        where = self._named(table.name)
        relation = self.relation(table)
        ((sql,),) = self.query(f"SELECT sql FROM duckdb_tables() WHERE {where}")
        columns = self.query(f"SELECT column_name, data_type FROM duckdb_columns() WHERE {where}")
        dropped = column.name if value is None else None
        afterwards = self._indexes_and_comments(table, without=dropped)
        _, definitions, _ = bracketed(sql)
        position = table.names.index(column.name)
        clauses = named(definitions[position])[1].removeprefix(columns[position][1])
        definitions[position] = f"{quote(column.name)} {column.native}{clauses}"
        stored = (
            name
            for name, definition in zip(table.names, definitions, strict=False)
            if "GENERATED ALWAYS AS" not in definition
        )
        if value is None:
            stored = (name for name in list(stored) if name != column.name)
            del definitions[position]
        outputs = ", ".join(
            f"{value if name == column.name else quote(name)} AS {quote(name)}" for name in stored
        )
        rows = self.temporary(f"AS SELECT {outputs} FROM {relation}")
        self.execute(f"DROP TABLE {relation}")
        self.execute(f"CREATE TABLE {relation} ({', '.join(definitions)})")
        for statement in (f"INSERT INTO {relation} BY NAME FROM {rows}", *afterwards):
            self.execute(statement)

    def run_user_sql(self, statement: str) -> None:
        self.query(statement)  # `execute` takes the first value of a result for a count

    def drop_column(self, table: Table, name: str) -> None:
        # DuckDB drops no column that an index is on, nor one that comes before it.
        sql = f"SELECT index_count FROM duckdb_tables() WHERE {self._named(table.name)}"
        index_count = self.query(sql)[0][0]
        if index_count:
            self._rebuild(table, table.column(name), None)
        else:
            super().drop_column(table, name)

    def rename_columns(self, table: Table, renames: Mapping[str, str]) -> None:
        # DuckDB renames no column of a table that has an index, so the indexes are made again.
        indexes = self.query(
            f"SELECT index_name, sql FROM duckdb_indexes() WHERE {self._named(table.name)}"
        )
        for name, _ in indexes:
            self.execute(f"DROP INDEX {self.dialect.table(TableName(table.name.schema, name))}")
        super().rename_columns(table, renames)
        for _, sql in indexes:
            head, expressions, rest = bracketed(sql)
            self.execute(f"{head}({with_new_names(', '.join(expressions), renames)}){rest}")

    def converted(self, old: Column, new: Column) -> str:
        if new.type.holds(old.type):
            return super().converted(old, new)
        if old.type.kind is Kind.BOOL and new.type.kind in NUMBERS:
            return super().converted(old, new)
        return self.dialect.parse(f"({self.dialect.render(quote(old.name), old)})", new, 0)

    def retype(self, table: Table, column: Column, value: str) -> None:
        # DuckDB alters no type under an index or a check, even one that this transaction has
        # dropped.
        count_dependents = (
            "SELECT index_count + check_constraint_count FROM duckdb_tables()"
            f" WHERE {self._named(table.name)}"
        )
        if self.query(count_dependents)[0][0]:
            self._rebuild(table, column, value)
        else:
            self.execute(
                f"ALTER TABLE {self.relation(table)}"
                f" ALTER {quote(column.name)} TYPE {column.native} USING {value}"
            )

    def _moves_rows(self, table: Table) -> bool:
        """Whether to update rows by deleting and inserting them.

        UPDATE rewrites every row group that it touches, while a delete only marks its row.
        """
        return not table.keys and "rowid" not in map(self.dialect.fold, table.names)

    def _delete_at(self, relation: str, rowids: str) -> int:
        ((vectors,),) = self.query(
            f"SELECT count(DISTINCT rowid // {_VECTOR_ROWS}) FROM ({rowids})"
        )
        if not vectors:
            return 0
        self._connection.reserve(max(vectors * _VECTOR_ROWS - _SPARE_MARKS, 0) * _MARK_BYTES)
        return self.execute(f"DELETE FROM {relation} WHERE rowid IN ({rowids})")

    def delete(self, relation: str, where: str) -> int:
        is_large = self.query(f"SELECT count(*) > {_SPARE_MARKS} FROM {relation}")[0][0]
        if not is_large or any(
            self.dialect.fold(name) == "rowid" for name, *_ in self.query(f"DESCRIBE {relation}")
        ):
            return super().delete(relation, where)
        rowids = self.temporary(f"AS SELECT t.rowid AS rowid FROM {relation} AS t WHERE {where}")
        return self._delete_at(relation, f"SELECT rowid FROM {rowids}")

    def update(self, table: Table, values: Mapping[str, str], where: str, joined: str = "") -> int:
        if not self._moves_rows(table):
            return super().update(table, values, where, joined)
        outputs = ", ".join(
            f"{values.get(name, f't.{quote(name)}')} AS {quote(name)}" for name in table.names
        )
        others = f", {joined} AS s" if joined else ""
        changed = self.temporary(
            f"AS SELECT t.rowid AS rowid, {outputs} FROM {self.relation(table)} AS t{others}"
            f" WHERE {where}"
        )
        if not self._delete_at(self.relation(table), f"SELECT rowid FROM {changed}"):
            return 0
        return self.execute(
            f"INSERT INTO {self.relation(table)} BY NAME SELECT * EXCLUDE (rowid) FROM {changed}"
        )

    def upsert(self, table: Table, rows: Upsert) -> tuple[int, int]:
        witnesses = None
        if self._moves_rows(table):
            witnesses = merging.witnesses(self, table, rows)
        if witnesses is None:
            return super().upsert(table, rows)
        pairs = merging.pair(self, table, rows, witnesses)
        updated = self._delete_at(self.relation(table), merging.changed(pairs))
        if updated:
            merging.insert_changed(self, table, rows, pairs)
        return merging.insert_new(self, table, rows, pairs), updated
