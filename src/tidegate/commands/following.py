"""`sync --follow`: round after round until a signal. A table is due when its feed has news, or its time has come."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tidegate.commands.finding import Found
from tidegate.commands.outcome import Outcome, conclude
from tidegate.errors import Error, UsageError
from tidegate.flow import Flow
from tidegate.options import duration
from tidegate.progress import Progress
from tidegate.results import Result, TableLoad
from tidegate.runner import Runner
from tidegate.schema import TableName

_POLL = 60.0
_HEARTBEAT = 10.0  # a streamed table is loaded this often even if idle, so that the source can free its log
_LONGEST_RETRY = 30.0
_FILE_PAUSE = 1.0  # at least this long between rounds, readers have a target file to themselves


@dataclass
class _Turn:
    due: float = 0.0
    failures: int = 0


def follow(
    runner: Runner,
    find: Callable[[], list[Found]],
    load: Callable[[list[Found]], list[Outcome[TableLoad]]],
    progress: Progress,
) -> Result[TableLoad]:
    """Only a first round in which nothing could be loaded is an error. After that, failures are waited out."""
    turns: dict[TableName, _Turn] = {}
    found: list[Found] = []
    news: set[TableName] = set()
    last: Result[TableLoad] | None = None
    with suppress(KeyboardInterrupt):
        while True:
            now = time.monotonic()
            try:
                if not found or any(turn.due <= now for turn in turns.values()):
                    found = find()  # tables come, go and change
                    turns = {one.request.into: turns.get(one.request.into) or _Turn() for one in found}
                due = [one for one in found if _is_due(turns[one.request.into], now, one.request.table in news)]
                due = found if runner.options.atomic else due
                outcomes = load(due)
                for one, (_, error) in zip(due, outcomes, strict=True):
                    _schedule(runner, turns[one.request.into], one, now, error)
                result = conclude(outcomes, runner.interrupted)
            except Error as error:
                result = error.result or Result([], "failed", str(error), error.code)
                if last is None and (
                    isinstance(error, UsageError) or not any(one.status == "ok" for one in result.tables)
                ):
                    raise
                for one in () if result.tables else found:
                    _schedule(runner, turns[one.request.into], one, now, error)
            progress.round(last := result)
            runner.rest()
            news = _wait(runner, found, turns)
    if last is None:
        progress.round(last := Result([]))
    return last


def _is_due(turn: _Turn, now: float, has_news: bool) -> bool:
    return turn.due <= now + 0.05 or (has_news and not turn.failures)


def _schedule(runner: Runner, turn: _Turn, one: Found, started: float, error: Error | None) -> None:
    every = duration(runner.options.every).total_seconds() if runner.options.every else _POLL
    if isinstance(one.flow, Flow) and one.request.table in runner.feeds.tables:
        every = min(every, _HEARTBEAT)
    turn.failures = turn.failures + 1 if error else 0
    turn.due = time.monotonic() + min(0.5 * 2 ** min(turn.failures, 10), _LONGEST_RETRY) if error else started + every


def _wait(runner: Runner, found: Sequence[Found], turns: dict[TableName, _Turn]) -> set[TableName]:
    """The source tables that have news; none if it is just some table's time."""
    time.sleep(_FILE_PAUSE if runner.target.is_file and runner.feeds.all() else 0.3 if runner.target.is_file else 0)
    sound = {one.request.table for one in found if not turns[one.request.into].failures}
    while (left := min(turn.due for turn in turns.values()) - time.monotonic()) > 0:
        feeds = runner.feeds.all()
        news = {name for feed in feeds for name in feed.wait(min(left, 1 / len(feeds) ** 3), sound)}
        if news:
            return news
        time.sleep(0 if feeds else left)
    return set()
