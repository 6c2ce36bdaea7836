"""`prepare` gives a source what a tracker needs, can take it back, and never breaks the
application's writes.
"""

import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

import tidegate
from tests.support.command import changes, cli, sync
from tests.support.programs import postgres_bin
from tests.support.waiting import wait_for

pytestmark = pytest.mark.in_turn

PLAIN = "CREATE TABLE t (id integer PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b')"
PARTITIONED = """
CREATE TABLE t (id int NOT NULL, v text{}) PARTITION BY RANGE (id);
CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10);
CREATE TABLE high PARTITION OF t FOR VALUES FROM (10) TO (20) PARTITION BY RANGE (id);
CREATE TABLE deep PARTITION OF high DEFAULT;
INSERT INTO t VALUES (1, 'a'), (11, 'b')"""
LATER_PARTITION = (
    "CREATE TABLE later PARTITION OF t FOR VALUES FROM (20) TO (30); INSERT INTO t VALUES (21, 'c')"
)
CURSOR, LOG = {"cursor": "updated_at"}, {"track": "log"}

_SHAPE = """
SELECT concat_ws(' ', relname, CASE relkind WHEN 'r' THEN relreplident END) FROM pg_class
WHERE relnamespace = 'public'::regnamespace
UNION ALL SELECT table_name || '.' || column_name FROM information_schema.columns WHERE table_schema = 'public'
UNION ALL SELECT proname FROM pg_proc WHERE pronamespace = 'public'::regnamespace
UNION ALL SELECT tgname FROM pg_trigger
UNION ALL SELECT 'identity ' || indexrelid::regclass FROM pg_index WHERE indisreplident
UNION ALL SELECT pubname FROM pg_publication ORDER BY 1"""


@pytest.fixture(params=["pg", "lite_source"])
def db(request):
    return request.getfixturevalue(request.param)


def prepare(database, table="t", *, apply=True, **options):
    [result] = tidegate.prepare(str(database), table, apply=apply, **options).tables
    return result


def refusal(database, table="t", **options):
    with pytest.raises(tidegate.Error) as caught:
        prepare(database, table, **options)
    return caught.value


def codes(result):
    return {warning.code for warning in result.warnings}


def shape(database):
    return database.rows(
        _SHAPE if database.kind == "postgres" else "SELECT name, sql FROM sqlite_master ORDER BY 1"
    )


def published(pg):
    return [
        name
        for (name,) in pg.rows(
            "SELECT tablename FROM pg_publication_tables WHERE pubname = 'tidegate' ORDER BY 1"
        )
    ]


def identity(pg, table="t"):
    return pg.value(f"SELECT relreplident FROM pg_class WHERE oid = '{table}'::regclass")


def run_script(database, script):
    if database.kind == "postgres":
        command = [Path(postgres_bin(), "psql"), "-Xq", "-v", "ON_ERROR_STOP=1", database.url]
    elif shutil.which("sqlite3"):
        command = ["sqlite3", "-bail", database.url]
    else:
        return database.run(script)
    return subprocess.run(command, input=script, text=True, check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        (kind, flags)
        for kind in ("pg", "lite_source")
        for flags in ("--cursor=updated_at", "--track=changelog")
    ]
    + [("pg", "--track=log")],
)
def test_the_printed_sql_runs_as_it_is_and_does_all_that_apply_would(request, kind, flags):
    db = request.getfixturevalue(kind)
    db.run(f"""{PLAIN}; CREATE TABLE "odd ""$$'%s\n.name" (v text)""")
    before = shape(db)
    script = cli("prepare", db, flags).stdout
    assert shape(db) == before
    run_script(db, script)
    assert shape(db) != before
    option, value = flags[2:].split("=")
    assert [
        table.sql for table in tidegate.prepare(db.url, apply=True, **{option: value}).tables
    ] == [[], []]
    db.run(
        """INSERT INTO "odd ""$$'%s\n.name" (v) VALUES ('a'); UPDATE "odd ""$$'%s\n.name" SET v = 'b'"""
    )
    run_script(db, cli("prepare", db, flags, "--undo").stdout)
    assert shape(db) == before


