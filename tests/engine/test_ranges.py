"""A large read goes in key ranges: it resumes, misses nothing that changed meanwhile, and shows
whole or not at all.
"""

import random
import time

import pytest

import tidegate
from tests.support.command import cli
from tests.support.compare import assert_same
from tests.support.items import CURSOR, LATER, adding, each_engine, ids, make_items, run
from tests.support.logged import slots
from tests.support.scenes import at_step
from tidegate.engine.chunked import executor

SMALL = {"range_rows": 10, "retries": 0}
# Behind the ranges that are in, ahead of them, and across.
CHANGE = f"""
UPDATE items SET qty = -1, updated_at = {LATER} WHERE id IN (2, 95);
DELETE FROM items WHERE id IN (3, 96);
UPDATE items SET id = 500, shelf = 9, code = 'moved on', made = {LATER}, updated_at = {LATER} WHERE id = 4;
UPDATE items SET id = -5, shelf = -9, code = '', made = '2001-01-01 00:00:00', updated_at = {LATER} WHERE id = 97;
{adding([900])}
"""


def stopped(command, *ends, ranges=4, step="range_committed", **options):
    def stop():
        raise RuntimeError("stopped")

    with at_step(step, stop, skip=ranges - 1), pytest.raises(RuntimeError, match="stopped"):
        run(command, *ends, **SMALL | options)


def own_tables(target):
    return sorted(name for name in target.all_tables() if name.startswith("_tidegate_load"))


def assert_done(source, target, **options):
    assert_same(source, target, "items")
    assert own_tables(target) == []
    assert [table.table for table in tidegate.status(str(target)).tables] == ["items"]
    again = run("sync", source, target, **SMALL | options)
    assert (again.load, again.inserted, again.updated, again.deleted) == ("incremental", 0, 0, 0)


@each_engine
@pytest.mark.parametrize("key", ["text", "timestamp"])
def test_a_first_load_resumes_and_misses_nothing_that_changed_meanwhile(source, target, key):
    make_items(source, 100, key)
    stopped("sync", source, target)
    assert target.tables() == []
    source.run(CHANGE)

    load = run("sync", source, target, jobs=2, **SMALL)

    assert (load.load, load.inserted) == ("full", 99)
    assert load.read < 90 and "4 of them by an earlier run" in load.reason
    assert_done(source, target)


@pytest.mark.parametrize(
    "options",
    [
        CURSOR | {"deletes": "apply"},
        {"track": "log"},
        {"track": "changelog"},
        {"track": "checksum"},
    ],
    ids=["cursor", "log", "changelog", "checksum"],
)
def test_each_tracker_catches_up_from_before_the_first_range(pg, duck, options):
    make_items(pg, 100)
    if options.get("track") in ("log", "changelog"):
        tidegate.prepare(str(pg), tables=["items"], track=options["track"], apply=True)
    stopped("sync", pg, duck, **options)
    pg.run(CHANGE)

    with at_step(
        "range_committed",
        lambda: pg.run(f"UPDATE items SET qty = 0, updated_at = {LATER} WHERE id = 7"),
    ):
        load = run("sync", pg, duck, verify=True, **SMALL | options)

    assert load.read < 80 and load.verify.status == "ok"
    assert_done(pg, duck, **options)


def test_mysql_splits_binary_and_case_blind_keys_and_takes_a_stage(mariadb, mariadb_server):
    target = mariadb_server.new_database()
    mariadb.run("CREATE TABLE items (a varchar(9), b varbinary(9), qty int, PRIMARY KEY (a, b))")
    mariadb.run(
        "INSERT INTO items SELECT elt(seq % 3 + 1, 'a', 'B', 'é'), unhex(hex(seq + 150)), 0"
        " FROM seq_1_to_100"
    )
    stopped("sync", mariadb, target)
    mariadb.run("UPDATE items SET qty = 1 ORDER BY a, b LIMIT 1")

    load = run("sync", mariadb, target, jobs=2, **SMALL)

    assert load.read < 80 and "11 key ranges" in load.reason
    assert_done(mariadb, target)


