"""`backfill`: load a range of a column again. The watermark stays."""

from __future__ import annotations

from functools import partial

from msgspec.structs import replace

from tidegate import trackers
from tidegate.commands.log_catch_up import require_same_reading
from tidegate.commands.publishing import keep_published
from tidegate.commands.sources import Visit, visit_sources
from tidegate.config.pipeline import Pipeline, read_call
from tidegate.engine.jobs import stated_jobs
from tidegate.engine.loaded_tables import (
    kept_position,
    pick_loaded,
    repeat_spec,
    require_in_step,
    require_same_transform,
    with_finder,
)
from tidegate.engine.outcome import Outcome, carrying_a_result, conclude, failed
from tidegate.engine.retries import TableSpec, each_table, load_group
from tidegate.engine.runner import ConnectionPair, Runner
from tidegate.errors import Error, UsageError
from tidegate.interfaces.snapshot import Snapshot
from tidegate.interfaces.source import Source
from tidegate.model.changes import Changes
from tidegate.model.filters import NOTHING, Value, all_of
from tidegate.model.results import Notice, Result, TableLoad
from tidegate.model.schema import MOMENTS, NUMBERS
from tidegate.options.call import Call
from tidegate.options.definitions import BackfillOptions
from tidegate.options.masks import require_secret
from tidegate.plans.cursors import given_value, is_below, joint_facts, make_cursor
from tidegate.plans.load_plan import LoadPlan
from tidegate.plans.table_run import TableRun
from tidegate.runtime.progress import Progress
from tidegate.trackers import Read


@carrying_a_result()
def backfill(call: Call, progress: Progress) -> Result[TableLoad]:
    pipeline = read_call("backfill", call)
    options = BackfillOptions.parse(pipeline.given)
    if not pipeline.wanted or options.from_ is None or options.to is None:
        raise UsageError("backfill needs -t, --from and --to.", "bad_option")
    return conclude(*visit_sources(pipeline, partial(_backfill_source, options, progress)))


def _backfill_source(
    options: BackfillOptions, progress: Progress, pipeline: Pipeline
) -> Visit[TableLoad]:
    run = pipeline.run
    if run.engine:
        from tidegate.engine import spark

        spark.check(pipeline.source, pipeline.target)
    with Runner(pipeline.source, pipeline.target, "write", run) as runner:
        specs = [
            repeat_spec(runner, state, pipeline)
            for state in pick_loaded(runner, pipeline.wanted, pipeline.name)
        ]
        for spec in specs:
            require_secret(spec.options.mask)
        jobs = stated_jobs(runner)
        work = partial(_load, runner, options, progress)
        loaded = keep_published(
            runner, lambda: each_table(runner, specs, lambda spec: spec, work, jobs)
        )
    return loaded, runner.interrupted


def _load(
    runner: Runner,
    options: BackfillOptions,
    progress: Progress,
    connections: ConnectionPair,
    spec: TableSpec,
) -> Outcome[TableLoad]:
    def resolve_range() -> Changes:
        return _range_changes(options, connections.source(), spec.resolve(connections.source()))

    try:  # before the load, so that a mistake in the range is not recorded as the table's failure
        changes = runner.attempt(connections, resolve_range)
    except Error as error:
        return failed(TableLoad, spec.into.shown(runner.connections.target.default_schema), error)

    def find(source: Source, target: Snapshot, run: TableRun) -> Read:
        require_in_step(run)
        require_same_transform(run)
        require_same_reading(run)
        # Without the range's columns, the target cannot tell which of its rows are in it.
        has_columns = all(map(run.keeps, _range_columns(options, run.plan)))
        deletes_within = changes.rows if has_columns else NOTHING
        logged = (
            trackers.mark(source, run) if run.plan.tracker.is_sequential else lambda snapshot: None
        )

        def read(snapshot: Snapshot) -> Changes:
            in_range = replace(
                changes,
                deletes_within=deletes_within,
                position=kept_position(snapshot, run),
                watermark=run.state.watermark,
            )
            return in_range.after(logged(snapshot))

        return read

    spec = with_finder(spec, "backfill", find, changes.rows)
    return load_group(runner, connections, [spec], [], progress)[0]


def _range_columns(options: BackfillOptions, plan: LoadPlan) -> tuple[str, ...]:
    return (options.by,) if options.by else plan.options.cursor


def _range_changes(options: BackfillOptions, source: Source, plan: LoadPlan) -> Changes:
    names = _range_columns(options, plan)
    if not names:
        raise UsageError(
            "The table has no cursor, so name the range's column with --by.", "bad_option"
        )
    facts = joint_facts(
        {name: source.cursor_facts(plan.table, plan.table.column(name, "--by:")) for name in names}
    )
    name = ",".join(names)
    kind = facts.kind
    if kind not in NUMBERS | MOMENTS:
        raise UsageError(
            f'--by: "{name}" holds {kind} values. Name a number, date or timestamp.', "bad_option"
        )
    if plan.mode.replaces_table:
        raise UsageError(
            "--mode replace has no use for a backfill: every sync reloads it all.",
            "conflicting_options",
        )
    low = given_value("--from", str(options.from_), name, kind)
    high = given_value("--to", str(options.to), name, kind)
    if not is_below(low, high):
        raise UsageError(f"--from {options.from_} must be below --to {options.to}.", "bad_option")
    by = make_cursor(names, facts, None, None, None)
    rows = all_of(by.is_(">=", low), by.is_("<", high))
    reason = f"backfill of {name} from {options.from_} up to {options.to}"
    return Changes(rows, reason, warnings=_out_of_bounds(plan, name, low, high))


def _out_of_bounds(plan: LoadPlan, name: str, low: Value, high: Value) -> tuple[Notice, ...]:
    cursor = plan.cursor
    crossed = []
    if cursor and cursor.name == name:
        if cursor.start is not None and is_below(low, cursor.start):
            crossed.append(f"--start {plan.options.start}")
        if cursor.end is not None and is_below(cursor.end, high):
            crossed.append(f"--end {plan.options.end}")
    message = (
        "The range reaches past {}, and those rows were left out. Give that option another value"
        " to load them."
    )
    return tuple(Notice("out_of_bounds", message.format(bound)) for bound in crossed)
