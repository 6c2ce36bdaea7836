"""Time a whole process, from start-up to exit."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

STOPWATCH = Path(__file__).with_name("stopwatch.py")
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "RUNTIME__DLTHUB_TELEMETRY": "false"}


class BenchmarkError(Exception):
    """A tool failed or gave a wrong result, so its time means nothing."""


@dataclass(frozen=True)
class Timing:
    seconds: float
    # The peak of the largest process; the server's memory is not counted.
    megabytes: float | None = None
    read: int | None = None  # rows fetched from the source, where the tool tells
    audited: int | None = None  # rows that tidegate's audit compared
    samples: tuple[float, ...] = ()  # the seconds that these are the median of


def measure(command, folder, env=None):
    """Run `command` in `folder`, and return its timing and the finished process."""
    command = [str(part) for part in command]
    with tempfile.NamedTemporaryFile("r") as report:
        done = subprocess.run(
            [sys.executable, "-I", "-S", STOPWATCH, report.name, *command],
            cwd=folder,
            env=os.environ | NO_TELEMETRY | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if done.returncode != 0:
            output = (done.stdout + done.stderr)[-4000:]
            raise BenchmarkError(f"{shlex.join(command)}\nexited with {done.returncode}:\n{output}")
        seconds, peak_bytes = map(float, report.read().split())
    return Timing(seconds, peak_bytes / 1e6), done


def measure_until(command, folder, is_time):
    """Run `command` in `folder`, kill it with SIGKILL once `is_time()`, and return its timing."""
    command = [str(part) for part in command]
    with tempfile.NamedTemporaryFile("r") as report:
        timed = [sys.executable, "-I", "-S", STOPWATCH, report.name, *command]
        with subprocess.Popen(timed, cwd=folder, env=os.environ | NO_TELEMETRY) as process:
            try:
                while not is_time():
                    if process.poll() is not None:
                        raise BenchmarkError(f"{shlex.join(command)}\nended before it was killed")
                    time.sleep(1)
            finally:
                process.terminate()
        seconds, peak_bytes = map(float, report.read().split())
    return Timing(seconds, peak_bytes / 1e6)
