"""Wait for something that another process does, without a fixed sleep."""

import time


def wait_for(condition, what="the condition", timeout=30):
    """Poll until `condition()` is true, and return its value."""
    give_up = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > give_up:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.02)
    return value
