"""What all requests to one origin share: a concurrency limit, a back-off, and a policy for hedges."""

import asyncio
from collections import deque

from rangefetch.clock import Clock
from rangefetch.origin.faults import Fault, FetchState
from rangefetch.origin.hedges import HedgePolicy

_DOWN_AFTER = 8  # Failures in a row. With a fifth of all replies bad, that is one run in 400,000.
_SILENT_AFTER = 10.0
_LOST_AFTER = 20.0  # No congestion holds a request up for so long.
_NO_REPLY = {"connect", "dns", "tls", "timeout", "disconnected"}
_ORIGIN_WIDE = {"throttled", "server_error", "malformed", *_NO_REPLY}
_ABOUT_THE_OBJECT = {"changed", "not_found"}


class OriginLimiter:
    def __init__(self, label: str, ceiling: int, deadline: float, clock: Clock) -> None:
        self.label = label
        self.answered_at = 0.0
        self.replied_at = 0.0
        """When it last sent a reply of any kind."""
        self.last_fault: Fault | None = None
        self.serves_ranges = False
        self.hedges = HedgePolicy(clock.now)
        self._deadline = deadline
        self._active = 0
        self._now = clock.now
        self._ceiling = ceiling
        self._limit = float(min(32, ceiling))
        self._since_throttled = 100
        self._failures = 0
        self._failing_since = 0.0
        self._not_before = self._paused_until = 0.0
        self._timer: asyncio.TimerHandle | None = None
        # Readers' first tries, then their retries, then prefetches. A first try goes ahead so that readers of
        # one broken object cannot keep a reader of a sound one from showing that the origin is up.
        self._queues: tuple[deque[asyncio.Future[None]], ...] = (deque(), deque(), deque())
        self._waiting: dict[FetchState, asyncio.Future[None]] = {}
        self._unanswered = self._asked_at = 0.0
        """How long requests had been waiting for any reply when the last of them left, and when the next began."""

    @property
    def down(self) -> bool:
        return self._failures >= _DOWN_AFTER

    @property
    def silent(self) -> bool:
        """Whether requests have long been under way with no reply, or with nothing but headers."""
        return self._unanswered + (self._now() - self._asked_at if self._active else 0.0) > _SILENT_AFTER

    @property
    def ready(self) -> bool:
        """Whether a new request could start without a pause."""
        return self._now() >= self._not_before

    @property
    def idle(self) -> bool:
        return not (self._active or self._waiting)

    async def enter(self, state: FetchState) -> None:
        """Wait for a slot. The caller must `leave` it."""
        if not self._waiting and self._active < self._limit // 2 and not self._failures and self.ready:
            return self._take_slot()
        future = self._waiting[state] = asyncio.get_running_loop().create_future()
        self._queues[(1 if state.faults else 0) if state.urgent else 2].append(future)
        state.queue = self
        try:
            self._admit()
            await future
        except BaseException:
            if future.done() and not future.cancelled():
                self.leave()
            raise
        finally:
            if self._waiting.get(state) is future:  # Its next wait can begin before a cancelled one has ended.
                del self._waiting[state]
                state.queue = None
        if not state.faults:
            state.progress_at = max(state.progress_at, self.answered_at)

    def _take_slot(self) -> None:
        if not self._active:
            self._asked_at = self._now()
        self._active += 1

    def leave(self) -> None:
        self._active -= 1
        if not self._active:
            self._unanswered += self._now() - self._asked_at
        self._admit()

    def hurry(self, state: FetchState) -> None:
        self._queues[0].append(self._waiting[state])
        self._admit()

    def _admit(self) -> None:
        if not any(self._queues):
            return
        limit = int(self._limit)
        for queue, room in zip(self._queues, (limit, limit, max(1, limit * 3 // 4)), strict=True):
            while queue:
                if queue[0].done():
                    queue.popleft()
                    continue
                if self._active >= room:
                    return
                if (wait := self._not_before - self._now()) > 0:
                    if self._timer is not None:
                        self._timer.cancel()
                    self._timer = asyncio.get_running_loop().call_later(wait + 0.001, self._admit)
                    return
                self._take_slot()
                queue.popleft().set_result(None)
                if self.down:
                    self._space_out()

    def _space_out(self) -> None:
        """While the origin is down, all readers together send it one request at a time, twice a second or more."""
        now = self._now()
        self._not_before = max(self._not_before, now + min(max((now - self._failing_since) / 4, 0.02), 0.5))

    def answered(self, latency: float) -> None:
        """A request got sound headers after `latency` seconds, and then the start of its body."""
        self.answered_at = self.replied_at = self._asked_at = self._now()
        self._unanswered = 0.0
        self._recovered()
        self._since_throttled += 1
        # Each throttled reply takes a slot away. Seven good ones bring it back, so an origin that refuses more
        # than an eighth of the requests gets fewer, while an occasional 503 costs no parallelism.
        self._limit = min(self._limit + (1.0 if self._since_throttled > 20 else 0.15), self._ceiling)
        self.hedges.answered(latency)
        self._admit()

    def _recovered(self) -> None:
        if self.down:  # Restart with at most 8 concurrent requests.
            self._limit = min(self._limit, 8.0)
            self._not_before = self._paused_until
        self._failures = 0

    def received(self, count: int, since: float) -> float:
        """A request that was last heard of at `since` got more bytes. Returns the time."""
        self._unanswered, self._asked_at = 0.0, (now := self._now())
        self.hedges.received(count, now - since, now)
        return now

    def failed(self, fault: Fault) -> None:
        now = self._now()
        if fault.reason not in _NO_REPLY:
            self._unanswered, self._asked_at, self.replied_at = 0.0, now, now
        if fault.reason in _ABOUT_THE_OBJECT:  # Or only mirrors would be asked, and they cannot confirm a change.
            self._recovered()
        if fault.reason not in _ORIGIN_WIDE:
            return
        self.last_fault = fault
        if not self._failures:
            self._failing_since = now
        self._failures += 1
        if fault.reason == "throttled":
            self._since_throttled = 0
            self._limit = max(min(self._limit, 2.0 * self._active) - 1, 1.0)
        # A pause that no reader could outlast is cut short, so that they have one more try.
        pause = fault.pause if fault.pause < self._deadline else 0.9 * self._deadline
        self._paused_until = max(self._paused_until, now + pause)
        self._not_before = max(self._not_before, self._paused_until)
        if self.down:
            self._space_out()

    def may_hedge(self, wanted: int, stalled_for: float, tried_at: float) -> bool:
        """As `HedgePolicy.spend`, but never during a pause that the origin has asked for.

        A request that was lost in an outage needs no budget once the origin has replied since its latest try.
        """
        lost = stalled_for > _LOST_AFTER and self.replied_at > tried_at
        return self._now() >= self._paused_until and (lost or self.hedges.spend(wanted, stalled_for))
