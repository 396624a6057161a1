"""What readers hold of an object."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace

from rangefetch.cache.cache import Cache
from rangefetch.cache.record import Record
from rangefetch.digests import Digest, cheapest
from rangefetch.engine.readahead import ReadStream
from rangefetch.engine.reader import Reader
from rangefetch.engine.state import ObjectState
from rangefetch.origin.compare import KnownSpan
from rangefetch.origin.target import Target
from rangefetch.origin.version import Version


@dataclass(slots=True)
class Damage:
    """What is remembered of a version's bytes having failed its digest. Times are by `Clock.now`."""

    cause: str = ""
    failures: int = 0
    """In a row."""
    retry_at: float = 0.0
    sent: int = 0
    """How far a reply had got when it was broken off. Until `sent_until`, nobody may resume it."""
    sent_until: float = 0.0
    distrusted_until: float = 0.0
    """Until then, a parent's copy is not wanted."""


@dataclass(eq=False, slots=True)
class ObjectHandle:
    """One version of an object."""

    target: Target
    record: Record
    version: Version
    state: ObjectState
    forgotten: bool = False
    """Whether only its readers still have it. The cache's record may be of a later version by now."""
    fetches_confirm: bool = False
    """Whether its latest reply was of the kind that shows which version is current."""
    latest_page: KnownSpan | None = None
    """For comparing a replica with, where a validator is not enough. A full cache may have no page of it."""
    read_at: float = 0.0
    streams: list[ReadStream] | None = None
    headers: bytes | None = None
    """The server's rendering of it, kept for hits."""
    matched: frozenset[Digest] = frozenset()
    """The digests that all its bytes have matched, since the last of them was fetched."""
    damage: Damage | None = None
    copy: int = 0
    """How often its bytes have been dropped for failing a digest."""
    undescribed_until: float = 0.0
    """A store that could not give its digests is not asked again before this time."""
    confirmed_for: float | None = None
    """The `began` of the run whose read, job or plan last had the origin confirm it."""
    lent_until: float = 0.0
    """If another shard owns it: until when that shard need not be asked again, by `Clock.elapsed`."""
    borrowers: dict[int, Callable[[], None]] | None = None
    """The shards that it is lent to, each with the way to take it back."""
    probed: int = 0
    """The bytes that a reader waited for when it learnt the version, and has not read yet."""

    @property
    def digests(self) -> list[Digest]:
        """Those that it must have: its lock's, and one of its store's."""
        locked = self.target.locked.digests.items() if self.target.locked else ()
        return [*locked, *cheapest(self.version.digests or {})]

    @property
    def lacks_digests(self) -> bool:
        """Whether its store has yet to be asked for them."""
        return self.version.digests is None and self.target.has_digests

    @property
    def unverified(self) -> bool:
        """Whether a read of all of it has a digest to compare, or to ask for."""
        if self.version.digests or self.target.locked:
            return self.lacks_digests or not self.matched.issuperset(self.digests)
        return self.lacks_digests

    def save(self, cache: Cache, checked: float | None = None) -> None:
        """Store what is known of the version. `checked` is when the origin confirmed it, if it just did."""
        if self.state.gone or self.forgotten:
            return
        self.recall()
        endpoint = {"endpoint": self.target.endpoint_digest} if self.target.replicas[0].site.profile else {}
        matched = {"matched": sorted(self.matched)} if self.matched else {}
        facts = json.dumps(self.version.to_json() | endpoint | matched)
        self.record = replace(self.record, facts=facts, checked=checked or self.record.checked)
        cache.records.remember(self.record, mirrored=self.target.has_mirrors)

    def recall(self) -> None:
        """What other shards know of it is out of date."""
        borrowers, self.borrowers = self.borrowers, None
        for take_back in borrowers.values() if borrowers else ():
            take_back()

    def fresh_for(self, now: float, reader: Reader) -> float:
        """How long a Client may read it from the cache's files."""
        if self.damage is not None and self.damage.failures:
            return 0.0
        return self.state.fresh_for(now, reader.run is not None)

    def target_for(self, reader: Reader) -> Target:
        """With the reader's own signature, unless the version is read at an old revision."""
        return self.target if self.target.replicas[0].revision else reader.own or self.target

    def is_same(self, version: Version) -> bool:
        return self.version.size == version.size if self.target.immutable else self.version.admits(version)

    def is_called(self, version_id: str) -> bool:
        """Whether readers may know it by this ETag. Its name depends on which replica answered first."""
        key = self.target.key
        return version_id == self.record.version_id or (
            version_id.startswith(key) and version_id[len(key) :] in self.version.fingerprints
        )

    def __str__(self) -> str:
        return str(self.target)
