"""The loop. Schema changes, rows, position and the run's record share one target transaction."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace

from tidegate import failpoints
from tidegate.applying import apply
from tidegate.changes import Changes
from tidegate.errors import Error, Transient
from tidegate.flow import Flow
from tidegate.job import Job, begin
from tidegate.modes import Landing
from tidegate.progress import Progress
from tidegate.reading import decide
from tidegate.results import TableLoad, TableVerification
from tidegate.schema import TableName
from tidegate.source import Snapshot, Source
from tidegate.state import Details, StateWriter
from tidegate.target import Target, Transaction
from tidegate.trackers import TRACKERS, Read
from tidegate.values import Need


def track(source: Source, target: Snapshot, job: Job) -> Read:
    read = TRACKERS[job.flow.track](source, job)
    return lambda snapshot: decide(snapshot, job, read(snapshot))


@dataclass(frozen=True)
class Task:
    """One table to load. A backfill or a repair is a load that finds its changes another way."""

    flow: Flow
    into: TableName
    needs: Mapping[str, Need] = field(default_factory=dict)
    command: str = "sync"
    find: Callable[[Source, Snapshot, Job], Read] = track
    check: Callable[[Snapshot, Landing], TableVerification] | None = None


def load(
    tasks: Sequence[Task], source: Source, target: Target, state_schema: str, progress: Progress
) -> list[TableLoad]:
    """Load the tables from one snapshot, and commit them together."""
    started = time.monotonic()
    with target.transaction() as transaction:
        store = StateWriter(transaction, state_schema)
        jobs, reads, results = [], [], []
        for task in tasks:
            with blaming(task.into):
                transaction.lock(task.into)
                jobs.append(begin(transaction, task.flow, task.into, store.read(task.into), task.needs))
                failpoints.reach("locked")
                reads.append(task.find(source, transaction, jobs[-1]))  # before the snapshot, or commits are lost
        failpoints.reach("marked")

        with source.snapshot([task.flow.table for task in tasks]) as snapshot:
            failpoints.reach("snapshot_open")
            for task, job, read in zip(tasks, jobs, reads, strict=True):
                with blaming(task.into):
                    if snapshot.existing(job.flow.table.name) != job.flow.table:
                        raise Transient("The table was altered as the run began. Run again.", "source_changed")
                    changes = read(snapshot)
                    name = job.into.shown(target.default_schema)
                    with progress.table(name, lambda: _size(snapshot, job, changes)) as advance:  # noqa: B023
                        landing, counts = apply(snapshot, transaction, job, changes, advance)
                    failpoints.reach("deleted")
                    result = TableLoad(
                        table=name,
                        track=job.flow.track,
                        mode=job.flow.mode,
                        load="full" if changes.is_full else "incremental",
                        watermark=changes.watermark,
                        reason=changes.reason,
                        schema_changes=list(job.layout.changes),
                        warnings=[*job.flow.warnings, *changes.warnings],
                        verify=task.check(snapshot, landing) if task.check else None,
                        seconds=round(time.monotonic() - started, 3),
                        **asdict(counts),
                    )
                    for other in job.others:
                        store.forget(other)
                    store.save(job.state, _details(transaction, landing, task), changes.position, result, task.command)
                    results.append(result)
                    started = time.monotonic()
        failpoints.reach("saved")
    failpoints.reach("committed")
    return results


@contextmanager
def blaming(table: TableName) -> Iterator[None]:
    try:
        yield
    except Error as error:
        error._table = table
        raise


def _size(snapshot: Snapshot, job: Job, changes: Changes) -> int | None:
    """About how many rows will be read, for the progress bar."""
    size = snapshot.estimate(job.flow.table)
    return size if size is None or changes.is_full else round(size * snapshot.share(job.flow.table, changes.rows))


def _details(transaction: Transaction, landing: Landing, task: Task) -> Details:
    flow, job = landing.flow, landing.job
    columns, has_rows = tuple(column.saved for column in job.layout.columns), transaction.exists(landing.table)
    if task.command != "sync" and job.last:  # options given to a backfill or repair are for that run alone
        return replace(job.last, columns=columns, has_rows=has_rows)
    table, stated = flow.table, flow.options.stored()
    return Details(
        flow.origin,
        table.name,
        table.lineage,
        stated,
        flow.track,
        flow.mode,
        flow.deletes,
        flow.key,
        columns,
        flow.index,
        has_rows,
    )
