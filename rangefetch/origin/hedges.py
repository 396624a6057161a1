"""When a request to one origin counts as stalled, and whether a second one can be afforded. No I/O."""

from collections import deque
from collections.abc import Callable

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
_SPARES, _MOST_SPARES = 4.0, 32.0


class HedgePolicy:
    def __init__(self, now: Callable[[], float]) -> None:
        self.delay = 2.0
        """How long a request is watched before it can count as stalled."""
        self._now = now
        self._latencies: deque[float] = deque(maxlen=64)
        self._samples = 0
        self._bytes = self._seconds = 0.0
        self._burst, self._busy_until = 0, 0.0
        self._credit = float(_FIRST_CREDIT)
        self._spares, self._spares_at = _SPARES, now()

    @property
    def round_trip(self) -> float:
        """The shortest recent time to a reply's headers, or 0 before the first."""
        return min(self._latencies, default=0.0)

    def answered(self, latency: float) -> None:
        self._latencies.append(latency)
        self._samples += 1
        if self._samples <= 16 or self._samples % 16 == 0:
            ordered = sorted(self._latencies)
            usual = max(3 * ordered[len(ordered) // 2], 1.5 * ordered[len(ordered) * 8 // 10])
            margin = 1.0 / self._samples  # A few samples say little.
            self.delay = min(max(usual, margin, _DELAYS[0]), _DELAYS[1])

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
    def _pace(self) -> float:
        """The bytes a second that one request gets. It falls as more requests share a link."""
        return self._bytes / self._seconds if self._seconds else 0.0

    def least_rate(self) -> float:
        """The bytes a second below which a request is not moving."""
        busy = self._now() < self._busy_until
        return max(min(_CRAWL, self._pace / 8) if busy else _CRAWL, self._pace / 32, _TRICKLE / 8)

    def turn(self, wanted: int) -> float:
        """How long congestion can hold up a request for this many bytes, while other requests keep the link busy."""
        if self._now() >= self._busy_until or not self._pace:
            return 0.0
        return min(min(2 * wanted, 1 << 20) / self._pace, _LONGEST_TURN)

    def spend(self, wanted: int, stalled_for: float) -> bool:
        """Pay for a hedge, if possible.

        Both requests may deliver, so it costs the bytes that it asks for. A connection that has been stalled for long
        is taken to be dead, and to deliver nothing. Replacing those is limited to one a second.
        """
        if wanted <= self._credit:
            self._credit -= wanted
            return True
        now = self._now()
        self._spares, self._spares_at = max(self._spares, min(self._spares + now - self._spares_at, _SPARES)), now
        if self._spares < 1 or stalled_for < max(_DEAD_AFTER, 2 * self.delay):
            return False
        self._spares -= 1
        return True

    def won(self, stalled_for: float) -> None:
        """A hedge that ends a long stall allows three more, so that many dead connections are replaced quickly."""
        if stalled_for >= _DEAD_AFTER:
            self._spares = min(self._spares + 3, _MOST_SPARES)
