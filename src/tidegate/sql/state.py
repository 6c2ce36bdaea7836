"""The state in two tables of the target, `_tidegate_state` and `_tidegate_runs`."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property

from tidegate.model.filters import Value
from tidegate.model.results import TableLoad
from tidegate.model.schema import INSTANT, OWN_PREFIX, Index, TableName, Type
from tidegate.model.state import State
from tidegate.options.parsers import SHARD_MARK
from tidegate.sql.altering import Altering
from tidegate.sql.dialect import listed, quote
from tidegate.sql.source import SqlSnapshot
from tidegate.state import store
from tidegate.state.rows import (
    FORMAT,
    KEY_COLUMNS,
    RUN_COLUMNS,
    STATE_COLUMNS,
    Record,
    load_row,
    require_known_format,
    success_values,
)
from tidegate.state.store import RunKind, StateReader, StateStore

_MOST_CASES = 250  # in one statement
_RUNS_OF_KIND: dict[RunKind, str] = {
    "load": "run > 0",
    "sync": "command = 'sync'",
    "verified load": """run > 0 AND report LIKE '%"verify": {%'""",
    "verify": "run < 0",
}


class SqlStateReader(StateReader):
    def __init__(self, session: SqlSnapshot, schema: str) -> None:
        self._session = session
        self._dialect = session.dialect
        self._state_name = TableName(schema, f"{OWN_PREFIX}state")
        self._runs_name = TableName(schema, f"{OWN_PREFIX}runs")
        self._state_table = self._dialect.table(self._state_name)
        self._runs_table = self._dialect.table(self._runs_name)

    def exists(self) -> bool:
        if not self._session.has_table(self._state_name):
            return False
        newest = self._session.query(f"SELECT max(format_version) FROM {self._state_table}")[0][0]
        require_known_format(newest)
        return True

    def _state_rows(self, tables: Sequence[TableName]) -> list[Record]:
        return self._select(STATE_COLUMNS, self._from_states(tables))

    def _rows_for_shard(self, shard: str, tables: Sequence[TableName]) -> list[Record]:
        columns = {name: type for name, type in STATE_COLUMNS.items() if name != "position"}
        rows = self._select(columns, self._from_states(tables))
        for row in rows:
            row["position"] = None
            if row["pipeline"].endswith(SHARD_MARK + shard):
                owner = self._equal({name: row[name] for name in KEY_COLUMNS})
                rest = f"FROM {self._state_table} WHERE {owner}"
                # The whole row is read again, so that its position and version belong together.
                row.update(*self._select(STATE_COLUMNS, rest))
        return rows

    def _from_states(self, tables: Sequence[TableName]) -> str:
        conditions = (
            self._equal({"table_schema": table.schema, "table_name": table.name})
            for table in tables
        )
        where = " OR ".join(f"({condition})" for condition in conditions) or "1 = 1"
        return f"FROM {self._state_table} WHERE {where} ORDER BY {listed(KEY_COLUMNS)}"

    def _run_rows(self, state: State, kind: RunKind, most: int) -> list[Record]:
        if not self._has_runs_table:
            return []
        return self._select(
            RUN_COLUMNS,
            f"FROM {self._runs_table} WHERE {self._equal(state.row_key)}"
            f" AND {_RUNS_OF_KIND[kind]} ORDER BY abs(run) DESC LIMIT {most}",
        )

    @cached_property
    def _has_runs_table(self) -> bool:
        return self._session.has_table(self._runs_name)

    def _select(self, columns: Mapping[str, Type], rest: str) -> list[Record]:
        """Query these columns. `rest` is the statement from its FROM on."""
        outputs = (
            self._time(name) if type == INSTANT else quote(name) for name, type in columns.items()
        )
        rows = self._session.query(f"SELECT {', '.join(outputs)} {rest}")
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def _time(self, name: str) -> str:
        dialect = self._dialect
        return f"CAST({dialect.render(name, dialect.column(name, INSTANT))} AS {dialect.text_type})"

    def _equal(self, values: Record, separator: str = " AND ") -> str:
        """Return `column = value` for each item: a condition, or with ", " a SET list."""
        return separator.join(
            f"{quote(name)} = {self._literal(value)}" for name, value in values.items()
        )

    def _literal(self, value: Value | str | None) -> str:
        if isinstance(value, str):
            value = value.replace("\0", "")
        return self._dialect.literal(value)


class SqlStateStore(SqlStateReader, StateStore):
    _session: Altering

    def __init__(self, session: Altering, schema: str) -> None:
        super().__init__(session, schema)

    def create(self) -> None:
        self._create_table(self._state_name, STATE_COLUMNS, (*KEY_COLUMNS,))
        self._create_table(self._runs_name, RUN_COLUMNS, (*KEY_COLUMNS, "run"))

    def _create_table(
        self, name: TableName, types: Mapping[str, Type], key: tuple[str, ...]
    ) -> None:
        if self._session.has_table(name):
            return
        columns = []
        for column_name, column_type in types.items():
            if column_name in key:
                columns.append(self._dialect.key_column(column_name, column_type))
            else:
                columns.append(self._dialect.column(column_name, column_type))
        index = Index(key, unique=True, primary=True)
        self._session.create_table(name, columns, index)
        self._session.create_index(self._session.existing(name), index)

    def forget(self, state: State) -> None:
        self._restore_runs()
        for table in (self._state_table, self._runs_table):
            self._session.execute(f"DELETE FROM {table} WHERE {self._equal(state.row_key)}")

    def _write(self, state: State, values: Record) -> bool:
        owner = self._equal(state.row_key)
        # Even a first load may find a row: another run's failure makes one, and leaves the version
        # at 0.
        if not state.runs:
            row = {**state.row_key, "version": 0, "runs": 1, "format_version": FORMAT, **values}
            is_absent = f"NOT EXISTS (SELECT 1 FROM {self._state_table} WHERE {owner})"
            if self._insert(self._state_table, row, f"FROM (SELECT 1) AS one WHERE {is_absent}"):
                return True
        changes = f"{self._equal(values, ', ')}, runs = runs + 1, format_version = {FORMAT}"
        update = f"UPDATE {self._state_table} SET {changes}"
        return bool(self._session.execute(f"{update} WHERE {owner} AND version = {state.version}"))

    def _insert(self, table: str, row: Record, condition: str = "") -> int:
        values = ", ".join(map(self._literal, row.values()))
        return self._session.execute(
            f"INSERT INTO {table} ({listed(row)}) SELECT {values} {condition}"
        )

    def _restore_runs(self) -> None:
        """Create the table of runs if it is missing. It is only a log, so users may drop it."""
        if not self._session.has_table(self._runs_name):
            self.create()

    def _add_load(self, state: State, row: Record, kept: int) -> None:
        self._restore_runs()
        own_loads = f"{self._runs_table} WHERE {self._equal(state.row_key)} AND run > 0"
        ((number,),) = self._session.query(f"SELECT coalesce(max(run), 0) + 1 FROM {own_loads}")
        self._insert(self._runs_table, row | {"run": number})
        if number > kept:
            self._session.execute(f"DELETE FROM {own_loads} AND run <= {number - kept}")

    def _add_verify(self, state: State, row: Record, kept: int) -> None:
        # This never creates the table of runs, since a load may be creating it at the same time.
        if not self._session.has_table(self._runs_name):
            return
        owner = self._equal(state.row_key)
        own_verifies = f"{self._runs_table} WHERE {owner} AND run < 0"
        ((lowest,),) = self._session.query(f"SELECT coalesce(min(run), 0) FROM {own_verifies}")
        number = lowest - 1
        if_state_exists = f"FROM {self._state_table} WHERE {owner}"
        self._insert(self._runs_table, row | {"run": number}, if_state_exists)
        if -number > kept:
            self._session.execute(f"DELETE FROM {own_verifies} AND run >= {number + kept}")

    def _rewrite_runs(self, state: State, rewrite: Callable[[Record], Record]) -> None:
        if not self._session.has_table(self._runs_name):
            return
        owner = self._equal(state.row_key)
        for row in self._select(RUN_COLUMNS, f"FROM {self._runs_table} WHERE {owner}"):
            values = rewrite(row)
            if row | values != row:
                self._session.execute(
                    f"UPDATE {self._runs_table} SET {self._equal(values, ', ')}"
                    f" WHERE {owner} AND run = {row['run']}"
                )

    # Many unchanged tables at once

    def save_unchanged(self, runs: Sequence[tuple[State, TableLoad]], read_at: datetime) -> None:
        """Do what `save` does for each of the runs, in a few statements in all.

        The caller holds the tables' locks, so the versions need no check.
        """
        states = [state for state, _ in runs]
        owners = self._any_of_states(states)
        self._update_states(states, owners, read_at)
        logged = [state for state in states if state.details and state.details.tracker.reads_log]
        for start in range(0, len(logged), _MOST_CASES):
            self._update_positions(logged[start : start + _MOST_CASES])
        self._restore_runs()
        numbers = self._insert_runs(runs, owners)
        self._prune_runs(states, numbers)

    def _update_states(self, states: Sequence[State], owners: str, read_at: datetime) -> None:
        by_read_at: dict[str | None, list[State]] = {}
        for state in states:
            old_read_at = state.details.read_at if state.details else None
            by_read_at.setdefault(old_read_at, []).append(state)
        cases = " ".join(
            f"WHEN {self._any_of_states(group)} THEN {self._read_at(time)}"
            for time, group in by_read_at.items()
        )
        self._session.execute(
            f"UPDATE {self._state_table}"
            f" SET {self._equal(success_values() | {'format_version': FORMAT}, ', ')},"
            f" details = replace(details, CASE {cases} END, {self._read_at(read_at.isoformat())}),"
            f" version = version + 1, runs = runs + 1 WHERE {owners}"
        )

    def _update_positions(self, states: Sequence[State]) -> None:
        """Save the positions of some shards of one table."""

        def by_shard(values: Iterable[str | None]) -> str:
            cases = (
                f"WHEN {self._literal(state.owner)} THEN {self._literal(value)}"
                for state, value in zip(states, values, strict=True)
            )
            return f"CASE pipeline {' '.join(cases)} END"

        positions = by_shard(json.dumps(state.position) for state in states)
        watermarks = by_shard(state.watermark for state in states)
        self._session.execute(
            f"UPDATE {self._state_table} SET {quote('position')} = {positions},"
            f" watermark = {watermarks} WHERE {self._any_of_states(states)}"
        )

    def _insert_runs(self, runs: Sequence[tuple[State, TableLoad]], owners: str) -> list[int]:
        """Record the runs, and return the number that each one got."""
        found = self._session.query(
            f"SELECT {listed(KEY_COLUMNS)}, max(run) FROM {self._runs_table}"
            f" WHERE run > 0 AND ({owners})"
            f" GROUP BY {listed(KEY_COLUMNS)}"
        )
        last_numbers = {tuple(row[:-1]): row[-1] for row in found}
        rows = []
        for state, load in runs:
            number = last_numbers.get(tuple(state.row_key.values()), 0) + 1
            rows.append(load_row(state, load, "sync") | {"run": number})
        values = ", ".join(f"({', '.join(map(self._literal, row.values()))})" for row in rows)
        self._session.execute(f"INSERT INTO {self._runs_table} ({listed(rows[0])}) VALUES {values}")
        return [row["run"] for row in rows]

    def _prune_runs(self, states: Sequence[State], numbers: Sequence[int]) -> None:
        by_cutoff: dict[int, list[State]] = {}
        for state, number in zip(states, numbers, strict=True):
            by_cutoff.setdefault(number - store.runs_kept(state), []).append(state)
        expired = [
            f"(({self._any_of_states(group)}) AND run <= {cutoff})"
            for cutoff, group in by_cutoff.items()
            if cutoff > 0
        ]
        if expired:
            self._session.execute(
                f"DELETE FROM {self._runs_table} WHERE run > 0 AND ({' OR '.join(expired)})"
            )

    def _read_at(self, time: str | None) -> str:
        """Return a SQL literal of the field `read_at`, as it appears in the details' JSON."""
        return self._literal(json.dumps({"read_at": time})[1:-1])

    def _any_of_states(self, states: Sequence[State]) -> str:
        """Return a condition that matches the rows of these states."""
        names: dict[str, list[str]] = {}  # by the condition for the rest of the key
        for state in states:
            key = state.row_key
            column = "pipeline" if state.shard else "table_name"
            name = self._literal(key.pop(column))
            names.setdefault(f"{self._equal(key)} AND {column}", []).append(name)
        return " OR ".join(f"({rest} IN ({', '.join(values)}))" for rest, values in names.items())
