"""`verify`: compare each loaded table with its source. With `repair`, fix the differences."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from tidegate.commands.log_catch_up import require_same_reading
from tidegate.commands.missing_tables import SourceGone
from tidegate.commands.publishing import keep_published
from tidegate.commands.sources import Visit, of_removed_source, visit_sources
from tidegate.commands.unloaded_tables import never_loaded
from tidegate.config.pipeline import Pipeline, read_call
from tidegate.engine.audit.progress import AuditState
from tidegate.engine.jobs import jobs_for, stated_jobs
from tidegate.engine.loaded_tables import (
    kept_position,
    pick_loaded,
    pick_states,
    repeat_spec,
    require_in_step,
    require_same_transform,
    with_finder,
)
from tidegate.engine.outcome import Outcome, carrying_a_result, conclude, failed, of_shard
from tidegate.engine.retries import (
    TableSpec,
    each_table,
    hide_masked_values,
    load_group,
    state_schema,
)
from tidegate.engine.runner import ConnectionPair, Runner
from tidegate.errors import BusyError, Error, LoadError, UsageError
from tidegate.interfaces.snapshot import Snapshot
from tidegate.interfaces.source import Access, Source
from tidegate.model.changes import Changes
from tidegate.model.filters import EVERYTHING, NOTHING, Filter
from tidegate.model.results import Notice, Result, TableVerification
from tidegate.model.state import State
from tidegate.options.call import Call
from tidegate.options.definitions import VerifyOptions
from tidegate.options.masks import require_secret
from tidegate.planning.start import begin
from tidegate.plans import text_digests
from tidegate.plans.table_run import TableRun
from tidegate.runtime.events import emit
from tidegate.runtime.progress import Progress
from tidegate.sql.target import connect_target
from tidegate.state.stages import own_states
from tidegate.trackers import Read
from tidegate.verification.compare import compare
from tidegate.verification.survey import PartialReport
from tidegate.verification.upcoming import taken_early, unless_copied, upcoming


@carrying_a_result()
def verify(call: Call, progress: Progress) -> Result[TableVerification]:
    pipeline = read_call("verify", call)
    return conclude(*visit_sources(pipeline, partial(_verify_source, progress)))


def _verify_source(progress: Progress, pipeline: Pipeline) -> Visit[TableVerification]:
    run = pipeline.run
    repairs = VerifyOptions.parse(pipeline.given).repair
    if run.engine:
        from tidegate.engine import spark

        spark.check(pipeline.source, pipeline.target)
    access: Access = "write" if repairs else "read"
    with Runner(pipeline.source, pipeline.target, access, run, compares=True) as runner:
        states = pick_loaded(runner, pipeline.wanted, pipeline.name)
        if not pipeline.sources:
            states = _loaded_from_source(runner, pipeline, states)
        specs = [repeat_spec(runner, state, pipeline) for state in states]
        for spec in specs:
            require_secret(spec.options.mask)
        progress.expect(len(specs))
        if repairs:
            outcomes = keep_published(runner, partial(_repair_all, runner, progress, specs))
        else:
            outcomes = _check_all(runner, progress, states, specs)
        outcomes = [
            of_shard((_with_all_columns(state, report), error), state.shard)
            for state, (report, error) in zip(states, outcomes, strict=True)
        ]
        lacking: list[Outcome[TableVerification]] = []
        if not (runner.interrupted or runner.given_up):
            lacking = _lacking_tables(runner, pipeline, states)
        if pipeline.sources and not runner.interrupted:
            lacking += _of_removed_sources(runner, pipeline)
    if not runner.interrupted and pipeline.target not in runner.given_up:
        _record(pipeline, states, outcomes)
    return [*outcomes, *lacking], runner.interrupted


def _check_all(
    runner: Runner, progress: Progress, states: Sequence[State], specs: Sequence[TableSpec]
) -> list[Outcome[TableVerification]]:
    """Without `--jobs`, only small tables are compared at once. A large one takes much memory."""
    work = partial(_check, runner, progress)
    are_small = [_was_small(state) for state in states]
    small = [spec for spec, is_small in zip(specs, are_small, strict=True) if is_small]
    large = [spec for spec, is_small in zip(specs, are_small, strict=True) if not is_small]
    of_small = iter(runner.each(small, work, jobs_for(runner, small)))
    of_large = iter(runner.each(large, work, stated_jobs(runner)))
    return [next(of_small if is_small else of_large) for is_small in are_small]


def _was_small(state: State) -> bool:
    rows = AuditState.of(state.details, datetime.now(UTC)).lap.rows
    return rows is not None and rows <= text_digests.MOST_ROWS


def _repair_all(
    runner: Runner, progress: Progress, specs: Sequence[TableSpec]
) -> list[Outcome[TableVerification]]:
    work = partial(_repair, runner, progress)
    return each_table(runner, specs, lambda spec: spec, work, stated_jobs(runner))


def _loaded_from_source(runner: Runner, pipeline: Pipeline, states: list[State]) -> list[State]:
    """Leave out what other sources loaded, unless it is a table without shards that -t names."""
    origin = runner.attempt(runner.connections, lambda: runner.connections.source().identity())
    own = [
        state
        for state in states
        if (pipeline.wanted and not state.shard)
        or (state.details and state.details.source.is_same(origin))
    ]
    return own or states


def _of_removed_sources(runner: Runner, pipeline: Pipeline) -> list[Outcome[TableVerification]]:
    """Fail the shards that cannot be compared, since the pipeline no longer has their source."""
    default_schema = runner.connections.target.default_schema
    outcomes = []
    for state in pick_states(runner, pipeline.wanted, pipeline.name):
        if of_removed_source(pipeline, state):
            gone = SourceGone(state, is_unlisted=True)
            if not gone.was_retired:
                name = state.table.shown(default_schema)
                outcomes.append(of_shard(failed(TableVerification, name, gone), state.shard))
    return outcomes


def _with_all_columns(state: State, report: TableVerification) -> TableVerification:
    """Report drift if the copy lacks a source column, unless the user ignores new columns."""
    assert state.details
    unloaded = [warning for warning in report.warnings if warning.code == "not_compared"]
    if not unloaded or state.details.options.get("on_schema_change") == "ignore":
        return report
    cause = Notice("not_loaded", f"{unloaded[0].message} Run sync.")
    warnings = [warning for warning in report.warnings if warning not in unloaded]
    return replace(report, status="drift", causes=[*report.causes, cause], warnings=warnings)


def _lacking_tables(
    runner: Runner, pipeline: Pipeline, states: Sequence[State]
) -> list[Outcome[TableVerification]]:
    """Report drift for the tables that were never loaded, and that the next sync would add."""
    cause = Notice("not_loaded", "The source has this table, and it was never loaded. Run sync.")
    try:
        parts = runner.attempt(runner.connections, lambda: never_loaded(runner, pipeline, states))
    except Error as error:
        if not pipeline.sources:
            raise
        return [of_shard(failed(TableVerification, "*", error), pipeline.source.name)]
    default_schema = runner.connections.target.default_schema
    return [
        (
            TableVerification(
                table=name.shown(default_schema),
                shard=shard or None,
                status="drift",
                causes=[cause],
            ),
            None,
        )
        for name, shard in parts
    ]


def _record(
    pipeline: Pipeline, states: Sequence[State], outcomes: Sequence[Outcome[TableVerification]]
) -> None:
    """Store the outcomes in the target, for `status` and `report`.

    A failure to store them, as with a read-only role, does not fail the comparison.
    """
    found = [
        (state, report)
        for state, (report, error) in zip(states, outcomes, strict=True)
        if not isinstance(error, UsageError | BusyError)
    ]
    if not found or not pipeline.target.exists:
        return
    try:
        with (
            closing(connect_target(pipeline.target, "write", pipeline.run)) as target,
            target.transaction() as transaction,
        ):
            writer = transaction.state(pipeline.run.state_schema or target.default_schema)
            for state, report in found:
                writer.record_verify(state, report)
    except Error as error:
        emit(
            logging.INFO,
            "verify_not_recorded",
            f"The outcome is not recorded in the target: {error}",
            code=error.code,
        )


def _survey(
    runner: Runner, progress: Progress, connections: ConnectionPair, spec: TableSpec, judges: bool
) -> PartialReport:
    """Compare on Spark's executors. Without an engine, everything is left to compare locally."""
    if not runner.options.engine:
        return PartialReport()
    from tidegate.verification.on_spark import survey

    return survey(runner, connections, spec, progress, judges)


