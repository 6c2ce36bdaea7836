"""What a Python user has at hand: rows, a dictionary of settings, and deletes that an API marks."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pytest

import tidegate
from tests.support.command import changes, cli, sync

pytestmark = pytest.mark.in_turn

ROWS = [{"id": 1, "plan": "pro"}, {"id": 2, "plan": "free"}]
MARKED = {"into": "items", "key": "id", "cursor": "at", "delete_column": "deleted"}


def at(hour):
    return datetime(2024, 5, 1, hour, tzinfo=UTC)


@pytest.mark.parametrize("form", [list, iter, pa.Table.from_pylist])
def test_rows_at_hand_are_mirrored(lite, form):
    assert changes(sync(form(ROWS), lite, into="plans", key="id")) == (2, 0, 0)
    assert changes(sync(form([{"id": 1, "plan": "max"}]), lite, into="plans", key="id")) == (
        0,
        1,
        1,
    )
    assert lite.rows("SELECT * FROM plans") == [(1, "max")]


def test_rows_need_a_name_for_their_table(lite):
    with pytest.raises(tidegate.UsageError, match="--into"):
        sync(ROWS, lite)


def test_an_iterator_that_is_needed_twice_deletes_nothing(lite):
    rows = [{"id": 1, "at": at(1)}]
    sync(rows, lite, into="items", key="id", cursor="at")
    lite.run("DELETE FROM items")
    with pytest.raises(tidegate.LoadError, match="only once"):
        sync(iter(rows), lite, into="items", key="id", cursor="at")

    class Stream:
        reader = pa.Table.from_pylist(rows).to_reader()

        def __arrow_c_stream__(self, requested_schema=None):
            return self.reader.__arrow_c_stream__(requested_schema)

    with pytest.raises(tidegate.LoadError, match="only once"):
        sync(Stream(), lite, into="items", key="id", cursor="at")


def test_a_dictionary_is_read_as_a_pipeline_file(lite_source, lite, monkeypatch):
    lite_source.run("CREATE TABLE a (id INTEGER PRIMARY KEY, secret); INSERT INTO a VALUES (1, 2)")
    monkeypatch.setenv("WAREHOUSE", lite.url)
    config = {
        "source": Path(lite_source.url),
        "target": "${WAREHOUSE}",
        "timeout": timedelta(seconds=5),
        "defaults": {"exclude": ["secret"], "stamp": False},
        "tables": {"b": {"table": "a", "transform": lambda rows: rows}},
    }
    tidegate.sync(config=config)
    assert lite.rows("SELECT * FROM b") == [(1,)]
    assert tidegate.status(config=config).status == "ok"
    tidegate.sync(config={"source": ROWS, "target": lite.url, "tables": ["plans"]})
    assert len(lite.rows("SELECT * FROM plans")) == 2
    with pytest.raises(tidegate.UsageError, match=r'config: unknown key "tabels".*"tables"'):
        tidegate.sync(config={"tabels": {}})


def test_a_pipeline_file_names_a_function_beside_it(lite):
    Path("jobs").mkdir()
    Path("jobs/helpdesk.py").write_text(f"def plans():\n    return {ROWS}")
    Path("jobs/p.yaml").write_text(f"source: helpdesk:plans\ntarget: {lite}\ndefaults: {{key: id}}")
    assert cli("sync", "-c", "jobs/p.yaml", "--json").table["inserted"] == 2
    assert tidegate.verify(config="jobs/p.yaml").status == "ok"
    with pytest.raises(tidegate.UsageError, match="cannot load helpdesk:plan"):
        tidegate.sync("helpdesk:plan", lite.url)


@pytest.mark.parametrize("mark", [True, 1, at(2)], ids=["true", "one", "time"])
def test_a_marked_row_is_deleted_and_no_other(target, mark):
    sync([{"id": n, "name": "x", "at": at(1)} for n in range(4)], target, **MARKED)
    answer = [{"id": 1, "deleted": mark}, {"id": 9, "deleted": mark, "at": at(3)}]
    result = sync(answer, target, **MARKED)
    assert changes(result) == (0, 0, 1) and result.watermark == at(3).isoformat()
    assert changes(sync(answer, target, **MARKED)) == (0, 0, 0)
    assert [row[:2] for row in target.rows("SELECT * FROM items ORDER BY id")] == [
        (0, "x"),
        (2, "x"),
        (3, "x"),
    ]


def test_the_later_of_a_row_and_its_delete_wins(lite):
    sync([{"id": n, "at": at(1), "deleted": False} for n in range(1, 5)], lite, **MARKED)
    answer = [
        {"id": 1, "at": at(3)},
        {"id": 1, "at": at(2), "deleted": True},
        {"id": 2, "at": at(3), "deleted": True},
        {"id": 2, "at": at(2)},
        {"id": 3, "at": at(2)},
        {"id": 3, "deleted": True},
        {"id": 4, "deleted": True},
        {"id": 4, "at": at(2)},
    ]
    sync(answer, lite, **MARKED)
    assert [row[:-1] for row in lite.rows("SELECT * FROM items ORDER BY id")] == [(1,), (4,)]


@pytest.mark.parametrize(
    ("options", "ended"), [({"mode": "scd2"}, "valid_to"), ({"deletes": "mark"}, "_deleted_at")]
)
def test_a_marked_delete_closes_or_marks_its_row(duck, options, ended):
    sync([{"id": n, "at": at(1)} for n in (1, 2)], duck, **MARKED, **options)
    sync([{"id": 1, "deleted": True}], duck, **MARKED, **options)
    assert duck.rows(f"SELECT id, {ended} IS NULL FROM items ORDER BY id") == [
        (1, False),
        (2, True),
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"id": 1, "deleted": "false"}, "Yield True"),
        ({"deleted": True}, "has no key"),
        ({"id": 1, "is_deleted": True}, 'Did you mean "is_deleted"'),
    ],
)
def test_a_mark_that_cannot_be_followed_stops_the_load(lite, row, message):
    sync([{"id": 1, "at": at(1)}], lite, **MARKED)
    with pytest.raises(tidegate.Error, match=message):
        sync([row], lite, **MARKED)
    assert lite.rows("SELECT id FROM items") == [(1,)]
