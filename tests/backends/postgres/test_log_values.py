"""Values that come through the log are exact, and so are those that it leaves out."""

import pytest

import tidegate
from tests.support import samples
from tests.support.logged import FULL, LARGE, codes, into_one, logged
from tests.support.samples import POSTGRES, POSTGRES_TYPES, assert_exact

ODD_SETTINGS = {
    "DateStyle": "SQL, DMY",
    "TimeZone": "Asia/Kathmandu",
    "IntervalStyle": "sql_standard",
    "extra_float_digits": "-5",
    "bytea_output": "escape",
    "standard_conforming_strings": "off",
    "client_encoding": "LATIN1",
}
KEYS = {
    "text": ["'a\\\"b,{}''é'", "''"],
    "char(4)": ["'a'", "'b'"],
    "numeric": ["1.50", "'NaN'"],
    "float8": ["0.1", "1e300"],
    "timestamptz": ["'2026-03-14 01:02:03.000004+05'", "'infinity'"],
    "date": ["'0044-03-15 BC'", "'2026-01-02'"],
    "interval": ["'1 month'", "'-1 day 3 hours'"],
    "bytea": ["'\\x00ff'", "''"],
    "uuid": ["md5('a')::uuid", "md5('b')::uuid"],
    "bool": ["true", "false"],
    "mood": ["'sad'", "''"],
    "inet": ["'10.0.0.1'", "'10.0.0.0/8'"],
}
RESPELLED_KEYS = {"money": ["1234.5", "-1"], "text[]": ["'{a,NULL}'", "'{}'"]}


def oddly_set(database):
    """The database as a role sees it that has each setting changed which shapes a value's text."""
    role = f"odd_{database.name}"
    database.run(f"CREATE ROLE {role} LOGIN REPLICATION; GRANT SELECT ON t TO {role}")
    database.run(
        "; ".join(
            f"ALTER ROLE {role} SET {name} = '{value}'" for name, value in ODD_SETTINGS.items()
        )
    )
    return database.as_role(role)


@pytest.mark.parametrize("shape", ["keyed", "keyless", "scd2"])
@pytest.mark.in_turn
def test_every_type_is_exact_whatever_the_roles_settings(pg, target, shape):
    pg.run(POSTGRES_TYPES)
    samples.create(pg, POSTGRES)
    pg.run(f"ALTER TABLE t DROP CONSTRAINT t_pkey; {FULL}" if shape == "keyless" else "SELECT")
    pg.run("CREATE PUBLICATION tidegate FOR TABLE t")
    samples.fill(pg, POSTGRES)
    source, height = oddly_set(pg), samples.height(POSTGRES)

    def sync():
        mode = "scd2" if shape == "scd2" else "merge"
        (table,) = tidegate.sync(source.url, target.url, track="log", mode=mode).tables
        return table.load, table.inserted, table.updated, table.deleted

    sync()
    pg.run("UPDATE t SET id = id")  # the log's values must equal the first load's
    assert sync() == ("incremental", 0, 0, 0)
    if shape != "scd2":
        samples.fill(pg, POSTGRES, turn=1)
        assert sync() == (
            ("incremental", 0, height, 0)
            if shape == "keyed"
            else ("incremental", height, 0, height)
        )
        assert_exact(pg, pg, target, POSTGRES, turn=1)


@pytest.mark.parametrize("target", ["duckdb", "sqlite"], indirect=True)
def test_awkward_values_in_the_log_widen_their_columns(pg, target):
    pg.run(POSTGRES_TYPES)
    samples.create(pg, POSTGRES)
    t = logged(pg, target, "INSERT INTO t (id) VALUES (0)")
    samples.fill(pg, POSTGRES)
    t.sync()
    assert_exact(pg, pg, target, POSTGRES)


