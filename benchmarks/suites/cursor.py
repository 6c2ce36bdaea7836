"""Loading by a timestamp cursor, beside dlt and the databases' own tools.

Each case is the median of three.
"""

from collections import defaultdict
from functools import partial
from itertools import product

from benchmarks import tools
from benchmarks.orders import Change
from benchmarks.results import (
    FIRST_LOAD,
    SCANNER,
    SMALL_MEMORY,
    UPSERT,
    Case,
    FasterThan,
    Within,
    summarise,
)

PEERS = ("dlt",)
OPTIONS = ("-t", "orders", "--cursor", "updated_at")
ROUNDS = 3
FIRST_LOAD_GOALS = {
    "duckdb": (FasterThan("dlt", 2.6), Within(2.2, "floor"), Within(1, SCANNER)),
    "postgres": (FasterThan("dlt", 2.3), Within(1.1, "floor")),
}


def run(trial):
    large, small, none = Change(trial.setup.rows // 20), Change(trial.setup.rows // 2000), Change(0)
    goals = {
        large: {
            "duckdb": (FasterThan("dlt", 4),),
            "postgres": (FasterThan("dlt", 2.6), Within(1.2, UPSERT)),
        },
        small: {"duckdb": (FasterThan("dlt", 4),), "postgres": (FasterThan("dlt", 6),)},
        none: {"duckdb": (FasterThan("dlt", 4.5),), "postgres": (FasterThan("dlt", 5.5),)},
    }
    yield from summarise([_first_load(trial) for _ in range(ROUNDS)])
    rounds = defaultdict(list)
    # The default look-back covers every change made here. The short cases find one large change in
    # it, not three.
    for change in [large, *[small] * ROUNDS, *[none] * ROUNDS, *[large] * (ROUNDS - 1)]:
        trial.change(change)
        rounds[change].append(list(_step(trial, str(change), "upsert", goals[change])))
    for repeats in rounds.values():
        yield from summarise(repeats)


def _first_load(trial):
    for tool, target in product(("tidegate", "dlt", UPSERT), trial.setup.targets):
        trial.discard(tool, target)
    return list(_step(trial, FIRST_LOAD, "replace", FIRST_LOAD_GOALS))


def _step(trial, name, strategy, goals):
    tidegate = partial(tools.tidegate, "sync", trial.source, options=OPTIONS)
    dlt = partial(tools.dlt, trial.setup.peers_python, trial.source, strategy=strategy)
    for target in trial.setup.targets:
        timings = {
            "floor": trial.floor(target),
            "tidegate": trial.load("tidegate", target, tidegate),
            "dlt": trial.load("dlt", target, dlt),
        }
        if (name, target) == (FIRST_LOAD, "duckdb"):
            timings[SCANNER] = trial.load(SCANNER, target, partial(tools.scanner, trial.source))
            trial.discard(SCANNER, target)
        if target == "postgres":
            upsert = trial.load(UPSERT, target, trial.upsert_by_psql)
            if name != FIRST_LOAD:  # that only fills its copy, as the floor does
                timings[UPSERT] = upsert
        yield Case(target, name, timings, (*goals[target], SMALL_MEMORY))