def _check(
    runner: Runner, progress: Progress, connections: ConnectionPair, spec: TableSpec
) -> Outcome[TableVerification]:
    name = spec.into.shown(runner.connections.target.default_schema)

    def once(within: Sequence[Filter]) -> TableVerification:
        source = connections.source()
        target = connections.target()
        plan = spec.resolve(source)
        # Take the target's snapshot first. Then each of its rows is in the source's snapshot too,
        # or was changed since.
        with target.snapshot() as target_snapshot:
            store = target_snapshot.state(state_schema(runner, target))
            states, _ = own_states(store, spec.into, spec.options.shard)
            run = begin(target_snapshot, plan, spec.into, states, {})
            require_in_step(run)
            assert run.existing
            read = unless_copied(source, run)
            with (
                source.snapshot([plan.table]) as snapshot,
                runner.paced(progress).table(
                    name, lambda: snapshot.estimate(plan.table)
                ) as advance,
            ):
                logged = None
                # If the comparison sees newer rows, their changes must count as pending too.
                if not snapshot.may_expire:
                    logged = taken_early(read, snapshot, run)
                due = (lambda snapshot: logged) if logged else read
                return compare(
                    snapshot, target_snapshot, run.existing, run, due, advance, within
                ).report

    try:
        survey = _survey(runner, progress, connections, spec, judges=True)
        rest = runner.attempt(connections, lambda: once(survey.open)) if survey.open else None
        return replace(survey.completed(rest), table=name), None
    except Error as error:
        hide_masked_values(spec.options, error)
        return _failed(name, error)


