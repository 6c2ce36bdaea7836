"""A run's changes in a scratch SQLite database, where those of all partitions are put into one order."""

from __future__ import annotations

import hashlib
import json
import marshal
import sqlite3
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from tidegate.backends.kafka.broker import Message
from tidegate.backends.kafka.decoding import TOMBSTONE, Change
from tidegate.backends.kafka.shape import Values
from tidegate.changes import BATCH_BYTES, DELETE, MOVED, TRUNCATE, UPSERT, Batches, Reject
from tidegate.records import record
from tidegate.schema import Column, Kind

# `past` marks what an earlier run loaded, and is read again only to judge the rest by. A step that is `void` must
# not be applied. `origin` is the key that a row had before, and `message` is kept while a value is missing.
_TABLES = """
PRAGMA journal_mode = OFF; PRAGMA temp_store = FILE; BEGIN;
CREATE TABLE steps (
    part, offset, past, kind, key, origin, position, time, sent, tx, snapshot, unchanged, message, void DEFAULT 0, row);
CREATE TABLE rejects (part, offset, reason, content, key, PRIMARY KEY (part, offset));
"""
_IN_ORDER = "FROM line JOIN steps ON steps.rowid = line.step"
_EXTRAS = {"kind": pa.string(), "commit": pa.int64(), "time": pa.int64(), "unchanged": pa.string()}
_CLOCK_SLACK = 60_000_000


@record
class Moment:
    """When something happened in the database."""

    position: str
    time: int

    def precedes(self, other: Moment) -> bool:
        """A much later time belies a lower position: the database was restored, or another took over."""
        if self.position and other.position:
            return self.position < other.position and self.time <= other.time + _CLOCK_SLACK
        return self.time < other.time


def identity(values: Values, key: Sequence[str]) -> str:
    return json.dumps([values.get(name) for name in key])


def place(topic: str, partition: int, offset: int) -> str:
    return f"topic {topic}, partition {partition}, offset {offset}"


