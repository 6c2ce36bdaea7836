"""Executors copy the key ranges: in threads of this process, unless `--engine` is set."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from tidegate.capabilities.staging import KeyRange
from tidegate.engine.chunked.task import ChunkTask, copy_range
from tidegate.engine.runner import Runner
from tidegate.engine.steps.transfer import Advance
from tidegate.errors import SourceAltered


class Executor(Protocol):
    @property
    def width(self) -> int:
        """About how many parts it copies at the same time."""

    def copy_ranges(self, task: ChunkTask, parts: Sequence[KeyRange], advance: Advance) -> int:
        """Run `copy_range` for each part, and return the number of rows read.

        Raise the first error. `advance` takes the number of rows just read, and waits as long as
        the rate limit requires.
        """


class ThreadExecutor:
    def __init__(self, runner: Runner, writers: int) -> None:
        self._runner = runner
        self.width = min(runner.options.jobs or 1, writers)

    def copy_ranges(self, task: ChunkTask, parts: Sequence[KeyRange], advance: Advance) -> int:
        runner = self._runner
        waiting = iter(parts)
        failures: list[BaseException] = []

        def copy_waiting_parts() -> int:
            read = 0
            with runner.spare_connections() as connections:

                def copy_part() -> int:
                    try:
                        return copy_range(
                            task, part, connections.source(), connections.target(), advance
                        )
                    except SourceAltered as error:
                        failures.append(error)
                        return 0

                try:
                    for part in waiting:  # noqa: B007
                        with runner.chunk_permits:
                            if not failures:
                                read += runner.attempt(connections, copy_part)
                except BaseException as error:
                    failures.append(error)
            return read

        with ThreadPoolExecutor(self.width, "tidegate-range") as pool:
            futures = [pool.submit(copy_waiting_parts) for _ in range(self.width)]
            read = sum(future.result() for future in futures)
        if failures:
            raise failures[0]
        return read


def executor_of(runner: Runner, writers: int) -> Executor:
    if runner.options.engine is None:
        return ThreadExecutor(runner, writers)
    from tidegate.engine import spark

    return spark.create_executor(runner)