def _failed(name: str, error: Error) -> Outcome[TableVerification]:
    # The table existed at the last sync, so its absence is not a usage error.
    if error.code == "no_such_table":
        error = LoadError(str(error), "source_gone")
    return failed(TableVerification, name, error)


def _repair(
    runner: Runner, progress: Progress, connections: ConnectionPair, spec: TableSpec
) -> Outcome[TableVerification]:
    reports: list[TableVerification] = []
    try:  # before the lock is taken, so that syncs can go on meanwhile
        survey = _survey(runner, progress, connections, spec, judges=False)
    except Error as problem:
        return _failed(spec.into.shown(runner.connections.target.default_schema), problem)

    def find(source: Source, target: Snapshot, run: TableRun) -> Read:
        require_in_step(run)
        require_same_transform(run)
        require_same_reading(run)
        read = upcoming(source, run)

        def find_repairs(snapshot: Snapshot) -> Changes:
            assert run.existing
            logged = taken_early(read, snapshot, run)
            due = (lambda snapshot: logged) if logged else read
            with runner.paced(Progress()).table("", lambda: None) as advance:
                found = compare(snapshot, target, run.existing, run, due, advance, survey.open)
            reports.append(found.report)
            rows = found.drifted
            waits = run.plan.due != EVERYTHING
            if rows != NOTHING and run.plan.mode.replaces_table:
                rows = EVERYTHING
            has_drift = rows != NOTHING
            position = kept_position(snapshot, run) if has_drift else run.state.position
            changes = Changes(
                rows,
                "repair",
                position,
                run.state.watermark,
                covers=NOTHING if waits else rows,
                finds_deletes=not waits or not has_drift,
                deletes_within=rows,
                mends=has_drift,
            )
            return changes.after(logged if has_drift else None)

        return find_repairs

    ((load, error),) = load_group(
        runner, connections, [with_finder(spec, "repair", find)], [], progress
    )
    if error:
        return _failed(load.table, error)
    report = survey.completed(reports[-1])
    status = "repaired" if report.status == "drift" else "ok"
    return replace(report, table=load.table, status=status), None
