"""Write wide rows in bounded memory, although a DuckDB commit holds up to 2,048 new rows at once.

The rows are written in small commits to a shadow table, which has another name and no readers. The
load's last commit gives the shadow table the real name. This is possible only while the transaction
has changed nothing that a reader could see.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import TYPE_CHECKING
from zlib import crc32

from msgspec.structs import replace

from tidegate.errors import RetryAtOnce
from tidegate.interfaces.snapshot import RangeSums
from tidegate.model.filters import Filter, Ranges
from tidegate.model.schema import OWN_PREFIX, Column, Index, Table, TableName
from tidegate.runtime import memory
from tidegate.scratch import catalog, wide
from tidegate.scratch.connection import Connection
from tidegate.scratch.dialect import DuckDBDialect
from tidegate.scratch.session import DuckDBSession
from tidegate.sql.altering import Alteration
from tidegate.sql.brackets import bracketed
from tidegate.sql.dialect import listed, quote

if TYPE_CHECKING:
    import pyarrow as pa

_WRITES_A_STAGE = re.compile(
    rf"(CREATE TEMPORARY TABLE|INSERT INTO|DELETE FROM|UPDATE) {OWN_PREFIX}stage_\d+ "
)
_MOST_IN_PLACE = 48 * memory.MB  # of one vector. A commit takes about four times as much memory.
_MOST_COPIED = 100  # bytes of a table for each byte that changed, unless a memory limit is stated


@dataclass
class _SplitStage:
    """A stage whose wide rows are in several tables. The stage itself then has only their keys."""

    key: Sequence[str]
    pieces: list[str] = field(default_factory=list)
    size: int = 0
    largest_vector: int = 0


class PiecewiseSession(DuckDBSession):
    may_create_key = False
    can_digest_text = True

    def __init__(
        self, connection: Connection, dialect: DuckDBDialect, lock: Callable[[TableName], None]
    ) -> None:
        super().__init__(connection, dialect, lock)
        self._unseen_changes = 0  # how many of the changes may be committed early
        self._created: TableName | None = None  # the first table that the transaction made
        self._stages: dict[str, _SplitStage] = {}
        self._shadows: dict[TableName, str] = {}
        self._until_filled = ExitStack()

    def relation(self, table: Table) -> str:
        return self._shadows.get(table.name) or super().relation(table)

    def digest_text(self, table: Table, columns: Sequence[Column], rows: Filter) -> RangeSums:
        return self.summarize(table, Ranges(), self.dialect.text_digest(columns), rows)

    def can_run_now(self, statements: Sequence[str]) -> bool:
        return not self._shadows

    @contextmanager
    def _unseen(self) -> Iterator[None]:
        """Mark the changes in the block as ones that no reader would see if they were committed."""
        others = self._connection.changes - self._unseen_changes
        yield
        self._unseen_changes = self._connection.changes - others

    def _may_commit_early(self, name: TableName) -> bool:
        return self._connection.changes == self._unseen_changes and self._created in (None, name)

    def execute(self, sql: str) -> int:
        with self._unseen() if _WRITES_A_STAGE.match(sql) else nullcontext():
            return super().execute(sql)

    def _drop_leftover_shadow(self, name: TableName) -> None:
        with self._unseen():
            self.execute(f"DROP TABLE IF EXISTS {self.dialect.table(_shadow_name(name))}")

    def alter(self, table: Table, alteration: Alteration) -> Table:
        self._drop_leftover_shadow(table.name)
        return super().alter(table, alteration)

    def empty_and_alter(self, table: Table, alteration: Alteration) -> tuple[Table, int]:
        """Empty the table. A table of wide rows is replaced by an empty shadow table.

        The shadow table gets the real name in `create_index`, which is called once the rows are in.
        """
        is_unaltered = alteration == Alteration(alteration.index)
        if not (
            is_unaltered
            and self._wide_bytes(table) > _MOST_IN_PLACE
            and self._can_be_replaced(table)
        ):
            return super().empty_and_alter(table, alteration)
        count = self.count(table)
        self._until_filled.enter_context(self._replacement(table))
        return table, count

    def create_index(self, table: Table, index: Index) -> None:
        self._until_filled.close()

    def has_table(self, name: TableName) -> bool:
        return catalog.has_table(self.query, self.dialect, name)

    def create_table(self, name: TableName, columns: Sequence[Column], index: Index) -> None:
        self._connection.expect_columns(len(columns))
        if self._created:
            super().create_table(name, columns, index)
            return
        self._created = name
        self._drop_leftover_shadow(name)
        with self._unseen():  # it is renamed before any early commit
            super().create_table(name, columns, index)

    def _insert(
        self,
        relation: str,
        columns: Sequence[Column],
        values: str,
        batches: Iterator[pa.RecordBatch],
    ) -> None:
        name = self._created
        if relation in self._stages:
            with self._unseen():
                self._insert_split(relation, columns, values, batches)
        elif relation in self.temporaries:
            with self._unseen():
                super()._insert(relation, columns, values, batches)
        elif relation in self._shadows.values():
            for piece in _pieces(batches):
                super()._insert(relation, columns, values, piece)
                self._connection.commit_so_far()
        elif name and relation == self.dialect.table(name) and self._may_commit_early(name):
            self._insert_first_rows(name, columns, values, batches)
        else:
            super()._insert(relation, columns, values, batches)

    def _insert_first_rows(
        self,
        name: TableName,
        columns: Sequence[Column],
        values: str,
        batches: Iterator[pa.RecordBatch],
    ) -> None:
        super()._insert(self.dialect.table(name), columns, values, _piece(batches))
        following = next(batches, None)
        if following is None:
            return
        with self._new_table_as_shadow(name) as shadow:
            self._connection.commit_so_far()
            self._insert(shadow, columns, values, chain([following], batches))

    # Stages

    def allow_pieces(self, stage: str, key: Sequence[str]) -> None:
        self._stages[stage] = _SplitStage(key)

    def _insert_split(
        self, stage: str, columns: Sequence[Column], values: str, batches: Iterator[pa.RecordBatch]
    ) -> None:
        split = self._stages[stage]
        pieces = _pieces(_measured(batches, split))
        super()._insert(stage, columns, values, next(pieces, iter(())))
        for piece in pieces:
            if not split.pieces:
                split.pieces.append(self.temporary(f"AS FROM {stage}"))
                self.execute(f"DELETE FROM {stage}")
            split.pieces.append(self.temporary(f"AS FROM {stage} LIMIT 0"))
            super()._insert(split.pieces[-1], columns, values, piece)
        for table in split.pieces:
            self.insert(stage, split.key, f"SELECT {listed(split.key)} FROM {table}")

    def readable_pieces(self, stage: str) -> Sequence[str]:
        split = self._stages.get(stage)
        if split is None or not split.pieces:
            return [stage]
        self._follow_deletes(stage, split.key, split.pieces)
        return split.pieces

    def pieces(self, table: Table, stage: str) -> Iterator[str]:
        split = self._stages.get(stage)
        if split is None or not split.pieces:
            yield stage
            return
        self._follow_deletes(stage, split.key, split.pieces)
        with ExitStack() as stack:
            if self._created == table.name and self._may_commit_early(table.name):
                stack.enter_context(self._new_table_as_shadow(table.name))
            elif self._is_worth_a_copy(table, split):
                relation = self.relation(table)
                replacement = stack.enter_context(self._replacement(table))
                self._copy_rows(table, relation, replacement)
            if table.name not in self._shadows:
                self._connection.reserve(split.largest_vector)
            for piece in split.pieces:
                if table.name in self._shadows:
                    self._connection.commit_so_far()
                yield piece

    def _is_worth_a_copy(self, table: Table, split: _SplitStage) -> bool:
        if split.largest_vector <= _MOST_IN_PLACE or not self._can_be_replaced(table):
            return False
        size = sum(size for _, size in wide.row_groups(self.query, self.relation(table)))
        return memory.limit() is not None or size <= split.size * _MOST_COPIED

    def _wide_bytes(self, table: Table) -> int:
        return wide.wide_bytes(self.query, self._named(table.name))

    def _can_be_replaced(self, table: Table) -> bool:
        if (
            self._created
            or not self._may_commit_early(table.name)
            or "rowid" in map(self.dialect.fold, table.names)
        ):
            return False
        # DuckDB can neither drop nor rename a table that a foreign key ties to another.
        return not self.query(
            "SELECT 1 FROM duckdb_constraints() WHERE constraint_type = 'FOREIGN KEY'"
            f" AND lower({self.dialect.text(table.name.name)}) IN (lower(table_name),"
            " lower(referenced_table))"
        )

    # Shadow tables

    @contextmanager
    def _using_shadow(self, name: TableName) -> Iterator[str]:
        shadow = self.dialect.table(_shadow_name(name))
        self._connection.if_rolled_back(f"DROP TABLE IF EXISTS {shadow}")
        self._shadows[name] = shadow
        yield shadow
        self._connection.commit_so_far()
        del self._shadows[name]

    @contextmanager
    def _new_table_as_shadow(self, name: TableName) -> Iterator[str]:
        self.execute(
            f"ALTER TABLE {self.dialect.table(name)} RENAME TO {quote(_shadow_name(name).name)}"
        )
        with self._using_shadow(name) as shadow:
            yield shadow
        self.execute(f"ALTER TABLE {shadow} RENAME TO {quote(name.name)}")

    @contextmanager
    def _replacement(self, table: Table) -> Iterator[str]:
        """Use an empty shadow table in place of `table` within the block.

        At the end the shadow table replaces the table, and gets its indexes and comments.
        """
        relation = self.relation(table)
        ((sql,),) = self.query(f"SELECT sql FROM duckdb_tables() WHERE {self._named(table.name)}")
        afterwards = self._indexes_and_comments(table)
        with self._using_shadow(table.name) as shadow:
            self.execute(f"CREATE OR REPLACE TABLE {shadow} ({', '.join(bracketed(sql)[1])})")
            self._connection.commit_so_far()
            yield shadow
        self.execute(f"DROP TABLE {relation}")
        self.execute(f"ALTER TABLE {shadow} RENAME TO {quote(table.name.name)}")
        for statement in afterwards:
            self.execute(statement)

    def _copy_rows(self, table: Table, relation: str, copy: str) -> None:
        is_stored = f"{self._named(table.name)} AND NOT is_generated"
        stored = self.query(f"SELECT column_name FROM duckdb_columns() WHERE {is_stored}")
        names = [name for (name,) in stored]
        extent = f"SELECT count(*), coalesce(max(rowid) + 1, 0) FROM {relation}"
        ((count, end),) = self.query(extent)
        starts = wide.piece_starts(wide.row_groups(self.query, relation))
        bounds = [start for start in starts if start < end]
        bounds.append(end)
        for start, stop in pairwise(bounds):
            rows = (
                f"SELECT {listed(names)} FROM {relation} WHERE rowid >= {start} AND rowid < {stop}"
            )
            self.insert(copy, names, rows)
            self._connection.commit_so_far()
        # A checkpoint that frees deleted rows renumbers the others.
        if self.query(extent) != [(count, end)]:
            raise RetryAtOnce(
                "The target table changed while it was copied. Run again.", "conflict"
            )


def _shadow_name(name: TableName) -> TableName:
    return replace(name, name=f"{OWN_PREFIX}filling_{crc32(name.name.encode()):08x}")


def _measured(batches: Iterator[pa.RecordBatch], split: _SplitStage) -> Iterator[pa.RecordBatch]:
    vector = wide.LastVector()
    for batch in batches:
        vector.add(len(batch), batch.nbytes)
        split.largest_vector = max(split.largest_vector, vector.size)
        split.size += batch.nbytes
        yield batch


def _pieces(batches: Iterator[pa.RecordBatch]) -> Iterator[Iterator[pa.RecordBatch]]:
    """Split batches into pieces. Each piece must be read to its end before the next one."""
    for first in batches:
        yield _piece(chain([first], batches))


def _piece(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yield batches until their wide rows fill a row group. An ordinary table is one piece."""
    size = 0
    for batch in batches:
        if wide.is_wide(batch):
            size += batch.nbytes
        yield batch
        if size >= wide.PIECE_BYTES:
            return
