"""A suite is a module whose `run(trial)` yields cases, and whose `PEERS` names the tools that it needs installed."""

from benchmarks.suites import cursor, files, follow, full_path, history, log, mirror, mysql

SUITES = {
    suite.__name__.rpartition(".")[2]: suite
    for suite in (cursor, mirror, history, full_path, log, follow, mysql, files)
}
