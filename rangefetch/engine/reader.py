"""Who is reading, and how long they will wait. Fetches are shared, but each reader has its own deadline."""

import math
from typing import NamedTuple

from rangefetch.engine.run_versions import RunVersions
from rangefetch.errors import Denied, Unavailable
from rangefetch.origin.target import Target
from rangefetch.stats import NOBODY, Caller


class GaveUp(Unavailable):
    """The reader's deadline passed while the origin was still being tried."""

    last_reply = ""


class StillDenied(GaveUp, Denied):
    """The origin was refusing the read."""


class Reader(NamedTuple):
    deadline: float
    privileged: bool = True
    """Whether the daemon's credentials, and what they fetched, are for this reader."""
    urgent: bool = True
    """False for a prefetch."""
    via: frozenset[str] = frozenset()
    """The child daemons that it reads for."""
    own: Target | None = None
    """Its own URL for the object, where readers' URLs differ in their signatures."""
    caller: Caller = NOBODY
    pays: bool = False
    """Whether it has agreed to a requester-pays bucket's charges."""
    wants_verified: bool = True
    """False if it compares a whole object's digests itself."""
    began: float = math.inf
    """When its request or its job did, by `Clock.wall`."""
    run: RunVersions | None = None
    """The versions of the run that it belongs to."""

    def of(self, target: Target) -> "Reader":
        return self._replace(own=target) if target.is_signed else self
