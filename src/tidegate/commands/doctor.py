"""`doctor`: find what could lose rows, slow a load or hurt the source, and give each fix.

It writes nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial

from msgspec.structs import replace

from tidegate.capabilities.doctor import examine_source, examine_table, finding_of, warning
from tidegate.commands.discovered import DiscoveredTable
from tidegate.commands.discovery import find_tables
from tidegate.commands.entries import entries_of
from tidegate.commands.sensitive_columns import sensitive_findings
from tidegate.commands.sources import Visit, visit_sources
from tidegate.config.pipeline import Pipeline, read_call
from tidegate.config.shard_names import is_picked
from tidegate.engine.loaded_tables import repeat_spec
from tidegate.engine.outcome import Outcome, carrying_a_result, conclude, failed, of_shard
from tidegate.engine.retries import TableSpec, find_state, read_all_states
from tidegate.engine.runner import ConnectionPair, Runner
from tidegate.errors import Error, LoadError, UsageError
from tidegate.model.results import Examination, Finding, Notice, TableExamination
from tidegate.model.state import State
from tidegate.options.call import Call
from tidegate.plans.load_plan import LoadPlan
from tidegate.runtime.progress import Progress
from tidegate.state.stages import by_table
from tidegate.traits.trackers import CHECKSUM

# These errors stop a sync until the source is fixed. Any other is a failure of doctor itself.
_OBSTACLES = {"no_privilege", "not_prepared", "log_unavailable", "hidden_rows", "changelog_broken"}
_TRACKING = {"track", "cursor", "flag"}
_STALE = timedelta(days=1)


@carrying_a_result()
def doctor(call: Call, progress: Progress) -> Examination:
    findings: list[Finding] = []
    outcomes, interrupted = visit_sources(read_call("doctor", call), partial(_visit, findings))
    try:
        tables = conclude(outcomes, interrupted).tables
    except Error as error:
        error.result = Examination(error.result.tables, "failed", str(error), error.code, findings)
        raise
    is_risky = _status(findings) == "risk" or any(table.status == "risk" for table in tables)
    return Examination(tables, "risk" if is_risky else "ok", findings=findings)


def _visit(findings: list[Finding], pipeline: Pipeline) -> Visit[TableExamination]:
    """Examine one source, and add to `findings` those that are about no single table."""
    name = pipeline.source.name
    try:
        outcomes, own_findings, interrupted = _examine_all(pipeline)
    except LoadError as error:
        if not name:
            raise
        return [of_shard(failed(TableExamination, "*", error), name)], None
    prefix = f"{name}: " if name else ""
    findings += [replace(finding, message=prefix + finding.message) for finding in own_findings]
    return outcomes, interrupted


def _examine_all(
    pipeline: Pipeline,
) -> tuple[list[Outcome[TableExamination]], list[Finding], BaseException | None]:
    with Runner(pipeline.source, pipeline.target, "read", pipeline.run) as runner:
        connections = runner.connections
        states: list[State] | None = None
        if pipeline.has_target:
            states = []
            if runner.target.exists:
                states = runner.attempt(
                    connections, lambda: read_all_states(runner, connections.target())
                )
            states = [state for state in states if state.is_from(pipeline.source.name)]
        found = _tables(runner, pipeline, by_table(states or ()))
        examined = runner.each(
            found, partial(_outcome, runner, states or ()), runner.options.jobs or 1
        )
        plans = [plan for _, plan in examined if plan]
        findings: list[Finding] = []
        if not runner.interrupted:
            findings = runner.attempt(
                connections, lambda: [*examine_source(connections.source(), plans, states)]
            )
    outcomes = [
        of_shard(outcome, table.spec.options.shard)
        for (outcome, _), table in zip(examined, found, strict=True)
    ]
    return outcomes, findings, runner.interrupted


def _status(findings: Sequence[Finding]) -> str:
    return "risk" if any(finding.level == "risk" for finding in findings) else "ok"


def _tables(runner: Runner, pipeline: Pipeline, states: Sequence[State]) -> list[DiscoveredTable]:
    """Find the tables to examine, with the options of the pipeline file or of their last sync."""
    loaded = []
    if not pipeline.file.entries:
        loaded = [
            (state, state.details.source_table)
            for state in states
            if state.details
            and state.details.source.engine != "function"
            and pipeline.name in (None, state.pipeline)
            and is_picked(state.shard, pipeline.run.shard)
        ]
    default = runner.attempt(runner.connections, runner.connections.source).default_schema
    wanted = pipeline.wanted
    loaded = [
        (state, name)
        for state, name in loaded
        if not wanted or any(pattern.matches(name, default) for pattern in wanted)
    ]
    found = [_as_last_sync(runner, pipeline, state) for state, _ in loaded]
    rest = [
        pattern
        for pattern in wanted
        if pattern.is_wild or not any(pattern.matches(name, default) for _, name in loaded)
    ]
    if rest or not loaded:
        pipeline = replace(pipeline, wanted=rest)
        known = {name for _, name in loaded}
        others = find_tables(runner, pipeline, entries_of(pipeline), consumes=False)
        found += [table for table in others if table.spec.table not in known]
    return found


def _as_last_sync(runner: Runner, pipeline: Pipeline, state: State) -> DiscoveredTable:
    """Plan a table with the options of its last sync.

    The transform is left out: it has no part in finding changes, and stored code is never imported.
    """
    assert state.details
    dropped = {"transform", "type"}
    if _TRACKING & {*pipeline.given}:
        dropped |= _TRACKING | {"start", "end", "lookback"}
    options = {name: value for name, value in state.details.options.items() if name not in dropped}
    options["variables_in"] = [
        name for name in options.get("variables_in", ()) if name not in dropped
    ]
    spec = repeat_spec(
        runner, replace(state, details=replace(state.details, options=options)), pipeline
    )
    try:
        return DiscoveredTable(
            spec,
            runner.attempt(runner.connections, lambda: spec.resolve(runner.connections.source())),
        )
    except Error as error:
        return DiscoveredTable(spec, error)


def _outcome(
    runner: Runner, states: Sequence[State], connections: ConnectionPair, found: DiscoveredTable
) -> tuple[Outcome[TableExamination], LoadPlan | None]:
    spec = found.spec
    state = find_state(states, spec.options, spec.into)
    try:
        source = runner.attempt(connections, connections.source)
        name = spec.table.shown(source.default_schema)
        plan, findings = runner.attempt(connections, lambda: _examine(connections, found, state))
    except Error as error:
        return failed(TableExamination, spec.table.name, error), None
    track = plan.tracker.name if plan else spec.options.track
    result = TableExamination(table=name, status=_status(findings), track=track, findings=findings)
    return (result, None), plan


def _examine(
    connections: ConnectionPair, found: DiscoveredTable, state: State | None
) -> tuple[LoadPlan | None, list[Finding]]:
    findings = list(_state_findings(connections, state)) if state else []
    if isinstance(found.plan, LoadPlan):
        findings += examine_table(connections.source(), found.plan, state)
        findings += sensitive_findings(found.plan, state.details if state else None)
        return found.plan, findings
    error = found.plan
    # If the same options worked last time, they are not a mistake: the source has changed.
    is_outdated = (
        isinstance(error, UsageError) and state and state.details and _is_repeat(found.spec, state)
    )
    if error.code not in _OBSTACLES and not is_outdated:
        raise error
    plan = _plan_if_prepared(connections, found.spec)
    if plan:
        findings += examine_table(connections.source(), plan, state)
    # Server settings that prevent reading the log are reported once, not for each table.
    is_reported = plan and (
        (plan.tracker.reads_log and not plan.table.hides_rows)
        or error.code in {finding.code for finding in findings}
    )
    if is_outdated or not is_reported:
        findings.insert(0, finding_of(Notice(error.code, str(error))))
    return plan, findings


def _is_repeat(spec: TableSpec, state: State) -> bool:
    assert state.details
    current = spec.options.stored()
    previous = state.details.options
    names = (*_TRACKING, "key", "where", "columns")
    return all(current.get(name) == previous.get(name) for name in names)


def _plan_if_prepared(connections: ConnectionPair, spec: TableSpec) -> LoadPlan | None:
    """Make the load plan as if the source were ready, so that one obstacle hides no other."""
    tracker = spec.options.tracker
    if tracker is None or not tracker.retains_changes:
        return None
    try:
        by_checksum = replace(spec, options=replace(spec.options, track=CHECKSUM.name))
        plan = by_checksum.resolve(connections.source())
    except Error:
        return None
    return None if plan.table.is_view else replace(plan, tracker=tracker)


def _state_findings(connections: ConnectionPair, state: State) -> Iterator[Finding]:
    if state.details and not state.details.source.is_same(connections.source().identity()):
        yield warning(
            "other_source",
            f'It was loaded from another database, "{state.details.source.name}", so sync will'
            " refuse.",
            "Name that one, or sync with --adopt or --full-refresh.",
        )
    if state.status == "failed":
        yield warning(
            "table_failed",
            f"Its last run failed: {state.error}",
            "Remove the cause, and run sync again.",
        )
    elif (
        state.last_success
        and datetime.now(UTC) - datetime.fromisoformat(state.last_success) > _STALE
    ):
        yield warning(
            "table_stale",
            f"It was last loaded on {state.last_success[:10]}.",
            "Run sync, or retire it with reset --forget, so that the source keeps nothing for it.",
        )
