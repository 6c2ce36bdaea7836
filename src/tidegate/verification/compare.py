"""Compare a target table with its source, value by value.

Each database prints its own values, and the two texts are compared. So the comparison shares none
of the loader's parsing and casting, and it reveals any value that the loader changed.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from msgspec import Struct
from msgspec.structs import asdict, replace

from tidegate.interfaces.snapshot import Snapshot
from tidegate.model.changes import Batches, Changes, Rows
from tidegate.model.filters import (
    EVERYTHING,
    NOTHING,
    Filter,
    InRanges,
    Ranges,
    all_of,
    any_of,
    in_ranges,
)
from tidegate.model.results import Notice, TableVerification
from tidegate.model.schema import Column, Table
from tidegate.plans.schema_mapping import DELETED_AT
from tidegate.plans.table_run import TableRun
from tidegate.plans.text_digests import count_if_alike
from tidegate.runtime import memory
from tidegate.trackers import Read
from tidegate.trackers.ranges import single_keys
from tidegate.verification.causes import explain
from tidegate.verification.hash_store import Difference, HashStore, Tally, open_hash_store
from tidegate.verification.pending import changed_rows, intact_window, named_rows
from tidegate.verification.small_tables import HeldRows, count_if_equal

# A repair names at most this many keys. With more, it compares the whole table.
MOST_KEYS = 100_000
EXAMINED = 1000  # rows fetched again to find the columns that differ, and the cause


class Comparison(Struct, frozen=True):
    report: TableVerification
    drifted: Filter  # the rows to load again
    examined: tuple[Difference, ...] = ()  # the rows behind the report's sample and causes


class Differences(Struct, frozen=True):
    """The keys that differ among `rows`, whether they are pending or not."""

    rows: Filter
    source_rows: int
    target_rows: int
    ranges: Ranges
    # The keys' numbers in `ranges`. None if there are too many, or numbers cannot select them.
    keys: tuple[int, ...] | None


class _Sides(Struct, frozen=True):
    source: Snapshot
    target: Snapshot
    table: Table
    run: TableRun
    within: Sequence[Filter]

    def from_source(self, rows: Filter) -> Rows:
        mapping = replace(self.run.mapping, carried=())
        plan = self.run.plan
        scans = [
            mapping.rows(self.source, plan.table, all_of(rows, plan.scope, part))
            for part in self.within
        ]
        return _chained(mapping.sources, scans)

    def from_target(self, rows: Filter) -> Rows:
        columns = self.run.mapping.targets
        scans = [
            self.target.scan(self.table, columns, all_of(rows, self._loaded, part))
            for part in self.within
        ]
        return _chained(columns, scans)

    @property
    def _loaded(self) -> Filter:
        """The target's rows that the source should have."""
        run = self.run
        if run.plan.mode.keeps_history or self.table.find(DELETED_AT):
            return all_of(run.plan.scope, run.current)
        return run.plan.scope

    def count_if_alike(self) -> int | None:
        plan = self.run.plan
        # Of a repeated key, only the latest row should have been loaded.
        may_repeat = plan.is_keyed and not plan.key_is_unique
        if may_repeat or list(self.within) != [EVERYTHING]:
            return None
        return count_if_alike(
            self.source, self.target, self.table, self.run, plan.scope, self._loaded
        )


def _hash_and_compare(
    hashes: HashStore, source: Rows, target: Rows, advance: Callable[[int], None]
) -> bool:
    """Hash both sides at the same time, and return whether they differ."""
    with ThreadPoolExecutor(1) as pool:
        other_side = pool.submit(hashes.add_side, "target", target)
        hashes.add_side("source", source, advance)
        other_side.result()
    return hashes.find_differences()


def _are_small(source: HeldRows, target: HeldRows) -> bool:
    """Read the start of both sides at the same time, and return whether that was all."""
    with ThreadPoolExecutor(1) as pool:
        other_side = pool.submit(target.hold_if_small)
        is_source_small = source.hold_if_small()
        return other_side.result() and is_source_small


def _chained(columns: tuple[Column, ...], scans: Sequence[Rows]) -> Rows:
    def batches() -> Batches:
        for scan in scans:
            yield from scan.batches()

    return Rows(columns, batches)


def compare(
    source: Snapshot,
    target: Snapshot,
    table: Table,
    run: TableRun,
    read: Read | None,
    advance: Callable[[int], None] = lambda rows: None,
    within: Sequence[Filter] = (EVERYTHING,),
) -> Comparison:
    """Compare the table's rows in two snapshots.

    `read` gives the changes that the next sync would read. If it is None, the target should match
    this snapshot of the source exactly.

    Only the rows `within` are compared. Those filters must not overlap, and must select the same
    keys on both sides.
    """
    started = time.monotonic()
    sides = _Sides(source=source, target=target, table=table, run=run, within=within)
    count = sides.count_if_alike()
    if count is None:
        found = _compare_rows(sides, read, advance)
    else:
        found = _all_equal(run, count, advance)
    seconds = round(time.monotonic() - started, 3)
    return replace(found, report=replace(found.report, warnings=not_compared(run), seconds=seconds))


