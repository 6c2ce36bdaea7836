"""A quick test of whether source and target hold the same rows.

It writes nothing, and its memory is constant.

Equal digests prove that the rows are equal. Unequal ones prove nothing, since two databases may
print one value in two ways. `mending` then gives the exact answer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from tidegate.engine.steps.transfer import Advance
from tidegate.interfaces.snapshot import Snapshot
from tidegate.model.changes import Rows
from tidegate.model.filters import Filter, Ranges, all_of
from tidegate.model.schema import Column, Table
from tidegate.modes.context import MergeContext
from tidegate.plans.schema_mapping import SchemaMapping
from tidegate.plans.text_digests import count_if_alike
from tidegate.runtime import memory


class Digest(Struct, frozen=True):
    rows: int
    value: int


def count_if_equal(
    snapshot: Snapshot,
    context: MergeContext,
    source_rows: Filter,
    target_rows: Filter,
    advance: Advance,
) -> int | None:
    """The number of rows, if their digests are equal. The two databases work at the same time."""
    plan = context.plan
    mapping = replace(context.run.mapping, carried=())
    source_rows = all_of(source_rows, plan.scope)
    target_rows = all_of(target_rows, plan.scope, context.run.live)
    of_source: Callable[[], Digest]
    of_target: Callable[[], Digest]
    if mapping.is_native and not mapping.transformer:
        # A flag is loaded as true, whatever the source holds.
        names = tuple(column.name for column in mapping.sources if column.name != plan.table.flag)
        compared = mapping.only(names)
        of_source = partial(_in_database, snapshot, plan.table, compared.sources, source_rows)
        of_target = partial(
            _in_database, context.target, context.table, compared.targets, target_rows
        )
    else:
        count = count_if_alike(
            snapshot, context.target, context.table, context.run, source_rows, target_rows
        )
        if count is not None:
            advance(count)
            return count
        from_target = context.target.scan(context.table, mapping.targets, target_rows)
        from_source = mapping.rows(snapshot, plan.table, source_rows)
        of_source = partial(_of_text, from_source, mapping, advance)
        of_target = partial(_of_text, from_target, mapping, lambda rows: None)
    with ThreadPoolExecutor(1) as pool:
        target_digest = pool.submit(of_target)
        source_digest = of_source()
    if source_digest != target_digest.result():
        return None
    return source_digest.rows


def _in_database(
    database: Snapshot, table: Table, columns: Sequence[Column], rows: Filter
) -> Digest:
    """Digest rows inside the database. Two databases of one kind compute the same digest."""
    summary = database.digest_ranges(table, Ranges(), columns, rows)
    count, value = summary.get(0, (0, 0))
    return Digest(rows=count, value=value)


def _of_text(rows: Rows, mapping: SchemaMapping, advance: Advance) -> Digest:
    """Digest rows in Python, from their canonical text.

    Python's hash has a random seed for each process. That is fine: the digest is never stored.
    """
    from tidegate.plans.comparable import canonical_columns
    from tidegate.values.canonical import joined_rows

    count = 0
    total = 0
    with closing(rows.batches()) as batches:
        for batch in batches:
            joined = joined_rows(canonical_columns(batch, rows.columns, mapping))
            total += sum(map(hash, joined.to_pylist()))
            count += len(batch)
            advance(len(batch))
            memory.check()
    return Digest(rows=count, value=total)
