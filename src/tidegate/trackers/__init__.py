"""Ways of finding changes.

A tracker is a function that takes its mark and returns the function that reads. The mark must be taken before the
snapshot opens: a commit in between is then read twice, where in the other order it would be lost for ever.
"""

from __future__ import annotations

from collections.abc import Callable

from tidegate.changes import Changes
from tidegate.job import Job
from tidegate.source import Snapshot, Source
from tidegate.trackers import checksum, cursor, full, function, xmin

Read = Callable[[Snapshot], Changes]
Tracker = Callable[[Source, Job], Read]

_TRACKERS: dict[str, Tracker] = {"cursor": cursor.mark, "xmin": xmin.mark, "checksum": checksum.mark, "full": full.mark}


def mark(source: Source, job: Job) -> Read:
    function.require_fresh(job)
    return (function.mark if job.flow.fetch and job.flow.track == "cursor" else _TRACKERS[job.flow.track])(source, job)
