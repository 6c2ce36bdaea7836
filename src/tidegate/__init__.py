"""Incremental data loading that loses no row.

    result = tidegate.sync("postgresql://app@db/shop", "shop.duckdb", tables=["orders"], cursor="updated_at")

Each function is the twin of a command, and takes its options by the same names: `--full-refresh` is
`full_refresh=True`. What `__all__` lists is public; every submodule is private.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable
from typing import Any

from tidegate.call import Call as _Call
from tidegate.errors import BusyError, Error, LoadError, UsageError
from tidegate.progress import Progress as _Progress
from tidegate.results import (
    Examination,
    Finding,
    Notice,
    Result,
    SchemaChange,
    TableExamination,
    TableLoad,
    TablePlan,
    TablePreparation,
    TableStatus,
    TableVerification,
)

__version__ = "0.1.0"
__all__ = [
    "BusyError",
    "Error",
    "Examination",
    "Finding",
    "LoadError",
    "Notice",
    "Result",
    "SchemaChange",
    "TableExamination",
    "TableLoad",
    "TablePlan",
    "TablePreparation",
    "TableStatus",
    "TableVerification",
    "UsageError",
    "backfill",
    "doctor",
    "plan",
    "prepare",
    "reset",
    "status",
    "sync",
    "verify",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())

_Address = str | os.PathLike[str] | None  # None: from the pipeline file
_Source = _Address | Callable[..., Any]
_Tables = str | Iterable[str] | None


def _logged(result: Result[TableLoad]) -> Result[TableLoad]:
    for table in result.tables:
        for warning in table.warnings:
            logging.getLogger(__name__).warning("%s: %s", table.table, warning.message)
    return result


def sync(source: _Source = None, target: _Address = None, tables: _Tables = None, **options: Any) -> Result[TableLoad]:
    """Load what changed. The first run loads everything.

    If a table fails, the others are still loaded, and then an `Error` is raised that carries the result.
    """
    from tidegate.commands.sync import sync

    return _logged(sync(_Call(source, target, tables, options), _Progress()))


def plan(source: _Source = None, target: _Address = None, tables: _Tables = None, **options: Any) -> Result[TablePlan]:
    """Say what `sync` would do with these options, and why. Writes nothing."""
    from tidegate.commands.plan import plan

    return plan(_Call(source, target, tables, options), _Progress())


def verify(
    source: _Source = None, target: _Address = None, tables: _Tables = None, **options: Any
) -> Result[TableVerification]:
    """Compare loaded tables with their source; `repair=True` mends them. Drift is a status, not an exception."""
    from tidegate.commands.verify import verify

    return verify(_Call(source, target, tables, options), _Progress())


def backfill(
    source: _Source = None, target: _Address = None, tables: _Tables = None, **options: Any
) -> Result[TableLoad]:
    """Load the range from `from_` up to `to` again, of the cursor or of the column `by`."""
    from tidegate.commands.backfill import backfill

    return _logged(backfill(_Call(source, target, tables, options), _Progress()))


def status(target: _Address = None, tables: _Tables = None, **options: Any) -> Result[TableStatus]:
    """Each table's watermark, last success and last failure."""
    from tidegate.commands.status import status

    return status(_Call(None, target, tables, options), _Progress())


def reset(target: _Address = None, tables: _Tables = None, **options: Any) -> Result[TableStatus]:
    """Set the watermark `to` a value, clear it, or `forget` the table. Touches no data."""
    from tidegate.commands.status import reset

    return reset(_Call(None, target, tables, options), _Progress())


def prepare(source: _Address = None, tables: _Tables = None, **options: Any) -> Result[TablePreparation]:
    """The SQL that readies the source for a tracker, or with `undo=True` removes it. Only `apply=True` runs it."""
    from tidegate.commands.prepare import prepare

    return prepare(_Call(source, None, tables, options), _Progress())


def doctor(source: _Address = None, target: _Address = None, tables: _Tables = None, **options: Any) -> Examination:
    """Find what could lose rows or slow a load. A risk is a status, not an exception. Writes nothing."""
    from tidegate.commands.doctor import doctor

    return doctor(_Call(source, target, tables, options), _Progress())
