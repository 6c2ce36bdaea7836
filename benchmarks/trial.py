"""One pass of a suite: a fresh source, the tools' copies of it, and the same conditions for every
timed run.
"""

import re
import shutil
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from benchmarks import orders, tools
from benchmarks.embedded import Embedded
from benchmarks.equality import digest, require_equal, totals
from benchmarks.iceberg import Iceberg
from benchmarks.lake import Lake
from tests.support.databases import Database, DuckDB
from tests.support.server import PostgresServer
from tests.support.waiting import wait_for

LAKES = ("delta", "iceberg")


@dataclass(frozen=True)
class Setup:
    rows: int
    targets: tuple[str, ...]
    tools: tuple[str, ...]
    peers_python: Path | None
    sizes: tuple[int, ...]
    runs: int
    tables: int
    shards: int
    kills: bool


@dataclass(frozen=True)
class Copy:
    """Where one tool loads: a database, and a working folder."""

    tool: str
    database: Database
    folder: Path

    @property
    def table(self):
        return f"{tools.DLT_SCHEMA}.orders" if self.tool.startswith("dlt") else "orders"

    def megabytes(self):
        """On disk.

        Of a lake, only the files of its current version: the others are removed in time.
        """
        if self.database.kind == "postgres":
            return self.database.value("SELECT pg_database_size(current_database())") / 1e6
        files = self.database.files() if self.database.kind in LAKES else [self.database.path]
        return sum(path.stat().st_size for path in files) / 1e6


