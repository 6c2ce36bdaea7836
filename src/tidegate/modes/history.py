"""`scd2`: a version for each state of a key, valid over `[valid_from, valid_to)`."""

from __future__ import annotations

from tidegate.changes import Counts
from tidegate.dialect import quote
from tidegate.errors import Refusal
from tidegate.filters import Filter
from tidegate.layout import DELETED_AT
from tidegate.modes.landing import Landing
from tidegate.modes.merge import Merge


class History(Merge):
    def __init__(self, landing: Landing) -> None:
        super().__init__(landing)
        self._staged = [column.name for column in landing.job.layout.staged]
        self._own = landing.flow.options.history
        self._from, self._to = f"t.{quote(self._own.valid_from)}", f"t.{quote(self._own.valid_to)}"

    def fill(self, stage: str) -> int:
        self._keep_latest(stage, self._staged)
        return self._open(stage, "1 = 1", self._time())

    def take_over(self) -> int:
        current = f"(SELECT * FROM {self._landing.relation} AS t WHERE {self._to} IS NULL) AS c"
        if repeated := self._repeated_keys(current):
            raise Refusal(
                f"The target has more than one current version of the key {self._shown(repeated)}. Close or remove"
                " all but one.",
                "duplicate_key",
            )
        return 0

    def upsert(self, stage: str, covers: Filter) -> Counts:
        landing, target, dialect = self._landing, self._target, self._target.dialect
        target.prepare_lookup(stage, self._key)
        self._keep_latest(stage, self._staged)
        match, time = landing.matching(stage, self._key), self._time()
        current = f"{match} AND {self._to} IS NULL"
        newer = current + self._unless_older(covers)
        closed = overwritten = 0
        if tracked := [column for column in landing.columns if self._opens_versions(column.name)]:
            closed = landing.update(self._closing(time), f"{newer} AND {dialect.differ(tracked, 't', 's')}", stage)
        if rest := [column for column in landing.columns if column not in tracked and column.name not in self._key]:
            values = {column.name: f"s.{quote(column.name)}" for column in rest}
            overwritten = landing.update(values, f"{newer} AND {dialect.differ(rest, 't', 's')}", stage)
        # A version starts no earlier than the end of the one just closed, or of one that a delete closed before.
        ended = f"(SELECT max({self._to}) FROM {landing.relation} AS t WHERE {match})"
        absent = f"NOT EXISTS (SELECT 1 FROM {landing.relation} AS t WHERE {current})"
        opened = self._open(stage, absent, dialect.greatest([time, ended]))
        return Counts(inserted=opened - closed, updated=closed + overwritten)

    def _open(self, stage: str, condition: str, start: str) -> int:
        number = f"{self._landing.job.versions_issued} + row_number() OVER ()"
        own = {self._own.version_key: number, self._own.valid_from: start, self._own.is_current: "true"}
        return self._landing.insert(f"{stage} AS s", condition, own)

    def _remove(self, absent: str) -> int:
        now = self._landing.now
        marked = {DELETED_AT: now} if self._landing.job.deletes == "mark" else {}
        return self._landing.update(self._closing(now) | marked, absent)

    def _closing(self, time: str) -> dict[str, str]:
        """A change stamped no later than the current version still comes after it, by a microsecond."""
        dialect = self._target.dialect
        return {
            self._own.valid_to: dialect.greatest([time, dialect.just_after(self._from)]),
            self._own.is_current: "false",
        }

    def _opens_versions(self, name: str) -> bool:
        """A column that is new, or whose type changed its values, is filled in: the row itself did not change."""
        options, (column,) = self._flow.options, self._landing.job.layout.only((name,)).columns
        if name in self._key or column.stale or (column.change and column.change.change == "added"):
            return False
        return name in options.history_columns if options.history_columns else name not in options.cursor

    def _time(self) -> str:
        dialect, cursor = self._target.dialect, self._flow.cursor
        stamps = [
            dialect.instant(f"s.{quote(column.target.name)}", cursor.kind, self._flow.options.timezone)
            for column in self._landing.job.layout.carried
            if cursor
        ]
        return f"coalesce({dialect.greatest(stamps)}, {self._landing.now})" if stamps else self._landing.now
