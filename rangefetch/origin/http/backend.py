"""The backend for http and https URLs, and the base of the stores that speak HTTP.

A redirect's location and cookies are remembered, since hubs limit how often they may be asked. They are forgotten at
their first fault, and one request then finds the next location for all that wait.
"""

import asyncio
import contextlib
import re
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple
from urllib.parse import unquote, urljoin

from rangefetch import urls
from rangefetch.clock import Clock
from rangefetch.errors import Denied, Invalid
from rangefetch.origin.backend import Backend, Head, Reply, Request, receive_all
from rangefetch.origin.faults import BRIEF, Fault, FetchState
from rangefetch.origin.http import responses
from rangefetch.origin.http.cookies import Cookies
from rangefetch.origin.http.dialer import basic_login
from rangefetch.origin.http.network import Network, Outgoing, Response
from rangefetch.origin.target import Replica
from rangefetch.protocol import header

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_HOPS = 30


class BackendSetup(NamedTuple):
    """What every backend is made from."""

    network: Network
    clock: Clock
    environ: Mapping[str, str]
    identity: str
    """It goes out with each request, so that the daemon recognises one that comes back to it."""


class Prepared(NamedTuple):
    url: str
    headers: dict[str, str]
    """They may hold credentials, so they follow no redirect to another server."""
    private: bool
    ca_bundle: str = ""
    body: bytes | None = None
    advice: Mapping[str, str] = {}
    """What ends the message of a refusal, by the store's code for it. The empty code stands for any."""
    correct: Callable[[Response, bytes], Awaitable[Fault | None]] | None = None
    """The store's own fault for a response that carries no data, if it has one."""
    renew: Callable[[], Awaitable[bool]] | None = None
    """Looks for other credentials after a refusal, and says whether there are any."""


class Label(NamedTuple):
    """What a store says of an object in its own headers, which may be those of a redirect."""

    identity: str = ""
    commit: str = ""


class Followed(NamedTuple):
    response: Response
    location: str
    """Where the redirects led. Empty if there were none."""
    private: bool
    ranged: bool
    """Whether the last request had a Range header."""
    cookies: Cookies
    label: Label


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
        self._network, self._clock, self._environ, self._identity = setup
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
        stored = replica.site.stored_bytes or (self.is_store(replica) and responses.is_from_store(status, headers))
        head = responses.head(status, headers, request.span[0], label.identity, stored)
        return replace(head, commit=label.commit) if label.commit else head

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

    def is_store(self, replica: Replica) -> bool:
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
        if self.rations_redirects and fault.patience is None and self._clock.now() - known.learnt_at < 60:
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
            return await self._send(request, prepared, url, cookies, resolving)
        except Fault as fault:
            if fault.error is not Denied or prepared.renew is None or not await prepared.renew():
                raise
        return await self._send(request, await self.prepare(request, query), url, cookies, resolving)

    async def _send(
        self, request: Request, prepared: Prepared, url: str, cookies: Cookies | None, resolving: bool
    ) -> Followed:
        home, label = prepared.url, Label()
        url, cookies, sent = url or home, cookies or Cookies(), list[tuple[str, str]]()
        while len(sent) <= _MAX_HOPS and sent.count((url, cookie := cookies.header(url))) < 2:
            sent.append((url, cookie))
            at_home = url == home or urls.origin_of(url) == urls.origin_of(home)
            headers = {header.VIA: ",".join({self._identity, *request.state.via})}
            if at_home:
                headers |= prepared.headers
            if cookie:
                own = [headers.pop(name) for name in list(headers) if name.lower() == "cookie"]
                headers["Cookie"] = "; ".join([*own, cookie])
            expected = 0
            # A hub signs the Range header into the URL that it redirects to, which would then be good for one read.
            if request.span and not (resolving and at_home and "/api/resolve-cache/" not in url):
                start, end = request.span
                headers["Range"] = "bytes=-1" if start < 0 else f"bytes={start}-{end - 1}"
                expected = end - start
            outgoing = Outgoing(url, headers, True, prepared.ca_bundle, prepared.body)
            response = await self._network.get(outgoing, fresh=request.fresh, expected=expected)
            if at_home:
                label = self.label(response.headers, label)
            if response.status in (200, 206, 416):
                location = "" if url == home else url
                return Followed(response, location, prepared.private, "Range" in headers, cookies, label)
            body = await _error_body(response)
            if url == home and prepared.correct and (fault := await prepared.correct(response, body)):
                raise fault
            location = response.headers.get("Location", "").strip()
            if response.status not in _REDIRECTS or not location:
                secrets = _secrets(request.replica, url, prepared.headers | {"Set-Cookie": cookie})
                fault = responses.refusal(response.status, response.headers, body, self._clock.wall(), secrets)
                if url != home:
                    fault.detail += f" from {urls.origin_of(url)}, after a redirect"
                    if fault.patience is not None:  # The signed URL may just have expired.
                        fault.patience = BRIEF
                advice = prepared.advice.get(fault.store_code) or prepared.advice.get("")
                if at_home and fault.reason == "denied" and advice:
                    fault.detail += f". {advice}"
                raise fault
            cookies.take(url, response.headers)
            url = _next_hop(url, location)
        raise Fault("redirect", f"a redirect loop, or more than {_MAX_HOPS} redirects", BRIEF)


async def _error_body(response: Response) -> bytes:
    with contextlib.closing(response), contextlib.suppress(Fault, TimeoutError):
        async with asyncio.timeout(1):
            return (await receive_all(response, 16384))[:16384]
    return b""


def _next_hop(url: str, location: str) -> str:
    try:
        # urljoin would drop empty path steps, which a signature may cover.
        rooted = location.startswith("/") and not location.startswith("//")
        absolute = location.lower().startswith(("http://", "https://"))
        target = urls.normalize(
            urls.origin_of(url) + location if rooted else location if absolute else urljoin(url, location)
        )
    except (Invalid, ValueError):
        raise Fault("redirect", "a redirect to something that is not a URL", BRIEF) from None
    scheme = urls.split(target)[0]
    if scheme not in urls.WEB or (url.startswith("https:") and scheme == "http"):
        raise Fault(
            "redirect", f"a redirect from {urls.origin_of(url)} down to {scheme}://, which is refused", BRIEF, Denied
        )
    return target


def _secrets(replica: Replica, url: str, credentials: dict[str, str]) -> set[str]:
    """Every part of a request that must be removed from a quoted response."""
    hidden = [urls.split(replica.url)[1].rpartition("@")[0], replica.site.userinfo, *credentials.values()]
    hidden += [url.partition("?")[2], replica.url.partition("?")[2], replica.site.query]
    return {
        piece for text in hidden for form in (text, unquote(text)) for piece in (form, *re.split(r"[\s&=:,;]", form))
    }
