"""Run a command, and write its wall seconds and peak resident bytes to a file: stopwatch.py FILE
COMMAND...

A child's peak memory starts at its parent's, so the parent has to be this bare interpreter and not
the benchmark. SIGTERM makes it kill the command.
"""

import os
import signal
import sys
import time

if __name__ == "__main__":
    report, *command = sys.argv[1:]
    began = time.perf_counter()
    child = os.posix_spawnp(command[0], command, os.environ)
    signal.signal(signal.SIGTERM, lambda *_: os.kill(child, signal.SIGKILL))
    _, status, usage = os.wait4(child, 0)
    seconds = time.perf_counter() - began
    with open(report, "w") as file:
        print(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), file=file)
    sys.exit(os.waitstatus_to_exitcode(status))
