"""The audit: what a tracker misses reaches the target at once in a small table, and within a lap in
a large one.
"""

import json
import random
import time
from contextlib import closing

import pytest

import tidegate
from tests.support.command import changes, sync
from tests.support.compare import assert_same
from tests.support.items import (
    CURSOR,
    KEYS,
    LATER,
    adding,
    each_engine,
    ids,
    make_items,
    refused,
    run,
    stamp,
)
from tests.support.loads import instant
from tests.support.scenes import at_step, settle, warned
from tests.support.waiting import wait_for
from tidegate.engine.audit import laps, sweep

pytestmark = pytest.mark.in_turn

DAY = 86400
UNSEEN = f"UPDATE items SET qty = 0 WHERE id = 2; DELETE FROM items WHERE id = 3; {adding([0])}"


@pytest.fixture
def large(monkeypatch):
    """Tables of over 5 rows count as large."""
    monkeypatch.setattr(sweep, "SMALL_TABLE", 5)
    monkeypatch.setattr(sweep, "SMALL_TABLE_WITH_VERSIONS", 5)
    monkeypatch.setattr(laps, "_PIECE_ROWS", 7)


def let_time_pass(target, seconds):
    """Move the audit's stored times back."""
    for name, text in target.rows("SELECT table_name, details FROM _tidegate_state"):
        details = json.loads(text)
        lap = details["audit"]["lap"]
        for moment in ("started_at", "checked_at", "proved_at"):
            lap[moment] -= seconds
        stored = json.dumps(details).replace("'", "''")
        target.run(f"UPDATE _tidegate_state SET details = '{stored}' WHERE table_name = '{name}'")


def proved_ago(target):
    return time.time() - instant(run("status", target).proved_at).timestamp()


def mend_message(load):
    [message] = [warning.message for warning in load.warnings if warning.code == "audit_mended"]
    return message


# Small tables


@each_engine
@pytest.mark.parametrize("key", KEYS)
def test_every_change_that_a_cursor_misses_arrives_in_the_next_run(source, target, key):
    make_items(source, key=key)
    sync(source, target, **CURSOR)
    sync(source, target, **CURSOR)
    source.run(UNSEEN)
    load = sync(source, target, **CURSOR)
    assert_same(source, target, "items")
    assert (changes(load), load.mended) == (((1, 1, 1), 3) if KEYS[key] else ((2, 0, 2), 4))
    assert (load.load, load.read, load.audited) == ("incremental", 0, 40)
    again = sync(source, target, **CURSOR)
    assert (changes(again), warned(again) & {"audit_mended"}) == ((0, 0, 0), set())


def test_a_large_table_that_deletes_have_made_small_is_checked_whole_at_once(
    lite_source, duck, large
):
    sync(make_items(lite_source), duck, **CURSOR)
    lite_source.run("DELETE FROM items WHERE id > 5")
    assert sync(lite_source, duck, **CURSOR).deleted == 35


def test_a_mend_names_its_likely_cause_and_ordinary_changes_are_no_mend(pg, duck):
    sync(make_items(pg), duck, **CURSOR)
    pg.run(f"UPDATE items SET qty = 0, updated_at = {LATER} WHERE id = 1")
    load = sync(pg, duck, **CURSOR)
    assert (load.updated, load.mended, load.warnings) == (1, 0, [])
    pg.run("UPDATE items SET qty = 0 WHERE id = 2")
    message = mend_message(sync(pg, duck, **CURSOR))
    assert (
        message
        == 'The audit mended 1 row (1 different). Likely cause: an update did not set "updated_at".'
    )


def test_a_write_that_leaves_the_flag_set_arrives(source, lite):
    make_items(source).run("ALTER TABLE items ADD synced BOOLEAN")
    sync(source, lite, flag="synced")
    source.run("UPDATE items SET qty = 0 WHERE id = 2; DELETE FROM items WHERE id = 3")
    assert changes(sync(source, lite, flag="synced")) == (0, 1, 1)
    assert sync(source, lite, flag="synced", audit="0s").mended == 0


