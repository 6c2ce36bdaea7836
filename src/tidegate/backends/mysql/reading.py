"""A MySQL transaction, as far as it reads."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace

from tidegate.backends.mysql import catalog, types
from tidegate.backends.mysql.connection import Connection
from tidegate.backends.mysql.dialect import MySQLDialect
from tidegate.backends.mysql.drivers import Raw
from tidegate.changes import BATCH_BYTES, Batches, Chunk
from tidegate.dialect import quote
from tidegate.errors import UsageError
from tidegate.filters import EVERYTHING, Filter
from tidegate.schema import Column, Kind, Table, TableName
from tidegate.source import Row, Snapshot
from tidegate.streams import read_ahead


class MySQLSnapshot(Snapshot):
    dialect: MySQLDialect

    def __init__(self, connection: Connection) -> None:
        self.connection, self.dialect = connection, connection.dialect

    def _prepared(self, sql: str) -> str:
        return sql

    def query(self, sql: str) -> list[Row]:
        return self.connection.query(self._prepared(sql))

    def describe(self, name: TableName) -> Table | None:
        table = catalog.describe(self.connection, self.dialect.stand_ins.get(name, name))
        return table and replace(table, name=name)

    def describe_query(self, sql: str) -> tuple[Column, ...]:
        return catalog.describe_query(self.connection, sql)

    def column_of_type(self, name: str, native: str) -> Column:
        column = types.named(name, native)
        if column is None or (column.local == "uuid" and not self.dialect.is_mariadb):
            raise UsageError(f'--type: "{native}" is no type that tidegate can keep exact in MySQL.', "bad_option")
        return column

    def select(self, table: Table, outputs: str, rows: Filter = EVERYTHING) -> str:
        return super().select(replace(table, where=table.where and self.dialect.users_sql(table.where)), outputs, rows)

    def estimate(self, table: Table) -> int | None:
        return None if table.is_view else catalog.estimate(self.connection, table.name)

    def extreme(self, table: Table, function: str, name: str, kind: Kind, rows: Filter = EVERYTHING) -> str | None:
        column = table.column(name)
        value = self.dialect.render(f"{function}({quote(name)})", column)
        found = self.query(self.select(table, f"CAST({value} AS CHAR)", rows))[0][0]
        return None if found is None else str(found)

    def _lots(self, sql: str, columns: Sequence[Column]) -> Generator[list[Raw], None, None]:
        """Rows of about `BATCH_BYTES` together."""
        long = [place for place, column in enumerate(columns) if types.is_long(types.declaration(column))]
        lot: list[Raw] = []
        size = 0
        with closing(self.connection.stream(sql, 16 if long else 256)) as stream:
            for rows in stream:
                lot += rows
                size += len(rows) * (sum(len(value or "") + 16 for value in rows[0]))
                size += sum(len(row[place] or "") for row in rows for place in long)
                if size > BATCH_BYTES:
                    yield lot
                    lot, size = [], 0
        if lot:
            yield lot

    def _batches(self, sql: str, columns: Sequence[Column]) -> Batches:
        with closing(self._lots(sql, columns)) as lots:
            for rows in lots:
                import pyarrow as pa

                from tidegate.backends.mysql import values

                yield values.to_batch([pa.array(one, pa.binary()) for one in zip(*rows, strict=True)], columns)

    def batches(self, sql: str, columns: Sequence[Column]) -> Batches:
        return read_ahead(self._batches(self._prepared(sql), columns), 2)

    def chunks(self, sql: str) -> Generator[Chunk, None, None]:
        raise NotImplementedError

    def scan(self, table, columns, rows, limit=None):  # type: ignore
        scan = super().scan(table, columns, rows, limit)

        def chunks() -> Generator[Chunk, None, None]:
            with closing(scan.batches()) as batches:
                for batch in batches:
                    yield Chunk(batch, len(batch))

        return replace(scan, chunks=chunks)
