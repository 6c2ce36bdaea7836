"""A PostgreSQL database as a source or a target."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime, timedelta, timezone
from functools import cached_property, partial
from typing import ClassVar

from tidegate.backends.postgres import (
    activity,
    catalog,
    encodings,
    key_indexes,
    restores,
    time_zones,
)
from tidegate.backends.postgres.connection import Connection
from tidegate.backends.postgres.dialect import PostgresDialect
from tidegate.backends.postgres.session import PostgresSession
from tidegate.errors import LoadError, RetryAtOnce, Transient, UsageError, mask, without_password
from tidegate.interfaces.source import Access, CursorFacts, OpenTransactions, VersionMark
from tidegate.kits.addresses import primary_url
from tidegate.model.changes import Position
from tidegate.model.filters import Filter
from tidegate.model.identity import Identity
from tidegate.model.schema import Column, Listed, Table, TableName
from tidegate.options.definitions import RunOptions
from tidegate.options.parsers import duration
from tidegate.sql.target import Target, TargetSnapshot, Transaction
from tidegate.traits.trackers import TrackerTraits

# At its default costs the planner scans a whole table to merge a change that its index would find
# sooner.
_MERGING = (
    "SET LOCAL work_mem = '64MB'; SET LOCAL random_page_cost = 1.1; SET LOCAL cpu_tuple_cost = 0.1"
)
_SESSION = "SELECT current_database(), current_schema(), current_setting('TimeZone')"
_MAY_LIST_LOCKS = (
    "SELECT has_table_privilege('pg_locks', 'SELECT')"
    " AND has_function_privilege('pg_lock_status()', 'EXECUTE')"
)


class Postgres(Target):
    offered: ClassVar = {
        "changelog": "tidegate.backends.postgres.changelog:PostgresChangelog",
        "counters": "tidegate.backends.postgres.counters:PostgresCounters",
        "doctor": "tidegate.backends.postgres.doctor:PostgresDoctor",
        "flags": "tidegate.backends.postgres.flags:PostgresFlags",
        "log": "tidegate.backends.postgres.log:PostgresLog",
        "prepare": "tidegate.backends.postgres.prepare:PostgresPreparer",
    }
    dialect = PostgresDialect()
    stamps_early = True

    def __init__(self, url: str, access: Access, options: RunOptions) -> None:
        self.url = url
        self._options = options
        self._offers_versions: bool | None = None
        self.timeout = max(duration(options.timeout).total_seconds(), 0.1)
        self.connection = Connection(url, self.timeout)
        try:
            if self.connection.driver.info.server_version < 130000:
                raise LoadError("tidegate needs PostgreSQL 13 or later.", "old_server")
            self._name, schema, self.session_zone = self.connection.query(_SESSION)[0]
        except BaseException:
            self.close()
            raise
        self.default_schema = schema or "public"

    @cached_property
    def _system(self) -> str | None:
        found = self.connection.query_if_allowed(
            "SELECT system_identifier::text FROM pg_control_system()"
        )
        return found[0][0] if found else None

    def identity(self) -> Identity:
        return Identity(self.dialect.title, self._name, self._system)

    def address(self) -> str:
        return without_password(self.url)

    def started(self) -> object:
        return self.connection.query_if_allowed(
            "SELECT extract(epoch FROM pg_postmaster_start_time())"
        )

    def tables(self) -> list[Listed]:
        return catalog.tables(self.connection)

    @contextmanager
    def snapshot(self, tables: Sequence[Table] = ()) -> Iterator[TargetSnapshot]:
        # A table that is rewritten after the snapshot was fixed looks empty in it, so lock first.
        lockable = [table for table in tables if table.has_row_versions and not table.is_view]
        names = ", ".join(self.dialect.table(table.name) for table in lockable)
        lock = ""
        if lockable:
            lock = f"LOCK TABLE {names} IN ACCESS SHARE MODE; "
        is_zoned = time_zones.needs_own_zone(self.session_zone, tables)
        with (
            encodings.naming_bad_columns(self.connection, tables),
            self.connection.transaction(
                "ISOLATION LEVEL REPEATABLE READ READ ONLY", lock, in_utc=not is_zoned
            ),
        ):
            if len(lockable) < len(tables):
                self._check_unrewritten([table for table in tables if table not in lockable])
            yield PostgresSession(
                self.connection, time_zones.ZonedDialect() if is_zoned else self.dialect
            )

    def _check_unrewritten(self, tables: Sequence[Table]) -> None:
        """Lock the tables by querying them, and raise if one was rewritten since the snapshot.

        This is for what LOCK cannot take, such as a view whose underlying tables we may not read.
        """
        probes = "".join(
            f"SELECT FROM {self.dialect.relation(table)} AS t LIMIT 0; " for table in tables
        )
        self.connection.execute(probes)
        family = ", ".join(catalog.oid_of(table) for table in tables)
        if any(table.query for table in tables) and self.connection.query(_MAY_LIST_LOCKS)[0][0]:
            family = "SELECT relation FROM pg_locks WHERE pid = pg_backend_pid()"
        if self.connection.query(
            f"""WITH RECURSIVE read(oid) AS (
                  SELECT oid FROM pg_class WHERE oid IN ({family})
                  UNION SELECT below FROM read JOIN (
                    SELECT inhparent, inhrelid FROM pg_inherits UNION ALL
                    SELECT ev_class, refobjid FROM pg_rewrite r JOIN pg_depend ON objid = r.oid
                    WHERE classid = 'pg_rewrite'::regclass) edges(above, below) ON above = read.oid)
                SELECT 1 FROM read JOIN pg_class USING (oid)
                WHERE relfilenode <> 0 AND relfilenode <> pg_relation_filenode(oid)"""
        ):
            raise Transient(
                "The table was rewritten as the run began. Run again.", "source_changed"
            )

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        try:
            with self._writing() as session:
                yield session
        except LoadError as error:
            if (
                key_indexes.is_too_long(error)
                and session.last_written
                and self._allow_long_keys(session.last_written)
            ):
                raise RetryAtOnce(
                    "A key was too long for the table's index, which was replaced.", "long_key"
                ) from error
            raise

    def _allow_long_keys(self, name: TableName) -> bool:
        with self._writing() as session:
            session.lock(name)
            table = session.describe(name)
            return table is not None and key_indexes.replace_btree(self.connection, table)

    @contextmanager
    def _writing(self) -> Iterator[PostgresSession]:
        # A commit that was reported must survive a crash, whatever the role's default.
        durable = (
            "SELECT set_config('synchronous_commit', 'on', true)"
            " WHERE current_setting('synchronous_commit') = 'off'"
        )
        # Without this check, a killed run's statement would run to its end and keep the table
        # locked. A server on Windows does not support it.
        check_client = (
            "SELECT set_config('client_connection_check_interval', '1s', true)"
            " WHERE current_setting('server_version_num')::int >= 140000 AND version() ~ 'linux'"
        )
        with self.connection.transaction(
            "ISOLATION LEVEL READ COMMITTED",
            f"{_MERGING}; {durable}; {check_client}; ",
        ):
            yield PostgresSession(self.connection, self.dialect)

    def cursor_facts(self, table: Table, column: Column) -> CursorFacts:
        if self.schema_cache and table.name in self.schema_cache.tables and not table.query:
            read_all = partial(
                catalog.cursor_facts,
                self.connection,
                [*self.schema_cache.tables.values()],
                column.name,
            )
            if facts := self.schema_cache.once(("cursor", column.name), read_all).get(table.name):
                return facts
        return catalog.cursor_facts(self.connection, [table], column.name)[table.name]

    def clock(self) -> datetime:
        now, offset = self.connection.query(
            "SELECT extract(epoch FROM now()), extract(timezone FROM now())"
        )[0]
        return datetime.fromtimestamp(float(now), timezone(timedelta(seconds=int(offset))))

    @cached_property
    def _standard_zone(self) -> str | None:
        return time_zones.standard_name(self.connection, self.session_zone)

    def time_zone(self) -> str | None:
        return self._standard_zone

    def went_back(self, mark: Position, tracker: TrackerTraits) -> str | None:
        if tracker.compares_values:  # these look at every row anyway
            return None
        read_server = partial(restores.server, self.connection)
        server = (
            self.schema_cache.once(restores.Server, read_server)
            if self.schema_cache
            else read_server()
        )
        if server is None:
            return None
        if tracker.retains_changes:  # after a restart, these detect a restore themselves
            return restores.replaced(server, mark)
        return restores.went_back(self.connection, server, mark)

    def _on_standby(self) -> bool:
        return bool(self.connection.query("SELECT pg_is_in_recovery()")[0][0])

    def open_transactions(self) -> OpenTransactions:
        if not self._on_standby():
            return activity.open_transactions(self.connection)
        if self._options.primary is None:
            return OpenTransactions(
                unknown="a replica cannot list the primary's open transactions (--primary can)"
            )
        address = primary_url(self._options.primary, "postgresql")
        with closing(Postgres(address, "read", self._options)) as primary:
            if primary._on_standby() or not primary.identity().is_same(self.identity()):
                raise UsageError(
                    f"--primary: {mask(address)} is not the primary of this source.", "bad_option"
                )
            listed = activity.open_transactions(primary.connection)
            if activity.wait_for_replay(self.connection, primary.connection, self.timeout):
                return listed
        return OpenTransactions(
            unknown=f"the replica did not catch up with its primary in {self._options.timeout}"
        )

    def offers_versions(self) -> bool:
        if self._offers_versions is None:
            self._offers_versions = activity.may_ask(self.connection)
        return self._offers_versions

    def mark_versions(self, table: Table, previous: Position | None) -> VersionMark:
        return activity.mark_versions(self.connection, table, previous)

    def written_since(self, marks: Sequence[tuple[Table, Position | None]]) -> list[Filter | None]:
        return activity.written_since(self.connection, marks) if marks else []

    def spare_connections(self) -> int:
        return activity.spare_connections(self.connection)

    def are_independent(self, names: Sequence[TableName]) -> bool:
        return not catalog.has_triggers(self.connection, names)

    def interrupt(self) -> None:
        self.connection.interrupt()

    def close(self) -> None:
        self.connection.close()
