"""The base of the backends that speak HTTP.

A replica that answers by itself costs one prepared request, which is sent again with each range. `redirects.py` takes
over at the first reply that carries no data.

A redirect's location and cookies are remembered, since hubs limit how often they may be asked. They are forgotten at
their first fault, and one request then finds the next location for all that wait.
"""

import asyncio
import math
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from cachetools import LRUCache

from rangefetch import urls
from rangefetch.clock import Clock
from rangefetch.errors import Denied, printable
from rangefetch.origin.backend import Backend, Demand, Head, Reply, Request
from rangefetch.origin.faults import Fault
from rangefetch.origin.http import checksums, responses
from rangefetch.origin.http.cookies import Cookies
from rangefetch.origin.http.dialer import basic_login
from rangefetch.origin.http.network import Network, Outgoing, Response
from rangefetch.origin.http.redirects import Followed, Follower, Label, Prepared
from rangefetch.origin.target import Replica
from rangefetch.protocol import header
from rangefetch.ranges import Span
from rangefetch.tasks import SingleFlight, shared

_NO_LABEL = Label()
_MOST_DIRECT = 16_384
_RATIONED_KEPT = 60.0  # A redirect that is rationed outlasts passing faults for this long.


class BackendSetup(NamedTuple):
    """What every backend is made from."""

    network: Network
    clock: Clock
    environ: Mapping[str, str]
    identity: str
    """It goes out with each request, so that the daemon recognises one that comes back to it."""


class Destination(NamedTuple):
    """Where a replica's redirects led. Its location is empty if there were none."""

    location: str
    cookies: Cookies | None
    label: Label
    private: bool
    learnt_at: float


@dataclass(slots=True)
class _Direct:
    """The request for a replica that has not redirected."""

    replica: Replica
    prepared: Prepared
    rights: tuple[bool, bool]
    """Whether it was prepared for a reader who pays, and for a privileged one."""
    until: float
    is_store: bool


