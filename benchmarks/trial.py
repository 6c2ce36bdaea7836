"""One pass of a suite: a fresh source, the tools' copies of it, and the same conditions for every timed run."""

import shutil
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks import orders, tools
from benchmarks.equality import digest, require_equal
from tests.support.databases import Database, DuckDB
from tests.support.waiting import wait_for


@dataclass(frozen=True)
class Setup:
    rows: int
    targets: tuple[str, ...]
    tools: tuple[str, ...]
    peers_python: Path | None


@dataclass(frozen=True)
class Copy:
    """Where one tool loads: a database, and a working folder."""

    tool: str
    database: Database
    folder: Path

    @property
    def table(self):
        return f"{tools.DLT_SCHEMA}.orders" if self.tool == "dlt" else "orders"


class Trial:
    """Everything that it makes is removed at the end of its `with` block."""

    def __init__(self, server, template, setup):
        self.server = server
        self.setup = setup
        self._template = template
        self._copies = {}
        self._cleanup = ExitStack()

    def __enter__(self):
        self.folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tidegate-benchmark-")))
        self.source = self._new_database(f"TEMPLATE {self._template.name}")
        self._expected = digest(self.source)
        self._window = "true"
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def copy(self, tool, target):
        """The tool's own target of that kind, which is empty until the tool first runs."""
        if (tool, target) not in self._copies:
            folder = self.folder / f"{tool}-{target}"
            folder.mkdir()
            database = self._new_database() if target == "postgres" else DuckDB(folder / "warehouse.duckdb")
            self._copies[tool, target] = Copy(tool, database, folder)
        return self._copies[tool, target]

    def discard(self, tool, target):
        """Have the tool's next run start from an empty target."""
        if copy := self._copies.pop((tool, target), None):
            shutil.rmtree(copy.folder)

    def change(self, change, transactions=1):
        newest = self.source.value("SELECT max(updated_at)::text FROM orders")
        self._window = f"updated_at > '{newest}'"
        if change != orders.Change(0):
            orders.apply(self.source, change, transactions)
            self._expected = digest(self.source)

    def drop_slots(self, names):
        ours = "FROM pg_replication_slots WHERE slot_name = ANY(%s)"
        wait_for(lambda: not self.source.rows(f"SELECT 1 {ours} AND active", [list(names)]), "the slots to be free")
        self.source.run(f"SELECT pg_drop_replication_slot(slot_name) {ours}", [list(names)])

    def shrink(self, rows):
        self.source.run(f"DELETE FROM orders WHERE id > {rows}")
        self.source.run("VACUUM FULL ANALYZE orders")
        self._expected = digest(self.source)

    def time(self, tool, target, run):
        """The timing of `run(copy)`, or None if the tool is left out."""
        if tool not in self.setup.tools:
            return None
        copy = self.copy(tool, target)
        self.server.database().run("CHECKPOINT")  # or this tool would pay for the writes of the one before
        timing = run(copy)
        print(f"  {tool:8} {target:8} {timing.seconds:6.2f} s {timing.megabytes:5.0f} MB", file=sys.stderr)
        return timing

    def load(self, tool, target, run, current="true"):
        """Like `time`, and then the copy's rows that match `current` must equal the source."""
        timing = self.time(tool, target, run)
        if timing:
            copy = self.copy(tool, target)
            found = digest(copy.database, f"(SELECT * FROM {copy.table} WHERE {current}) AS current_rows")
            require_equal(self._expected, found, f"{tool}'s copy in {target}")
            if target == "postgres":
                copy.database.run(f"ANALYZE {copy.table}")  # as autovacuum would, before the next run
        return timing

    def floor(self, target):
        """What psql takes to read the rows of the last change, or all rows before any change.

        For a first load into PostgreSQL it writes them too, and adds the key.
        """
        if target == "postgres" and self._window == "true":
            return self.load("floor", target, lambda copy: tools.psql_pipe(self.source, copy))
        return self.time("floor", target, lambda copy: tools.psql_read(self.source, copy.folder, self._window))

    def _new_database(self, options=""):
        database = self.server.new_database(options=options)
        self._cleanup.callback(self.server.drop_database, database)
        return database
