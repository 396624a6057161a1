"""The backend for http and https URLs, and the base of the stores that speak HTTP.

A redirect's location and cookies are remembered, since hubs limit how often they may be asked. They are forgotten at
their first fault, and one request then finds the next location for all that wait.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from rangefetch import urls
from rangefetch.clock import Clock
from rangefetch.errors import Denied, printable
from rangefetch.origin.backend import Backend, Head, Reply, Request
from rangefetch.origin.faults import Fault, FetchState
from rangefetch.origin.http import checksums, responses
from rangefetch.origin.http.cookies import Cookies
from rangefetch.origin.http.dialer import basic_login
from rangefetch.origin.http.network import Network, Response
from rangefetch.origin.http.redirects import Followed, Follower, Label, Prepared
from rangefetch.origin.target import Replica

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
class CachedRedirect:
    destination: Destination | None = None
    lock: asyncio.Lock | None = None


class HttpBackend(Backend):
    rations_redirects = False
    """Whether each object has a redirect that should be asked for as seldom as possible."""
    most_redirects = 8192

    def __init__(self, setup: BackendSetup) -> None:
        self._clock, self._environ = setup.clock, setup.environ
        self._follower = Follower(setup.network, setup.clock, setup.identity, self.label)
        self._redirects: OrderedDict[Replica, CachedRedirect] = OrderedDict()

    async def read(self, request: Request) -> Reply:
        assert request.span is not None
        response, location, private, _, _, label = await self._open(request)
        try:
            head = self._head(request, response, label)
        except Fault as fault:
            response.close()
            if location and fault.reason != "truncated":
                self.forget(request.replica, request.state)
            raise
        return Reply(head, response, private, redirected=bool(location))

    def _head(self, request: Request, response: Response, label: Label) -> Head:
        assert request.span is not None
        status, headers, replica = response.status, response.headers, request.replica
        stored = replica.site.stored_bytes or (self.is_store(replica.url) and responses.is_from_store(status, headers))
        head = responses.head(status, headers, request.span[0], label.identity, stored)
        if request.known is not None:
            return head
        digests, encoding = self.digests(head, headers, label), headers.get("Content-Encoding", "") if stored else ""
        text = headers.get("Content-Type", "").lower().startswith("text/plain")
        return replace(head, commit=label.commit, text=text, digests=digests, encoding=printable(encoding.lower(), 40))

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
        return Prepared(url, headers, site.has_credentials)

    def is_store(self, url: str) -> bool:
        """Whether its server returns stored bytes, and never a page of its own under a status of success."""
        return False

    def label(self, headers: Mapping[str, str], earlier: Label) -> Label:
        """With what one more response from the store itself says."""
        return earlier

    def may_follow(self, destination: Destination, request: Request) -> bool:
        """Whether what another request has learnt is for this one too."""
        return True

    def forget(self, replica: Replica, state: FetchState) -> None:
        redirect = self._redirects.get(replica)
        if redirect and redirect.destination and self.may_follow(redirect.destination, Request(replica, state)):
            redirect.destination = None

    async def _open(self, request: Request) -> Followed:
        redirect = self._redirects.get(request.replica)
        if redirect is not None:
            self._redirects.move_to_end(request.replica)
        elif self.rations_redirects:
            redirect = self._remember(request.replica)
        known = self._known(redirect, request)
        if redirect is None or (request.fresh and not (known and self.rations_redirects)):
            followed = await self._follow(request)
            if redirect is None and (followed.location or followed.cookies.used):
                self._learn(self._remember(request.replica), followed)
            return followed
        if known is None:
            redirect.lock = redirect.lock or asyncio.Lock()
            async with redirect.lock:
                if (known := self._known(redirect, request)) is None:
                    known = self._learn(redirect, followed := await self._follow(request, resolving=True))
                    if followed.ranged:
                        return followed
                    followed.response.close()
        try:
            followed = await self._follow(request, known.location, known.cookies)
        except Fault as fault:
            if redirect.destination is known and self._is_stale(known, fault):
                redirect.destination = None
            raise
        return followed._replace(label=known.label, private=known.private) if known.location else followed

    def _known(self, redirect: CachedRedirect | None, request: Request) -> Destination | None:
        if redirect is None or redirect.destination is None or not self.may_follow(redirect.destination, request):
            return None
        return redirect.destination

    def _is_stale(self, known: Destination, fault: Fault) -> bool:
        if self.rations_redirects and fault.patience is None and self._clock.now() - known.learnt_at < _RATIONED_KEPT:
            return False
        return fault.reason != "throttled" and bool(known.location or fault.reason == "denied")

    def _learn(self, redirect: CachedRedirect, followed: Followed) -> Destination:
        cookies = followed.cookies if followed.cookies.used else None
        redirect.lock = None
        redirect.destination = Destination(
            followed.location, cookies, followed.label, followed.private, self._clock.now()
        )
        return redirect.destination

    def _remember(self, replica: Replica) -> CachedRedirect:
        if len(self._redirects) >= self.most_redirects:
            self._redirects.popitem(last=False)
        return self._redirects.setdefault(replica, CachedRedirect())

    async def _follow(
        self, request: Request, url: str = "", cookies: Cookies | None = None, query: str = "", resolving: bool = False
    ) -> Followed:
        """From `url`, or else from the replica itself, to a 200, 206 or 416."""
        prepared = await self.prepare(request, query)
        try:
            return await self._follower.send(request, prepared, url, cookies, resolving)
        except Fault as fault:
            if fault.error is not Denied or prepared.renew is None or not await prepared.renew():
                raise
        return await self._follower.send(request, await self.prepare(request, query), url, cookies, resolving)
