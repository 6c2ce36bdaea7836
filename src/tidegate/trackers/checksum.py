"""`checksum`: digest each key range inside the source, and read the ranges whose digest changed."""

from __future__ import annotations

import base64
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from zlib import crc32

from tidegate.changes import Changes, Position
from tidegate.filters import EVERYTHING, NOTHING, Ranges, in_ranges
from tidegate.job import Job
from tidegate.schema import Column
from tidegate.source import Snapshot, Source
from tidegate.trackers.ranges import even_ranges, hashed_ranges, is_shared, still_splits

_ENTRY = struct.Struct("<qQ")  # a range's number and digest
_GROWTH = 4  # the table is split anew once it has grown or shrunk this many times


def mark(source: Source, job: Job) -> Callable[[Snapshot], Changes]:
    return lambda snapshot: _read(snapshot, job)


def _digests(snapshot: Snapshot, job: Job, ranges: Ranges, columns: Sequence[Column]) -> dict[int, tuple[int, int]]:
    found = snapshot.summarize(job.flow.table, ranges, snapshot.dialect.digest(columns), EVERYTHING)
    return {number: (count, (digest + count) % 2**64) for number, (count, digest) in found.items()}


def _stored_ranges(snapshot: Snapshot, job: Job, position: Position) -> Ranges | None:
    """The split that the stored digests belong to, if they can still be compared."""
    if "digests" not in position or not {column.name for column in job.layout.reads} >= set(position["columns"]):
        return None
    ranges = Ranges(**position["ranges"] | {"columns": tuple(position["ranges"]["columns"])})
    if ranges.shift is None:
        ranges = hashed_ranges(snapshot, job, ranges.columns, ranges.bits)
    return ranges if still_splits(job, ranges) else None


def _compare(
    snapshot: Snapshot, job: Job, ranges: Ranges, position: Position
) -> tuple[dict[int, tuple[int, int]], set[int]]:
    """Each range's count and digest, and those that changed.

    Compared over the columns of the last run, so that a new column alone reads nothing.
    """
    now = _digests(snapshot, job, ranges, [one for one in job.layout.reads if one.name in position["columns"]])
    before = _unpack(position["digests"])
    return now, {number for number in before.keys() | now if before.get(number) != now.get(number, (0, None))[1]}


def _pack(digests: Mapping[int, int]) -> str:
    return base64.b64encode(b"".join(_ENTRY.pack(*entry) for entry in sorted(digests.items()))).decode()


def _unpack(text: str) -> dict[int, int]:
    return dict(_ENTRY.iter_unpack(base64.b64decode(text)))


def _read(snapshot: Snapshot, job: Job) -> Changes:
    previous, columns = job.position or {}, job.layout.reads
    names = [column.name for column in columns]
    ranges = None if job.restart else _stored_ranges(snapshot, job, previous)
    changes = Changes(EVERYTHING, "no digests are stored for these columns", gap=True)
    if ranges:
        now, changed = _compare(snapshot, job, ranges, previous)
        size, rows = sum(count for count, _ in now.values()), in_ranges(ranges, changed)
        covers = rows if is_shared(job, ranges) else NOTHING
        changes = Changes(
            rows,
            f"{len(changed):,} of {len(now.keys() | changed):,} key ranges changed",
            covers=covers,
            finds_deletes=covers == rows,
            share=sum(now[number][0] for number in changed & now.keys()) / max(size, 1),
        )
        if names != previous["columns"] or not previous["rows"] / _GROWTH <= size <= previous["rows"] * _GROWTH:
            ranges = None
    split_at = previous.get("rows", 0)
    if ranges is None:
        split_at = snapshot.count(job.flow.table)
        ranges = even_ranges(snapshot, job, split_at)
        now = _digests(snapshot, job, ranges, columns)
    packed = _pack({number: digest for number, (_, digest) in now.items()})
    position = {"ranges": asdict(ranges), "rows": split_at, "columns": names, "digests": packed}
    return replace(changes, position=position, watermark=f"{crc32(packed.encode()):08x}")


def unsettled(snapshot: Snapshot, job: Job, position: Position) -> Position:
    """`position` after a load that was no sync, which may take the target ahead of the stored digests.

    Were the source then changed back, they would hide it. So each range that differs now is due in any case.
    """
    ranges = _stored_ranges(snapshot, job, position)
    if ranges is None:
        return {}
    _, changed = _compare(snapshot, job, ranges, position)
    return position | {"digests": _pack(_unpack(position["digests"]) | dict.fromkeys(changed, 0))}
