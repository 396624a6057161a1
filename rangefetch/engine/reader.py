"""Who is reading, and how long they will wait. Fetches are shared, but each reader has its own deadline."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

from rangefetch.clock import Clock
from rangefetch.errors import Denied, Unavailable
from rangefetch.origin.faults import Fault, FetchState
from rangefetch.origin.target import Target
from rangefetch.stats import Stats
from rangefetch.tasks import any_done
from rangefetch.units import format_duration
from rangefetch.waits import NOBODY, Caller, Wait, WaitState

T = TypeVar("T")

LINGER = 2.0
"""How long a task that nobody waits for may go on without progress. A reader that asks again finds it running."""


class GaveUp(Unavailable):
    """The reader's deadline passed while the origin was still being tried."""

    last_reply = ""


class StillDenied(GaveUp, Denied):
    """The origin was refusing the read."""


@dataclass(frozen=True, slots=True)
class Reader:
    deadline: float
    privileged: bool = True
    """Whether the daemon's credentials, and what they fetched, are for this reader."""
    urgent: bool = True
    """False for a prefetch."""
    via: frozenset[str] = frozenset()
    """The child daemons that it reads for."""
    own: Target | None = None
    """Its own URL for the object, where readers' URLs differ in their signatures."""
    caller: Caller = NOBODY
    pays: bool = False
    """Whether it has agreed to a requester-pays bucket's charges."""
    wants_verified: bool = True
    """False if it compares a whole object's digests itself."""
    began: float = math.inf
    """When its request or its job did, by `Clock.wall`."""

    def of(self, target: Target) -> "Reader":
        return replace(self, own=target) if target.is_signed else self


class SharedTask(Generic[T]):
    """Work at an origin that several readers may wait for. It is cancelled once none has wanted it for a while."""

    task: asyncio.Task[T]

    def __init__(self, target: Target, reader: Reader, clock: Clock, stats: Stats) -> None:
        self.target = target
        self._now = clock.now
        self._waits = stats.waits
        self.wanted_at = clock.now()
        self.state = FetchState(self.wanted_at, urgent=reader.urgent, via=reader.via, pays=reader.pays)
        self.leases = 0
        """How many readers are not waiting for it yet, but will."""
        self.waiters = 0

    def attach(self, task: asyncio.Task[T]) -> None:
        self.task = task
        self._timer = task.get_loop().call_later(LINGER, self._cancel_if_unwanted)
        task.add_done_callback(lambda _: self._timer.cancel())

    def is_wanted(self) -> bool:
        return bool(self.waiters or self.leases) or self._now() - max(self.wanted_at, self.state.alive_at()) < LINGER

    def _cancel_if_unwanted(self) -> None:
        if self.is_wanted():
            self._timer = self.task.get_loop().call_later(LINGER / 4, self._cancel_if_unwanted)
        else:
            self.task.cancel()

    async def wait(self, event: asyncio.Future[Any], reader: Reader, since: float, most: float) -> bool:
        """Wait up to `most` seconds for an event. False if the reader's deadline, which began at `since`, is over."""
        wait = Wait(reader.caller, self.target.origin, since, self._now(), partial(self.describe, reader, since))
        self._waits.begin(wait, reader.urgent)
        if reader.urgent:
            self.state.hurry()
        if reader.via:
            self.state.via |= reader.via
        self.state.pays |= reader.pays
        self.waiters += 1
        try:
            await any_done((event,), max(min(self.time_left(reader, since), most), 0))
        finally:
            self.waiters -= 1
            self.wanted_at = self._now()
            self._waits.end(wait, self.wanted_at)
        return self.time_left(reader, since) > 0

    async def finish(self, reader: Reader, since: float, what: str, unless: Callable[[], bool] | None = None) -> bool:
        """Wait for the task to end, or raise GaveUp. False if `unless` became true first."""
        while not self.task.done():
            if not await self.wait(self.task, reader, since, 0.25 if unless else 60) and not self.task.done():
                raise self.give_up(what, reader)
            if unless and not self.task.done() and unless():
                return False
        return True

    def result(self, what: str) -> T:
        if self.task.cancelled():
            raise Unavailable(f"{what}: the daemon is stopping")
        return self.task.result()

    def time_left(self, reader: Reader, since: float) -> float:
        # Progress renews a deadline, but not a child daemon's: it must hear from us in time.
        renewed = since if reader.via else max(since, self.state.alive_at())
        return renewed + reader.deadline - self._now()

    def verdict_in(self) -> float:
        """The seconds until it ends in an error by itself, if nothing changes."""
        return self.state.permanent_at - self._now()

    def describe(self, reader: Reader, since: float) -> WaitState:
        state, left = self.state, min(self.time_left(reader, since), self.verdict_in())
        stalled = self._now() - max(since, state.alive_at())
        return WaitState(str(self.target), _last_reply(state.last_faults()), state.tries, stalled, max(left, 0.0))

    def give_up(self, what: str, reader: Reader) -> GaveUp:
        return gave_up(what, reader, self.state.last_faults(), self.state.tries)


def _last_reply(faults: dict[str, Fault]) -> str:
    last = "; ".join(f"{name}: {fault}" if name else str(fault) for name, fault in faults.items()).rstrip(".")
    return last or "none, the origin is silent or crawling"


def gave_up(what: str, reader: Reader, faults: dict[str, Fault], tries: int) -> GaveUp:
    last = _last_reply(faults)
    denied = faults and all(fault.error is Denied for fault in faults.values())
    error = (StillDenied if denied else GaveUp)(
        f"{what}: gave up after {format_duration(reader.deadline)} and {tries} {'try' if tries == 1 else 'tries'}. "
        f"Last reply: {last}. Check the origin, or raise --deadline."
    )
    error.last_reply = last
    return error.because(next((fault.reason for fault in faults.values()), ""))
