"""The clock that the daemon's logic is given. Sleeps and timers use the event loop, which must keep the same pace."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

_TICK = 0.25
_LONGEST_TICK = 0.75


@dataclass(frozen=True, slots=True)
class Clock:
    now: Callable[[], float] = time.monotonic
    """For deadlines and timeouts. In the daemon it stands still while the process or its host is paused."""
    wall: Callable[[], float] = time.time
    """For times that are stored, shown or compared with another machine's."""
    elapsed: Callable[[], float] = time.monotonic
    """It goes on during a pause. For the age of what an origin has said."""


def without_pauses(clock: Clock, loop: asyncio.AbstractEventLoop) -> Clock:
    """A clock whose `now` leaves out the time in which the loop did not run.

    A daemon that was paused cannot tell whether its origin failed meanwhile, so that time counts towards no deadline.
    """
    elapsed = clock.elapsed
    stops_at, paused = elapsed() + _LONGEST_TICK, 0.0

    def now() -> float:
        real = elapsed()
        return (real if real < stops_at else stops_at) - paused

    def tick() -> None:
        nonlocal stops_at, paused
        real = elapsed()
        stops_at, paused = real + _LONGEST_TICK, paused + max(real - stops_at, 0.0)
        loop.call_later(_TICK, tick)

    tick()
    return replace(clock, now=now)
