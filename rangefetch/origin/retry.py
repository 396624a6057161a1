"""The one retry loop: asking the parent, the origin and its mirrors for one thing until it arrives.

A round chooses a replica, takes a slot at its origin and makes an attempt. A round that fails is followed by another,
for as long as anybody waits, unless a fault has lasted long enough to be believed at every replica. The loop's owner
may then review that answer, and have it asked again. A healthy round builds nothing: tenacity starts at the first
fault, and a `Race` at the first delay.
"""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type

from rangefetch.errors import Denied, Error, NotFound, ObjectChanged, Unavailable
from rangefetch.origin.attempt import Again, Attempt, Step, Way
from rangefetch.origin.backend import Demand
from rangefetch.origin.faults import AT_ONCE, LONG, LONGEST_BACKOFF, Fault, backoff, fault_of
from rangefetch.origin.health import FIRST_TRY, PREFETCH, RETRY, OriginHealth
from rangefetch.origin.hedges import Race
from rangefetch.origin.registry import OriginRegistry
from rangefetch.origin.target import Replica, Target
from rangefetch.stats import charge
from rangefetch.tasks import Signal

log = logging.getLogger(__name__)

_BEFORE_A_REVIEW = 0.02
_REFUSAL_KEPT = 1.0  # A replica that has refused is asked again after this long, if the others fail too.
_CHOICE_KEPT = 0.5  # While a request waits for a slot, another replica may become the better choice.

# How long a fault must last once its origin has worked. None is for as long as anybody waits.
_AT_A_WORKING_ORIGIN: dict[str, float | None] = {
    **dict.fromkeys(("certificate", "tls", "dns", "connect", "credentials", "clock"), None),
    **dict.fromkeys(("html", "error_text", "bad_status", "redirect"), LONG),
}
_INCAPABLE = {"malformed", "bad_range"}  # These are believed only at an origin that has never worked.
_INCAPABLE_AFTER = 10.0

_PARENT_STRIKES = 3  # Going to the origin fails no read, so that may be decided quickly.
_STRIKES = {"loop": _PARENT_STRIKES, "timeout": 2}
_PARENT_REST = 5.0
_PARENT_MISSED_FOR = 60.0

Review = Callable[[Target, Error | None], Awaitable[None]]
"""Is told how the work has ended, and may raise `Again` or an Error of its own."""


class Progress:
    """How work at an origin is going. It never gives up by itself: each reader watches this until its deadline."""

    believed_at = math.inf
    """When the latest faults will be believed, if they go on."""
    last_try_took = 0.0
    tried_at = -math.inf
    """When the latest try began."""
    try_due = math.inf
    """When the next try must begin, for a reader that has had none yet."""
    behind: "Progress | None" = None
    """The work that this work is waiting for."""
    queued: tuple[OriginHealth, asyncio.Future[None]] | None = None
    """The slot that the work is waiting for."""

    def __init__(self, demand: Demand, now: float) -> None:
        self.demand = demand
        self.tries = self.waiters = 0
        self.renewed_at = self.asked_at = now
        """`asked_at` is when the work began, or began again after a review."""
        self.faults: dict[str, Fault] = {}
        """The last one from each replica."""
        self.news = Signal()

    def add_waiter(self) -> None:
        """Somebody begins to wait, and later takes 1 from `waiters`."""
        if not self.waiters and self.faults:
            self.news.announce()  # This ends a long pause.
        self.waiters += 1

    def owe_try(self, since: float, due: float) -> None:
        """A reader that has waited `since` then must not give up on the faults of earlier readers alone."""
        if self.tried_at < since and due < self.try_due:
            self.try_due = due
            self.news.announce()
        if self.behind is not None:
            self.behind.owe_try(since, due)

    def widen(self, demand: Demand) -> None:
        if demand != self.demand:
            if demand.urgent and not self.demand.urgent and self.queued is not None:
                self.queued[0].enqueue(self.queued[1], FIRST_TRY)
            self.demand = self.demand.joined_by(demand)
            if self.behind is not None:
                self.behind.widen(demand)

    def alive_at(self) -> float:
        """When the work last made progress. Waiting behind requests that succeed counts as progress."""
        if self.queued is not None and not self.faults:
            return max(self.renewed_at, self.queued[0].answered_at)
        return self.renewed_at

    def last_faults(self) -> dict[str, Fault]:
        """Those of the work that it waits for, or else its own, or else that of the requests ahead of it."""
        if self.behind is not None and (faults := self.behind.last_faults()):
            return faults
        if not self.faults and self.queued is not None and (fault := self.queued[0].last_fault):
            return {"": fault}
        return self.faults


