"""The torture run: episodes of one scenario and target, each from a first load to a last run on a quiet source."""

import itertools
import random
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.databases import DuckDB, SQLite
from tests.support.proxy import Proxy
from tests.support.server import PostgresServer
from tests.torture.copies import Copy, read_copy
from tests.torture.loaders import Kill, Loaders
from tests.torture.oracle import TABLE, Oracle, Violation
from tests.torture.scenarios import SCENARIOS, TARGETS
from tests.torture.writers import Writers
from tidegate.failpoints import STEPS

KILLS_AN_EPISODE = 12  # at most
KILL_SHARE = 0.65  # of runs are marked for a kill
FAULT_SHARE = 0.2  # of runs meet another fault, whether or not they are killed too
OUTAGES = ("fast restart", "immediate restart", "cut")
ALTERATIONS = ("added column", "wider column")


@dataclass
class Figures:
    runs: Counter = field(default_factory=Counter)  # by ending
    kills_after: Counter = field(default_factory=Counter)  # by the last step reached
    kills_into: Counter = field(default_factory=Counter)
    kills_of: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    failures: Counter = field(default_factory=Counter)  # by error code
    retried: int = 0  # runs that a fault made start again
    episodes: int = 0
    changes: int = 0
    seconds: float = 0
    violations: list[str] = field(default_factory=list)

    @property
    def kills(self):
        return self.runs["killed"]

    def __str__(self):
        def listed(counts, order=None):
            return ", ".join(f"{name} {counts[name]}" for name in order or sorted(counts)) or "none"

        return "\n".join(
            [
                f"{self.kills} kills, {self.episodes} episodes, {self.changes} row changes, {self.seconds:.0f} s",
                f"runs: {listed(self.runs)}; {self.retried} had to try again",
                f"kills by target: {listed(self.kills_into)}",
                f"kills by scenario: {listed(self.kills_of)}",
                f"kills by last step: {listed(self.kills_after, ('start', *STEPS))}",
                f"other faults: {listed(self.faults)}",
                f"failed runs: {listed(self.failures)}",
                f"violations: {len(self.violations)}",
                *self.violations,
            ]
        )


class Trial:
    """One source table and its copy. Every run that goes through here is judged."""

    def __init__(self, loaders, source, target, scenario, sabotage=()):
        self.loaders, self.source, self.target, self.scenario = loaders, source, target, scenario
        self.oracle, self.copy, self.violations = Oracle(source, scenario), Copy(), []
        self._sabotage = sabotage

    def start(self, source=None, target=None, **how):
        """`source` and `target` may be other routes to the same databases."""
        self._began = self.oracle.now()
        options = self.scenario.options | {"tables": [TABLE]}
        self.loaders.start(source or self.source, target or self.target, options, sabotage=self._sabotage, **how)

    def finish(self, excused=()):
        """`excused` are the endings that the faults of this run explain."""
        ended = self.loaders.wait()
        if ended.ending not in ("ok", *excused):
            self.violations.append(Violation(ended.ending, f"after {ended.steps[-1:]}: {ended.error}"))
        before, self.copy = self.copy, read_copy(self.target, TABLE)
        self.violations += self.oracle.judge(self._began, ended, before, self.copy)
        return ended

    def run(self):
        self.start()
        return self.finish()


