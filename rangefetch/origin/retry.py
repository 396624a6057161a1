"""Retries, hedges and mirrors: asking for one thing until it arrives.

A round takes a slot from one replica's limiter and starts an attempt. An attempt that is silent or crawling gets a
hedge on a new connection, and the first to finish wins. A round that fails is followed by another, for as long as
anybody waits, unless its fault has become permanent at every replica.
"""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from tenacity import AsyncRetrying, retry_if_exception_type

from rangefetch.errors import Error, NotFound, ObjectChanged
from rangefetch.origin.faults import Fault, FetchState, backoff
from rangefetch.origin.limiter import OriginLimiter
from rangefetch.origin.registry import OriginRegistry
from rangefetch.origin.target import Replica, Target
from rangefetch.tasks import any_done

FLAPPING = (
    "Its ETag keeps changing, as on a CDN whose nodes disagree. If the bytes never change, make it a source with "
    "immutable = true."
)

_MAX_ATTEMPTS = 3
_MAX_WINDOW = 4.0
_UNAWAITED_DELAY = 2.0  # While no reader waits, a late reply costs less than a second request does.
_CRAWL = 8 * 1024  # An attempt that gets fewer bytes a second is hedged, on any link.
_SILENCE = 60.0  # Cold storage can take this long to send a first byte.
_MAX_VARIANTS = 6  # So many replies with changing ETags are a permanent fault, even if no two agree.

# Captive portals and broken resolvers cause these too, so they get more tries at an origin that has worked.
_PASSING = {"html", "certificate", "tls", "dns"}
# A long run of these is permanent at an origin that has never sent a sound reply.
_INCAPABLE = {"malformed", "bad_range"}
_INCAPABLE_AFTER = 16


@dataclass(eq=False)
class Attempt:
    replica: Replica
    limiter: OriginLimiter
    hedge: bool
    progressed: Callable[[], None]
    """The attempt calls it when it gets further. That renews deadlines, and earlier faults stop counting."""
    started: float
    heard: float
    received: int = 0
    checked: int = 0
    """`received` when hedging was last considered."""


@dataclass
class _Streak:
    reason: str
    signature: str
    same: int = 0
    total: int = 0


_Running = dict[asyncio.Task[bool], Attempt]
Try = Callable[[Attempt], Coroutine[Any, Any, bool]]
"""One request. True if that finished the work, False if it went well and more is needed. Raises a Fault."""


