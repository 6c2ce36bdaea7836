"""Connections, worker threads, retries and interruption, for every command that visits tables."""

from __future__ import annotations

import logging
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Generic, Self, TypeVar

from msgspec.structs import replace

from tidegate.engine.memory_budget import budget
from tidegate.engine.permissions import as_private_as
from tidegate.errors import (
    Blocked,
    BusyError,
    Error,
    FileHeld,
    LoadError,
    RetryAtOnce,
    Transient,
    Unreachable,
)
from tidegate.interfaces.backend import Endpoint
from tidegate.interfaces.consumer import ChangeStreams, Consumer
from tidegate.interfaces.source import Access, Source
from tidegate.kits.ssh import keeping_tunnels
from tidegate.options.definitions import RunOptions
from tidegate.runtime import memory
from tidegate.runtime.events import emit
from tidegate.runtime.progress import Progress
from tidegate.runtime.rate_limit import RateLimitedProgress, RateLimiter
from tidegate.sql.target import connect_target

_MAX_IMMEDIATE_RETRIES = 6

T = TypeVar("T")
R = TypeVar("R")
S = TypeVar("S", bound=Source)


class LazyConnection(Generic[S]):
    """One thread's connection to one endpoint, made when first needed and again after a failure."""

    def __init__(
        self,
        endpoint: Endpoint,
        access: Access,
        runner: Runner,
        connect: Callable[[Endpoint, Access, RunOptions], S],
    ) -> None:
        self._connect = connect
        self.endpoint = endpoint
        self._access = access
        self._runner = runner
        self.open: S | None = None
        self.connect_error: str | None = None  # why the last attempt to connect failed

    def __call__(self) -> S:
        self._runner.stop_if_asked()
        if self.open is None:
            if self.endpoint in self._runner.given_up:
                raise Unreachable(self._runner.given_up[self.endpoint], "unreachable")
            try:
                self.open = self._connect(self.endpoint, self._access, self._runner.options)
                self.connect_error = None
            except Unreachable as error:
                self.connect_error = str(error)
                if self.endpoint in self._runner.answered:  # so it may be restarting
                    raise Transient(str(error), error.code) from error
                raise
            self._runner.answered.add(self.endpoint)
        return self.open

    @cached_property
    def default_schema(self) -> str:
        """The endpoint's default schema. A file is not opened, so a missing one is not created."""
        if self.endpoint.backend.default_schema:
            return self.endpoint.backend.default_schema
        if not self.endpoint.capabilities.is_target:  # it stands in for a command's missing target
            connections = self._runner.connections
            return self._runner.attempt(connections, connections.source).default_schema
        return self._runner.attempt(self._runner.connections, self).default_schema

    def close(self) -> None:
        connection = self.open
        self.open = None
        if connection:
            connection.close()


class ConnectionPair:
    def __init__(self, runner: Runner) -> None:
        same_file = runner.source.is_same_file(runner.target)
        source_access = runner.access if same_file else "read"
        self.source = LazyConnection(runner.source, source_access, runner, Endpoint.connect)
        self.target = LazyConnection(runner.target, runner.access, runner, connect_target)

    def renew(self) -> None:
        """Close the connections to servers, which may be dead or mid-stream after a failure.

        A connection to a file is still sound, and keeps its lock.
        """
        for connection in (self.source, self.target):
            if not connection.endpoint.capabilities.survives_errors:
                connection.close()


