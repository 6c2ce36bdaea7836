"""No row is lost on a standby, or when the source is promoted, restarted, crashed or wraps its
transaction ids.
"""

import shutil

import pytest

from tests.conftest import skipping_if_missing
from tests.support.command import changes, sync
from tests.support.compare import assert_same
from tests.support.host import hand_over
from tests.support.scenes import (
    BY_ID,
    BY_STAMP,
    BY_XMIN,
    EVENTS,
    add,
    at_step,
    each_tracker,
    failure,
    settle,
    warned,
)
from tests.support.server import PostgresServer
from tests.support.waiting import wait_for

ALL = {"by_stamp": BY_STAMP, "by_id": BY_ID, "by_xmin": BY_XMIN}


@pytest.fixture(scope="module")
def standby():
    with (
        skipping_if_missing(),
        PostgresServer(wal_writer_delay="10ms") as primary,
        primary.standby(max_standby_streaming_delay=0) as replica,
    ):
        yield replica


@pytest.fixture
def primary(standby):
    database = standby.primary.new_database()
    database.run(EVENTS)
    standby.wait_for_replay()
    return database


def sync_all(source, target):
    """One copy of `events` for each tracker."""
    return {name: sync(source, target, into=name, **how) for name, how in ALL.items()}


def assert_all_same(source, target):
    for name in ALL:
        assert_same(source, target, "events", into=name)


@each_tracker
@pytest.mark.parametrize("knows_primary", [False, True], ids=["alone", "with_primary"])
@pytest.mark.in_turn
def test_a_slow_row_arrives_from_a_standby(standby, primary, lite, how, knows_primary):
    reader = primary.reader_url()
    replica = reader.replace(str(standby.primary.port), str(standby.port))
    how = how | ({"primary": reader} if knows_primary else {})
    standby.wait_for_replay()
    settle(replica, lite, **how)
    with primary.transaction() as slow:
        slow.execute(f"SAVEPOINT s; {add('slow')}; RELEASE s")
        primary.run(add("quick"))
        standby.wait_for_replay()
        settle(replica, lite, **how)
    standby.wait_for_replay()
    result = sync(replica, lite, **how)
    assert (result.read, changes(result)) == (1, (1, 0, 0))
    assert ("cursor_unordered" in warned(result)) == ("cursor" in how and not knows_primary)


def test_a_commit_that_the_standby_has_yet_to_replay_arrives(standby, primary, lite):
    replica, how = standby.database(primary.name), BY_ID | {"primary": primary.url, "timeout": "1s"}
    with primary.connect() as slow:
        slow.execute(f"BEGIN; {add('slow')}")
        primary.run(add("quick"))
        standby.wait_for_replay()
        settle(replica, lite, **how)
        with standby.paused():
            slow.execute("COMMIT")
            assert "cursor_unordered" in warned(sync(replica, lite, **how))
    standby.wait_for_replay()
    sync(replica, lite, **how)
    assert_same(primary, lite, "events")


@each_tracker
def test_a_standby_that_is_behind_the_last_run_undoes_nothing(standby, primary, lite, how):
    replica = standby.database(primary.name)
    with standby.paused():
        primary.run("UPDATE events SET note = 'newer'")
        sync(primary, lite, **how)
        assert failure(replica, lite, retries=0, **how).code == "replica_behind"
        assert_same(primary, lite, "events")
        sync(replica, lite, full_refresh=True, **how)
    standby.wait_for_replay()
    sync(replica, lite, **how)
    assert_same(primary, lite, "events")


def test_a_primary_of_another_database_is_refused(standby, primary, pg, lite):
    error = failure(standby.database(primary.name), lite, primary=pg.url, **BY_ID)
    assert (error.exit_code, "is not the primary" in str(error)) == (2, True)


def test_a_query_that_the_standby_cancels_is_tried_again_or_named_with_its_fix(
    standby, primary, lite
):
    replica = standby.database(primary.name)

    def conflict():
        primary.run("BEGIN; LOCK events; COMMIT")
        standby.wait_for_replay()
        wait_for(lambda: not replica.count("pg_locks", "relation = 'events'::regclass"))

    with at_step("snapshot_open", conflict):
        assert "hot_standby_feedback" in str(failure(replica, lite, retries=0))
    with at_step("snapshot_open", conflict):
        sync(replica, lite)
    assert_same(primary, lite, "events")


def test_a_promoted_standby_that_lacks_the_last_rows_is_read_again(own_server, lite):
    old = own_server.new_database()
    old.run(EVENTS)
    with own_server.standby() as replica:
        replica.stop()
        old.run(f"{add('never replicated')}; {add('nor this')}")
        for _ in range(3):
            sync_all(old, lite)
        own_server.stop()
        replica.start()
        replica.promote()
        new = replica.database(old.name)
        new.run("UPDATE events SET note = 'changed' WHERE id = 1")
        new.run("INSERT INTO events (id, note) VALUES (4, 'same id'), (5, 'another row')")
        assert failure(new, lite, into="by_id", on_reload="fail", **BY_ID).code == "reload_needed"
        assert {result.load for result in sync_all(new, lite).values()} == {"full"}
        assert_all_same(new, lite)
        assert {result.read for result in sync_all(new, lite).values()} == {0}


def test_a_prepared_transaction_arrives_across_a_restart_and_a_crash(own_server, lite):
    source = own_server.new_database()
    source.run(EVENTS)
    for mode in ("fast", "immediate"):
        source.run(f"BEGIN; {add(mode)}; PREPARE TRANSACTION 'slow'")
        source.run(add("quick"))
        sync_all(source, lite)
        own_server.restart(mode)
        for _ in range(3):
            sync_all(source, lite)
        source.run("COMMIT PREPARED 'slow'")
        sync_all(source, lite)
        assert_all_same(source, lite)


def test_transaction_ids_that_a_crash_issues_again_hide_no_row(own_server, lite):
    source = own_server.new_database()
    source.run(f"{EVENTS}; CHECKPOINT")
    with source.connect() as session:
        for _ in range(20):
            session.execute("BEGIN; SELECT pg_current_xact_id(); ROLLBACK")
    sync_all(source, lite)
    own_server.restart("immediate")
    for number in range(30):
        source.run(add(number))
    sync_all(source, lite)
    assert_all_same(source, lite)


def test_tracking_carries_on_when_transaction_ids_pass_two_to_the_32(lite):
    with skipping_if_missing(), PostgresServer(autovacuum="off") as server:
        source = server.database()
        source.run(EVENTS)
        source.run("VACUUM FREEZE")
        server.stop()
        server._call("pg_resetwal", "-x", 2**32 - 10, "-u", 2**32 - 1000, "--pgdata", server.data)
        last_segment = server.data / "pg_xact" / "0FFF"
        last_segment.write_bytes(bytes(256 << 10))
        shutil.copymode(server.data / "pg_xact" / "0000", last_segment)
        hand_over(last_segment)
        server.start()
        sync_all(source, lite)
        with source.transaction() as slow:
            slow.execute(add("slow"))
            for _ in range(5):
                for number in range(4):
                    source.run(add(number))
                assert {result.read for result in sync_all(source, lite).values()} == {4}
        assert source.value("SELECT pg_current_xact_id()::text::bigint") > 2**32
        assert {result.read for result in sync_all(source, lite).values()} == {1}
        assert_all_same(source, lite)
