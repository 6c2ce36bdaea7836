"""Print results for people to read, on stdout."""

from __future__ import annotations

import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeVar

from tidegate.cli.grid import print_table
from tidegate.cli.problems import once_each, print_findings
from tidegate.cli.terminal import printable, say
from tidegate.model.results import (
    Examination,
    Result,
    Run,
    Status,
    TableErasure,
    TableLoad,
    TableOutcome,
    TablePlan,
    TablePreparation,
    TableStatus,
    TableVerification,
)
from tidegate.model.wording import counted
from tidegate.traits.trackers import TRACKERS, position_text

T = TypeVar("T", bound=TableOutcome)

# Each result's columns, and those that a narrow terminal can do without.
_COLUMNS: dict[type[TableOutcome], tuple[str, str]] = {
    TableLoad: (
        "table status track load read inserted updated deleted audited position seconds",
        "position seconds audited track load",
    ),
    TableErasure: ("table status erased quarantined", "quarantined"),
    TablePlan: ("table track mode load changed reason", "mode"),
    TableVerification: (
        "table status source_rows target_rows missing extra different pending",
        "target_rows source_rows",
    ),
    TableStatus: (
        "pipeline table status position lag_seconds proved_at last_success last_failure",
        "last_failure pipeline last_success position proved_at",
    ),
}
_MANY = 10  # among more tables, those with nothing to report are only counted
_SEVERITY = ("failed", "drift", "stale")  # these statuses are listed first


def print_document(text: str) -> None:
    """Print a document in UTF-8, as its format requires, whatever the locale."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    print(text, end="", flush=True)


def _is_worth_listing(table: TableOutcome) -> bool:
    if isinstance(table, TableLoad) and table.status == "ok":
        return bool(table.inserted or table.updated or table.deleted or table.schema_changes)
    if isinstance(table, TableErasure):
        return True
    if isinstance(table, TablePlan) and table.status == "ok":
        return table.load != "none" or bool(table.schema_changes)
    if isinstance(table, TableVerification) and table.status == "ok":
        return bool(table.extra or table.pending)
    return table.error_code != "interrupted" or isinstance(table, TableStatus)


def _print_tables(tables: Sequence[TableOutcome]) -> None:
    names, lesser = map(str.split, _COLUMNS[type(tables[0])])
    tables = sorted(tables, key=_urgency)
    listed = [table for table in tables if _is_worth_listing(table) or len(tables) <= _MANY]
    rows = [row for table in listed for row in (table, *_shards_to_list(table))]
    if rows:
        print_table(names, [[_value(row, name) for name in names] for row in rows], lesser)
    details = ((part.label, line) for part in _parts(tables) for line in _details(part))
    for line in once_each(details):
        say(line)
    if any(_can_be_repaired(table) for table in tables):
        say("To mend it, run verify --repair.")
    if all(isinstance(table, TableErasure) and not table.applied for table in tables):
        say("These rows were only counted. To remove them, add --apply.")
    if len(tables) > 1:
        say(_totals(tables, len(tables) - len(listed)), "bold")


def _parts(tables: Sequence[T]) -> list[T]:
    """Return the shards of each table that has some, and otherwise the table."""
    return [part for table in tables for part in table.shards or [table]]


def _shards_to_list(table: TableOutcome) -> list[TableOutcome]:
    """A table's line has the sums. Of many shards, only those in trouble get a line too."""
    shards = sorted(table.shards or [], key=_urgency)
    if len(shards) <= _MANY:
        return shards
    return [shard for shard in shards if shard.status in _SEVERITY]


def _urgency(table: TableOutcome) -> int:
    if table.status in _SEVERITY:
        return _SEVERITY.index(table.status)
    return len(_SEVERITY)


def _value(table: TableOutcome, column: str) -> object:
    if column == "table":
        return (
            f"{table.table} ({counted(len(table.shards), 'shard')})"
            if table.shards
            else table.label
        )
    if column == "position" and isinstance(table, TableLoad | TableStatus):
        return position_text(table.track, table.watermark)
    return getattr(table, column)


def _can_be_repaired(table: TableOutcome) -> bool:
    """Tell whether a repair would help. Only a sync can add a missing table or column."""
    if not isinstance(table, TableVerification) or table.status != "drift":
        return False
    return all(cause.code != "not_loaded" for cause in table.causes)


def _totals(tables: Sequence[TableOutcome], unlisted: int) -> str:
    statuses = Counter(
        "interrupted" if table.error_code == "interrupted" else table.status for table in tables
    )
    counts = ", ".join(f"{count:,} {status}" for status, count in statuses.items())
    summary = f"{counted(len(tables), 'table')}: {counts}."
    if loads := [table for table in tables if isinstance(table, TableLoad)]:
        summary += f" Rows: {_changes(loads)}."
    if unlisted:
        summary += f" Not listed: {unlisted:,} with nothing to report; --json has them all."
    return summary


def _changes(loads: Sequence[TableLoad]) -> str:
    kinds = ("inserted", "updated", "deleted")
    return ", ".join(f"{sum(getattr(load, kind) for load in loads):,} {kind}" for kind in kinds)


