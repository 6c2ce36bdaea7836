"""JSON Lines. Numbers keep their digits, since they never become floats, and nested values stay JSON."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import pyarrow as pa

from tidegate.backends.files.forms import IN_JSON_STRINGS, JSON_NUMBERS
from tidegate.backends.files.text import LONGEST_LINE, MOST_COLUMNS, Part, Reading

DEEPEST = 100
_CELLS = 200_000  # of a part: rows may each bring keys of their own
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_NO_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class _Number(str):
    """As it was written."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("an object has one key twice")
    return found


_decode = json.JSONDecoder(
    parse_float=_Number, parse_int=_Number, parse_constant=_Number, object_pairs_hook=_object
).decode
_quoted = json.JSONEncoder(ensure_ascii=False).encode
_FORMS: dict[type, frozenset[str]] = {
    _Number: JSON_NUMBERS,
    str: IN_JSON_STRINGS,
    bool: frozenset({"bool"}),
    dict: frozenset({"json"}),
    list: frozenset({"json"}),
}


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_quoted(key)}:{_written(one)}" for key, one in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    if not isinstance(value, _Number):
        return _quoted(value)
    return value if value[-1].isdigit() else _quoted(value)  # strict JSON has no NaN


def read(blocks: Iterator[bytes], reading: Reading) -> Iterator[Part]:
    rows: list[dict[str, Any]] = []
    names: dict[str, Any] = {}
    size = 0
    for number, line in enumerate(_lines(blocks, reading), 1):
        if not line.strip():
            continue
        if line.count(b"{") + line.count(b"[") > DEEPEST and _is_too_deep(line):
            reading.reject(number, f"it is nested deeper than the limit of {DEEPEST} levels", line)
            continue
        try:
            row = _decode(line.decode())
            if not isinstance(row, dict):
                raise ValueError("it is no object")
            if b"\\u" in line:
                _written(row).encode()  # half of a surrogate pair is no text
            if "" in row or (b"\\u0000" in line and "\0" in "".join(row)):
                raise ValueError("a key is no name")
        except ValueError as error:
            if not (rows or names) and number == 1 and (line.lstrip().startswith(b"[") or line.strip() == b"{"):
                raise reading.error(
                    "it is one JSON document, not JSON Lines. Write one object a line, as jq -c '.[]' does."
                ) from None
            cause = error.msg if isinstance(error, json.JSONDecodeError) else str(error)
            is_text = not isinstance(error, UnicodeDecodeError)
            fix = "Mend the file" if is_text else "Name the file's --encoding"
            reading.reject(number, f"it is not a row of JSON ({cause})" if is_text else "it is not UTF-8", line, fix)
            continue
        rows.append(row)
        names |= row
        if len(names) > MOST_COLUMNS:
            raise reading.error(f"it has more than the limit of {MOST_COLUMNS:,} keys.", "too_many_columns", number)
        if (size := size + len(line)) > LONGEST_LINE // 8 or len(rows) * len(names) > _CELLS:
            yield _part(rows, list(names))
            rows, size = [], 0
    if rows and names:
        yield _part(rows, list(names))


def _lines(blocks: Iterator[bytes], reading: Reading) -> Iterator[bytes]:
    pending, count = b"", 0
    for block in blocks:
        lines = (pending + block).splitlines(keepends=True)
        if lines and len(lines[0]) > LONGEST_LINE:
            raise reading.too_long(count + 1)
        pending = lines.pop() if lines else b""
        count += len(lines)
        yield from (line.rstrip(b"\r\n") for line in lines)
    yield pending.rstrip(b"\r\n")


def _is_too_deep(line: bytes) -> bool:
    brackets = _STRING.sub(b"", line).translate(None, _NO_BRACKETS)
    return any(depth > DEEPEST for depth in accumulate(1 if one in b"[{" else -1 for one in brackets))


def _part(rows: list[dict[str, Any]], names: list[str]) -> Part:
    columns, forms = [], {}
    for name in names:
        values = [row.get(name) for row in rows]
        kinds = set(map(type, values)) - {type(None)}
        if kinds:
            forms[name] = frozenset.intersection(*(_FORMS[kind] for kind in kinds))
        if not kinds <= {str, _Number}:
            values = [one if one is None or isinstance(one, str) else _written(one) for one in values]
        columns.append(pa.array(values, pa.string()))
    return Part(names, columns, forms=forms)
