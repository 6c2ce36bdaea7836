"""One message into one change: plain JSON or Debezium's envelope, each with or without its schema."""

from __future__ import annotations

import hashlib
import re
from base64 import b64encode, urlsafe_b64encode
from dataclasses import field
from typing import Any
from uuid import UUID

from tidegate.backends.kafka.broker import Message
from tidegate.backends.kafka.documents import Typed, Unreadable, dump, inferred, parse
from tidegate.backends.kafka.logical import Convert, Schema, converter
from tidegate.changes import DELETE, TRUNCATE, UPSERT
from tidegate.records import record
from tidegate.schema import Type

TOMBSTONE = "x"
_KINDS = {"r": UPSERT, "c": UPSERT, "u": UPSERT, "d": DELETE, "t": TRUNCATE}
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, ArithmeticError, RecursionError)

# How "this value was left out" is spelled, in each type and binary handling mode.
_ABSENT = "__debezium_unavailable_value"
_ABSENT_TEXTS = {
    _ABSENT,
    _ABSENT.encode().hex(),
    dump({_ABSENT: _ABSENT}),
    *(encode(_ABSENT.encode()).decode() for encode in (b64encode, urlsafe_b64encode)),
    str(UUID(bytes=hashlib.md5(_ABSENT.encode(), usedforsecurity=False).digest(), version=3)),
}
_ABSENT_NESTED = [list(_ABSENT.encode()), {_ABSENT: _ABSENT}, *([text] for text in _ABSENT_TEXTS)]

Row = dict[str, Typed]


@record
class Change:
    kind: str
    time: int  # in microseconds
    key: Row  # the fields of the message's key
    row: Row = field(default_factory=dict)
    before: Row | None = None
    old_key: Row | None = None
    is_insert: bool = False
    is_snapshot: bool = False
    position: str = ""  # in the database's log, so that it sorts as text; empty if unknown
    transaction: str | None = None
    unchanged: tuple[str, ...] = ()


def _unwrapped(document: Any) -> tuple[Schema | None, Any]:
    if isinstance(document, dict) and len(document) == 2 and "schema" in document and "payload" in document:
        schema = document["schema"]
        if schema is None or (isinstance(schema, dict) and "type" in schema):
            return schema, document["payload"]
    return None, document


def _is_envelope(body: dict[str, Any]) -> bool:
    has_rows = isinstance(body.get("after"), dict) or isinstance(body.get("before"), dict)
    return isinstance(body.get("op"), str) and (
        has_rows or (body["op"] in "tm" and isinstance(body.get("source"), dict))
    )


def _is_absent(value: Any) -> bool:
    return (
        value in _ABSENT_TEXTS if isinstance(value, str) else isinstance(value, list | dict) and value in _ABSENT_NESTED
    )


def _position(source: dict[str, Any]) -> str:
    if isinstance(source.get("lsn"), int):
        return f"{source['lsn']:020}"
    if isinstance(source.get("pos"), int) and (file := re.search(r"\d+$", source.get("file") or "")):
        return f"{int(file[0]):010}{source['pos']:020}{source.get('row') or 0:010}"
    return ""


class Decoder:
    """It learns the format from the first message, and keeps the last schemas, which seldom change."""

    def __init__(self, format: str | None) -> None:
        self.format = format
        self.defaults: set[str] = set()  # the columns that have one in the source
        self._compiled: list[tuple[Schema, dict[str, tuple[Type, Convert]]]] = []

    def decode(self, message: Message) -> Change | None:
        """None for a message that is about no row."""
        try:
            return self._decode(message)
        except _MALFORMED as error:
            raise Unreadable(f"its envelope or schema is malformed ({type(error).__name__}: {error!s:.60})") from None

    def _decode(self, message: Message) -> Change | None:
        schema, body = (None, None) if message.value is None else _unwrapped(parse(message.value))
        if body is None:
            return Change(TOMBSTONE, message.time, self._key(message.key))
        if not isinstance(body, dict):
            raise Unreadable("it is not a JSON object")
        self.format = self.format or ("debezium" if _is_envelope(body) else "json")
        if self.format == "json":
            return Change(UPSERT, message.time, self._key(message.key), self._row(schema, body))
        op, source = body.get("op"), body.get("source") or {}
        if op == "m":
            return None
        if op not in _KINDS:
            raise Unreadable('it is no Debezium change event, whose "op" is r, c, u, d or t')
        after, before = body.get("after") if _KINDS[op] == UPSERT else {}, body.get("before")
        if not isinstance(after, dict):
            raise Unreadable('it has no row in "after"')
        schemas = {one["field"]: one for one in schema["fields"]} if schema else {}
        key, absent = self._key(message.key), tuple(name for name, value in after.items() if _is_absent(value))
        # Beside a key, `before` may be made up. Without one, it is there only if it is whole.
        old = self._row(schemas.get("before"), before) if before and not key else None
        row = self._row(schemas.get("after"), after | dict.fromkeys(absent)) if after else {}
        if old and op == "u":
            row |= {name: old[name] for name in absent if name in old and not _is_absent(before[name])}  # type: ignore[index]
            absent = tuple(name for name in absent if row[name][1] is None)
        time = int(source.get("ts_us") or int(source.get("ts_ms") or 0) * 1000) or message.time
        if not 0 <= time < 2**57:
            raise Unreadable("its time is out of range")
        transaction = source.get("txId") or source.get("gtid") or (body.get("transaction") or {}).get("id")
        return Change(
            _KINDS[op],
            time,
            key,
            row,
            old,
            self._key(message.headers.get("__debezium.oldkey")) or None,
            op in "cr",
            op == "r",
            _position(source),
            f"{transaction} {time if source.get('txId') else ''}" if transaction and op != "r" else None,
            absent,
        )

    def _key(self, data: bytes | None) -> Row:
        """A key that is no JSON object has one field, with no name."""
        if not data:
            return {}
        try:
            schema, body = _unwrapped(parse(data))
        except Unreadable:
            if self.format == "debezium" or data.lstrip().startswith(b"{"):
                raise Unreadable("its key is not JSON") from None
            return {"": inferred(data.decode(errors="backslashreplace"))}
        if not isinstance(body, dict):
            return {} if body is None else {"": inferred(body)}
        return self._row(schema, body)

    def _row(self, schema: Schema | None, body: dict[str, Any]) -> Row:
        if "" in body:
            raise Unreadable("a field of it has no name")
        if schema is None:
            return {name: inferred(value) for name, value in body.items()}
        fields, row = self._fields(schema), Row()
        for name, (type, convert) in fields.items():
            try:
                row[name] = (type, None) if body.get(name) is None else convert(body[name])
            except _MALFORMED:
                raise Unreadable(f'the value of "{name}" does not fit its schema') from None
        return row | {name: inferred(value) for name, value in body.items() if name not in fields}

    def _fields(self, schema: Schema) -> dict[str, tuple[Type, Convert]]:
        for known, fields in self._compiled:
            if known == schema:
                return fields
        fields = {str(one["field"]): converter(one) for one in schema["fields"]}
        self.defaults.update(one["field"] for one in schema["fields"] if one.get("default") is not None)
        self._compiled = [(schema, fields), *self._compiled[:5]]
        return fields