@pytest.mark.parametrize("options", [CURSOR, {"track": "xmin"}], ids=str)
def test_rows_follow_a_filter_that_moves_with_no_write(pg, lite, options):
    make_items(pg).run("CREATE TABLE wanted AS SELECT 1 AS id UNION SELECT 40")
    options = options | {"tables": "items", "where": "id IN (SELECT id FROM wanted)"}
    sync(pg, lite, **options)
    pg.run("UPDATE wanted SET id = 2 WHERE id = 1")
    assert "--where" in mend_message(sync(pg, lite, **options))
    assert ids(lite) == [2, 40]


def test_a_value_that_changes_back_unstamped_after_a_run_without_the_audit_arrives(
    lite_source, duck
):
    sync(make_items(lite_source), duck, **CURSOR)
    lite_source.run(f"UPDATE items SET qty = 0, updated_at = {LATER} WHERE id = 2")
    sync(lite_source, duck, audit="off", **CURSOR)
    lite_source.run(f"UPDATE items SET qty = 2, updated_at = '{stamp(2)}' WHERE id = 2")
    sync(lite_source, duck, **CURSOR)
    assert_same(lite_source, duck, "items")


@pytest.mark.parametrize("options", [{}, CURSOR, {"track": "checksum"}, {"mode": "scd2"}], ids=str)
def test_a_wrong_row_count_of_the_target_is_mended_at_once(pg, duck, options):
    sync(make_items(pg), duck, **options)
    duck.run("DELETE FROM items WHERE id <= 30; UPDATE items SET qty = 0 WHERE id = 31")
    load = sync(pg, duck, **options)
    assert (changes(load), load.mended) == ((30, 1, 0), 31)
    assert "someone changed the target" in mend_message(load)
    assert run("verify", pg, duck).status == "ok"


def test_a_second_row_of_a_key_in_the_target_is_removed(pg, duck):
    sync(make_items(pg), duck)
    duck.run("INSERT INTO items FROM items WHERE id = 5")
    assert changes(sync(pg, duck)) == (0, 0, 1)
    assert_same(pg, duck, "items")


def test_a_table_that_is_passed_over_as_idle_is_still_counted_and_audited(pg, lite):
    for name in "abc":
        make_items(pg, table=name)
    tidegate.sync(pg.url, lite.url)
    lite.run("DELETE FROM a WHERE id = 1; UPDATE b SET qty = 0 WHERE id = 1")
    first = tidegate.sync(pg.url, lite.url).tables
    assert first[0].mended == 1 and first[2].reason.endswith("no row changed since the last run")
    let_time_pass(lite, DAY)
    tidegate.sync(pg.url, lite.url)
    assert_same(pg, lite, "b")


def test_with_the_audit_off_nothing_is_compared(pg, lite):
    settle(make_items(pg), lite, audit="off", **CURSOR)
    pg.run(UNSEEN)
    let_time_pass(lite, 2 * DAY)
    load = sync(pg, lite, audit="off", **CURSOR)
    assert (changes(load), load.audited, warned(load)) == ((0, 0, 0), 0, {"deletes_ignored"})


# What it honours


def test_the_audit_keeps_to_start_end_and_the_transform(source, lite):
    transform = "SELECT * REPLACE (qty * 2 AS qty) FROM changes"
    options = {"start": stamp(11), "end": stamp(30), "transform": transform, **CURSOR}
    sync(make_items(source), lite, **options)
    lite.run(adding([1]))
    source.run(f"""UPDATE items SET qty = 7 WHERE id IN (2, 12, 40); DELETE FROM items WHERE id IN (3, 13);
                   UPDATE items SET qty = 0, updated_at = {LATER} WHERE id = 14""")
    assert changes(sync(source, lite, **options)) == (0, 1, 1)
    assert sync(source, lite, audit="0s", **options).mended == 0
    assert lite.rows("SELECT id, qty FROM items WHERE id < 15 ORDER BY id") == [
        (1, 1),
        (11, 22),
        (12, 14),
        (14, 28),
    ]


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"deletes": "ignore"}, [(2, 0), (3, 3)]),
        ({"deletes": "mark"}, [(2, 0), (3, 3)]),
        ({"mode": "append"}, [(2, 0), (2, 2), (3, 3)]),
        ({"mode": "scd2"}, [(2, 0), (2, 2), (3, 3)]),
        ({"mode": "delete+insert", "key": "shelf"}, [(2, 0)]),
    ],
    ids=str,
)
def test_the_audit_mends_through_the_mode_and_only_once(pg, duck, options, rows):
    settle(make_items(pg), duck, **options, **CURSOR)
    pg.run(UNSEEN)
    sync(pg, duck, **options, **CURSOR)
    assert duck.rows("SELECT id, qty FROM items WHERE id IN (2, 3) ORDER BY id, qty") == rows
    assert sync(pg, duck, audit="0s", **options, **CURSOR).mended == 0
    assert run("verify", pg, duck).status == "ok"


