"""Credentials that are looked for when they are first needed, when they run out, and after a refusal."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from rangefetch.clock import Clock
from rangefetch.origin.faults import Fault
from rangefetch.tasks import SingleFlight, shared, unobserved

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
        self._searches = SingleFlight[asyncio.Task[T]]()
        self._searched_at = self._renew_at = self._expires_at = -math.inf
        self.latest: T | None = None

    async def get(self) -> T:
        """Credentials that are about to run out stay in use while the next are looked for."""
        now = self._clock.elapsed()
        if self.latest is None or now >= self._expires_at:
            return await shared(self._searching())
        if now >= max(self._renew_at, self._searched_at + _LEAST_AGE):
            self._searching()
        return self.latest

    def renewed_in(self) -> float:
        """The seconds for which the latest credentials may be used without another `get`."""
        return self._renew_at - self._clock.elapsed()

    async def after_refusal(self) -> T | None:
        """The refusal may be about one object, so the credentials in use stay unless others are found."""
        if self._clock.elapsed() - self._searched_at >= _LEAST_AGE:
            with contextlib.suppress(Fault):
                await shared(self._searching())
        return self.latest

    async def differs_after_refusal(self, used: T) -> bool:
        return await self.after_refusal() != used

    def _searching(self) -> asyncio.Task[T]:
        return self._searches.join(None, lambda: unobserved(asyncio.create_task(self._look())))

    async def _look(self) -> T:
        try:
            async with asyncio.timeout(_TIMEOUT):
                found, lasts = await self._find()
        except TimeoutError:
            raise Fault("credentials", f"the search for credentials had no result after {_TIMEOUT:.0f}s") from None
        finally:
            self._searched_at = now = self._clock.elapsed()
        self.latest, self._renew_at = found, now + max(lasts - _MARGIN, lasts / 2)
        self._expires_at = now + lasts * 0.99
        return found

    def close(self) -> None:
        for search in self._searches.running.values():
            search.cancel()
