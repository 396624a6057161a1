"""Who is reading, and how long they will wait. Fetches are shared, but each reader has its own deadline."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from rangefetch.errors import Unavailable
from rangefetch.origin.faults import Trace
from rangefetch.stats import Stats

LINGER = 2.0
"""How long a fetch that nobody waits for may go on without progress. A reader that asks again finds it running."""


class GaveUp(Unavailable):
    """The reader's deadline passed while the origin was still being tried."""


@dataclass(frozen=True, slots=True)
class Reader:
    deadline: float
    privileged: bool = True
    """Whether the daemon's credentials, and what they fetched, are for this reader."""
    urgent: bool = True
    via: frozenset[str] = frozenset()


class Errand:
    """A fetch in a task of its own, so that no reader's leaving ends it for the others."""

    task: asyncio.Task[Any]
    work: object = None
    """What it was started with."""

    def __init__(self, reader: Reader) -> None:
        self.trace = Trace(urgent=reader.urgent, via=reader.via)
        self.leases = 0
        """How many readers are not waiting for it yet, but will."""
        self.waiters = 0
        self._wanted_at = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None

    def supervise(self, task: asyncio.Task[Any]) -> None:
        self.task = task
        self._timer = asyncio.get_running_loop().call_later(LINGER, self._check)
        task.add_done_callback(self._ended)

    def _check(self) -> None:
        if self.waiters or self.leases or time.monotonic() - max(self._wanted_at, self.trace.alive_at()) < LINGER:
            self._timer = asyncio.get_running_loop().call_later(LINGER / 4, self._check)
        else:
            self.task.cancel()

    def _ended(self, task: asyncio.Task[Any]) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if not task.cancelled():
            task.exception()  # Its waiters raise it, if there are any.

    async def wait(self, event: asyncio.Future[Any], reader: Reader, stats: Stats, since: float, most: float) -> float:
        """Wait up to `most` seconds for an event. Returns what is left of a deadline that began at `since`."""
        if reader.urgent:
            self.trace.hurry()
        if reader.via:
            self.trace.via |= reader.via
        token = object()
        if reader.urgent:
            stats.waiting[token] = since
        self.waiters += 1
        try:
            await asyncio.wait([event], timeout=max(min(self._left(reader, since), most), 0))
        finally:
            self.waiters -= 1
            self._wanted_at = time.monotonic()
            stats.waiting.pop(token, None)
        return self._left(reader, since)

    def _left(self, reader: Reader, since: float) -> float:
        # A child daemon must hear something within its deadline, even while a slow fetch is getting on.
        alive = since if reader.via else max(since, self.trace.alive_at())
        return alive + reader.deadline - time.monotonic()

    def give_up(self, what: str, reader: Reader) -> GaveUp:
        return GaveUp(str(self.trace.give_up(what, reader.deadline)))
