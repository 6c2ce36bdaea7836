"""Tables load side by side by default, but only where that can do no harm."""

import pytest

import tidegate
from tests.support.compare import assert_same
from tests.support.items import adding, make_items
from tidegate.engine.runner import Runner

NAMES = ["a", "b", "c", "d", "e"]


@pytest.fixture
def jobs_of(pg, monkeypatch):
    """A function that runs a command on many cores, and returns its number of jobs."""
    monkeypatch.setattr("tidegate.engine.jobs.cores", lambda: 64)
    for name in NAMES:
        make_items(pg, 5, table=name)
    widths = []
    each = Runner.each

    def noting_width(runner, items, work, jobs):
        widths.append(min(jobs, len(items)))
        return each(runner, items, work, jobs)

    monkeypatch.setattr(Runner, "each", noting_width)

    def run(command, source, target, **options):
        widths.clear()
        assert command(str(source), str(target), **options).status == "ok"
        return max(widths)

    return run


def test_four_tables_load_and_verify_at_once_between_servers(pg, pg_target, jobs_of):
    assert jobs_of(tidegate.sync, pg, pg_target) == 4
    assert jobs_of(tidegate.verify, pg, pg_target) == 4
    for name in NAMES:
        assert_same(pg, pg_target, name)


@pytest.mark.parametrize(
    "options",
    [
        {"jobs": 1},
        {"tables": NAMES[:3]},
        {"verify": True},
        {"after": "SELECT 1"},
        {"transform": "FROM changes"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_some_options_keep_one_table_at_a_time(pg, pg_target, jobs_of, options):
    assert jobs_of(tidegate.sync, pg, pg_target, **options) == 1


def test_large_tables_are_compared_one_at_a_time(pg, pg_target, jobs_of, monkeypatch):
    tidegate.sync(pg.url, pg_target.url)
    monkeypatch.setattr("tidegate.plans.text_digests.MOST_ROWS", 4)

    assert jobs_of(tidegate.verify, pg, pg_target) == 1


def test_a_target_in_this_process_takes_one_table_at_a_time(pg, duck, jobs_of):
    assert jobs_of(tidegate.sync, pg, duck) == 1


def test_a_role_with_few_connections_gets_no_more(pg, pg_target, jobs_of):
    url = pg.reader_url()
    role = url.partition("://")[2].partition("@")[0]
    pg.run(f"ALTER ROLE {role} CONNECTION LIMIT 2")

    assert jobs_of(tidegate.sync, url, pg_target) == 1


def test_a_pooler_gets_no_more_connections(pg, pg_target, pooler, jobs_of):
    assert jobs_of(tidegate.sync, pg.at_port(pooler.port), pg_target) == 1


def test_target_tables_with_a_foreign_key_keep_their_order(pg, pg_target, jobs_of):
    tidegate.sync(pg.url, pg_target.url)
    pg_target.run("ALTER TABLE b ADD FOREIGN KEY (id) REFERENCES a")
    pg.run("".join(f"{adding([9], name)};" for name in NAMES))

    assert jobs_of(tidegate.sync, pg, pg_target) == 1
    assert_same(pg, pg_target, "b")


def test_a_mysql_source_with_room_serves_several_tables(mariadb, pg_target, jobs_of):
    for name in NAMES:
        mariadb.run(f"CREATE TABLE {name} (id int PRIMARY KEY)")
        mariadb.run(f"INSERT INTO {name} VALUES (1)")

    assert jobs_of(tidegate.sync, mariadb, pg_target) == 4
    assert [pg_target.count(name) for name in NAMES] == [1] * len(NAMES)
