"""Seeded random values of every family of types, through every pair.

Set TIDEGATE_SEED to try others.
"""

import datetime as dt
import json
import math
import os
import random
import struct
import uuid

import pytest

from tests.support.command import changes, sync
from tests.support.samples import Sample, Sql, assert_exact, create, fill

SEED = int(os.environ.get("TIDEGATE_SEED", "1"))
ROWS = 25


def integer(draw, bits):
    return str(draw.randrange(-(2 ** (bits - 1)), 2 ** (bits - 1)) >> draw.randrange(bits))


def decimal(draw, whole, fraction):
    digits = "".join(draw.choices("0123456789", k=draw.randint(1, fraction)))
    return f"{draw.choice(['', '-'])}{draw.randrange(10 ** draw.randint(0, whole))}.{digits}"


def floating(draw, code):
    (number,) = struct.unpack(code, draw.randbytes(struct.calcsize(code)))
    return repr(number) if math.isfinite(number) else "0"


def text(draw):
    pieces = [
        *"\"'\\,;|{}[]() \t\r\n%",
        "NULL",
        "\\N",
        "0",
        "e",
        chr(draw.randrange(0xA0, 0xD000)),
        "😀",
    ]
    return "".join(draw.choices(pieces, k=draw.randrange(8)))


def moment(draw):
    since = dt.timedelta(
        microseconds=draw.randrange(9990 * 365 * 86400 * 10**6) // 10 ** draw.randrange(3)
    )
    return dt.datetime(1, 1, 3) + since


def offset(draw):
    return f"{draw.choice('+-')}{draw.randrange(15):02}:{draw.choice(['00', '30', '45'])}"


def interval(draw):
    return f"{integer(draw, 16)} months {integer(draw, 16)} days {integer(draw, 48)} microseconds"


def document(draw):
    return (
        f"{{{json.dumps(text(draw))}: [{decimal(draw, 30, 30)}, null,"
        f" {json.dumps(text(draw), ensure_ascii=False)}]}}"
    )


# Each family's type in PostgreSQL, DuckDB and SQLite (None where it has none), and a maker of its
# text.
FAMILIES = [
    ("bool", "BOOLEAN", "BOOLEAN", lambda draw: draw.choice("01")),
    ("int2", "SMALLINT", None, lambda draw: integer(draw, 16)),
    ("int4", "INTEGER", None, lambda draw: integer(draw, 32)),
    ("int8", "BIGINT", "INTEGER", lambda draw: integer(draw, 64)),
    ("numeric(39)", "HUGEINT", None, lambda draw: integer(draw, 128)),
    ("numeric(14,4)", "DECIMAL(14,4)", "NUMERIC(14,4)", lambda draw: decimal(draw, 10, 4)),
    ("numeric(38,18)", "DECIMAL(38,18)", None, lambda draw: decimal(draw, 20, 18)),
    ("numeric", None, None, lambda draw: decimal(draw, 19, 19)),
    ("numeric", None, None, lambda draw: decimal(draw, 50, 50)),
    ("money", None, None, lambda draw: decimal(draw, 16, 2)),
    ("float4", "FLOAT", None, lambda draw: floating(draw, "f")),
    ("float8", "DOUBLE", "REAL", lambda draw: floating(draw, "d")),
    ("text", "VARCHAR", "TEXT", text),
    ("bytea", "BLOB", "BLOB", lambda draw: draw.randbytes(draw.randrange(6))),
    ("date", "DATE", "DATE", lambda draw: moment(draw).date().isoformat()),
    ("time", "TIME", "TIME", lambda draw: moment(draw).time().isoformat()),
    ("timetz", "TIMETZ", None, lambda draw: moment(draw).time().isoformat() + offset(draw)),
    ("timestamp", "TIMESTAMP", "DATETIME", lambda draw: moment(draw).isoformat(draw.choice("T "))),
    (
        "timestamptz",
        "TIMESTAMPTZ",
        "TIMESTAMPTZ",
        lambda draw: moment(draw).isoformat() + offset(draw),
    ),
    ("interval", "INTERVAL", None, interval),
    ("uuid", "UUID", "UUID", lambda draw: str(uuid.UUID(bytes=draw.randbytes(16)))),
    ("json", "JSON", "JSON", document),
    ("jsonb", None, None, document),
    ("varbit", "BIT", None, lambda draw: "".join(draw.choices("01", k=draw.randint(1, 20)))),
    ("int8range", None, None, lambda draw: f"[{integer(draw, 60)},)"),
]


def written(value, kind):
    """As SQL."""
    if isinstance(value, bytes):
        forms = {"postgres": "decode('{}', 'hex')", "duckdb": "unhex('{}')", "sqlite": "x'{}'"}
        return Sql(forms[kind].format(value.hex()))
    return Sql("'" + value.replace("'", "''") + "'")


def generate(kind, draw):
    """A column of each family and, where the database has them, a column of its arrays."""
    chosen = []
    for judge, *others, make in FAMILIES:
        type = dict(zip(["postgres", "duckdb", "sqlite"], [judge, *others], strict=True))[kind]
        judge = "number" if judge.startswith("numeric") else judge
        if type:
            chosen.append(Sample(type, [written(make(draw), kind) for _ in range(ROWS)], judge))
        if type and kind != "sqlite":
            lists = (
                [written(make(draw), kind) for _ in range(draw.randrange(3))] + ["NULL"]
                for _ in range(5)
            )
            items = (", ".join(f"CAST({item} AS {type})" for item in items) for items in lists)
            chosen.append(
                Sample(f"{type}[]", [Sql(f"ARRAY[{one}]") for one in items], f"{judge}[]")
            )
    return chosen


@pytest.mark.in_turn
def test_generated_values_arrive_exactly_at_first_and_as_updates(server, source, target):
    draw = random.Random(f"{SEED} {source.kind} {target.kind}")
    create(source, generate(source.kind, draw))
    for _ in range(2):
        chosen = generate(source.kind, draw)
        fill(source, chosen)
        assert sync(source, target, verify=True).verify.columns == []
        assert_exact(server.database(), source, target, chosen)
    assert changes(sync(source, target, track="full")) == (0, 0, 0)
