"""From a request to its route, past the access rules, and from any failure to a safe reply."""

import logging
import os
import re
from collections.abc import Callable
from functools import lru_cache

from aiohttp import web

from rangefetch import urls
from rangefetch.config import Address
from rangefetch.engine.engine import Engine
from rangefetch.engine.reader import GaveUp
from rangefetch.errors import Error, Unavailable
from rangefetch.origin.targets import Target
from rangefetch.protocol import header
from rangefetch.server import control, data, metrics, replies, s3
from rangefetch.server.access import Access, is_local_name
from rangefetch.server.call import Call
from rangefetch.server.children import Children
from rangefetch.server.connections import Connection, Connections
from rangefetch.server.replies import Refusal
from rangefetch.server.status import status

log = logging.getLogger(__name__)

_MAX_HEADERS = 32 * 1024
_ABSOLUTE = re.compile(r"(https?)://([^/?]*)(.*)", re.IGNORECASE | re.DOTALL)
_NOT_REPLAYED = ("If-None-Match", "If-Range", header.CHILD, header.VIA)


class App:
    connections: Connections

    def __init__(self, engine: Engine, addresses: list[Address], listen: list[str], tasks: Callable[[], int]) -> None:
        self._engine = engine
        self._ports = {address.port for address in addresses}
        self._listen = listen
        self._tasks = tasks
        self._access = Access(engine.settings, engine.origins.targets)
        self._outbox = data.Outbox()
        self._control = control.Control(engine)
        self._children = Children()
        self._metrics = metrics.Metrics(engine, self._load)
        self._resolve = lru_cache(maxsize=2048)(self._resolve_route)

    def _load(self) -> dict[str, int]:
        try:
            descriptors = len(os.listdir("/dev/fd"))
        except OSError:
            descriptors = 0
        return {
            "connections": len(self.connections.open),
            "descriptors": descriptors,
            "tasks": self._tasks(),
            "bytes_in_flight": self._engine.bytes_in_flight + self._outbox.bytes,
        }

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = self.connections.open.get(request.transport) if request.transport else None
        if connection is None:
            return web.Response(status=502)  # The reader has gone.
        connection.requests += 1
        try:
            try:
                reply = await self._route(request, connection)
            except Error as error:
                reply = await replies.failure(request, error)
            await reply.prepare(request)
            await reply.write_eof()
        except Exception as error:
            reply = await self._break_off(request, connection, error)
        finally:
            connection.requests -= 1
        connection.answered(request.body_exists)
        return reply

    async def _break_off(
        self, request: web.BaseRequest, connection: Connection, error: Exception
    ) -> web.StreamResponse:
        if not isinstance(error, data.Begun | ConnectionError):
            log.error("a request crashed", exc_info=error, extra={"event": "crash"})
            if not request.writer.output_size:
                return await replies.failure(
                    request, Unavailable(f"internal error ({type(error).__name__}); see the daemon's log")
                )
        connection.transport.abort()  # Anything more that we wrote would be taken for data.
        return web.Response(status=502)

    def request(self, *arguments: object) -> web.BaseRequest:
        """aiohttp's request factory, which lets a reply say that the connection ends with it."""
        return _Request(self, *arguments)

    async def _route(self, request: web.BaseRequest, connection: Connection) -> web.StreamResponse:
        path, door, headers = request.raw_path, connection.entrance.door, request.headers
        if len(path) > urls.MAX_URL:
            raise Refusal(f"a URL of {len(path)} characters is over the limit of {urls.MAX_URL}", 414)
        if sum(len(name) + len(value) for name, value in request.raw_headers) > _MAX_HEADERS:
            raise Refusal(f"the request's headers are over the limit of {_MAX_HEADERS} bytes", 431)
        proxied = _ABSOLUTE.fullmatch(path)
        if proxied:
            scheme, host, rest = proxied.groups()
            port = host.rpartition(":")[2]
            ours = port.isascii() and port.isdigit() and int(port[:6]) in self._ports and is_local_name(host)
            path = rest or "/" if ours else f"/{scheme.lower()}/{host}{rest}"
        self._access.screen(door, headers, bool(proxied))
        call = Call(request, self._engine, self._access, door, path)
        route = path.partition("?")[0]
        if route in ("/-/healthy", "/-/ready"):
            return web.Response(text="ok\n")
        self._access.may_read(door, headers, child=header.CHILD in headers)
        if route == "/metrics":
            return web.Response(body=self._metrics.render(), headers={"Content-Type": metrics.CONTENT_TYPE})
        if door.kind == "metrics":
            raise Refusal("this listener serves only /metrics, /-/healthy and /-/ready", 403)
        if route.startswith("/-/"):
            self._access.may_control(door, headers)
            if route == "/-/status":
                return web.json_response(status(self._engine, self._listen, self._load()))
            return await self._control.serve(call)
        if request.method not in ("GET", "HEAD"):
            hint = (
                "https cannot be cached through a proxy: use /https/HOST/PATH."
                if request.method == "CONNECT"
                else s3.READ_ONLY
            )
            raise Refusal(hint, 405, {"Allow": "GET, HEAD"})
        if self._engine.origins.identity in headers.get(header.VIA, ""):
            raise Refusal(
                "a loop: the request came back to a daemon that was waiting for it", 508, {header.BLAME: "loop"}
            )
        if (route == "/s3" or route.startswith("/s3/")) and (bucket := s3.bucket_of(path)):
            return await s3.serve(call, bucket)
        return await self._read(call, connection)

    def _resolve_route(self, path: str) -> Target:
        return self._engine.origins.targets.resolve(urls.from_route(path))

    async def _read(self, call: Call, connection: Connection) -> web.StreamResponse:
        request = call.request
        try:
            if header.CHILD in request.headers:
                return await self._children.serve(call, urls.from_route(call.path))
            target = self._resolve(call.path)
            reader = call.reader(self._access.privilege(call.door, target))
            reply = await data.serve(call, target, reader, self._outbox)
        except (Error, data.Begun) as raised:
            error = raised.__cause__ if isinstance(raised, data.Begun) else raised
            waiting = isinstance(error, GaveUp) and header.CHILD in request.headers
            if isinstance(error, Error) and not waiting:
                self._engine.stats.failed_reads[replies.kind_of(error)] += 1
                if isinstance(error, Unavailable):
                    log.error("a read failed: %s", error, extra={"event": "read_failed"})
            raise
        plain = request.method == "GET" and request.keep_alive and request.version == (1, 1) and not request.body_exists
        if (
            reply.status == 206
            and plain
            and connection.head
            and not any(name in request.headers for name in _NOT_REPLAYED)
        ):
            opened = self._engine.objects.known(target.key)
            if opened is not None and opened.record.etag in reply.headers["ETag"]:
                connection.entrance.shortcut.approve(connection.head, opened, reader.privileged)
        return reply


class _Request(web.BaseRequest):
    def __init__(self, app: App, *arguments: object) -> None:
        super().__init__(*arguments)  # type: ignore[arg-type]
        self._connections = app.connections

    @property
    def keep_alive(self) -> bool:
        return super().keep_alive and not self._connections.pressed
