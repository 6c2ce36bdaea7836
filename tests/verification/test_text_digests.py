"""A few rows are compared inside the two databases, and no difference hides in the digest."""

import logging

import tidegate
from tests.support.command import sync

TABLE = """
CREATE TABLE t (
    id int PRIMARY KEY, a text, b varchar(9), padded char(3), yes bool, amount numeric(5, 2),
    day date, seen timestamp(3), instant timestamptz, clock time, name uuid
);
INSERT INTO t VALUES
    (1, 'x|,', 'y', 'a', true, -0.5, '0044-03-15 BC', 'infinity', now(), '24:00', gen_random_uuid()),
    (2, '', NULL, NULL, false, 0, now(), '2026-03-14 03:59:55.5', '-infinity', '03:04:05.06', NULL),
    (3, 'é😀', '|-', '', NULL, NULL, NULL, NULL, NULL, NULL, NULL)
"""


def test_equal_rows_are_audited_and_verified_without_being_read(pg, duck, caplog):
    pg.run(TABLE)
    sync(pg, duck)
    caplog.set_level(logging.DEBUG, "tidegate.sql")

    [report] = tidegate.verify(pg.url, duck.url).tables
    assert (report.status, report.source_rows, report.target_rows) == ("ok", 3, 3)
    assert not [sql for sql in caplog.messages if sql.startswith("COPY")]
    assert sync(pg, duck, audit="0s").audited == 3
    # The one read is that of the changed rows.
    assert len([sql for sql in caplog.messages if sql.startswith("COPY")]) <= 1


def test_each_small_difference_is_found(pg, duck):
    pg.run(TABLE)
    sync(pg, duck)
    for damage in (
        "a = 'x', b = '|,y' WHERE id = 1",
        "a = NULL, b = '' WHERE id = 2",
        "b = NULL WHERE id = 3",
        "padded = 'a' WHERE id = 1",
        "amount = 0.5 WHERE id = 1",
        "day = '0044-03-15' WHERE id = 1",
        "instant = instant + INTERVAL 1 MICROSECOND WHERE id = 1",
    ):
        duck.run(f"UPDATE t SET {damage}")
        [report] = tidegate.verify(pg.url, duck.url, repair=True).tables
        assert (report.status, report.different) == ("repaired", 1), damage
