"""Show that a few rows are equal in two databases, without moving them.

Each database digests the text of its own values. For many rows that is slower than reading them.
For a few, it is faster than importing Arrow.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

from tidegate.interfaces.snapshot import RangeSums, Snapshot
from tidegate.model.filters import Filter, Ranges
from tidegate.model.schema import MOMENTS, Column, Kind, Table, Type
from tidegate.plans.table_run import TableRun

MOST_ROWS = 10_000
_MOST_COLUMNS = 200
_PRINTED_ALIKE = MOMENTS | {Kind.INT, Kind.BOOL, Kind.TEXT, Kind.UUID, Kind.TIME}


def count_if_alike(
    source: Snapshot,
    target: Snapshot,
    table: Table,
    run: TableRun,
    source_rows: Filter,
    target_rows: Filter,
) -> int | None:
    """Return the number of rows if both sides have the same. None proves nothing."""
    plan = run.plan
    mapping = run.mapping
    if not (source.can_digest_text and target.can_digest_text):
        return None
    # To count the rows of a view may take as long as to read them.
    if mapping.transformer or mapping.masks or plan.table.is_view:
        return None
    # A flag is loaded as true, whatever the source holds.
    columns = [column for column in mapping.columns if column.source.name != plan.table.flag]
    if not 0 < len(columns) <= _MOST_COLUMNS:
        return None
    are_alike = all(_print_alike(column.source.type, column.target.type) for column in columns)
    if not (mapping.is_native or are_alike) or source.exceeds(plan.table, source_rows, MOST_ROWS):
        return None

    def digest(database: Snapshot, table: Table, columns: list[Column], rows: Filter) -> RangeSums:
        if mapping.is_native:  # databases of one kind have a faster digest
            return database.digest_ranges(table, Ranges(), columns, rows)
        return database.digest_text(table, columns, rows)

    sources = [column.source for column in columns]
    targets = [column.target for column in columns]
    with ThreadPoolExecutor(1) as pool:
        of_target = pool.submit(digest, target, table, targets, target_rows)
        of_source = digest(source, plan.table, sources, source_rows)
    if of_source != of_target.result():
        return None
    return sum(count for count, _ in of_source.values())


def _print_alike(source: Type, target: Type) -> bool:
    if source.kind is not target.kind:
        return False
    if source.kind is Kind.DECIMAL:
        return source.size is not None and source.scale == target.scale
    return source.kind in _PRINTED_ALIKE
