"""One DuckDB connection: statements, Arrow streams in and out, and errors in tidegate's terms."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import duckdb

from tidegate.backends import Access
from tidegate.backends.connections import committing
from tidegate.changes import BATCH_BYTES, Batches
from tidegate.errors import BusyError, Error, LoadError, Remedied, Transient
from tidegate.source import Row

if TYPE_CHECKING:
    import pyarrow as pa

log = logging.getLogger("tidegate.sql")

_MEMORY_MB = 160  # beyond this DuckDB spills to disk; it is raised only for work that cannot spill
_MOST_MEMORY_MB = _MEMORY_MB * 4**3
_CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "preserve_insertion_order": False,
    "arrow_lossless_conversion": True,
    "memory_limit": f"{_MEMORY_MB}MB",
}
_READING = _CONFIG | {"memory_limit": f"{_MEMORY_MB // 2}MB"}  # a scan gains nothing from a larger cache
_FILE_WAIT_SECONDS = 2


class Connection:
    def __init__(self, path: str, access: Access) -> None:
        self._path = path
        self._memory_mb = _MEMORY_MB
        self.shared = False  # the application has the file open too, with settings that are not ours to change
        self._start(access)

    def _start(self, access: Access) -> None:
        with self.translating():
            self._driver = self._open(access)
        self.execute(
            "SET SESSION TimeZone = 'UTC'; SET SESSION Calendar = 'gregorian'; SET enable_progress_bar = false"
        )

    def allow_writes(self) -> None:
        """Open the file again if it is read-only. Connections that this process makes later follow suit."""
        if self.query("SELECT readonly FROM duckdb_databases() WHERE database_name = current_database()")[0][0]:
            self.close()
            try:
                self._start("write")
            except Error:
                self._start("read")  # for the tables that need no more
                raise

    def _open(self, access: Access) -> duckdb.DuckDBPyConnection:
        deadline = time.monotonic() + _FILE_WAIT_SECONDS
        while True:
            try:
                return self._connect(access)
            except duckdb.IOException as error:
                if "lock" not in str(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def _connect(self, access: Access) -> duckdb.DuckDBPyConnection:
        # Within a process, every connection to a file must ask for the settings of the first.
        attempts = [(True, _READING), (False, _CONFIG), (True, {})] if access == "read" else [(False, _CONFIG)]
        for read_only, config in attempts:
            with suppress(duckdb.ConnectionException):
                self.shared = not config
                return duckdb.connect(self._path, read_only, dict(config))
        self.shared = True
        return duckdb.connect(self._path)

    @contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except (duckdb.Error, OSError) as error:
            raise self._translate(error) from error
        except RuntimeError as error:
            if str(error) != "Query interrupted":
                raise
            self.interrupt()
            raise KeyboardInterrupt from None  # the driver hides what the signal's handler raised

    def _translate(self, error: Exception) -> Error:
        cause = str(error).partition("\n\n")[0].rstrip(".")
        said = f"{self._path}: {cause}."
        if "Could not set lock" in cause:
            holder = re.search(r"\(PID \d+\)", cause)
            who = f"another process {holder[0]}" if holder else "another process"
            return BusyError(f"{self._path} is open in {who}. Close it there, or try again later.")
        if "different configuration" in cause:
            return BusyError(f"{self._path} is open in this process with other settings. Close that connection first.")
        if isinstance(error, duckdb.InterruptException):
            return LoadError("Interrupted.", "interrupted")
        if re.search("No space left|File too large|Disk quota", cause):
            return LoadError(f"{said} The disk is full: free some space, then run again.", "disk_full")
        if "Permission denied" in cause or "Read-only file system" in cause:
            return LoadError(f"{said} Check the permissions of the file and its folder.", "no_privilege")
        if "Out of Memory" in cause or "failed to pin block" in cause or "could not allocate block" in cause:
            needs_more = not self.shared and self._memory_mb < _MOST_MEMORY_MB
            return (Remedied if needs_more else LoadError)(said, "out_of_memory")
        if isinstance(error, duckdb.TransactionException) and "onflict" in cause:
            return Transient(f"{said} Run again.", "conflict")
        return LoadError(said, "database_error")

    def query(self, sql: str) -> list[Row]:
        log.debug("%s", sql)
        with self.translating():
            return self._driver.execute(sql).fetchall()

    def execute(self, sql: str) -> int:
        rows = self.query(sql)
        return int(rows[0][0]) if rows else 0

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.execute("BEGIN")
        try:
            with committing(self.execute):
                yield
        except Remedied:
            self._memory_mb *= 4
            self.execute(f"SET memory_limit = '{self._memory_mb}MB'")
            raise

    def stream(self, sql: str) -> Batches:
        log.debug("%s", sql)
        with self.translating():
            for batch in self._driver.sql(sql).to_arrow_reader(8192):
                step = max(1, len(batch) * BATCH_BYTES * 2 // max(batch.nbytes, 1))
                for start in range(0, len(batch), step):
                    yield batch.slice(start, step)

    def arrow(self, sql: str) -> pa.Table:
        log.debug("%s", sql)
        with self.translating():
            return self._driver.sql(sql).to_arrow_table()

    def keep(self, name: str, rows: pa.Table) -> None:
        """Copy Arrow data into a temporary table, in DuckDB's nearest types."""
        with self.translating():
            self._driver.register("incoming", rows.__arrow_c_stream__())
            try:
                self.execute(f"CREATE OR REPLACE TEMPORARY TABLE {name} AS FROM incoming")
            finally:
                self._driver.unregister("incoming")

    def attach(self, name: str, rows: object) -> None:
        """Let queries read an object that gives a new Arrow stream each time it is asked."""
        with self.translating():
            self._driver.register(name, rows)

    def consume(self, sql: str, batches: Iterator[pa.RecordBatch]) -> None:
        """Run a statement that reads `batches` as the table `incoming`."""
        first = next(batches, None)
        if first is None:
            return
        import pyarrow as pa

        failures: list[BaseException] = []

        def feed() -> Iterator[pa.RecordBatch]:
            # DuckDB reads in its own threads and would reduce an error to its text. Ending early is safe here,
            # since the error is raised below and so the transaction rolls back.
            try:
                yield first
                yield from batches
            except BaseException as error:
                failures.append(error)

        reader = pa.RecordBatchReader.from_batches(first.schema, feed())
        with self.translating():
            self._driver.register("incoming", reader.__arrow_c_stream__())
        try:
            self.execute(sql)
        finally:
            with suppress(duckdb.Error):
                self._driver.unregister("incoming")
        if failures:
            raise failures[0]

    def interrupt(self) -> None:
        with suppress(duckdb.Error):
            self._driver.interrupt()

    def close(self) -> None:
        with suppress(duckdb.Error):  # all that was committed is in the log, even if the checkpoint fails
            self._driver.close()