@pytest.mark.parametrize("column", ["updated_at", 'Odd "$$ stamp'])
def test_a_prepared_cursor_sees_every_write_and_undo_leaves_the_rows(db, duck, column):
    db.run(PLAIN)
    before, cursor = shape(db), {"cursor": [column]}
    assert codes(prepare(db, **cursor)) == {"column_added"}
    assert not prepare(db, **cursor).applied
    sync(db, duck, **cursor)
    quoted = '"' + column.replace('"', '""') + '"'
    db.run(
        f"UPDATE t SET v = 'c' WHERE id = 1; INSERT INTO t (id, {quoted})"
        " VALUES (3, '2001-01-01 00:00:00')"
    )
    assert changes(sync(db, duck, lookback="0s", **cursor)) == (1, 1, 0)
    assert prepare(db, undo=True, **cursor).applied
    assert not prepare(db, undo=True, **cursor).applied
    assert (shape(db), db.rows("SELECT * FROM t ORDER BY 1")) == (
        before,
        [(1, "c"), (2, "b"), (3, None)],
    )


def test_undo_keeps_the_users_own_column_and_index(db):
    db.run(
        f"{PLAIN}; ALTER TABLE t ADD updated_at timestamp; CREATE INDEX own ON t (updated_at, id)"
    )
    before = shape(db)
    result = prepare(db, **CURSOR)
    assert codes(result) == {"column_overwritten"} and "INDEX" not in str(result.sql)
    db.run("UPDATE t SET v = 'c'")
    prepare(db, undo=True, **CURSOR)
    assert (shape(db), db.count("t", "updated_at IS NULL")) == (before, 0)


@pytest.mark.parametrize(
    "user", ["CREATE INDEX own ON t (v, updated_at)", "CREATE VIEW own AS SELECT updated_at FROM t"]
)
def test_undo_keeps_an_added_column_that_the_user_built_on(db, user):
    db.run(PLAIN)
    prepare(db, **CURSOR)
    db.run(user)
    assert codes(prepare(db, undo=True, **CURSOR)) == {"column_kept"}
    assert db.columns("t") == ["id", "v", "updated_at"] and "own" in str(shape(db))


@pytest.mark.parametrize(
    ("column", "definition"),
    [
        ("n", "integer"),
        ("created_at", "timestamp"),
        ("at", "timestamp UNIQUE"),
        ("at", "date CHECK (at < '2002-01-01')"),
    ],
)
def test_a_column_that_means_something_else_is_never_overwritten(db, column, definition):
    value = (
        "5"
        if column == "n"
        else "'2001-01-01 00:00:00'"[: 11 if "date" in definition else 20] + "'"
    )
    db.run(f"CREATE TABLE t (id integer PRIMARY KEY, v text, {column} {definition})")
    assert codes(prepare(db, cursor=column)) == {"no_trigger"}
    db.run(f"INSERT INTO t VALUES (1, 'a', {value}); UPDATE t SET v = 'b'")
    assert db.count("t", f"{column} = {value}") == 1


def test_the_users_trigger_is_reused(orders):
    orders.run("""CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql
                  AS 'BEGIN NEW.updated_at = now(); RETURN NEW; END';
                  CREATE TRIGGER touch BEFORE UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION touch()""")
    assert (
        prepare(orders, "orders", **CURSOR).sql
        == prepare(orders, "orders", undo=True, **CURSOR).sql
        == []
    )


@pytest.mark.parametrize(
    "change",
    ["DROP updated_at", "RENAME updated_at TO other", "RENAME TO u; ALTER TABLE u RENAME TO t"],
)
def test_a_cursor_rewrites_no_table_and_outlives_migrations(pg, change):
    pg.run(PLAIN)
    file = pg.value("SELECT pg_relation_filenode('t')")
    prepare(pg, **CURSOR)
    pg.run(f"ALTER TABLE t {change}; INSERT INTO t VALUES (3, 'c'); UPDATE t SET v = 'd'")
    assert (pg.value("SELECT pg_relation_filenode('t')"), pg.count("t", "v = 'd'")) == (file, 3)


