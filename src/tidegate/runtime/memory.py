"""The memory budget of a run, and the checks that enforce `--memory-limit`.

Rows travel in batches of a fixed size, so the memory that each of the `--jobs` needs is known. The
rest of the limit is split among the embedded databases, which spill to disk. Memory belongs to the
process, so the active budget is global too.
"""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tidegate.errors import LoadError, UsageError
from tidegate.options.definitions import RunOptions
from tidegate.options.parsers import size
from tidegate.runtime.events import emit

MB = 10**6
Role = Literal["write", "read", "scratch"]

# What each embedded database gets if no limit is set.
_USUAL: dict[Role, int] = {"write": 160 * MB, "read": 64 * MB, "scratch": 64 * MB}
_MIN_FRACTION = 0.265  # the smallest part of its default share that a database can work with
_OVERHEAD = 1.4  # what a database takes for each byte that it counts
# If the process holds more than this at the start, the rest belongs to the application that calls
# tidegate, and does not count.
_INTERPRETER = 50 * MB
_CODE = 100 * MB  # the interpreter, Arrow and a driver
_EMBEDDED_CODE = 60 * MB
_JOB = 30 * MB  # the batches between one reader and one writer
_M_MMAP_THRESHOLD = -3
_COPIES = 5  # of a row, from the driver that reads it to the one that writes it


class Databases(Struct, frozen=True):
    """The embedded databases of a run."""

    shared: tuple[Role, ...] = ()
    per_job: tuple[Role, ...] = ()


class Budget(Struct, frozen=True):
    limit: int
    jobs: int
    databases: Databases

    @property
    def _default_total(self) -> int:
        roles = (*self.databases.shared, *self.databases.per_job * self.jobs)
        return sum(_USUAL[role] for role in roles)

    @property
    def _fixed(self) -> int:
        embedded_code = _EMBEDDED_CODE if self._default_total else 0
        return _CODE + embedded_code + _JOB * self.jobs

    @property
    def least(self) -> int:
        return round(self._fixed + self._default_total * _MIN_FRACTION * _OVERHEAD)

    def share(self, role: Role) -> int:
        # A database that is not in the budget lives only for one batch or statement.
        if role not in (*self.databases.shared, *self.databases.per_job):
            return max(self.limit - self.least, _JOB)
        return round((self.limit - self._fixed) / _OVERHEAD * _USUAL[role] / self._default_total)


def plan(options: RunOptions, databases: Databases) -> Budget | None:
    """Return a budget with as many of the `--jobs` as fit in the limit, or None with no limit."""
    if options.memory_limit is None:
        return None
    budget = Budget(size(options.memory_limit), options.jobs or 1, databases)
    while budget.least > budget.limit and budget.jobs > 1:
        budget = replace(budget, jobs=budget.jobs - 1)
    if budget.least > budget.limit:
        raise UsageError(
            f"--memory-limit {options.memory_limit} is too small for this run. The least is"
            f" {_format_size(budget.least)}.",
            "memory_limit_too_low",
        )
    return budget


@dataclass(eq=False)
class _Monitor:
    budget: Budget
    ceiling: int  # for the whole process
    known_peak: int  # a peak from before the run, or one that has been reported

    def new_excess(self) -> int:
        peak = _measure("VmHWM")
        if peak <= max(self.ceiling, self.known_peak):
            return 0
        self.known_peak = peak
        return peak - self.ceiling


_monitors: list[_Monitor] = []


@contextmanager
def within(budget: Budget | None) -> Iterator[None]:
    """Enforce the budget within the block."""
    if budget is None:
        yield
        return
    _return_freed_memory()
    application_memory = max(_measure("VmRSS") - _INTERPRETER, 0)
    monitor = _Monitor(budget, budget.limit + application_memory, _measure("VmHWM"))
    _monitors.append(monitor)
    try:
        yield
    finally:
        _monitors.remove(monitor)
        if excess := monitor.new_excess():  # while committing, when it was too late to fail
            message = (
                f"The run took {_format_size(budget.limit + excess)} of memory, more than"
                " --memory-limit. Raise it."
            )
            emit(logging.WARNING, "memory_limit_passed", message)


def _strictest_monitor() -> _Monitor | None:
    return min(_monitors[:], key=lambda monitor: monitor.ceiling, default=None)


def limit() -> int | None:
    """Return the memory limit in bytes, or None if there is none."""
    if monitor := _strictest_monitor():
        return monitor.budget.limit
    return None


def share(role: Role) -> int:
    """Return the bytes that one embedded database may use."""
    if monitor := _strictest_monitor():
        return monitor.budget.share(role)
    return _USUAL[role]


def largest_row() -> int | None:
    """Return the size of the largest row that fits in the limit, or None with no limit."""
    if limit_bytes := limit():
        return (limit_bytes - _CODE) // _COPIES
    return None


def check() -> None:
    """Raise if the process has exceeded the limit.

    This is called between batches and before a commit, so a failure leaves the target unchanged.
    """
    if (monitor := _strictest_monitor()) and (excess := monitor.new_excess()):
        raise exceeded("This table", monitor.budget.limit + excess)


def touched() -> int:
    """Return a counter of the new memory that this thread has filled, in bytes.

    It reveals a large row while a driver is still collecting it internally.
    """
    if not _monitors or sys.platform != "linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt * resource.getpagesize()


def admit(row_bytes: int) -> None:
    """Raise before a row is copied, if its copies would exceed the limit."""
    if row_bytes > _JOB // _COPIES and (monitor := _strictest_monitor()):
        release()
        if _measure("VmRSS") + row_bytes * (_COPIES - 1) > monitor.ceiling:
            raise exceeded(f"A row of {row_bytes / MB:,.0f}MB or more")


def exceeded(what: str, needs: int | None = None) -> LoadError:
    more = "more memory"
    if needs:
        more = f"at least {_format_size(needs)} of memory, which is more"
    return LoadError(
        f"{what} needs {more} than --memory-limit {(limit() or 0) / MB:.0f}MB allows. Raise the"
        " limit, or leave out the widest columns with --exclude.",
        "out_of_memory",
    )


def release() -> None:
    """Return Arrow's freed memory to the system, before another part of the run needs it."""
    if pa := sys.modules.get("pyarrow"):
        with suppress(AttributeError):  # another thread is still importing it
            pa.default_memory_pool().release_unused()
            pa.system_memory_pool().release_unused()


def choose_allocator() -> None:
    """Make Arrow use the system allocator, since its default keeps much freed memory.

    Call this before Arrow is imported.
    """
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


def _return_freed_memory() -> None:
    """Make the allocators return freed memory at once, which costs some speed.

    Under a limit, the memory that one part of the run frees must be available to the next.
    """
    choose_allocator()
    with suppress(ImportError, OSError, AttributeError, TypeError):  # only glibc has the setting
        import ctypes

        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 256 << 10)
    if pa := sys.modules.get("pyarrow"):
        pa.set_memory_pool(pa.system_memory_pool())


def _measure(field: str) -> int:
    """Read a memory figure of this process in bytes, or 0 if the system does not report it.

    `getrusage` is not used, because it counts the peak of the process that started this one.
    """
    with suppress(OSError), open("/proc/self/status", "rb") as status:
        if found := re.search(rf"{field}:\s*(\d+) kB".encode(), status.read()):
            return int(found[1]) * 1024
    return 0


def _format_size(count: int) -> str:
    """Format a number of bytes, rounded up to the next 10MB."""
    return f"{-(-count // (10 * MB)) * 10}MB"
