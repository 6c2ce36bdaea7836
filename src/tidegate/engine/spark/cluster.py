"""Run tasks on a Spark session.

Each task is its own Spark job, so that results arrive one by one and an error stops the rest.
"""

from __future__ import annotations

import logging
import queue
import threading
import time
import uuid
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from tidegate.engine.runner import Runner
from tidegate.engine.spark import shipping, worker
from tidegate.engine.spark.session import cause, session
from tidegate.engine.spark.worker import Task, TaskEnvironment
from tidegate.errors import Error, LoadError, Transient
from tidegate.options.parsers import duration
from tidegate.runtime.events import emit

R = TypeVar("R")

_MAX_CONCURRENCY = 64  # each task connects to the source and to the target
_WARN_AFTER = 60  # seconds before a warning that the cluster has not answered
_CANCEL_TIMEOUT = 10  # seconds to wait for cancelled jobs to end

_clusters: WeakKeyDictionary[Runner, Cluster] = WeakKeyDictionary()
_starting = threading.Lock()


def cluster_of(runner: Runner) -> Cluster:
    """Return the runner's cluster, and start it on first use.

    All tables of a run share it, until the runner releases its resources.
    """
    with _starting:
        if runner not in _clusters:
            _clusters[runner] = Cluster(runner)
            runner.resources.callback(_clusters.pop, runner)
        return _clusters[runner]


class Cluster:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        options = runner.options
        with runner.spare_connections() as connections:
            source = connections.source
            target = connections.target
            self._source = TaskEnvironment(source.endpoint, source().identity())
            self._target = TaskEnvironment(target.endpoint, target().identity())
        emit(logging.INFO, "engine_starting", "Starting on Spark.")
        opening = session(options.engine, duration(options.timeout).total_seconds())
        self._spark = self._call_in_thread(lambda: runner.resources.enter_context(opening))
        try:
            # Run an empty task first, so that a setup problem is reported once and early.
            list(self._outcomes([int], 1, is_probe=True))
        except Transient as error:
            fix = (
                "Executors need the Python version of this machine, with tidegate and its extra"
                " spark."
            )
            raise LoadError(f"{error} {fix}", "executor_setup") from error
        jobs = options.jobs or 1
        self.width: int = jobs if jobs > 1 else self._call_in_thread(self._slots)
        self._turn = threading.Semaphore(self.width)

    def run(self, tasks: Sequence[Task[R]], writes: bool) -> Generator[tuple[int, R], None, None]:
        """Yield each task's index and result, in the order in which the tasks end.

        The first error, or closing the generator, cancels the other tasks.
        """
        options = self._runner.options
        concurrency = min(self.width, len(tasks))
        # With several jobs, other tables may be using the cluster too.
        sharing = self.width if (options.jobs or 1) > 1 else concurrency
        share: Any = options.rate_limit and options.rate_limit / max(sharing, 1)
        options = replace(options, engine=None, jobs=1, rate_limit=share)
        works = [
            partial(worker.run, task, self._source, self._target, writes, options) for task in tasks
        ]
        return self._outcomes(works, concurrency)

    def _slots(self) -> int:
        """Return how many tasks the cluster runs at once. This also works on Spark Connect."""
        try:
            frame = self._spark.range(_MAX_CONCURRENCY).selectExpr("spark_partition_id()")
            return len(set(frame.collect()))
        except Exception as error:
            raise _failure(error) from error

    def _call_in_thread(self, call: Callable[[], R]) -> R:
        """Make a call in another thread, since Spark's calls cannot be interrupted."""
        answer: Future[R] = Future()

        def make() -> None:
            try:
                answer.set_result(call())
            except BaseException as error:
                answer.set_exception(error)

        threading.Thread(target=make, name="tidegate-spark", daemon=True).start()
        while True:
            self._runner.stop_if_asked()
            with suppress(TimeoutError):
                return answer.result(0.2)

    def _outcomes(
        self, works: Sequence[Callable[[], Any]], concurrency: int, is_probe: bool = False
    ) -> Generator[tuple[int, Any], None, None]:
        tag = f"tidegate-{uuid.uuid4().hex}"
        stopped = threading.Event()
        waiting = iter(list(enumerate(works)))
        chunk_permits = threading.Semaphore() if is_probe else self._turn
        ended: queue.SimpleQueue[tuple[int, Any] | BaseException] = queue.SimpleQueue()

        def serve() -> None:
            try:
                for index, work in waiting:
                    with chunk_permits:
                        if not stopped.is_set():
                            ended.put((index, self._run(work, tag)))
            except BaseException as error:
                ended.put(error)

        threads = [
            threading.Thread(target=serve, name="tidegate-spark", daemon=True)
            for _ in range(concurrency)
        ]
        remaining = len(works)
        warn_at = time.monotonic() + _WARN_AFTER if is_probe else None
        try:
            for thread in threads:
                thread.start()
            while remaining:
                self._runner.stop_if_asked()
                if warn_at and time.monotonic() > warn_at:
                    emit(
                        logging.WARNING,
                        "engine_waiting",
                        "Spark has no free executor yet. Still waiting.",
                    )
                    warn_at = None
                with suppress(queue.Empty):
                    outcome = ended.get(timeout=0.2)
                    if isinstance(outcome, BaseException):
                        raise outcome
                    remaining -= 1
                    yield outcome
        finally:
            stopped.set()
            if remaining:
                self._cancel(tag, threads)

    def _run(self, work: Callable[[], Any], tag: str) -> Any:
        function = shipping.entry(shipping.packed(work))
        try:
            # The tag applies only to this thread's jobs, so cancelling spares the session's other
            # users.
            self._spark.addTag(tag)
            frame = self._spark.range(1, numPartitions=1).mapInArrow(function, shipping.SCHEMA)
            ((outcome, version),) = frame.collect()
        except Exception as error:
            raise _failure(error) from error
        return shipping.unpacked(outcome, version)

    def _cancel(self, tag: str, threads: Sequence[threading.Thread]) -> None:
        """Cancel the tagged jobs repeatedly, since a job that is being submitted escapes."""

        def cancel_until_ended() -> None:
            while (
                alive := [thread for thread in threads if thread.is_alive()]
            ) and time.monotonic() < deadline:
                with suppress(Exception):
                    self._spark.interruptTag(tag)
                alive[0].join(0.5)

        deadline = time.monotonic() + _CANCEL_TIMEOUT
        cancelling = threading.Thread(target=cancel_until_ended, name="tidegate-spark", daemon=True)
        cancelling.start()
        cancelling.join(_CANCEL_TIMEOUT)


def _failure(error: Exception) -> Error:
    """Return the error for a task that Spark has given up on.

    It is transient: what the other tasks committed is kept, so a new attempt costs little.
    """
    return Transient(f"Spark failed: {cause(error)} See the executors' logs.", "spark_failed")
