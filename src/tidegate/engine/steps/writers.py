"""Write `Changes` to a target table, in the phases stage, alter and apply."""

from __future__ import annotations

from abc import ABC, abstractmethod

from msgspec.structs import replace

from tidegate.engine.steps import transfer
from tidegate.engine.steps.alter import renew, reshape, take_over
from tidegate.engine.steps.apply import Applied, StagedTable, deletable, remove_suspects, stage_rows
from tidegate.interfaces.snapshot import Snapshot
from tidegate.model.changes import Changes, Counts
from tidegate.model.filters import EVERYTHING, NOTHING, Filter, Groups, Raw, all_of
from tidegate.modes import mode_for, upsert_staged
from tidegate.modes.context import MergeContext, Staged
from tidegate.modes.replay import replay
from tidegate.plans.schema_mapping import LOAD_ID
from tidegate.plans.table_run import TableRun
from tidegate.runtime import failpoints
from tidegate.sql.target import Transaction
from tidegate.trackers.deletes import searching


class TableWriter(ABC):
    """Writes one table's changes in an open transaction. Call its three phases in order."""

    def __init__(
        self,
        snapshot: Snapshot,
        target: Transaction,
        run: TableRun,
        changes: Changes,
        advance: transfer.Advance,
        ready: StagedTable | None,
    ) -> None:
        self._snapshot = snapshot
        self._target = target
        self._run = run
        self._changes = changes
        self._advance = advance
        self._ready = ready
        self._rows = run.mapping.rows(snapshot, run.plan.table, _rows_to_read(run, changes))
        if not changes.is_full:  # for a few rows, a decoder takes longer to start than it saves
            self._rows = replace(self._rows, typed_batches=None)

    @abstractmethod
    def stage(self) -> None:
        """Copy the changed rows into temporary tables.

        This comes first, so that an ALTER blocks readers for as short a time as possible.
        """

    @abstractmethod
    def alter(self) -> MergeContext:
        """Create the table, or change its definition."""

    @abstractmethod
    def apply(self, context: MergeContext) -> Applied:
        """Insert, update and delete the table's rows."""

    def _stage_rows(self) -> tuple[str, int]:
        return stage_rows(self._target, self._run, self._ready or self._rows, self._advance)


def writer_for(
    snapshot: Snapshot,
    target: Transaction,
    run: TableRun,
    changes: Changes,
    advance: transfer.Advance,
    ready: StagedTable | None = None,
) -> TableWriter:
    """Choose how to write `changes`. `ready` holds their rows, if a chunked load staged them."""
    # Only a full read may clear the table.
    starts_empty = run.is_empty or (run.clears and changes.is_full)
    if starts_empty and not changes.events:
        return _Filler(snapshot, target, run, changes, advance, ready)
    return _Merger(snapshot, target, run, changes, advance, ready)


class _Filler(TableWriter):
    """Loads a table that is empty, or is emptied first.

    With nothing to compare, rows go straight into the table, unless it has columns to compute.
    """

    _cleared = 0  # rows that the table had

    @property
    def _is_plain(self) -> bool:
        plan = self._run.plan
        return not (self._run.mapping.is_stamped or plan.mode.keeps_history or plan.shard)

    @property
    def _renamed(self) -> StagedTable | None:
        """The stage that becomes the table, if one can."""
        if self._is_plain and self._run.existing is None and self._target.can_rename:
            return self._ready
        return None

    def stage(self) -> None:
        """The rows are read in `apply`, when the table is ready for them."""

    def alter(self) -> MergeContext:
        if renamed := self._renamed:
            table = take_over(self._target, self._run, renamed.table, renamed.index)
        else:
            table, self._cleared = renew(self._target, self._run)
        failpoints.reach("altered")
        return MergeContext(self._target, table, self._run)

    def apply(self, context: MergeContext) -> Applied:
        run = self._run
        target = self._target
        stage = None
        if renamed := self._renamed:
            count = renamed.rows
        elif self._is_plain and not self._ready:
            count = transfer.send(self._rows, run.mapping, target, context.relation, self._advance)
        else:
            stage, count = self._stage_rows()
        failpoints.reach("staged")

        mode = mode_for(context)
        if stage:
            inserted = sum(map(mode.fill, target.pieces(context.table, stage)))
        else:
            inserted = mode.settle(count)
        target.create_index(context.table, run.plan.index)
        failpoints.reach("applied")
        counts = Counts(
            read=self._ready.read if self._ready else count,
            inserted=inserted,
            deleted=0 if run.plan.mode.replaces_table else self._cleared,
        )
        return Applied(context, counts, removed=max(self._cleared - inserted, 0), is_cleared=True)


