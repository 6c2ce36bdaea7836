"""Where a table's load starts from: its state, the refusals, and whether the last position still serves."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tidegate.changes import Position
from tidegate.cursors import is_below, parse_value
from tidegate.errors import Refusal
from tidegate.filters import EVERYTHING, Filter, IsNull
from tidegate.flow import Flow
from tidegate.layout import DELETED_AT, Layout, check_length, plan_layout
from tidegate.schema import Table, TableName
from tidegate.source import Snapshot
from tidegate.state import Details, State
from tidegate.values import Need

_CHOICES = "Add --adopt to carry on with its rows, or --full-refresh to replace them."


@dataclass(frozen=True)
class Job:
    flow: Flow
    into: TableName
    state: State
    others: tuple[State, ...]  # of pipelines that this run takes the table from
    existing: Table | None
    is_empty: bool  # or missing
    last: Details | None  # how the rows that are there were loaded, if this flow loaded them
    layout: Layout
    position: Position | None
    restart: str | None  # why all must be read
    restart_is_asked: bool

    @property
    def clears(self) -> bool:
        """Whether the rows that are there are removed first, not compared."""
        if self.flow.mode == "replace":
            return True
        unmatchable = not self.last or self.last.key != self.flow.key
        converted = any(column.is_converted for column in self.layout.columns)
        return self.flow.options.full_refresh and (unmatchable or converted)

    @property
    def deletes(self) -> str:
        return "apply" if self.flow.options.full_refresh and self.flow.deletes == "ignore" else self.flow.deletes

    @property
    def live(self) -> Filter:
        """The target rows that stand for a row of the source. Under `apply`, marked ones count, so that they go."""
        return IsNull(DELETED_AT) if self.layout.marks_deletes and self.deletes != "apply" else EVERYTHING


def begin(target: Snapshot, flow: Flow, into: TableName, states: list[State], needs: Mapping[str, Need]) -> Job:
    """`states` are those of every pipeline for the table `into`."""
    for name in (into.schema, into.name):
        check_length(name, target.dialect)
    options = flow.options
    state = next((state for state in states if state.pipeline == options.pipeline), State(options.pipeline, into))
    others = tuple(other for other in states if other is not state and other.details)
    existing = target.describe(into)
    if existing and existing.is_view:
        raise Refusal("The target has a view of this name. Choose another with --into.", "not_a_table")
    if existing and existing.hides_rows:
        raise Refusal(
            "Row-level security on the target table may hide rows from this role, which could then neither update nor"
            " delete them. Use the table's owner, or a role with BYPASSRLS.",
            "hidden_rows",
        )
    is_empty = existing is None or not target.exists(existing)
    stranger = _stranger(flow, state, others, is_empty)
    if stranger and existing and not (options.adopt or options.full_refresh):
        raise stranger
    last = state.details if existing and not stranger else None
    if last and not is_empty:
        _refuse_changes(flow, last)
    layout = plan_layout(flow, target, existing, state.details.columns if existing and state.details else (), needs)
    same_tracker = last and last.track == flow.track and tuple(last.options.get("cursor", ())) == options.cursor
    position = state.position if same_tracker else None
    restart, asked = _restart(flow, state, last, is_empty, layout)
    if last and not same_tracker and not restart:
        restart, asked = f"it was tracked by {' '.join([last.track, *last.options.get('cursor', ())])} before", False
    return Job(flow, into, state, others, existing, is_empty, last, layout, position, restart, asked)


def _stranger(flow: Flow, state: State, others: tuple[State, ...], is_empty: bool) -> Refusal | None:
    """Why the target table is not this flow's to change."""
    if others:
        return Refusal(f'The target table belongs to the pipeline "{others[0].pipeline}". {_CHOICES}', "other_pipeline")
    last = state.details
    if last is None:
        return (
            None
            if is_empty
            else Refusal(f"The target table has rows that tidegate did not load. {_CHOICES}", "foreign_rows")
        )
    if not last.source.is_same(flow.origin):
        cluster = " on another cluster" if last.source.name == flow.origin.name else ""
        return Refusal(
            f'It was loaded from another database: {last.source.engine} "{last.source.name}"{cluster}. {_CHOICES}',
            "other_source",
        )
    if last.source_table != flow.table.name:
        table = f"{last.source_table.schema}.{last.source_table.name}"
        return Refusal(f'It was loaded from another table, "{table}". {_CHOICES}', "other_source")
    return None


def _refuse_changes(flow: Flow, last: Details) -> None:
    if flow.options.full_refresh or flow.mode == "replace":
        return
    if set(last.key) != set(flow.key):
        raise Refusal(
            f"The key changed from ({', '.join(last.key)}) to ({', '.join(flow.key)}). Add --full-refresh to load"
            " the table again under the new key.",
            "key_changed",
        )
    if last.mode == "append" and flow.mode == "merge" and flow.key and not flow.options.mode:
        raise Refusal(
            "The last run had --mode append, and a merge would remove the older versions that it kept. State"
            " --mode append, or --mode merge to remove them.",
            "option_left_out",
        )


def _restart(flow: Flow, state: State, last: Details | None, is_empty: bool, layout: Layout) -> tuple[str | None, bool]:
    """Why all must be read, and whether the user asked for that."""
    options = flow.options
    if options.full_refresh:
        return "full refresh", True
    if flow.track == "full":
        return None, True
    if last is None:
        if options.adopt and not is_empty:
            return "adopting the target's rows", True
        return ("the target table is gone", False) if state.details else ("first load", True)
    if state.position == {}:
        return "the watermark was reset", True
    if is_empty and last.has_rows:
        return "the target table was emptied", False
    if last.lineage != flow.table.lineage:
        return "the source's table was replaced or its view redefined", False
    if last.mode != flow.mode:
        return f"the mode changed from {last.mode}", False
    if flow.track == "checksum" and last.deletes != flow.deletes != "ignore":
        return f"deletes changed from {last.deletes}", False
    if flow.cursor and tuple(last.options.get("cursor", ())) == options.cursor and "start" in last.options:
        start = flow.cursor.start
        if start is None or is_below(start, parse_value(last.options["start"], flow.cursor.kind)):
            return "the start moved back", False
    stale = [column.source.name for column in layout.columns if column.stale]
    return (f'the values of "{stale[0]}" may have changed with its type', False) if stale else (None, True)
