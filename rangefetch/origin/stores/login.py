"""Credentials that are looked for when they are first needed, when they run out, and after a refusal."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from rangefetch.clock import Clock
from rangefetch.origin.faults import Fault
from rangefetch.tasks import shared

T = TypeVar("T")

_TIMEOUT = 50.0
_MARGIN = 240.0
_LEAST_AGE = 1.0  # Requests that are refused together start one search.


class Login(Generic[T]):
    """All who ask at one time share one search."""

    def __init__(self, find: Callable[[], Awaitable[tuple[T, float]]], clock: Clock) -> None:
        """`find` gives the credentials and the seconds that they last, or raises a Fault."""
        self._find = find
        self._clock = clock
        self._search: asyncio.Task[T] | None = None
        self._found_at = self._good_until = -math.inf
        self.latest: T | None = None

    async def get(self) -> T:
        if self.latest is not None and self._clock.elapsed() < self._good_until:
            return self.latest
        if self._search is None or self._search.done():
            self._search = asyncio.create_task(self._look())
        return await shared(self._search)

    async def after_refusal(self) -> T:
        if self._clock.elapsed() - self._found_at >= _LEAST_AGE:
            self._good_until = -math.inf
        return await self.get()

    async def _look(self) -> T:
        try:
            async with asyncio.timeout(_TIMEOUT):
                found, lasts = await self._find()
        except TimeoutError:
            raise Fault("credentials", f"the search for credentials had no result after {_TIMEOUT:.0f}s") from None
        self.latest, self._found_at = found, self._clock.elapsed()
        self._good_until = self._found_at + max(lasts - _MARGIN, lasts / 2)
        return found

    def close(self) -> None:
        if self._search is not None:
            self._search.cancel()
