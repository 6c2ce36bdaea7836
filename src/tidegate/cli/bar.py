"""A progress bar for each table that is being read, with its rate and the time left."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tidegate.cli.output import printable
from tidegate.progress import Progress

if TYPE_CHECKING:
    import rich.progress


def _display() -> rich.progress.Progress:
    from rich import progress
    from rich.console import Console
    from rich.text import Text

    class Rate(progress.ProgressColumn):
        def render(self, task: progress.Task) -> Text:
            return Text(f"{task.speed:,.0f} rows/s" if task.speed else "", style="progress.data.speed")

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=24),
        progress.TextColumn("{task.completed:,.0f} rows"),
        Rate(),
        progress.TimeRemainingColumn(compact=True),
        progress.TextColumn("left"),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=5,
        redirect_stdout=False,
    )


class Bars(Progress):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._display: rich.progress.Progress | None = None

    @contextmanager
    def table(self, name: str, size: Callable[[], int | None]) -> Iterator[Callable[[int], None]]:
        total = size()
        with self._lock:
            display = self._display = self._display or _display()
            task = display.add_task(printable(name), total=total or None)
            display.start()
        done = 0

        def advance(rows: int) -> None:
            nonlocal done
            done += rows
            # The size is an estimate: the bar must not finish before the rows do.
            display.update(task, advance=rows, total=max(total, done + 1) if total else None)

        try:
            yield advance
        finally:
            with self._lock:
                display.remove_task(task)
                if not display.tasks:
                    display.stop()
