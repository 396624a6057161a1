"""Tar indexes, which clients build and the catalog keeps for all of them. To the daemon they are just bytes.

    POST   /-/indexes/ETAG   200 with the index; 201 if the caller now has the lease; 202 to ask again
    PATCH  /-/indexes/ETAG   renews the lease. Here and in POST, the body is its length in seconds
    PUT    /-/indexes/ETAG   stores the index and ends the lease
    DELETE /-/indexes/ETAG   ends the lease of a builder that failed

A lease has no owner and guards nothing. It only keeps many workers from making the same scan.
"""

import re
from dataclasses import dataclass, field
from http import HTTPStatus

from aiohttp import web

from rangefetch.cache.cache import Cache
from rangefetch.clock import Clock
from rangefetch.errors import Invalid
from rangefetch.protocol import routes
from rangefetch.server.call import Call
from rangefetch.shards.siblings import Siblings
from rangefetch.tasks import Signal

_SLOT = re.compile("[0-9a-f]{2}")
_MAX_LEASE = 600
_HOLD = 5.0
"""How long a POST waits for another's index: well inside a client's timeout."""


@dataclass
class _BuildLease:
    expires: float
    ended: Signal = field(default_factory=Signal)
    index: bytes | None = None
    """Handed straight to those who wait, since a sick catalog would have each of them build it in turn."""


class IndexRoutes:
    def __init__(self, cache: Cache, clock: Clock, siblings: Siblings) -> None:
        self._siblings = siblings
        self._cache = cache
        self._clock = clock
        self._leases: dict[str, _BuildLease] = {}

    async def serve(self, call: Call) -> web.Response:
        self._siblings.require(call.path if _SLOT.match(call.path) else "00")
        method, etag, body = call.request.method, call.path, await call.body(routes.MAX_INDEX)
        if method == "POST":
            status, index = await self._claim(etag, _seconds(body))
            return web.Response(status=status, body=index)
        if method == "PATCH":
            self._lease(etag, _seconds(body))
        elif method == "PUT":
            await self._cache.records.put_index(etag, body)
            self._end(etag, body)
        else:
            self._end(etag, None)
        return web.Response(body=b"")

    async def _claim(self, etag: str, seconds: float) -> tuple[int, bytes]:
        lease = self._leases.get(etag)
        if lease is None or (left := lease.expires - self._clock.now()) <= 0:
            # The lease comes before the look-up. The other way round, a whole build could begin and end while
            # the catalog is asked, and this caller would make a second one.
            self._lease(etag, seconds)
            if (index := await self._cache.records.get_index(etag)) is None:
                return HTTPStatus.CREATED, b""
            self._end(etag, index)
            return HTTPStatus.OK, index
        await lease.ended.wait(min(left, _HOLD))
        return (HTTPStatus.ACCEPTED, b"") if lease.index is None else (HTTPStatus.OK, lease.index)

    def _lease(self, etag: str, seconds: float) -> None:
        now = self._clock.now()
        self._leases = {key: lease for key, lease in self._leases.items() if lease.expires > now}
        self._leases.setdefault(etag, _BuildLease(now)).expires = now + seconds

    def _end(self, etag: str, index: bytes | None) -> None:
        if lease := self._leases.pop(etag, None):
            lease.index = index
            lease.ended.announce()


def _seconds(body: bytes) -> float:
    try:
        if 0 < (seconds := float(body[:32])) <= _MAX_LEASE:
            return seconds
    except ValueError:
        pass
    raise Invalid(f"the body must be the lease's length: a number of seconds up to {_MAX_LEASE}")