class RetryLoop:
    def __init__(
        self, registry: OriginRegistry, target: Target, state: FetchState, try_once: Try, *, known: bool = False
    ) -> None:
        """`known` says that the object has been read before, so that a refusal gets more tries."""
        self._registry = registry
        self._now = registry.clock.now
        self._target = target
        self._state = state
        self._try_once = try_once
        self._known = known
        self._failures = 0
        self._streaks: dict[Replica, _Streak] = {}
        self._refusals: dict[Replica, Error] = {}
        self._failed_at: dict[Replica, float] = {}

    def _progressed(self) -> None:
        self._failures = 0
        self._streaks.clear()
        self._state.progress_at = self._now()

    async def run(self) -> None:
        """Raises an Error only when it is permanent."""
        with contextlib.suppress(Fault):  # Most need no retry, and setting tenacity up is a tenth of a small fetch.
            return await self._rounds()
        retrying = AsyncRetrying(retry=retry_if_exception_type(Fault), wait=lambda _: backoff(self._failures))
        await retrying(self._rounds)

    async def _rounds(self) -> None:
        finished = False
        while not finished:
            if rangeless := self._registry.rangeless.get(self._target.key):
                async with rangeless.turn:
                    finished = await self._round()
            else:
                finished = await self._round()

    async def _round(self) -> bool:
        while True:
            replica = self._choose()
            limiter = self._registry.limiter(replica)
            if len(self._target.replicas) == 1:
                await limiter.enter(self._state)
                break
            with contextlib.suppress(TimeoutError):  # A mirror may have become the better choice meanwhile.
                async with asyncio.timeout(0.5):
                    await limiter.enter(self._state)
                break
        try:
            return await self._race(replica, limiter)
        finally:
            limiter.leave()

    def _choose(self, busy: tuple[Replica, ...] = ()) -> Replica:
        replicas = [replica for replica in self._target.replicas if replica not in self._refusals]
        if len(replicas) == 1:
            return replicas[0]
        if (own := self._streaks.get(self._target.replicas[0])) and own.reason == "changed":
            return replicas[0]  # A mirror that was never used has no known validator, so it could hide the change.
        return min(
            replicas, key=lambda one: (one in busy, not self._registry.limiter(one).ready, self._failed_at.get(one, 0))
        )

    async def _race(self, replica: Replica, limiter: OriginLimiter) -> bool:
        running: _Running = {}
        window = limiter.hedge_delay
        self._launch(running, replica, limiter, hedge=False)
        try:
            while True:
                await any_done(running, window)
                done = [task for task in running if task.done()]
                for task in done:
                    attempt = running.pop(task)
                    try:
                        finished = task.result()
                    except Fault as fault:
                        fault.__traceback__ = fault.__context__ = None  # Their frames would keep the reply's memory.
                        self._count_fault(attempt.replica, fault)
                        if not running:
                            raise
                    else:
                        self._won(attempt, list(running.values()))
                        return finished
                if not done and self._hedge(running, window):
                    window = min(window * 2, _MAX_WINDOW)
        finally:
            for task in running:
                if not task.cancel():
                    task.exception()

    def _launch(self, running: _Running, replica: Replica, limiter: OriginLimiter, *, hedge: bool) -> None:
        counts, now = self._registry.counts(limiter), self._now()
        counts.requests += 1
        counts.hedges += hedge
        counts.retries += not hedge and bool(self._failed_at)
        self._state.tries += 1
        attempt = Attempt(replica, limiter, hedge, self._progressed, started=now, heard=now)
        running[asyncio.create_task(self._try_once(attempt))] = attempt

    def _hedge(self, running: _Running, window: float) -> bool:
        """Start a hedge if every attempt was too slow in the last `window` seconds."""
        attempts = list(running.values())
        first = attempts[0]
        fastest = max(attempt.received - attempt.checked for attempt in attempts)
        for attempt in attempts:
            attempt.checked = attempt.received
        if fastest >= max(_CRAWL, first.limiter.rate / 32) * window:
            return False
        if not self._state.urgent and self._now() - first.started < _UNAWAITED_DELAY:
            return False
        if self._now() - max(attempt.heard for attempt in attempts[:2]) > _SILENCE:
            fault = Fault("timeout", f"nothing for {_SILENCE:.0f}s")
            self._count_fault(first.replica, fault)
            raise fault
        replica = self._choose(tuple(attempt.replica for attempt in attempts))
        if replica == first.replica and not first.limiter.may_hedge():
            return False
        if len(running) >= _MAX_ATTEMPTS:  # The oldest stays, in case the origin is merely slow to begin.
            slowest = min(list(running)[1:], key=lambda task: running[task].received)
            slowest.cancel()
            del running[slowest]
        self._launch(running, replica, self._registry.limiter(replica), hedge=True)
        return True

    def _won(self, winner: Attempt, losers: list[Attempt]) -> None:
        if winner.hedge and losers and losers[0].started < winner.started:
            stalled_for = winner.started - losers[0].started
            losers[0].limiter.hedge_won(stalled_for)
            if self._now() - winner.started < stalled_for:
                fault = Fault("timeout", f"silent or crawling for {stalled_for:.1f}s, so another request took over")
                self._registry.report(losers[0].replica, fault)

    def _count_fault(self, replica: Replica, fault: Fault) -> None:
        """Raises an Error once every replica has failed for good, or the object has changed."""
        self._registry.report(replica, fault)
        self._failures += 1
        self._failed_at[replica] = self._now()
        self._state.faults[replica.name] = fault
        streak = self._streaks.get(replica)
        if streak is None or streak.reason != fault.reason:
            streak = self._streaks[replica] = _Streak(fault.reason, fault.signature)
        streak.same = streak.same + 1 if streak.signature == fault.signature else 1
        streak.signature = fault.signature
        streak.total += 1
        limit = self._limit(replica, fault)
        if limit is None or (streak.same < limit and not (fault.reason == "changed" and streak.total >= _MAX_VARIANTS)):
            return
        where = f"the mirror {replica.name} was refused: " if replica.name else ""
        advice = f" {FLAPPING}" if streak.same < limit else ""
        error = self._refusals[replica] = fault.error(f"{self._target}: {where}{fault.detail.rstrip('.')}.{advice}")
        error.because(fault.reason)
        if isinstance(error, ObjectChanged) and not replica.name:
            raise error
        if len(self._refusals) == len(self._target.replicas):
            errors = [self._refusals[replica] for replica in self._target.replicas]
            raise next((error for error in errors if not isinstance(error, NotFound)), errors[0])

    def _limit(self, replica: Replica, fault: Fault) -> int | None:
        if fault.limit is None:
            untried = not self._known and not self._registry.limiter(replica).answered_at
            return _INCAPABLE_AFTER if untried and fault.reason in _INCAPABLE else None
        if fault.reason in _PASSING and self._known:
            return None
        if fault.reason in _PASSING and not fault.signature and self._registry.limiter(replica).answered_at:
            return max(fault.limit, 25)
        return max(fault.limit, 3) if self._known else fault.limit
