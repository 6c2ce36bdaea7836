"""A first load into Iceberg, beside one into DuckDB, and beside dlt."""

from functools import partial

from benchmarks import tools
from benchmarks.results import FIRST_LOAD, INTO_DUCKDB, Case, MemoryUnder, Within
from benchmarks.suites.cursor import OPTIONS

PEERS = ("dlt",)
TARGET = "iceberg"
TARGETS = (TARGET,)
MEMORY = MemoryUnder(500)


def run(trial):
    sync = partial(tools.tidegate, "sync", trial.source, options=OPTIONS)
    dlt = partial(tools.dlt, trial.setup.peers_python, trial.source, strategy="replace")
    timings = {
        INTO_DUCKDB: trial.load("tidegate", "duckdb", sync),
        "tidegate": trial.load("tidegate", TARGET, sync),
        "dlt": trial.load("dlt", TARGET, dlt),
    }
    yield Case(TARGET, FIRST_LOAD, timings, (Within(1.25, INTO_DUCKDB), MEMORY))
