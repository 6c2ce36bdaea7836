"""Loading by a timestamp cursor, beside dlt."""

from functools import partial

from benchmarks import tools
from benchmarks.orders import Change
from benchmarks.results import FIRST_LOAD, SMALL_MEMORY, Case, FasterThan

PEERS = ("dlt",)
OPTIONS = ("-t", "orders", "--cursor", "updated_at")


def run(trial):
    rows = trial.setup.rows
    yield from _step(trial, FIRST_LOAD, "replace", times_dlt={"duckdb": 1.5, "postgres": 2.5})
    for change, times_dlt in [
        (Change(rows // 20), {"duckdb": 2.5, "postgres": 2.5}),
        (Change(rows // 2000), {"duckdb": 4, "postgres": 5}),
        (Change(0), {"duckdb": 4, "postgres": 5}),
    ]:
        trial.change(change)
        yield from _step(trial, str(change), "upsert", times_dlt)


def _step(trial, name, strategy, times_dlt):
    tidegate = partial(tools.tidegate, "sync", trial.source, options=OPTIONS)
    dlt = partial(tools.dlt, trial.setup.peers_python, trial.source, strategy=strategy)
    for target in trial.setup.targets:
        timings = {
            "floor": trial.floor(target),
            "tidegate": trial.load("tidegate", target, tidegate),
            "dlt": trial.load("dlt", target, dlt),
        }
        yield Case(target, name, timings, (FasterThan("dlt", times_dlt[target]), SMALL_MEMORY))
