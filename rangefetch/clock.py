"""The clock that the daemon's logic is given. Sleeps and timers use the event loop, which must keep the same pace."""

import time
from collections.abc import Callable
from typing import NamedTuple


class Clock(NamedTuple):
    now: Callable[[], float] = time.monotonic
    wall: Callable[[], float] = time.time
    """For times that are stored, shown or compared with another machine's."""