class Runner:
    def __init__(
        self,
        source: Endpoint,
        target: Endpoint,
        access: Access,
        options: RunOptions,
        compares: bool = False,
    ) -> None:
        memory_budget = budget(source, target, access, options, compares or options.verify)
        if memory_budget and not options.engine:
            options = replace(options, jobs=memory_budget.jobs)
        self._within_budget = memory.within(memory_budget)
        self.source = source
        self.target = target
        self.access = access
        self.options = options
        self.answered: set[Endpoint] = set()
        # Endpoints that stayed unreachable through one table's retries. Other tables fail at once.
        self.given_up: dict[Endpoint, str] = {}
        self.held_files: set[str] = set()
        # The number of failed attempts. After one, what is known of the tables may be out of date.
        self.failed_attempts = 0
        self.widened_stages = 0
        # Whether a later round will retry a locked table, so that the others need not wait for it.
        self.has_later_round = False
        self.schemas_left_out: list[str] = []  # those that the user has been told of
        self.interrupted: BaseException | None = None
        self._stop = threading.Event()
        self.streams = ChangeStreams()
        self.resources = ExitStack()  # what lasts until the command or its round ends
        self._surroundings = ExitStack()  # tunnels and permissions, which outlast the connections
        self.connections = ConnectionPair(self)
        self._pairs = [self.connections]
        self._spare: list[ConnectionPair] = []
        # One permit for each chunk that is being copied, across all tables.
        self.chunk_permits = threading.Semaphore(options.jobs or 1)
        self._rate_limiter = None
        if options.rate_limit:
            self._rate_limiter = RateLimiter(options.rate_limit, self._wait)

    def __enter__(self) -> Self:
        self._within_budget.__enter__()
        self._surroundings.enter_context(keeping_tunnels())
        if self.access == "write":
            self._surroundings.enter_context(as_private_as(self.source, self.target))
        return self

    def __exit__(self, *problem: object) -> None:
        self.resources.close()
        self.streams.close()
        self.disconnect()
        self._surroundings.close()
        self._within_budget.__exit__(None, None, None)

    def consumer(self, pipeline: str) -> Consumer:
        """The pipeline's consumer. A target file is not opened, so a missing one is not created."""
        connections = self.connections
        if not self.target.capabilities.is_target:  # the command has none, so it is the source
            source = self.attempt(connections, connections.source)
            return Consumer(
                pipeline, source.identity(), source.default_schema, streams=self.streams
            )
        if identify := self.target.backend.identify:
            target = identify(self.target)
        else:
            target = self.attempt(connections, lambda: connections.target().identity())
        schema = self.options.state_schema or connections.target.default_schema
        return Consumer(
            pipeline,
            target,
            schema,
            follows=self.options.follow,
            streams=self.streams,
            source_name=self.source.name,
        )

    def rest(self) -> None:
        """Between two rounds, release the files and forget which endpoints were unavailable."""
        self.resources.close()
        self.given_up.clear()
        self.held_files.clear()
        self.has_later_round = True
        for connections in self._pairs:
            for connection in (connections.source, connections.target):
                # A fetched source is closed so that the next round fetches it again.
                capabilities = connection.endpoint.capabilities
                if capabilities.is_exclusive or capabilities.reads_ahead:
                    connection.close()

    def disconnect(self) -> None:
        """Close the connections until they are needed again. Change streams stay open."""
        for connections in self._pairs:
            connections.source.close()
            connections.target.close()

    @contextmanager
    def spare_connections(self) -> Iterator[ConnectionPair]:
        """An extra pair of connections, for work that runs beside a table's own."""
        connections = ConnectionPair(self)
        self._spare.append(connections)
        try:
            yield connections
        finally:
            self._spare.remove(connections)
            connections.source.close()
            connections.target.close()

    def paced(self, progress: Progress) -> Progress:
        """Wrap `progress` so that reporting rows to it waits for the rate limit."""
        if self._rate_limiter:
            return RateLimitedProgress(progress, self._rate_limiter)
        return progress

    def _wait(self, seconds: float) -> None:
        self._stop.wait(seconds)
        self.stop_if_asked()

    def pause(self, seconds: float) -> None:
        """Wait, without keeping the source waiting. An interruption ends the wait."""
        for stream in self.streams.all():
            stream.pause()
        self._stop.wait(seconds)

    @property
    def is_stopping(self) -> bool:
        return self._stop.is_set()

    def stop_if_asked(self) -> None:
        if self.is_stopping:
            raise interruption()

    def attempt(self, connections: ConnectionPair, work: Callable[[], R]) -> R:
        """Call `work`, and retry with growing pauses while its errors may be temporary."""
        retries = Retries(self, connections)
        while True:
            try:
                return work()
            except Error as error:
                if not retries.allow(error):
                    self.stop_if_asked()
                    raise

    def each(
        self, items: Sequence[T], work: Callable[[ConnectionPair, T], R], jobs: int
    ) -> list[R]:
        """Call `work` for each item in worker threads.

        The calling thread stays free to receive a signal and stop them.
        """
        results: dict[int, R] = {}
        crashes: list[BaseException] = []
        waiting = iter(list(enumerate(items)))

        def serve(
            connections: ConnectionPair, claim: threading.Lock, done: threading.Event
        ) -> None:
            # If a signal came while this worker was being started, it may have been started twice.
            if not claim.acquire(blocking=False):
                return
            try:
                for number, item in waiting:
                    if not crashes:
                        results[number] = work(connections, item)
            except BaseException as crash:
                crashes.append(crash)
            finally:
                done.set()

        workers = min(jobs, len(items))
        self._pairs += [ConnectionPair(self) for _ in range(workers - len(self._pairs))]
        unstarted = [
            (connections, threading.Lock(), threading.Event())
            for connections in self._pairs[:workers]
        ]
        done_events = [done for _, _, done in unstarted]
        while True:
            try:
                while unstarted:
                    threading.Thread(
                        target=serve, args=unstarted[0], name="tidegate-load", daemon=True
                    ).start()
                    del unstarted[0]
                for done in done_events:
                    while not done.is_set():
                        if self._stop.is_set():
                            self._interrupt_all()
                        done.wait(0.2)
                break
            except (KeyboardInterrupt, SystemExit) as signal:
                if self.interrupted:
                    raise  # a second signal: leave at once; the databases roll back by themselves
                self.interrupted = signal
                self._stop.set()
        if crashes:
            raise crashes[0]
        return [results[number] for number in range(len(items))]

    def _interrupt_all(self) -> None:
        for stream in self.streams.all():
            stream.interrupt()
        for connections in (*self._pairs, *self._spare):
            for lazy_connection in (connections.source, connections.target):
                if connection := lazy_connection.open:
                    connection.interrupt()


