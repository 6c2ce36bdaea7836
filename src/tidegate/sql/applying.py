"""The phase "apply" of a transaction: the statements with which the modes change rows."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from msgspec import Struct

from tidegate.model.changes import Chunk, Counts
from tidegate.model.schema import Column, Table
from tidegate.sql.dialect import listed, quote
from tidegate.sql.source import SqlSnapshot
from tidegate.traits.modes import ModeTraits

if TYPE_CHECKING:
    import pyarrow as pa


class Upsert(Struct, frozen=True):
    """Staged rows, one for each key, that replace the table's rows that they match.

    In the SQL fragments, the table's alias is `t` and the stage's alias is `s`.
    """

    stage: str
    key: tuple[str, ...]
    match: str
    compared: tuple[Column, ...]  # a row that is the same in these is left alone
    values: Mapping[str, str]  # the expression for each column, which refers only to `s`
    allowed: str  # whether `s` may overwrite `t`
    # The table, for a subquery that needs only the columns that `match` uses.
    keys: str


class StagedRows(Struct, frozen=True):
    """Source rows in a stage, which are to be applied to a table."""

    table: Table
    stage: str
    columns: tuple[Column, ...]  # that the stage gives to the table
    mode: ModeTraits
    key: tuple[str, ...]
    # The source enforces the key. If not, the mode must choose among the rows that share one.
    key_is_unique: bool
    marks_deletes: bool  # a row that comes back must lose its mark
    stamps: Mapping[str, str]  # the expression for each column that every written row gets


class Applying(SqlSnapshot):
    """Changes rows. A backend must write `execute` and `write`. The rest is standard SQL."""

    takes_typed_batches = False  # whether `write` also takes the columns of `values.typed`

    @abstractmethod
    def execute(self, sql: str) -> int:
        """Run a statement, and return the number of rows that it changed."""

    @abstractmethod
    def write(
        self, relation: str, columns: Sequence[Column], batches: Iterator[pa.RecordBatch]
    ) -> None:
        """Insert batches of text (see `tidegate.values`) into `relation`.

        Each batch has one array for each of `columns`, in the same order. The caller has checked
        that the values fit the columns.
        """

    def write_chunks(
        self, relation: str, columns: Sequence[Column], chunks: Iterator[Chunk]
    ) -> None:
        """Insert the output of `Snapshot.chunks` into `relation`.

        The chunks come from a database of the same kind, with the same native column types. This
        is called only if `copies_natively` is true.
        """
        raise NotImplementedError

    def apply(self, rows: StagedRows, by_mode: Callable[[], Counts]) -> Counts:
        """Insert and update the staged rows, in a table that already has rows.

        `by_mode` does that with the mode's own statements, through the methods below. A backend may
        do it in its own way instead, with the same rows and counts as the result. Deletes, and the
        events of a mode that keeps every state, always go through the methods below.
        """
        return by_mode()

    def insert(self, relation: str, names: Sequence[str], query: str) -> int:
        """Insert a query's rows into these columns, and return the number of rows."""
        return self.execute(f"INSERT INTO {relation} ({listed(names)}) {query}")

    def update(self, table: Table, values: Mapping[str, str], where: str, joined: str = "") -> int:
        """Set `values` in the rows that match `where`, and return their number.

        The table's alias is `t`. If `joined` is given, its alias is `s`.
        """
        assignments = ", ".join(f"{quote(name)} = {value}" for name, value in values.items())
        others = f" FROM {joined} AS s" if joined else ""
        return self.execute(
            f"UPDATE {self.relation(table)} AS t SET {assignments}{others} WHERE {where}"
        )

    def delete(self, relation: str, where: str) -> int:
        """Delete the rows that match `where`, and return their number. The alias is `t`."""
        return self.execute(f"DELETE FROM {relation} AS t WHERE {where}")

    def upsert(self, table: Table, rows: Upsert) -> tuple[int, int]:
        """Merge staged rows into the table, and return the numbers inserted and updated.

        A row that is equal in `rows.compared` must not be counted as updated.
        """
        differs = self.dialect.differ(rows.compared, "t", "s")
        changed = f"{rows.match} AND {differs} AND {rows.allowed}"
        updated = self.update(table, rows.values, changed, rows.stage)
        absent = f"NOT EXISTS (SELECT 1 FROM {rows.keys} AS t WHERE {rows.match})"
        query = f"SELECT {', '.join(rows.values.values())} FROM {rows.stage} AS s WHERE {absent}"
        inserted = self.insert(self.relation(table), list(rows.values), query)
        return inserted, updated

    def near(self, table: Table, stage: str, names: Sequence[str]) -> AbstractContextManager[None]:
        """Return a context in which only rows that match a staged row on these columns matter.

        Within it, the backend may hide the table's other rows.
        """
        return nullcontext()
