"""Commands about tables that were loaded before, which `-t` names as the target does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tidegate.commands.loading import Request, read_states
from tidegate.errors import Refusal, UsageError
from tidegate.flow import check_options
from tidegate.job import Job
from tidegate.options import TableOptions
from tidegate.runner import Runner
from tidegate.selection import Pattern, no_match
from tidegate.state import State


def pick_states(runner: Runner, wanted: Sequence[Pattern], pipeline: object) -> list[State]:
    runner.target.require()
    link = runner.link
    states = runner.attempt(link, lambda: read_states(runner, link.target()))
    states = [state for state in states if pipeline in (None, state.pipeline)]
    default, picked = link.target.default_schema, []
    for pattern in wanted:
        found = [state for state in states if pattern.matches(state.table, default)]
        found = found or [state for state in states if pattern.matches(state.table, state.table.schema)]
        if not found:
            raise no_match(pattern, (state.table for state in states), default, "The target's state")
        picked += [state for state in found if state not in picked]
    return picked if wanted else states


def pick_loaded(runner: Runner, wanted: Sequence[Pattern], pipeline: object) -> list[State]:
    states = [state for state in pick_states(runner, wanted, pipeline) if state.details]
    if not states:
        raise UsageError("No such table has been loaded into this target yet. Run sync first.", "never_loaded")
    return states


def repeat_request(state: State, given: Mapping[str, object]) -> Request:
    """The table's last `sync` again, with what is given now on top."""
    assert state.details
    stated = {name: value for name, value in given.items() if value is not None}
    options = TableOptions.parse(state.details.options | stated | {"on_schema_change": "ignore"})
    check_options(options)
    return Request(state.details.source_table, state.table, options)


def require_in_step(job: Job) -> None:
    """A backfill or repair writes some rows only, so the table's shape must be settled."""
    if job.existing is None or any(column.before is None or column.is_retyped for column in job.layout.columns):
        raise Refusal("The target table is gone, or its columns must change first. Run sync.", "sync_needed")
