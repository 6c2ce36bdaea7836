"""A suite is a module whose `run(trial)` yields cases, and whose `PEERS` names the tools that it needs installed."""

from benchmarks.suites import cursor, full_path, history, mirror

SUITES = {"cursor": cursor, "mirror": mirror, "history": history, "full_path": full_path}
