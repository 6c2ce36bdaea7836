"""A suite is a module whose `run(trial)` yields cases, and whose `PEERS` names the tools that it needs installed."""

from benchmarks.suites import cursor, history, mirror

SUITES = {"cursor": cursor, "mirror": mirror, "history": history}
