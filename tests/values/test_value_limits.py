"""A column that cannot hold a value is widened, or the table fails by name.

Nothing is rounded or cut.
"""

import subprocess
import sys
from decimal import Decimal

import pytest

import tidegate
from tests.support.command import changes, sync
from tests.support.compare import assert_same
from tests.support.samples import column_types


def assert_fails_by_name(source, target, column, code="inexact_value", **options):
    with pytest.raises(tidegate.Error) as failure:
        sync(source, target, **options)
    [table] = failure.value.result.tables
    assert (table.error_code, f'"{column}"' in table.error) == (code, True), table.error


def test_a_bare_numeric_stays_a_number_for_as_long_as_its_values_allow(pg, duck):
    pg.run(
        "CREATE TABLE t (id int PRIMARY KEY, v numeric); INSERT INTO t"
        " VALUES (1, 0.000001), (2, 10000.00)"
    )
    assert sync(pg, duck).schema_changes == []
    assert duck.value("SELECT sum(v) FROM t") == Decimal("10000.000001")

    pg.run("INSERT INTO t VALUES (3, 1e30)")
    assert [change.column for change in sync(pg, duck).schema_changes] == ["v"]
    assert column_types(duck)["v"] == "DECIMAL(38,7)"
    assert_same(pg, duck, "t")

    pg.run("INSERT INTO t VALUES (4, 'NaN')")
    with pytest.raises(tidegate.LoadError, match="'NaN'"):
        sync(pg, duck)
    sync(pg, duck, full_refresh=True)
    assert duck.value("SELECT v FROM t WHERE id = 2") == "10000.00"


def test_a_longer_fraction_widens_a_bare_numeric_and_its_array_without_a_reload(pg, duck):
    pg.run(
        "CREATE TABLE t (id int PRIMARY KEY, v numeric, a numeric[]); INSERT INTO t"
        " VALUES (1, 1.5, '{1.5}')"
    )
    sync(pg, duck, cursor="id")
    pg.run("INSERT INTO t VALUES (2, 1 / 3.0, ARRAY[1 / 3.0])")

    assert sync(pg, duck, cursor="id").load == "incremental"
    assert column_types(duck) == {"id": "INTEGER", "v": "DECIMAL(38,20)", "a": "DECIMAL(38,20)[]"}
    assert_same(pg, duck, "t")


def test_digits_that_old_and_new_values_cannot_share_stop_the_table_until_it_is_refreshed(pg, duck):
    pg.run("CREATE TABLE t (id int PRIMARY KEY, v numeric); INSERT INTO t VALUES (1, 1e25)")
    sync(pg, duck, cursor="id")
    pg.run("INSERT INTO t VALUES (2, 1e-25)")
    with pytest.raises(tidegate.LoadError, match='column "v"'):
        sync(pg, duck, cursor="id")
    sync(pg, duck, cursor="id", full_refresh=True)

    assert column_types(duck)["v"] == "VARCHAR"
    assert_same(pg, duck, "t")


def test_a_misfit_after_many_batches_starts_the_load_again(lite_source, target):
    lite_source.run("""
        CREATE TABLE t (id INTEGER PRIMARY KEY, v INTEGER, late TEXT, filler TEXT);
        WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < 3000)
        INSERT INTO t SELECT id, iif(id < 3000, id, 2.6), iif(id = 3000, 'x', NULL), hex(zeroblob(1000)) FROM n""")

    assert sync(lite_source, target).inserted == 3000
    assert str(target.value("SELECT v FROM t WHERE late = 'x'")) == "2.6"


# The source's type, a value that fits and one that does not, and the narrower type in each target.
NARROWER = [
    ("numeric(12,4)", "1.5", "1.005", "numeric(6,2)", "DECIMAL(6,2)", "DECIMAL_TEXT(6,2)"),
    ("numeric", "2.00", "2.6", "integer", "INTEGER", "INTEGER"),
    ("numeric", "0.5", "0.1234567890123456789", "double precision", "DOUBLE", "NUMERIC"),
    ("bigint", "7", "9007199254740993", "double precision", "DOUBLE", "REAL"),
    ("bigint", "7", "70000", "smallint", "TINYINT", None),
    ("float8", "0.5", "0.1234567891", "real", "FLOAT", None),
    ("float8", "3", "2.5", "bigint", "BIGNUM", "INTEGER"),
    ("text", "7", "007", "integer", "INTEGER", "INTEGER"),
    ("text", "abc", "abc ", "varchar(3)", None, None),
    ("text", "abc", "a", "char(3)", None, None),
    ("text", "a", "ab", '"char"', None, None),
    ("text", "a", "é" * 40, "name", None, None),
    ("text[]", "{abc}", "{abc,ab}", "char(3)[]", None, None),
    ("json", "[1.50]", "1.50", None, None, "JSON"),
    ("json", '{"a":1}', '{"a":1,"b":2}', None, "STRUCT(a INTEGER)", None),
    ("int", "1", "2", "boolean", "BOOLEAN", "BOOLEAN"),
    ("int", "1200", "1234", "numeric(4,-2)", None, None),
    ("timestamp", "2026-03-14", "2026-03-14 03:59", "date", "DATE", "DATE"),
    (
        "timestamp",
        "2026-03-14 03:59:55",
        "2026-03-14 03:59:55.5",
        "timestamp(0)",
        "TIMESTAMP_S",
        None,
    ),
    ("time", "03:59:55", "03:59:55.5", "time(0)", None, None),
    ("interval", "1 day", "1 day 1 hour", "interval day", None, None),
    ("numeric[]", "{1.5}", "{1.55}", "numeric(3,1)[]", "DECIMAL(3,1)[]", None),
]


