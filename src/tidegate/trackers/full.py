"""`full`: read every row, and let the mode apply only the difference."""

from __future__ import annotations

from collections.abc import Callable

from tidegate.changes import Changes
from tidegate.filters import EVERYTHING
from tidegate.planning.job import Job
from tidegate.source import Snapshot, Source


def mark(source: Source, job: Job) -> Callable[[Snapshot], Changes]:
    return lambda snapshot: Changes(EVERYTHING, "every row is read")