@pytest.mark.parametrize("keys", [KEYS, RESPELLED_KEYS], ids=["plain", "respelled"])
@pytest.mark.in_turn
def test_keys_of_many_types_find_their_rows(pg, target, keys):
    names = ", ".join(f"k{number}" for number in range(len(keys)))
    columns = ", ".join(f"k{number} {type}" for number, type in enumerate(keys))
    rows = ", ".join(
        f"({', '.join(row)}, 1, repeat('x', 9000))" for row in zip(*keys.values(), strict=True)
    )
    table = f"""{POSTGRES_TYPES} CREATE TABLE t ({columns}, n int, body text, PRIMARY KEY ({names}));
                ALTER TABLE t ALTER body SET STORAGE EXTERNAL; INSERT INTO t VALUES {rows}"""
    t = logged(pg, target, table)
    assert t.follow("UPDATE t SET n = 2") == (0, 2, 0)  # the large value is looked up in the target
    # And now in the source.
    assert t.sync("ALTER TABLE t ADD empty int; UPDATE t SET n = 3", verify=True).updated == 2
    assert t.follow("DELETE FROM t") == (0, 0, 2)


@into_one
@pytest.mark.parametrize("encoding", ["LATIN1", "WIN1252"])
def test_text_and_names_of_another_encoding_arrive(server, target, encoding):
    source = server.new_database(options=f"ENCODING '{encoding}' TEMPLATE template0")
    try:
        t = logged(
            source,
            target,
            'CREATE TABLE t (id text PRIMARY KEY, "é ""%s" text[])',
            where="id <> 'ö'",
        )
        assert t.follow("INSERT INTO t VALUES ('ß', '{ÿ}'), ('ö', NULL)") == (1, 0, 0)
        assert target.rows("SELECT * FROM t") == [("ß", '["ÿ"]')]
    finally:
        server.drop_database(source)


def test_large_values_follow_their_rows_through_chains_of_key_changes(pg, target):
    t = logged(pg, target, LARGE)
    move = "UPDATE t SET id = {1} WHERE id = {0};".format
    t.follow(move(1, 9) + move(2, 1) + move(9, 2), "UPDATE t SET v = 'b'", move(3, 4))
    t.assert_same()
    new = (
        "INSERT INTO t VALUES (3, 'n', repeat('new', 4000)); UPDATE t"
        " SET body = repeat('other', 4000) WHERE id = 1"
    )
    t.follow(new, move(3, 5), move(1, 3), "UPDATE t SET v = 'c'")
    t.assert_same()


def test_large_values_of_any_type_come_back_from_the_target_unharmed(pg, target):
    values = {
        "bytea": "decode(repeat('00ff5c', 2000), 'hex')",
        "json": """('{"b": 1.10,  "a": "' || repeat('é', 4000) || '"}')::json""",
        "jsonb": "jsonb_build_array(1.10, repeat('x', 4000))",
        "text[]": "ARRAY[repeat('\"é\\', 2000), NULL, 'NULL']",
        "float8[]": "array_fill(0.1::float8, ARRAY[900]) || '{NaN,-0,Infinity}'::float8[]",
        "timestamptz[]": "array_fill('2026-01-02 03:04:05.000006+07'::timestamptz, ARRAY[900])",
        "bytea[]": "array_fill('\\x00ff'::bytea, ARRAY[900])",
        "bool[]": "array_fill(true, ARRAY[4000])",
        "interval[]": "array_fill('1 month -2 days 3 seconds'::interval, ARRAY[900])",
        "numeric": "repeat('9', 9000)::numeric",
    }
    columns = "".join(
        f"ALTER TABLE t ADD c{n} {type}, ALTER c{n} SET STORAGE EXTERNAL;"
        for n, type in enumerate(values)
    )
    rows = f"INSERT INTO t VALUES (1, 'a', {', '.join(values.values())})"
    t = logged(
        pg, target, f"CREATE TABLE t (id int PRIMARY KEY, v text); {columns} {rows}", mode="scd2"
    )
    assert t.follow("UPDATE t SET v = v") == (0, 0, 0)
    assert t.follow("UPDATE t SET v = 'b'", "UPDATE t SET id = 2") == (1, 0, 1)


