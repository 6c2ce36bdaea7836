"""The short form of the torture run, and the proof that its checks can fail."""

import pytest

from tests.conftest import skipping_if_missing
from tests.torture.loaders import Loaders
from tests.torture.run import Trial, torture
from tests.torture.scenarios import SCENARIOS, TARGETS


@pytest.fixture(scope="module")
def loaders():
    with Loaders() as running:
        yield running


def test_no_change_is_lost_or_doubled_whatever_fails():
    kills = 4 * len(SCENARIOS)

    with skipping_if_missing():
        figures = torture(kills, seed=1, minutes=10)

    print(figures)
    assert figures.violations == []
    assert figures.kills == kills
    assert (set(figures.kills_of), set(figures.kills_into)) == (set(SCENARIOS), set(TARGETS))
    assert figures.retried


def overtake_a_slow_writer(trial):
    """One writer starts first and commits last, with runs in between. Returns the violations."""
    insert = "INSERT INTO items (note) VALUES (%s)"
    trial.run()
    with trial.source.transaction() as slow:
        slow.execute(insert, ["slow"])
        trial.source.run(insert, ["quick"])
        for _ in range(3):  # a timestamp's bound trails the newest stamp by a run
            trial.run()
    trial.run()
    return trial.violations


@pytest.mark.parametrize(
    ("scenario", "safeguard"),
    [("stamp", "open_transactions"), ("id-append", "open_transactions"), ("xmin", "pending_ids")],
)
def test_a_lost_row_is_reported_once_open_transactions_are_ignored(loaders, pg, lite, pg_target, scenario, safeguard):
    assert overtake_a_slow_writer(Trial(loaders, pg, pg_target, SCENARIOS[scenario])) == []

    [violation] = overtake_a_slow_writer(Trial(loaders, pg, lite, SCENARIOS[scenario], sabotage=[safeguard]))

    assert str(violation).startswith("lost: id 301 ")


@pytest.mark.parametrize(
    ("scenario", "damage", "kind"),
    [
        ("stamp-append", "INSERT INTO items SELECT * FROM items WHERE id = 5", "doubled"),
        ("stamp", "UPDATE items SET amount = -1 WHERE id = 5", "wrong"),
        ("stamp", "INSERT INTO items (id, n) VALUES (999, 1)", "wrong"),
        ("stamp", "DELETE FROM items WHERE id = 5", "lost"),
        ("stamp", "CREATE TABLE leftover (id integer)", "stray"),
    ],
)
def test_damage_to_the_copy_is_reported(loaders, pg, lite, scenario, damage, kind):
    trial = Trial(loaders, pg, lite, SCENARIOS[scenario])
    for _ in range(3):  # until the cursor has left the old rows behind, or a run might mend them
        trial.run()
    assert trial.violations == []

    lite.run(damage)
    trial.run()

    assert kind in {violation.kind for violation in trial.violations}


def test_a_state_missing_from_a_history_is_reported(loaders, pg, lite):
    trial = Trial(loaders, pg, lite, SCENARIOS["log-history"])
    trial.run()
    for amount in (1, 2):
        pg.run(f"UPDATE items SET amount = 0 WHERE id = 5; UPDATE items SET amount = {amount} WHERE id = 5")
    trial.run()
    assert trial.violations == []

    lite.run("DELETE FROM items WHERE id = 5 AND amount = 1")
    trial.run()

    assert "lost" in {violation.kind for violation in trial.violations}


def test_rows_that_move_without_their_position_are_reported(loaders, pg, lite):
    trial = Trial(loaders, pg, lite, SCENARIOS["xmin"])
    trial.run()
    lite.run("DELETE FROM items WHERE id = 5")

    trial.start(failpoint="saved")
    trial.finish(excused=["killed"])

    assert [violation.kind for violation in trial.violations] == ["torn"]