class HttpBackend(Backend):
    identity_header = ""
    """The header in which the store names a version, if it does."""
    rations_redirects = False
    """Whether each object has a redirect that should be asked for as seldom as possible."""
    most_redirects = 8192

    def __init__(self, setup: BackendSetup) -> None:
        self._clock, self._environ = setup.clock, setup.environ
        self._network, self._identity = setup.network, setup.identity
        self._follower = Follower(self._send, setup.clock, self.label)
        self._direct: dict[str, _Direct] = {}
        self._redirects = LRUCache[Replica, Destination | None](self.most_redirects)
        """None where a replica redirects, but its location has to be found again."""
        self._resolving = SingleFlight[asyncio.Future[None]]()

    async def read(self, request: Request) -> Reply:
        replica = request.replica
        direct = self._direct.get(replica.url)
        if direct is not None and direct.replica is not replica and direct.replica != replica:
            direct = None
        if direct is None and (self.rations_redirects or replica in self._redirects):
            return self._reply(request, await self._open(request))
        rights = request.demand.pays, request.demand.privileged
        if direct is None or direct.rights != rights or self._clock.elapsed() >= direct.until:
            direct = await self._prepare_direct(request, rights)
        prepared = direct.prepared
        response = await self._send(request, prepared, prepared.url, prepared.headers, request.span)
        if response.status not in responses.WITH_DATA:
            self._direct.pop(replica.url, None)
            followed = await self._follow_renewing(request, prepared, received=response)
            self._learn(replica, followed)
            return self._reply(request, followed)
        headers = response.headers
        try:
            if request.known is None:
                label = self.label(headers, _NO_LABEL)
            else:
                label = Label(headers.get(self.identity_header, "")) if self.identity_header else _NO_LABEL
            head = self._head(request, response, label, direct.is_store)
        except Fault:
            response.close()
            raise
        return Reply(head, response, prepared.private)

    async def _prepare_direct(self, request: Request, rights: tuple[bool, bool]) -> _Direct:
        began = self._clock.elapsed()
        prepared = await self.prepare(request, "")
        if len(self._direct) >= _MOST_DIRECT:
            self._direct.clear()
        direct = _Direct(request.replica, prepared, rights, began + prepared.lasts, self.is_store(request.replica.url))
        self._direct[request.replica.url] = direct
        return direct

    def _send(
        self, request: Request, prepared: Prepared, url: str, headers: Mapping[str, str], span: Span | None
    ) -> Awaitable[Response]:
        via, expected = request.demand.via, 0
        sent = {header.VIA: ",".join({self._identity, *via}) if via else self._identity, **headers}
        if span:
            start, end = span
            sent["Range"], expected = "bytes=-1" if start < 0 else f"bytes={start}-{end - 1}", end - start
        outgoing = Outgoing(url, sent, True, prepared.ca_bundle, prepared.body, request.head_of_part is not None)
        return self._network.get(outgoing, fresh=request.fresh, expected=expected)

    def _reply(self, request: Request, followed: Followed) -> Reply:
        try:
            head = self._head(request, followed.response, followed.label, self.is_store(request.replica.url))
        except Fault as fault:
            followed.response.close()
            if followed.location and fault.reason != "truncated":
                self.forget(request.replica, request.demand)
            raise
        return Reply(head, followed.response, followed.private, redirected=bool(followed.location))

    def _head(self, request: Request, response: Response, label: Label, is_store: bool) -> Head:
        assert request.span is not None
        status, headers = response.status, response.headers
        stored = request.replica.site.stored_bytes or (is_store and responses.is_from_store(status, headers))
        head = responses.head(status, headers, request.span[0], label.identity, stored)
        if request.known is not None:
            return head
        digests, encoding = self.digests(head, headers, label), headers.get("Content-Encoding", "") if stored else ""
        text = headers.get("Content-Type", "").lower().startswith("text/plain")
        head = replace(head, commit=label.commit, text=text, digests=digests, encoding=printable(encoding.lower(), 40))
        if is_store or not (disposition := headers.get("Content-Disposition")):
            return head
        return replace(head, metadata=(("content-disposition", printable(disposition, 1024)),))

    def digests(self, head: Head, headers: Mapping[str, str], label: Label) -> dict[str, str] | None:
        """As `Head.digests`."""
        found = checksums.of_object(headers, whole=head.status == 200) if head.status != 416 else {}
        return found | dict([label.digest] if label.digest else [])

    def has_digests(self, url: str) -> bool:
        return self.is_store(url)

    async def prepare(self, request: Request, query: str) -> Prepared:
        """The address and the credentials for one try. Only a listing has a `query`."""
        site, (_, authority, path) = request.replica.site, urls.split(request.replica.url)
        url, headers = urls.origin_of(request.replica.url) + path, dict(site.headers)
        if site.query:
            url += ("&" if "?" in url else "?") + site.query
        userinfo = authority.rpartition("@")[0] or site.userinfo
        if userinfo and "authorization" not in map(str.lower, headers):
            headers["Authorization"] = basic_login(userinfo)
        return Prepared(url, headers, site.has_credentials, lasts=math.inf)

    def is_store(self, url: str) -> bool:
        """Whether its server returns stored bytes, and never a page of its own under a status of success."""
        return False

    def label(self, headers: Mapping[str, str], earlier: Label) -> Label:
        """With what one more response from the store itself says."""
        return earlier

    def forget(self, replica: Replica, demand: Demand) -> None:
        if self._known(Request(replica, demand)):
            self._redirects[replica] = None

    async def _open(self, request: Request) -> Followed:
        replica = request.replica
        if request.fresh and not (self.rations_redirects and self._known(request)):
            return await self._follow(request)
        while (known := self._known(request)) is None and (flight := self._resolving.running.get(replica)):
            await shared(flight)
        if known is None:
            # The request stays in its caller's task, so that the caller's timeout ends it and a waiter takes over.
            flight = self._resolving.join(replica, asyncio.Future)
            try:
                known = self._learn(replica, followed := await self._follow(request, resolving=True))
            finally:
                flight.set_result(None)
            if followed.ranged:
                return followed
            followed.response.close()
        try:
            followed = await self._follow(request, known.location, known.cookies)
        except Fault as fault:
            if self._redirects.get(replica) is known and self._is_stale(known, fault):
                self._redirects[replica] = None
            raise
        private = known.private or followed.private
        return followed._replace(label=known.label, private=private) if known.location else followed

    def _known(self, request: Request) -> Destination | None:
        """A way that the daemon's credentials have opened is only for the readers who may use those."""
        known, demand = self._redirects.get(request.replica), request.demand
        if known is not None and (known.private or (known.cookies and known.cookies.private)):
            return known if demand.privileged or demand.may_use_quota else None
        return known

    def _is_stale(self, known: Destination, fault: Fault) -> bool:
        if (
            self.rations_redirects
            and fault.believed_after is None
            and self._clock.now() - known.learnt_at < _RATIONED_KEPT
        ):
            return False
        return fault.reason != "throttled" and bool(known.location or fault.reason == "denied")

    def _learn(self, replica: Replica, followed: Followed) -> Destination:
        cookies = followed.cookies if followed.cookies.used else None
        found = Destination(followed.location, cookies, followed.label, followed.private, self._clock.now())
        if found.location or cookies or self.rations_redirects or replica in self._redirects:
            self._redirects[replica] = found
        return found

    async def _follow(
        self, request: Request, url: str = "", cookies: Cookies | None = None, query: str = "", resolving: bool = False
    ) -> Followed:
        """From `url`, or else from the replica itself, to a 200, 206 or 416."""
        return await self._follow_renewing(request, await self.prepare(request, query), url, cookies, query, resolving)

    async def _follow_renewing(
        self,
        request: Request,
        prepared: Prepared,
        url: str = "",
        cookies: Cookies | None = None,
        query: str = "",
        resolving: bool = False,
        received: Response | None = None,
    ) -> Followed:
        """Once more after a refusal, if other credentials are found."""
        try:
            return await self._follower.send(request, prepared, url, cookies, resolving, received)
        except Fault as fault:
            renewed = fault.error is Denied and prepared.renew is not None and await prepared.renew()
            if renewed or fault.reason in ("clock", "credentials", "region"):  # The correction holds for every replica.
                self._direct.clear()
            if not renewed:
                raise
        return await self._follower.send(request, await self.prepare(request, query), url, cookies, resolving)
