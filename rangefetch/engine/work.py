"""Work at an origin that several readers may wait for, each until its own deadline."""

import asyncio
import math
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Generic, Self, TypeVar

from rangefetch.engine.context import EngineContext
from rangefetch.engine.reader import GaveUp, Reader, StillDenied
from rangefetch.errors import Denied, Error, Unavailable
from rangefetch.origin.backend import Demand
from rangefetch.origin.retry import Progress
from rangefetch.origin.target import Target
from rangefetch.stats import Caller, Wait, WaitState
from rangefetch.tasks import TaskName
from rangefetch.units import format_duration

T = TypeVar("T")

LINGER = 2.0
"""How long work that nobody waits for may go on without progress. A reader that asks again finds it running."""
_VERDICT_GRACE = 3.0
_AFTER_A_FAILED_JOB = 2.0


class Work(Generic[T]):
    """The work is cancelled once no reader has wanted it for a while. Only an object's owner may begin work on it."""

    task: asyncio.Task[T]
    leases = 0
    """How many readers are not waiting for it yet, but will."""
    ended = _abandoned = False

    def __init__(self, context: EngineContext, target: Target, demand: Demand) -> None:
        if context.siblings.place.shards > 1 and target.key:
            context.siblings.require(target.key)
        self.target = target
        self.began = self.wanted_at = now = context.clock.now()
        self.progress = Progress(demand, now)
        self._context = context
        self._now = context.clock.now

    def launch(self, name: TaskName, work: Coroutine[Any, Any, T]) -> Self:
        self.task = task = self._context.tasks.spawn(name, work, expected=(Error,), ended=self._ended)
        self._timer = task.get_loop().call_later(LINGER, self._linger)
        return self

    def _ended(self) -> None:
        self.ended = True
        self._timer.cancel()
        if self.progress.waiters:
            self.progress.news.announce()

    def done(self) -> bool:
        return self._abandoned or self.task.done()

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        self.task.add_done_callback(callback)

    def abandon(self) -> None:
        self._abandoned = True
        self.task.cancel()

    def is_wanted(self) -> bool:
        idle_for = self._now() - max(self.wanted_at, self.progress.alive_at())
        return bool(self.progress.waiters or self.leases) or idle_for < LINGER

    def _linger(self) -> None:
        """Go on only while the work is wanted."""
        if self.is_wanted():
            self._timer = self.task.get_loop().call_later(LINGER / 4, self._linger)
        else:
            self.abandon()

    def demand_of(self, reader: Reader) -> Demand:
        return Demand(reader.urgent, reader.pays, reader.via)

    async def wait(self, reader: Reader, since: float, most: float = math.inf) -> bool:
        """Wait up to `most` seconds for news. False if there was none. The reader's deadline began at `since`."""
        wait = self.begin_wait(reader, reader.caller, since, now := self._now())
        self.progress.widen(self.demand_of(reader))
        self.progress.owe_try(since, since + self._deadline(reader) / 2)
        try:
            return await self.progress.news.wait(min(self.time_left(reader, since, now), most))
        finally:
            self.end_wait(wait)

    def begin_wait(self, reader: Reader, caller: Caller, since: float, now: float) -> Wait:
        wait = Wait(caller, self.target.origin, since, now, partial(self.describe, reader, since), reader.run)
        self._context.stats.waits.begin(wait, reader.urgent)
        self.progress.add_waiter()
        return wait

    def end_wait(self, wait: Wait) -> None:
        self.progress.waiters -= 1
        self.wanted_at = self._now()
        self._context.stats.waits.end(wait, self.wanted_at)

    async def finish(self, reader: Reader, what: object, gives_way: Callable[[], float] | None = None) -> bool:
        """Wait for the work to end, or raise GaveUp.

        `gives_way` says for how much longer this reader waits, if not to its deadline. The result is then False.
        """
        since = self._now()
        while not self.ended:
            if self.time_left(reader, since, self._now()) <= 0:
                raise self.give_up(what, reader)
            if (most := gives_way() if gives_way else math.inf) <= 0:
                return False
            await self.wait(reader, since, most)
        return True

    async def outcome(self, reader: Reader, what: object) -> T:
        await self.finish(reader, what)
        return self.result(what)

    async def outcome_for(self, other: Progress) -> T:
        """As `outcome`, for other work that cannot go on without this. Its readers bring their own deadlines."""
        other.behind = self.progress
        self.progress.add_waiter()
        self.progress.widen(other.demand)
        try:
            await asyncio.wait([self.task])
        finally:
            other.behind, self.wanted_at = None, self._now()
            self.progress.waiters -= 1
        return self.result(self.target)

    def result(self, what: object) -> T:
        if self.task.cancelled():
            raise Unavailable(f"{what}: the daemon is stopping")
        return self.task.result()

    def time_left(self, reader: Reader, since: float, now: float) -> float:
        if reader.via:  # A child daemon must hear from us in time, so nothing renews its deadline.
            return since + reader.deadline - now
        progress = self.progress
        left = max(since, progress.alive_at()) + self._deadline(reader) - now
        # A verdict can be due just as the deadline passes, and it names the cause better.
        believed_in = (progress.behind or progress).believed_at - now
        return left + _VERDICT_GRACE if believed_in < left + _VERDICT_GRACE else left

    def _deadline(self, reader: Reader) -> float:
        """A job that has waited out one deadline does not wait as long for each further file of that origin."""
        if not reader.urgent and self._context.origins.health(self.target).job_failed_at >= reader.began:
            return min(reader.deadline, _AFTER_A_FAILED_JOB)
        return reader.deadline

    def describe(self, reader: Reader, since: float) -> WaitState:
        progress, now = self.progress, self._now()
        left = min(self.time_left(reader, since, now), (progress.behind or progress).believed_at - now)
        stalled = now - max(since, progress.alive_at())
        return WaitState(str(self.target), self._last_reply(), self._tries(), stalled, max(left, 0.0))

    def give_up(self, what: object, reader: Reader) -> GaveUp:
        faults, tries, last = self.progress.last_faults(), self._tries(), self._last_reply()
        denied = faults and all(fault.error is Denied for fault in faults.values())
        error = (StillDenied if denied else GaveUp)(
            f"{what}: gave up after {format_duration(self._deadline(reader))} and {tries} "
            f"{'try' if tries == 1 else 'tries'}. Last reply: {last}. Check the origin, or raise --deadline."
        )
        error.last_reply = last
        if reader.caller.job and (health := self._context.origins.health(self.target)).down:
            health.job_failed_at = self._context.clock.wall()
        return error.because(next((fault.reason for fault in faults.values()), ""))

    def _tries(self) -> int:
        return self.progress.tries + (self.progress.behind.tries if self.progress.behind else 0)

    def _last_reply(self) -> str:
        faults = self.progress.last_faults().items()
        last = "; ".join(f"{name}: {fault}" if name else str(fault) for name, fault in faults).rstrip(".")
        return last or "none, the origin is silent or crawling"
