"""Waiting on a condition instead of sleeping."""

import time


def wait_until(condition, what="the condition", timeout=60.0, interval=0.02):
    """Call `condition` until its result is true, and return that result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout:g} s in vain for {what}")
        time.sleep(interval)
    return result