def test_a_column_that_changes_with_each_read_does_not_append_the_table_again(pg, lite):
    options = {
        "query": "SELECT *, now() AS read_at FROM items",
        "into": "items",
        "mode": "append",
        **CURSOR,
    }
    sync(make_items(pg), lite, start=stamp(1), **options)
    with refused("unstable_values", lite):
        sync(pg, lite, start=stamp(1), **options)


def test_a_mend_commits_with_the_load_or_not_at_all(pg, lite):
    settle(make_items(pg), lite, **CURSOR)
    pg.run(UNSEEN)
    with refused("too_many_deletes", lite):
        sync(pg, lite, max_deletes="0", **CURSOR)
    assert sync(pg, lite, **CURSOR).mended == 3


def test_a_write_after_the_snapshot_opened_is_left_for_the_next_run(pg, lite):
    sync(make_items(pg), lite, **CURSOR)
    with at_step("snapshot_open", lambda: pg.run(UNSEEN)):
        assert sync(pg, lite, audit="0s", **CURSOR).mended == 0
    assert sync(pg, lite, **CURSOR).mended == 3


@each_engine
def test_values_that_trade_places_in_the_target_are_mended(source, target):
    source.run("""CREATE TABLE items (id INTEGER PRIMARY KEY, a TEXT, b TEXT);
                  INSERT INTO items VALUES (1, NULL, ''), (2, 'ab', 'c'), (3, 'p', 'p'), (4, 'q', 'q')""")
    sync(source, target)
    for damage in ("a = b, b = a WHERE id = 1", "a = 'a', b = 'bc' WHERE id = 2"):
        target.run(f"UPDATE items SET {damage}")
        assert sync(source, target, audit="0s").mended == 1
    assert_same(source, target, "items")


# Large tables


@each_engine
@pytest.mark.parametrize("key", ["integer", "text", "composite"])
def test_a_lap_compares_each_row_once_and_takes_its_span(source, target, key, large):
    sync(make_items(source, key=key), target)
    audited = []
    for _ in range(8):
        let_time_pass(target, DAY / 4)
        audited.append(sync(source, target).audited)
        assert proved_ago(target) < 2 * DAY
    assert audited == [10] * 8
    assert DAY - 60 < proved_ago(target) < DAY + 60


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.in_turn
def test_any_missed_change_or_damage_is_mended_within_one_lap(lite_source, duck, key, seed, large):
    dice = random.Random(f"{key} {seed}")
    sync(make_items(lite_source, key=key), duck, **CURSOR)
    for number in range(100, 104):
        database = dice.choice([lite_source, duck])
        row = dice.choice(ids(database))
        statements = [
            f"DELETE FROM items WHERE id = {row}",
            f"UPDATE items SET qty = {-number} WHERE id = {row}",
        ]
        database.run(dice.choice([*statements, adding([-number])]))
        elapsed = 0
        while elapsed < 1.1 * DAY:  # a slice has whole rows, so the lap may end one run late
            step = dice.uniform(0.2, 0.7) * DAY
            let_time_pass(duck, step)
            sync(lite_source, duck, **CURSOR)
            elapsed += step
        assert_same(lite_source, duck, "items")


