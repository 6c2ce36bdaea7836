"""Columns that travel in Arrow's own types instead of as text, where both ends can do that.

Integers, floats and booleans are plain arrays. A date or a timestamp is a struct of two fields, of
which at least one is NULL:

    typed   the value, if its year is from 1 to 9999
    text    any other value, such as `infinity`, in its text form
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tidegate.model.schema import MOMENTS, Kind, Type

if TYPE_CHECKING:
    import pyarrow as pa


def needs_no_text(source: Type, target: Type) -> bool:
    """Whether a plain cast to the target's type gives the same value as parsing the text."""
    if source.kind is Kind.FLOAT:  # a wider float would show more digits
        return source == target
    has_arrow_type = source.kind in (Kind.INT, Kind.BOOL, *MOMENTS)
    return has_arrow_type and source.kind is target.kind and target.holds(source)


def moments(typed: pa.Array, text: pa.Array) -> pa.Array:
    import pyarrow as pa

    return pa.StructArray.from_arrays([typed, text], ["typed", "text"])


def flattened(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Give each field of a date or timestamp a column of its own, named as in `c3.text`."""
    import pyarrow as pa

    (flat,) = pa.Table.from_batches([batch]).flatten().to_batches()
    return flat


def is_moment(type: pa.DataType) -> bool:
    import pyarrow as pa

    return bool(pa.types.is_struct(type))


def is_typed(type: pa.DataType) -> bool:
    from pyarrow import types

    is_number = types.is_integer(type) or types.is_floating(type)
    return bool(is_number or types.is_boolean(type) or is_moment(type))
