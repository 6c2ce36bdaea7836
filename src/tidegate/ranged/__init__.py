"""A read too large for one transaction fills a durable stage first, key range by key range.

    the engine's `gate` finds the read large, and postpones it
      → `filling` marks the source, and has a `crew` `carry` each range into the `depot`, in a transaction of its own
      → the engine runs again: `publishing` catches the stage up to its snapshot, and the mode takes the rows from it

The ranges are read at different times, but each was read after the mark. So the stage is a `mirror` of the table
that lacks only changes since then, and an ordinary incremental load brings it to one state of the source.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING
from zlib import crc32

from tidegate.schema import OWN_PREFIX, TableName
from tidegate.state import State, StateStore

if TYPE_CHECKING:
    from tidegate.planning.job import Job

LOAD = "load"  # where the stage's position keeps what the stage is for, beside what its tracker keeps
_PREFIX = f"{OWN_PREFIX}load_"


class Postponed(Exception):
    """The engine has changed nothing, and wants the job's rows staged first."""

    def __init__(self, job: Job) -> None:
        self.job = job


def stage_name(into: TableName) -> TableName:
    """The stage also has a row in the state under this name, which makes the source keep its changes for it."""
    start = "".join(letter for letter in into.name.lower() if letter.isascii() and letter.isalnum())[:24]
    return TableName(into.schema, f"{_PREFIX}{start}_{crc32(into.name.encode()):08x}")


def is_stage(name: TableName) -> bool:
    return name.name.startswith(_PREFIX)


def own_states(store: StateStore, into: TableName) -> tuple[list[State], State | None]:
    """The table's, one for each pipeline, and its stage's."""
    states = store.read(into, stage_name(into))
    return [one for one in states if not is_stage(one.table)], next(
        (one for one in states if is_stage(one.table)), None
    )


def by_table(states: Sequence[State]) -> list[State]:
    """Without those of stages. A table that has nothing but a stage so far is `loading`."""
    tables = [state for state in states if not is_stage(state.table)]
    for stage in states:
        if is_stage(stage.table) and stage.position:
            into = TableName(stage.table.schema, stage.position[LOAD]["into"])
            if all(state.table != into for state in tables):
                tables.append(State(stage.pipeline, into, status="loading"))
    return tables