@pytest.mark.parametrize(
    "values", ["SELECT NEW.*", "VALUES (NEW.*)", "VALUES (NEW.id * 1, row_to_json(NEW.*))"]
)
def test_no_column_is_added_under_a_trigger_that_copies_whole_rows(pg, values):
    pg.run(f"""{PLAIN}; CREATE TABLE audit (LIKE t);
               CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql
               AS 'BEGIN INSERT INTO audit {values}; RETURN NEW; END';
               CREATE TRIGGER own AFTER UPDATE ON t FOR EACH ROW EXECUTE FUNCTION f()""")
    assert (
        prepare(pg, **CURSOR).applied if "json" in values else '"own"' in str(refusal(pg, **CURSOR))
    )
    pg.run("UPDATE t SET v = 'c'")


def test_a_table_that_took_anothers_name_is_prepared_apart_from_it(db):
    db.run(PLAIN)
    prepare(db, **CURSOR)
    db.run(f"ALTER TABLE t RENAME TO archive; {PLAIN}")
    prepare(db, **CURSOR)
    prepare(db, "archive", undo=True, **CURSOR)
    db.run("UPDATE t SET updated_at = '2001-01-01'; UPDATE archive SET v = 'c'")
    assert (db.count("t", "updated_at > '2002-01-01'"), db.columns("archive")) == (2, ["id", "v"])


@pytest.mark.parametrize("options", [LOG, CURSOR])
def test_two_runs_at_once_both_succeed(pg, options):
    pg.run(PLAIN)
    with ThreadPoolExecutor() as pool:
        assert any(
            [result.applied for result in pool.map(lambda _: prepare(pg, **options), range(2))]
        )
    assert prepare(pg, **options).sql == []


def test_a_disabled_trigger_is_enabled_again(pg):
    pg.run(PLAIN)
    prepare(pg, **CURSOR)
    pg.run("ALTER TABLE t DISABLE TRIGGER USER")
    prepare(pg, **CURSOR)
    assert pg.value("SELECT tgenabled FROM pg_trigger") == "O"


def test_an_index_build_blocks_no_writer_and_a_killed_one_is_finished_by_the_next_run(pg):
    pg.run(f"{PLAIN}; CREATE TABLE other ()")
    building = "pg_stat_activity WHERE query LIKE 'CREATE INDEX CONC%' AND wait_event_type = 'Lock'"
    with ThreadPoolExecutor() as pool, pg.transaction() as report:
        report.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT FROM other")
        attempt = pool.submit(refusal, pg, retries=0, **CURSOR)
        wait_for(lambda: pg.rows(f"SELECT FROM {building}"))
        pg.run("SET lock_timeout = '1s'; UPDATE t SET v = 'c'")
        pg.run(f"SELECT pg_terminate_backend(pid) FROM {building}")
        assert attempt.result().code == "connection_lost"
    validity = "SELECT indisvalid FROM pg_index WHERE indrelid = 't'::regclass AND NOT indisprimary"
    assert pg.rows(validity) == [(False,)]
    prepare(pg, **CURSOR)
    assert pg.rows(validity) == [(True,)]


@pytest.mark.parametrize("has_own_index", [False, True])
def test_a_cursor_covers_every_partition(pg, has_own_index):
    pg.run(
        PARTITIONED.format(", updated_at timestamptz")
        + "; CREATE INDEX own ON low (updated_at)" * has_own_index
    )
    before = shape(pg)
    assert ("later_parts" in codes(prepare(pg, **CURSOR))) == has_own_index
    assert prepare(pg, **CURSOR).sql == []
    pg.run(f"{LATER_PARTITION}; UPDATE t SET v = 'd'")
    assert pg.count("t", "updated_at IS NOT NULL") == 3
    indexed = pg.rows(
        "SELECT tablename FROM pg_indexes WHERE tablename IN ('low', 'deep', 'later') ORDER BY 1"
    )
    assert indexed == [("deep",), *[("later",)] * (not has_own_index), ("low",)]
    pg.run("DROP TABLE later")
    prepare(pg, undo=True, **CURSOR)
    assert shape(pg) == before


@pytest.mark.parametrize(
    "tables", [PARTITIONED.format(""), f"{PLAIN}; CREATE TABLE child () INHERITS (t)"]
)
def test_an_added_column_leaves_every_part_again(pg, tables):
    pg.run(tables)
    before = shape(pg)
    prepare(pg, **CURSOR)
    assert pg.count("pg_class c", "relname IN ('t', 'child', 'low') AND NOT relhastriggers") == 0
    prepare(pg, undo=True, **CURSOR)
    assert shape(pg) == before