def test_a_row_that_changes_and_changes_back_is_not_kept_as_it_was_between(lite_source, duck):
    make_items(lite_source, 100)
    stopped("sync", lite_source, duck, ranges=1)
    lite_source.run("UPDATE items SET qty = 0 WHERE id = 25")
    stopped("sync", lite_source, duck)
    lite_source.run("UPDATE items SET qty = 25 WHERE id = 25")

    run("sync", lite_source, duck, **SMALL)

    assert_done(lite_source, duck)


def test_a_large_value_that_the_log_leaves_out_follows_its_row_to_a_range_already_read(pg, duck):
    make_items(pg, 100).run("ALTER TABLE items ADD body text, ALTER body SET STORAGE EXTERNAL")
    pg.run("UPDATE items SET body = repeat('x', 9000) WHERE id = 97")
    tidegate.prepare(str(pg), tables=["items"], track="log", apply=True)
    stopped("sync", pg, duck, track="log")
    pg.run(CHANGE)

    run("sync", pg, duck, track="log", **SMALL)

    assert_done(pg, duck, track="log")


def test_another_tables_sync_does_not_free_the_log_that_an_unfinished_load_needs(pg, duck):
    make_items(make_items(pg, 100), 1, table="other")
    tidegate.prepare(str(pg), tables=["items", "other"], track="log", apply=True)
    stopped("sync", pg, duck, tables=["items"], track="log")
    pg.run(CHANGE)
    for _ in range(2):
        run("sync", pg, duck, tables=["other"], track="log")

    assert run("sync", pg, duck, tables=["items"], track="log", **SMALL).read < 80
    assert_same(pg, duck, "items")


@pytest.mark.parametrize(
    ("target", "step", "times"),
    [
        ("sqlite", "range_written", 3),
        ("duckdb", "saved", 1),
        ("postgres", "saved", 1),
        ("duckdb", "committed", 1),
    ],
    indirect=["target"],
)
def test_readers_see_the_old_table_until_a_refresh_is_whole(pg, target, step, times):
    make_items(pg, 100)
    run("sync", pg, target, **CURSOR)
    target.run("CREATE VIEW few AS SELECT id FROM items")
    pg.run("UPDATE items SET qty = 0; DELETE FROM items WHERE id = 50")
    stopped("sync", pg, target, step=step, ranges=times, full_refresh=True, **CURSOR)
    assert target.count("items", "qty = 0") == (99 if step == "committed" else 0)

    load = run("sync", pg, target, full_refresh=step != "committed", **SMALL | CURSOR)

    assert (load.updated, load.deleted) == ((0, 0) if step == "committed" else (99, 1))
    assert target.count("few") == 99
    assert_done(pg, target, **CURSOR)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("postgres", {"mode": "scd2"} | CURSOR),
        ("duckdb", {"mode": "scd2"} | CURSOR),
        ("postgres", {"mode": "append"} | CURSOR),
        ("sqlite", {"mode": "append"} | CURSOR),
        ("duckdb", {"mode": "replace"}),
        ("sqlite", {"mode": "delete+insert", "key": "shelf"}),
        ("duckdb", {"deletes": "mark"}),
        ("postgres", {"stamp": True, "where": "id <> 2", "exclude": "code"}),
        ("postgres", {"transform": "SELECT id, qty * 2 AS twice FROM changes"}),
        ("sqlite", {"start": "2020-01-10", "end": "2020-03-20"} | CURSOR),
        ("postgres", {"track": "full", "atomic": True}),
    ],
    indirect=["target"],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_a_load_in_ranges_gives_what_one_in_a_piece_does(pg, target, options):
    make_items(pg, 100)
    stopped("sync", pg, target, **options)
    pg.run(
        CHANGE.replace("DELETE FROM items WHERE id IN (3, 96);", "").replace(
            "WHERE id = 4;", "WHERE false;"
        )
    )
    options = {"tables": ["items"]} | options

    for again in ({}, {"full_refresh": True}):
        ranged = run("sync", pg, target, jobs=2, **SMALL | options | again)
        whole = run("sync", pg, target, into="whole", **options | again)
        # A row that was stamped past the end meanwhile waits, as it does after any load.
        if "end" in options:
            assert ids(target, "id > 9") == ids(target, "id > 9", "whole")
            return
        columns = [
            name
            for name in target.columns("whole")
            if name not in ("version_key", "_load_id", "_loaded_at")
        ]
        rows = (
            sorted(target.rows(f"SELECT {', '.join(columns)} FROM {name}"), key=repr)
            for name in ("items", "whole")
        )
        assert next(rows) == next(rows) and target.columns("items") == target.columns("whole")
        assert "key ranges" in ranged.reason and "key ranges" not in whole.reason
        assert (ranged.inserted, ranged.updated, ranged.deleted) == (
            whole.inserted,
            whole.updated,
            whole.deleted,
        )
        pg.run(
            "UPDATE items SET qty = 7, updated_at = '2022-01-01'"
            f" WHERE id = 8; {adding([901 + len(again)])}"
        )


