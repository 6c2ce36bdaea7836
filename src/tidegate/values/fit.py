"""Convert values from one type to another, and raise if a value would change."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any, Protocol

import pyarrow as pa

from tidegate.model.schema import MOMENTS, NUMBERS, Column, Kind, Type
from tidegate.values import NEEDS_TEXT, RequiredWidth, ValueDoesNotFit, text, typed

_DAY = r"(\d{4,7}-\d\d-\d\d)"
_CLOCK = r"\d\d:\d\d:\d\d"
_BOOLEANS = {"t": "t", "true": "t", "1": "t", "f": "f", "false": "f", "0": "f"}


class _DoesNotFit(Exception):
    def __init__(self, value: str, need: RequiredWidth = NEEDS_TEXT) -> None:
        self.value = value
        self.need = need


class TypeLimits(Protocol):
    """What a database's types cannot hold. See the same methods of `Dialect`."""

    def unfit(self, type: Type) -> str | None: ...

    def unaltered(self, column: Column) -> str | None: ...


def fit_batch(
    batch: pa.RecordBatch, sources: Sequence[Column], targets: Sequence[Column], dialect: TypeLimits
) -> pa.RecordBatch:
    """Convert `batch` to the types of the target columns, or raise `ValueDoesNotFit`.

    Columns that need no check cost nothing.
    """
    invalid_values = batch.schema.metadata or {}
    arrays = []
    for values, source, target in zip(batch.columns, sources, targets, strict=True):
        try:
            if source.name.encode() in invalid_values:
                value = invalid_values[source.name.encode()].decode()
                is_number = (
                    source.type.kind is Kind.DECIMAL
                    and source.type.size
                    and text.is_plain_number(value)
                )
                raise _DoesNotFit(value, RequiredWidth() if is_number else NEEDS_TEXT)
            if typed.is_typed(values.type):
                if typed.is_moment(values.type):
                    _reject(values.field("text").drop_null(), dialect.unfit(target.type))
                arrays.append(values)
                continue
            arrays.append(_fit(values, source.type, target.type, dialect))
            if source.native != target.native and (pattern := dialect.unaltered(target)):
                scalars = arrays[-1]
                if target.type.item:
                    _, scalars = _items(scalars)
                _require(scalars, pattern)
        except _DoesNotFit as error:
            raise ValueDoesNotFit(source.name, error.value, target.native, error.need) from None
    return pa.RecordBatch.from_arrays(arrays, names=[f"c{number}" for number in range(len(arrays))])


def fit_value(value: str, source: Type, target: Type) -> str:
    """Convert one value that is known to fit to the text form of the target type."""
    return str(_convert(pa.array([value]), source, target)[0].as_py())


def _fit(values: pa.Array, source: Type, target: Type, dialect: TypeLimits) -> pa.Array:
    if target.item:
        _reject(values, dialect.unfit(target))
        return _fit_items(values, source, target.item, dialect)
    if not target.holds(source):
        values = _convert(values, source, target)
    _reject(values, dialect.unfit(target))
    return values


def _reject(values: pa.Array, pattern: str | None) -> None:
    if pattern and (found := text.first_matching(values, pattern)) is not None:
        raise _DoesNotFit(found)


def _require(values: pa.Array, pattern: str) -> pa.Array:
    if (found := text.first_not_matching(values, f"^(?:{pattern})$")) is not None:
        raise _DoesNotFit(found)
    return values


def _convert_each(values: pa.Array, convert: Callable[[str], str | None]) -> pa.Array:
    """Convert value by value. `convert` returns None for a value that does not fit.

    This is slow, and meant for conversions that only a `type` option or an adopted table needs.
    """

    def checked(value: str) -> str:
        try:
            converted = convert(value)
        except (ValueError, InvalidOperation, OverflowError):
            converted = None
        if converted is None:
            raise _DoesNotFit(value)
        return converted

    return text.mapped(values, checked)


def _items(values: pa.Array) -> tuple[list[list[Any] | None], pa.Array]:
    """Parse each value as a list. Return the lists, and the items of all of them."""
    try:
        lists = [None if value is None else text.parse_list(value) for value in values.to_pylist()]
    except ValueError as problem:
        raise _DoesNotFit(str(problem.args[0])) from None
    flat = [item for items in lists if items for item in text.flatten(items)]
    return lists, pa.array(flat, pa.string())


def _fit_items(values: pa.Array, source: Type, item: Type, dialect: TypeLimits) -> pa.Array:
    if source.item and item.holds(source.item) and not dialect.unfit(item):
        return values
    lists, flat = _items(values)
    try:
        fitted = iter(_fit(flat, source.item or Type(Kind.TEXT), item, dialect).to_pylist())
    except _DoesNotFit as error:
        raise _DoesNotFit(error.value, error.need if source.item else NEEDS_TEXT) from None
    return pa.array(
        [None if items is None else text.dump_list(items, fitted, item) for items in lists],
        pa.string(),
    )