def test_it_works_behind_a_pooler_and_despite_the_roles_time_outs(pg, pooler):
    pg.run(f"{PLAIN}; ALTER DATABASE {pg.name} SET statement_timeout = '20s'")
    pooled = pooler.route(pg)
    assert prepare(pooled, **CURSOR).applied and prepare(pooled, **LOG).applied
    assert pooled.value("SHOW statement_timeout") == "20s"


@pytest.mark.parametrize("options", ["WITHOUT ROWID", "STRICT", ""])
def test_sqlite_stamps_any_kind_of_table_even_with_recursive_triggers(lite_source, options):
    lite_source.run(f"CREATE TABLE t (a TEXT, rowid INTEGER, PRIMARY KEY (a, rowid)) {options}")
    prepare(lite_source, **CURSOR)
    lite_source.run("""PRAGMA recursive_triggers = ON; INSERT INTO t VALUES ('a', 1, '2001'), ('b', 1, NULL);
                       UPDATE t SET updated_at = '2001'""")
    assert lite_source.count("t", "updated_at > datetime('now', '-1 minute')") == 2


def test_sqlite_stamps_in_the_form_that_the_application_reads(lite_source):
    lite_source.run(
        "CREATE TABLE t (v, updated_at TEXT); INSERT INTO t VALUES (1, '2001-01-01T00:00:00Z')"
    )
    prepare(lite_source, **CURSOR)
    lite_source.run("UPDATE t SET v = 2")
    assert (
        lite_source.count("t", "updated_at > '2002' AND updated_at GLOB '????-??-??T??:??:??Z'")
        == 1
    )


@pytest.mark.parametrize(
    "trigger",
    [
        "BEFORE UPDATE ON t BEGIN SELECT RAISE(ABORT, 'append only'); END",
        "AFTER INSERT ON t BEGIN INSERT INTO copy SELECT * FROM t WHERE id = NEW.id; END",
        "AFTER INSERT ON copy BEGIN INSERT INTO t VALUES (NEW.id, NEW.v); END",
    ],
)
def test_sqlite_refuses_a_cursor_that_would_break_the_users_trigger(lite_source, trigger):
    lite_source.run(f"{PLAIN}; CREATE TABLE copy (id, v); CREATE TRIGGER own {trigger}")
    before = shape(lite_source)
    assert '"own"' in str(refusal(lite_source, **CURSOR))
    assert shape(lite_source) == before


@pytest.mark.parametrize(
    ("table", "key", "expected"),
    [
        ("id int PRIMARY KEY, v text)", None, "d"),
        ("id int PRIMARY KEY, v text); ALTER TABLE t REPLICA IDENTITY NOTHING", None, "d"),
        ("id int PRIMARY KEY, v text); ALTER TABLE t REPLICA IDENTITY FULL", None, "f"),
        ("id int PRIMARY KEY, v text)", "v", "f"),
        ("id int, v text, PRIMARY KEY (id) INCLUDE (v))", "v", "f"),
        ("id int PRIMARY KEY DEFERRABLE, v text)", None, "f"),
        ("id int NOT NULL UNIQUE, v text)", None, "i"),
        ("id int UNIQUE, v text)", None, "f"),
        (
            "id int PRIMARY KEY, v text NOT NULL UNIQUE);"
            " ALTER TABLE t REPLICA IDENTITY USING INDEX t_v_key",
            None,
            "f",
        ),
        ("id int, v json)", None, "f"),
    ],
)
def test_the_identity_covers_the_key_and_undo_restores_it(pg, table, key, expected):
    pg.run(f"CREATE TABLE t ({table}; INSERT INTO t VALUES (1, '1'), (2, '2')")
    before = shape(pg)
    prepare(pg, key=key, **LOG)
    assert (identity(pg), published(pg), prepare(pg, key=key, **LOG).sql) == (expected, ["t"], [])
    pg.run("UPDATE t SET v = '3' WHERE id = 1; DELETE FROM t")
    assert pg.count("pg_replication_slots", "database = current_database()") == 0
    prepare(pg, undo=True, **LOG)
    assert shape(pg) == before