def test_a_new_table_has_its_key_and_can_be_loaded_in_ranges_again(pg, pg_target):
    make_items(pg, 100)
    for _ in range(2):
        run("sync", pg, pg_target, **SMALL)
        keys = pg_target.rows(
            "SELECT conname FROM pg_constraint WHERE conrelid = 'items'::regclass AND contype = 'p'"
        )
        assert [name[:16] for (name,) in keys] == ["_tidegate_items_"]
        pg_target.run("DROP TABLE items")


@each_engine
def test_a_backfill_resumes_and_does_not_undo_a_sync_that_came_between(source, target):
    make_items(source, 100)
    watermark = run("sync", source, target, **CURSOR).watermark
    source.run("UPDATE items SET qty = 0")
    span = {"tables": ["items"], "from_": 11, "to": 91, "by": "id"}
    stopped("backfill", source, target, **span)
    source.run(
        f"UPDATE items SET qty = 5, updated_at = {LATER} WHERE id = 12; DELETE FROM items"
        " WHERE id = 13"
    )
    between = run("sync", source, target, **CURSOR)
    assert "unfinished_load" in [warning.code for warning in between.warnings]

    load = run("backfill", source, target, **SMALL | span)

    assert load.read < 60 and load.watermark == between.watermark != watermark
    assert ids(target, "qty = 0 AND id BETWEEN 11 AND 90") == [11, *range(14, 91)]
    assert (target.value("SELECT qty FROM items WHERE id = 12"), own_tables(target)) == (5, [])


def test_a_backfill_under_the_log_takes_the_logged_changes_along(pg, duck):
    make_items(pg, 100)
    tidegate.prepare(str(pg), tables=["items"], track="log", apply=True)
    run("sync", pg, duck, track="log")
    duck.run("UPDATE items SET qty = NULL WHERE id BETWEEN 11 AND 90")
    pg.run(CHANGE)

    run("backfill", pg, duck, tables=["items"], from_=11, to=91, by="id", **SMALL)

    assert_done(pg, duck, track="log")


@pytest.mark.parametrize(
    ("change", "options"),
    [
        ("ALTER TABLE items ADD note text DEFAULT 'x'", {}),
        ("TRUNCATE items; " + adding(range(200, 260)), {}),
        ("DELETE FROM items WHERE id > 5", {}),
        ("SELECT 1", {"where": "id > 5"}),
    ],
    ids=["column", "truncated", "shrunk", "filter"],
)
def test_staged_rows_that_no_longer_fit_are_not_published(pg, duck, change, options):
    make_items(pg, 100)
    stopped("sync", pg, duck)
    pg.run(change)

    run("sync", pg, duck, **SMALL | options)

    assert_same(pg, duck, "items", where=options.get("where", "true"))
    assert own_tables(duck) == []


def test_a_table_that_is_altered_between_two_ranges_is_read_anew(pg, duck):
    make_items(pg, 100)
    with at_step(
        "range_committed",
        lambda: pg.run("ALTER TABLE items ALTER qty TYPE text USING qty || 'x'"),
        skip=2,
    ):
        run("sync", pg, duck, **SMALL)
    assert_done(pg, duck)


def test_a_column_that_a_value_widened_stays_so_when_the_load_resumes(pg, duck):
    make_items(pg, 100).run(
        "ALTER TABLE items ADD ratio numeric; UPDATE items SET ratio = 1e-20 WHERE id = 15"
    )
    stopped("sync", pg, duck, ranges=6)

    assert run("sync", pg, duck, **SMALL).read == 50
    assert_done(pg, duck)