class _Merger(TableWriter):
    """Compares the changes with the table's rows, and writes only what differs."""

    _events: Staged | None = None
    _stage = ""
    _staged_rows = 0

    def stage(self) -> None:
        if events := self._changes.events:
            from tidegate.engine.steps.stage_events import stage_events

            self._events = stage_events(events, self._target, self._run, self._advance)
        if self._changes.rows != NOTHING:
            self._stage, self._staged_rows = self._stage_rows()
        failpoints.reach("staged")

    def alter(self) -> MergeContext:
        table = reshape(self._target, self._run)
        failpoints.reach("altered")
        return MergeContext(self._target, table, self._run)

    def apply(self, context: MergeContext) -> Applied:
        changes = self._changes
        counts = Counts(read=self._ready.read if self._ready else self._staged_rows)
        counts += _prepare_existing_rows(context, changes)
        if self._run.plan.fetch:
            from tidegate.engine.steps.file_corrections import amend

            counts += amend(self._snapshot, context, changes, self._stage, self._events)
        replayed_deletes = 0
        if self._events and changes.events:
            replayed = replay(context, self._events)
            counts += replace(replayed, read=changes.events.count, deleted=0)
            replayed_deletes = replayed.deleted
        return self._apply_rows(context, counts, replayed_deletes)

    def _apply_rows(self, context: MergeContext, counts: Counts, replayed_deletes: int) -> Applied:
        run = self._run
        changes = self._changes
        stage = self._stage
        absent = 0
        touched = 0
        lost = Counts()
        touched_rows = _touched_rows(context, stage, changes)
        # The search reads the snapshot in a thread, so nothing else may until `suspects` returns.
        with searching(self._snapshot, self._target, context.table, run, changes) as suspects:
            if self._staged_rows:
                counts += upsert_staged(context, stage, changes.covers)
            failpoints.reach("applied")
            if run.deletes != "ignore":
                absent = _remove_unstaged(context, stage, changes)
                if touched_rows != NOTHING:
                    touched = mode_for(context).remove_absent(stage, touched_rows)
                lost = remove_suspects(self._snapshot, context, suspects(), changes)
        if run.plan.mode.replaces_groups:  # rows that left a group count towards the limit too
            absent += counts.deleted
            counts = replace(counts, deleted=0)

        named = replayed_deletes + touched
        inferred = lost.deleted
        if not _names_deletes(run, changes):
            inferred += absent
        counts += lost + Counts(deleted=named + absent)
        return Applied(context, counts, removed=named + absent + lost.deleted, inferred=inferred)


def _rows_to_read(run: TableRun, changes: Changes) -> Filter | Groups:
    """The changed rows within the plan's bounds, in whole groups if those are needed."""
    plan = run.plan
    within = all_of(plan.scope, plan.due)
    groups = plan.key if plan.mode.replaces_groups else changes.groups
    if groups and changes.rows not in (EVERYTHING, NOTHING):
        return Groups(groups, changes.rows, within)
    return all_of(changes.rows, within)


def _prepare_existing_rows(context: MergeContext, changes: Changes) -> Counts:
    """Deduplicate, index and stamp rows that were loaded in another way, if there are such."""
    run = context.run
    index = run.plan.index
    counts = Counts()
    # Another program's write may have added a key a second time.
    is_own = run.last is not None and run.last.index == index and not run.last.target_change
    if not is_own or run.existing is None or changes.mends:
        counts = Counts(deleted=mode_for(context).take_over())
        context.target.create_index(context.table, index)
    if run.mapping.is_stamped and not (run.last and run.last.load_id):
        # Otherwise a downstream step that reads by load id would never see the older rows.
        context.update({}, f"t.{LOAD_ID} IS NULL")
    return counts


def _remove_unstaged(context: MergeContext, stage: str, changes: Changes) -> int:
    """Remove the rows among `changes.covers` that the stage lacks, and return their number."""
    if changes.covers == NOTHING:
        return 0
    covered = all_of(changes.covers, deletable(context.run, changes))
    return mode_for(context).remove_absent(stage, covered)


def _touched_rows(context: MergeContext, stage: str, changes: Changes) -> Filter:
    """Stage the keys of `changes.touched`, and return a filter for their rows in the target."""
    if not (changes.touched and stage) or changes.covers == EVERYTHING:
        return NOTHING
    if context.run.deletes == "ignore":
        return NOTHING
    mapping = context.run.mapping.only(context.plan.key)
    touched = mapping.masked(changes.touched(mapping.reads))
    keys, _ = transfer.stage(touched, mapping, context.target, lambda rows: None)
    return all_of(Raw(context.among(keys, context.plan.key)), context.plan.scope)


def _names_deletes(run: TableRun, changes: Changes) -> bool:
    """Whether the source recorded each delete.

    A log or changelog with no gap does, even if the run reads all rows to apply them.
    """
    is_recorded = run.plan.tracker.names_deletes
    return is_recorded and not (changes.gap or changes.mends or run.restart)
