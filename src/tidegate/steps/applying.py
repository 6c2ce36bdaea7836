"""Apply `Changes` to a target table: stage, alter, upsert, and remove what the source no longer has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tidegate import failpoints
from tidegate.changes import Changes, Counts, Rows
from tidegate.errors import Refusal
from tidegate.filters import EVERYTHING, NOTHING, Filter, Groups, Raw, all_of
from tidegate.modes import Landing, mode_for
from tidegate.modes.replay import replay
from tidegate.planning.job import Job
from tidegate.planning.layout import LOAD_ID
from tidegate.records import record
from tidegate.schema import Column, Table
from tidegate.source import Snapshot
from tidegate.steps import transfer
from tidegate.steps.reshape import renew, reshape, take_over
from tidegate.target import Index, Transaction
from tidegate.trackers.deletes import searching


@record
class Ready:
    """A table that holds the rows of some `Changes` already, as the snapshot has them, and may be used up."""

    table: Table
    index: Index
    rows: int
    read: int  # from the source, by this run
    how: str


def apply(
    snapshot: Snapshot,
    target: Transaction,
    job: Job,
    changes: Changes,
    advance: transfer.Advance,
    ready: Ready | None = None,
) -> tuple[Landing, Counts]:
    flow = job.flow
    within, groups = all_of(flow.scope, flow.due), flow.key if flow.mode == "delete+insert" else changes.groups
    is_grouped = groups and changes.rows not in (EVERYTHING, NOTHING)
    rows = job.layout.rows(
        snapshot, flow.table, Groups(groups, changes.rows, within) if is_grouped else all_of(changes.rows, within)
    )
    if not changes.events and (job.is_empty or (job.clears and changes.is_full)):  # only a full read may clear it
        return _fill(target, job, ready or rows, advance)

    # Staged first, so that an ALTER keeps readers out for as short a time as it can.
    events = None
    if changes.events:
        from tidegate.steps.replaying import stage_events

        events = stage_events(changes.events, target, job, advance)
    stage, staged = _stage(target, job, ready or rows, advance) if changes.rows != NOTHING else ("", 0)
    failpoints.reach("staged")
    landing = Landing(target, reshape(target, job), job)
    failpoints.reach("altered")
    mode, counts = mode_for(landing), Counts(ready.read if ready else staged)
    if job.last is None or job.existing is None or job.last.index != flow.index or changes.mends:
        counts += Counts(deleted=mode.take_over())
        target.create_index(landing.table, flow.index)
    if job.layout.is_stamped and not (job.last and job.last.load_id):
        landing.update({}, f"t.{LOAD_ID} IS NULL")  # or the next step would never see the rows from before
    deleted = 0
    if events and changes.events:
        replayed = replay(landing, events)
        counts, deleted = counts + replace(replayed, read=changes.events.count, deleted=0), replayed.deleted
    with searching(snapshot, target, landing.table, job, changes) as suspects:
        if staged:
            counts += mode.upsert(stage, changes.covers)
        failpoints.reach("applied")
        if job.deletes != "ignore":
            within = EVERYTHING if flow.options.full_refresh else all_of(flow.scope, changes.deletes_within)
            deleted += mode.remove_absent(stage, all_of(changes.covers, within)) if changes.covers != NOTHING else 0
            if changes.touched and stage and changes.covers != EVERYTHING:
                deleted += mode.remove_absent(stage, all_of(_touched(landing, changes.touched), flow.scope))
            keys = suspects()
            if flow.mode == "delete+insert" and changes.deletes_within == EVERYTHING:
                counts += _reload_groups(snapshot, landing, keys)
            deleted += _remove_lost_keys(snapshot, landing, keys, within)
    if flow.mode == "delete+insert":  # rows that left a group count towards the limit too
        deleted, counts = deleted + counts.deleted, replace(counts, deleted=0)
    if deleted:
        left = target.count(landing.table, job.live) if "%" in (flow.options.max_deletes or "") else 0
        _guard_deletes(job, deleted, left + deleted - counts.inserted)
    return landing, counts + Counts(deleted=deleted)


def reads_beyond_rows(job: Job, changes: Changes) -> bool:
    """Whether `apply` needs the snapshot even if the rows are ready."""
    return bool(changes.events or changes.touched) or not (changes.finds_deletes or job.deletes == "ignore")


def _stage(target: Transaction, job: Job, rows: Rows | Ready, advance: transfer.Advance) -> tuple[str, int]:
    if isinstance(rows, Ready):
        return target.relation(rows.table), rows.rows
    return transfer.stage(rows, job.layout, target, advance)


def _fill(target: Transaction, job: Job, rows: Rows | Ready, advance: transfer.Advance) -> tuple[Landing, Counts]:
    """With nothing to compare with, rows go straight into the table, unless it has columns to compute."""
    is_plain = not job.layout.is_stamped and job.flow.mode != "scd2"
    ready = rows if isinstance(rows, Ready) else None
    renamed = ready if is_plain and job.existing is None and target.can_rename else None
    table, cleared = (take_over(target, job, renamed.table, renamed.index), 0) if renamed else renew(target, job)
    landing, stage = Landing(target, table, job), None
    failpoints.reach("altered")
    if renamed:
        count = renamed.rows
    elif is_plain and isinstance(rows, Rows):
        count = transfer.send(rows, job.layout, target, landing.relation, advance)
    else:
        stage, count = _stage(target, job, rows, advance)
    failpoints.reach("staged")
    inserted = mode_for(landing).fill(stage) if stage else mode_for(landing).settle(count)
    target.create_index(landing.table, job.flow.index)
    failpoints.reach("applied")
    _guard_deletes(job, max(cleared - inserted, 0), cleared)
    return landing, Counts(
        ready.read if ready else count, inserted, deleted=0 if job.flow.mode == "replace" else cleared
    )


def _touched(landing: Landing, touched: Callable[[Sequence[Column]], Rows]) -> Filter:
    layout = landing.job.layout.only(landing.flow.key)
    stage, _ = transfer.stage(touched(layout.sources), layout, landing.target, lambda rows: None)
    return Raw(landing.among(stage, landing.flow.key))


def _reload_groups(snapshot: Snapshot, landing: Landing, suspects: Filter) -> Counts:
    """A group may have lost only some of its rows, which its key does not show."""
    flow, layout = landing.flow, landing.job.layout
    if suspects == NOTHING or flow.key_is_unique:
        return Counts()
    rows = layout.rows(snapshot, flow.table, all_of(suspects, flow.scope, flow.due))
    stage, read = transfer.stage(rows, layout, landing.target, lambda rows: None)
    return Counts(read) + mode_for(landing).upsert(stage, NOTHING)


def _remove_lost_keys(snapshot: Snapshot, landing: Landing, suspects: Filter, within: Filter) -> int:
    if suspects == NOTHING:
        return 0
    flow = landing.flow
    by_key = flow.is_keyed or flow.mode == "delete+insert"
    layout = landing.job.layout.only(flow.key) if by_key else landing.job.layout
    keys = layout.rows(snapshot, flow.table, all_of(suspects, flow.scope))
    stage, _ = transfer.stage(keys, layout, landing.target, lambda rows: None)
    return mode_for(landing).remove_absent(stage, all_of(suspects, within))


def _left_out(job: Job) -> str | None:
    """The option that made the last run keep deleted rows, if this one deletes them only for lack of it."""
    options, last = job.flow.options, job.last
    if not last or last.deletes == "apply" or job.deletes != "apply":
        return None
    if options.deletes or options.full_refresh or options.mode == "replace":
        return None
    if "deletes" in last.options:
        return f"--deletes {last.deletes}"
    if last.recipe.cursor:
        return f"--cursor {','.join(last.recipe.cursor)}"
    if "flag" in last.options:
        return f"--flag {last.options['flag']}"
    return None if options.mode else f"--mode {last.mode}"


def _guard_deletes(job: Job, deleted: int, before: int) -> None:
    options = job.flow.options
    if deleted and (stated := _left_out(job)):
        raise Refusal(
            f"The last run kept deleted rows, as it had {stated}, and this one would delete {deleted:,}. State"
            f" {stated} again, or --deletes apply to delete them.",
            "option_left_out",
        )
    limit = options.max_deletes
    if limit and deleted > (before * float(limit[:-1]) / 100 if limit.endswith("%") else int(limit)):
        raise Refusal(
            f"This run would delete {deleted:,} rows, more than --max-deletes {limit} allows. Check the source; if"
            " they are really gone, raise the limit for one run.",
            "too_many_deletes",
        )
