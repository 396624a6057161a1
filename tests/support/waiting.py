"""Waiting on a condition instead of sleeping."""

import time

_SHORTEST, _LONGEST = 0.02, 0.1


def wait_until(condition, what="the condition", timeout=60.0, interval=None):
    """Call `condition` until its result is true, and return that result.

    Without an `interval`, each pause is a tenth of the wait so far, since most conditions cost a request.
    """
    began = time.monotonic()
    while not (result := condition()):
        if (waited := time.monotonic() - began) > timeout:
            raise AssertionError(f"waited {timeout:g} s in vain for {what}")
        time.sleep(min(max(waited / 10, _SHORTEST), _LONGEST) if interval is None else interval)
    return result
