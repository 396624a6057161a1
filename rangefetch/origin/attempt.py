"""One request to one replica. These types only hold facts: `retry.py` makes the attempts."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from rangefetch.origin.backend import Backend, Demand
from rangefetch.origin.faults import Fault
from rangefetch.origin.health import OriginHealth
from rangefetch.origin.target import Replica, Target
from rangefetch.ranges import PAGE


@dataclass(frozen=True, slots=True)
class Way:
    """A replica, with the backend that reaches it and the health of its origin."""

    replica: Replica
    backend: Backend
    health: OriginHealth
    is_parent: bool = False


@dataclass(eq=False, slots=True)
class Attempt:
    way: Way
    demand: Demand
    hedge: bool
    progressed: Callable[[bool], None]
    """The attempt calls this when it gets further. That renews deadlines.

    Its argument says whether the bytes are trusted yet. If so, earlier faults stop counting.
    """
    started: float
    heard: float
    moved: float
    """When the attempt was last seen to get more than a trickle."""
    wanted: int = PAGE
    received: int = 0
    checked: int = 0
    """`received` when hedging was last considered."""
    latency: float | None = None
    """The time to its headers, from when they are found sound until its body begins."""


Step = Callable[[Attempt], Coroutine[Any, Any, bool]]
"""Makes an attempt. True if that finished the work, False if it went well and more is needed. Raises a Fault."""


@dataclass(eq=False)
class Again(Exception):
    """An answer has come, and is not the last word. The retry loop asks again."""

    fault: Fault | None = None
    """What waiting readers are told."""
    pause: float | None = None
    """None for the usual back-off."""
    believed_in: float | None = None
    """The seconds until the answer is believed, if it stays the same."""
    target: Target | None = None
    """Another way to the object, with which to go on."""