class RetryLoop:
    _failures = _repeats = _parent_strikes = 0
    """Faults and answers that were not the last word, since the latest progress; and faults of the parent."""
    _renews = True
    _renewed_before = math.inf
    """`Progress.renewed_at` before the first attempt."""
    _race: Race | None = None

    def __init__(
        self,
        registry: OriginRegistry,
        target: Target,
        progress: Progress,
        step: Step,
        review: Review | None = None,
        *,
        known: bool = False,
    ) -> None:
        """For a `known` object, which has been read before, only a refusal is reviewed, and soon."""
        self._registry = registry
        self._now = registry.clock.now
        self._target = target
        self._progress = progress
        self._step = step
        self._review = review
        self._known = known
        self._streaks: dict[Replica, tuple[str, float]] = {}
        """The reason of each replica's latest faults, and when the first of them came."""
        self._refusals: dict[Replica, Error] = {}
        self._failed_at: dict[Replica, float] = {}

    async def run(self) -> None:
        """Raises an Error only when it is believed."""
        if self._registry.offline:
            self._registry.require_online(self._target)
        try:
            return await self._ask()
        except (Fault, Again) as failure:
            first = [failure]
            failure.__traceback__ = failure.__context__ = None

        async def ask() -> None:
            if first:
                raise first.pop()
            await self._ask()

        await AsyncRetrying(retry=retry_if_exception_type((Fault, Again)), wait=self._pause, sleep=self._sleep)(ask)

    async def _ask(self) -> None:
        error = None
        try:
            while not await self._round():
                pass
        except Error as refusal:
            error = refusal
        if self._review is not None and (error is not None or not self._known):
            try:
                await self._review(self._target, error)
            except Again as again:
                self._forget_faults()
                self._failed_at.clear()
                self._target, self._progress.asked_at = again.target or self._target, math.inf
                raise
        if error is not None:
            raise error
        self._progress.faults = {}

    def _pause(self, retry: RetryCallState) -> float:
        again, progress = retry.outcome and retry.outcome.exception(), self._progress
        if not isinstance(again, Again):
            return max(backoff(self._failures), 0.1 * (self._parent_strikes - 1))
        if again.fault is not None:
            self._repeats += 1
            progress.faults = {"": again.fault}
            progress.demand = progress.demand._replace(refetches=False)  # A parent has dropped its copy by now.
            progress.believed_at = math.inf if again.believed_in is None else self._now() + again.believed_in
            if not self._known and self._renews:  # Replies that are not believed must not renew a deadline.
                self._renews, progress.renewed_at = False, min(progress.renewed_at, self._renewed_before)
            progress.news.announce()
        return backoff(self._repeats) if again.pause is None else again.pause

    async def _sleep(self, seconds: float) -> None:
        """Any pause ends when a try is due, and a long one once somebody waits."""
        progress, end = self._progress, self._now() + min(seconds, LONGEST_BACKOFF)
        while await progress.news.wait(min(end, progress.try_due) - self._now()):
            pass
        if seconds > LONGEST_BACKOFF and not progress.waiters:
            await progress.news.wait(seconds - LONGEST_BACKOFF)
        progress.asked_at = min(progress.asked_at, self._now())

    def _progressed(self, trusted: bool) -> None:
        if trusted and self._failed_at:
            self._forget_faults()
        if self._renews:
            self._repeats = 0 if self._known and trusted else self._repeats
            self._progress.renewed_at, self._progress.believed_at = self._now(), math.inf

    def _forget_faults(self) -> None:
        self._failures = 0
        self._streaks.clear()
        self._refusals.clear()

    def _round(self) -> Awaitable[bool]:
        registry = self._registry
        if self._target.generation not in (0, registry.resolver.generation):
            self._target = registry.resolver.latest(self._target)  # With the mirrors and credentials of a reload.
        if (way := self.choose(())).is_parent:
            return self._race_with_hedges(way)
        if rangeless := registry.rangeless.get(self._target.key):
            return self._in_turn(way, rangeless.turn)
        return self._in_slot(way)

    async def _in_turn(self, way: Way, turn: asyncio.Lock) -> bool:
        async with turn:
            return await self._in_slot(way)

    def _in_slot(self, way: Way) -> Awaitable[bool]:
        progress = self._progress
        rank = PREFETCH if not progress.demand.urgent else RETRY if progress.faults else FIRST_TRY
        slot = way.health.take_slot(rank, self._now())
        return self._race_with_hedges(way) if slot is None else self._after_waiting(way, slot)

    async def _after_waiting(self, way: Way, slot: asyncio.Future[None]) -> bool:
        progress, has_choice = self._progress, self._target.has_mirrors or self._registry.parent is not None
        progress.queued = way.health, slot
        try:
            await asyncio.wait([slot], timeout=_CHOICE_KEPT if has_choice else None)
            progress.renewed_at = progress.alive_at()
        except asyncio.CancelledError:
            if not slot.cancel():
                way.health.leave_slot()
            raise
        finally:
            progress.queued = None
        return not slot.cancel() and await self._race_with_hedges(way)

    def choose(self, running: Sequence[Attempt]) -> Way:
        """The parent while it is up, and now and then while it is down.

        Otherwise, of the replicas that are ready, the one that has gone longest without a fault or a stalled request.
        """
        registry, target = self._registry, self._target
        parent = registry.parent and registry.parent_for(target)
        if parent and parent.health.ready and not any(attempt.way.is_parent for attempt in running):
            if parent.health.down:
                parent.health.leave_alone(_PARENT_REST)  # Only this request finds out whether the parent is back.
            return parent
        ways: Sequence[Way] = target.ways or registry.ways(target)
        if len(ways) == 1 or self._streaks.get(ways[0].replica, ("",))[0] == "changed":
            return ways[0]  # A mirror that still has the old version would hide a change.
        since, tried_at = self._now() - _REFUSAL_KEPT, dict(self._failed_at)
        for attempt in running:
            tried_at[attempt.way.replica] = max(attempt.started, tried_at.get(attempt.way.replica, 0))
        willing = [way for way in ways if way.replica not in self._refusals or self._failed_at[way.replica] < since]
        return min(willing or ways, key=lambda way: (not way.health.ready, tried_at.get(way.replica, 0)))

    async def _race_with_hedges(self, way: Way) -> bool:
        """The slot that has been taken is left at the end."""
        first, owner = self.begin(way, hedge=False), asyncio.current_task()
        assert owner is not None
        timer = owner.get_loop().call_later(way.health.pace.delay, self._start_race, first, owner)
        try:
            return await self.make(first)
        except Fault:
            if self._race is None or not self._race.goes_on_without_first():
                raise
            return await self._race.outcome
        except asyncio.CancelledError:
            if self._race is None or not self._race.interrupted or owner.uncancel():
                raise
            return self._race.outcome.result()
        finally:
            timer.cancel()
            if not way.is_parent:
                way.health.leave_slot()
            if self._race is not None:
                self._race.close()
                self._race = None

    def _start_race(self, first: Attempt, owner: asyncio.Task[object]) -> None:
        self._race = Race(self, self._now, first, owner, lambda: self._progress.demand.urgent)

    def begin(self, way: Way, *, hedge: bool) -> Attempt:
        counts, progress, now = way.health.counts, self._progress, self._now()
        if self._renewed_before == math.inf:
            self._renewed_before = progress.renewed_at
        counts.requests += 1
        charge("origin_requests")
        counts.hedges += hedge
        counts.retries += not hedge and bool(self._failed_at or self._parent_strikes)
        progress.tries += 1
        progress.tried_at, progress.try_due = now, math.inf
        return Attempt(way, progress.demand, hedge, self._progressed, now, now, now)

    async def make(self, attempt: Attempt) -> bool:
        clock, began = self._registry.clock, attempt.started
        real_start = clock.elapsed()
        try:
            return await self._step(attempt)
        except Fault as fault:
            fault.__traceback__ = fault.__context__ = None  # Their frames would keep the reply's memory.
            # An origin rightly drops a connection on which a paused daemon has stopped reading.
            if clock.elapsed() - real_start - (self._now() - began) <= 1.0:
                self.count_fault(attempt.way, fault)
            raise
        finally:
            self._progress.last_try_took = self._now() - began

    def report(self, way: Way, fault: Fault) -> None:
        self._registry.report(way, self._target, fault)

    def count_fault(self, way: Way, fault: Fault) -> None:
        """Raises an Error once every replica has failed for good, or the object has changed."""
        self.report(way, fault)
        if way.is_parent:
            return self._count_parents_fault(way.health, fault)
        replica, target, progress, now = way.replica, self._target, self._progress, self._now()
        self._failures += 1
        self._failed_at[replica], progress.faults[replica.name] = now, fault
        self._refusals.pop(replica, None)
        progress.news.announce()
        if self._streaks.get(replica, ("",))[0] != fault.reason:
            self._streaks[replica] = fault.reason, now
        seconds = self._believed_after(way.health, fault)
        due = math.inf if seconds is None else self._streaks[replica][1] + seconds
        if self._review is None and not target.has_mirrors:
            progress.believed_at = due
        if now < due:
            return
        where = f"the mirror {replica.name} was refused: " if replica.name else ""
        error = self._refusals[replica] = fault.error(f"{target}: {where}{fault.detail.rstrip('.')}.")
        error.because(fault.reason).store_code = fault.store_code
        if isinstance(error, ObjectChanged) and not replica.name:
            raise error
        if all(replica in self._refusals for replica in target.replicas):
            errors = [self._refusals[replica] for replica in target.replicas]
            error = next((error for error in errors if not isinstance(error, NotFound)), errors[0])
            parent = self._registry.parent_for(target)
            missed = parent is not None and now - parent.health.left_at < _PARENT_MISSED_FOR
            if missed and not isinstance(error, NotFound | ObjectChanged):  # The parent may have more rights.
                raise Again(fault_of(error, target), 1.0)
            raise error

    def _count_parents_fault(self, health: OriginHealth, fault: Fault) -> None:
        if fault.reason in ("certificate", "protocol") and not health.answered_at:
            raise Denied(f"{self._target}: the parent cannot be used: {fault.detail}.")
        self._parent_strikes += _STRIKES.get(fault.reason, 1)
        if self._parent_strikes >= _PARENT_STRIKES or health.down:
            message = "the parent %s failed (%s), so reads go to the origin"
            log.warning(message, health.label, fault.detail, extra={"event": "parent_down"})
            health.leave_alone(_PARENT_REST)
            self._parent_strikes = 0

    def _believed_after(self, health: OriginHealth, fault: Fault) -> float | None:
        if fault.reason == "range_ignored":
            return None if health.serves_ranges else fault.believed_after
        if self._known:
            return None if fault.error is Unavailable or fault.reason in _AT_A_WORKING_ORIGIN else _BEFORE_A_REVIEW
        if not health.answered_at:
            return (
                _INCAPABLE_AFTER
                if fault.believed_after is None and fault.reason in _INCAPABLE
                else fault.believed_after
            )
        if fault.believed_after in (None, AT_ONCE) or fault.stored:
            return fault.believed_after
        return _AT_A_WORKING_ORIGIN.get(fault.reason, fault.believed_after)
