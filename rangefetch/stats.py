"""Plain counters that every layer of the daemon writes to. `server/metrics.py` exports them."""

import operator
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rangefetch.protocol.messages import FailureInfo

_BOUNDS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0)
_RECENT = 500
MAX_ORIGINS = 64
"""Further origins share the label "other"."""


class Caller(NamedTuple):
    """A process on the socket, an address on TCP, or a job. What is not known is left empty."""

    uid: int | None = None
    pid: int | None = None
    address: str = ""
    job: str = ""


NOBODY = Caller()


@dataclass(eq=False, slots=True)
class Tally:
    """What one process of a run has read and caused."""

    pid: int | None = None
    program: str = ""
    rank: int | None = None
    counts: defaultdict[str, float] = field(default_factory=lambda: defaultdict(int))
    _waits: int = 0
    _since: float = 0.0

    def wait(self, change: int, now: float) -> None:
        """A wait begins (+1) or ends (-1). Waits that overlap count once."""
        if self._waits:
            self.counts["wait_seconds"] += now - self._since
        self._waits, self._since = self._waits + change, now

    def take(self, now: float) -> dict[str, float]:
        self.wait(0, now)
        counts = dict(self.counts)
        self.counts.clear()
        return counts


@dataclass(slots=True)
class Account:
    """Of one connection to a run's listener. Its tally changes if its process is found late."""

    tally: Tally
    run: float
    """When its run began."""


ACCOUNT = ContextVar[Account | None]("account", default=None)
"""Set for each connection. Tasks inherit it, so a fetch, its readahead and a plan count for whoever started them."""


def charge(name: str, amount: float = 1) -> None:
    """Count something for the run that the present task works for, if any.

    The names are read_bytes, hit_bytes, origin_bytes, origin_requests, corruptions, changed, unconfirmed, passed_on,
    not_passed_on, error:CLASS and fault:REASON.
    """
    if (account := ACCOUNT.get()) is not None:
        account.tally.counts[name] += amount


Source = Literal["cache", "direct", "origin"]
"""Of served bytes. The direct ones are those that a Client read from the cache's files itself."""


class WaitState(NamedTuple):
    """How the work that is waited for is going."""

    url: str
    cause: str
    tries: int
    stalled: float
    """The seconds since its last progress."""
    gives_up_in: float


@dataclass(eq=False, slots=True)
class Wait:
    caller: Caller
    origin: str
    since: float
    """When the read began to wait. It wakes now and then, and each sleep is a Wait of its own."""
    began: float
    describe: Callable[[], WaitState]
    run: object = None
    tally: Tally | None = None


class Waits:
    """Who is waiting for an origin now, and for how long readers have waited in all."""

    def __init__(self) -> None:
        self.of_readers: set[Wait] = set()
        self.of_jobs: set[Wait] = set()
        self._ended: dict[str, float] = {}
        """By origin, the seconds of readers' waits that have ended."""

    def begin(self, wait: Wait, urgent: bool) -> None:
        (self.of_readers if urgent else self.of_jobs).add(wait)
        if urgent and (account := ACCOUNT.get()) is not None:
            wait.tally = account.tally
            wait.tally.wait(+1, wait.began)

    def end(self, wait: Wait, now: float) -> None:
        if wait in self.of_readers:
            self.of_readers.remove(wait)
            if wait.tally is not None:
                wait.tally.wait(-1, now)
            self._ended[self._label(wait.origin)] += now - wait.began
        self.of_jobs.discard(wait)

    def _label(self, origin: str) -> str:
        if origin not in self._ended:
            origin = origin if len(self._ended) < MAX_ORIGINS else "other"
            self._ended.setdefault(origin, 0.0)
        return origin

    def by_origin(self, now: float) -> tuple[dict[str, float], dict[str, float]]:
        """The seconds that readers have waited, with the waits under way, and the age of the oldest of those."""
        labelled = [(self._label(wait.origin), wait) for wait in self.of_readers]
        total, oldest = dict(self._ended), dict.fromkeys(self._ended, 0.0)
        for label, wait in labelled:
            total[label] += now - wait.began
            oldest[label] = max(oldest[label], now - wait.since)
        return total, oldest


class Histogram:
    """Durations in seconds. The last count is for those above every bound."""

    bounds = _BOUNDS

    def __init__(self) -> None:
        self.counts = [0] * (len(_BOUNDS) + 1)
        self.sum = 0.0

    def add(self, other: "Histogram") -> None:
        self.counts, self.sum = list(map(operator.add, self.counts, other.counts)), self.sum + other.sum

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

    def add(self, other: "OriginStats") -> None:
        for name in ("requests", "received", "retries", "hedges"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.failures.update(other.failures)
        self.latency.add(other.latency)
        self._recent = deque([*self._recent, *other._recent], _RECENT * 32)

    def percentiles(self) -> dict[str, float]:
        """Of its latest replies' latencies. Empty if there were none."""
        ordered = sorted(self._recent)
        return {f"p{rank}": round(ordered[len(ordered) * rank // 100], 6) for rank in (50, 90, 99) if ordered}


@dataclass
class Stats:
    served: dict[Source, int] = field(default_factory=lambda: {"cache": 0, "direct": 0, "origin": 0})
    corruptions: int = 0
    changed: int = 0
    evicted: int = 0
    not_admitted: int = 0
    """Bytes that a full cache did not write."""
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
    runs: dict[str, Counter[str]] = field(default_factory=dict)
    """By name, the counts of the runs that are being served."""

    def add(self, other: "Stats") -> None:
        """Another process's counters."""
        for name, own in vars(self).items():
            theirs = getattr(other, name)
            if isinstance(own, int):
                setattr(self, name, own + theirs)
            elif isinstance(own, Counter | Histogram):
                own.update(theirs) if isinstance(own, Counter) else own.add(theirs)
        for source, count in other.served.items():
            self.served[source] += count
        for label, counts in other.origins.items():
            self.origin(label).add(counts)
        failures = sorted([*self.latest_failures, *other.latest_failures], key=lambda failure: failure["time"])
        self.latest_failures = deque(failures, self.latest_failures.maxlen)

    def serve(self, source: Source, count: int) -> None:
        self.served[source] += count
        if ACCOUNT.get() is not None:
            charge("read_bytes", count)
            charge("hit_bytes", 0 if source == "origin" else count)

    def fail_read(self, code: str) -> None:
        self.failed_reads[code] += 1
        charge(f"error:{code}")

    def origin(self, label: str) -> OriginStats:
        if label not in self.origins and len(self.origins) >= MAX_ORIGINS:
            label = "other"
        return self.origins.get(label) or self.origins.setdefault(label, OriginStats())

    def fail(self, label: str, time: float, url: str, reason: str, detail: str) -> None:
        """Count one failed request to an origin. `url` must be redacted."""
        self.origin(label).failures[reason] += 1
        charge(f"fault:{reason}")
        self.latest_failures.append(FailureInfo(time=time, url=url, reason=reason, detail=detail))
