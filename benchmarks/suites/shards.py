"""A run with no change over many shards of one table, beside one over a single shard."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

from benchmarks import orders, tools
from benchmarks.results import ONE_TABLE, SMALL_MEMORY, Case, Within, summarise
from benchmarks.suites.many_tables import ROUNDS, ROWS, require_read

PEERS = ()
TARGETS = ("duckdb", "postgres", "delta")
SHARDS = ("-t", "tenant_*.orders", "--into", "orders", "--shard-column", "tenant")
TRACKERS = {"no options": (), "by log": ("--track", "log")}
GOALS = (Within(5, ONE_TABLE), SMALL_MEMORY)


def run(trial):
    if "tidegate" not in trial.setup.tools:
        return
    sizes = {"tidegate": trial.setup.shards, ONE_TABLE: 1}
    sources = {side: _source(trial, shards) for side, shards in sizes.items()}

    keys = product(sizes, TRACKERS, trial.setup.targets)
    copies = {
        (side, tracker, target): trial.copy(f"{side}, {tracker}", target)
        for side, tracker, target in keys
    }

    def sync(side, tracker, target):
        copy = copies[side, tracker, target]
        return tools.tidegate("sync", sources[side].url, copy, (*SHARDS, *TRACKERS[tracker]))

    with ThreadPoolExecutor(2) as pool:  # the first loads are not timed
        first_loads = pool.map(lambda key: sync(*key), copies)
        for (side, *_), timing in zip(copies, first_loads, strict=True):
            require_read(timing, sizes[side] * ROWS)

    for target, tracker in product(trial.setup.targets, TRACKERS):
        name = f"{trial.setup.shards} shards, {tracker}"
        rounds = [
            {side: require_read(sync(side, tracker, target), 0) for side in sizes}
            for _ in range(ROUNDS)
        ]
        yield from summarise([[Case(target, name, timings, GOALS)] for timings in rounds])


def _source(trial, shards):
    database = trial.new_database()
    orders.create(database, ROWS)
    for number in range(shards):
        name = f"tenant_{number}"
        database.run(f"""CREATE SCHEMA {name}; CREATE TABLE {name}.orders (LIKE orders INCLUDING ALL);
                         INSERT INTO {name}.orders TABLE orders""")
    database.run("CREATE PUBLICATION tidegate FOR ALL TABLES")
    database.run("VACUUM ANALYZE")
    return database
