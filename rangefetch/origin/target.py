"""An object, and the places that hold it."""

from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote

import xxhash

from rangefetch import urls
from rangefetch.protocol.lock import LockedFile
from rangefetch.sources import Site, Source

_CHOOSE_A_VERSION = ("versionid", "generation", "snapshot")  # At S3 and Azure, at GCS, and at Azure.


def without_signature(url: str) -> str:
    """Without its query, except for the parameters by which stores choose a version."""
    path, _, query = url.partition("?")
    kept = sorted(pair for pair in query.split("&") if unquote(pair.partition("=")[0]).lower() in _CHOOSE_A_VERSION)
    return f"{path}?{'&'.join(kept)}" if kept else path


@dataclass(frozen=True, slots=True)
class Replica:
    url: str
    site: Site
    name: str = ""
    """Empty for the object's own URL; a mirror's prefix otherwise."""
    revision: str = ""
    """The store's name for the old version that is wanted, if the current one is not."""

    @property
    def public_url(self) -> str:
        """A URL that leads here."""
        alias = self.site.alias
        return alias + urls.encode(self.url[len(self.site.prefix) :]) if alias else self.url

    @property
    def origin(self) -> str:
        """The server, bucket or folder, as people and metrics name it."""
        return f"{urls.split(self.url)[1]}://" if self.site.root else urls.origin_of(self.public_url)


@dataclass(frozen=True, slots=True)
class Target:
    key: str
    """The object's identity: 96 bits of a cryptographic hash, since other users may choose URLs."""
    replicas: tuple[Replica, ...]
    """The object's own URL comes first."""
    source: Source | None = None
    endpoint: str = ""
    """See `Backend.endpoint`."""
    generation: int = field(default=0, compare=False)
    """How often the sources had been set when it was resolved. With 0, it does not follow a reload."""
    locked: LockedFile | None = field(default=None, compare=False)
    has_digests: bool = field(default=False, compare=False)
    """See `Backend.has_digests`."""
    through_parent: bool = field(default=True, compare=False)
    """Whether a parent daemon may be asked for it."""
    origin: str = field(init=False, compare=False)
    immutable: bool = field(init=False, compare=False)
    has_mirrors: bool = field(init=False, compare=False)
    ways: list[Any] = field(init=False, compare=False, repr=False, default_factory=list)
    """What `OriginRegistry.ways` has found, kept for later reads."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "origin", self.replicas[0].origin)
        object.__setattr__(self, "immutable", self.source is not None and self.source.immutable)
        object.__setattr__(self, "has_mirrors", len(self.replicas) > 1)

    def __reduce__(self) -> Any:
        """For another of the daemon's processes, whose resolver then brings it up to date."""
        fields = self.key, self.replicas, self.source, self.endpoint, self.generation and -1, self.locked
        return Target, (*fields, self.has_digests, self.through_parent)

    def only(self, replica: Replica, *, through_parent: bool = False) -> "Target":
        """The object at this one replica, which no reload replaces."""
        return replace(self, replicas=(replica,), through_parent=through_parent and self.through_parent, generation=0)

    @property
    def url(self) -> str:
        return self.replicas[0].url

    @property
    def public_url(self) -> str:
        return self.replicas[0].public_url

    @property
    def endpoint_digest(self) -> str:
        """For the record of an object whose key has a profile's name in place of its endpoint."""
        return xxhash.xxh3_64_hexdigest(self.endpoint.encode())

    @property
    def is_signed(self) -> bool:
        """Whether URLs with other queries name it too."""
        return self.replicas[0].site.ignore_query

    @property
    def unsigned_url(self) -> str:
        """The URL that all its readers have in common."""
        return without_signature(self.public_url) if self.is_signed else self.public_url

    @property
    def stored_url(self) -> str:
        """The URL in its records, which has no secret."""
        if self.locked is not None and self.replicas[0].revision:
            return self.locked.url
        return str(self) if urls.has_secrets(self.url) else self.public_url

    def __str__(self) -> str:
        return urls.redact(self.public_url)
