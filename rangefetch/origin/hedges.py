"""Second requests beside a request that is silent or crawling. A race exists only once an attempt is late."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from rangefetch.origin.attempt import Attempt, Way
from rangefetch.origin.faults import Fault
from rangefetch.tasks import unobserved

_MAX_ATTEMPTS = 3
_MAX_WINDOW = 4.0
_UNAWAITED_DELAY = 2.0  # While no reader waits, a late reply costs less than a second request does.
_SILENCE = 60.0  # Cold storage can take this long to send a first byte.


class Attempts(Protocol):
    """What a race needs of the retry loop."""

    def choose(self, running: Sequence[Attempt]) -> Way: ...

    def begin(self, way: Way, *, hedge: bool) -> Attempt: ...

    async def make(self, attempt: Attempt) -> bool: ...

    def report(self, way: Way, fault: Fault) -> None: ...

    def count_fault(self, way: Way, fault: Fault) -> None: ...


class Race:
    """The first attempt runs in its owner's task, and each hedge in a task of its own. The first to finish wins."""

    def __init__(
        self,
        attempts: Attempts,
        now: Callable[[], float],
        first: Attempt,
        owner: asyncio.Task[Any],
        is_urgent: Callable[[], bool],
    ) -> None:
        self.outcome: asyncio.Future[bool] = unobserved(owner.get_loop().create_future())
        self.interrupted = False
        """Whether the race has cancelled its owner's task, to end the first attempt."""
        self._attempts, self._now, self._is_urgent = attempts, now, is_urgent
        self._first, self._owner = first, owner
        self._running: dict[Attempt, asyncio.Task[bool] | None] = {first: None}
        self._window = first.way.health.pace.delay
        self._timer: asyncio.Handle = owner.get_loop().call_soon(self._watch)

    def goes_on_without_first(self) -> bool:
        del self._running[self._first]
        return bool(self._running)

    def close(self) -> None:
        self._timer.cancel()
        running, self._running = self._running, {}
        for task in filter(None, running.values()):
            task.cancel()

    def _watch(self) -> None:
        try:
            if self._hedge():
                self._window = min(self._window * 2, _MAX_WINDOW)
        except Exception as error:
            return self._settle(error)
        self._timer = self._owner.get_loop().call_later(self._window, self._watch)

    def _hedge(self) -> bool:
        """Start a hedge if every attempt has been too slow, for the last window or longer."""
        running, now, window = list(self._running), self._now(), self._window
        if any(attempt.way.is_parent and not attempt.way.health.down for attempt in running):
            return False  # The parent does the hedging.
        first, health = running[0], running[0].way.health
        for attempt in running:
            if attempt.received - attempt.checked >= health.pace.least_rate() * window:
                attempt.moved = now
            attempt.checked = attempt.received
        if now - max(attempt.heard for attempt in running[:2]) > _SILENCE:
            fault = Fault("timeout", f"nothing for {_SILENCE:.0f}s")
            self._attempts.count_fault(first.way, fault)
            raise fault
        wanted = max(first.wanted - first.received, 1)
        least = max(0.9 * window, health.pace.turn(wanted), 0.0 if self._is_urgent() else _UNAWAITED_DELAY)
        if now - max(attempt.moved for attempt in running) < least:
            return False
        way = self._attempts.choose(running)
        failover = way.replica != first.way.replica and not first.received
        if not (failover or way.is_parent or health.may_hedge(wanted, now - first.moved, running[-1].started)):
            return False
        if len(running) >= _MAX_ATTEMPTS:  # The oldest stays, in case the origin is merely slow to begin.
            slowest = self._running.pop(min(running[1:], key=lambda attempt: attempt.received))
            assert slowest is not None
            slowest.cancel()
        attempt = self._attempts.begin(way, hedge=True)
        task = self._running[attempt] = unobserved(asyncio.create_task(self._attempts.make(attempt)))
        task.add_done_callback(partial(self._ended, attempt))
        return True

    def _ended(self, attempt: Attempt, task: asyncio.Task[bool]) -> None:
        if self._running.pop(attempt, None) is None or task.cancelled():
            return
        error, loser = task.exception(), next(iter(self._running), None)
        if error is None and loser is not None and loser.started < attempt.started:
            stalled_for = attempt.started - loser.started
            loser.way.health.pace.hedge_won(stalled_for)
            if self._now() - attempt.started < stalled_for:
                detail = f"silent or crawling for {stalled_for:.1f}s, so another request took over"
                self._attempts.report(loser.way, Fault("timeout", detail))
        if not isinstance(error, Fault) or loser is None:
            self._settle(error or task.result())

    def _settle(self, result: bool | BaseException) -> None:
        self.outcome.set_exception(result) if isinstance(result, BaseException) else self.outcome.set_result(result)
        self.interrupted = self._first in self._running and self._owner.cancel()
        self.close()
