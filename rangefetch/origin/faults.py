"""A Fault is the failure of one request. A reader gets an Error only once a fault is permanent, or lasts too long."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from rangefetch.errors import Denied, Error, Unavailable

WORKER_LOST = "worker"
"""The reason of a fault that is the daemon's own, and so is not held against the origin."""

LINK_LOCAL = "LinkLocal"
"""The `store_code` of a refusal by the link-local guard."""

AT_ONCE, BRIEF, LONG = 0.0, 2.0, 20.0
"""The usual values of `Fault.patience`."""


@dataclass(eq=False)
class Fault(Exception):
    reason: str
    """A metric label, from a small fixed set."""
    detail: str
    """What the origin answered, for people. It holds no secret."""
    patience: float | None = None
    """The seconds after which it is permanent, at first contact. None if it is retried until the reader gives up."""
    error: type[Error] = Unavailable
    pause: float = 0.0
    """The seconds that the origin asked us to wait."""
    stored: bool = False
    """Whether it seems to lie in the object itself, so that it is no likelier to pass at an origin that has worked."""
    store_code: str = ""
    """The store's own code for it, such as NoSuchKey."""

    def __str__(self) -> str:
        return self.detail


def fault_of(error: Error, subject: object) -> Fault:
    """For an error about `subject` that is not believed yet, so that the request is made again."""
    kind = Denied if isinstance(error, Denied) else Unavailable
    return Fault(error.reason, str(error).removeprefix(f"{subject}: "), error=kind)


def backoff(failures: int) -> float:
    """The wait after this many failures in a row. Most faults are lone ones, so the first retry is immediate."""
    if failures <= 1:
        return 0.0
    return random.uniform(0.5, 1.0) * min(0.025 * 2.0 ** min(failures - 1, 10), 1.5)


class SlotQueue(Protocol):
    """What a fetch sees of the limiter in which it waits for a slot."""

    answered_at: float
    last_fault: Fault | None

    def hurry(self, state: "FetchState") -> None: ...


@dataclass(eq=False)
class FetchState:
    """How a fetch is going. A fetch never gives up by itself: each reader watches this, with its own deadline."""

    progress_at: float
    urgent: bool = True
    """Whether a reader is waiting, rather than a prefetch."""
    privileged: bool = False
    """Whether a backend's token may be used."""
    may_spend_token: bool = False
    """Whether its quota may be used, even for a version that is known to be public."""
    pays: bool = False
    """Whether a reader that waits for it has agreed to a requester-pays bucket's charges."""
    suspects_change: bool = False
    """Whether the object seems to have changed, so that a parent must ask the origin too."""
    wants_digests: bool = False
    """Whether a parent must find the store's digests of the version."""
    refetches: bool = False
    """Whether these bytes have failed a digest, so that a parent must not send its cached copy again."""
    via: frozenset[str] = frozenset()
    """The daemons that are waiting for it."""
    tries: int = 0
    confirms: bool = False
    """Whether its latest reply showed which version is current. A mirror, a parent or a redirect's target may lag."""
    answered_in: float = 0.0
    """How long its latest request that ended took."""
    faults: dict[str, Fault] = field(default_factory=dict)
    """The last one from each replica."""
    permanent_at: float = math.inf
    """When its faults will be believed, if they go on."""
    is_outdated: Callable[[], bool] | None = None
    """Whether a reload has changed its replicas."""
    queue: SlotQueue | None = None

    def hurry(self) -> None:
        if not self.urgent:
            self.urgent = True
            if self.queue is not None:
                self.queue.hurry(self)

    def alive_at(self) -> float:
        """When it last made progress. Waiting behind requests that succeed counts as progress."""
        if self.queue is not None and not self.faults:
            return max(self.progress_at, self.queue.answered_at)
        return self.progress_at

    def last_faults(self) -> dict[str, Fault]:
        """Its own, or else that of the requests that it waits behind."""
        if not self.faults and self.queue is not None and self.queue.last_fault is not None:
            return {"": self.queue.last_fault}
        return self.faults
