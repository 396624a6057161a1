"""Faults are what one request can end in. Errors are what a reader gets once a fault is believed, or lasts."""

import random
import time
from dataclasses import dataclass, field
from typing import Protocol

from rangefetch.errors import Error, Unavailable
from rangefetch.units import format_duration


@dataclass(eq=False)
class Fault(Exception):
    reason: str
    """A metric label, from a small fixed set."""
    detail: str
    """What came. It holds no secret."""
    limit: int | None = None
    """How many in a row make it permanent. None if it never is: it is retried until the reader gives up."""
    error: type[Error] = Unavailable
    pause: float = 0.0
    """How long the origin asked to be left alone."""
    signature: str = ""
    """Faults of one reason count towards `limit` only while this stays the same."""

    def __str__(self) -> str:
        return self.detail


def backoff(failures: int) -> float:
    """The wait after this many failures in a row. Most faults are lone ones, so the first retry is immediate."""
    if failures <= 1:
        return 0.0
    return random.uniform(0.5, 1.0) * min(0.025 * 2.0 ** min(failures - 1, 10), 1.5)


class Queue(Protocol):
    """What a fetch can be waiting in."""

    answered_at: float
    last_fault: Fault | None

    def hurry(self, trace: "Trace") -> None: ...


@dataclass(eq=False)
class Trace:
    """How a fetch is going. A fetch never gives up by itself: each reader watches this, with its own deadline."""

    urgent: bool = True
    """Whether a reader is waiting, rather than a prefetch."""
    privileged: bool = False
    """Whether the daemon's hub token may be used."""
    doubting: bool = False
    """Whether there is reason to think that the object changed, so that a parent must ask the origin too."""
    via: frozenset[str] = frozenset()
    tries: int = 0
    progress_at: float = field(default_factory=time.monotonic)
    faults: dict[str, Fault] = field(default_factory=dict)
    """The last one from each place."""
    queue: Queue | None = None

    def hurry(self) -> None:
        if not self.urgent:
            self.urgent = True
            if self.queue is not None:
                self.queue.hurry(self)

    def alive_at(self) -> float:
        """When it last got anywhere. Queueing behind requests that succeed counts."""
        if self.queue is not None and not self.faults:
            return max(self.progress_at, self.queue.answered_at)
        return self.progress_at

    def give_up(self, what: str, seconds: float) -> Unavailable:
        faults = [f"{place}: {fault}" if place else str(fault) for place, fault in self.faults.items()]
        if not faults and self.queue is not None and self.queue.last_fault is not None:
            faults = [str(self.queue.last_fault)]
        last = "; ".join(faults) or "none, the origin is silent or crawling"
        return Unavailable(
            f"{what}: gave up after {format_duration(seconds)} and {self.tries} "
            f"{'try' if self.tries == 1 else 'tries'}. Last reply: {last.rstrip('.')}. "
            "Check the origin, or raise --deadline."
        )
