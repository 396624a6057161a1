"""Serving another shard's object from the cache's files.

Only an object's owner asks its origin anything. It lends other shards what it knows of the version, and recalls that at
every change. They tell it of their hits, which guide eviction and plans.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from rangefetch.cache.record import Record
from rangefetch.digests import Digest
from rangefetch.engine.state import Hold
from rangefetch.origin.version import Version
from rangefetch.shared_table import Place

_REPORTED_AFTER = 0.1
_LATEST = 256


class Lease(NamedTuple):
    record: Record
    version: Version
    holds: Hold
    fresh_for: float
    matched: frozenset[Digest]
    is_doubted: bool
    """Whether it has failed a digest or been written, so that only the owner may serve it."""


@dataclass
class Hits:
    segments: defaultdict[tuple[str, int], int] = field(default_factory=lambda: defaultdict(int))
    """Bytes, by version id and segment."""
    latest: deque[tuple[str, int, int]] = field(default_factory=lambda: deque(maxlen=_LATEST))
    """A key and a span."""


class HitReports:
    def __init__(self, place: Place, send: Callable[[int, Hits], None]) -> None:
        self._place, self._send = place, send
        self._unsent: dict[int, Hits] = {}

    def of(self, key: str) -> Hits:
        """What the object's owner will soon be told."""
        if not self._unsent:
            asyncio.get_running_loop().call_later(_REPORTED_AFTER, self.flush)
        if (owner := self._place.owner(key)) not in self._unsent:
            self._unsent[owner] = Hits()
        return self._unsent[owner]

    def flush(self) -> None:
        unsent, self._unsent = self._unsent, {}
        for owner, hits in unsent.items():
            self._send(owner, hits)
