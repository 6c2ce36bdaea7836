"""One SQLite connection: statements, and errors in tidegate's terms."""

from __future__ import annotations

import logging
import sqlite3
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tidegate.backends import Access
from tidegate.backends.sqlite import functions
from tidegate.changes import BATCH_BYTES
from tidegate.errors import Blocked, Error, LoadError
from tidegate.source import Row

log = logging.getLogger("tidegate.sql")

_LOCK_WAIT_SECONDS = 2


class Connection:
    def __init__(self, path: str, access: Access) -> None:
        self._path = path
        if sqlite3.sqlite_version_info < (3, 35):
            raise LoadError(
                f"tidegate needs SQLite 3.35 or later; this Python has {sqlite3.sqlite_version}.", "old_server"
            )
        # A reader too opens for writing where it may, since it may have to roll back a dead writer's journal.
        uri = f"{Path(path).as_uri()}?mode={'rw' if access == 'read' else 'rwc'}"
        with self.translating():
            self.driver = sqlite3.connect(
                uri, _LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False, uri=True
            )
        functions.register(self.driver)
        self.execute("PRAGMA query_only = ON" if access == "read" else "PRAGMA legacy_alter_table = ON")

    @contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise self._translate(error) from error

    def _translate(self, error: sqlite3.Error) -> Error:
        name, said = getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_"), f"{self._path}: {error}."
        if name.startswith(("BUSY", "LOCKED")):
            return Blocked(f"{said} Another run or reader holds it; try again when that has ended.", "locked")
        if name == "INTERRUPT":
            return LoadError("Interrupted.", "interrupted")
        if name in ("FULL", "IOERR_WRITE"):
            return LoadError(f"{said} The disk may be full: free some space, then run again.", "disk_full")
        if name.startswith(("READONLY", "CANTOPEN", "PERM")):
            return LoadError(f"{said} Check the permissions of the file and its folder.", "no_privilege")
        if "Could not decode" in said:
            return LoadError(f"{said} Mend that value in the source: it is not valid UTF-8.", "inexact_value")
        return LoadError(said, "database_error")

    def query(self, sql: str) -> list[Row]:
        log.debug("%s", sql)
        with self.translating():
            return self.driver.execute(sql).fetchall()

    def execute(self, sql: str) -> int:
        log.debug("%s", sql)
        with self.translating():
            return max(self.driver.execute(sql).rowcount, 0)

    def stream(self, sql: str) -> Generator[list[Row], None, None]:
        log.debug("%s", sql)
        with self.translating(), closing(self.driver.execute(sql)) as cursor:
            rows: list[Row] = []
            size = 0
            for row in cursor:
                rows.append(row)
                size += sum([len(value) + 16 if type(value) in (str, bytes) else 16 for value in row])
                if size > BATCH_BYTES:
                    yield rows
                    rows, size = [], 0
            if rows:
                yield rows

    @contextmanager
    def transaction(self, mode: str) -> Iterator[None]:
        self.execute(f"BEGIN {mode}")
        try:
            yield
            self.execute("COMMIT")
        except BaseException:
            with suppress(Error):
                self.execute("ROLLBACK")
            raise
