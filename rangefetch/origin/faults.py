"""A Fault is the failure of one request. A reader gets an Error only once a fault is permanent, or lasts too long."""

import random
from dataclasses import dataclass

from rangefetch.errors import Denied, Error, Unavailable

LINK_LOCAL = "LinkLocal"
"""The `store_code` of a refusal by the link-local guard."""

ARCHIVED = "archived"
"""The `reason` of an object in cold storage. A restore takes hours, so no reader waits for one."""

OTHER_BYTES = "OtherBytes "
"""Begins the `store_code` of a reply whose labels fit the version, while its bytes do not. Their digest follows."""

LONGEST_BACKOFF = 1.5

AT_ONCE, BRIEF, LONG = 0.0, 2.0, 20.0
"""The usual values of `Fault.believed_after`."""


@dataclass(eq=False)
class Fault(Exception):
    reason: str
    """A metric label, from a small fixed set."""
    detail: str
    """What the origin answered, for people. It holds no secret."""
    believed_after: float | None = None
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
    return random.uniform(0.5, 1.0) * min(0.025 * 2.0 ** min(failures - 1, 10), LONGEST_BACKOFF)
