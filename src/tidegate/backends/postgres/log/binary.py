"""Pass logged values from one PostgreSQL server to another in their binary form.

Neither server then prints or parses a value. One pass over the log has one form for all tables, so
binary is chosen only if no table is expected to need text. If one does after all, the log is read
again: see `LogRange.in_text`. A wrong guess here therefore costs only time.
"""

from __future__ import annotations

import sys
from array import array
from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING

from tidegate.backends.postgres.copy import BINARY_END, BINARY_START
from tidegate.backends.postgres.dialect import PostgresDialect
from tidegate.backends.postgres.log import publication
from tidegate.backends.postgres.log.publication import Facts
from tidegate.model.changes import Batches, Chunk, Position
from tidegate.model.schema import TEXT, Column
from tidegate.plans.load_plan import LoadPlan
from tidegate.runtime.streams import read_ahead

if TYPE_CHECKING:
    import pyarrow as pa

FIRST_VERSION = 140000  # whose `pgoutput` has the option
_NULL = b"\xff\xff\xff\xff"
_BIGINT_LENGTH = (8).to_bytes(4)


def can_pass(plan: LoadPlan, facts: Facts) -> bool:
    """Return whether the logged values are the table's rows, in a form that any server reads."""
    if plan.table.where or facts.generated:
        return False
    return all(_is_portable(plan.table.column(name)) for name in plan.selected)


def _is_portable(column: Column) -> bool:
    # This leaves out money, whose unit depends on the server, and arrays, which name their item's
    # type by its oid.
    if PostgresDialect().render("value", column) != "value":
        return False
    # A type of the source's own is stored as text. Of those, only an enum is sent as its text.
    return column.native != "text" or column.type == TEXT


def is_useful(plan: LoadPlan, facts: Facts) -> bool:
    """Return whether the load is expected to give the values to PostgreSQL, and look at none."""
    if not plan.consumer.consumes or plan.consumer.target.engine != plan.origin.engine:
        return False
    if plan.transform or plan.options.mask or plan.options.type:
        return False
    fetches_by_key = facts.deferred or (plan.key and not plan.key_is_unique)
    omits_values = any(leaf["has_large_values"] and not leaf["is_full"] for leaf in facts.leaves)
    return not (fetches_by_key or omits_values)


def has_same_types(facts: Facts, since: Position) -> bool:
    """Return whether every row that was logged after `since` has the types that the table has now.

    A partition may have had other types before it was attached.
    """
    joined, _ = publication.moved_parts(facts, since, refilled=set())
    return since["columns"] == facts.marks["columns"] and not joined


def chunks(batches: Batches) -> Generator[Chunk, None, None]:
    """Encode rows for a binary COPY. Each column has logged values, or integers with no NULL."""
    return read_ahead(_encoded(batches), depth=2)


def _encoded(batches: Batches) -> Generator[Chunk, None, None]:
    has_started = False
    with closing(batches):
        for batch in batches:
            if not has_started:
                has_started = True
                yield Chunk(BINARY_START, rows=0)
            yield Chunk(_rows(batch), rows=len(batch))
    if has_started:
        yield Chunk(BINARY_END, rows=0)


def _rows(batch: pa.RecordBatch) -> pa.Buffer:
    """A row is the number of its values, and then each value after its length, as in the log."""
    import pyarrow as pa
    import pyarrow.compute as pc

    parts = [batch.num_columns.to_bytes(2)]
    for values in batch.columns:
        if pa.types.is_int64(values.type):
            parts += [_BIGINT_LENGTH, _big_endian(values)]
        elif values.null_count:
            parts.append(values.cast(pa.binary()).fill_null(_NULL))
        else:
            parts.append(values)
    rows = pc.binary_join_element_wise(*parts, b"")
    return rows.buffers()[2][: rows.total_values_length]


def _big_endian(numbers: pa.Array) -> pa.Array:
    import pyarrow as pa

    words = array("q")
    words.frombytes(numbers.buffers()[1].slice(8 * numbers.offset, 8 * len(numbers)))
    if sys.byteorder == "little":
        words.byteswap()
    fixed = pa.Array.from_buffers(pa.binary(8), len(numbers), [None, pa.py_buffer(words)])
    return fixed.cast(pa.binary())
