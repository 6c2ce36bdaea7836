"""The same change in tables of different sizes.

Changes into DuckDB and PostgreSQL are the median of three.
"""

from dataclasses import replace
from functools import partial

from benchmarks import tools
from benchmarks.measure import BenchmarkError, Timing
from benchmarks.orders import Change
from benchmarks.results import (
    FIRST_LOAD,
    INTO_DELTA,
    Case,
    MemoryUnder,
    ReadsAtMost,
    TimesTheSmallest,
    Within,
    summarise,
)
from benchmarks.trial import LAKES

PEERS = ()
TARGETS = ("duckdb", "postgres", *LAKES)
LOG = ("-t", "orders", "--track", "log")
CURSOR = ("-t", "orders", "--cursor", "updated_at")
ROUNDS = 3
TRANSACTIONS = 100
MEMORY = MemoryUnder(500)
# Only a key range's own rows count here, since the bounds are found in the index alone.
ROWS_FETCHED = "SELECT idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'orders'"


def run(trial):
    if "tidegate" not in trial.setup.tools:
        return
    smallest = min(trial.setup.sizes)
    change = Change(trial.setup.rows // 20)
    for rows in sorted(trial.setup.sizes):
        with trial.apart(rows) as sized:
            for case in _cases(sized, change):
                most = 1.1 * rows / smallest if case.name == FIRST_LOAD else 1.5
                has_goal = rows > smallest and (case.name == FIRST_LOAD or case.target != "delta")
                yield replace(
                    case,
                    name=f"{case.name}, {rows:,} rows",
                    beside=f"{case.name}, {smallest:,} rows",
                    goals=(*[TimesTheSmallest(most)] * has_goal, *case.goals),
                )


def _cases(trial, change):
    floor = _read(trial)
    if databases := [target for target in trial.setup.targets if target not in LAKES]:
        yield from _into_databases(trial, databases, change, floor)
    if lakes := [target for target in trial.setup.targets if target in LAKES]:
        yield from _into_lakes(trial, lakes, change, floor)


def _into_databases(trial, targets, change, floor):
    """The log comes first, since a cursor can take a table over without reading it."""
    tools.prepare(trial.source, LOG)
    for target in targets:
        yield _first_load(trial, target, LOG, floor)
    yield from summarise([list(_by_log(trial, targets, change)) for _ in range(ROUNDS)])

    options = (*CURSOR, "--start", trial.source.value("SELECT now()").isoformat())
    for target in targets:
        tools.tidegate("sync", trial.source, trial.copy("tidegate", target), (*options, "--adopt"))
    yield from summarise([list(_by_cursor(trial, targets, change, options)) for _ in range(ROUNDS)])
    # The cursor reads no row from before its start, so this checks the log's changes too.
    _check(trial, targets)
    for target in targets:
        trial.discard("tidegate", target)


def _into_lakes(trial, targets, change, floor):
    for target in targets:
        yield _first_load(trial, target, CURSOR, floor)
    is_largest = trial.setup.rows == max(trial.setup.sizes)
    goals = [Within(0.2, INTO_DELTA)] if is_largest else []
    for keys, one in (("recent", replace(change, is_recent=True)), ("scattered", change)):
        cases = {case.target: case for case in _by_cursor(trial, targets, one, CURSOR)}
        for case in cases.values():
            if (case.target, keys) == ("iceberg", "scattered") and "delta" in cases:
                timings = case.timings | {INTO_DELTA: cases["delta"].timings["tidegate"]}
                case = replace(case, timings=timings, goals=(*goals, *case.goals))
            yield replace(case, name=f"{case.name}, {keys} keys")
    _check(trial, targets)


def _first_load(trial, target, options, floor):
    if trial.setup.kills:
        timing, story = _killed_and_resumed(trial, target, options)
    else:
        timing = _sync(trial, target, options)
        story = ""
    if target == "postgres":  # as autovacuum would, before the next run
        trial.copy("tidegate", target).database.run("ANALYZE orders")
    note = f"{story}the target takes {trial.copy('tidegate', target).megabytes():,.0f} MB."
    return Case(target, FIRST_LOAD, {"tidegate": timing, "floor": floor}, (MEMORY,), note)


def _killed_and_resumed(trial, target, options):
    """Return the timing of both runs together, and the start of a note about them."""
    rows = trial.setup.rows
    halfway = trial.source.value(ROWS_FETCHED) + rows // 2
    killed_sync = partial(
        tools.killed_sync,
        trial.source,
        options=options,
        is_time=lambda: trial.source.value(ROWS_FETCHED) >= halfway,
    )
    killed = trial.time("tidegate", target, killed_sync)
    resumed = _sync(trial, target, options)
    if resumed.read >= rows:
        raise BenchmarkError(f"the load into {target} did not resume")
    both = Timing(killed.seconds + resumed.seconds, max(killed.megabytes, resumed.megabytes))
    story = f"killed after {killed.seconds:.0f} s; the next run read {resumed.read:,} rows; "
    return both, story


def _by_log(trial, targets, change):
    slot = f"floor_{trial.source.name}"
    trial.source.run("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [slot])
    trial.change(change, TRANSACTIONS)
    floor = trial.time("floor", "duckdb", partial(tools.psql_decode, trial.source, slot))
    trial.drop_slots([slot])
    for target in targets:
        yield _changed(target, "log", change, _sync(trial, target, LOG), floor)


def _by_cursor(trial, targets, change, options):
    trial.change(change)
    floor = _read(trial)
    for target in targets:
        yield _changed(target, "cursor", change, _sync(trial, target, options), floor)


def _changed(target, track, change, timing, floor):
    goals = (ReadsAtMost(change.changed), MEMORY)
    return Case(target, f"{change}, by {track}", {"tidegate": timing, "floor": floor}, goals)


def _read(trial):
    """The floor that only reads, which is the one into DuckDB."""
    return trial.floor("duckdb")


def _sync(trial, target, options):
    return trial.time(
        "tidegate", target, partial(tools.tidegate, "sync", trial.source, options=options)
    )


def _check(trial, targets):
    trial.spot_check([trial.copy("tidegate", target) for target in targets])
