"""`checksum`: digest each key range inside the source, and read the ranges whose digest changed."""

from __future__ import annotations

import base64
import struct
from collections.abc import Callable, Sequence
from dataclasses import asdict
from zlib import crc32

from tidegate.changes import Changes
from tidegate.filters import EVERYTHING, Ranges, in_ranges
from tidegate.job import Job
from tidegate.schema import Column
from tidegate.source import Snapshot, Source
from tidegate.trackers.ranges import even_ranges, identifying

_ENTRY = struct.Struct("<qQ")  # a range's number and digest
_GROWTH = 4  # the table is split anew once it has grown or shrunk this many times


def mark(source: Source, job: Job) -> Callable[[Snapshot], Changes]:
    return lambda snapshot: _read(snapshot, job)


def _digests(snapshot: Snapshot, job: Job, ranges: Ranges, columns: Sequence[Column]) -> dict[int, tuple[int, int]]:
    found = snapshot.summarize(job.flow.table, ranges, snapshot.dialect.digest(columns), EVERYTHING)
    return {number: (count, (digest + count) % 2**64) for number, (count, digest) in found.items()}


def _read(snapshot: Snapshot, job: Job) -> Changes:
    previous, columns = job.position or {}, job.layout.sources
    names = [column.name for column in columns]
    ranges = (
        Ranges(**previous["ranges"] | {"columns": tuple(previous["ranges"]["columns"])})
        if previous.get("ranges")
        else None
    )
    portable = {column.name for column in job.layout.portable(identifying(job))}
    rows, share, reason, now = EVERYTHING, None, "no digests are stored for these columns", {}
    if ranges and not job.restart and portable >= set(ranges.columns) and set(names) >= set(previous["columns"]):
        # Compared over the columns of the last run, so that a new column alone reads nothing.
        now = _digests(snapshot, job, ranges, [column for column in columns if column.name in previous["columns"]])
        before = dict(_ENTRY.iter_unpack(base64.b64decode(previous["digests"])))
        changed = {
            number for number in before.keys() | now.keys() if before.get(number) != now.get(number, (0, None))[1]
        }
        size = sum(count for count, _ in now.values())
        share = sum(now[number][0] for number in changed & now.keys()) / max(size, 1)
        rows, reason = in_ranges(ranges, changed), f"{len(changed):,} of {len(now):,} key ranges changed"
        if names != previous["columns"] or not previous["rows"] / _GROWTH <= size <= previous["rows"] * _GROWTH:
            ranges = None
    else:
        ranges = None
    split_at = previous.get("rows", 0)
    if ranges is None:
        split_at = snapshot.count(job.flow.table)
        ranges = even_ranges(snapshot, job, split_at)
        now = _digests(snapshot, job, ranges, columns)
    packed = b"".join(_ENTRY.pack(number, digest) for number, (_, digest) in sorted(now.items()))
    position = {
        "ranges": asdict(ranges),
        "rows": split_at,
        "columns": names,
        "digests": base64.b64encode(packed).decode(),
    }
    return Changes(rows, reason, position, f"{crc32(packed):08x}", covers=rows, finds_deletes=True, share=share)