def _compare_rows(sides: _Sides, read: Read | None, advance: Callable[[int], None]) -> Comparison:
    ranges = single_keys(sides.source, sides.run)
    with (
        closing(HeldRows(sides.from_source(EVERYTHING))) as source_rows,
        closing(HeldRows(sides.from_target(EVERYTHING))) as target_rows,
    ):
        if _are_small(source_rows, target_rows):
            count = count_if_equal(source_rows, target_rows, sides.run)
            if count is not None:
                return _all_equal(sides.run, count, advance)
        return _compare_by_hashes(
            sides, ranges, source_rows.all_rows(), target_rows.all_rows(), read, advance
        )


def _all_equal(run: TableRun, count: int, advance: Callable[[int], None]) -> Comparison:
    advance(count)
    memory.check()
    report = TableVerification(
        table=run.into.name, status="ok", source_rows=count, target_rows=count
    )
    return Comparison(report, NOTHING)


def _compare_by_hashes(
    sides: _Sides,
    ranges: Ranges,
    source_rows: Rows,
    target_rows: Rows,
    read: Read | None,
    advance: Callable[[int], None],
) -> Comparison:
    run = sides.run
    examined: list[Difference] = []
    with open_hash_store(run, ranges) as hashes:
        if _hash_and_compare(hashes, source_rows, target_rows, advance):
            changes = read(sides.source) if read else Changes(NOTHING, "")
            _mark_pending(hashes, sides, changes)
        tally = hashes.tally()
        keeps_extra = run.deletes == "ignore"
        numbers = hashes.drifted_ranges(with_extra=not keeps_extra, limit=MOST_KEYS + 1)
        report = TableVerification(
            table=run.into.name, status="drift" if numbers else "ok", **asdict(tally)
        )
        if tally.missing or tally.extra or tally.different:
            sampled = numbers[:EXAMINED] or hashes.drifted_ranges(with_extra=True, limit=EXAMINED)
            sample = in_ranges(ranges, set(sampled))
            examined = hashes.examine(
                sides.from_source(sample), sides.from_target(sample), EXAMINED
            )
            report = explain(report, run, examined, read is None)
    if len(numbers) <= MOST_KEYS:
        drifted = in_ranges(ranges, set(numbers))
    else:
        drifted = any_of(*sides.within)
    return Comparison(report, drifted, tuple(examined))


def find_differing_keys(
    source: Snapshot,
    target: Snapshot,
    table: Table,
    run: TableRun,
    rows: Filter,
    advance: Callable[[int], None],
) -> Differences:
    """Run the first half of `compare`, which needs no tracker.

    Only the keys that it returns need a second comparison.
    """
    ranges = single_keys(source, run)

    def differences(part: Filter) -> tuple[Tally, list[int]]:
        with open_hash_store(run, ranges) as hashes:
            sides = _Sides(source=source, target=target, table=table, run=run, within=[part])
            _hash_and_compare(
                hashes, sides.from_source(EVERYTHING), sides.from_target(EVERYTHING), advance
            )
            return hashes.tally(), hashes.drifted_ranges(with_extra=True, limit=MOST_KEYS + 1)

    whole, keys = differences(rows)
    are_named = not keys
    if keys and ranges.columns and len(keys) <= MOST_KEYS:
        # Check that the numbers select all the differing rows. The second comparison would miss a
        # key that its number does not select, such as a NULL.
        named, _ = differences(all_of(rows, in_ranges(ranges, set(keys))))
        are_named = (
            named.missing == whole.missing
            and named.extra == whole.extra
            and named.different == whole.different
        )
    return Differences(
        rows=rows,
        source_rows=whole.source_rows,
        target_rows=whole.target_rows,
        ranges=ranges,
        keys=tuple(keys) if are_named else None,
    )


def not_compared(run: TableRun) -> list[Notice]:
    """Return a warning if some selected columns have not been loaded yet."""
    loaded = {column.name for column in run.mapping.reads}
    unloaded = [name for name in run.plan.selected if name not in loaded]
    if not unloaded:
        return []
    return [Notice("not_compared", f"Not loaded yet, so not compared: {', '.join(unloaded)}.")]


def _mark_pending(hashes: HashStore, sides: _Sides, changes: Changes) -> None:
    """Mark the differences that the next sync will remove.

    A row is pending only if the source is known to have changed it since the last sync. The other
    rows have drifted.
    """
    run = sides.run
    cursor = run.plan.cursor
    changed = changed_rows(sides.source, sides.target, sides.table, run, changes)
    after_end = NOTHING
    if cursor and cursor.end is not None:
        after_end = cursor.is_(">", cursor.end)
    pending = any_of(changed, after_end)
    if pending != NOTHING:
        hashes.mark_pending(sides.from_source(pending))
    window = intact_window(sides.target, sides.table, run, changes)
    if window != NOTHING:
        hashes.mark_restamped(
            sides.from_source(all_of(window, changes.rows)), sides.from_target(window)
        )
    for rows in named_rows(run, changes):
        hashes.mark_pending(sides.from_target(EVERYTHING) if rows is None else rows)
        if run.plan.mode.replaces_groups and rows:
            hashes.mark_pending_groups(rows)
    if run.plan.mode.replaces_groups and pending != NOTHING:
        hashes.mark_pending_groups(sides.from_source(pending))
    if not run.plan.key and (changed == EVERYTHING or isinstance(changed, InRanges)):
        # Without a key, an update also leaves an extra row, which the same sync removes.
        hashes.mark_pending(sides.from_target(changed))
