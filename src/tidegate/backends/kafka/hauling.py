"""Reading a topic from the saved offsets to the ends that it has now, and further back where that needs context."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import astuple
from functools import partial

from tidegate.abilities.topics import Haul
from tidegate.backends.kafka import mending
from tidegate.backends.kafka.broker import Broker, Message
from tidegate.backends.kafka.decoding import TOMBSTONE, Decoder
from tidegate.backends.kafka.documents import Unreadable
from tidegate.backends.kafka.journal import Journal, Moment, place
from tidegate.backends.kafka.shape import Shape
from tidegate.changes import TRUNCATE, Batches, Events, Position, Reject
from tidegate.errors import LoadError
from tidegate.options import TableOptions
from tidegate.schema import Column
from tidegate.state import Details

_FIRST_LOOK_BACK = 256  # messages


def _digest(message: Message) -> str:
    return hashlib.sha256(repr((message.time, message.key, message.value)).encode()).hexdigest()[:16]


class TopicHaul(Haul):
    def __init__(
        self,
        broker: Broker,
        topic: str,
        extents: Mapping[int, range],
        options: TableOptions,
        saved: Position | None,
        last: Details | None,
    ) -> None:
        self._broker, self._topic, self._options, self._saved = broker, topic, options, saved or {}
        self._journal, self.extents = Journal(), dict(extents)
        self.is_whole = not any(offsets.start for offsets in self.extents.values())
        last = None if options.full_refresh and self.is_whole else last  # nothing of it will stay
        self.shape = Shape(options, self._saved.get("shape"), last)
        self._decoder = Decoder(options.format or self._saved.get("format"))
        self._offsets = {int(number): offset for number, offset in self._saved.get("offsets", {}).items()}
        # Of each partition: its last message, to know the topic by, and how far it has come in the database's log.
        self._lasts = {int(number): (one[0], one[1]) for number, one in self._saved.get("lasts", {}).items()}
        self._marks = {int(number): Moment(*one) for number, one in self._saved.get("marks", {}).items()}
        self._truncated = Moment(*self._saved["truncated"]) if self._saved.get("truncated") else None
        self._reapplied: Moment | None = None  # a truncate that came after later changes had been loaded
        self._starts = {number: self._offsets.get(number, offsets.start) for number, offsets in self.extents.items()}
        self.from_start = not saved
        self.gap = self._gap() or self._read()
        is_copy = not options.transform and options.mode != "append"
        if not self.gap:
            self._mend(in_target=is_copy and last is not None and last.has_rows)
        self.defaults = frozenset(self._decoder.defaults)

    def _gap(self) -> str | None:
        if any(number not in self.extents or at > self.extents[number].stop for number, at in self._offsets.items()):
            return "the topic ends before the saved offsets, so it was made anew or lost messages"
        for number, offsets in () if self.from_start else self.extents.items():
            if (start := self._offsets.get(number, 0)) < offsets.start:
                return f"retention removed offsets {start} to {offsets.start - 1} of partition {number} unread"
        return None

    def _read(self) -> str | None:
        checks, last = dict(self._lasts), dict[int, Message]()
        wanted = {}
        for number, offsets in self.extents.items():
            is_kept = number in checks and checks[number][0] in offsets
            wanted[number] = range(checks[number][0] if is_kept else self._starts[number], offsets.stop)
        with closing(self._messages(wanted)) as messages:
            for message in messages:
                number = message.partition
                if message.offset >= self._starts[number]:
                    self._take(message, past=False)
                    last[number] = message
                elif message.offset != checks[number][0] or _digest(message) != checks[number][1]:
                    return f"offset {message.offset} of partition {number} has changed, so the topic was made anew"
        self._lasts |= {number: (message.offset, _digest(message)) for number, message in last.items()}
        return None

    def _messages(self, wanted: Mapping[int, range]) -> Generator[Message, None, None]:
        """A partition ends early at a transaction that is still open."""
        for number, end in (yield from self._broker.read(self._topic, wanted)).items():
            self.extents[number] = range(self.extents[number].start, max(end, self._offsets.get(number, 0)))

    def _take(self, message: Message, past: bool) -> None:
        try:
            if change := self._decoder.decode(message):
                steps = self.shape.steps(change, self._decoder.format)
                self._journal.add(message, change, steps, self.shape.key or (), past)
        except Unreadable as problem:
            if not past:
                self._reject([(message.partition, message.offset, str(problem), message.value, message.key)])

    def _reject(self, faults: Iterable[mending.Fault]) -> None:
        for partition, offset, reason, value, key in faults:
            if self._options.on_error != "quarantine":
                raise LoadError(
                    f"The message at {place(self._topic, partition, offset)} cannot be loaded: {reason}. Add"
                    " --on-error quarantine to set such messages aside.",
                    "bad_message",
                )
            self._journal.reject(partition, offset, reason, value, key)

    def _look_back(self, number: int, moment: Moment | None) -> bool:
        """Take in what earlier runs read of a partition since `moment`, or all. False if some of that is gone."""
        low, size = self.extents[number].start, _FIRST_LOOK_BACK
        while True:
            first = self._journal.one(
                "SELECT position, time FROM steps WHERE part = ? AND past AND kind <> ? ORDER BY offset",
                *(number, TOMBSTONE),
            )
            if moment and first and Moment(*first).precedes(moment):
                return True
            if (end := self._starts[number]) <= low:
                return low == 0
            self._starts[number], size = max(end - size, low) if moment else low, size * 4
            with closing(self._messages({number: range(self._starts[number], end)})) as messages:
                for message in messages:
                    self._take(message, past=True)

    def _mend(self, in_target: bool) -> None:
        journal = self._journal
        if self._decoder.format == "debezium":
            self._mend_order()
        names = (
            name
            for name in journal.unchanged("true" if self._reapplied else "NOT past")
            if name not in (self._options.exclude or ())
        )
        wanted = frozenset(name for name in names if {name, "*"} & set(self._options.columns or ["*"]))
        if wanted:
            mending.pair_moves(journal)
            for number in self.extents if not in_target or mending.has_lone_moves(journal) else ():
                self._look_back(number, None)
            mending.pair_moves(journal)
        if self._decoder.format == "debezium":
            mending.void_repeats(journal)
        journal.arrange()
        if wanted:
            self._reject(mending.fill_values(journal, wanted, in_target))
        if self._decoder.format == "json" and self.shape.key and self._options.mode != "append":
            self._reject(mending.ties(journal))

    def _mend_order(self) -> None:
        journal, marks = self._journal, dict(self._marks)
        spans = journal.run(
            "SELECT part, min(nullif(position, '')), min(time), max(position), max(time) FROM steps"
            " WHERE kind <> ? GROUP BY part",
            TOMBSTONE,
        ).fetchall()
        for number, lowest, earliest, highest, latest in spans:
            self._marks[number] = Moment(highest, latest)
            if lowest and number in marks and lowest <= marks[number].position:  # so it may be a repeat
                self._look_back(number, Moment(lowest, earliest))
                if Moment(highest, latest).precedes(marks[number]):
                    self._marks[number] = marks[number]
        if not self.shape.follows_deletes:
            return
        found = mending.truncates(journal, self._truncated)
        if self._truncated:
            mending.void_before(journal, self._truncated)
        for number in (number for number, mark in marks.items() if found and found[0].precedes(mark)):
            self._reapplied = found[0]
            if not self._look_back(number, found[0]):
                self.gap = f"a truncate came late, and retention removed what partition {number} had after it"
        self._truncated = found[-1] if found else self._truncated

    @property
    def position(self) -> Position:
        return {
            "offsets": {str(number): offsets.stop for number, offsets in self.extents.items()},
            "lasts": {str(number): last for number, last in self._lasts.items()},
            "marks": {str(number): astuple(mark) for number, mark in self._marks.items()},
            "truncated": self._truncated and astuple(self._truncated),
            "format": self._decoder.format,
            "shape": self.shape.dump(),
        }

    def _events(self, condition: str, settled: str) -> Events | None:
        count, journal = self._journal.count(condition), self._journal
        read = partial(journal.events, condition, settled, key=self.shape.key or ())
        return Events(read, count, journal.unchanged(condition)) if count else None

    def events(self) -> Events | None:
        if not self._reapplied:
            return self._events("NOT past", "false")
        # What followed the truncate is applied again with it, in one commit, so that those rows are seen to stay.
        cut = self._reapplied
        later = f"position > '{cut.position}'" if cut.position else f"time > {cut.time}"
        return self._events(f"(NOT past OR {later})", f"past OR (kind = '{TRUNCATE}' AND time = {cut.time})")

    def last_events(self) -> Events | None:
        return self._events("true", "true")

    def events_after(self, position: Position) -> Events | None:
        loaded = " ".join(f"WHEN {int(number)} THEN {int(at)}" for number, at in position["offsets"].items())
        return self._events(f"offset >= CASE part {loaded} ELSE 0 END", "false")

    def rows(self, columns: Sequence[Column]) -> Batches:
        keeps = "versions" if self._options.mode == "append" else "live" if self.shape.follows_deletes else "deleted"
        return self._journal.outcome(columns, bool(self.shape.key), keeps)

    @property
    def rejects(self) -> Callable[[], Iterable[Reject]] | None:
        return partial(self._journal.rejects, self._topic) if self._journal.one("SELECT 1 FROM rejects") else None
