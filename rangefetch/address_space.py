"""Living under `ulimit -v`: how much room is left, and whether another thread fits."""

import contextlib
import math
import resource
import threading
from collections.abc import Callable
from pathlib import Path

_TO_START = 12 * 1024 * 1024  # A stack takes 8 MiB by default.
_TO_WORK = 2 * 1024 * 1024  # Every thread may want the buffers of a read at the same moment.


def left(at_most: float = math.inf) -> float:
    with contextlib.suppress(OSError):
        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            return min(limit - used, at_most)
    return at_most


def try_thread(work: Callable[[], object], name: str | None = None) -> threading.Thread | None:
    """Start a thread that the caller can do without. None if there is no room, or the system refuses.

    Waiting for that refusal is not enough. The last stack that fits leaves no memory to work with, and `Thread.start`
    waits for ever if the new thread runs out before its first line.
    """
    with contextlib.suppress(RuntimeError, MemoryError):
        if left() >= _TO_START + _TO_WORK * threading.active_count():
            (thread := threading.Thread(target=work, name=name, daemon=True)).start()
            return thread
    return None
