"""Rows that the next sync would write or delete, where a tracker names them one by one and not by a filter."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

import pyarrow as pa

from tidegate.changes import DELETE, MOVED, TRUNCATE, UPSERT, Batches, Changes, Events, Rows
from tidegate.planning.job import Job


def named_rows(job: Job, changes: Changes) -> Iterator[Rows | None]:
    """As the source's rows are read; where the key tells them apart, with nothing else. None is all of the target's."""
    key, events, touched = job.layout.only(job.flow.key).reads, changes.events, changes.touched
    if touched:
        yield _keys_alone(job, touched(key).batches)
    if events:
        if job.flow.is_keyed or job.flow.mode == "delete+insert":
            yield _keys_alone(job, lambda: events.read(key))
        else:
            yield replace(job.layout, carried=()).shaped(lambda: _whole_rows(job, events))
        with closing(events.read(key)) as batches:
            is_truncated = any(TRUNCATE in batch["kind"].unique().to_pylist() for batch in batches)
        if is_truncated:
            yield None


def _whole_rows(job: Job, events: Events) -> Batches:
    import pyarrow.compute as pc

    kinds = pa.array([UPSERT, MOVED] if job.flow.key else [UPSERT, MOVED, DELETE])
    with closing(events.read(job.layout.reads)) as batches:
        for batch in batches:
            if len(rows := batch.filter(pc.is_in(batch["kind"], kinds))):
                yield rows.select(range(len(job.layout.reads)))


def _keys_alone(job: Job, keys: Callable[[], Batches]) -> Rows:
    columns = job.layout.sources

    def batches() -> Batches:
        with closing(keys()) as given:
            for batch in given:
                values = dict(zip(job.flow.key, batch.columns, strict=False))
                arrays = [values.get(column.name, pa.nulls(len(batch), pa.string())) for column in columns]
                yield pa.record_batch(arrays, [f"c{number}" for number in range(len(columns))])

    return Rows(columns, batches)
