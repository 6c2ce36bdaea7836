"""Finding hard deletes without reading whole rows. It runs after the upserts, in the same snapshot."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

from tidegate.dialect import quote
from tidegate.filters import EVERYTHING, NOTHING, Filter, Ranges, all_of, in_ranges
from tidegate.modes.landing import Landing
from tidegate.source import Snapshot
from tidegate.trackers.ranges import runs_of_keys


def suspect_keys(snapshot: Snapshot, landing: Landing, complete: bool) -> Filter:
    """The keys among which the target may have some that the source lacks.

    `complete` says that the target has every key of the source, so that equal counts prove equal keys.
    """
    flow, target, live = landing.flow, landing.target, all_of(landing.flow.scope, landing.job.live)
    size = target.count(landing.table, live)
    if not size:
        return NOTHING
    ranges = runs_of_keys(target, landing.table, landing.job, size)
    if flow.mode == "delete+insert":  # whole rows are fetched where the counts differ, so narrow those down
        hashed = tuple(column.name for column in landing.job.layout.portable(flow.key))[:16]
        ranges = ranges or Ranges(hashed, bits=12)
    if ranges is None or not (complete or len(flow.key) == 1):
        return NOTHING if complete and size == snapshot.count(flow.table, flow.scope) else EVERYTHING
    # A sum alone would let two keys that came hide two that went, so the keys are scattered first.
    low = f"(CAST({quote(flow.key[0])} AS BIGINT) & 1048575)"
    digest = "0" if complete else f"sum(({low} * {low} % 1000003 + 1) * ({low} + 7) % 2147483647)"
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(snapshot.summarize, flow.table, ranges, digest, flow.scope)
        kept = target.summarize(landing.table, ranges, digest, live)
        present = asked.result()
    return in_ranges(ranges, {number for number, summary in kept.items() if present.get(number) != summary})
