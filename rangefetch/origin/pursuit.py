"""Getting one thing from an origin, however often it has to be asked: retries, hedges and mirrors.

A round takes a slot at one place's gate and starts an attempt. An attempt that is silent or crawling gets a rival
on a new connection, and the first to finish wins. A round that fails is followed by another, for as long as
anybody waits, unless its fault has become permanent at every place.
"""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from tenacity import AsyncRetrying, retry_if_exception_type

from rangefetch.errors import Error, NotFound, ObjectChanged
from rangefetch.origin.faults import Fault, Trace, backoff
from rangefetch.origin.links import Links
from rangefetch.origin.targets import Place, Target

FLAPPING = (
    "Its ETag keeps changing, as on a CDN whose nodes disagree. If the bytes never change, make it a source with "
    "immutable = true."
)

_MAX_ATTEMPTS = 3
_MAX_WINDOW = 4.0
_CRAWL = 8 * 1024  # Bytes a second below which any link is suspect.
_SILENCE = 60.0  # Cold storage can take this long to send a first byte.
_MAX_VARIANTS = 6

# Captive portals and broken resolvers cause these too, so they are believed later from an origin that has worked.
_PASSING = {"html", "certificate", "tls", "dns"}
# From an origin that has never sent a sound reply, a long run of these means that it cannot.
_INCAPABLE = {"malformed", "bad_range"}
_INCAPABLE_AFTER = 16


@dataclass(eq=False)
class Attempt:
    place: Place
    hedge: bool
    started: float = field(default_factory=time.monotonic)
    heard: float = field(default_factory=time.monotonic)
    received: int = 0
    checked: int = 0
    """`received` at the last look."""


@dataclass
class _Streak:
    reason: str
    signature: str
    same: int = 0
    total: int = 0


