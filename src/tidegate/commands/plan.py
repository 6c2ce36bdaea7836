"""`plan`: say what `sync` would do, and why. It writes nothing."""

from __future__ import annotations

from functools import partial

from msgspec.structs import replace

from tidegate import trackers
from tidegate.commands.discovered import DiscoveredTable
from tidegate.commands.discovery import find_tables
from tidegate.commands.entries import entries_of
from tidegate.commands.missing_tables import SourceGone
from tidegate.commands.name_checks import check_names
from tidegate.commands.sources import Visit, find_shards, visit_sources
from tidegate.config.pipeline import Pipeline, read_call
from tidegate.engine.audit.forecast import forecast, is_swept
from tidegate.engine.chunked import split
from tidegate.engine.outcome import Outcome, carrying_a_result, conclude, failed
from tidegate.engine.retries import each_table, state_schema
from tidegate.engine.runner import ConnectionPair, Runner
from tidegate.engine.tasks import check_history, track
from tidegate.errors import Error, NothingToLoad
from tidegate.interfaces.snapshot import Snapshot
from tidegate.model.changes import Changes
from tidegate.model.filters import EVERYTHING, NOTHING, all_of
from tidegate.model.results import Result, TablePlan
from tidegate.model.schema import Table, TableName
from tidegate.options.call import Call
from tidegate.planning.start import begin
from tidegate.plans.load_plan import LoadPlan
from tidegate.plans.table_run import TableRun
from tidegate.runtime.progress import Progress
from tidegate.sql.target import TargetSnapshot
from tidegate.state.stages import own_states, stage_name
from tidegate.trackers.deletes import searching


@carrying_a_result()
def plan(call: Call, progress: Progress) -> Result[TablePlan]:
    pipeline = read_call("plan", call)
    return conclude(*visit_sources(pipeline, _plan_source))


def _plan_source(pipeline: Pipeline) -> Visit[TablePlan]:
    run = pipeline.run
    entries = entries_of(pipeline)
    with (
        pipeline.target.or_stand_in() as destination,
        Runner(
            pipeline.source, destination, "read" if destination.exists else "write", run
        ) as runner,
    ):
        find = partial(find_tables, runner, pipeline, entries, consumes=False)
        found = find_shards(runner, pipeline, entries, find)
        found = runner.attempt(runner.connections, lambda: check_names(runner, found))
        work = partial(_outcome, runner)
        outcomes = each_table(
            runner, found, lambda table: table.spec, work, runner.options.jobs or 1
        )
    return outcomes, runner.interrupted


def _outcome(
    runner: Runner, connections: ConnectionPair, found: DiscoveredTable
) -> Outcome[TablePlan]:
    plan = found.plan
    into = found.spec.into
    name = into.shown(runner.connections.target.default_schema)
    if isinstance(plan, SourceGone) and not plan.fails(found.spec.options):
        reason = plan.reason(found.spec.options)
        return TablePlan(table=name, load="incremental", changed=0, reason=reason), None
    if isinstance(plan, NothingToLoad) or (isinstance(plan, Error) and plan.code == "no_rows_yet"):
        return TablePlan(table=name, load="none", changed=0, reason=str(plan)), None
    if isinstance(plan, Error):
        return failed(TablePlan, name, plan)

    unused_plans = [plan]

    def once() -> TablePlan:
        # An attempt may have failed because the table is no longer as the plan has it.
        current = unused_plans.pop() if unused_plans else found.spec.resolve(connections.source())
        planned = _plan(runner, connections, current, into, name)
        if planned is None:
            from_start = found.spec.from_start().resolve(connections.source())
            planned = _plan(runner, connections, from_start, into, name)
        assert planned
        return planned

    try:
        return runner.attempt(connections, once), None
    except Error as error:
        return failed(TablePlan, name, error)


def _plan(
    runner: Runner, connections: ConnectionPair, plan: LoadPlan, into: TableName, name: str
) -> TablePlan | None:
    """Return None if the source read only its new rows ahead, and the load would need all."""
    source = connections.source()
    target = connections.target()
    with target.snapshot() as target_snapshot:
        store = target_snapshot.state(state_schema(runner, target))
        states = own_states(store, into, plan.options.shard)[0] if store.exists() else []
        run = begin(target_snapshot, plan, into, states, {}, source=source)
        run = check_history(source, run)
        if trackers.of(plan).needs_whole_fetch(run):
            return None
        read = track(source, target_snapshot, run)
        with source.snapshot([plan.table]) as snapshot:
            changes = read(snapshot)
            changed = snapshot.count(plan.table, all_of(changes.rows, plan.scope, plan.due))
            if changes.events and not changes.touched:
                changed += changes.events.count
            reason = changes.reason
            if changes.is_full:
                reason += _describe_chunks(runner, target_snapshot, snapshot, run, changed)
            shrank = changes.covers != NOTHING or changes.touched is not None
            is_searched = not changes.defers_deletes or is_swept(source, run)
            if (
                run.existing
                and is_searched
                and run.deletes != "ignore"
                and not (changed or changes.finds_deletes or run.mapping.changes)
            ):
                shrank = _may_have_lost_rows(snapshot, target_snapshot, run.existing, run, changes)
    if changes.is_full:
        load = "full"
    elif changed or run.mapping.changes or (shrank and run.deletes != "ignore"):
        load = "incremental"
    else:
        load = "none"
    return TablePlan(
        table=name,
        track=plan.tracker.name,
        mode=plan.mode.name,
        load=load,
        changed=changed,
        reason=reason,
        schema_changes=list(run.mapping.changes),
        warnings=[*plan.warnings, *changes.warnings],
        audit=forecast(source, run, changes),
    )


def _describe_chunks(
    runner: Runner, target: TargetSnapshot, snapshot: Snapshot, run: TableRun, rows: int
) -> str:
    if not split.is_large(snapshot, run, EVERYTHING, runner.options):
        return ""
    if split.unsplit(snapshot, run, EVERYTHING):
        return ""
    description = f"; in {rows // runner.options.range_rows + 1:,} key ranges"
    if target.describe(stage_name(run.into, run.state.shard)):
        description += ", resuming an unfinished load if that still fits"
    return description


def _may_have_lost_rows(
    snapshot: Snapshot, target: TargetSnapshot, table: Table, run: TableRun, changes: Changes
) -> bool:
    plan = run.plan
    target_rows = target.count(table, all_of(plan.scope, run.live))
    if target_rows > snapshot.count(plan.table, all_of(plan.scope, plan.due)):
        return True
    if not plan.tracker.uses_cursor or not plan.key:
        return False
    # Equal counts prove nothing: a new row with an old cursor value can hide a deleted row.
    with searching(
        snapshot, target, table, run, replace(changes, defers_deletes=False)
    ) as suspects:
        return suspects() not in (NOTHING, EVERYTHING)