@pytest.mark.parametrize(
    "key", ["", ", PRIMARY KEY (id)", ", UNIQUE (id)", ", PRIMARY KEY (id) DEFERRABLE"]
)
def test_a_later_partition_can_always_be_updated(pg, key):
    pg.run(PARTITIONED.format(key))
    prepare(pg, **LOG)
    pg.run(f"{LATER_PARTITION}; UPDATE t SET v = 'd'")
    assert ("later" in published(pg)) == key.endswith("KEY (id)")
    prepare(pg, **LOG)
    pg.run("DELETE FROM t")
    assert published(pg) == ["deep", "later", "low"]
    prepare(pg, undo=True, **LOG)
    assert {identity(pg, name) for name in ("deep", "later", "low")} == {"d"} and pg.count(
        "pg_publication"
    ) == 0


@pytest.mark.parametrize("seed", range(2))
def test_any_order_of_preparing_and_undoing_keeps_writes_working_and_leaves_no_trace(pg, seed):
    pg.run(f"""{PARTITIONED.format("")}; CREATE TABLE a (id int PRIMARY KEY, v text); CREATE TABLE b () INHERITS (a);
               CREATE TABLE c (id int NOT NULL UNIQUE, v text)""")
    before, dice = shape(pg), random.Random(seed)
    for _ in range(12):
        options = dice.choice([LOG, LOG | {"key": "v"}, CURSOR])
        prepare(pg, dice.choice("tac"), undo=dice.random() < 0.4, **options)
        pg.run(
            "; ".join(
                f"INSERT INTO {name} VALUES (5); UPDATE {name} SET v = 'x'; DELETE FROM {name}"
                for name in "tabc"
            )
        )
    for options in (LOG, CURSOR):
        tidegate.prepare(pg.url, undo=True, apply=True, **options)
    assert shape(pg) == before


@pytest.mark.parametrize("options", [LOG, CURSOR])
def test_an_open_writer_is_waited_out_and_never_queued_behind_for_long(pg, options):
    pg.run(PLAIN)
    with pg.transaction() as writer:
        writer.execute("UPDATE t SET v = 'c' WHERE id = 1")
        assert refusal(pg, retries=0, **options).exit_code == 75
        assert (pg.count("pg_publication"), pg.columns("t")) == (0, ["id", "v"])
    assert prepare(pg, **options).applied


def test_only_the_last_undo_drops_the_publication_and_only_our_idle_slots(pg, pg_target):
    pg.run(f"{PLAIN}; CREATE TABLE u (v text)")
    tidegate.prepare(pg.url, apply=True, **LOG)
    for database, slot in (
        (pg, "tidegate_ours"),
        (pg, "theirs"),
        (pg_target, "tidegate_elsewhere"),
    ):
        database.run(f"SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')")
    slots = "SELECT slot_name FROM pg_replication_slots ORDER BY 1"
    prepare(pg, "u", undo=True, **LOG)
    assert (published(pg), identity(pg, "u"), len(pg.rows(slots))) == (["t"], "d", 3)
    with closing(psycopg.connect(pg.url, replication="database", autocommit=True)) as reader:
        reader.pgconn.exec_(
            b"START_REPLICATION SLOT tidegate_ours LOGICAL 0/0 (proto_version '1', publication_names 'tidegate')"
        )
        error = refusal(pg, undo=True, **LOG)
        assert (error.code, error.exit_code, published(pg)) == ("slot_active", 75, ["t"])
    wait_for(lambda: not pg.count("pg_replication_slots", "active"))
    prepare(pg, undo=True, **LOG)
    assert (pg.count("pg_publication"), pg.rows(slots)) == (
        0,
        [("theirs",), ("tidegate_elsewhere",)],
    )


