"""Who is waiting for an origin now, and for how long readers have waited in all."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

MAX_ORIGINS = 64
"""Further origins share the label "other"."""


class Caller(NamedTuple):
    """A process on the socket, an address on TCP, or a job. What is not known is left empty."""

    uid: int | None = None
    pid: int | None = None
    address: str = ""
    job: str = ""


NOBODY = Caller()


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


class Waits:
    def __init__(self) -> None:
        self.of_readers: set[Wait] = set()
        self.of_jobs: set[Wait] = set()
        self._ended: dict[str, float] = {}
        """By origin, the seconds of readers' waits that have ended."""

    def begin(self, wait: Wait, urgent: bool) -> None:
        (self.of_readers if urgent else self.of_jobs).add(wait)

    def end(self, wait: Wait, now: float) -> None:
        if wait in self.of_readers:
            self.of_readers.remove(wait)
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
