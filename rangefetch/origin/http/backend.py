"""The backend for http and https URLs, and the base of the stores that speak HTTP.

A redirect's location and cookies are remembered, since hubs limit how often they may be asked. They are forgotten at
their first fault, and one request then finds the next location for all that wait.
"""

import asyncio
import contextlib
import re
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote, urljoin

from rangefetch import urls
from rangefetch.clock import Clock
from rangefetch.errors import Denied, Invalid
from rangefetch.origin.backend import Backend, Reply, Request, receive_all
from rangefetch.origin.faults import BRIEF, Fault, FetchState
from rangefetch.origin.http import responses
from rangefetch.origin.http.cookies import Cookies
from rangefetch.origin.http.dialer import basic_login
from rangefetch.origin.http.network import Network, Response
from rangefetch.origin.target import Replica
from rangefetch.protocol import header

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_HOPS = 30
_MAX_REMEMBERED = 8192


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


class Followed(NamedTuple):
    response: Response
    location: str
    """Where the redirects led. Empty if there were none."""
    private: bool
    ranged: bool
    """Whether the last request had a Range header."""
    cookies: Cookies


@dataclass
class CachedRedirect:
    location: str | None = None
    """None while it is unknown. Empty if the replica answers without a redirect."""
    cookies: Cookies | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class HttpBackend(Backend):
    expects_redirect = False
    """Whether concurrent reads of a new object share one request for its redirect."""
    denied_advice = ""

    def __init__(self, setup: BackendSetup) -> None:
        self._network, self._clock, _, self._identity = setup
        self._redirects: OrderedDict[tuple[Replica, bool], CachedRedirect] = OrderedDict()

    async def read(self, request: Request) -> Reply:
        assert request.span is not None
        response, location, private, *_ = await self._open(request)
        try:
            head = responses.head(response.status, response.headers, request.span[0])
        except Fault as fault:
            response.close()
            if location and fault.reason != "truncated":
                self.forget(request.replica, request.state)
            raise
        return Reply(head, response, private, redirected=bool(location))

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

    def learn_from_refusal(self, replica: Replica, response: Response, body: bytes) -> Fault | None:
        """A store's own fault for a response that carries no data, if the next try can avoid its cause."""
        return None

    def forget(self, replica: Replica, state: FetchState) -> None:
        if redirect := self._redirects.get((replica, state.privileged)):
            redirect.location = None

    async def _open(self, request: Request) -> Followed:
        key = (request.replica, request.state.privileged)
        redirect = self._redirects.get(key)
        if redirect is None and self.expects_redirect:
            redirect = self._remember(key)
        if redirect is None or request.fresh:
            followed = await self._follow(request)
            if redirect is None and (followed.location or followed.cookies.used):
                redirect = self._remember(key)
                redirect.location, redirect.cookies = followed.location, followed.cookies
            return followed
        if redirect.location is None:
            async with redirect.lock:
                if redirect.location is None:
                    followed = await self._follow(request, resolving=True)
                    redirect.location, redirect.cookies = followed.location, followed.cookies
                    if followed.ranged:
                        return followed
                    followed.response.close()
        location = redirect.location
        try:
            return await self._follow(request, location, redirect.cookies)
        except Fault as fault:
            if fault.reason != "throttled" and redirect.location == location and (location or fault.reason == "denied"):
                redirect.location = None
            raise

    def _remember(self, key: tuple[Replica, bool]) -> CachedRedirect:
        if len(self._redirects) >= _MAX_REMEMBERED:
            self._redirects.popitem(last=False)
        return self._redirects.setdefault(key, CachedRedirect())

    async def _follow(
        self,
        request: Request,
        url: str = "",
        cookies: Cookies | None = None,
        *,
        query: str = "",
        resolving: bool = False,
    ) -> Followed:
        """From `url`, or else from the replica itself, to a 200, 206 or 416."""
        replica, (home, credentials, private) = request.replica, await self.prepare(request, query)
        url, cookies, sent = url or home, cookies or Cookies(), list[tuple[str, str]]()
        while len(sent) <= _MAX_HOPS and sent.count((url, cookie := cookies.header(url))) < 2:
            sent.append((url, cookie))
            at_home = url == home or urls.origin_of(url) == urls.origin_of(home)
            headers = {header.VIA: ",".join({self._identity, *request.state.via})}
            if at_home:
                headers |= credentials
            if cookie:
                own = [headers.pop(name) for name in list(headers) if name.lower() == "cookie"]
                headers["Cookie"] = "; ".join([*own, cookie])
            expected = 0
            # A hub signs the Range header into the URL that it redirects to, which would then be good for one read.
            if request.span and not (resolving and at_home):
                start, end = request.span
                headers["Range"] = "bytes=-1" if start < 0 else f"bytes={start}-{end - 1}"
                expected = end - start
            response = await self._network.get(url, headers, fresh=request.fresh, expected=expected)
            if response.status in (200, 206, 416):
                return Followed(response, "" if url == home else url, private, "Range" in headers, cookies)
            body = await _error_body(response)
            if fault := self.learn_from_refusal(replica, response, body):
                raise fault
            location = response.headers.get("Location", "").strip()
            if response.status not in _REDIRECTS or not location:
                secrets = _secrets(replica, url, credentials | {"Set-Cookie": cookie})
                fault = responses.refusal(response.status, response.headers, body, self._clock.wall(), secrets)
                if url != home:
                    fault.detail += f" from {urls.origin_of(url)}, after a redirect"
                    if fault.patience is not None:  # The signed URL may just have expired.
                        fault.patience = BRIEF
                elif fault.reason == "denied":
                    fault.detail += self.denied_advice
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
