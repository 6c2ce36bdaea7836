"""Which files a run reads, and reading them. One that changes meanwhile is left for the next run."""

from __future__ import annotations

import os
import pickle
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tidegate.backends.duckdb.session import DuckDBSession
from tidegate.backends.files.ledger import Content, Entry, Ledger
from tidegate.backends.files.spool import Spooled, spool
from tidegate.backends.files.store import File, Store
from tidegate.backends.files.text import Reading
from tidegate.changes import Reject
from tidegate.errors import LoadError
from tidegate.options import TableOptions
from tidegate.records import record
from tidegate.results import Notice

_READING_OPTIONS: tuple[str, ...] = ("format", "encoding", "delimiter", "header_line", "footer_lines")
_READING_OPTIONS += ("date_order", "decimal_mark", "null_values")
_QUIET_SECONDS = 0.5  # a writer that pauses for less is still noticed


@record
class Taken:
    """A file that was read."""

    file: File
    content: Content
    spooled: Spooled
    spans: tuple[tuple[int, int], ...]

    @property
    def is_due(self) -> bool:
        return self.content.same is None


@dataclass
class Gathering:
    store: Store
    ledger: Ledger
    options: TableOptions
    known: Sequence[str]
    folder: str
    session: DuckDBSession
    taken: list[Taken] = field(default_factory=list)
    left: list[File] = field(default_factory=list)
    is_whole: bool = True  # every file that is there was read
    has_rewritten: bool = False
    remarks: dict[tuple[str, str], list[str]] = field(default_factory=dict)  # the files that each is about
    _rejected: list[str] = field(default_factory=list)

    def read_export(self, files: Sequence[File]) -> None:
        """Every file counts, even one that equals another."""
        self._read([(file, Content(file.path), None) for file in files])

    def read_changed(self, files: Sequence[File], wants_all: bool, compares_rewritten: bool) -> None:
        found = [(file, *self._identify(file, number)) for number, file in enumerate(files)]
        sound = [(file, content, path) for file, content, path in found if content]
        living = {one.digest for _, content, _ in sound for one in (content.same, content.start) if one}
        for file, content, _ in sound:
            before = self.ledger.before.get(file.path)
            self.has_rewritten |= bool(before and before.rows and not content.same and before.digest not in living)
        wants_all |= self.has_rewritten and compares_rewritten
        distinct: dict[str, tuple[File, Content, str | None]] = {}
        for file, content, path in sound:
            if (before := self.ledger.before.get(file.path)) and before.digest == content.digest:
                distinct.setdefault(content.digest, (file, content, path))
        for file, content, path in sound:
            first = distinct.setdefault(content.digest, (file, content, path))[0]
            before = self.ledger.before.get(file.path)
            if (content.same or first is not file) and not (before and before.digest == content.digest):
                self._remark("same_content", "has the content of another file, which is loaded only once.", file)
        wanted = [one for one in distinct.values() if wants_all or not one[1].same]
        self.is_whole = len(wanted) == len(distinct)
        self._read(wanted)
        entries = {
            one.content.digest: Entry(one.file.size, one.content.digest, "", one.spans, one.spooled.reading.settings)
            for one in self.taken
        }
        for file, content, _ in sound:
            if file not in self.left and (entry := content.same or entries.get(content.digest)):
                self.ledger.note(file, entry)

    def _identify(self, file: File, number: int) -> tuple[Content | None, str | None]:
        if content := self.ledger.vouches_for(file):
            return content, None
        path = content = None
        try:
            with self.store.translating(file.name):
                path = self.store.local_copy(file, os.path.join(self.folder, f"copy-{number}"))
                content = self.ledger.identify(file, path)
        except LoadError:
            if self._has_settled(file):
                raise
            return None, None
        if content.same and not self._has_settled(file, 0):
            return None, None
        return content, path

    def _read(self, wanted: Sequence[tuple[File, Content, str | None]]) -> None:
        for number, (file, content, path) in enumerate(wanted):
            rejected = os.path.join(self.folder, f"rejects-{number}")
            reading = self._reading(file, content, rejected)
            try:
                with self.store.translating(file.name):
                    path = path or self.store.local_copy(file, os.path.join(self.folder, "copy"))
                    spooled = spool(path, reading, os.path.join(self.folder, "rows"), self.session)
            except LoadError:
                if self._has_settled(file):
                    raise
                continue
            if not self._has_settled(file):
                continue
            # A group is all of a file's rows with one key, so a file that grew takes a new turn as a whole.
            start = None if self.options.mode == "delete+insert" else content.start
            spans = content.same.spans if content.same else self.ledger.next_turn(start, spooled.rows)
            self.taken.append(Taken(file, content, spooled, spans))
            self.known = list(dict.fromkeys([*self.known, *spooled.profiles]))
            if not content.same:
                self._rejected += [rejected] * os.path.exists(rejected)
                for code, remark in reading.remarks.items():
                    self._remark(code, remark, file)

    def _reading(self, file: File, content: Content, rejected: str) -> Reading:
        def keep(reject: Reject) -> None:
            with open(rejected, "ab") as sink:
                pickle.dump(reject, sink)

        given: dict[str, Any] = {name: getattr(self.options, name) for name in _READING_OPTIONS}
        stated = {name: value for name, value in given.items() if value not in (None, ())}
        earlier = content.same or content.start
        if content.same:  # an option that was added for a later file must not change what this one means
            stated = {}
        settings = {**(earlier.reading if earlier else {}), **stated}
        sets_aside = self.options.on_error == "quarantine" or (content.same and settings.get("has_rejects"))
        return Reading(file.name, settings, self.known, keep if sets_aside else None)

    def _has_settled(self, file: File, quiet: float = _QUIET_SECONDS) -> bool:
        """Whether it is as it was when it was listed. If not, it is left."""
        if 0 <= (age := time.time() - file.modified) < quiet:
            time.sleep(quiet - age)
        with self.store.translating(file.name):
            if self.store.is_unchanged(file):
                return True
        self.left.append(file)
        self._remark("file_changing", "changed while it was read, and is left for the next run.", file)
        return False

    def _remark(self, code: str, remark: str, file: File) -> None:
        self.remarks.setdefault((code, remark), []).append(file.name)

    def notices(self) -> list[Notice]:
        return [Notice(code, f"{some(names)} {remark}") for (code, remark), names in self.remarks.items()]

    @property
    def has_rejects(self) -> bool:
        return bool(self._rejected)

    def rejects(self) -> Iterator[Reject]:
        for path in self._rejected:
            with open(path, "rb") as kept:  # written by this run, in a folder that only it can reach
                while kept.peek(1):
                    yield pickle.load(kept)


def some(names: Sequence[str]) -> str:
    """The subject of a sentence about one or more files."""
    more = f" and {len(names) - 3:,} more" if names[3:] else ""
    return f"Each of {', '.join(names[:3])}{more}" if names[1:] else names[0]
