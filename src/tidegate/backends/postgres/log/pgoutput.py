"""Parse the messages of `pgoutput`, protocol version 1.

Rows are parsed one column at a time over many messages, so no value becomes a Python object.
"""

from __future__ import annotations

import json
import struct
from array import array
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from tidegate.backends.postgres.cutting import Cutter, indices, int32
from tidegate.model.changes import DELETE, MOVED, UPSERT

BEFORE = "b"  # a row as it was before the update that follows it, which is then MOVED
HEAD = ("lsn", "time", "kind", "unchanged")


class RelationMessage(Struct, frozen=True):
    """A table's columns as they were when its next rows were written."""

    names: tuple[str, ...]
    identity: frozenset[str]  # an old row has only these


def relation(message: bytes) -> RelationMessage:
    at = message.index(0, message.index(0, 5) + 1) + 4
    names = []
    identity = set()
    while at < len(message):
        end = message.index(0, at + 1)
        names.append(message[at + 1 : end].decode())
        if message[at] & 1:
            identity.add(names[-1])
        at = end + 9
    return RelationMessage(tuple(names), frozenset(identity))


def truncated(message: bytes) -> list[bytes]:
    return [message[at : at + 4] for at in range(6, len(message), 4)]


def begin(message: bytes) -> tuple[int, int, int]:
    """Return a transaction's commit LSN, its commit time in microseconds since 1970, and its id."""
    lsn, since_2000, xid = struct.unpack_from(">QqI", message, 1)
    return lsn, since_2000 + 946_684_800_000_000, xid


def _is(octets: pa.Array, letter: str) -> pa.Array:
    return pc.equal(octets, pa.scalar(ord(letter), pa.uint8()))


class _Tuples(Struct, frozen=True):
    values: list[pa.Array]
    unchanged: list[pa.Array]
    ends: pa.Array


def _tuples(octets: pa.Array, at: pa.Array, width: int, longest: int, is_binary: bool) -> _Tuples:
    """Parse one tuple at each of the offsets `at`.

    Each value is `n` for NULL, `u` for unchanged, or `t` with four bytes of length and the text.
    A binary value has `b` instead. It keeps its length in front, since COPY needs that too.
    """
    cutter = Cutter(octets.buffers()[1], len(at))
    length_offsets = [int32(place) for place in range(5 - (longest.bit_length() + 7) // 8, 5)]
    marker_bytes, length_bytes, header_bytes, byte_bits = map(int32, (1, 4, 5, 8))
    value_type = pa.binary() if is_binary else pa.string()
    values = []
    unchanged = []
    for _ in range(width):
        marker = octets.take(at)
        length = octets.take(pc.add(at, length_offsets[0])).cast(pa.int32())
        for place in length_offsets[1:]:
            length = pc.add(pc.shift_left(length, byte_bits), octets.take(pc.add(at, place)))
        is_unchanged = _is(marker, "u")
        is_absent = pc.or_(_is(marker, "n"), is_unchanged)
        starts = pc.add(at, marker_bytes)
        at = pc.if_else(is_absent, starts, pc.add(pc.add(at, header_bytes), length))
        if not is_binary:
            starts = pc.if_else(is_absent, starts, pc.add(starts, length_bytes))
        values.append(cutter.cut(starts, at, is_absent, value_type))
        unchanged.append(is_unchanged)
    return _Tuples(values, unchanged, at)


def _unchanged_names(masks: Sequence[pa.Array], names: Sequence[str], size: int) -> pa.Array:
    parts = [
        pc.if_else(mask, json.dumps(name) + ",", "")
        for mask, name in zip(masks, names, strict=True)
        if mask.true_count
    ]
    if not parts:
        return pa.nulls(size, pa.string())
    joined = pc.utf8_rtrim(pc.binary_join_element_wise(*parts, ""), ",")
    return pc.if_else(pc.equal(joined, ""), None, pc.binary_join_element_wise("[", joined, "]", ""))


def rows(
    messages: list[bytes],
    lsns: array[int],
    times: array[int],
    shape: RelationMessage,
    is_binary: bool,
) -> pa.RecordBatch:
    """Parse inserts, updates and deletes into the columns of `HEAD`, then those of `shape`."""
    size = len(messages)
    longest = max(map(len, messages))
    # A length is read after every marker, even if none follows, so the buffer needs padding.
    _, offsets, data = pa.array([*messages, bytes(8)], pa.binary()).buffers()
    octets = pa.Array.from_buffers(pa.uint8(), data.size, [None, data])
    starts = pa.Array.from_buffers(pa.int32(), size, [None, offsets])
    letter = octets.take(starts)
    has_two_tuples = pc.and_not(_is(letter, "U"), _is(octets.take(pc.add(starts, int32(5))), "N"))
    first = _tuples(octets, pc.add(starts, int32(8)), len(shape.names), longest, is_binary)
    kinds = pc.if_else(has_two_tuples, BEFORE, pc.if_else(_is(letter, "D"), DELETE, UPSERT))
    stamps = [
        pa.Array.from_buffers(pa.int64(), size, [None, pa.py_buffer(numbers)])
        for numbers in (lsns, times)
    ]
    names = [*HEAD, *(f"c{number}" for number in range(len(shape.names)))]
    batch = pa.record_batch(
        [*stamps, kinds, _unchanged_names(first.unchanged, shape.names, size), *first.values], names
    )
    if not has_two_tuples.true_count:
        return batch

    second = _tuples(
        octets,
        pc.add(first.ends.filter(has_two_tuples), int32(3)),
        len(shape.names),
        longest,
        is_binary,
    )
    values = second.values
    unchanged = second.unchanged
    for number in (number for number, mask in enumerate(second.unchanged) if mask.true_count):
        old = first.values[number].filter(has_two_tuples)
        values[number] = pc.if_else(unchanged[number], old, values[number])
        unchanged[number] = pc.and_(unchanged[number], pc.is_null(old))
    count = has_two_tuples.true_count
    places = indices(size)
    head = [
        *(stamp.filter(has_two_tuples) for stamp in stamps),
        pa.repeat(MOVED, count),
        _unchanged_names(unchanged, shape.names, count),
    ]
    new_rows = pa.record_batch([*head, *values], names)
    both = pa.Table.from_batches([batch, new_rows]).combine_chunks().to_batches()[0]
    return both.take(pc.sort_indices(pa.concat_arrays([places, places.filter(has_two_tuples)])))