@pytest.mark.parametrize("chosen_by", ["option", "table"])
@pytest.mark.in_turn
def test_a_narrower_type_takes_what_fits_and_fails_by_name_on_the_rest(pg, target, chosen_by):
    place = 3 + ["postgres", "duckdb", "sqlite"].index(target.kind)
    cases = [(*case[:3], case[place]) for case in NARROWER if case[place]]
    if chosen_by == "option":  # which takes no quotes and no nested type
        cases = [case for case in cases if not case[3].startswith(('"', "STRUCT"))]
    pg.run(
        "CREATE TABLE t (id int PRIMARY KEY,"
        f" {', '.join(f'c{n} {case[0]}' for n, case in enumerate(cases))})"
    )
    pg.run(f"INSERT INTO t VALUES (1{', %s' * len(cases)})", [case[1] for case in cases])
    options = {"type": [f"c{number}={case[3]}" for number, case in enumerate(cases)]}
    if chosen_by == "table":
        target.run(
            f"CREATE TABLE t (id integer, {', '.join(options.pop('type')).replace('=', ' ')})"
        )
    assert sync(pg, target, verify=True, **options).verify.columns == []
    before = column_types(target), target.rows("SELECT * FROM t")

    for number, (_, fitting, unfit, _) in enumerate(cases):
        pg.run(f"UPDATE t SET c{number} = %s", [unfit])
        assert_fails_by_name(pg, target, f"c{number}", **options)
        pg.run(f"UPDATE t SET c{number} = %s", [fitting])
    assert (column_types(target), target.rows("SELECT * FROM t")) == before


def test_a_sqlite_column_of_an_unknown_type_does_not_turn_a_code_into_a_number(pg, lite):
    pg.run("CREATE TABLE t (id int PRIMARY KEY, code text); INSERT INTO t VALUES (1, '007')")
    lite.run("CREATE TABLE t (id INTEGER, code STRING)")
    assert_fails_by_name(pg, lite, "code")


def test_a_target_made_from_the_sources_own_schema_keeps_its_enums_and_composites(pg, pg_target):
    for database in (pg, pg_target):
        database.run("""CREATE TYPE mood AS ENUM ('sad', 'fine'); CREATE TYPE pair AS (n int, t text);
                        CREATE TABLE t (id int PRIMARY KEY, m mood, ms mood[], p pair)""")
    pg.run("INSERT INTO t VALUES (1, 'sad', '{sad}', '(1,a)')")
    sync(pg, pg_target)
    pg.run("UPDATE t SET m = 'fine'; INSERT INTO t VALUES (2, 'sad', '{fine,NULL}', '(,)')")

    result = sync(pg, pg_target, verify=True)
    assert (changes(result), result.verify.status) == ((1, 1, 0), "ok")
    assert column_types(pg_target) == column_types(pg)
    assert_same(pg, pg_target, "t")


def test_a_type_that_is_named_later_converts_the_column(pg, target):
    pg.run("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, '7')")
    sync(pg, target)

    assert [change.change for change in sync(pg, target, type=["v=BIGINT"]).schema_changes] == [
        "converted"
    ]
    assert target.value("SELECT v FROM t") == 7


def test_an_unknown_type_is_a_usage_error(pg, target):
    pg.run("CREATE TABLE t (id int PRIMARY KEY, v text)")
    with pytest.raises(tidegate.UsageError, match="nonesuch"):
        sync(pg, target, type=["v=nonesuch"])
    assert target.tables() == []


