"""`status` and `reset`: reading and moving a target's state."""

from __future__ import annotations

from tidegate.call import Call
from tidegate.commands.loaded import pick_loaded, pick_states
from tidegate.commands.loading import read_states, state_schema
from tidegate.commands.outcome import carrying_a_result
from tidegate.cursors import given_value, show
from tidegate.errors import UsageError
from tidegate.options import ResetOptions
from tidegate.pipeline import read_call
from tidegate.progress import Progress
from tidegate.results import Result, TableStatus
from tidegate.runner import Runner
from tidegate.schema import Kind
from tidegate.state import State, StateWriter


def _status(state: State, default_schema: str) -> TableStatus:
    return TableStatus(
        table=state.table.shown(default_schema),
        pipeline=state.pipeline,
        status=state.status,
        watermark=state.watermark,
        last_success=state.last_success,
        last_failure=state.last_failure,
        error=state.error,
        error_code=state.error_code,
    )


@carrying_a_result()
def status(call: Call, progress: Progress) -> Result[TableStatus]:
    pipeline = read_call("status", call)
    with Runner(pipeline.target, pipeline.target, "read", pipeline.run) as runner:
        states = pick_states(runner, pipeline.wanted, pipeline.name)
        found = [_status(state, runner.link.target.default_schema) for state in states]
    return Result(found, "failed" if any(table.status == "failed" for table in found) else "ok")


@carrying_a_result()
def reset(call: Call, progress: Progress) -> Result[TableStatus]:
    pipeline = read_call("reset", call)
    place, wanted, options = pipeline.target, pipeline.wanted, ResetOptions.parse(pipeline.given)
    if not wanted:
        raise UsageError("reset needs -t, to name the tables.", "bad_option")
    if options.forget and options.to:
        raise UsageError("--forget drops the watermark and --to sets it: choose one.", "conflicting_options")
    with Runner(place, place, "write", pipeline.run) as runner:
        picked = (pick_states if options.forget else pick_loaded)(runner, wanted, pipeline.name)
        database, default = runner.link.target(), runner.link.target.default_schema
        with database.transaction() as transaction:
            store = StateWriter(transaction, state_schema(runner, database))
            for table in {state.table for state in picked}:
                transaction.lock(table)
            names = {(state.pipeline, state.table) for state in picked}
            for state in store.read():  # again, now that no run can move it
                if (state.pipeline, state.table) in names:
                    _reset(store, state, options)
        if options.forget:
            return Result([TableStatus(table=state.table.shown(default), pipeline=state.pipeline) for state in picked])
        return Result(
            [_status(one, default) for one in read_states(runner, database) if (one.pipeline, one.table) in names]
        )


def _reset(store: StateWriter, state: State, options: ResetOptions) -> None:
    if options.forget:
        store.forget(state)
    elif options.to is None:
        store.move(state, {}, None)
    else:
        assert state.details
        if state.details.track != "cursor":
            raise UsageError(
                f"{state.table.name}: --to sets a cursor's value, but it is tracked by {state.details.track}. Leave"
                " --to out to read it all again.",
                "conflicting_options",
            )
        # No record of what was sent stays in the position, or it would hide the rows that are wanted again.
        known = (state.position or {}).get("kind") or (state.position or {}).get("reset")
        column = state.details.recipe.cursor[0]
        kind = (
            Kind(known)
            if known
            else next(
                (one.type.kind for one in state.details.inputs or state.details.columns if one.name == column),
                Kind.TEXT,
            )
        )
        value = show(given_value("--to", options.to, column, Kind.TIMESTAMP if kind is Kind.TEXT else kind))
        store.move(state, {"reset": kind, "floors": {"bound": value}}, value)
