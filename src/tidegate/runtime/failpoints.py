"""Named steps at which a test can kill or pause the process.

Set TIDEGATE_FAILPOINT to `name` to kill it, or to `name:pause` to pause it.
"""

from __future__ import annotations

import os
import signal

STEPS = (
    "locked",
    "marked",
    "snapshot_open",
    "first_rows_sent",
    "staged",
    "altered",
    "applied",
    "deleted",
    "saved",
    "committed",
)
RANGE_STEPS = ("range_written", "range_committed")


def reach(step: str) -> None:
    assert step in STEPS or step in RANGE_STEPS
    name, _, action = os.environ.get("TIDEGATE_FAILPOINT", "").partition(":")
    if name == step:
        # Sent to the process, a SIGSTOP may go to another thread while this one runs on.
        signal.raise_signal(signal.SIGSTOP if action == "pause" else signal.SIGKILL)
