"""Cut many values out of one buffer at once, so that none becomes a Python object."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc


def int32(number: int) -> pa.Scalar:
    """A plain `int` would turn a 32-bit array into a 64-bit one."""
    return pa.scalar(number, pa.int32())


def indices(size: int) -> pa.Array:
    return pc.cumulative_sum(pa.repeat(int32(1), size), start=int32(-1))


class Cutter:
    """Cuts one value out of each of the `size` rows in a buffer."""

    def __init__(self, data: pa.Buffer, size: int) -> None:
        self._data = data
        halves = indices(2 * size)
        is_end = pc.bit_wise_and(halves, int32(1))
        row = pc.shift_right(halves, int32(1))
        self._interleaved = pc.add(row, pc.multiply(is_end, int32(size)))
        self._evens = pc.shift_left(halves[:size], int32(1))

    def cut(
        self, starts: pa.Array, ends: pa.Array, is_null: pa.Array, type: pa.DataType
    ) -> pa.Array:
        """Return the bytes between the 32-bit offsets, as text or binary values."""
        # The buffer is cut at each value's start and end. Every second piece is then a value.
        offsets = pa.concat_arrays([starts, ends]).take(self._interleaved)
        buffers = [None, offsets.buffers()[1], self._data]
        pieces = pa.Array.from_buffers(type, len(offsets) - 1, buffers)
        return pieces.take(pc.if_else(is_null, pa.scalar(None, pa.int32()), self._evens))