def test_one_slice_that_differs_has_all_rows_compared_at_once(lite_source, duck, large):
    sync(make_items(lite_source), duck, **CURSOR)
    lite_source.run("UPDATE items SET qty = 0 WHERE id IN (2, 30)")
    assert sync(lite_source, duck, **CURSOR).audited == 0
    let_time_pass(duck, DAY / 10)
    load = sync(lite_source, duck, **CURSOR)
    assert (load.audited, load.mended) == (40, 2)
    assert proved_ago(duck) < 60


def test_slices_cannot_empty_a_target_bit_by_bit(lite_source, duck, large):
    sync(make_items(lite_source, 400), duck, **CURSOR)
    lite_source.run("DELETE FROM items WHERE id % 10 > 0")
    let_time_pass(duck, DAY / 100)
    with refused("too_many_deletes", duck):
        sync(lite_source, duck, **CURSOR)


def test_a_source_that_always_differs_is_not_compared_whole_in_each_run(pg, duck, large):
    sync(make_items(pg), duck, **CURSOR)
    audited = []
    for _ in range(5):
        duck.run("UPDATE items SET qty = -1")
        let_time_pass(duck, DAY / 10)
        audited.append(sync(pg, duck, **CURSOR).audited)
    assert audited == [40, 40, 40, 4, 4]


def write_counted(pg, sql):
    """A session reports its statistics when it ends."""
    counted = (
        "SELECT n_tup_ins + n_tup_upd + n_tup_del FROM pg_stat_user_tables WHERE relname = 'items'"
    )
    before = pg.rows(counted)
    with closing(pg.connect()) as connection:
        connection.execute(sql)
    wait_for(lambda: pg.rows(counted) != before, "the statistics")


def test_postgres_counters_reveal_missed_writes_before_the_lap_does(pg, duck, large):
    write_counted(make_items(pg, 0), adding(range(1, 41)))
    sync(pg, duck, **CURSOR)
    write_counted(pg, f"UPDATE items SET qty = 0, updated_at = {LATER} WHERE id = 1")
    assert sync(pg, duck, **CURSOR).audited == 0
    write_counted(pg, UNSEEN)
    assert sync(pg, duck, **CURSOR).mended == 3
    assert_same(pg, duck, "items")


def test_stated_deletes_are_found_in_each_run_of_a_large_table(lite_source, duck, large):
    sync(make_items(lite_source), duck, **CURSOR)
    lite_source.run("DELETE FROM items WHERE id = 30")
    assert sync(lite_source, duck, **CURSOR).deleted == 0
    load = sync(lite_source, duck, deletes="apply", **CURSOR)
    assert (load.deleted, load.mended) == (1, 0)


def test_a_lake_table_is_mended_and_a_clean_audit_writes_no_data(pg, lake, large):
    sync(make_items(pg, key="text"), lake, **CURSOR)
    files = sorted(lake.path.glob("items/*.parquet"))
    assert files and sync(pg, lake, audit="0s", **CURSOR).audited == 40
    assert sorted(lake.path.glob("items/*.parquet")) == files
    pg.run(UNSEEN)
    assert sync(pg, lake, audit="0s", **CURSOR).mended == 3
    assert_same(pg, lake, "items")


# Where it shows


def test_plan_status_metrics_and_report_show_the_audit(lite_source, duck, tmp_path):
    sync(make_items(lite_source), duck, **CURSOR)
    let_time_pass(duck, DAY / 4)
    planned = run("plan", lite_source, duck, **CURSOR).audit
    assert (
        planned
        == "checks all rows for missed changes, and compares about 10 of 40 rows, in a 1d lap"
    )
    lite_source.run(UNSEEN)
    sync(lite_source, duck, audit="0s", **CURSOR)
    [last, _] = run("status", duck, history=2).history
    assert (last.audited, last.mended) == (40, 3)
    metrics = tidegate.status(duck.url, prometheus=True).prometheus
    assert 'tidegate_last_run_mended_rows{pipeline="default",table="items"} 3' in metrics
    assert "tidegate_proved_timestamp_seconds{" in metrics
    tidegate.report(duck.url, output=str(tmp_path / "report.html"))
    assert "3 rows in 2 runs" in (tmp_path / "report.html").read_text()
