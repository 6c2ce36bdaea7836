"""The loop. Schema changes, rows, position and the run's record share one target transaction."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial

from tidegate import failpoints, trackers
from tidegate.applying import apply
from tidegate.changes import Changes
from tidegate.errors import Error, Remedied
from tidegate.flow import Flow
from tidegate.job import Job, begin
from tidegate.modes import Landing
from tidegate.progress import Progress
from tidegate.reading import decide
from tidegate.results import Notice, TableLoad, TableVerification
from tidegate.schema import TableName
from tidegate.shaping import describe
from tidegate.source import Snapshot, Source
from tidegate.state import Details, StateWriter
from tidegate.target import Target, Transaction
from tidegate.trackers import Read
from tidegate.values import Need


def track(source: Source, target: Snapshot, job: Job) -> Read:
    read = trackers.mark(source, job)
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
        jobs, reads, results, receipts = [], [], [], []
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
                    if describe(snapshot, job.flow.table.name, job.flow.options) != job.flow.table:
                        raise Remedied("The table was altered as the run began. Run again.", "source_changed")
                    changes = read(snapshot)
                    name = job.into.shown(target.default_schema)
                    with progress.table(name, lambda: _size(snapshot, job, changes)) as advance:  # noqa: B023
                        landing, counts = apply(snapshot, transaction, job, changes, advance)
                    failpoints.reach("deleted")
                    kept = _quarantine(transaction, state_schema, job, changes)
                    result = TableLoad(
                        table=name,
                        track=job.flow.track,
                        mode=job.flow.mode,
                        load="full" if changes.is_full else "incremental",
                        watermark=changes.watermark,
                        reason=changes.reason,
                        schema_changes=list(job.layout.changes),
                        warnings=[*job.flow.warnings, *changes.warnings, *_said_of(kept)],
                        quarantined=kept,
                        verify=task.check(snapshot, landing) if task.check else None,
                        seconds=round(time.monotonic() - started, 3),
                        **asdict(counts),
                    )
                    for other in job.others:
                        store.forget(other)
                    store.save(job.state, _details(source, landing, task), changes.position, result, task.command)
                    results.append(result)
                    receipts.append(_receipts(source, store, job, changes) if task.command == "sync" else [])
                    started = time.monotonic()
        failpoints.reach("saved")
    failpoints.reach("committed")
    return list(map(_acknowledged, results, receipts))


def _quarantine(target: Transaction, schema: str, job: Job, changes: Changes) -> int:
    if changes.rejects is None:
        return 0
    from tidegate import quarantine

    return quarantine.keep(target, schema, job, changes.rejects())


def _said_of(kept: int) -> list[Notice]:
    message = f"{kept:,} could not be read, and {'is' if kept == 1 else 'are'} kept in _tidegate_quarantine."
    return [Notice("quarantined", message)] if kept else []


def _receipts(source: Source, store: StateWriter, job: Job, changes: Changes) -> list[Callable[[], None]]:
    """What to tell the source after the commit. It need not keep changes for a tracker or pipeline that was left."""
    was_tracked = job.state.details and job.state.details.track != job.flow.track
    left = [one for one in (*job.others, *[job.state] * bool(was_tracked)) if trackers.holds_back(one, job.flow.reader)]
    releases = [partial(trackers.release, source, one, store.read()) for one in left]
    return [*releases, *filter(None, [changes.acknowledge])]


def _acknowledged(result: TableLoad, receipts: list[Callable[[], None]]) -> TableLoad:
    """The rows are committed, so a failure now fails nothing: the source only keeps them for the next run."""
    try:
        for tell in receipts:
            tell()
    except Error as error:
        message = f"The load is complete, but the source could not be told so: {error}"
        return replace(result, warnings=[*result.warnings, Notice("not_acknowledged", message)])
    return result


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
    if changes.events:
        return changes.events.count
    return size if size is None or changes.is_full else round(size * snapshot.share(job.flow.table, changes.rows))


def _details(source: Source, landing: Landing, task: Task) -> Details:
    flow, job = landing.flow, landing.job
    details = Details(
        source=flow.origin,
        source_table=flow.table.name,
        lineage=flow.table.lineage,
        options=flow.options.stored(),
        track=flow.track,
        mode=flow.mode,
        deletes=flow.deletes,
        key=flow.key,
        recipe=flow.recipe,
        index=flow.index,
        columns=tuple(column.saved for column in job.layout.columns),
        inputs=tuple(column.saved for column in job.layout.inputs),
        has_rows=landing.target.exists(landing.table),
        load_id=job.load_id if job.layout.is_stamped else 0,
        versions_issued=job.versions_issued + sum(landing.opened),
        reader=flow.reader_name,
        address=source.address(),
        read_at=job.now.isoformat(),
    )
    if task.command == "sync" or not job.last:
        return details
    # Options given to a backfill or repair are for that run alone.
    facts = ("columns", "inputs", "has_rows", "load_id", "versions_issued")
    return replace(job.last, **{name: getattr(details, name) for name in facts})
