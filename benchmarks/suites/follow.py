"""Following pgbench into PostgreSQL with `--track log --atomic`, while a reader keeps looking at
the copy.
"""

import subprocess
import time
from bisect import bisect_left
from contextlib import closing

from benchmarks.measure import BenchmarkError
from benchmarks.results import Case, Holds
from benchmarks.tools import prepare
from tests.support.command import spawn
from tests.support.programs import postgres_bin
from tests.support.waiting import wait_for

PEERS = ()
OPTIONS = ("-t", "pgbench_*", "--track", "log")
SECONDS, CLIENTS, LOOK_PAUSE = 30, 4, 0.1
LOOK = """SELECT (SELECT count(*) FROM pgbench_history), (SELECT coalesce(sum(delta), 0) FROM pgbench_history),
  (SELECT sum(abalance) FROM pgbench_accounts), (SELECT sum(tbalance) FROM pgbench_tellers),
  (SELECT sum(bbalance) FROM pgbench_branches)"""


def run(trial):
    if "postgres" not in trial.setup.targets or "tidegate" not in trial.setup.tools:
        return
    source, target = trial.source, trial.copy("tidegate", "postgres").database
    pgbench = str(postgres_bin() / "pgbench")
    subprocess.run([pgbench, "--initialize", source.url], check=True, capture_output=True)
    prepare(source, OPTIONS)
    with spawn("sync", source, target, *OPTIONS, "--atomic", "--follow") as follower:
        try:
            wait_for(lambda: "pgbench_tellers" in target.tables(), "the first load")
            command = [
                pgbench,
                "--no-vacuum",
                f"--client={CLIENTS}",
                f"--time={SECONDS}",
                source.url,
            ]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as writers:
                looks = _watch(source, target, writers)
        finally:
            follower.terminate()
            follower.communicate()
    yield _case(source, looks)


def _watch(source, target, writers):
    """Each look's time, the transactions that it saw, and whether the balances agreed."""
    looks, deadline = [], time.time() + 3 * SECONDS
    with closing(target.connect()) as reader:
        while writers.poll() is None or looks[-1][1] < source.count("pgbench_history"):
            seen, *balances = reader.execute(LOOK).fetchone()
            looks.append((time.time(), seen, len(set(balances)) == 1))
            if time.time() > deadline:
                raise BenchmarkError("the copy never caught up with pgbench")
            time.sleep(LOOK_PAUSE)
    return looks


def _case(source, looks):
    """A delay runs from the start of its transaction to the end of the first look that saw it, so
    it errs high.
    """
    starts = source.rows("SELECT extract(epoch FROM mtime)::float8 FROM pgbench_history ORDER BY 1")
    counts = [seen for _, seen, _ in looks]
    delays = sorted(
        looks[bisect_left(counts, number)][0] - start for number, (start,) in enumerate(starts, 1)
    )
    median, high = delays[len(delays) // 2], delays[len(delays) * 99 // 100]
    agreed = sum(is_even for *_, is_even in looks)
    goals = (
        Holds("99% visible within 1 s", high <= 1),
        Holds("balances always agree", agreed == len(looks)),
    )
    figures = {
        "Transactions a second": round(len(starts) / SECONDS),
        "Median delay, ms": round(1000 * median),
        "99th percentile, ms": round(1000 * high),
        "Longest, ms": round(1000 * delays[-1]),
        "Looks": len(looks),
        "Looks at which the balances agreed": agreed,
    }
    name = f"pgbench, {CLIENTS} clients, {SECONDS} s"
    return Case("postgres", name, {"tidegate": None}, goals, figures=figures)
