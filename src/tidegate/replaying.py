"""Stage `Events` in the target, in two tables that number them: the rows that were written, and those deleted."""

from __future__ import annotations

from contextlib import closing

import pyarrow as pa
import pyarrow.compute as pc

from tidegate import transfer
from tidegate.changes import DELETE, MOVED, TRUNCATE, UPSERT, Batches, Events
from tidegate.job import Job
from tidegate.modes.landing import COMMIT, ORDER, TIME, Staged
from tidegate.spools import Kept, Spool
from tidegate.target import Transaction
from tidegate.unchanged import filled


def stage_events(events: Events, target: Transaction, job: Job, advance: transfer.Advance) -> Staged:
    flow, reads = job.flow, job.layout.reads
    numbers = (ORDER, COMMIT, TIME) if flow.keeps_states else (ORDER,)
    whole = job.layout.carrying(numbers, target.dialect)
    keys = job.layout.only(flow.key).carrying(numbers, target.dialect) if flow.key else whole
    places = [[column.name for column in reads].index(column.name) for column in keys.reads]
    spool, now = Spool(), round(job.now.timestamp() * 1e6)
    deletes: list[Kept] = []
    truncates: list[tuple[int, int, int]] = []

    given = filled(events, target, job) if events.unchanged else events.read(reads)

    def written() -> Batches:
        passed = 0
        with closing(given):
            for batch in filter(len, given):
                order = pc.cumulative_sum(pa.repeat(1, len(batch)), start=passed)
                stamps, kinds = [order, batch["commit"], batch["time"].fill_null(now)], batch["kind"]
                texts = [one.cast(pa.string()) for one in stamps[: len(numbers)]]
                rows = pa.record_batch(
                    [*batch.columns[: len(reads)], *texts], [f"c{at}" for at in range(len(reads) + len(texts))]
                )
                rows, passed = rows.replace_schema_metadata(batch.schema.metadata), passed + len(batch)
                is_written = pc.is_in(kinds, pa.array([UPSERT, MOVED]))
                if is_written.true_count < len(batch) and job.deletes != "ignore":
                    gone = rows.select([*places, *range(len(reads), rows.num_columns)]).filter(pc.equal(kinds, DELETE))
                    deletes.extend([spool.keep(gone)] if len(gone) else [])
                    truncates.extend(
                        zip(*(one.filter(pc.equal(kinds, TRUNCATE)).to_pylist() for one in stamps), strict=True)
                    )
                if is_written.true_count:
                    yield rows if is_written.true_count == len(batch) else rows.filter(is_written)

    upserts, count = transfer.stage(whole.shaped(written), whole, target, advance)
    gone = keys.shaped(lambda: (kept() for kept in deletes))
    return Staged(upserts, transfer.stage(gone, keys, target, advance)[0] if deletes else None, tuple(truncates), count)