def test_a_stage_that_someone_dropped_is_filled_anew(pg, pg_target):
    make_items(pg, 100)
    stopped("sync", pg, pg_target)
    pg_target.run(f"DROP TABLE {own_tables(pg_target)[0]}")

    assert run("sync", pg, pg_target, **SMALL).read == 100
    assert_done(pg, pg_target)


def test_a_range_that_is_carried_twice_arrives_once(pg, target, monkeypatch):
    make_items(pg, 100)
    copy_ranges = executor.ThreadExecutor.copy_ranges
    monkeypatch.setattr(
        executor.ThreadExecutor,
        "copy_ranges",
        lambda self, task, parts, *rest: copy_ranges(
            self, task, sorted(parts * 2, key=lambda part: part.number), *rest
        ),
    )

    assert run("sync", pg, target, jobs=2, range_rows=10).read == 100
    assert_done(pg, target)


def test_a_second_run_is_turned_away_between_two_ranges(pg, pg_target):
    make_items(pg, 100)
    with at_step(
        "range_committed", lambda: cli("sync", pg, pg_target, "--range-rows", 10, code=75)
    ):
        run("sync", pg, pg_target, **SMALL)
    assert_done(pg, pg_target)


def test_no_snapshot_of_the_source_outlasts_a_range(pg, duck):
    make_items(pg, 100)
    held = []
    count = (
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
        " AND backend_xmin IS NOT NULL"
    )
    with at_step(
        "range_committed",
        lambda: held.append(pg.value(f"{count} AND application_name LIKE 'tidegate%'")),
        skip=2,
    ):
        run("sync", pg, duck, **SMALL)
    assert held == [0]


def test_a_killed_command_shows_as_loading_and_can_be_forgotten(pg, duck):
    make_items(pg, 100)
    tidegate.prepare(str(pg), tables=["items"], track="log", apply=True)
    arguments = (pg, duck, "--track", "log", "--range-rows", 10)
    cli("sync", *arguments, env={"TIDEGATE_FAILPOINT": "range_committed"}, code=-9)

    assert [(one.table, one.status) for one in tidegate.status(str(duck)).tables] == [
        ("items", "loading")
    ]
    assert "11 key ranges, resuming" in run("plan", pg, duck, track="log", range_rows=10).reason
    assert slots(pg) == 1
    run("reset", duck, tables=["items"], forget=True)
    assert (own_tables(duck), slots(pg), tidegate.status(str(duck)).tables) == ([], 0, [])


def test_a_table_with_no_key_and_no_row_addresses_says_that_it_cannot_resume(lite_source, duck):
    make_items(lite_source, 100, "none", table="plain")
    lite_source.run(
        "CREATE TABLE items AS SELECT id AS rowid, shelf AS _rowid_, qty AS oid FROM plain;"
        " DROP TABLE plain"
    )
    load = run("sync", lite_source, duck, **SMALL)
    assert [warning.code for warning in load.warnings] == ["not_resumable"]
    assert_same(lite_source, duck, "items")


def test_skewed_and_odd_keys_split_evenly(source, duck):
    rng = random.Random(1)
    words = {"".join(rng.choices("aAéß '\\%_-", k=rng.randint(0, 4))) for _ in range(150)}
    keys = sorted((rng.choice([0] * 20 + [-(2**63), 2**63 - 1]), word) for word in words)
    source.run("CREATE TABLE items (a BIGINT NOT NULL, b TEXT NOT NULL, PRIMARY KEY (a, b))")
    source.run(
        "INSERT INTO items VALUES "
        + ", ".join(f"""({a}, '{b.replace("'", "''")}')""" for a, b in keys)
    )

    stopped("sync", source, duck, step="saved", ranges=1)

    sizes = [
        size for (size,) in duck.rows(f"SELECT filled FROM {own_tables(duck)[1]} ORDER BY part")
    ]
    assert sizes == [10] * (len(keys) // 10) + [len(keys) % 10]
    assert run("sync", source, duck, **SMALL).read == 0
    assert_same(source, duck, "items")


@pytest.mark.parametrize("options", [{}, SMALL | {"jobs": 4}], ids=["whole", "ranges"])
def test_the_rate_limit_holds_over_all_jobs(pg, pg_target, options):
    make_items(pg, 100)
    started = time.monotonic()
    run("sync", pg, pg_target, rate_limit=80, **options)
    assert time.monotonic() - started >= 100 / 80