def test_nul_in_text_is_kept_or_fails_by_name(lite_source, target):
    lite_source.run("CREATE TABLE t (id INTEGER PRIMARY KEY, note TEXT)")
    lite_source.run("INSERT INTO t VALUES (1, ?)", ["a\0b"])
    if target.kind == "postgres":
        assert_fails_by_name(lite_source, target, "note")
    else:
        assert sync(lite_source, target, verify=True).verify.status == "ok"
        assert target.value("SELECT note FROM t") == "a\0b"


def test_nul_in_a_list_bound_for_postgres_fails_by_name(duck_source, pg_target):
    duck_source.run("CREATE TABLE t AS SELECT 1 AS id, ['a' || chr(0)] AS notes")
    assert_fails_by_name(duck_source, pg_target, "notes")


@pytest.mark.in_turn
def test_a_generated_column_arrives_as_a_plain_one(source, target):
    stored = "" if source.kind == "duckdb" else "STORED"
    source.run(
        "CREATE TABLE t (id int PRIMARY KEY, n int, twice int GENERATED ALWAYS AS (n * 2)"
        f" {stored})"
    )
    source.run("INSERT INTO t (id, n) VALUES (1, 2)")
    sync(source, target)
    source.run("UPDATE t SET n = 4")
    sync(source, target)

    assert target.rows("SELECT * FROM t") == [(1, 4, 8)]


def test_the_settings_of_a_database_do_not_shape_its_values(pg, target):
    for database in (pg, target):
        for setting in (
            "TimeZone = 'Asia/Kathmandu'",
            "DateStyle = 'SQL, DMY'",
            "IntervalStyle = sql_standard",
            "extra_float_digits = -5",
            "bytea_output = escape",
            "standard_conforming_strings = off",
        ):
            if database.kind == "postgres":
                database.run(f"ALTER DATABASE {database.name} SET {setting}")
    pg.run("""CREATE TABLE t AS SELECT timestamptz '2026-03-04 05:06:07.000008Z' AS at, date '2026-03-04' AS day,
              0.1::float8 + 0.2 AS sum, decode('005c', 'hex') AS raw""")
    sync(pg, target, type=["day=DATE"])

    for database in (pg, target):
        if database.kind == "postgres":
            database.run(f"ALTER DATABASE {database.name} RESET ALL")
    assert_same(pg, target, "t")


# Prints the peak of its own memory, in MB. `ru_maxrss` would count the parent's, which a child
# inherits.
MEASURED = """
import re, sys, tidegate
tidegate.sync(*sys.argv[1:])
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kinds", [("pg", "lite"), ("lite_source", "pg_target")])
def test_large_values_pass_in_less_memory_than_they_fill(request, kinds):
    source, target = map(request.getfixturevalue, kinds)
    large = "repeat('x', 1000000)" if source.kind == "postgres" else "hex(zeroblob(500000))"
    source.run(f"""CREATE TABLE t (id int PRIMARY KEY, body text);
                   WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < 500)
                   INSERT INTO t SELECT id, {large} FROM n""")
    done = subprocess.run(
        [sys.executable, "-c", MEASURED, source.url, target.url], capture_output=True, text=True
    )

    assert int(done.stdout or 500) < 500, done.stderr
    assert target.count("t", "length(body) = 1000000") == 500


@pytest.mark.parametrize("mode", ["merge", "append"])
def test_a_sqlite_column_that_had_no_values_takes_the_type_of_its_first(lite_source, duck, mode):
    lite_source.run(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, seen DATETIME, n); INSERT INTO t (id) VALUES (1)"
    )
    sync(lite_source, duck, mode=mode)
    lite_source.run("INSERT INTO t VALUES (2, '2026-03-14T03:59:55+02:00', 7)")

    assert changes(sync(lite_source, duck, mode=mode)) == (1, 0, 0)
    assert column_types(duck) == {"id": "BIGINT", "seen": "TIMESTAMP WITH TIME ZONE", "n": "BIGINT"}


def test_a_key_of_many_types_finds_its_row(pg, target):
    pg.run("""CREATE TABLE t (a numeric, b float8, c bytea, d timestamptz, e char(3), f interval, g int[], h timetz,
                              n int, PRIMARY KEY (a, b, c, d, e, f, g, h));
              INSERT INTO t SELECT n / 3.0, 0.1, '\\x00', 'infinity', 'a', '1 mon', '{1,NULL}', '12:00+01', n
              FROM generate_series(1, 3) AS n""")
    sync(pg, target)
    pg.run("UPDATE t SET n = 9 WHERE n = 1; DELETE FROM t WHERE n = 2")

    result = sync(pg, target, verify=True)
    assert (changes(result), result.verify.status) == ((0, 1, 1), "ok")
