"""The memory limit of one open DuckDB database.

The settings belong to the database, so all connections to it share them.
"""

from __future__ import annotations

import threading
from contextlib import suppress

from tidegate.errors import LoadError
from tidegate.runtime import memory
from tidegate.runtime.cores import cores
from tidegate.runtime.folders import Folder

_PER_THREAD = 32 * memory.MB  # a thread holds part of a row group, which cannot spill
_MOST = 10_000 * memory.MB
_PER_COLUMN = 600_000  # for the blocks and vectors of one column, which cannot spill
_MANY_COLUMNS = 100
_guard = threading.Lock()
_open: dict[object, MemoryLimit] = {}
# The sizes that scratch databases needed. They are kept here because a retry opens a new database.
_scratch_floors: list[int] = []


class MemoryLimit:
    def __init__(self, key: object, role: memory.Role, is_writable_file: bool) -> None:
        self._key = key
        self._users = 0
        self._share = self._floor = memory.share(role)
        self._is_scratch = role == "scratch"
        if self._is_scratch:
            self._floor = max([self._share, *_scratch_floors])
        self._is_strict = memory.limit() is not None
        self._threads = max(1, min(cores(), self._share // _PER_THREAD))
        self.is_writable_file = is_writable_file  # such a file spills into a folder beside it
        self.folder: Folder | None = None
        # Most work never spills, so it need not fail for lack of a folder.
        with suppress(LoadError):
            self.folder = None if is_writable_file else Folder()
        self.reserved: dict[object, int] = {}  # by connection, until its transaction ends

    @property
    def size(self) -> int:
        if self._is_strict:
            return self._share
        reserved = sum(list(self.reserved.values()))
        return max(self._floor, self._share + reserved)

    @property
    def settings(self) -> str:
        return f"SET memory_limit = '{self.size}B'; SET threads = {self._threads}"

    def expect_columns(self, count: int) -> bool:
        """Make room for a table with `count` columns. Returns whether the size changed."""
        needed = self._share + (count - _MANY_COLUMNS) * _PER_COLUMN
        if self._is_strict or needed <= self._floor:
            return False
        self._floor = needed
        return True

    def relieve(self) -> bool:
        """Use fewer threads or more memory, after work that cannot spill ran out of memory.

        Returns False if there is nothing left to try.
        """
        if self._is_strict:
            threads_before = self._threads
            self._threads = 1
            return threads_before > 1
        if self.size >= _MOST:
            return False
        self._floor = self.size * 2
        if self._is_scratch:
            _scratch_floors.append(self._floor)
        return True

    def leave(self) -> None:
        with _guard:
            self._users -= 1
            if not self._users:
                del _open[self._key]
                if self.folder:
                    self.folder.cleanup()


def join(path: str, role: memory.Role) -> MemoryLimit:
    """Return the memory limit of a database, and count one more user of it.

    A file that is only read may be in a folder that tidegate must not write to, so it spills
    elsewhere.
    """
    key = object() if path == ":memory:" else (path, role)
    with _guard:
        if key not in _open:
            is_writable_file = role == "write" and not path.startswith(":memory:")
            _open[key] = MemoryLimit(key, role, is_writable_file)
        _open[key]._users += 1
        return _open[key]
