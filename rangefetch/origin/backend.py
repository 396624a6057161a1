"""The contract that every store fulfils: one try at reading a range, or at listing a page of a prefix.

A backend finds addresses and credentials, reports what its reply claims, and turns every failure into a Fault. It
does not retry, hedge or verify: `retry.py` and `transfer.py` do that for all stores.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from rangefetch import schemes
from rangefetch.origin.target import Replica
from rangefetch.origin.version import Metadata, Validator, Version
from rangefetch.sources import Site


class Demand(NamedTuple):
    """What the readers who wait for a request ask of it."""

    urgent: bool = True
    """Whether a reader is waiting, rather than a prefetch."""
    pays: bool = False
    """Whether a reader has agreed to a requester-pays bucket's charges."""
    via: frozenset[str] = frozenset()
    """The daemons that are waiting."""
    privileged: bool = False
    """Whether a backend's token may be used."""
    may_use_quota: bool = False
    """Whether the token's quota may be used, even for a version that is known to be public."""
    suspects_change: bool = False
    """Whether the object seems to have changed, so that a parent must ask the origin too."""
    wants_digests: bool = False
    """Whether a parent must find the store's digests of the version."""
    refetches: bool = False
    """Whether these bytes have failed a digest, so that a parent must not send its cached copy again."""
    expects_small: bool = False
    """Whether the object that is to be learnt will probably fit into the first request."""

    def joined_by(self, other: "Demand") -> "Demand":
        return self._replace(
            urgent=self.urgent or other.urgent,
            pays=self.pays or other.pays,
            via=self.via | other.via,
            privileged=self.privileged or other.privileged,
            may_use_quota=self.may_use_quota or other.may_use_quota,
            suspects_change=self.suspects_change or other.suspects_change,
        )


@dataclass(slots=True)
class Request:
    replica: Replica
    demand: Demand
    span: tuple[int, int] | None = None
    """None in a listing. A start of -1 asks for the object's last byte."""
    known: Version | None = None
    """The version that is wanted, unless this request is to learn it."""
    fresh: bool = False
    """Whether to share nothing with other tries: no pooled connection and no remembered redirect."""
    head_of_part: int | None = None
    """For a HEAD request: 0 for the object, or the number of one of the parts in which it was uploaded."""


@dataclass(slots=True)
class Head:
    """What a reply claims about its body."""

    status: int
    """As in HTTP: 206 for a range, 200 for the whole object, 416 if the range starts past its end."""
    start: int
    end: int | None
    size: int | None
    """The whole object's, if the reply says."""
    validator: Validator
    counted: bool = True
    """Whether the body has a declared length and no digest, so that its bytes can be used as they come."""
    chunked: bool = False
    html: bool = False
    digest: tuple[str, str] | None = None
    """The algorithm and the base64 value, without padding, of a digest of the body."""
    stored: bool = False
    """Whether the body is known to be a stored object, whatever it looks like."""
    commit: str = ""
    text: bool = False
    """Whether the reply calls its body plain text."""
    digests: dict[str, str] | None = None
    """As `Version.digests`, in a reply to a request that is to learn the version."""
    encoding: str = ""
    metadata: Metadata = ()
    unranged: bool = False
    """Whether it answers a request with no range, so that only the body's length tells the object's size."""


class Body(Protocol):
    async def receive(self, most: int = -1) -> bytes | memoryview:
        """The next bytes, or none at the end. Raises a Fault if the body breaks off."""

    def close(self) -> None: ...


class Reply(NamedTuple):
    head: Head
    body: Body
    private: bool = False
    """Whether the daemon's own credentials were used."""
    redirected: bool = False


class ListQuery(NamedTuple):
    """The fields mean what they mean in S3's ListObjectsV2. Keys, here and in a ListPage, are relative to a folder."""

    prefix: str
    most: int
    delimiter: str = ""
    token: str = ""
    start_after: str = ""


class ListedObject(NamedTuple):
    key: str
    size: int
    modified: float
    """In seconds since 1970, or 0."""
    validator: Validator
    """With the mark that a read of the object has."""
    encoding: str = ""
    left_out: str = ""
    """Why it cannot be read, if it is listed only so that this can be said."""


class ListPage(NamedTuple):
    objects: Sequence[ListedObject] = ()
    folders: Sequence[str] = ()
    token: str | None = None
    """Where the next page begins, if there is one."""


class Backend(ABC):
    web_prefix = ""
    """The http(s) URLs that are this store's too, if any."""

    @property
    def has_token(self) -> bool:
        """Whether it has credentials that are only for privileged readers."""
        return False

    @abstractmethod
    async def read(self, request: Request) -> Reply:
        """The caller closes the reply's body."""

    def has_digests(self, url: str) -> bool:
        """Whether it is worth asking `describe`, where a version's digests are not known."""
        return False

    async def describe(self, request: Request) -> Head:
        """What the store says of an object's current version, with its digests."""
        reply = await self.read(replace(request, span=(0, 1)))
        reply.body.close()
        return reply.head

    def can_list(self, url: str) -> bool:
        return schemes.of(url).listable

    def lists_current_versions(self, url: str) -> bool:
        """Whether each page of a listing there is the store's own word, with the labels that a read would find."""
        return False

    async def list(self, request: Request, query: ListQuery) -> ListPage | None:
        """The request's replica is a folder. None asks for another call, after one that made progress.

        A store that cannot skip to `start_after` may leave that to the caller.
        """
        raise NotImplementedError

    def expand(self, url: str) -> str:
        """The URL or prefix that one of its own spellings stands for. Raises Invalid if it is none."""
        return url

    def endpoint(self, site: Site) -> str:
        """The server that the settings give a site whose URL does not name one."""
        return site.endpoint or ""

    def required_endpoint(self, replica: Replica) -> str:
        """The one that a parent must have too. If it is empty, the parent's own settings decide."""
        return replica.site.endpoint or ""

    def scope(self, site: Site) -> str:
        """What tells apart two objects with the same URL. It is part of every cache key, so it must not change."""
        return ""

    def former_scope(self, site: Site) -> str:
        """The scope in the keys of the pins that have no time of creation."""
        return self.scope(site)

    def quota(self, replica: Replica) -> str:
        """Where a store limits some requests and not others, the kind that the next one to this replica is of."""
        return ""

    def confirmed_ago(self, replica: Replica, version: Version) -> float:
        """The seconds since a reply about something else showed that this version was current."""
        return math.inf

    def at_revision(self, replica: Replica, revision: str) -> Replica:
        """The way to the version whose reply had this `Head.commit`."""
        return replace(replica, revision=revision)

    async def close(self) -> None:  # noqa: B027
        """The daemon is stopping."""

    def forget(self, replica: Replica, demand: Demand) -> None:  # noqa: B027
        """Drop what is remembered of the way to a replica, which may have led to a login page or an old version."""


async def receive_all(body: Body, most: int) -> bytes:
    """A whole body, cut off a little after `most` bytes."""
    received = bytearray()
    while len(received) <= most and (data := await body.receive()):
        received += data
    return bytes(received)
