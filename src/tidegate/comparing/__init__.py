"""Compare a target table with its source, value by value.

Each database prints its own values, and the two texts are compared. So the comparison shares none of the
loader's parsing and casting, and a value that those changed shows as a difference.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from tidegate.changes import Changes, Rows
from tidegate.comparing.causes import explain
from tidegate.comparing.ledger import Ledger, open_ledger
from tidegate.comparing.pending import named_rows
from tidegate.filters import EVERYTHING, NOTHING, Filter, all_of, any_of, in_ranges
from tidegate.job import Job
from tidegate.layout import DELETED_AT
from tidegate.results import Notice, TableVerification
from tidegate.schema import Table
from tidegate.source import Snapshot
from tidegate.trackers import Read
from tidegate.trackers.ranges import single_keys

_MOST_KEYS = 100_000  # named one by one in a repair; with more, it compares the whole table
_EXAMINED = 1000  # rows fetched again to find the columns that differ, and the cause


@dataclass(frozen=True)
class Comparison:
    report: TableVerification
    drifted: Filter  # the rows to load again


def compare(
    source: Snapshot,
    target: Snapshot,
    table: Table,
    job: Job,
    read: Read | None,
    advance: Callable[[int], None] = lambda rows: None,
) -> Comparison:
    """`read` tells what the next sync would read. Without it, the target should match this very snapshot."""
    started, flow, ranges = time.monotonic(), job.flow, single_keys(source, job)
    live = all_of(flow.scope, job.current if flow.mode == "scd2" or table.find(DELETED_AT) else EVERYTHING)

    def from_source(rows: Filter) -> Rows:
        return replace(job.layout, carried=()).rows(source, flow.table, all_of(rows, flow.scope))

    def from_target(rows: Filter) -> Rows:
        return target.scan(table, job.layout.targets, all_of(rows, live))

    with open_ledger(job, ranges) as ledger:
        with ThreadPoolExecutor(1) as pool:
            other_side = pool.submit(ledger.enter, "target", from_target(EVERYTHING))
            ledger.enter("source", from_source(EVERYTHING), advance)
            other_side.result()
        if ledger.find_differences():
            _mark_pending(ledger, job, read(source) if read else Changes(NOTHING, ""), from_source, from_target)
        tally = ledger.tally()
        keeps_extra = job.deletes == "ignore"
        numbers = ledger.drifted_ranges(with_extra=not keeps_extra, limit=_MOST_KEYS + 1)
        report = TableVerification(table=job.into.name, status="drift" if numbers else "ok", **vars(tally))
        if tally.missing or tally.extra or tally.different:
            some = in_ranges(
                ranges, set(numbers[:_EXAMINED] or ledger.drifted_ranges(with_extra=True, limit=_EXAMINED))
            )
            report = explain(report, job, ledger.examine(from_source(some), from_target(some), _EXAMINED), read is None)
    unloaded = [name for name in flow.selected if name not in {column.name for column in job.layout.reads}]
    warnings = [Notice("not_compared", f"Not loaded yet, so not compared: {', '.join(unloaded)}.")] if unloaded else []
    report = replace(report, warnings=warnings, seconds=round(time.monotonic() - started, 3))
    return Comparison(report, in_ranges(ranges, set(numbers)) if len(numbers) <= _MOST_KEYS else EVERYTHING)


def _mark_pending(
    ledger: Ledger,
    job: Job,
    changes: Changes,
    from_source: Callable[[Filter], Rows],
    from_target: Callable[[Filter], Rows],
) -> None:
    cursor = job.flow.cursor
    waiting = cursor.is_(">", cursor.end) if cursor and cursor.end is not None else NOTHING
    pending = any_of(changes.rows, waiting)
    if pending != NOTHING:
        ledger.mark_pending(from_source(pending))
    for rows in () if changes.is_full else named_rows(job, changes):
        ledger.mark_pending(from_target(EVERYTHING) if rows is None else rows)
        if job.flow.mode == "delete+insert" and rows:
            ledger.mark_pending_groups(rows)
    if job.flow.mode == "delete+insert" and pending != NOTHING:
        ledger.mark_pending_groups(from_source(pending))
    if not job.flow.key and pending != NOTHING and not cursor:
        # Without a key, an update also leaves an extra row, which the same sync removes.
        ledger.mark_pending(from_target(EVERYTHING if changes.is_full else changes.covers))