def _details(table: TableOutcome) -> list[str]:
    """Return the lines that are printed about a table below the grid."""
    if isinstance(table, TableVerification):
        return _verification_details(table)
    if isinstance(table, TableStatus):
        return _status_details(table)
    lines = []
    if isinstance(table, TableLoad | TablePlan):
        lines = [change.message for change in table.schema_changes]
    if isinstance(table, TableLoad) and table.load == "full":
        is_always_full = table.track and TRACKERS[table.track].reads_all_rows
        is_first_load = str(table.reason).endswith("first load")
        if not (is_always_full or is_first_load):
            lines.append(f"a full load ({table.reason})")
    if isinstance(table, TablePlan) and table.audit and table.load != "full":
        lines.append(f"audit: {table.audit}")
    return lines


def _verification_details(table: TableVerification) -> list[str]:
    keys = [
        "(" + ", ".join(f"{name}={value}" for name, value in key.items()) + ")"
        for key in table.sample[:5]
    ]
    lines = []
    if keys:
        prefix = "mended, " if table.status == "repaired" else ""
        lines.append(f"{prefix}for example {' '.join(keys)}")
    if table.status == "repaired":  # the causes describe a difference that is gone
        return lines
    if table.columns:
        lines.append(f"columns that differ: {', '.join(table.columns)}")
    return lines + [cause.message for cause in table.causes]


def _status_details(table: TableStatus) -> list[str]:
    if table.status == "loading":
        return [
            "its first load is running or was cut short; the same sync command carries on with it"
        ]
    if not table.stale:
        return []
    if table.last_success:
        return ["no sync has succeeded within --max-age"]
    return ["no sync has ever succeeded"]


def _terminated(statement: str) -> str:
    """End a statement so that the database's client reads it whole.

    MySQL's client would cut a trigger's body at its first semicolon. A handler marks such a
    trigger, since only MySQL's scripts declare handlers.
    """
    if statement.startswith("CREATE TRIGGER `") and " HANDLER FOR " in statement:
        return f"DELIMITER //\n{statement}//\nDELIMITER ;\n"
    return f"{statement};\n"


def _print_script(tables: Sequence[TablePreparation]) -> None:
    """Print the SQL with all other text as comments, so that it can be piped to the database."""
    parts = [_script_of(table) for table in tables if table.sql or not table.error]
    # Several entries of a pipeline file may need the same of one source table.
    print("".join(dict.fromkeys(parts)), end="", flush=True)


def _script_of(table: TablePreparation) -> str:
    if table.applied:
        state = "applied"
    elif table.sql:
        state = "to run, by hand or with --apply"
    else:
        state = "nothing to do"
    heading = printable(f"-- {table.label} ({table.track}): {state}")
    return f"{heading}\n{''.join(map(_terminated, table.sql))}"


def print_forgotten(tables: Sequence[TableStatus]) -> None:
    for table in tables:
        say(
            f"Forgot {table.label} (pipeline {table.pipeline}): its position and runs are removed."
            " Its rows stay in the target, and a new sync into them needs --adopt or"
            " --full-refresh."
        )
        if table.released:
            say(f"  The source no longer keeps changes for it, as {table.released}.")


def print_result(result: Result[Any]) -> None:
    if isinstance(result, Examination):
        print_findings(result)
    elif isinstance(result, Status) and result.prometheus:
        return
    elif result.tables and getattr(result.tables[0], "forgotten", False):
        print_forgotten(_parts(result.tables))
    elif result.tables and isinstance(result.tables[0], TablePreparation):
        _print_script(result.tables)
    elif any(
        part.status != "failed" or isinstance(part, TableStatus) for part in _parts(result.tables)
    ):
        _print_tables(result.tables)
    elif not result.tables and not result.error:
        say("No table has been loaded into this target.")
    checks = [
        table.verify for table in result.tables if isinstance(table, TableLoad) and table.verify
    ]
    if checks:
        print()
        _print_tables(checks)
    for table in _parts(result.tables):
        if isinstance(table, TableStatus) and table.history is not None:
            _print_history(table)


def _print_history(table: TableStatus) -> None:
    print("\n" + printable(f"{table.label} ({table.pipeline}):"), end=" ")
    if not table.history:
        print("no run is recorded.", flush=True)
        return
    print("the newest run first")
    names = (
        "started_at",
        "command",
        "status",
        "load",
        "read",
        "inserted",
        "updated",
        "deleted",
        "seconds",
    )
    rows = [[*(getattr(run, name) for name in names), _notes(run)] for run in table.history]
    print_table([*names, "notes"], rows, lesser=("seconds", "load", "read"))


def _notes(run: Run) -> str:
    notes = [*filter(None, [run.error]), *(change.message for change in run.schema_changes)]
    if (check := run.verify) and not check.error:
        notes.append(
            f"verify {check.status}: {check.missing:,} missing, {check.extra:,} extra,"
            f" {check.different:,} different"
        )
    return "; ".join([*notes, *(warning.code for warning in run.warnings)])


def print_round(result: Result[TableLoad]) -> None:
    """Print a line for each table that a round of `--follow` changed."""
    for table in _parts(result.tables):
        if table.status == "ok" and _is_worth_listing(table):
            summary = "; ".join([_changes([table]), *_details(table)])
            say(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {table.label}: {summary}")
