"""Move rows from a source into a target relation.

Rows are copied in the databases' own format if they share one. Otherwise each value is checked.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from tidegate.model.changes import Batches, Chunk, Rows, moved_to_front
from tidegate.plans.schema_mapping import SchemaMapping
from tidegate.runtime import failpoints, memory
from tidegate.runtime.streams import size_of, unless_empty
from tidegate.sql.target import Transaction
from tidegate.values.typed import needs_no_text

if TYPE_CHECKING:
    import pyarrow as pa

Advance = Callable[[int], None]


def send(
    rows: Rows, mapping: SchemaMapping, target: Transaction, relation: str, advance: Advance
) -> int:
    """Write `rows` into `relation`, and return their number."""
    sent = 0

    def count(number: int) -> None:
        nonlocal sent
        sent += number
        advance(number)
        memory.check()
        failpoints.reach("first_rows_sent")

    def counted(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            memory.admit(size_of(chunk) // max(chunk.rows, 1))
            yield chunk
            count(chunk.rows)

    def fitted(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        from tidegate.values.fit import fit_batch

        for batch in batches:
            memory.admit(batch.nbytes // max(len(batch), 1))
            yield fit_batch(batch, rows.columns, mapping.staged, target.dialect)
            count(len(batch))

    if rows.chunks and (mapping.is_native or rows.masked_first):
        columns = moved_to_front(mapping.staged, rows.masked_first)
        with closing(rows.chunks()) as chunks:
            if some_chunks := unless_empty(chunks):
                target.write_chunks(relation, columns, counted(some_chunks))
    else:
        with closing(_batches(rows, mapping, target)) as batches:
            if some_batches := unless_empty(batches):
                target.write(relation, mapping.staged, fitted(some_batches))
    memory.check()
    return sent


def _batches(rows: Rows, mapping: SchemaMapping, target: Transaction) -> Batches:
    if not (rows.typed_batches and target.takes_typed_batches):
        return rows.batches()
    pairs = enumerate(zip(rows.columns, mapping.staged, strict=True))
    positions = {at for at, (read, staged) in pairs if needs_no_text(read.type, staged.type)}
    return rows.typed_batches(positions)


def stage(
    rows: Rows,
    mapping: SchemaMapping,
    target: Transaction,
    advance: Advance,
    split_by: Sequence[str] = (),
) -> tuple[str, int]:
    """A temporary table that holds `rows`, and their number."""
    relation = new_stage(mapping, target, split_by)
    return relation, send(rows, mapping, target, relation, advance)


def new_stage(mapping: SchemaMapping, target: Transaction, split_by: Sequence[str]) -> str:
    """With a key in `split_by`, the stage's rows must be read through `Transaction.pieces`."""
    relation = target.temporary(f"({target.definitions(mapping.staged)})")
    if split_by:
        target.allow_pieces(relation, split_by)
    return relation
