"""A large table's numbers and times skip their text, and still arrive exactly."""

import logging
import random

import pytest

import tidegate
from tests.support.command import changes, sync
from tests.support.compare import assert_same
from tests.support.samples import POSTGRES, POSTGRES_TYPES, assert_exact, create, fill

RARE_MOMENTS = [
    "infinity",
    "-infinity",
    "0001-01-01",
    "0001-12-31 23:59:59.999999 BC",
    "0005-02-29 12:00:00 BC",
    "4713-01-01 BC",
    "9999-12-31 23:59:59.999999",
    "10000-01-01",
    "12000-02-29 00:00:10.5",
    "294246-12-31 23:59:59",
]


@pytest.fixture
def typed_reads(monkeypatch, caplog):
    """Treats each table as large. The function returns how many reads were binary."""
    monkeypatch.setattr("tidegate.backends.postgres.session.FEWEST_TYPED_ROWS", 0)
    caplog.set_level(logging.DEBUG, "tidegate.sql")
    return lambda: sum("TO STDOUT (FORMAT binary)" in sql for sql in caplog.messages)


def assert_verified(source, target):
    """`verify` reads both sides as text, so it shares nothing with the decoder."""
    assert {table.status for table in tidegate.verify(source.url, target.url).tables} == {"ok"}


@pytest.mark.parametrize("zone", ["UTC", "Asia/Kathmandu"])
def test_every_type_is_exact(pg, duck, typed_reads, monkeypatch, zone):
    monkeypatch.setattr("tidegate.backends.postgres.session._MOST_TYPED_COLUMNS", 1000)
    pg.run(POSTGRES_TYPES)
    create(pg, POSTGRES)
    fill(pg, POSTGRES)
    pg.run(f"ALTER DATABASE {pg.name} SET TimeZone = '{zone}'")

    # A filter makes the snapshot use the source's zone.
    loaded = sync(pg, duck, where="id >= 0", verify=True)

    assert typed_reads()
    assert (loaded.verify.status, loaded.verify.columns) == ("ok", [])
    pg.run(f"ALTER DATABASE {pg.name} RESET TimeZone")
    assert_exact(pg, pg, duck, POSTGRES)


@pytest.mark.parametrize("target", ["duckdb", "delta", "iceberg"], indirect=True)
def test_dates_beyond_the_usual_years_arrive_among_usual_ones(pg, target, typed_reads):
    pg.run("CREATE TABLE t (id serial PRIMARY KEY, day date, at timestamp, instant timestamptz)")
    for text in [None, "2026-03-14 03:59:55.000001", *RARE_MOMENTS]:
        pg.run("INSERT INTO t VALUES (DEFAULT, %s, %s, %s)", [text] * 3)

    sync(pg, target)

    assert typed_reads()
    assert_verified(pg, target)
    assert changes(sync(pg, target, track="full")) == (0, 0, 0)


@pytest.mark.parametrize("seed", range(3))
def test_values_of_any_size_and_nulls_are_exact_across_chunks(
    pg, duck, typed_reads, monkeypatch, seed
):
    monkeypatch.setattr("tidegate.backends.postgres.copy.BATCH_BYTES", 1000)
    noise = "hashint8extended(n, {})"
    makers = {
        "int2": f"{noise} >> 48",
        "int4": f"{noise} >> 32",
        "int8": f"{noise} >> n % 64",
        "float4": f"{noise} / 1e9",
        "float8": f"{noise} * 1e-200",
        "bool": f"{noise} > 0",
        "text": f"repeat('é', abs({noise} % 9)::int)",
        "numeric(20, 2)": f"{noise} / 100.0",
        "date": f"DATE '2000-01-01' + ({noise} % 2000000)::int",
        "timestamp(3)": f"TIMESTAMP '2000-01-01' + {noise} % 2e11 * interval '1.001 s'",
        "timestamptz": f"now() + {noise} % 1e11 * interval '1.000001 s'",
    }
    draw = random.Random(seed)
    outputs = []
    for number, type in enumerate(draw.sample(list(makers) * 2, k=2 * len(makers))):
        value = makers[type].format(draw.getrandbits(30))
        is_set = f"n % {draw.choice([2, 3, 7, 5000])} > 0"
        outputs.append(f"CAST(CASE WHEN {is_set} THEN {value} END AS {type}) AS c{number}")
    pg.run(f"CREATE TABLE t AS SELECT n, {', '.join(outputs)} FROM generate_series(1, 3000) AS n")

    assert sync(pg, duck).inserted == 3000
    assert typed_reads()
    assert_verified(pg, duck)


def test_a_number_that_an_adopted_column_cannot_hold_is_named(pg, duck, typed_reads):
    pg.run("CREATE TABLE t (id int PRIMARY KEY, n smallint); INSERT INTO t VALUES (1, 300)")
    duck.run("CREATE TABLE t (id INTEGER, n TINYINT)")

    with pytest.raises(tidegate.LoadError, match="column \"n\" has the value '300'"):
        sync(pg, duck, tables=["t"], adopt=True)
    assert typed_reads()
    assert duck.count("t") == 0


def test_a_load_in_key_ranges_is_typed_and_may_have_an_empty_range(orders, duck, typed_reads):
    sync(orders, duck, range_rows=75)

    assert typed_reads() == 5
    assert_same(orders, duck, "orders")
