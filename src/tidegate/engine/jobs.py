"""How many tables a run works on at once."""

from __future__ import annotations

from collections.abc import Sequence

from tidegate.engine.retries import TableSpec
from tidegate.engine.runner import Runner
from tidegate.errors import Error
from tidegate.runtime.cores import cores

MOST_BY_DEFAULT = 4
_FEWEST_TABLES = 4  # for fewer, more connections gain little
# A job that reads the log, or a large table, has several connections. Others need some too.
_SPARE_CONNECTIONS = 32


def jobs_for(runner: Runner, specs: Sequence[TableSpec]) -> int:
    return _within_writers(runner, runner.options.jobs or _default_jobs(runner, specs))


def stated_jobs(runner: Runner) -> int:
    """For work that takes one table at a time, unless `--jobs` says otherwise."""
    return _within_writers(runner, runner.options.jobs or 1)


def _within_writers(runner: Runner, jobs: int) -> int:
    if runner.access != "write":
        return jobs
    target = runner.attempt(runner.connections, runner.connections.target)
    return min(jobs, target.writers)


def _default_jobs(runner: Runner, specs: Sequence[TableSpec]) -> int:
    """Use the cores, where nothing depends on the tables' order and both servers have room."""
    run = runner.options
    names = list({spec.into for spec in specs})
    runs_user_code = any(spec.options.after or spec.options.transform for spec in specs)
    if len(names) < _FEWEST_TABLES or runs_user_code or run.follow or run.engine:
        return 1
    if run.verify:  # the comparison of a large table takes much memory
        return 1
    try:
        target = runner.connections.target()
        for database in (target, runner.connections.source()):
            if database.spare_connections() < _SPARE_CONNECTIONS:
                return 1
        if runner.access == "write" and not target.are_independent(names):
            return 1
    except Error:  # the first table will meet the same error, and can be named
        runner.connections.renew()
        return 1
    return min(cores(), MOST_BY_DEFAULT)
