"""Decode a binary COPY into Arrow, so that numbers and times are never printed or parsed.

A row is the number of its values, and then each value after four bytes with its length, or -1 for
NULL. Numbers are big-endian. One column is decoded at a time, over all rows of a chunk.
"""

from __future__ import annotations

import math
import sys
from array import array
from collections.abc import Sequence
from datetime import datetime, timedelta

import pyarrow as pa
import pyarrow.compute as pc

from tidegate.backends.postgres.copy import RowChunk
from tidegate.backends.postgres.cutting import Cutter
from tidegate.model.schema import MOMENTS, Kind, Type
from tidegate.values.typed import moments

_COUNT_BYTES = 2
_LENGTH_BYTES = 4
_INTEGERS = {16: pa.int16(), 32: pa.int32(), 64: pa.int64()}
_FLOATS = {32: pa.float32(), 64: pa.float64()}

_EPOCH = datetime(2000, 1, 1)  # from which PostgreSQL counts days and microseconds
_UNIX_EPOCH = datetime(1970, 1, 1)
_CALENDAR_CYCLE = timedelta(days=146_097)  # 400 years, after which the calendar repeats


def decode(chunk: RowChunk, types: Sequence[Type]) -> pa.RecordBatch:
    """Decode rows whose values were sent as these types. Some are plain text."""
    words = _Words(chunk.data)
    data = pa.py_buffer(chunk.data)
    octets = pa.Array.from_buffers(pa.int8(), data.size, [None, data])
    cutter = Cutter(data, chunk.rows)
    sizes = pa.array(chunk.sizes, pa.int64())
    row_starts = pc.subtract(pc.cumulative_sum(sizes, start=chunk.start), sizes)
    ends = pc.add(row_starts, _COUNT_BYTES)
    arrays = []
    for type in types:
        is_null = pc.less(octets.take(ends), pa.scalar(0, pa.int8()))
        starts = pc.add(ends, _LENGTH_BYTES)
        if type.kind is Kind.TEXT:
            ends = pc.add(starts, pc.max_element_wise(words.at(ends, bits=32), 0))
            bounds = (starts.cast(pa.int32()), ends.cast(pa.int32()))
            arrays.append(cutter.cut(*bounds, is_null, pa.string()))
            continue
        numbers = words.at(starts, _bits(type))
        ends = pc.add(starts, _bits(type) // 8)
        if is_null.true_count:
            numbers = pc.if_else(is_null, None, numbers)
            ends = pc.if_else(is_null, starts, ends)
        arrays.append(_values(numbers, type))
    return pa.record_batch(arrays, [f"c{number}" for number in range(len(arrays))])


class _Words:
    """Reads big-endian numbers at any offsets of a buffer."""

    def __init__(self, data: bytearray) -> None:
        # A read that starts at the very end must still find two whole words.
        data += bytes(16 - len(data) % 8)
        words = array("q")
        words.frombytes(data)
        if sys.byteorder == "little":
            words.byteswap()
        self._words = pa.Array.from_buffers(pa.int64(), len(words), [None, pa.py_buffer(words)])
        self._next_words = self._words.view(pa.uint64())[1:]

    def at(self, offsets: pa.Array, bits: int) -> pa.Array:
        index = pc.shift_right(offsets, 3)
        skipped_bits = pc.shift_left(pc.bit_wise_and(offsets, 7), 3)
        high = pc.shift_left(self._words.take(index), skipped_bits)
        # This shifts in two steps, since Arrow ignores a shift by all 64 bits.
        following = pc.shift_right(self._next_words.take(index), pa.scalar(8, pa.uint64()))
        low = pc.shift_right(following.view(pa.int64()), pc.subtract(56, skipped_bits))
        return pc.shift_right(pc.bit_wise_or(high, low), 64 - bits)


def _bits(type: Type) -> int:
    if type.kind is Kind.BOOL:
        return 8
    if type.kind is Kind.DATE:
        return 32
    if type.kind in MOMENTS or type.size is None:
        return 64
    return type.size


def _values(numbers: pa.Array, type: Type) -> pa.Array:
    if type.kind is Kind.BOOL:
        return numbers.cast(pa.bool_())
    if type.kind in MOMENTS:
        return _moments(numbers, type.kind)
    integers = numbers.cast(_INTEGERS[_bits(type)])
    if type.kind is Kind.INT:
        return integers
    floats = integers.view(_FLOATS[_bits(type)])
    # PostgreSQL prints every NaN alike, whatever its sign.
    return pc.if_else(pc.is_nan(floats), pa.scalar(math.nan, floats.type), floats)


def _unit(kind: Kind) -> timedelta:
    if kind is Kind.DATE:
        return timedelta(days=1)
    return timedelta(microseconds=1)


def _moments(numbers: pa.Array, kind: Kind) -> pa.Array:
    unit = _unit(kind)
    is_early = pc.less(numbers, (datetime.min - _EPOCH) // unit)
    is_late = pc.greater(numbers, (datetime.max - _EPOCH) // unit)
    is_rare = pc.or_(is_early, is_late)
    texts = pa.nulls(len(numbers), pa.string())
    if is_rare.true_count:
        rare = numbers.filter(is_rare).unique()
        rare_texts = pa.array([_text(number, kind) for number in rare.to_pylist()], pa.string())
        texts = rare_texts.take(pc.index_in(numbers, rare))
        numbers = pc.if_else(is_rare, None, numbers)
    since_1970 = pc.add(numbers, (_EPOCH - _UNIX_EPOCH) // unit)
    if kind is Kind.DATE:
        return moments(since_1970.cast(pa.int32()).view(pa.date32()), texts)
    zone = "UTC" if kind is Kind.TIMESTAMPTZ else None
    return moments(since_1970.view(pa.timestamp("us", zone)), texts)


def _text(number: int, kind: Kind) -> str:
    """Print a date or time that lies outside Python's years, as PostgreSQL does."""
    infinity = 2 ** (_bits(Type(kind)) - 1) - 1
    if number == infinity:
        return "infinity"
    if number == -infinity - 1:
        return "-infinity"
    cycles, rest = divmod(number, _CALENDAR_CYCLE // _unit(kind))
    moment = _EPOCH + rest * _unit(kind)
    year = moment.year + 400 * cycles
    era = ""
    if year < 1:
        year = 1 - year
        era = " BC"
    day = f"{year:04}-{moment:%m-%d}"
    if kind is Kind.DATE:
        return day + era
    clock = f"{moment:%H:%M:%S.%f}".rstrip("0").rstrip(".")
    offset = "+00" if kind is Kind.TIMESTAMPTZ else ""
    return f"{day} {clock}{offset}{era}"