def torture(kills, seed, scenarios=tuple(SCENARIOS), targets=TARGETS, sabotage=(), minutes=60, report=lambda line: 0):
    """Go on until `kills` loaders were killed at work. Every scenario has a turn before any has a second."""
    started = time.monotonic()
    pairs = [
        (name, targets[(seed + turn + place) % len(targets)])
        for turn in range(len(targets))
        for place, name in enumerate(scenarios)
    ]
    each = max(1, min(KILLS_AN_EPISODE, kills // len(scenarios)))
    with ExitStack() as stack:
        rig = _Rig(stack, seed)
        figures = rig.figures
        for number, (name, kind) in enumerate(itertools.cycle(pairs)):
            if figures.kills >= kills or time.monotonic() - started > minutes * 60 or len(figures.violations) >= 100:
                break
            with tempfile.TemporaryDirectory(prefix="tidegate-torture-") as folder:
                trial = Trial(rig.loaders, rig.source, rig.empty_target(kind, Path(folder)), SCENARIOS[name], sabotage)
                story = _Episode(rig, trial, f"{seed}/{number}").play(min(each, kills - figures.kills))
            figures.episodes += 1
            figures.changes += trial.oracle.changes
            title = f"episode {number}, {name} into {kind}"
            found = [f"{title}: {violation}" for violation in trial.violations[:3]]
            figures.violations += found
            report("\n  ".join([f"{title}: {figures.kills} kills so far", *found, *(story if found else ())]))
    figures.seconds = time.monotonic() - started
    return figures


class _Rig:
    """What outlasts an episode."""

    def __init__(self, stack, seed):
        # A commit is handed to the kernel before it is reported, so even without fsync it outlives the server.
        self.servers = {
            end: stack.enter_context(PostgresServer(synchronous_commit="on")) for end in ("source", "target")
        }
        self.loaders = stack.enter_context(Loaders())
        self.source, self._target = (server.new_database() for server in self.servers.values())
        self.figures = Figures()
        self.lengths = defaultdict(lambda: [0.1])  # of undisturbed runs, by target
        self._random, self._decks = random.Random(seed), defaultdict(list)

    def empty_target(self, kind, folder):
        if kind == "postgres":
            self._target.run("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
            return self._target
        return DuckDB(folder / "copy.duckdb") if kind == "duckdb" else SQLite(folder / "copy.db")

    def draw(self, faults):
        """Like cards from a deck, so that a short run meets every fault too."""
        deck = self._decks[faults]
        if not deck:
            deck += self._random.sample(faults, len(faults))
        return deck.pop()


class _Episode:
    def __init__(self, rig, trial, seed):
        self._rig, self._trial, self._random = rig, trial, random.Random(seed)
        self._writers = Writers(trial.source, trial.scenario, seed)
        self._story = []

    def play(self, kills):
        """Stops at the first violation, which the later runs would only repeat. Returns a line for each run."""
        figures, trial, chance = self._rig.figures, self._trial, self._random.random
        goal = figures.kills + kills
        with self._writers:
            if (
                chance() < 0.5 and "range_rows" not in trial.scenario.options
            ):  # or the first load is a victim like any other
                self._round()
            while figures.kills < goal and not trial.violations and len(self._story) < 20 * kills + 20:
                self._round(self._kill() if chance() < KILL_SHARE else None, self._fault())
        if not trial.violations:
            self._round()  # nothing is in doubt now, so only an exact copy passes
        return self._story

    def _length(self):
        return statistics.median(self._rig.lengths[self._trial.target.kind][-5:])

    def _kill(self):
        if self._random.random() < 0.4:
            return Kill(self._random.uniform(0, self._length()))
        # The steps that write are short, and a kill timed from the start would seldom hit them.
        return Kill(self._random.uniform(0, self._length() / 10), self._random.choice(STEPS))

    def _fault(self):
        if self._random.random() >= FAULT_SHARE:
            return None
        if self._trial.target.kind == "postgres" and self._random.random() < 0.7:
            return self._rig.draw(OUTAGES), "target"
        return self._rig.draw(OUTAGES + ALTERATIONS), "source"

    def _round(self, kill=None, fault=None):
        trial, figures = self._trial, self._rig.figures
        action, end = fault or (None, None)
        with ExitStack() as stack:
            routes = {}
            if action == "cut":
                proxy = stack.enter_context(Proxy(self._rig.servers[end]))
                proxy.cut_after(self._random.randint(1, 25_000))
                routes[end] = proxy.route(getattr(trial, end))
            if trial.scenario.track == "log" and not trial.oracle.slots():
                stack.enter_context(self._writers.hurried())
            self._writers.next_run()
            trial.start(kill=kill, **routes)
            if action not in (None, "cut"):
                time.sleep(self._random.uniform(0, self._length()))
                self._strike(action, end)
            ended = trial.finish(excused=["killed"] * bool(kill) + ["failed"] * (action in OUTAGES))
            if fault and (action != "cut" or proxy.cuts):
                figures.faults[f"{action} ({end})"] += 1
        figures.runs[ended.ending] += 1
        figures.retried += ended.retried
        step = ended.steps[-1] if ended.steps else "start"
        if ended.ending == "killed":
            figures.kills_after[step] += 1
            figures.kills_into[trial.target.kind] += 1
            figures.kills_of[trial.scenario.name] += 1
        elif ended.ending == "failed":
            figures.failures[ended.error.partition(":")[0]] += 1
        elif not fault:
            self._rig.lengths[trial.target.kind].append(ended.seconds)
        self._story.append(f"{ended.ending} after {step}; fault {fault}; position {trial.copy.position[:1]}"[:600])

    def _strike(self, action, end):
        if action.endswith("restart"):
            self._rig.servers[end].restart(action.split()[0])
            return
        writers, oracle, source = self._writers, self._trial.oracle, self._trial.source
        oracle.alterations += 1
        with writers.hurried():
            if action == "added column":
                name, default = f"added_{len(oracle.added)}", self._random.choice([None, 7, 42])
                source.run(f"ALTER TABLE {TABLE} ADD {name} integer DEFAULT {default or 'NULL'}")
                oracle.added[name] = default
            elif writers.largest_amount < 2**31 and self._random.random() < 0.6:
                source.run(f"ALTER TABLE {TABLE} ALTER amount TYPE bigint")
                writers.largest_amount = 2**63 - 1
            else:
                source.run(f"ALTER TABLE {TABLE} ALTER note TYPE varchar({writers.longest_note + 20})")
                writers.longest_note += 20
