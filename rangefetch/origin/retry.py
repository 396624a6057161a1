"""Retries, hedges and mirrors: asking for one thing until it arrives.

A round takes a slot from one replica's limiter and starts an attempt. An attempt that is silent or crawling gets a
hedge on a new connection, and the first to finish wins. A round that fails is followed by another, for as long as
anybody waits, unless a fault has lasted long enough to be permanent at every replica.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any

from tenacity import AsyncRetrying, retry_if_exception_type

from rangefetch.errors import Error, NotFound, ObjectChanged, Unavailable
from rangefetch.origin.faults import AT_ONCE, LONG, Fault, FetchState, backoff
from rangefetch.origin.limiter import OriginLimiter
from rangefetch.origin.registry import OriginRegistry
from rangefetch.origin.target import Replica, Target
from rangefetch.ranges import PAGE
from rangefetch.tasks import any_done

_MAX_ATTEMPTS = 3
_MAX_WINDOW = 4.0
_UNAWAITED_DELAY = 2.0  # While no reader waits, a late reply costs less than a second request does.
_SILENCE = 60.0  # Cold storage can take this long to send a first byte.
_BEFORE_A_CHECK = 0.02
_REFUSAL_KEPT = 1.0  # A replica that has refused is asked again after this long, if the others fail too.

# How the patience with a fault grows once its origin has worked. None is for as long as anybody waits.
_AT_A_WORKING_ORIGIN: dict[str, float | None] = {
    **dict.fromkeys(("certificate", "tls", "dns", "connect", "credentials", "clock"), None),
    **dict.fromkeys(("html", "error_text", "bad_status", "redirect"), LONG),
}
_INCAPABLE = {"malformed", "bad_range"}  # These become permanent only at an origin that has never worked.
_INCAPABLE_AFTER = 10.0


class Outdated(Exception):
    """The work should go on with the replicas that its source has now."""


@dataclass(eq=False)
class Attempt:
    replica: Replica
    limiter: OriginLimiter
    hedge: bool
    progressed: Callable[[], None]
    """The attempt calls it when it gets further. That renews deadlines, and earlier faults stop counting."""
    started: float
    heard: float
    moved: float
    """When it was last seen to get more than a trickle."""
    paused: float
    """`Clock.paused` at its start."""
    wanted: int = PAGE
    received: int = 0
    checked: int = 0
    """`received` when hedging was last considered."""
    latency: float | None = None
    """The time to its headers, from when they are found sound until its body begins."""

    def got(self, count: int) -> None:
        self.received += count
        self.heard = self.limiter.received(count, self.heard)
        self.note_answer()

    def note_answer(self) -> None:
        if self.latency is not None:
            self.limiter.answered(self.latency)
            self.latency = None


_Running = dict[asyncio.Task[bool], Attempt]
Try = Callable[[Attempt], Coroutine[Any, Any, bool]]
"""One request. True if that finished the work, False if it went well and more is needed. Raises a Fault."""


class RetryLoop:
    def __init__(
        self, registry: OriginRegistry, target: Target, state: FetchState, try_once: Try, *, known: bool = False
    ) -> None:
        """For a `known` object, which has been read before, an Error says only that its version should be checked."""
        self._registry = registry
        self._now = registry.clock.now
        self._target = target
        self._state = state
        self._try_once = try_once
        self._known = known
        self._failures = 0
        self._streaks: dict[Replica, tuple[str, float]] = {}
        """The reason of each replica's latest faults, and when the first of them came."""
        self._refusals: dict[Replica, Error] = {}
        self._failed_at: dict[Replica, float] = {}

    def _progressed(self) -> None:
        self._failures = 0
        self._streaks.clear()
        self._refusals.clear()
        self._state.progress_at, self._state.permanent_at = self._now(), math.inf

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
        if self._failed_at and self._state.is_outdated and self._state.is_outdated():
            raise Outdated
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

    def _choose(self, running: Iterable[Attempt] = ()) -> Replica:
        """Of those that are ready, the one that has gone longest without a fault or a request that is now stalled."""
        if len(replicas := self._target.replicas) == 1:
            return replicas[0]
        if (own := self._streaks.get(replicas[0])) and own[0] == "changed":
            return replicas[0]  # A mirror that still has the old version would hide the change.
        since = self._now() - _REFUSAL_KEPT
        replicas = tuple(one for one in replicas if one not in self._refusals or self._failed_at[one] < since)
        tried_at = dict(self._failed_at)
        for attempt in running:
            tried_at[attempt.replica] = max(attempt.started, tried_at.get(attempt.replica, 0))
        return min(replicas, key=lambda one: (not self._registry.limiter(one).ready, tried_at.get(one, 0)))

    async def _race(self, replica: Replica, limiter: OriginLimiter) -> bool:
        running: _Running = {}
        window = limiter.hedges.delay
        self._launch(running, replica, limiter, hedge=False)
        try:
            while True:
                await any_done(running, window)
                done = [task for task in running if task.done()]
                for task in done:
                    attempt = running.pop(task)
                    self._state.answered_in = self._now() - attempt.started
                    try:
                        finished = task.result()
                    except Fault as fault:
                        fault.__traceback__ = fault.__context__ = None  # Their frames would keep the reply's memory.
                        if not self._was_paused(attempt):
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
        attempt = Attempt(replica, limiter, hedge, self._progressed, now, now, now, self._registry.clock.paused())
        running[asyncio.create_task(self._try_once(attempt))] = attempt

    def _was_paused(self, attempt: Attempt) -> bool:
        """An origin rightly drops a connection on which the daemon has stopped reading."""
        return self._registry.clock.paused() - attempt.paused > 1.0

    def _hedge(self, running: _Running, window: float) -> bool:
        """Start a hedge if every attempt has been too slow, for the last `window` seconds or more."""
        attempts, now = list(running.values()), self._now()
        first, policy = attempts[0], attempts[0].limiter.hedges
        for attempt in attempts:
            if attempt.received - attempt.checked >= policy.least_rate() * window:
                attempt.moved = now
            attempt.checked = attempt.received
        if now - max(attempt.heard for attempt in attempts[:2]) > _SILENCE:
            fault = Fault("timeout", f"nothing for {_SILENCE:.0f}s")
            self._count_fault(first.replica, fault)
            raise fault
        wanted = max(first.wanted - first.received, 1)
        least = max(0.9 * window, policy.turn(wanted), 0.0 if self._state.urgent else _UNAWAITED_DELAY)
        if now - max(attempt.moved for attempt in attempts) < least:
            return False
        replica = self._choose(attempts)
        failover = replica != first.replica and not first.received
        if not failover and not first.limiter.may_hedge(wanted, now - first.moved, attempts[-1].started):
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
            losers[0].limiter.hedges.won(stalled_for)
            if self._now() - winner.started < stalled_for:
                fault = Fault("timeout", f"silent or crawling for {stalled_for:.1f}s, so another request took over")
                self._registry.report(losers[0].replica, fault)

    def _count_fault(self, replica: Replica, fault: Fault) -> None:
        """Raises an Error once every replica has failed for good, or the object has changed."""
        self._registry.report(replica, fault)
        self._failures += 1
        self._failed_at[replica] = now = self._now()
        self._state.faults[replica.name] = fault
        self._refusals.pop(replica, None)
        if self._streaks.get(replica, ("",))[0] != fault.reason:
            self._streaks[replica] = fault.reason, now
        patience = self._patience(self._registry.limiter(replica), fault)
        due = math.inf if patience is None else self._streaks[replica][1] + patience
        if not (self._known or self._target.has_mirrors):
            self._state.permanent_at = due
        if now < due:
            return
        where = f"the mirror {replica.name} was refused: " if replica.name else ""
        error = self._refusals[replica] = fault.error(f"{self._target}: {where}{fault.detail.rstrip('.')}.")
        error.because(fault.reason).store_code = fault.store_code
        if isinstance(error, ObjectChanged) and not replica.name:
            raise error
        if len(self._refusals) == len(self._target.replicas):
            errors = [self._refusals[replica] for replica in self._target.replicas]
            raise next((error for error in errors if not isinstance(error, NotFound)), errors[0])

    def _patience(self, limiter: OriginLimiter, fault: Fault) -> float | None:
        """How long a fault must last to be permanent."""
        if fault.reason == "range_ignored":
            return None if limiter.serves_ranges else fault.patience
        if self._known:
            return None if fault.error is Unavailable or fault.reason in _AT_A_WORKING_ORIGIN else _BEFORE_A_CHECK
        if not limiter.answered_at:
            return _INCAPABLE_AFTER if fault.patience is None and fault.reason in _INCAPABLE else fault.patience
        if fault.patience in (None, AT_ONCE) or fault.stored:
            return fault.patience
        return _AT_A_WORKING_ORIGIN.get(fault.reason, fault.patience)
