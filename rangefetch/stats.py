"""Plain counters that every layer of the daemon writes to. `server/metrics.py` exports them."""

from bisect import bisect_left
from collections import Counter, deque
from dataclasses import dataclass, field

from rangefetch.protocol.messages import FailureInfo
from rangefetch.waits import MAX_ORIGINS, Waits

_BOUNDS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0)
_RECENT = 500


class Histogram:
    """Durations in seconds. The last count is for those above every bound."""

    bounds = _BOUNDS

    def __init__(self) -> None:
        self.counts = [0] * (len(_BOUNDS) + 1)
        self.sum = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_BOUNDS, seconds)] += 1
        self.sum += seconds


@dataclass
class OriginStats:
    requests: int = 0
    received: int = 0
    retries: int = 0
    hedges: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    latency: Histogram = field(default_factory=Histogram)
    _recent: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT))

    def answered(self, latency: float) -> None:
        self.latency.observe(latency)
        self._recent.append(latency)

    def percentiles(self) -> dict[str, float]:
        """Of its latest replies' latencies. Empty if there were none."""
        ordered = sorted(self._recent)
        return {f"p{rank}": round(ordered[len(ordered) * rank // 100], 6) for rank in (50, 90, 99) if ordered}


@dataclass
class Stats:
    from_cache: int = 0
    from_origin: int = 0
    direct: int = 0
    """Bytes that clients read from the cache's files themselves."""
    corruptions: int = 0
    changed: int = 0
    evicted: int = 0
    not_admitted: int = 0
    """Bytes that a full cache did not write."""
    workers: int = 0
    workers_lost: int = 0
    scrubbed: int = 0
    disk_errors: int = 0
    failed_reads: Counter[str] = field(default_factory=Counter)
    task_failures: Counter[str] = field(default_factory=Counter)
    hit_latency: Histogram = field(default_factory=Histogram)
    wait: Histogram = field(default_factory=Histogram)
    waits: Waits = field(default_factory=Waits)
    refusals: Counter[str] = field(default_factory=Counter)
    origins: dict[str, OriginStats] = field(default_factory=dict)
    latest_failures: deque[FailureInfo] = field(default_factory=lambda: deque(maxlen=20))

    def origin(self, label: str) -> OriginStats:
        if label not in self.origins and len(self.origins) >= MAX_ORIGINS:
            label = "other"
        return self.origins.get(label) or self.origins.setdefault(label, OriginStats())

    def fail(self, label: str, time: float, url: str, reason: str, detail: str) -> None:
        """Count one failed request to an origin. `url` must be redacted."""
        self.origin(label).failures[reason] += 1
        self.latest_failures.append(FailureInfo(time=time, url=url, reason=reason, detail=detail))
