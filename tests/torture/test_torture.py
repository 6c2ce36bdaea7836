"""The short form of the torture run, and the proof that its checks can fail."""

import pytest

from tests.conftest import skipping_if_missing
from tests.torture.races.run import Trial, run_races
from tests.torture.races.scenarios import SCENARIOS
from tests.torture.rig import TARGETS, Rig
from tests.torture.shards import run_shards
from tests.torture.stories.run import account_of, new_story, replay, shrink, tell_stories
from tests.torture.stories.setups import Setup
from tests.torture.stories.story import Step

pytestmark = pytest.mark.xdist_group("torture")  # so that one process starts the servers

# MariaDB stands in for MySQL, which takes longer to start. The long run has both, and every
# variant. ClickHouse and Iceberg have short runs of their own, among their tests.
SHORT_TARGETS = tuple(kind for kind in TARGETS if kind not in ("mysql", "clickhouse", "iceberg"))
SHORT_SCENARIOS = [
    name
    for name, scenario in SCENARIOS.items()
    if scenario.source != "mysql"
    and not name.endswith(("-mark", "checksum-append", "-checksum", "xmin-history"))
]


@pytest.fixture(scope="module")
def rig():
    with Rig() as running:
        yield running


@pytest.fixture
def loaders(rig):
    return rig.loaders


def test_no_change_is_lost_or_doubled_whatever_fails(rig):
    kills = 2 * len(SHORT_SCENARIOS)

    with skipping_if_missing():
        figures = run_races(
            rig, kills, seed=1, scenarios=SHORT_SCENARIOS, targets=SHORT_TARGETS, minutes=10
        )

    print(figures)
    assert figures.violations == []
    assert figures.kills == kills
    assert (set(figures.kills_of), set(figures.kills_into)) == (
        set(SHORT_SCENARIOS),
        set(SHORT_TARGETS),
    )
    assert figures.retried


@pytest.mark.parametrize(
    ("source", "seeds"),
    [
        ("postgres", range(1, 5)),
        ("mariadb", range(11, 14)),
        ("sqlite", [21]),
        ("duckdb", [31]),
        ("kafka", range(41, 43)),
        ("files", range(51, 53)),
        ("mongodb", [63, 66]),
    ],
)
def test_a_run_that_succeeds_leaves_a_right_copy_whatever_happened_before(rig, source, seeds):
    with skipping_if_missing():
        figures = tell_stories(
            rig,
            seeds,
            rounds=5,
            report=print,
            source=[source],
            target=SHORT_TARGETS,
            masks=["none"],
        )

    print(figures)
    assert figures.violations == []
    assert figures.counts["runs"]["ok"] >= 2 * len(seeds)


def test_a_hashed_key_is_followed_whatever_happened_before(rig):
    setups = {"source": ["postgres"], "shape": ["composite"], "target": ["duckdb", "sqlite"]}
    with skipping_if_missing():
        figures = tell_stories(rig, [61], rounds=4, report=print, masks=["hash"], **setups)

    assert figures.violations == []
    assert figures.counts["runs"]["ok"] >= 2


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
def test_a_lost_row_is_reported_once_open_transactions_are_ignored(
    loaders, pg, lite, pg_target, scenario, safeguard
):
    assert overtake_a_slow_writer(Trial(loaders, pg, pg_target, SCENARIOS[scenario])) == []
    pg.run("DROP SCHEMA public CASCADE; CREATE SCHEMA public")

    [violation] = overtake_a_slow_writer(
        Trial(loaders, pg, lite, SCENARIOS[scenario], sabotage=[safeguard])
    )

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
        pg.run(
            f"UPDATE items SET amount = 0 WHERE id = 5; UPDATE items SET amount = {amount}"
            " WHERE id = 5"
        )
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


def between_files(mode="merge"):
    return Setup(
        "sqlite", "checksum", shape="serial", mode=mode, audit="off", extra="none", target="sqlite"
    )


def steps(text):
    return [Step.parse(word) for word in text.split()]


@pytest.mark.parametrize(
    ("mode", "damage", "kind"),
    [
        ("merge", "UPDATE items SET qty = -1 WHERE id = 5", "wrong"),
        ("merge", "DELETE FROM items WHERE id = 5", "lost"),
        (
            "merge",
            "INSERT INTO items (id, region, updated_at) VALUES (-1, 'east', '2020-01-01')",
            "extra",
        ),
        ("merge", "CREATE TABLE _tidegate_leftover (id integer)", "stray"),
        ("merge", "DROP TABLE _tidegate_state", "stopped"),
        (
            "scd2",
            "UPDATE items SET valid_to = '2100-01-01T00:00:00+00:00' WHERE NOT is_current",
            "overlap",
        ),
    ],
)
def test_a_story_reports_a_copy_that_was_changed_behind_its_back(rig, mode, damage, kind):
    with new_story(rig, between_files(mode=mode), seed=1) as story:
        for step in steps("sync update sync"):
            story.play(step)
        assert story.violations == [], account_of(story)

        story.target.database.run(damage)
        story.play(Step("sync"))

    assert kind in {violation.kind for violation in story.violations}, account_of(story)


def test_a_story_finds_a_missing_safeguard_and_is_cut_down_to_its_cause(rig):
    setup = between_files()
    played = steps("sync insert update restore_target delete sync")
    assert replay(rig, setup, 1, played).violations == []

    story = shrink(rig, replay(rig, setup, 1, played, sabotage=["deletes"]))

    assert [violation.kind for violation in story.violations] == ["extra"]
    assert story.steps == steps("sync delete sync")


def test_each_shard_is_whole_after_a_kill_and_right_after_the_next_run(rig):
    with skipping_if_missing():
        figures = run_shards(rig, range(1, 3), rounds=3, targets=("postgres", "duckdb", "sqlite"))

    assert figures.violations == []


def test_a_shard_that_keeps_deleted_rows_is_reported(rig):
    figures = run_shards(rig, [2], rounds=6, targets=["sqlite"], sabotage=["deletes"])

    assert "wrong: tenant_" in "".join(figures.violations)
