"""One try at a place: credentials, redirects, and the fault for any reply that carries no data.

A redirect's target is remembered, since hubs limit how often they may be asked. It is forgotten as soon as it
misbehaves, and one request then finds the next target for all that wait.
"""

import asyncio
import base64
import contextlib
import re
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from urllib.parse import unquote, unquote_to_bytes, urljoin

import aiohttp

from rangefetch import urls
from rangefetch.errors import Denied, Invalid
from rangefetch.origin import judge
from rangefetch.origin.faults import Fault, Trace
from rangefetch.origin.network import Network, receive_all
from rangefetch.origin.s3 import Account
from rangefetch.origin.targets import Place
from rangefetch.protocol import header

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_HOPS = 10
_MAX_REMEMBERED = 8192


@dataclass
class _Detour:
    target: str | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass(frozen=True)
class Reply:
    response: aiohttp.ClientResponse
    url: str
    private: bool
    """Whether the daemon's own credentials were used."""


class Requests:
    def __init__(self, network: Network, identity: str, hub: str, hub_token: str | None) -> None:
        self._network = network
        self._identity = identity
        self._hub = hub + "/"
        self._hub_token = hub_token
        self._accounts: dict[tuple[object, ...], Account] = {}
        self._detours: OrderedDict[tuple[Place, bool], _Detour] = OrderedDict()

    def account(self, place: Place) -> Account:
        site = place.site
        key = (site.endpoint, site.profile, site.region, site.anonymous)
        return self._accounts.get(key) or self._accounts.setdefault(key, Account(site))

    def has_token_for(self, place: Place) -> bool:
        return self._hub_token is not None and place.url.startswith(self._hub)

    async def open(self, place: Place, byte_range: str, trace: Trace, *, fresh: bool = False, query: str = "") -> Reply:
        """A 200, 206 or 416, whose response the caller must close. `fresh` shares nothing with other tries."""
        if query:  # A listing, whose redirect is good for that one page.
            return await self._follow(place, None, byte_range, trace, fresh, query)
        key = (place, trace.privileged)
        detour = self._detours.get(key)
        if detour is None and place.url.startswith(self._hub):
            detour = self._remember(key)
        if detour is None or fresh:
            reply = await self._follow(place, None, byte_range, trace, fresh, query)
            if detour is None and reply.url:
                self._remember(key).target = reply.url
            return reply
        if detour.target is None:
            async with detour.lock:
                if detour.target is None:
                    reply = await self._follow(place, None, byte_range, trace, fresh, query, resolving=True)
                    detour.target = reply.url
                    if "Range" in reply.response.request_info.headers:
                        return reply
                    reply.response.close()
        target = detour.target
        try:
            return await self._follow(place, target or None, byte_range, trace, fresh, query)
        except Fault as fault:
            if fault.reason != "throttled" and target and detour.target == target:
                detour.target = None
            raise

    def forget(self, place: Place, trace: Trace) -> None:
        """Ask the place itself next time: its redirect may have led to a login page, or to an old version."""
        if detour := self._detours.get((place, trace.privileged)):
            detour.target = None

    def _remember(self, key: tuple[Place, bool]) -> _Detour:
        if len(self._detours) >= _MAX_REMEMBERED:
            self._detours.popitem(last=False)
        return self._detours.setdefault(key, _Detour())

    async def _follow(
        self,
        place: Place,
        url: str | None,
        byte_range: str,
        trace: Trace,
        fresh: bool,
        query: str,
        resolving: bool = False,
    ) -> Reply:
        """Start at `url`, or at the place itself. The reply's `url` is empty if it came from the place itself."""
        home, credentials, private = await self._credentials(place, trace, query)
        url = url or home
        for _ in range(_MAX_HOPS):
            at_home = urls.origin_of(url) == urls.origin_of(home)
            headers = {header.VIA: ",".join({self._identity, *trace.via})}
            if at_home:
                headers |= credentials
            # A hub signs the Range header into the URL that it redirects to, which would then be good for one read.
            if byte_range and not (resolving and at_home):
                headers["Range"] = byte_range
            response = await self._network.get(url, headers, fresh=fresh)
            if response.status in (200, 206, 416):
                return Reply(response, "" if url == home else url, private)
            body = await _error_body(response)
            location = response.headers.get("Location", "").strip()
            if place.url.startswith("s3://") and (
                fault := self.account(place).correct(place.url, response.status, response.headers, body)
            ):
                raise fault
            if response.status not in _REDIRECTS or not location:
                fault = judge.refusal(
                    response.status, response.headers, body, time.time(), _secrets(place, url, credentials)
                )
                if url != home:
                    fault.detail += f" from {urls.origin_of(url)}, after a redirect"
                    fault.limit = fault.limit and max(fault.limit, 3)  # The signed URL may just have expired.
                elif fault.reason == "denied" and place.url.startswith(self._hub):
                    fault.detail += (
                        ". A gated or private repository needs the daemon to have HF_TOKEN, and over TCP also --allow"
                    )
                raise fault
            url = _next_hop(url, location)
        raise Fault("redirect", f"a redirect loop, or more than {_MAX_HOPS} redirects", limit=3)

    async def _credentials(self, place: Place, trace: Trace, query: str) -> tuple[str, dict[str, str], bool]:
        site = place.site
        headers = dict(site.headers)
        if place.url.startswith("s3://"):
            return *await self.account(place).sign(place.url, query, headers), True
        _, authority, path = urls.split(place.url)
        url = urls.origin_of(place.url) + path
        if site.query:
            url += ("&" if "?" in url else "?") + site.query
        if any(name.lower() == "authorization" for name in headers):
            return url, headers, True
        if userinfo := authority.rpartition("@")[0] or site.userinfo:
            pair = unquote_to_bytes(userinfo if ":" in userinfo else userinfo + ":")
            headers["Authorization"] = "Basic " + base64.b64encode(pair).decode()
        elif trace.privileged and self.has_token_for(place):
            return url, headers | {"Authorization": f"Bearer {self._hub_token}"}, True
        return url, headers, site.has_credentials


async def _error_body(response: aiohttp.ClientResponse) -> bytes:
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
        raise Fault("redirect", "a redirect to something that is not a URL", limit=3) from None
    scheme = urls.split(target)[0]
    if scheme not in urls.WEB or (url.startswith("https:") and scheme == "http"):
        raise Fault(
            "redirect",
            f"a redirect from {urls.origin_of(url)} down to {scheme}://, which is refused",
            3,
            Denied,
        )
    return target


def _secrets(place: Place, url: str, credentials: dict[str, str]) -> set[str]:
    """Every piece of a request that its reply must not be quoted with."""
    hidden = [urls.split(place.url)[1].rpartition("@")[0], place.site.userinfo, *credentials.values()]
    hidden += [url.partition("?")[2], place.url.partition("?")[2], place.site.query]
    return {
        piece for text in hidden for form in (text, unquote(text)) for piece in (form, *re.split(r"[\s&=:,;]", form))
    }
