"""How much background fetching runs at once, and how fast."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from rangefetch.clock import Clock
from rangefetch.tasks import Signal

_MOST_BYTES = 32 * 1024 * 1024
_WHILE_READERS_WAIT = 4
_READERS_REMEMBERED = 0.5  # Readers still count as waiting in the short gaps between their misses.


class Pool(asyncio.TaskGroup):
    """Runs no more than `most` tasks at once, and only a few while `contended` is true."""

    def __init__(
        self,
        most: int,
        clock: Clock,
        contended: Callable[[], object] = bool,
        most_bytes: Callable[[], int] = lambda: _MOST_BYTES,
    ) -> None:
        super().__init__()
        self._most = most
        self._clock = clock
        self._contended = contended
        self._most_bytes = most_bytes
        self._yield_until = 0.0
        self._running = self._bytes = 0
        self._freed = Signal()

    async def start(self, size: int, work: Callable[..., Coroutine[Any, Any, None]], *arguments: Any) -> None:
        while self._running and (self._running >= self._limit() or self._bytes + size > self._most_bytes()):
            await self._freed.wait()
        self._running += 1
        self._bytes += size
        self.create_task(work(*arguments)).add_done_callback(lambda _: self._ended(size))

    def _limit(self) -> int:
        now = self._clock.now()
        if self._contended():
            self._yield_until = now + _READERS_REMEMBERED
        return _WHILE_READERS_WAIT if now < self._yield_until else self._most

    def _ended(self, size: int) -> None:
        self._running -= 1
        self._bytes -= size
        self._freed.announce()


class RateLimits:
    """Each job's cap in bytes a second. The wait comes before the fetch, and idle time allows no burst."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._busy_until: dict[str, float] = {}

    async def pause_for(self, job: str, seconds: float) -> float:
        """How long to wait before a fetch that takes so much of the job's time. The coordinator is asked."""
        now = self._clock.now()
        self._busy_until = {other: until for other, until in self._busy_until.items() if until > now}
        self._busy_until[job] = self._busy_until.get(job, now) + seconds
        return self._busy_until[job] - now
