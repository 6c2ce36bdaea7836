"""The ledger: each file that was loaded, known by its content, and the turn in which each of its rows came."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import field, replace
from typing import Any

from tidegate.backends.files.store import File
from tidegate.changes import Position
from tidegate.records import record

_PIECE = 1 << 20


@record
class Entry:
    size: int
    digest: str
    stamp: str = ""  # empty where it cannot vouch for the content
    spans: tuple[tuple[int, int], ...] = ()  # (rows so far, turn): a file that grew came in several turns
    reading: Mapping[str, Any] = field(default_factory=dict)  # how it was read, so that it always means the same
    inode: int = 0

    @property
    def rows(self) -> int:
        return self.spans[-1][0] if self.spans else 0

    @property
    def turn(self) -> int:
        return self.spans[-1][1] if self.spans else 0


@record
class Content:
    """What a file turned out to be."""

    digest: str
    same: Entry | None = None  # it was loaded, under whatever name
    start: Entry | None = None  # its first lines were


class Ledger:
    """A file that is gone keeps its entry, so that it is not loaded again if it comes back."""

    def __init__(self, position: Position | None) -> None:
        stored = position or {}
        self.turn: int = stored.get("turn", 0)
        self.before = {
            path: Entry(size, digest, stamp, tuple(map(tuple, spans)), reading, inode)
            for path, (size, digest, stamp, spans, reading, inode) in stored.get("files", {}).items()
        }
        self._entries = dict(self.before)
        self._by_digest = {entry.digest: entry for entry in self.before.values()}
        self._by_inode = {entry.inode: entry for entry in self.before.values() if entry.inode}

    def position(self, only: Collection[str] | None = None) -> Position:
        entries = {path: entry for path, entry in self._entries.items() if only is None or path in only}
        users = Counter(turn for entry in entries.values() for _, turn in entry.spans)
        files = {path: list(vars(_condensed(entry, users)).values()) for path, entry in entries.items()}
        return {"turn": self.turn, "files": files}

    def vouches_for(self, file: File) -> Content | None:
        entry = self.before.get(file.path)
        return Content(entry.digest, entry) if entry and entry.stamp == file.stamp else None

    def identify(self, file: File, path: str) -> Content:
        """Reads it once, from `path`. It may have grown in place, or under a new name, as a rotated log does."""
        digest, start, piece = hashlib.blake2b(digest_size=16), None, b""
        earlier = filter(None, (self.before.get(file.path), self._by_inode.get(file.inode)))
        shorter = {entry.digest: entry for entry in earlier if entry.size < file.size}
        with open(path, "rb") as data:
            for stop in [*sorted(entry.size for entry in shorter.values()), file.size]:
                while data.tell() < stop and (piece := data.read(min(_PIECE, stop - data.tell()))):
                    digest.update(piece)
                if piece.endswith(b"\n") or data.peek(1).startswith((b"\r", b"\n")):  # or else its last line grew
                    start = shorter.get(digest.hexdigest(), start)
        same = self._by_digest.get(digest.hexdigest())
        return Content(digest.hexdigest(), same, None if same else start)

    def note(self, file: File, entry: Entry) -> None:
        self._entries[file.path] = replace(entry, stamp="" if file.is_recent else file.stamp, inode=file.inode)

    def next_turn(self, start: Entry | None, rows: int) -> tuple[tuple[int, int], ...]:
        """The spans of a file that is loaded now."""
        self.turn += 1
        return (*(start.spans if start else ()), (rows, self.turn))


def _condensed(entry: Entry, users: Mapping[int, int]) -> Entry:
    """With turns joined that follow one another, or a growing file would make the ledger grow too."""
    turns = {turn for _, turn in entry.spans}
    return replace(entry, spans=tuple(one for one in entry.spans if one[1] + 1 not in turns or users[one[1]] > 1))
