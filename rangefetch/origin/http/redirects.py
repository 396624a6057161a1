"""Sending one prepared request, and following its redirects."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import unquote, urljoin

from rangefetch import urls
from rangefetch.clock import Clock
from rangefetch.digests import Digest
from rangefetch.errors import Denied, Invalid
from rangefetch.origin.backend import Request, receive_all
from rangefetch.origin.faults import BRIEF, Fault
from rangefetch.origin.http import responses
from rangefetch.origin.http.cookies import Cookies
from rangefetch.origin.http.network import Response
from rangefetch.origin.target import Replica
from rangefetch.ranges import Span

_REDIRECTS = (300, 301, 302, 303, 307, 308)
_MAX_HOPS = 30


class HostLogin(NamedTuple):
    header: str
    """The value of the authorization header, or "" if the host gets none."""
    advice: str
    """What ends the message if the host refuses."""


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
    lasts: float = 0.0
    """The seconds for which it may be sent again, with any range."""
    login_for: Callable[[str], HostLogin] | None = None
    """The own login of another server that a redirect leads to."""


class Label(NamedTuple):
    """What a store says of an object in its own headers, which may be those of a redirect."""

    identity: str = ""
    commit: str = ""
    digest: Digest | None = None


class Followed(NamedTuple):
    response: Response
    location: str
    """Where the redirects led. Empty if there were none."""
    private: bool
    ranged: bool
    """Whether the last request had a Range header."""
    cookies: Cookies
    label: Label


@dataclass(frozen=True)
class Follower:
    _send: Callable[[Request, Prepared, str, Mapping[str, str], Span | None], Awaitable[Response]]
    _clock: Clock
    _label: Callable[[Mapping[str, str], Label], Label]

    async def send(
        self,
        request: Request,
        prepared: Prepared,
        url: str,
        cookies: Cookies | None,
        resolving: bool,
        received: Response | None = None,
    ) -> Followed:
        """From `url`, or else from the prepared one, to a 200, 206 or 416. Raises a Fault.

        `received` is the response to the first request, if that has been sent already.
        """
        home, label = prepared.url, Label()
        url, cookies, sent = url or home, cookies or Cookies(), list[tuple[str, str]]()
        while len(sent) <= _MAX_HOPS and sent.count((url, cookie := cookies.header(url))) < 2:
            sent.append((url, cookie))
            at_home = url == home or urls.origin_of(url) == urls.origin_of(home)
            headers = dict(prepared.headers) if at_home else {}
            login = HostLogin("", "")
            if not at_home and prepared.login_for and lacks_login(url, headers):
                login = prepared.login_for(url)
                headers |= {"Authorization": login.header} if login.header else {}
            cookies.private |= prepared.private or bool(login.header)
            if cookie:
                own = [headers.pop(name) for name in list(headers) if name.lower() == "cookie"]
                headers["Cookie"] = "; ".join([*own, cookie])
            # A hub signs the Range header into the URL that it redirects to, which would then be good for one read.
            span = None if resolving and at_home and "/api/resolve-cache/" not in url else request.span
            try:
                response, received = received or await self._send(request, prepared, url, headers, span), None
            except Fault as fault:
                # A server may close, unannounced, the connection of each redirect. Every new try would end here too.
                if fault.reason != "disconnected" or len(sent) == 1:
                    raise
                response = await self._send(request, prepared, url, headers, span)
            if at_home:
                label = self._label(response.headers, label)
            if response.status in responses.WITH_DATA:
                location = "" if url == home else url
                return Followed(response, location, cookies.private, span is not None, cookies, label)
            body = await _error_body(response)
            if url == home and prepared.correct and (corrected := await prepared.correct(response, body)):
                raise corrected
            location = response.headers.get("Location", "").strip()
            if response.status not in _REDIRECTS or not location:
                secrets = _secrets(request.replica, url, prepared.headers | {"Set-Cookie": cookie, "": login.header})
                refusal = responses.refusal(response.status, response.headers, body, self._clock.wall(), secrets)
                if url != home:
                    refusal.detail += f" from {urls.origin_of(url)}, after a redirect"
                    if refusal.believed_after is not None:  # The signed URL may just have expired.
                        refusal.believed_after = BRIEF
                advice = prepared.advice.get(refusal.store_code, prepared.advice.get("")) if at_home else login.advice
                if refusal.reason == "denied" and advice:
                    refusal.detail += f". {advice}"
                raise refusal
            cookies.take(url, response.headers)
            url = _next_hop(url, location)
        raise Fault("redirect", f"a redirect loop, or more than {_MAX_HOPS} redirects", BRIEF)


def lacks_login(url: str, headers: Mapping[str, str]) -> bool:
    return "@" not in urls.split(url)[1] and "authorization" not in map(str.lower, headers)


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
        if "/." in (rest := urls.split(target)[2]) and "?" not in rest:  # A query may be a signature of the steps.
            target = urljoin(target, f"/.{rest}")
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
