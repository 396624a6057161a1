"""What readers hold of an object."""

import json
from dataclasses import dataclass, replace

from rangefetch.cache.cache import Cache
from rangefetch.cache.record import Record
from rangefetch.engine.readahead import ReadStream
from rangefetch.origin.target import Target
from rangefetch.origin.version import Version


@dataclass(eq=False, slots=True)
class ObjectHandle:
    """One version of an object."""

    target: Target
    record: Record
    version: Version
    fresh_until: float = 0.0
    """By `Clock.elapsed`."""
    gone: bool = False
    """Whether the origin has replaced or removed this version."""
    fetches_confirm: bool = False
    """Whether its latest reply was of the kind that shows which version is current."""
    read_at: float = 0.0
    streams: list[ReadStream] | None = None
    headers: bytes | None = None
    """The server's rendering of it, kept for hits."""

    def save(self, cache: Cache, checked: float | None = None) -> None:
        """Store what is known of the version. `checked` is when the origin confirmed it, if it just did."""
        endpoint = {"endpoint": self.target.endpoint_digest} if self.target.replicas[0].site.profile else {}
        facts = json.dumps(self.version.to_json() | endpoint)
        self.record = replace(self.record, facts=facts, checked=checked or self.record.checked)
        cache.remember(self.record, beyond_pages=self.target.has_mirrors)

    def is_same(self, version: Version) -> bool:
        return self.version.size == version.size if self.target.immutable else self.version.admits(version)

    def is_called(self, etag: str) -> bool:
        """Whether readers may know it by this ETag. Its name depends on which replica answered first."""
        key = self.target.key
        return etag == self.record.etag or (etag.startswith(key) and etag[len(key) :] in self.version.fingerprints)

    def __str__(self) -> str:
        return str(self.target)
