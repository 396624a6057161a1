"""An object, and the places that hold it."""

from dataclasses import dataclass

from rangefetch import urls
from rangefetch.sources import Site, Source


@dataclass(frozen=True, slots=True)
class Replica:
    url: str
    site: Site
    name: str = ""
    """Empty for the object's own URL; a mirror's prefix otherwise."""


@dataclass(frozen=True, slots=True)
class Target:
    key: str
    """The object's identity: 96 bits of a cryptographic hash, since other users may choose URLs."""
    replicas: tuple[Replica, ...]
    """The object's own URL comes first."""
    source: Source | None = None

    @property
    def url(self) -> str:
        return self.replicas[0].url

    @property
    def has_mirrors(self) -> bool:
        return len(self.replicas) > 1

    @property
    def immutable(self) -> bool:
        return self.source is not None and self.source.immutable

    def __str__(self) -> str:
        return urls.redact(self.url)
