"""A new table takes wide rows by small commits, under another name. It gets its own in the load's last commit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING
from zlib import crc32

from tidegate.backends.duckdb import wide
from tidegate.backends.duckdb.session import DuckDBSession
from tidegate.dialect import quote
from tidegate.schema import OWN_PREFIX, Column, TableName
from tidegate.target import Index

if TYPE_CHECKING:
    import pyarrow as pa


class PiecewiseSession(DuckDBSession):
    # The table whose creation is all that the transaction has done, and the connection's count of changes after it.
    _new: tuple[TableName, int] | None = None

    def create_table(self, name: TableName, columns: Sequence[Column], index: Index) -> None:
        is_first = not self._connection.changes
        self.execute(f"DROP TABLE IF EXISTS {self.dialect.table(_aside(name))}")  # what a killed run left
        super().create_table(name, columns, index)
        self._new = (name, self._connection.changes) if is_first else None

    def _insert(self, relation: str, columns: Sequence[Column], values: str, batches: Iterator[pa.RecordBatch]) -> None:
        connection, name = self._connection, self._new and self._new[0]
        if not name or self._new != (name, connection.changes) or relation != self.dialect.table(name):
            return super()._insert(relation, columns, values, batches)
        super()._insert(relation, columns, values, _piece(batches))
        following = next(batches, None)
        if following is None:
            return
        aside = self.dialect.table(_aside(name))
        self.execute(f"ALTER TABLE {relation} RENAME TO {quote(_aside(name).name)}")
        connection.if_rolled_back(f"DROP TABLE IF EXISTS {aside}")
        while following is not None:
            connection.commit_so_far()
            super()._insert(aside, columns, values, _piece(chain([following], batches)))
            following = next(batches, None)
        connection.commit_so_far()
        self.execute(f"ALTER TABLE {aside} RENAME TO {quote(name.name)}")


def _aside(name: TableName) -> TableName:
    return replace(name, name=f"{OWN_PREFIX}filling_{crc32(name.name.encode()):08x}")


def _piece(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Up to enough wide rows for a row group: all of an ordinary table."""
    size = 0
    for batch in batches:
        size += batch.nbytes if wide.is_wide(batch) else 0
        yield batch
        if size >= wide.PIECE_BYTES:
            return
