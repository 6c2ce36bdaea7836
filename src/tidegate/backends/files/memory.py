"""What earlier runs knew of the table's columns. It is stored with them, in their lineage."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tidegate.backends.duckdb.dialect import column_of
from tidegate.records import record
from tidegate.schema import TEXT, Column, Type
from tidegate.state import LoadedColumn

_TYPED = "typed"  # until a column has a value, it is text only for want of better
_HABIT = "habit"  # habit:date_order:dmy, if a file proved that
_WAS = "was"  # was:12:BIGINT, if it was that up to turn 12, and is text now


@record
class Memory:
    known: Sequence[LoadedColumn]
    last_turn: int

    def columns(self) -> dict[str, Column | None]:
        return {
            one.name: column_of(one.name, one.source_native) if _TYPED in one.lineage else None for one in self.known
        }

    def habits(self) -> set[tuple[str, str]]:
        return {(option, value) for _, option, value in self._tokens(_HABIT)}

    def types_at(self, turn: int) -> dict[str, Type]:
        """The last type other than text that each column had, while the target held rows of this turn."""
        now = {name: one.type for name, one in self.columns().items() if one and one.type != TEXT}
        was = {name: column_of(name, native).type for name, until, native in self._tokens(_WAS) if turn <= int(until)}
        return now | was if turn <= self.last_turn else {}

    def recorded(self, column: Column, has_values: bool, habits: Iterable[tuple[str, str]]) -> Column:
        old = next((one for one in self.known if one.name == column.name), None)
        tokens = {*(old.lineage if old else ()), *(":".join((_HABIT, *habit)) for habit in habits)}
        if old and self.last_turn and _TYPED in tokens and column.type == TEXT and old.source_native != column.native:
            tokens.add(f"{_WAS}:{self.last_turn}:{old.source_native}")
        return replace(column, lineage=tuple(sorted(tokens | {_TYPED} if has_values else tokens)))

    def _tokens(self, sort: str) -> Iterator[tuple[str, str, str]]:
        for column in self.known:
            for token in column.lineage:
                if token.startswith(f"{sort}:"):
                    _, first, second = token.split(":", 2)
                    yield column.name, first, second