class Trial:
    """Everything that it makes is removed at the end of its `with` block.

    `template()` gives a database to copy the source from. With None, the source is generated.
    """

    def __init__(self, server, template, setup):
        self.server = self._target_server = server
        self.setup = setup
        self._template = template
        self._copies = {}
        self._loaded = {}  # the query for each copy's current rows
        self._cleanup = ExitStack()

    def __enter__(self):
        self.folder = Path(
            self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tidegate-benchmark-"))
        )
        self._expected = {}
        self._window = "true"
        return self

    def __exit__(self, failure, *_):
        with self._cleanup:
            if not failure:
                for tool, target in self._loaded:
                    self._check(tool, target, digest)

    @cached_property
    def source(self):
        if self._template:
            return self.new_database(options=f"TEMPLATE {self._template().name}")
        source = self.new_database()
        orders.create(source, self.setup.rows)
        return source

    def apart(self, rows):
        """A trial with a table of this size, and a server for its targets: the source's log then
        has only its own.
        """
        trial = Trial(self.server, None, replace(self.setup, rows=rows))
        if "postgres" in self.setup.targets:
            trial._target_server = trial._cleanup.enter_context(
                PostgresServer(**self.server.settings)
            )
        return trial

    def copy(self, tool, target):
        """The tool's own target of that kind, which is empty until the tool first runs."""
        if (tool, target) not in self._copies:
            folder = self.folder / re.sub(r"\W+", "-", f"{tool} {target}")
            folder.mkdir()
            if target == "postgres":
                database = self.new_database(self._target_server)
            elif target == "iceberg":
                database = Iceberg(folder / "iceberg")
            elif target == "clickhouse":
                database = Embedded(folder / "clickhouse")
            else:
                database = (
                    Lake(folder / "lake")
                    if target == "delta"
                    else DuckDB(folder / "warehouse.duckdb")
                )
            self._copies[tool, target] = Copy(tool, database, folder)
        return self._copies[tool, target]

    def duplicate(self, tool, new_tool, target):
        """Give `new_tool` a copy of what `tool` has loaded, state included."""
        original = self.copy(tool, target).database
        copy = self.copy(new_tool, target)
        if target == "postgres":
            original.run("VACUUM ANALYZE")
            database = self.new_database(self._target_server, options=f"TEMPLATE {original.name}")
            self._copies[new_tool, target] = replace(copy, database=database)
        else:
            shutil.copy(original.path, copy.database.path)

    def discard(self, tool, target):
        """Have the tool's next run start from an empty target."""
        if (tool, target) in self._loaded:
            self._check(tool, target, digest)
            del self._loaded[tool, target]
        if copy := self._copies.pop((tool, target), None):
            shutil.rmtree(copy.folder)
            if target == "postgres":
                self._target_server.drop_database(copy.database)

    def change(self, change, transactions=1):
        newest = self.source.value("SELECT max(updated_at)::text FROM orders")
        self._window = f"updated_at > '{newest}'"
        if change != orders.Change(0):
            orders.apply(self.source, change, transactions)
            self._expected.clear()

    def drop_slots(self, names):
        ours = "FROM pg_replication_slots WHERE slot_name = ANY(%s)"
        wait_for(
            lambda: not self.source.rows(f"SELECT 1 {ours} AND active", [list(names)]),
            "the slots to be free",
        )
        self.source.run(f"SELECT pg_drop_replication_slot(slot_name) {ours}", [list(names)])

    def shrink(self, rows):
        self.source.run(f"DELETE FROM orders WHERE id > {rows}")
        self.source.run("VACUUM FULL ANALYZE orders")
        self._expected.clear()

    def time(self, tool, target, run):
        """The timing of `run(copy)`, or None if the tool is left out."""
        if tool not in self.setup.tools:
            return None
        copy = self.copy(tool, target)
        for server in {self.server, self._target_server}:
            # Or this tool would pay for the writes of the one before.
            server.database().run("CHECKPOINT")
        timing = run(copy)
        memory = f"{timing.megabytes:5.0f} MB" if timing.megabytes else ""
        print(f"  {tool:8} {target:8} {timing.seconds:6.2f} s {memory}", file=sys.stderr)
        return timing

    def load(self, tool, target, run, current="true"):
        """Like `time`, and the copy's rows that match `current` must equal the source.

        Their totals are checked now. Their values take longer than most runs, so they wait for the
        copy's end.
        """
        is_first = (tool, target) not in self._loaded
        timing = self.time(tool, target, run)
        if timing:
            copy = self.copy(tool, target)
            self._loaded[tool, target] = (
                f"(SELECT * FROM {copy.table} WHERE {current}) AS current_rows"
            )
            self._check(tool, target, totals)
            if target == "postgres" and is_first:
                # As autovacuum would, before the next run.
                copy.database.run(f"ANALYZE {copy.table}")
        return timing

    def spot_check(self, copies):
        """For a table too large to sum up whole: its count, every changed row, and one in 97 of the
        others.
        """
        since = self.source.value("SELECT (now() - interval '12 hours')::text")
        some = (
            "(SELECT * FROM orders WHERE id % 97 = 0"
            f" OR updated_at > TIMESTAMPTZ '{since}') AS checked"
        )

        def summary(database):
            return digest(database, some) | {"the count of all rows": database.count("orders")}

        expected = summary(self.source)
        for copy in copies:
            require_equal(
                expected, summary(copy.database), f"{copy.tool}'s copy in {copy.database.kind}"
            )

    def upsert_by_psql(self, copy):
        """Have psql bring its copy up to date with the last change, or fill it before any."""
        if self._window == "true":
            return tools.psql_pipe(self.source, copy)
        return tools.psql_upsert(self.source, self._window, copy)

    def floor(self, target):
        """What psql takes to read the rows of the last change, or all rows before any change.

        For a first load into PostgreSQL it writes them too, and adds the key.
        """
        if target == "postgres" and self._window == "true":
            if timing := self.time(
                "floor", target, lambda copy: tools.psql_pipe(self.source, copy)
            ):
                require_equal(
                    totals(self.source), totals(self.copy("floor", target).database), "psql's copy"
                )
                self.discard("floor", target)
            return timing
        return self.time(
            "floor", target, lambda copy: tools.psql_read(self.source, copy.folder, self._window)
        )

    def new_database(self, server=None, options=""):
        server = server or self.server
        database = server.new_database(options=options)
        self._cleanup.callback(server.drop_database, database)
        return database

    def _check(self, tool, target, summary):
        if summary not in self._expected:
            self._expected[summary] = summary(self.source)
        found = summary(self.copy(tool, target).database, self._loaded[tool, target])
        require_equal(self._expected[summary], found, f"{tool}'s copy in {target}")