def _convert(values: pa.Array, source: Type, target: Type) -> pa.Array:
    kind = target.kind
    if kind is Kind.TEXT:
        size = target.size
        if size is None or (source.kind is Kind.UUID and size >= 36):
            return values
        return _convert_each(values, lambda value: value if len(value) <= size else None)
    if kind is Kind.OTHER:
        return values  # the database's own parser checks the values
    if kind in NUMBERS:
        return _to_number(values, source, target)
    if kind in MOMENTS:
        return _convert_each(values, lambda value: _to_moment(value, source, target))
    if kind is Kind.BOOL:
        return _convert_each(values, _BOOLEANS.get)
    if kind is Kind.JSON:
        return _convert_each(values, _valid_json)
    fraction = rf"(\.\d{{1,{target.size}}})?" if target.size else ""
    patterns = {
        Kind.BINARY: r"\\x([0-9a-f]{2})*",
        Kind.TIME: _CLOCK + fraction,
        Kind.TIMETZ: _CLOCK + fraction + r"[+-]\d\d(:\d\d){0,2}",
        Kind.UUID: r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
        Kind.INTERVAL: rf"P(-?\d+[YMD])*(T(-?\d+[HM])*(-?\d+{fraction}S)?)?",
    }
    return _require(values, patterns[kind])


def _valid_json(value: str) -> str:
    """Return the value unchanged, or raise `ValueError` if it is not JSON."""
    json.loads(value, parse_int=str)
    return value


def _to_number(values: pa.Array, source: Type, target: Type) -> pa.Array:
    if source.kind is Kind.BOOL:
        values = text.mapped(values, {"t": "1", "f": "0"}.__getitem__)
    elif source.kind not in NUMBERS:
        # "007" and " 7" would come back as another text, so they do not count as numbers.
        _require(values, r"0|-?[1-9]\d*|-?(0|[1-9]\d*)\.\d+")
    if target.kind is Kind.FLOAT:
        return _convert_each(values, lambda value: _to_float(value, target))
    if source.kind is Kind.FLOAT:
        values = _convert_each(values, lambda value: f"{Decimal(value):f}")
    if target.kind is Kind.INT:
        limit = 2 ** ((target.size or 64) - 1)
        if text.first_not_matching(values, rf"^-?\d{{1,{len(str(limit)) - 1}}}$") is None:
            return values
        return _convert_each(values, lambda value: _to_integer(Decimal(value), limit))
    return _to_decimal(values, target)


def _to_integer(number: Decimal, limit: int) -> str | None:
    if number == int(number) and -limit <= number < limit:
        return str(int(number))
    return None


def _to_float(value: str, target: Type) -> str | None:
    """A number fits if it reads the same when printed back."""
    arrow_type = pa.float32() if target.size == 32 else pa.float64()
    shortest = pa.scalar(float(value), arrow_type).cast(pa.string()).as_py()
    number = Decimal(value)
    if not number.is_finite() or Decimal(shortest) == number:
        return value
    return None


def _to_decimal(values: pa.Array, target: Type) -> pa.Array:
    if target.size is None:
        return values
    scale = target.scale or 0
    if target.size > scale:
        whole = rf"\d{{1,{min(target.size - scale, 1000)}}}"
    else:
        whole = "0"
    found = text.first_not_matching(values, rf"^(-?{whole}(\.\d{{0,{scale}}}0*)?|NaN)$")
    if found is None:
        return values
    need = RequiredWidth()
    for value in values.drop_null().to_pylist():
        digits, _, fraction = value.lstrip("-").partition(".")
        width = RequiredWidth(
            len(digits.lstrip("0")), len(fraction.rstrip("0")), not text.is_plain_number(value)
        )
        need = need.merged(width)
    raise _DoesNotFit(found, need)


def _to_moment(value: str, source: Type, target: Type) -> str | None:
    if value in ("infinity", "-infinity"):
        return value
    if source.kind not in MOMENTS:
        value = text.timestamp(value)
        if value.endswith("+00") and target.kind is not Kind.TIMESTAMPTZ:
            return None
    match = re.fullmatch(rf"{_DAY}(?: ({_CLOCK})(?:\.(\d+))?)?(?:\+00)?( BC)?", value)
    if not match:
        return None
    day = match[1]
    clock = match[2] or "00:00:00"
    fraction = match[3] or ""
    era = match[4] or ""
    if target.kind is Kind.DATE:
        if clock == "00:00:00" and not fraction:
            return day + era
        return None
    if target.size is not None and len(fraction) > target.size:
        return None
    if fraction:
        clock = f"{clock}.{fraction}"
    offset = "+00" if target.kind is Kind.TIMESTAMPTZ else ""
    return f"{day} {clock}{offset}{era}"
