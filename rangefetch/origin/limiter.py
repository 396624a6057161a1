"""What all requests to one origin share: a concurrency limit, a back-off, and a budget for hedges."""

import asyncio
from collections import deque

from rangefetch.clock import Clock
from rangefetch.origin.faults import Fault, FetchState

_DOWN_AFTER = 8  # Failures in a row. With a fifth of all replies bad, that is one run in 400,000.
_HEDGE_BURST = 4.0
_HEDGE_DELAYS = (0.1, 4.0)
_ORIGIN_WIDE = {"throttled", "server_error", "connect", "dns", "tls", "timeout", "disconnected"}


class OriginLimiter:
    def __init__(self, label: str, ceiling: int, clock: Clock) -> None:
        self.label = label
        self.answered_at = 0.0
        self.last_fault: Fault | None = None
        self._active = 0
        self._now = clock.now
        self._ceiling = ceiling
        self._limit = float(min(32, ceiling))
        self._since_throttled = 100
        self._failures = 0
        self._failing_since = 0.0
        self._not_before = 0.0
        self._timer: asyncio.TimerHandle | None = None
        # Readers' first tries, then their retries, then prefetches. A first try goes ahead so that readers of
        # one broken object cannot keep a reader of a sound one from showing that the origin is up.
        self._queues: tuple[deque[asyncio.Future[None]], ...] = (deque(), deque(), deque())
        self._waiting: dict[FetchState, asyncio.Future[None]] = {}
        self._latencies: deque[float] = deque(maxlen=64)
        self._samples = 0
        self._hedge_tokens = _HEDGE_BURST
        self._hedge_filled_at = self._now()
        self.hedge_delay = 2.0
        """How long a request may be silent or crawling before it is hedged."""
        self.rate = 0.0
        """The bytes a second that one request usually gets, once large ones have been seen."""

    @property
    def down(self) -> bool:
        return self._failures >= _DOWN_AFTER

    @property
    def ready(self) -> bool:
        """Whether a new request could start without a pause."""
        return self._now() >= self._not_before

    @property
    def round_trip(self) -> float:
        """The shortest recent time to a reply's headers, or 0 before the first."""
        return min(self._latencies, default=0.0)

    @property
    def idle(self) -> bool:
        return not (self._active or self._waiting)

    async def enter(self, state: FetchState) -> None:
        """Wait for a slot. The caller must `leave` it."""
        if not self._waiting and self._active < self._limit // 2 and not self._failures and self.ready:
            self._active += 1
            return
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
            del self._waiting[state]
            state.queue = None
        if not state.faults:
            state.progress_at = max(state.progress_at, self.answered_at)

    def leave(self) -> None:
        self._active -= 1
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
                self._active += 1
                queue.popleft().set_result(None)
                if self.down:
                    self._space_out()

    def _space_out(self) -> None:
        """While the origin is down, all readers together send it one request at a time, twice a second or more."""
        now = self._now()
        self._not_before = max(self._not_before, now + min(max((now - self._failing_since) / 4, 0.02), 0.5))

    def answered(self, latency: float) -> None:
        """A request got sound headers after `latency` seconds."""
        self.answered_at = self._now()
        if self.down:  # The origin has recovered. Restart with at most 8 concurrent requests.
            self._limit = min(self._limit, 8.0)
            if self.last_fault is None or not self.last_fault.pause:
                self._not_before = 0.0
        self._failures = 0
        self._since_throttled += 1
        # Each throttled reply takes a slot away. Seven good ones bring it back, so an origin that refuses more
        # than an eighth of the requests gets fewer, while an occasional 503 costs no parallelism.
        self._limit = min(self._limit + (1.0 if self._since_throttled > 20 else 0.15), self._ceiling)
        self._hedge_tokens = min(self._hedge_tokens + 0.04, _HEDGE_BURST * 8)
        self._latencies.append(latency)
        self._samples += 1
        if self._samples <= 16 or self._samples % 16 == 0:
            ordered = sorted(self._latencies)
            usual = max(3 * ordered[len(ordered) // 2], 1.5 * ordered[len(ordered) * 8 // 10])
            margin = 1.0 / self._samples  # A few samples say little.
            self.hedge_delay = min(max(usual, margin, _HEDGE_DELAYS[0]), _HEDGE_DELAYS[1])
        self._admit()

    def transferred(self, count: int, seconds: float) -> None:
        if count >= 1 << 20 and seconds > 0:
            self.rate = count / seconds if not self.rate else 0.8 * self.rate + 0.2 * count / seconds

    def failed(self, fault: Fault) -> None:
        if fault.reason not in _ORIGIN_WIDE:
            return
        now = self._now()
        self.last_fault = fault
        if not self._failures:
            self._failing_since = now
        self._failures += 1
        if fault.reason == "throttled":
            self._since_throttled = 0
            self._limit = max(min(self._limit, 2.0 * self._active) - 1, 1.0)
        self._not_before = max(self._not_before, now + fault.pause)
        if self.down:
            self._space_out()

    def may_hedge(self) -> bool:
        """Spend one hedge if the budget has it: 4% of requests, one more each second, and those that paid off."""
        now = self._now()
        if self._hedge_tokens < _HEDGE_BURST:
            self._hedge_tokens = min(self._hedge_tokens + now - self._hedge_filled_at, _HEDGE_BURST)
        self._hedge_filled_at = now
        if self._hedge_tokens < 1 or (self.last_fault is not None and self.last_fault.pause and not self.ready):
            return False
        self._hedge_tokens -= 1
        return True

    def hedge_won(self, stalled_for: float) -> None:
        # A hedge that ends a long stall earns three more, so that many dead connections are replaced quickly.
        self._hedge_tokens = min(self._hedge_tokens + (3 if stalled_for > 1 else 1), _HEDGE_BURST * 8)
