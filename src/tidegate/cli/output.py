"""Results as people read them: a short table on stdout, and warnings and errors on stderr."""

from __future__ import annotations

import re
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tidegate.results import (
    Examination,
    Result,
    Run,
    Status,
    TableLoad,
    TableOutcome,
    TablePlan,
    TablePreparation,
    TableStatus,
    TableVerification,
)

_COLUMNS: dict[type[TableOutcome], tuple[str, ...]] = {
    TableLoad: ("table", "status", "track", "load", "read", "inserted", "updated", "deleted", "watermark", "seconds"),
    TablePlan: ("table", "track", "mode", "load", "changed", "reason"),
    TableVerification: ("table", "status", "source_rows", "target_rows", "missing", "extra", "different", "pending"),
    TableStatus: ("pipeline", "table", "status", "watermark", "lag_seconds", "last_success", "last_failure"),
}


def printable(text: str) -> str:
    """Names and values come from the source, and must not steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def complain(text: str) -> None:
    print(printable(text), file=sys.stderr)


def print_document(text: str) -> None:
    """In UTF-8, as its format demands, whatever the locale."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    print(text, end="", flush=True)


def _cell(name: str, value: object) -> str:
    if isinstance(value, float):
        return f"{value:.1f}"
    if isinstance(value, str) and name.startswith(("last_", "started_")):
        return value[:19].replace("T", " ") + " UTC"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else printable(str(value))


def print_table(names: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [[name.replace("_", " ") for name in names], *([*map(_cell, names, row)] for row in rows)]
    for number in range(len(names)):
        width = max(len(line[number]) for line in lines)
        is_number = any(isinstance(row[number], int | float) for row in rows)
        for line in lines:
            line[number] = line[number].rjust(width) if is_number else line[number].ljust(width)
    print("\n".join("  ".join(line).rstrip() for line in lines), flush=True)


def _print_tables(tables: Sequence[TableOutcome]) -> None:
    names = _COLUMNS[type(tables[0])]
    print_table(names, [[getattr(table, name) for name in names] for table in tables])
    for table in tables:
        for line in _details(table):
            print(printable(f"{table.table}: {line}"), flush=True)


def _details(table: TableOutcome) -> list[str]:
    if isinstance(table, TableVerification):
        keys = ["(" + ", ".join(f"{name}={value}" for name, value in key.items()) + ")" for key in table.sample[:5]]
        lines = [f"for example {' '.join(keys)}"] if keys else []
        lines += [f"columns that differ: {', '.join(table.columns)}"] if table.columns else []
        lines += [cause.message for cause in table.causes]
        return lines + (["To mend it, run verify --repair."] if table.status == "drift" else [])
    if isinstance(table, TableStatus) and table.stale:
        return ["no sync has succeeded within --max-age" if table.last_success else "no sync has ever succeeded"]
    lines = [change.message for change in table.schema_changes] if isinstance(table, TableLoad | TablePlan) else []
    if isinstance(table, TableLoad) and table.load == "full" and table.track != "full":
        lines += [] if str(table.reason).endswith("first load") else [f"read whole ({table.reason})"]
    return lines


def _print_script(tables: Sequence[TablePreparation]) -> None:
    """All that is not a statement is a comment, so that the output can be piped to the database."""
    for table in tables:
        if table.sql or not table.error:
            state = "applied" if table.applied else "to run, by hand or with --apply" if table.sql else "nothing to do"
            print(printable(f"-- {table.table} ({table.track}): {state}"))
            print("".join(f"{statement};\n" for statement in table.sql), end="", flush=True)


def _print_findings(result: Examination) -> None:
    found = [("source", finding) for finding in result.findings]
    found += [(table.table, finding) for table in result.tables for finding in table.findings]
    for subject, finding in sorted(found, key=lambda entry: entry[1].level != "risk"):
        print(printable(f"{finding.level}: {subject}: {finding.message}"))
        print(printable(f"  fix: {finding.fix}"))
    if all(table.error for table in result.tables):
        return
    risks = sum(finding.level == "risk" for _, finding in found)
    counts = (
        (sum(not table.error for table in result.tables), "table"),
        (risks, "risk"),
        (len(found) - risks, "warning"),
    )
    print("Examined {}: {} of loss, {}.".format(*(f"{n:,} {noun}{'s' * (n != 1)}" for n, noun in counts)), flush=True)


def print_result(result: Result[Any]) -> None:
    if isinstance(result, Examination):
        _print_findings(result)
    elif isinstance(result, Status) and result.prometheus:
        return
    elif result.tables and isinstance(result.tables[0], TablePreparation):
        _print_script(result.tables)
    elif any(table.status != "failed" or isinstance(table, TableStatus) for table in result.tables):
        _print_tables(result.tables)
    elif not result.tables and not result.error:
        print("No table has been loaded into this target.")
    checks = [table.verify for table in result.tables if isinstance(table, TableLoad) and table.verify]
    if checks:
        print()
        _print_tables(checks)
    for table in result.tables:
        if isinstance(table, TableStatus) and table.history is not None:
            _print_history(table)


def _print_history(table: TableStatus) -> None:
    print("\n" + printable(f"{table.table} ({table.pipeline}):"), end=" ")
    if not table.history:
        print("no run is recorded.", flush=True)
        return
    print("the newest run first")
    names = ("started_at", "command", "status", "load", "read", "inserted", "updated", "deleted", "seconds")
    print_table([*names, "notes"], [[*(getattr(run, name) for name in names), _notes(run)] for run in table.history])


def _notes(run: Run) -> str:
    notes = [*filter(None, [run.error]), *(change.message for change in run.schema_changes)]
    if (check := run.verify) and not check.error:
        notes += [
            f"verify {check.status}: {check.missing:,} missing, {check.extra:,} extra, {check.different:,} different"
        ]
    return "; ".join([*notes, *(warning.code for warning in run.warnings)])


def print_round(result: Result[TableLoad]) -> None:
    """A line for each table that a round of `--follow` changed."""
    for table in result.tables:
        if table.inserted or table.updated or table.deleted or table.schema_changes:
            counts = f"{table.inserted:,} inserted, {table.updated:,} updated, {table.deleted:,} deleted"
            said = "; ".join([counts, *_details(table)])
            print(printable(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {table.table}: {said}"), flush=True)


def print_problems(result: Result[Any]) -> None:
    """Each message once, with all the tables that it is about."""
    about: dict[tuple[str, str], list[str]] = defaultdict(list)
    for table in result.tables:
        for warning in table.warnings:
            about["warning", warning.message].append(table.table)
    for table in result.tables:
        if table.error:
            about["error", table.error].append(table.table)
    for (level, message), names in about.items():
        complain(f"{level}: {', '.join(names[:5])}{f' and {len(names) - 5} more' if names[5:] else ''}: {message}")
    if result.error and not any(table.error for table in result.tables):
        complain(f"error: {result.error}")