def test_undo_restores_the_identity_that_the_user_set_last(pg):
    pg.run("CREATE TABLE t (id int NOT NULL UNIQUE, v text); CREATE TABLE u (id int NOT NULL)")
    tidegate.prepare(pg.url, apply=True, **LOG)
    prepare(pg, key="v", **LOG)
    pg.run("CREATE UNIQUE INDEX own ON u (id); ALTER TABLE u REPLICA IDENTITY USING INDEX own")
    prepare(pg, undo=True, **LOG)
    assert (
        pg.value("SELECT obj_description(oid, 'pg_publication') FROM pg_publication").count("Table")
        == 1
    )
    prepare(pg, "u", undo=True, **LOG)
    assert (identity(pg), identity(pg, "u")) == ("d", "i")


def test_an_identity_that_another_publication_came_to_need_stays(pg):
    pg.run("CREATE TABLE t (v text); INSERT INTO t VALUES ('a')")
    prepare(pg, **LOG)
    pg.run("CREATE PUBLICATION theirs FOR ALL TABLES")
    assert codes(prepare(pg, undo=True, **LOG)) == {"identity_kept"}
    pg.run("UPDATE t SET v = 'b'")


def test_a_publication_that_leaves_changes_out_is_mended_unless_that_breaks_a_table(pg):
    pg.run(
        f"{PLAIN}; CREATE TABLE u (v text);"
        " CREATE PUBLICATION tidegate FOR TABLE t, u WITH (publish = 'insert')"
    )
    assert refusal(pg, **LOG).code == "cannot_prepare"
    pg.run("DROP TABLE u")
    prepare(pg, **LOG)
    assert pg.value("SELECT pubupdate AND pubdelete AND pubtruncate FROM pg_publication")


def test_filters_are_removed_from_our_publication_and_respected_in_others(pg):
    if pg.value("SELECT current_setting('server_version_num')::int") < 150000:
        pytest.skip("filters came with PostgreSQL 15")
    pg.run(
        f"{PLAIN}; CREATE PUBLICATION tidegate FOR TABLE t WHERE (id > 1);"
        " CREATE PUBLICATION theirs FOR TABLE t (id)"
    )
    assert '"theirs"' in str(refusal(pg, key="v", **LOG))
    prepare(pg, **LOG)
    assert pg.rows("SELECT rowfilter FROM pg_publication_tables WHERE pubname = 'tidegate'") == [
        (None,)
    ]


def test_it_says_what_to_do_about_wal_level(own_server):
    pg = own_server.database()
    pg.run(PLAIN)
    pg.run("ALTER SYSTEM SET wal_level = replica")
    own_server.restart()
    assert "wal_level = logical" in prepare(pg, **LOG).warnings[0].message
    assert "wal_level" in {finding.code for finding in tidegate.doctor(pg.url, **LOG).findings}


def test_a_generated_column_never_makes_updates_fail(pg):
    pg.run(
        "CREATE TABLE t (v int, twice int GENERATED ALWAYS AS (v * 2) STORED);"
        " INSERT INTO t VALUES (1)"
    )
    assert refusal(pg, key="twice", **LOG).code == "cannot_prepare"
    assert prepare(pg, **LOG).applied
    pg.run("UPDATE t SET v = 2")


MIGRATIONS = [
    "ALTER TABLE t RENAME id TO number",
    "ALTER TABLE t ALTER id TYPE text",
    "ALTER TABLE t DROP CONSTRAINT t_pkey",
    "ALTER TABLE t DROP id",
    "ALTER TABLE t REPLICA IDENTITY NOTHING",
    "ALTER TABLE t ALTER updated_at DROP DEFAULT, ALTER updated_at TYPE bigint USING 0,"
    " ALTER updated_at SET DEFAULT 0",
    "ALTER TABLE t RENAME TO u; CREATE SCHEMA s; ALTER TABLE u SET SCHEMA s;"
    " CREATE VIEW t AS TABLE s.u",
]


@pytest.mark.parametrize("migration", MIGRATIONS)
def test_no_migration_makes_the_writes_of_a_prepared_table_fail(pg, migration):
    pg.run(PLAIN)
    for options in (CURSOR, LOG, {"track": "changelog"}):
        prepare(pg, **options)
    pg.run(migration)
    pg.run(
        "UPDATE t SET v = 'c' WHERE v = 'a'; DELETE FROM t WHERE v = 'b'; INSERT INTO t"
        " VALUES ('3')"
    )
    assert (pg.count("t"), pg.count("t", "v = 'c'")) == (2, 1)


