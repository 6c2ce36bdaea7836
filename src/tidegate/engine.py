"""The loop. Schema changes, rows, position and the run's record share one target transaction."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from tidegate import failpoints, trackers
from tidegate.applying import apply
from tidegate.changes import Changes
from tidegate.errors import Error, Remedied
from tidegate.filters import EVERYTHING, Filter
from tidegate.flow import Flow
from tidegate.job import Job, begin
from tidegate.modes import Landing
from tidegate.options import RunOptions
from tidegate.progress import Progress
from tidegate.ranged import Postponed, is_stage, stage_name
from tidegate.reading import decide
from tidegate.results import Notice, TableLoad, TableVerification
from tidegate.schema import TableName
from tidegate.shaping import describe
from tidegate.source import Snapshot, Source
from tidegate.state import Details, State, StateWriter
from tidegate.target import Target, Transaction
from tidegate.trackers import Read
from tidegate.values import Need

if TYPE_CHECKING:
    from tidegate.ranged.publishing import CatchUp, Filled

Receipt = Callable[[], None]


def track(source: Source, target: Snapshot, job: Job) -> Read:
    read = trackers.mark(source, job)
    return lambda snapshot: decide(snapshot, job, read(snapshot))


@dataclass(frozen=True)
class Task:
    """One table to load. A backfill or a repair is a load that finds its changes another way."""

    flow: Flow
    into: TableName
    needs: dict[str, Need] = field(default_factory=dict)
    command: str = "sync"
    find: Callable[[Source, Snapshot, Job], Read] = track
    check: Callable[[Snapshot, Landing], TableVerification] | None = None
    run: RunOptions | None = None  # says which reads are too large for one transaction; without it, none is
    bulk: Filter = EVERYTHING  # the rows that `find` may name so many of
    filled: Filled | None = None  # the stage that has them


def load(
    tasks: Sequence[Task], source: Source, target: Target, state_schema: str, progress: Progress
) -> list[TableLoad]:
    """Load the tables from one snapshot, and commit them together. Raises `Postponed` for a read that is too large."""
    started = time.monotonic()
    with target.transaction() as transaction, ExitStack() as reading:
        run = _Run(source, target, transaction, state_schema, progress)
        marks, results, receipts = [], [], []
        for task in tasks:
            with blaming(task.into):
                marks.append(run.mark(task))  # before the snapshot, or commits are lost
        failpoints.reach("marked")

        snapshot = reading.enter_context(source.snapshot([task.flow.table for task in tasks]))
        failpoints.reach("snapshot_open")
        for marked in marks:
            with blaming(marked.task.into):
                result, told = run.land(
                    snapshot, marked, reading.close if marked is marks[-1] else lambda: None, started
                )
            results.append(result)
            receipts.append(told)
            started = time.monotonic()
        reading.close()
        failpoints.reach("saved")
    failpoints.reach("committed")
    return list(map(_acknowledged, results, receipts))


@dataclass(frozen=True)
class _Marked:
    task: Task
    job: Job
    read: Read
    stage: State | None  # of a load in key ranges, this run's or an unfinished one
    catch_up: CatchUp | None


class _Run:
    def __init__(
        self, source: Source, target: Target, transaction: Transaction, schema: str, progress: Progress
    ) -> None:
        self._source, self._target, self._transaction = source, target, transaction
        self._schema, self._progress = schema, progress
        self._store = StateWriter(transaction, schema)

    def mark(self, task: Task) -> _Marked:
        source, transaction = self._source, self._transaction
        transaction.lock(task.into)
        states = self._store.read(task.into, stage_name(task.into))
        stage = next((state for state in states if is_stage(state.table)), None)
        job = begin(transaction, task.flow, task.into, [state for state in states if state is not stage], task.needs)
        failpoints.reach("locked")
        read = task.find(source, transaction, job)
        catch_up = task.filled.mark(source, self._target, transaction, job, stage) if task.filled else None
        return _Marked(task, job, read, stage, catch_up)

    def land(
        self, snapshot: Snapshot, marked: _Marked, leave_source: Callable[[], None], started: float
    ) -> tuple[TableLoad, list[Receipt]]:
        task, job, transaction = marked.task, marked.job, self._transaction
        if describe(snapshot, job.flow.table.name, job.flow.options) != job.flow.table:
            raise Remedied("The table was altered as the run began. Run again.", "source_changed")
        changes = _read_unless_large(snapshot, marked)
        name, ready = job.into.shown(self._target.default_schema), None
        with self._progress.table(name, lambda: None if task.filled else _size(snapshot, job, changes)) as advance:
            if marked.catch_up and _is_bulk(task, changes):
                ready = marked.catch_up(snapshot, changes, advance)
                if not (task.check or changes.events or changes.touched) and (
                    changes.finds_deletes or job.deletes == "ignore"
                ):
                    leave_source()  # the rest may take long, and is the target's work alone
            landing, counts = apply(snapshot, transaction, job, changes, advance, ready)
        failpoints.reach("deleted")
        kept = _quarantine(transaction, self._schema, job, changes)
        of_stage, clearing = self._settle_stage(marked, changes)
        result = TableLoad(
            table=name,
            track=job.flow.track,
            mode=job.flow.mode,
            load="full" if changes.is_full else "incremental",
            watermark=changes.watermark,
            reason=f"{changes.reason}; {ready.how}" if ready else changes.reason,
            schema_changes=list(job.layout.changes),
            warnings=[*job.flow.warnings, *changes.warnings, *_said_of(kept), *of_stage],
            quarantined=kept,
            verify=task.check(snapshot, landing) if task.check else None,
            seconds=round(time.monotonic() - started + (task.filled.seconds if task.filled else 0), 3),
            **asdict(counts),
        )
        for other in job.others:
            self._store.forget(other)
        self._store.save(job.state, _details(self._source, landing, task), changes.position, result, task.command)
        told = _receipts(self._source, self._store, job, changes) if task.command == "sync" else []
        return result, [*told, *clearing]

    def _settle_stage(self, marked: _Marked, changes: Changes) -> tuple[list[Notice], list[Receipt]]:
        """A stage that is used up or outdated is given up with this commit, and dropped after it."""
        task, stage = marked.task, marked.stage
        if stage is None or not (task.filled or task.command == "sync"):
            return [], []
        from tidegate.ranged import publishing

        if not task.filled and (notice := publishing.unfinished(stage, marked.job, changes)):
            return [notice], []
        self._store.move(stage, {}, None)
        freeing = partial(publishing.release, self._source, task.flow.reader)
        return [], [partial(publishing.discard, self._target, self._schema, task.into, freeing)]


def _is_bulk(task: Task, changes: Changes) -> bool:
    return changes.rows == EVERYTHING or task.bulk != EVERYTHING


def _read_unless_large(snapshot: Snapshot, marked: _Marked) -> Changes:
    task, job = marked.task, marked.job
    # Where it is known beforehand, the tracker is spared work that may take a scan of the table.
    is_known = task.bulk != EVERYTHING or (job.restart and job.restart_is_asked)
    changes = None if is_known else marked.read(snapshot)
    warnings: tuple[Notice, ...] = ()
    if task.run and not task.filled and (changes is None or _is_bulk(task, changes)):
        from tidegate.ranged import splitting

        is_begun = marked.stage and marked.stage.position
        if is_begun or splitting.is_large(snapshot, job, task.bulk, task.run):
            if not (unsplit := splitting.unsplit(job, task.bulk)):
                raise Postponed(job)
            warnings = (unsplit,)
    changes = changes or marked.read(snapshot)
    return replace(changes, warnings=(*changes.warnings, *warnings))


def _quarantine(target: Transaction, schema: str, job: Job, changes: Changes) -> int:
    if changes.rejects is None:
        return 0
    from tidegate import quarantine

    return quarantine.keep(target, schema, job, changes.rejects())


def _said_of(kept: int) -> list[Notice]:
    message = f"{kept:,} could not be read, and {'is' if kept == 1 else 'are'} kept in _tidegate_quarantine."
    return [Notice("quarantined", message)] if kept else []


def _receipts(source: Source, store: StateWriter, job: Job, changes: Changes) -> list[Receipt]:
    """What to tell the source after the commit. It need not keep changes for a tracker or pipeline that was left."""
    was_tracked = job.state.details and job.state.details.track != job.flow.track
    left = [one for one in (*job.others, *[job.state] * bool(was_tracked)) if trackers.holds_back(one, job.flow.reader)]
    releases = [partial(trackers.release, source, one, store.read()) for one in left]
    return [*releases, *filter(None, [changes.acknowledge])]


def _acknowledged(result: TableLoad, receipts: list[Receipt]) -> TableLoad:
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
    job = landing.job
    details = job.details(source, landing.target.exists(landing.table), sum(landing.opened))
    if task.command == "sync" or not job.last:
        return details
    # Options given to a backfill or repair are for that run alone.
    facts = ("columns", "inputs", "has_rows", "load_id", "versions_issued")
    return replace(job.last, **{name: getattr(details, name) for name in facts})