class Pursuit(ABC):
    known = False
    """Whether the object has been read before, which makes a refusal harder to believe."""

    def __init__(self, links: Links, target: Target, trace: Trace) -> None:
        self.links = links
        self.target = target
        self.trace = trace
        self._failures = 0
        self._streaks: dict[Place, _Streak] = {}
        self._refusals: dict[Place, Error] = {}
        self._failed_at: dict[Place, float] = {}

    @abstractmethod
    async def attempt(self, attempt: Attempt) -> bool:
        """One request. True if that finished the job, False if it went well and more is needed."""

    def progressed(self) -> None:
        self._failures = 0
        self._streaks.clear()
        self.trace.progress_at = time.monotonic()

    async def run(self) -> None:
        """Raises an Error only when it is permanent."""
        with contextlib.suppress(Fault):  # Most need no retry, and setting tenacity up is a tenth of a small fetch.
            return await self._rounds()
        retrying = AsyncRetrying(retry=retry_if_exception_type(Fault), wait=lambda _: backoff(self._failures))
        await retrying(self._rounds)

    async def _rounds(self) -> None:
        while not await self._round():
            pass

    async def _round(self) -> bool:
        while True:
            place = self._choose()
            gate = self.links.gate(place)
            if len(self.target.places) == 1:
                await gate.enter(self.trace)
                break
            with contextlib.suppress(TimeoutError):  # A mirror may have become the better choice meanwhile.
                async with asyncio.timeout(0.5):
                    await gate.enter(self.trace)
                break
        try:
            return await self._race(place)
        finally:
            gate.leave()

    def _choose(self, busy: tuple[Place, ...] = ()) -> Place:
        places = [place for place in self.target.places if place not in self._refusals]
        if len(places) == 1:
            return places[0]
        if (own := self._streaks.get(self.target.places[0])) and own.reason == "changed":
            return places[0]  # A mirror that is used for the first time could not show that it has changed too.
        return min(
            places,
            key=lambda place: (
                place in busy,
                not self.links.gate(place).ready,
                self._failed_at.get(place, 0.0),
            ),
        )

    async def _race(self, place: Place) -> bool:
        running: dict[asyncio.Task[bool], Attempt] = {}
        window = self.links.gate(place).hedge_delay
        self._launch(running, Attempt(place, hedge=False))
        try:
            while True:
                done, _ = await asyncio.wait(running, timeout=window, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    attempt = running.pop(task)
                    try:
                        finished = task.result()
                    except Fault as fault:
                        self._note(attempt.place, fault)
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

    def _launch(self, running: dict[asyncio.Task[bool], Attempt], attempt: Attempt) -> None:
        counts = self.links.stats.origin(self.links.gate(attempt.place).label)
        counts.requests += 1
        counts.hedges += attempt.hedge
        counts.retries += not attempt.hedge and bool(self._failed_at)
        self.trace.tries += 1
        running[asyncio.create_task(self.attempt(attempt))] = attempt

    def _hedge(self, running: dict[asyncio.Task[bool], Attempt], window: float) -> bool:
        """Start a rival if every attempt was too slow in the last `window` seconds."""
        attempts = list(running.values())
        first = attempts[0]
        gate = self.links.gate(first.place)
        fastest = max(attempt.received - attempt.checked for attempt in attempts)
        for attempt in attempts:
            attempt.checked = attempt.received
        if fastest >= max(_CRAWL, gate.rate / 32) * window:
            return False
        if time.monotonic() - max(attempt.heard for attempt in attempts[:2]) > _SILENCE:
            fault = Fault("timeout", f"nothing for {_SILENCE:.0f}s")
            self._note(first.place, fault)
            raise fault
        place = self._choose(tuple(attempt.place for attempt in attempts))
        if place == first.place and not gate.may_hedge():
            return False
        if len(running) >= _MAX_ATTEMPTS:  # The oldest stays, in case the origin is merely slow to begin.
            laggard = min(list(running)[1:], key=lambda task: running[task].received)
            laggard.cancel()
            del running[laggard]
        self._launch(running, Attempt(place, hedge=True))
        return True

    def _won(self, winner: Attempt, losers: list[Attempt]) -> None:
        if winner.hedge and losers and losers[0].started < winner.started:
            stalled_for = winner.started - losers[0].started
            self.links.gate(losers[0].place).hedge_won(stalled_for)
            if time.monotonic() - winner.started < stalled_for:
                fault = Fault("timeout", f"silent or crawling for {stalled_for:.1f}s, so another request took over")
                self.links.report(losers[0].place, fault)

    def _note(self, place: Place, fault: Fault) -> None:
        """Count a fault, and raise an Error once there is no hope left."""
        self.links.report(place, fault)
        self._failures += 1
        self._failed_at[place] = time.monotonic()
        self.trace.faults[place.name] = fault
        streak = self._streaks.get(place)
        if streak is None or streak.reason != fault.reason:
            streak = self._streaks[place] = _Streak(fault.reason, fault.signature)
        streak.same = streak.same + 1 if streak.signature == fault.signature else 1
        streak.signature = fault.signature
        streak.total += 1
        limit = self._limit(place, fault)
        if limit is None or (streak.same < limit and not (fault.reason == "changed" and streak.total >= _MAX_VARIANTS)):
            return
        where = f"the mirror {place.name} was refused: " if place.name else ""
        advice = f" {FLAPPING}" if streak.same < limit else ""
        error = self._refusals[place] = fault.error(f"{self.target}: {where}{fault.detail.rstrip('.')}.{advice}")
        error.because(fault.reason)
        if isinstance(error, ObjectChanged) and not place.name:
            raise error
        if len(self._refusals) == len(self.target.places):
            errors = [self._refusals[place] for place in self.target.places]
            raise next((error for error in errors if not isinstance(error, NotFound)), errors[0])

    def _limit(self, place: Place, fault: Fault) -> int | None:
        if fault.limit is None:
            untried = not self.known and not self.links.gate(place).answered_at
            return _INCAPABLE_AFTER if untried and fault.reason in _INCAPABLE else None
        if fault.reason in _PASSING and self.known:
            return None
        if fault.reason in _PASSING and not fault.signature and self.links.gate(place).answered_at:
            return max(fault.limit, 25)
        return max(fault.limit, 3) if self.known else fault.limit
