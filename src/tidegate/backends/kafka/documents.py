"""JSON as it was written: no number passes through a float. And the types of values that come with no schema."""

from __future__ import annotations

import json
import re
from decimal import Decimal, InvalidOperation
from typing import Any

from tidegate.schema import BIGINT, BOOL, DOUBLE, TEXT, Kind, Type
from tidegate.values import MOST_DIGITS

MOST_DEPTH = 100
DECIMAL, JSON = Type(Kind.DECIMAL), Type(Kind.JSON)
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")

Value = str | bool | None  # in text form, but for booleans, whose spelling depends on the column's final type
Typed = tuple[Type | None, Value]


class Unreadable(Exception):
    """Why a message cannot be loaded, as a clause about it."""


class Number(str):
    """One with a fraction or an exponent, as it was written."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise Unreadable("an object in it has two fields of one name")
    return found


def _constant(word: str) -> None:
    raise ValueError(f"{word} is no JSON value")


_DECODER = json.JSONDecoder(parse_float=Number, parse_constant=_constant, object_pairs_hook=_object)


def parse(data: bytes) -> Any:
    if data[:1] == b"\0":
        raise Unreadable("it is binary, as Avro or Protobuf from a schema registry is, and only JSON can be read")
    try:
        text = data.decode().removeprefix("\ufeff")
        document = _DECODER.decode(text)
        if _SURROGATE.search(text):
            json.dumps(document, ensure_ascii=False).encode()
    except UnicodeError:
        raise Unreadable("it is not valid Unicode in UTF-8; Avro and other binary formats cannot be read") from None
    except ValueError as error:
        raise Unreadable(f"it is not JSON ({str(error).partition(';')[0]})") from None
    except RecursionError:
        raise _too_deep() from None
    return document


def _too_deep() -> Unreadable:
    return Unreadable(f"it is nested more than {MOST_DEPTH} levels deep")


def dump(value: Any, depth: int = 1) -> str:
    if not isinstance(value, dict | list):
        return str(value) if isinstance(value, Number) else json.dumps(value, ensure_ascii=False)
    if depth > MOST_DEPTH:
        raise _too_deep()
    if isinstance(value, list):
        return f"[{','.join([dump(item, depth + 1) for item in value])}]"
    return f"{{{','.join([f'{dump(name)}:{dump(item, depth + 1)}' for name, item in value.items()])}}}"


def inferred(value: Any) -> Typed:
    kind = type(value)
    if kind is str:
        return TEXT, value
    if kind is int:
        return BIGINT if -(2**63) <= value < 2**63 else DECIMAL, str(value)
    if value is None:
        return None, None
    if kind is bool:
        return BOOL, value
    if kind is not Number:
        return JSON, dump(value)
    if "e" not in value and "E" not in value:
        return DECIMAL, str(value)
    try:
        number = Decimal(value)
    except InvalidOperation:
        return TEXT, str(value)
    return (DECIMAL, f"{number:f}") if abs(number.adjusted()) < MOST_DIGITS else (TEXT, str(value))


def joined(one: Type | None, other: Type | None) -> Type | None:
    """A type that holds the values of both. None is that of a column with no value yet."""
    if one is None or other is None:
        return one or other
    for wide, narrow in ((one, other), (other, one)):
        if wide.holds(narrow):
            return wide
        if wide.kind is Kind.FLOAT and Type(Kind.INT, 32).holds(narrow):
            return DOUBLE
    return DECIMAL if {one.kind, other.kind} <= {Kind.INT, Kind.DECIMAL} else TEXT