@into_one
def test_a_key_may_itself_be_stored_out_of_line(pg, target):
    table = """CREATE TABLE t (id text PRIMARY KEY, v text); ALTER TABLE t ALTER id SET STORAGE EXTERNAL;
               INSERT INTO t VALUES (repeat('k', 2300), 'a')"""
    t = logged(pg, target, table)
    assert t.follow("UPDATE t SET v = 'b'") == (0, 1, 0)
    assert t.follow("DELETE FROM t") == (0, 0, 1)


@into_one
@pytest.mark.parametrize("identity", ["SELECT", FULL], ids=["default", "full"])
def test_each_version_has_the_large_value_of_its_time(pg, target, identity):
    t = logged(pg, target, f"{LARGE}; {identity}", mode="scd2")
    change = "UPDATE t SET {} WHERE id = 1".format
    t.follow(change("v = 'b'"), change("body = repeat('z', 5000)"), change("v = 'c'"))
    assert t.versions(1, "v || length(body)") == ["a9600", "b9600", "b5000", "c5000"]


@into_one
@pytest.mark.parametrize(
    "options",
    [
        {"where": "v <> 'a'"},
        {"where": "v <> 'a' AND body <> ''"},
        {"transform": "SELECT id, v, body || '!' AS body FROM changes"},
        {"mode": "append"},
        {"mode": "delete+insert"},
        {"mode": "scd2", "where": "v <> 'a'"},
    ],
    ids=["entering", "filtered_on", "transform", "append", "groups", "scd2"],
)
def test_a_large_value_that_the_target_cannot_supply_is_read_from_the_source(pg, target, options):
    t = logged(pg, target, LARGE, **options)
    t.follow("UPDATE t SET v = 'b' WHERE id < 3", "UPDATE t SET id = 4 WHERE id = 2")
    assert target.count("t", "v = 'b' AND length(body) >= 9600") == 2


@into_one
@pytest.mark.parametrize(
    "before",
    [{"where": "id > 1"}, {"transform": "SELECT id, v, 'hidden' AS body FROM changes"}],
    ids=repr,
)
def test_a_history_takes_no_large_value_from_rows_that_other_options_loaded(pg, target, before):
    t = logged(pg, target, LARGE, mode="scd2", **before)
    t.options = {"track": "log", "mode": "scd2"} | dict.fromkeys(before, "none")
    assert codes(t.sync("UPDATE t SET v = 'b' WHERE id = 1")) == ["states_merged"]
    assert target.rows("SELECT length(body) FROM t WHERE v = 'b'") == [(9600,)]


@into_one
def test_a_large_value_is_never_made_null_for_a_row_that_the_target_lost(pg, target):
    t = logged(pg, target, LARGE)
    target.run("DELETE FROM t WHERE id = 1")
    assert t.refusal("UPDATE t SET v = 'b'").code == "value_unavailable"
    tidegate.reset(target.url, tables=["t"])
    t.sync()
    t.assert_same()


@into_one
@pytest.mark.parametrize(
    "key", ["ALTER TABLE t ADD PRIMARY KEY (id)", FULL], ids=["keyed", "keyless"]
)
def test_generated_columns_are_computed_from_the_logged_values(pg, target, key):
    table = f"""CREATE TABLE t (id int, n numeric, third numeric(8, 2) GENERATED ALWAYS AS (n / 3) STORED,
                  pair int[] GENERATED ALWAYS AS (ARRAY[id, 6 / coalesce(n, 0)]) STORED);
                {key}; INSERT INTO t VALUES (1, 1), (2, 2), (3, 3)"""
    t = logged(pg, target, table, where="third < 5")
    t.follow("UPDATE t SET n = n * 7", "INSERT INTO t VALUES (4, 4)", "DELETE FROM t WHERE id = 1")
    t.assert_same("third < 5")


@into_one
def test_a_column_generated_from_an_unchanged_large_value_keeps_its_value(pg, target):
    t = logged(
        pg, target, f"{LARGE}; ALTER TABLE t ADD size int GENERATED ALWAYS AS (length(body)) STORED"
    )
    assert t.follow("UPDATE t SET v = 'b'") == (0, 3, 0)
    t.assert_same()
