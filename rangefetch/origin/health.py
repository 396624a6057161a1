"""The one record of an origin's health: its limit of requests, its pauses and outages, and its pace.

The limit grows with each good reply, up to a ceiling, and shrinks with each throttled reply. After each window of
replies, their median latency is compared with the best median so far. The ceiling grows if readers wait and the origin
keeps up. It falls if the origin falls behind or throttles, or if half of the ceiling is unused.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable

from rangefetch.clock import Clock
from rangefetch.origin.faults import Fault
from rangefetch.stats import OriginStats, charge

_DOWN_AFTER = 8  # Failures in a row. With a fifth of all replies bad, that is one run in 400,000.
SILENT_AFTER = 10.0
_LOST_AFTER = 20.0  # No congestion holds a request up for so long.
_NO_REPLY = {"connect", "dns", "tls", "timeout", "disconnected"}
ORIGIN_WIDE = {"throttled", "server_error", "malformed", *_NO_REPLY}
_ABOUT_THE_OBJECT = {"changed", "not_found"}
SLOW_FOR = 30.0
"""How long an origin counts as slow after it has kept a reader of cached bytes waiting."""

# The queues for a slot, in the order in which they are served. First tries go ahead, so that the readers of one
# broken object cannot keep a reader of a sound object from showing that the origin is up.
FIRST_TRY, RETRY, PREFETCH = range(3)

USUAL_CEILING = 128
# The ceiling grows while replies take less than the first multiple of their best time, and falls beyond the second.
_KEEPS_UP, _FALLS_BEHIND = 1.4, 1.8
_STEP = 1.25
_CALM_AFTER, _UNUSED_AFTER = 2.0, 10.0
_DRIFT = 0.01  # Of the best time, each second: an origin may have become slower for good.

_WINDOW = 64
_DELAYS = (0.1, 4.0)
_CRAWL = 8 * 1024  # Bytes a second. A request that gets fewer is stalled, unless the others are as slow.
_BUSY_LINK = 16 * 1024  # A link that carries so much every two seconds is working, however slow each request is.
_TRICKLE = 256  # Less than a packet at a time is the origin's doing, and says nothing about the link.
_LONGEST_TURN = 20.0
_PACE_MEMORY = 32.0  # Seconds of requests.
_SHARE = 0.02
_FIRST_CREDIT = 256 * 1024
_MOST_CREDIT = 32 * 1024 * 1024
_DEAD_AFTER = 1.0
_REPLACEMENTS, _MOST_REPLACEMENTS = 4.0, 32.0


class OriginHealth:
    def __init__(self, label: str, counts: OriginStats, most: int, deadline: float, clock: Clock) -> None:
        """`most` is as far as the ceiling of requests may grow."""
        self.label = label
        self.counts = counts
        self.answered_at = 0.0
        """When the origin last sent a sound reply."""
        self.replied_at = 0.0
        """When the origin last sent a reply of any kind."""
        self.left_at = -math.inf
        """When the origin, which had worked, was last left alone."""
        self.slow_at = -math.inf
        """When a check last found the origin too slow to wait for. Reads of cached bytes then do not wait."""
        self.job_failed_at = -math.inf
        """When the outage under way last outlasted a job's deadline, by `Clock.wall`."""
        self.last_fault: Fault | None = None
        self.serves_ranges = False
        self.pace = Pace(clock.now)
        self._deadline = deadline
        self._active = self._elsewhere = 0
        """The requests that are under way in this process, and in the others."""
        self._now, self._elapsed = clock.now, clock.elapsed
        self._most = most
        self._ceiling = self._least_ceiling = float(min(most, USUAL_CEILING))
        self._limit = min(32.0, self._ceiling)
        self._ceiling_at = self._throttled_at = -math.inf
        self._best, self._window_from = math.inf, clock.now()
        """The lowest median latency of a window of replies, and when the present window began."""
        self._wary = 0.0
        """How many more good replies it takes until the limit grows at full speed."""
        self._failures = 0
        self._failing_since = 0.0
        self._not_before = self._paused_until = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._queues: tuple[deque[tuple[asyncio.Future[None], float]], ...] = (deque(), deque(), deque())
        """Each slot that is waited for, and since when by `Clock.elapsed`."""
        self._unanswered = self._asked_at = 0.0
        """How long requests had been waiting for any reply when the last of them left, and when the next began."""

    @property
    def down(self) -> bool:
        return self._failures >= _DOWN_AFTER

    @property
    def silent(self) -> bool:
        """Whether requests have long been under way with no reply, or with nothing but headers."""
        return self._unanswered + (self._now() - self._asked_at if self._active else 0.0) > SILENT_AFTER

    @property
    def slow(self) -> bool:
        return self._now() - self.slow_at < SLOW_FOR

    @property
    def ready(self) -> bool:
        """Whether a new request could start without a pause."""
        return self._now() >= self._not_before

    @property
    def idle(self) -> bool:
        return not self._active and all(slot.done() for queue in self._queues for slot, _ in queue)

    def take_slot(self, rank: int, now: float) -> asyncio.Future[None] | None:
        """None if a slot is free, or else a future that is done once one is. A slot that was given must be left."""
        busy = self._active + self._elsewhere
        if busy < self._limit // 2 and not (self._failures or any(self._queues)) and now >= self._not_before:
            self._occupy(now)
            return None
        self.enqueue(slot := asyncio.get_running_loop().create_future(), rank)
        return slot

    def enqueue(self, slot: asyncio.Future[None], rank: int) -> None:
        """A future may stand in a second queue too, to be served sooner."""
        self._queues[rank].append((slot, self._elapsed()))
        self._admit()

    def _occupy(self, now: float) -> None:
        if not self._active:
            self._asked_at = now
        self._active += 1

    def leave_slot(self) -> None:
        self._active -= 1
        if not self._active:
            self._unanswered += self._now() - self._asked_at
        if any(self._queues):
            self._admit()

    def _admit(self) -> None:
        for rank, queue in enumerate(self._queues):
            while queue:
                if queue[0][0].done():
                    queue.popleft()
                    continue
                if not self._has_room(rank):
                    return
                if (wait := self._not_before - self._now()) > 0:
                    return self._admit_in(wait + 0.001)
                self._occupy(self._now())
                queue.popleft()[0].set_result(None)
                if self.down:
                    self._space_out()

    def _has_room(self, rank: int, reserved: int = 0) -> bool:
        """Prefetches leave room for readers, and have no part in a ceiling that has grown."""
        room = max(1, int(min(self._limit, self._least_ceiling)) * 3 // 4) if rank == PREFETCH else int(self._limit)
        return self._active + self._elsewhere + reserved < room

    def _admit_in(self, seconds: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._admit)

    def _space_out(self) -> None:
        """While the origin is down, all readers together send it one request at a time, twice a second or more."""
        now = self._now()
        self._not_before = max(self._not_before, now + min(max((now - self._failing_since) / 4, 0.02), 0.5))

    def answered(self, latency: float | None, now: float) -> None:
        """A request got sound headers after `latency` seconds, and then the start of its body.

        A parent gives no latency, since its replies take as long as its own origins do.
        """
        self.answered_at = self.replied_at = self._asked_at = now
        self._unanswered = 0.0
        if self._failures:
            self._recovered()
        if self._wary:
            self._wary -= 1
        # Each throttled reply takes a slot away. Seven good ones bring it back, so an origin that refuses more
        # than an eighth of the requests gets fewer, while an occasional 503 costs no parallelism.
        if self._limit < self._ceiling:
            self._limit = min(self._limit + (0.15 if self._wary else 1.0), self._ceiling)
        if latency is not None and (usual := self.pace.answered(latency)) is not None:
            self._judge_ceiling(usual, now)
        if any(self._queues):
            self._admit()

    def _judge_ceiling(self, usual: float, now: float) -> None:
        """A window of replies has taken `usual` seconds each. It counts if they were asked for under this ceiling."""
        began, self._window_from = self._window_from, now
        drift = _DRIFT * (now - began) if self._ceiling == self._least_ceiling else 0.0
        self._best = min(usual, self._best * (1 + drift))
        if began < self._ceiling_at + usual:
            return
        unused = self._active + self._elsewhere < self._ceiling / 2 and now - self._ceiling_at > _UNUSED_AFTER
        readers_wait = self._limit >= self._ceiling and any(not slot.done() for slot, _ in self._queues[FIRST_TRY])
        if unused or usual > _FALLS_BEHIND * self._best:
            self._move_ceiling(self._ceiling / _STEP, now)
        elif readers_wait and usual < _KEEPS_UP * self._best and now - self._throttled_at > _CALM_AFTER:
            self._move_ceiling(self._ceiling * _STEP, now)

    def _move_ceiling(self, wanted: float, now: float) -> None:
        if (ceiling := min(max(wanted, self._least_ceiling), self._most)) != self._ceiling:
            self._ceiling, self._ceiling_at, self._limit = ceiling, now, min(self._limit, ceiling)

    def _recovered(self) -> None:
        if self.down:  # Restart with at most 8 concurrent requests.
            self._limit, self._ceiling = min(self._limit, 8.0), self._least_ceiling
            self._not_before = self._paused_until
        self._failures, self.job_failed_at = 0, -math.inf

    def received(self, count: int, since: float) -> float:
        """A request that was last heard of at `since` got more bytes. Returns the time."""
        self._unanswered, self._asked_at = 0.0, (now := self._now())
        self.counts.received += count
        charge("origin_bytes", count)
        self.pace.received(count, now - since, now)
        return now

    def failed(self, fault: Fault) -> None:
        now = self._now()
        if fault.reason not in _NO_REPLY:
            self._unanswered, self._asked_at, self.replied_at = 0.0, now, now
        if fault.reason in _ABOUT_THE_OBJECT:  # Otherwise only mirrors would be asked, which cannot confirm a change.
            self._recovered()
        if fault.reason not in ORIGIN_WIDE:
            return
        self.last_fault = fault
        if not self._failures:
            self._failing_since = now
        self._failures += 1
        if fault.reason == "throttled":
            self._wary = 21
            self._limit = max(min(self._limit, 2.0 * (self._active + self._elsewhere)) - 1, 1.0)
            if now - self._throttled_at > self.pace.delay:  # Refusals that come together are one sign.
                self._throttled_at = now
                self._move_ceiling(self._ceiling / _STEP, now)
        # A pause that no reader could outlast is cut short, so that readers have one more try.
        pause = fault.pause if fault.pause < self._deadline else 0.9 * self._deadline
        self._paused_until = max(self._paused_until, now + pause)
        self._not_before = max(self._not_before, self._paused_until)
        if self.down:
            self._space_out()

    def leave_alone(self, seconds: float) -> None:
        """Count the origin as down until it answers, and as not ready for so long."""
        if self.answered_at and not self.down:
            self.left_at = self._now()
        self._failures, self._not_before = _DOWN_AFTER, self._now() + seconds

    def may_hedge(self, wanted: int, stalled_for: float, tried_at: float) -> bool:
        """As `Pace.pay_for_hedge`, but never during a pause that the origin has asked for.

        A request that was lost in an outage needs no budget once the origin has replied since its latest try.
        """
        lost = stalled_for > _LOST_AFTER and self.replied_at > tried_at
        return self._now() >= self._paused_until and (lost or self.pace.pay_for_hedge(wanted, stalled_for))


class Pace:
    """When a request to one origin counts as stalled, and whether a second request can be afforded."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.delay = 2.0
        """How long a request is watched before it can count as stalled."""
        self._now = now
        self._latencies: deque[float] = deque(maxlen=_WINDOW)
        self._samples = 0
        self._bytes = self._seconds = 0.0
        self._burst, self._busy_until = 0, 0.0
        self._credit = float(_FIRST_CREDIT)
        self._replacements, self._replenished_at = _REPLACEMENTS, now()

    @property
    def round_trip(self) -> float:
        """The shortest recent time to a reply's headers, or 0 before the first."""
        return min(self._latencies, default=0.0)

    def answered(self, latency: float) -> float | None:
        """Gives the median latency each time that a window of new replies is complete."""
        self._latencies.append(latency)
        self._samples += 1
        if self._samples <= 16 or self._samples % 16 == 0:
            ordered = sorted(self._latencies)
            usual = max(3 * ordered[len(ordered) // 2], 1.5 * ordered[len(ordered) * 8 // 10])
            margin = 1.0 / self._samples  # A few samples say little.
            self.delay = min(max(usual, margin, _DELAYS[0]), _DELAYS[1])
            return None if self._samples % _WINDOW else ordered[_WINDOW // 2]
        return None

    def received(self, count: int, seconds: float, now: float) -> None:
        """One request got `count` bytes, `seconds` after it began or got its last."""
        self._credit = min(self._credit + _SHARE * count, _MOST_CREDIT)
        if count < _TRICKLE:
            return
        kept = _PACE_MEMORY / (_PACE_MEMORY + seconds)
        self._bytes, self._seconds = self._bytes * kept + count, self._seconds * kept + seconds
        self._burst += count
        if self._burst >= _BUSY_LINK:
            self._burst, self._busy_until = 0, now + 2.0

    @property
    def _rate(self) -> float:
        """The bytes a second that one request gets. It falls as more requests share a link."""
        return self._bytes / self._seconds if self._seconds else 0.0

    def least_rate(self) -> float:
        """The bytes a second below which a request is not moving."""
        busy = self._now() < self._busy_until
        return max(min(_CRAWL, self._rate / 8) if busy else _CRAWL, self._rate / 32, _TRICKLE / 8)

    def turn(self, wanted: int) -> float:
        """How long congestion can hold up a request for this many bytes, while other requests keep the link busy."""
        if self._now() >= self._busy_until or not self._rate:
            return 0.0
        return min(min(2 * wanted, 1 << 20) / self._rate, _LONGEST_TURN)

    def pay_for_hedge(self, wanted: int, stalled_for: float) -> bool:
        """Pay for a hedge, if possible.

        Both requests may deliver, so it costs the bytes that it asks for. A connection that has been stalled for long
        is taken to be dead, and to deliver nothing. Replacing those is limited to one a second.
        """
        if wanted <= self._credit:
            self._credit -= wanted
            return True
        now = self._now()
        self._replacements, self._replenished_at = (
            max(self._replacements, min(self._replacements + now - self._replenished_at, _REPLACEMENTS)),
            now,
        )
        if self._replacements < 1 or stalled_for < max(_DEAD_AFTER, 2 * self.delay):
            return False
        self._replacements -= 1
        return True

    def hedge_won(self, stalled_for: float) -> None:
        """A hedge that ends a long stall allows three more, so that many dead connections are replaced quickly."""
        if stalled_for >= _DEAD_AFTER:
            self._replacements = min(self._replacements + 3, _MOST_REPLACEMENTS)
