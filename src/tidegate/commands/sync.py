"""`sync`: find the tables that a call names, and hand them to the engine."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

from msgspec.structs import replace

from tidegate.commands.discovered import DiscoveredTable
from tidegate.commands.discovery import find_tables
from tidegate.commands.entries import entries_of
from tidegate.commands.missing_tables import SourceGone, release_missing, settle_missing
from tidegate.commands.name_checks import check_names
from tidegate.commands.publishing import check_destination, keep_published
from tidegate.commands.sources import Visit, find_shards, sources_of, visit_sources
from tidegate.config.pipeline import Entry, Pipeline, read_call
from tidegate.config.shard_names import is_picked
from tidegate.config.table_patterns import Pattern
from tidegate.engine.jobs import jobs_for
from tidegate.engine.outcome import Outcome, carrying_a_result, conclude, of_shard
from tidegate.engine.retries import (
    TableSpec,
    each_table,
    load_group,
    read_all_states,
    read_states,
    record_failure,
    state_schema,
)
from tidegate.engine.runner import ConnectionPair, Runner
from tidegate.engine.tasks import Task
from tidegate.errors import Blocked, BusyError, Error, LoadError, NothingToLoad, UsageError
from tidegate.interfaces.snapshot import Snapshot
from tidegate.model.results import Notice, Result, TableLoad, TableVerification
from tidegate.model.schema import OWN_PREFIX, TableName
from tidegate.modes.context import MergeContext
from tidegate.options.call import Call
from tidegate.plans.load_plan import LoadPlan
from tidegate.runtime import events
from tidegate.runtime.events import log
from tidegate.runtime.progress import Progress
from tidegate.state.rows import QUARANTINE

_FEWEST_IDLE = 3  # with fewer tables, asking first whether they changed gains little


@carrying_a_result()
def sync(call: Call, progress: Progress) -> Result[TableLoad]:
    pipeline = read_call("sync", call)
    run = pipeline.run
    if run.every and not run.follow and "every" in pipeline.given:
        raise UsageError("--every needs --follow.", "conflicting_options")
    if run.follow and pipeline.given.get("full_refresh"):
        raise UsageError(
            "--follow would repeat --full-refresh each round. Refresh first.", "conflicting_options"
        )
    check_destination(pipeline)
    if run.follow:
        return _follow(pipeline, progress)
    return conclude(*visit_sources(pipeline, partial(_sync_source, progress)))


def _runner_of(pipeline: Pipeline) -> Runner:
    return Runner(pipeline.source, pipeline.target, "write", pipeline.run)


def _sync_source(progress: Progress, pipeline: Pipeline) -> Visit[TableLoad]:
    entries = entries_of(pipeline)
    with _runner_of(pipeline) as runner:
        outcomes = _round(runner, progress, _find(runner, pipeline, entries))
    return outcomes, runner.interrupted


def _follow(pipeline: Pipeline, progress: Progress) -> Result[TableLoad]:
    from tidegate.commands.follow import Rounds, follow

    with ExitStack() as runners:
        feeds = []
        for alone in sources_of(pipeline):
            entries = entries_of(alone)
            runner = runners.enter_context(_runner_of(alone))
            find = partial(_find, runner, alone, entries)
            feeds.append(Rounds(runner, find, partial(_round, runner, progress)))
        return follow(feeds, progress)


def _find(runner: Runner, pipeline: Pipeline, entries: Sequence[Entry]) -> list[DiscoveredTable]:
    def find() -> list[DiscoveredTable]:
        runner.source.require()
        return find_tables(runner, pipeline, entries, consumes=True)

    try:
        found = find_shards(runner, pipeline, entries, find)
    except Error as error:
        _record_source_failure(runner, pipeline.wanted, entries, error)
        raise
    if any(isinstance(table.plan, LoadPlan) for table in found):
        found = runner.attempt(runner.connections, lambda: check_names(runner, found))
    ready = [table for table in found if isinstance(table.plan, LoadPlan)]
    if runner.options.atomic and any(map(_will_fail, found)):
        held_back = UsageError(
            "Not loaded, since another table of this --atomic run cannot be.", "rolled_back"
        )
        return [
            table if _will_fail(table) else DiscoveredTable(table.spec, held_back)
            for table in found
        ]
    if ready:
        runner.attempt(
            runner.connections, lambda: _prepare(runner, [table.spec for table in ready])
        )
    return found


def _will_fail(found: DiscoveredTable) -> bool:
    if isinstance(found.plan, SourceGone):
        return found.plan.fails(found.spec.options)
    return isinstance(found.plan, Error) and not isinstance(found.plan, NothingToLoad)


def _round(
    runner: Runner, progress: Progress, found: list[DiscoveredTable]
) -> list[Outcome[TableLoad]]:
    return keep_published(runner, partial(_load_tables, runner, progress, found))


def _load_tables(
    runner: Runner, progress: Progress, found: list[DiscoveredTable]
) -> list[Outcome[TableLoad]]:
    outcomes = {
        id(table): _not_loaded(runner, table.spec, table.plan)
        for table in found
        if isinstance(table.plan, Error)
    }
    outcomes |= _skip_idle_tables(runner, found)
    if ready := [table for table in found if id(table) not in outcomes]:
        progress.expect(len(ready))
        if runner.options.atomic:
            (results,) = runner.each([ready], partial(_load, runner, progress), jobs=1)
        else:
            jobs = jobs_for(runner, [table.spec for table in ready])
            load = partial(_load_alone, runner, progress)
            results = each_table(runner, ready, lambda table: table.spec, load, jobs)
        outcomes |= dict(zip(map(id, ready), results, strict=True))
    if runner.streams.all() or any(isinstance(table.plan, SourceGone) for table in found):
        _acknowledge(runner)
    return [of_shard(outcomes[id(table)], table.spec.options.shard) for table in found]


def _skip_idle_tables(
    runner: Runner, found: Sequence[DiscoveredTable]
) -> dict[int, Outcome[TableLoad]]:
    connections = runner.connections
    run = runner.options
    if len(found) < _FEWEST_IDLE or run.atomic or run.verify:
        return {}
    from tidegate.engine import idle_tables

    plans = {
        table.spec.part: table.plan
        for table in found
        if isinstance(table.plan, LoadPlan) and idle_tables.may_be_idle(table.plan)
    }
    loads: dict[idle_tables.Part, TableLoad] = {}
    try:
        for batch in idle_tables.batches(plans, runner.target.capabilities):
            loads |= idle_tables.pass_over(
                batch,
                connections.source(),
                connections.target(),
                state_schema(runner, connections.target()),
            )
    except Error as error:  # the engine will hit the same error, and can name the table
        log.debug("The tables could not be checked together: %s", error)
        connections.renew()
    for load in loads.values():
        events.loaded(load)
    return {
        id(table): (loads[table.spec.part], None) for table in found if table.spec.part in loads
    }


def _acknowledge(runner: Runner) -> None:
    """Tell the source's change streams what has been loaded.

    This uses the target's state, so it also covers tables that failed or were not in this run.
    """
    if runner.interrupted:
        return
    try:
        states = read_all_states(runner, runner.connections.target())
        if release_missing(runner, states):
            states = read_all_states(runner, runner.connections.target())
        with ThreadPoolExecutor(1) as pool:
            # After a large change, closing the file is as slow as acknowledging, so overlap them.
            if runner.target.is_file:
                pool.submit(runner.connections.target.close)
            for stream in runner.streams.all():
                stream.acknowledge(states)
    except Error as error:
        runner.connections.renew()
        log.warning(
            "The source could not be told what is loaded, and keeps it for the next run: %s", error
        )


def _not_loaded(runner: Runner, spec: TableSpec, error: Error) -> Outcome[TableLoad]:
    default_schema = runner.connections.target.default_schema
    if isinstance(error, SourceGone):
        gone = error
        try:
            load = runner.attempt(
                runner.connections, lambda: settle_missing(runner, gone, spec.options)
            )
        except Error as problem:
            return record_failure(runner, runner.connections, spec, default_schema, problem)
        if not gone.fails(spec.options):
            return load, None
    if isinstance(error, NothingToLoad) or error.code == "no_rows_yet":
        name = spec.into.shown(default_schema)
        return TableLoad(table=name, warnings=[Notice(error.code, str(error))]), None
    return record_failure(runner, runner.connections, spec, default_schema, error)


def _load(
    runner: Runner, progress: Progress, connections: ConnectionPair, group: list[DiscoveredTable]
) -> list[Outcome[TableLoad]]:
    check = partial(_compare, runner.connections.target.default_schema)
    task = partial(Task, check=check if runner.options.verify else None)
    specs = [replace(table.spec, task=task) for table in group]
    plans = [table.plan for table in group if isinstance(table.plan, LoadPlan)]
    return load_group(runner, connections, specs, plans, progress)


def _load_alone(
    runner: Runner, progress: Progress, connections: ConnectionPair, table: DiscoveredTable
) -> Outcome[TableLoad]:
    return _load(runner, progress, connections, [table])[0]


def _compare(default_schema: str, snapshot: Snapshot, context: MergeContext) -> TableVerification:
    from tidegate.verification.compare import compare

    report = compare(snapshot, context.target, context.table, context.run, None).report
    return replace(report, table=context.run.into.shown(default_schema))


def _prepare(runner: Runner, specs: Sequence[TableSpec]) -> None:
    """Create the state tables and schemas up front, so that parallel loads do not race for them."""
    target = runner.connections.target()
    schema = state_schema(runner, target)
    schemas = {spec.into.schema for spec in specs}
    quarantines = any(spec.options.on_error == "quarantine" for spec in specs)
    with target.snapshot() as snapshot:
        # If one table of a schema exists, the schema does too.
        wanted = [
            next(spec.into for spec in specs if spec.into.schema == name)
            for name in schemas - {schema}
        ]
        if quarantines:
            wanted.append(TableName(schema, QUARANTINE))
        has_state = snapshot.state(schema).exists()
        if has_state and len(snapshot.describe_all(wanted)) == len(wanted):
            return
    with target.transaction() as transaction:
        try:
            transaction.lock(TableName("", OWN_PREFIX))
        except BusyError as error:
            raise Blocked(str(error)) from None
        for name in sorted({schema, *schemas}):
            transaction.ensure_schema(name)
        transaction.state(schema).create()
        if quarantines:
            from tidegate.engine.steps import quarantine

            quarantine.create(transaction, schema)


def _record_source_failure(
    runner: Runner, wanted: Sequence[Pattern], entries: Sequence[Entry], error: Error
) -> None:
    """When the source cannot be listed, record a failure for the tables loaded from it before."""
    has_answered = runner.source in runner.answered and not runner.connections.source.connect_error
    if not runner.target.exists or not isinstance(error, LoadError) or has_answered:
        return
    with suppress(Error):
        target = runner.connections.target()
        for state in read_states(runner, target):
            if not state.details or not is_picked(state.shard, runner.options.shard):
                continue
            if state.shard and (state.details.is_retired or not state.is_from(runner.source.name)):
                continue
            table = state.details.source_table
            if wanted and not any(pattern.matches(table, table.schema) for pattern in wanted):
                continue
            for entry in entries:
                options = replace(entry.options, shard=state.shard)
                is_named = entry.pattern.matches(table, table.schema)
                is_same_target = options.into in (None, state.table.name)
                if is_named and is_same_target and state.pipeline == options.pipeline:
                    spec = TableSpec(table, state.table, options, runner.consumer(state.pipeline))
                    record_failure(runner, runner.connections, spec, target.default_schema, error)
                    break
