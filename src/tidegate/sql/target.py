"""The interface of a target. A target has SQL, since the modes are written in it.

A load uses a `Transaction` in five phases:

    lock     `lock`, and then `state().read`
    stage    `temporary` and `write`, in `staging`
    alter    `create_table` or `alter`, in `altering`
    apply    `apply`, and the statements in `applying`
    commit   `state().save`, which is the fence, and then the end of `Target.transaction`
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager

from tidegate.errors import BusyError
from tidegate.interfaces.backend import Endpoint
from tidegate.interfaces.source import Access
from tidegate.model.schema import Column, Table, TableName
from tidegate.options.definitions import RunOptions
from tidegate.sql.altering import Altering
from tidegate.sql.source import SqlSnapshot, SqlSource
from tidegate.sql.staging import Staging
from tidegate.sql.state import SqlStateReader, SqlStateStore
from tidegate.state.store import StateReader, StateStore


def being_loaded(by: str = "") -> BusyError:
    """Return the error that `Transaction.lock` raises. `by` describes the other run, if known."""
    holder = f" ({by})" if by else ""
    return BusyError(f"Another run{holder} is loading this table. Try again when it has ended.")


class TargetSnapshot(SqlSnapshot):
    """A read-only view of a target. It is all that `plan`, `verify` and `status` use."""

    @abstractmethod
    def column_of_type(self, name: str, native: str) -> Column:
        """Describe a column of a type that the user named, or raise `UsageError`."""

    def arrange(
        self, name: TableName, columns: Sequence[Column], order: Sequence[str], parts: Sequence[str]
    ) -> None:
        """Record the columns by which a target table's files are sorted and partitioned.

        `order` has the sort columns, and `parts` the partition columns. Raise if the target cannot
        lay the table out in this way. A database without such files does nothing.
        """
        return None

    def avoid_delete_files(self, name: TableName) -> None:
        """Record `rewrite`. This is called only with `Capabilities.has_delete_files`."""
        raise NotImplementedError

    def choose_sorting_key(self, table: Table, names: Sequence[str]) -> None:
        """Record the columns of `sort_by`, or raise if the table cannot be sorted by them.

        This is called after `arrange`, and only with `Capabilities.has_sorting_key`.
        """
        raise NotImplementedError

    def logged_columns(self, name: TableName) -> Sequence[str]:
        """Return the partition columns whose values stay in the table's log after a purge."""
        return ()

    def state(self, schema: str) -> StateReader:
        """Return the state as this snapshot sees it. By default it is in tables of `schema`."""
        return SqlStateReader(self, schema)


class Transaction(Staging, Altering, TargetSnapshot):
    """A snapshot that can also write.

    All its changes must commit together or not at all, including DDL. Its temporary tables end with
    it.
    """

    @abstractmethod
    def lock(self, name: TableName) -> None:
        """Lock the table against other runs until the transaction ends.

        The table may not exist yet. If another run holds the lock, raise `being_loaded()`.
        """

    def state(self, schema: str) -> StateStore:
        """Return the state, whose changes commit with this transaction's rows.

        A target that keeps the state in the commit itself returns its `RecordStateStore`.
        """
        return SqlStateStore(self, schema)

    def can_run_now(self, statements: Sequence[str]) -> bool:
        """Return whether the user's SQL would see this transaction's rows, and commit with them.

        If not, the caller commits first, and runs the statements in a new transaction.
        """
        return True

    def run_user_sql(self, statement: str) -> None:
        """Run one statement of `after`. This is called only with `Capabilities.runs_after_sql`."""
        self.execute(statement)

    def purge_old_versions(self, name: TableName) -> None:
        """Have this commit remove every old version and old file of the table.

        They may hold values that must now be gone. The caller saves the table's state in the same
        transaction. If the run is killed after the commit, the next one must finish the removal. A
        database that keeps no old versions does nothing.
        """
        return None


class Target(SqlSource):
    """A database that tidegate can write."""

    writers = 64  # how many transactions can write at once

    @abstractmethod
    def snapshot(self, tables: Sequence[Table] = ()) -> AbstractContextManager[TargetSnapshot]:
        """See `Source.snapshot`."""

    @abstractmethod
    def transaction(self) -> AbstractContextManager[Transaction]:
        """Open a transaction that commits when the block ends, and rolls back if it raises."""

    def are_independent(self, names: Sequence[TableName]) -> bool:
        """Return whether these tables are known to have no foreign key or trigger.

        They can then be written in any order. Some of them may not exist yet.
        """
        return False


def connect_target(endpoint: Endpoint, access: Access, options: RunOptions) -> Target:
    """Open a new connection to an endpoint whose backend is a target."""
    target = endpoint.connect(access, options)
    assert isinstance(target, Target), f"{endpoint.backend.name} is no target"
    return target