def interruption() -> LoadError:
    return LoadError("Interrupted; the load was rolled back.", "interrupted")


class Retries:
    """Decides whether one piece of work is tried again after an error."""

    def __init__(self, runner: Runner, connections: ConnectionPair) -> None:
        self._runner = runner
        self._connections = connections
        self._failures = 0
        self._immediate_retries = 0
        self._widened_stages = runner.widened_stages

    def allow(self, error: Error) -> bool:
        """Renew the connections. If the work may be tried again, pause and return True."""
        self._runner.failed_attempts += 1
        self._connections.renew()
        if self._runner.is_stopping:
            return False
        if self._widened_stages != self._runner.widened_stages:  # the last retry kept its work
            self._widened_stages = self._runner.widened_stages
            self._immediate_retries = 0
        if isinstance(error, RetryAtOnce):
            self._immediate_retries += 1
            if self._immediate_retries <= _MAX_IMMEDIATE_RETRIES:
                return True
        if not self._may_be_temporary(error):
            self._give_up(error)
            return False
        self._pause(error)
        return True

    def _may_be_temporary(self, error: Error) -> bool:
        runner = self._runner
        if runner.has_later_round and error.code == "locked" and not isinstance(error, FileHeld):
            return False
        if self._failures >= runner.options.retries or str(error) in runner.held_files:
            return False
        # After a lost connection, the server may take a moment to free our own lock.
        may_be_own_lock = self._failures > 0 and isinstance(error, BusyError)
        return isinstance(error, Transient | Blocked) or may_be_own_lock

    def _pause(self, error: Error) -> None:
        seconds = min(0.5 * 2**self._failures, 30) * random.uniform(0.8, 1.2)
        self._failures += 1
        cause = str(error).split(". ")[0].rstrip(".")
        emit(
            logging.WARNING,
            "retrying",
            f"{cause}. Trying again in {seconds:.1f} s.",
            code=error.code,
            attempt=self._failures,
            pause=round(seconds, 1),
        )
        self._runner.pause(seconds)

    def _give_up(self, error: Error) -> None:
        for connection in (self._connections.source, self._connections.target):
            if connection.connect_error == str(error):
                self._runner.given_up[connection.endpoint] = str(error)
        if isinstance(error, FileHeld):
            self._runner.held_files.add(str(error))