class Journal:
    def __init__(self) -> None:
        self._database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._database.executescript(_TABLES)
        weakref.finalize(self, self._database.close)

    def run(self, sql: str, *values: Any) -> sqlite3.Cursor:
        return self._database.execute(sql, values)

    def one(self, sql: str, *values: Any) -> Any:
        return self.run(sql, *values).fetchone()

    def add(
        self, message: Message, change: Change, steps: Iterable[tuple[str, Values]], key: Sequence[str], past: bool
    ) -> None:
        origin = identity({name: one for name, (_, one) in change.old_key.items()}, key) if change.old_key else None
        for kind, values in steps:
            unchanged = [name for name in change.unchanged if name not in key] if kind == UPSERT else None
            self.run(
                "INSERT INTO steps VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0, ?)",
                *(message.partition, message.offset, past, kind),
                identity(values, key) if key and kind != TRUNCATE else None,
                origin or ("" if unchanged and change.is_insert else None),
                *(change.position, change.time, message.time, change.transaction, change.is_snapshot),
                json.dumps(unchanged) if unchanged else None,
                marshal.dumps((message.value, message.key)) if unchanged else None,
                marshal.dumps(values, 2),  # in which equal rows are equal bytes
            )

    def reject(self, partition: int, offset: int, reason: str, content: bytes | None, key: bytes | None) -> None:
        self.run("INSERT OR IGNORE INTO rejects VALUES (?, ?, ?, ?, ?)", partition, offset, reason, content, key)

    def rejects(self, topic: str) -> Iterator[Reject]:
        for partition, offset, reason, content, key in self.run("SELECT * FROM rejects ORDER BY part, offset"):
            yield Reject(place(topic, partition, offset), reason, content or b"", key)

    def arrange(self) -> None:
        """By source position, else by time. Whatever those say, a key's messages in a partition keep their order."""
        own = "printf('%020d', time)"
        if self.one("SELECT 1 FROM steps WHERE position <> ''"):
            self.run("CREATE TABLE cuts AS SELECT position, time FROM steps WHERE kind = ?", TRUNCATE)
            after_cut = "SELECT max(position) || '+' FROM cuts WHERE cuts.time < steps.time"
            own = f"coalesce(nullif(position, ''), CASE WHEN kind <> '{TOMBSTONE}' THEN ({after_cut}) END, '')"
        self.run("CREATE TABLE line (number INTEGER PRIMARY KEY, step, rank, key)")
        self.run(
            f"INSERT INTO line (step, rank, key) SELECT rowid, max({own} || ' ' || printf('%020d', sent))"
            " OVER (PARTITION BY part, key ORDER BY offset, rowid ROWS UNBOUNDED PRECEDING) AS rank, key"
            " FROM steps WHERE NOT void ORDER BY rank, part, offset, rowid"
        )

    def count(self, condition: str) -> int:
        return int(self.one(f"SELECT count(*) FROM steps WHERE NOT void AND {condition}")[0])

    def unchanged(self, condition: str) -> frozenset[str]:
        found = self.run(f"SELECT DISTINCT unchanged FROM steps WHERE NOT void AND {condition}")
        return frozenset(name for (names,) in found for name in json.loads(names or "[]"))

    def events(self, condition: str, settled: str, columns: Sequence[Column], key: Sequence[str]) -> Batches:
        """The steps that meet `condition`. Those that are `settled` share one commit, so only their outcome counts."""

        def rows() -> Iterator[tuple[bytes, tuple[Any, ...]]]:
            for number, kind, origin, time, tx, unchanged, is_settled, row in self.run(
                f"SELECT number, kind, origin, time, tx, unchanged, {settled}, row {_IN_ORDER}"
                f" WHERE NOT void AND {condition} ORDER BY number"
            ):
                commit = 0 if is_settled else _number(tx) if tx else number
                if unchanged and origin:
                    yield marshal.dumps(dict(zip(key, json.loads(origin), strict=True))), (DELETE, commit, time, None)
                    kind = MOVED
                yield row, (DELETE if kind == TOMBSTONE else kind, commit, time or None, unchanged)

        return _batches(rows(), columns, _EXTRAS)

    def outcome(self, columns: Sequence[Column], is_keyed: bool, keeps: str) -> Batches:
        """The rows that the steps leave. `keeps` is `versions`, `deleted` or `live`."""
        steps = f"{_IN_ORDER} WHERE NOT void AND kind = '{UPSERT}'"
        if keeps == "live":
            cut = self.one(f"SELECT coalesce(max(number), 0) {_IN_ORDER} WHERE NOT void AND kind = ?", TRUNCATE)[0]
            steps = f"{_IN_ORDER} WHERE NOT void AND number > {cut}"
        if not is_keyed:
            sql = f"SELECT row, sum(CASE kind WHEN '{UPSERT}' THEN 1 ELSE -1 END) {steps} GROUP BY row"
        elif keeps == "versions":
            sql = f"SELECT DISTINCT row, 1 {steps}"
        else:
            lasts = f"SELECT max(number) {steps} GROUP BY line.key"
            sql = f"SELECT row, kind = '{UPSERT}' {_IN_ORDER} WHERE number IN ({lasts})"
        return _batches(((row, ()) for row, copies in self.run(sql) for _ in range(copies)), columns, {})


def _number(transaction: str) -> int:
    return int.from_bytes(hashlib.blake2b(transaction.encode(), digest_size=7).digest()) + 2**56


def _texts(rows: list[Values], column: Column) -> pa.Array:
    yes, no = ("t", "f") if column.type.kind is Kind.BOOL else ("true", "false")
    values = (row.get(column.name) for row in rows)
    texts = [yes if value is True else no if value is False else value for value in values]
    if column.type.kind is Kind.DECIMAL and column.type.size and (scale := column.type.scale):
        texts = [text and _padded(text, scale) for text in texts]
    return pa.array(texts, pa.string())


def _padded(number: str, scale: int) -> str:
    whole, _, fraction = number.partition(".")
    return f"{whole}.{fraction.ljust(scale, '0')}"


def _batches(
    given: Iterator[tuple[bytes, tuple[Any, ...]]], columns: Sequence[Column], extras: dict[str, pa.DataType]
) -> Batches:
    while True:
        rows, rest, size = [], [], 0
        for row, more in given:
            rows.append(marshal.loads(row))
            rest.append(more)
            if (size := size + len(row) + 100 + 4 * len(columns)) > BATCH_BYTES:
                break
        if not rows:
            return
        arrays = [pa.array(values, type) for values, type in zip(zip(*rest, strict=True), extras.values(), strict=True)]
        names = [*(f"c{number}" for number in range(len(columns))), *extras]
        yield pa.record_batch([*(_texts(rows, column) for column in columns), *arrays], names)
