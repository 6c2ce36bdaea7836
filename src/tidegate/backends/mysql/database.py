"""A MySQL or MariaDB database as a source or a target."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from typing import ClassVar

from tidegate.backends.mysql import activity, ancestry, catalog, zones
from tidegate.backends.mysql.connection import Connection
from tidegate.backends.mysql.dialect import MySQLDialect
from tidegate.backends.mysql.reading import MySQLSnapshot
from tidegate.backends.mysql.session import writing
from tidegate.errors import without_password
from tidegate.interfaces.source import Access, CursorFacts, OpenTransactions
from tidegate.model.changes import Position
from tidegate.model.identity import Identity
from tidegate.model.schema import Column, Listed, Table
from tidegate.options.definitions import RunOptions
from tidegate.options.parsers import duration
from tidegate.sql.target import Target, Transaction
from tidegate.traits.trackers import TrackerTraits


class MySQL(Target):
    offered: ClassVar = {
        "changelog": "tidegate.backends.mysql.changelog:MySQLChangelog",
        "doctor": "tidegate.backends.mysql.doctor:MySQLDoctor",
        "flags": "tidegate.backends.mysql.flags:MySQLFlags",
        "log": "tidegate.backends.mysql.log:Binlog",
        "prepare": "tidegate.backends.mysql.prepare:MySQLPreparer",
    }
    dialect: MySQLDialect

    def __init__(self, url: str, access: Access, options: RunOptions) -> None:
        self.url = url
        self.options = options
        self.timeout = max(duration(options.timeout).total_seconds(), 0.1)
        self.connection = Connection(url, self.timeout)
        self.dialect = self.connection.dialect
        try:
            self.default_schema = self.connection.query("SELECT database()")[0][0]
        except BaseException:
            self.close()
            raise

    def identity(self) -> Identity:
        """Identify the database by its name alone, since replicas share no server identifier.

        `is_unrelated` detects a different server.
        """
        return Identity(self.dialect.title, self.default_schema)

    def address(self) -> str:
        return without_password(self.url)

    def started(self) -> object:
        return self.connection.start

    def tables(self) -> list[Listed]:
        return catalog.tables(self.connection)

    @contextmanager
    def snapshot(self, tables: Sequence[Table] = ()) -> Iterator[MySQLSnapshot]:
        with self.connection.transaction("REPEATABLE READ", "WITH CONSISTENT SNAPSHOT, READ ONLY"):
            # Touching each table blocks ALTER and TRUNCATE on it. If a table was rewritten a moment
            # ago, this first read fails.
            for table in tables:
                self.connection.query(f"SELECT 1 FROM {self.dialect.relation(table)} AS t LIMIT 0")
            yield MySQLSnapshot(self.connection, tables)

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        with activity.loading(self.connection), writing(self.connection) as session:
            yield session

    def cursor_facts(self, table: Table, column: Column) -> CursorFacts:
        return activity.cursor_facts(self.connection, table, column)

    def clock(self) -> datetime:
        return activity.clock(self.connection)

    @cached_property
    def _zone(self) -> str | None:
        return zones.name(self.connection)

    def time_zone(self) -> str | None:
        return self._zone

    def is_unrelated(self, mark: Position) -> bool:
        return ancestry.is_unrelated(self.connection, mark)

    def went_back(self, mark: Position, tracker: TrackerTraits) -> str | None:
        return ancestry.went_back(self.connection, mark, tracker)

    def open_transactions(self) -> OpenTransactions:
        return activity.open_transactions(self.connection, self.options.primary)

    def spare_connections(self) -> int:
        return activity.spare_connections(self.connection)

    def interrupt(self) -> None:
        self.connection.interrupt()

    def close(self) -> None:
        self.connection.close()
