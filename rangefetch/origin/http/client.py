"""Sending requests over pooled connections: each once and unchanged, with no redirects, cookies or decompression."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from functools import lru_cache, partial

from rangefetch import buffers, release
from rangefetch.origin.faults import BRIEF, Fault
from rangefetch.origin.http.connection import Connection, HttpResponse
from rangefetch.origin.http.dialer import Dialer, Route
from rangefetch.origin.http.network import Outgoing, Passed
from rangefetch.tasks import unobserved

_IDLE = 15.0  # Servers close idle connections, S3 after about 20 s, and a request may cross with that.
_BULK, _MOST_REUSED = 256 * 1024, 256 * 1024 * 1024
_URL = re.compile(r"(https?://[^/?]+)([!-~]*)")
_DEFAULTS = {"user-agent": f"User-Agent: rangefetch/{release.VERSION}", "accept": "Accept: */*"}
_DEFAULTS["accept-encoding"] = "Accept-Encoding: identity"

_Fields = tuple[tuple[str, str], ...]


class HttpClient:
    def __init__(self, dialer: Dialer) -> None:
        self._dialer = dialer
        self._prepared = lru_cache(maxsize=4096)(self._prepare)
        self._memory = buffers.ReusedMemory(_MOST_REUSED)
        self._idle: dict[Route, list[Connection]] = {}
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None

    def use(self, dialer: Dialer) -> None:
        """For new connections. The idle ones are closed."""
        self._dialer = dialer
        self._prepared.cache_clear()
        self.close()

    async def get(self, outgoing: Outgoing, *, fresh: bool = False, expected: int = 0) -> HttpResponse:
        """As `Network.get`. A large body is received in reused memory."""
        url, headers, proxied, ca_bundle, body, head_only = outgoing
        headers = {**headers, "Connection": "close"} if fresh else headers.copy()
        if not (span := headers.pop("Range", "")).isprintable():
            raise _unsendable()
        method = "HEAD" if head_only else "GET" if body is None else "POST"
        route, request, keep = self._prepared(method, url, tuple(headers.items()), proxied, ca_bundle)
        if span:
            request += f"Range: {span}\r\n".encode()
        request += b"\r\n" if body is None else b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
        connection = (None if fresh else self._take(route)) or await self._dialer.connect(route)
        try:
            # Requests leave together after this turn of the loop, so that waking a peer does not interrupt the turn.
            self._loop.call_soon(connection.send, request)
            connection.expects_bulk = expected >= _BULK
            head = await connection.read_head()
            connection.expects_bulk = False
            into = self._memory.take(expected) if expected >= _BULK else None
            return HttpResponse(connection, head, into, None if fresh else keep, head_only)
        except BaseException:
            connection.abort()
            raise

    async def pass_on(self, request: Passed, go_on: Callable[[], None]) -> HttpResponse:
        """As `Network.pass_on`. A store may answer before it has the body, which is then not sent."""
        if (parts := _URL.fullmatch(request.url)) is None:
            raise _unsendable()
        route = self._dialer.route(parts[1], True, request.ca_bundle)
        chunked = request.body is not None and "content-length" not in request.headers
        fields = (*request.headers.items(), *([("transfer-encoding", "chunked")] if chunked else []))
        first_lines = _first_lines(request.method, route, parts[2], fields, {})
        connection = self._take(route) or await self._dialer.connect(route)
        connection.send(first_lines + b"\r\n")
        sending = unobserved(self._loop.create_task(_send_body(connection, request.body, chunked)))
        try:
            head = await connection.read_head(go_on)
            keep = partial(self._keep, route) if sending.done() and not sending.exception() else None
            return HttpResponse(connection, head, None, keep, request.method == "HEAD")
        except BaseException as error:
            connection.abort()
            if isinstance(error, Fault) and sending.done() and (cause := sending.exception()):
                raise cause if isinstance(cause, Fault) else ConnectionAbortedError from None
            raise
        finally:
            sending.cancel()

    def _prepare(
        self, method: str, url: str, headers: _Fields, proxied: bool, ca_bundle: str
    ) -> tuple[Route, bytes, Callable[[Connection], None]]:
        """All that the requests for the ranges of one object have in common."""
        if (parts := _URL.fullmatch(url)) is None:
            raise _unsendable()
        route = self._dialer.route(parts[1], proxied, ca_bundle)
        return route, _first_lines(method, route, parts[2], headers, _DEFAULTS), partial(self._keep, route)

    def _take(self, route: Route) -> Connection | None:
        idle = self._idle.get(route)
        while idle:
            connection = idle.pop()
            if not connection.ended and not connection.buffered:  # What came unasked must not pass for a reply.
                return connection
            connection.abort()
        return None

    def _keep(self, route: Route, connection: Connection) -> None:
        connection.idle_since = self._loop.time()
        connection.resume()
        self._idle.setdefault(route, []).append(connection)
        self._timer = self._timer or self._loop.call_later(_IDLE / 4, self._close_idle, _IDLE * 3 / 4)

    def _close_idle(self, longer_than: float) -> None:
        for route, idle in list(self._idle.items()):
            while idle and self._loop.time() - idle[0].idle_since >= longer_than:
                idle.pop(0).abort()
            if not idle:
                del self._idle[route]
        self._timer = self._loop.call_later(_IDLE / 4, self._close_idle, longer_than) if self._idle else None

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._close_idle(0)


async def _send_body(connection: Connection, body: AsyncIterator[bytes] | None, chunked: bool) -> None:
    if body is None:
        return
    try:
        async for data in body:
            await connection.send_when_ready(b"%x\r\n%b\r\n" % (len(data), data) if chunked else data)
    except Exception:
        connection.abort()
        raise
    if chunked:
        connection.send(b"0\r\n\r\n")


def _first_lines(method: str, route: Route, target: str, headers: _Fields, defaults: dict[str, str]) -> bytes:
    fields = {"host": f"Host: {route.server.authority}", **defaults}
    if route.server.login:  # Only a redirect's target has one.
        fields["authorization"] = f"Authorization: {route.server.login}"
    for name, value in headers:
        fields[name.lower()] = f"{name}: {value}"
    target = target if target.startswith("/") else f"/{target}"
    if route.proxy is not None and not route.tunnelled:
        target = f"http://{route.server.authority}{target}"
        if route.proxy.login:
            fields["proxy-authorization"] = f"Proxy-Authorization: {route.proxy.login}"
    head = "\r\n".join([f"{method} {target} HTTP/1.1", *fields.values(), ""])
    if not head.count("\r") == head.count("\n") == len(fields) + 1 or "\0" in head:
        raise _unsendable()
    return head.encode(errors="surrogateescape")


def _unsendable() -> Fault:
    return Fault("bad_status", "a URL or header that cannot be sent", BRIEF, stored=True)
