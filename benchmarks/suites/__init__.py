"""A suite is a module whose `run(trial)` yields cases, and whose `PEERS` names the tools that it needs installed."""

from benchmarks.suites import cursor, follow, full_path, history, log, mirror

SUITES = {"cursor": cursor, "mirror": mirror, "history": history, "full_path": full_path, "log": log, "follow": follow}