def test_a_partitioned_table_that_loses_its_key_stays_writable_and_undo_leaves_no_trace(pg):
    pg.run(PARTITIONED.format(", PRIMARY KEY (id)"))
    prepare(pg, **LOG)
    pg.run(f"ALTER TABLE t DROP CONSTRAINT t_pkey; {LATER_PARTITION}; UPDATE t SET v = 'd'")
    assert published(pg) == ["deep", "later", "low"]
    prepare(pg, undo=True, **LOG)
    assert {identity(pg, name) for name in ("deep", "later", "low")} == {"d"}
    assert pg.count("pg_event_trigger") == 0


def test_it_says_how_to_cap_the_log_that_a_slot_keeps(pg):
    pg.run(PLAIN)
    assert (
        "ALTER SYSTEM SET max_slot_wal_keep_size"
        in prepare(pg, apply=False, **LOG).warnings[0].message
    )


def test_a_changelog_never_records_an_excluded_column(db, lite):
    db.run("CREATE TABLE t (id integer PRIMARY KEY, ssn text NOT NULL UNIQUE)")
    assert '"ssn" is excluded' in str(refusal(db, track="changelog", key="ssn", exclude="SSN"))
    prepare(db, track="changelog")
    prepare(db, track="changelog", key="ssn")
    assert "--undo" in str(refusal(db, track="changelog", exclude="ssn"))
    assert "changelog_hidden" in codes(
        sync(db, lite, tables=["t"], track="changelog", exclude="ssn")
    )


def test_a_reader_can_print_the_sql_but_is_told_who_may_apply_it(orders):
    reader = orders.reader_url()
    for options in (LOG, CURSOR):
        assert prepare(reader, "orders", apply=False, **options).sql
        error = refusal(reader, "orders", **options)
        assert error.code == "no_privilege" and "owner" in str(error)


def test_what_cannot_be_prepared_is_refused_with_nothing_changed(pg, lite_source, duck_source):
    pg.run(f"{PLAIN}; CREATE VIEW v AS TABLE t; CREATE UNLOGGED TABLE u (id int)")
    lite_source.run(PLAIN)
    duck_source.run(PLAIN)
    before = shape(pg)
    errors = [
        refusal(pg),
        refusal(pg, track="cursor"),
        refusal(pg, "missing", **LOG),
        refusal(pg, "v", **LOG),
        refusal(pg, "u", **LOG),
        refusal(pg, key="missing", **LOG),
        refusal(pg, cursor="v"),
        refusal(pg, cursor="V"),
        refusal(pg, cursor="x" * 64),
        refusal(lite_source, **LOG),
        refusal(duck_source, **CURSOR),
        refusal("missing.db", **CURSOR),
    ]
    assert " ".join(error.code for error in errors) == (
        "bad_option conflicting_options no_such_table cannot_prepare cannot_prepare no_such_column"
        " bad_cursor no_such_column bad_option no_log cannot_prepare no_such_file"
    )
    assert shape(pg) == before and not Path("missing.db").exists()


def test_two_entries_of_one_table_print_its_script_once(pg):
    pg.run(PLAIN)
    tables = "{t: {cursor: changed}, history: {table: t, cursor: changed, mode: scd2}}"
    Path("tidegate.yaml").write_text(f"source: {pg}\ntarget: copy.db\ntables: {tables}\n")
    assert cli("prepare").stdout.count("CREATE TRIGGER") == 1


def test_each_table_of_a_pipeline_file_gets_what_its_own_tracker_needs(pg):
    pg.run(f"{PLAIN}; CREATE TABLE u (id int); CREATE TABLE w (id int)")
    tables = "{t: {cursor: changed}, u: {track: log}, w: {}}"
    Path("tidegate.yaml").write_text(f"source: {pg}\ntarget: ${{NOT_SET}}\ntables: {tables}\n")
    assert [table.table for table in tidegate.prepare(tables="u").tables] == ["u"]
    result = tidegate.prepare(apply=True)
    assert [(one.track, one.applied) for one in result.tables] == [
        ("cursor", True),
        ("log", True),
        ("auto", False),
    ]
    assert (pg.columns("t")[-1], published(pg)) == ("changed", ["u"])
