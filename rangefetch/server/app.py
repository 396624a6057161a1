"""From a request to its route, past the access rules, and from any failure to a safe reply."""

import asyncio
import contextlib
import logging
import os
import re
import ssl
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import unquote

from aiohttp import web

from rangefetch import protocol, urls
from rangefetch.config import Address, Settings
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import GaveUp, Reader
from rangefetch.errors import Error, NotFound, Unavailable, printable
from rangefetch.forbidden import Forbidden
from rangefetch.origin.stores.hub import HubBackend
from rangefetch.origin.target import Target
from rangefetch.protocol import codes, header, lock, routes
from rangefetch.protocol.runs import MAX_ORDER
from rangefetch.server import callers, data, gcs, metrics, replies, s3
from rangefetch.server.access import Access, is_local_name
from rangefetch.server.call import Call
from rangefetch.server.children import ChildRoutes
from rangefetch.server.clients import ClientRoutes
from rangefetch.server.connections import Connection, Connections
from rangefetch.server.contents import CacheRoutes
from rangefetch.server.core import Core
from rangefetch.server.differences import Differences
from rangefetch.server.figures import FigureSource
from rangefetch.server.hub import HubRoutes
from rangefetch.server.indexes import IndexRoutes
from rangefetch.server.jobs import JobRoutes
from rangefetch.server.listings import Listings
from rangefetch.server.passing.choice import Passing
from rangefetch.server.peers import Peers
from rangefetch.server.replies import Refusal
from rangefetch.server.run import Run
from rangefetch.server.run_parts import RunParts
from rangefetch.server.runs import Runs
from rangefetch.server.status import Status
from rangefetch.server.versions import VersionRoutes
from rangefetch.server.waits import WaitReports
from rangefetch.shards.siblings import Elsewhere

log = logging.getLogger(__name__)

_MAX_HEADERS = 32 * 1024
_ABSOLUTE = re.compile(r"(https?)://([^/?]*)(.*)", re.IGNORECASE | re.DOTALL)
_FIRST_STEP = re.compile(r"/((?:-/)?[^/?]*)")
_POLLED = (routes.STATUS, routes.METRICS, routes.HEALTHY, routes.READY)
_OF_ANY_SHARD = (routes.HELLO, routes.READ, routes.HITS, routes.LIST, routes.VERSIONS, routes.VERIFY, routes.INDEXES)
_MOST_MOVES = 8
_NOT_REPLAYED = ("If-None-Match", "If-Range", header.CHILD, header.VIA)


class App:
    def __init__(
        self,
        core: Core,
        addresses: list[Address],
        listen: list[str],
        peers: Peers,
        key: str = "",
    ) -> None:
        """`peers.address_key` explains `key`."""
        settings, reads, versions, cache = core.settings, core.reads, core.versions, core.cache
        resolver, clock, stats = core.resolver, core.clock, core.stats
        self._deadline, self._identity = settings.deadline, core.identity
        self._versions, self._fetches, self._stats = versions, core.fetches, stats
        self._reloads = 0
        self._core = core
        self._ports = {str(address.port) for address in addresses}
        self._resolver = resolver
        self._access = access = Access(settings, resolver, key)
        self._objects = data.ObjectRoutes(reads, clock, stats)
        listings = Listings(reads, versions, resolver, core.backends, access, core.siblings, core.sweeps, clock)
        hub = core.backends.of("hf://")
        assert isinstance(hub, HubBackend)
        self._buckets = s3.BucketRoutes(listings, resolver, access)
        self._gcs = gcs.GcsRoutes(reads, versions, self._objects, listings, resolver, access, core.siblings)
        self._hub = HubRoutes(
            hub, reads, versions, core.siblings, self._objects, resolver, access, clock, settings.revalidate
        )
        self._passing = Passing(core, access)
        self._children = ChildRoutes(reads, versions, resolver, access, core.siblings)
        self._siblings = siblings = core.siblings
        waits, self.figures = WaitReports(stats.waits, clock, siblings), FigureSource(core, self._load)
        digest = lock.digest(resolver.lock) if settings.locked and siblings.place.is_coordinator else None
        status = Status(settings, cache, core.jobs, clock, self.figures, waits, listen, digest)
        self._metrics = metrics.Metrics(self.figures, cache, core.jobs)
        clients = ClientRoutes(core, access, listings, key)
        contents, jobs, indexes = CacheRoutes(core), JobRoutes(core.jobs, waits), IndexRoutes(cache, clock, siblings)
        version_routes = VersionRoutes(reads, versions, resolver, access, siblings)
        siblings.provide(waits, clients, contents, version_routes, self._hub)
        # A handler returns a reply or something to send as JSON, and may raise any Error. The coordinator adds its own.
        self.control: dict[str, dict[str, Callable[[Call], Awaitable[Any]]]] = {
            routes.HELLO: {"GET": clients.hello},
            routes.STATUS: {"GET": status.serve},
            routes.DIFFERENCES: {"POST": Differences(core).serve},
            routes.WAITS: {"GET": waits.serve},
            routes.VERSIONS: {"POST": version_routes.serve},
            routes.DISCARD: {"POST": contents.discard},
            routes.VERIFY: {"POST": clients.verify},
            routes.HITS: {"POST": clients.hits},
            routes.LIST: {"POST": clients.listing},
            routes.READ: {"POST": clients.read},
            routes.CACHE_LS: {"POST": contents.ls},
            routes.CACHE_RM: {"POST": contents.rm},
            routes.CACHE_VERIFY: {"POST": contents.verify},
            routes.JOBS: {"GET": jobs.show, "POST": jobs.submit, "DELETE": jobs.cancel},
            routes.UNPIN: {"POST": jobs.unpin},
            routes.INDEXES: dict.fromkeys(("POST", "PATCH", "PUT", "DELETE"), indexes.serve),
        }
        server = web.Server(
            self._handle,
            request_factory=lambda *arguments: _ClosableRequest(self.connections, *arguments),
            handler_cancellation=True,
            access_log=None,
            keepalive_timeout=1e9,  # aiohttp does not see the shortcut's requests, so it cannot tell what is idle.
            max_line_size=2 * urls.MAX_URL,
            max_field_size=2 * urls.MAX_URL,
            auto_decompress=False,
        )
        self.connections: Connections = Connections(server, siblings, clock)
        self.runs = Runs(core, self.connections)
        siblings.provide(RunParts(core, self.connections, peers, waits))
        self.control[routes.RUNS] = {"POST": self.runs.register}

    def configure(self, settings: Settings, tls: ssl.SSLContext | None) -> None:
        """The core has taken these settings."""
        self._reloads += 1
        self._access.configure(settings, self._resolver)
        self.connections.configure(tls)

    def _load(self) -> dict[str, int]:
        try:
            descriptors = len(os.listdir("/dev/fd"))
        except OSError:
            descriptors = 0
        return {
            "connections": len(self.connections.open),
            "descriptors": descriptors,
            "tasks": len(asyncio.all_tasks()),
            "bytes_in_flight": self._fetches.bytes + self._objects.sending,
        }

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = self.connections.open.get(request.transport) if request.transport else None
        if connection is None:
            return web.Response(status=502)  # The reader has gone.
        secret_step, path = urls.split_secret(self._origin_form(request.raw_path, connection.listener.run))
        call = Call(
            request, connection.listener, connection.caller, self._deadline, self._core.clock.wall(), path, secret_step
        )
        connection.requests += 1
        try:
            try:
                reply = await self._route_or_move(call, connection)
                if reply is None:
                    return await asyncio.Future[web.StreamResponse]()  # It is cancelled with this transport.
            except Error as error:
                await callers.note_refusal(self._stats, connection.caller, request.method, path, error)
                reply = await replies.failure(request, error, self._dialect(path))
            if not (reply.prepared or connection.resumes or path in _POLLED):
                # The reply has no object's bytes. A loader sizes and lists its files, and then forks. Its workers
                # would all inherit this connection, and read each other's replies.
                reply.force_close()
            await reply.prepare(request)
            await reply.write_eof()
        except Exception as error:
            reply = await self._break_off(call, connection, error)
        finally:
            connection.requests -= 1
        connection.answered(call.length, request.body_exists)
        return reply

    async def _route_or_move(self, call: Call, connection: Connection) -> web.StreamResponse | None:
        """None if another process has the connection now."""
        try:
            return await self._route(call, connection)
        except Elsewhere as other:
            number = other.number
        if call.request.writer.output_size:
            raise ConnectionAbortedError
        if connection.moves >= _MOST_MOVES:
            raise Unavailable("the daemon's workers keep handing this request to each other. Ask again.")
        if (request := connection.head) is None:
            await call.body(most := routes.MAX_INDEX if call.path.startswith(routes.INDEXES) else MAX_ORDER)
            # A reader that has sent further requests already must send them again.
            request = await call.as_sent(most, not connection.has_only(call.length))
        self.connections.move(connection, number, request)
        return None

    def _require_coordinator(self) -> None:
        if not self._siblings.place.is_coordinator:
            raise Elsewhere(self._siblings.place.coordinator)

    def _require_shard(self) -> None:
        if not self._siblings.place.is_shard:
            raise Elsewhere(self.connections.dealer.next() or 0)

    async def _break_off(self, call: Call, connection: Connection, error: Exception) -> web.StreamResponse:
        if not isinstance(error, data.FailedAfterHeaders | ConnectionError):
            log.error("a request crashed", exc_info=error, extra={"event": "crash"})
            if not call.request.writer.output_size:
                return await replies.failure(
                    call.request,
                    Unavailable(f"internal error ({type(error).__name__}); see the daemon's log"),
                    self._dialect(call.path),
                )
        connection.transport.abort()  # Anything more that we wrote would be taken for data.
        return web.Response(status=502)

    def _dialect(self, path: str) -> replies.Dialect:
        step = match[1] if (match := _FIRST_STEP.match(path)) else ""
        if self._resolver.has_buckets(step):
            return "s3"
        return "hub" if f"/{step}" == routes.HUB else "plain"

    def _origin_form(self, target: str, run: Run | None) -> str:
        """The route that a request to a proxy stands for."""
        if (absolute := _ABSOLUTE.fullmatch(target)) is None:
            return target
        scheme, host, rest = absolute.groups()
        return f"/{scheme.lower()}/{host}{rest}" if self._is_for_another_host(target, run) else rest or "/"

    def _is_for_another_host(self, target: str, run: Run | None) -> bool:
        if (absolute := _ABSOLUTE.fullmatch(target)) is None:
            return False
        port = absolute[2].rpartition(":")[2]
        return not ((port in self._ports or (run and run.url.endswith(f":{port}"))) and is_local_name(absolute[2]))

    async def _route(self, call: Call, connection: Connection) -> web.StreamResponse:
        request, path, headers = call.request, call.path, call.request.headers
        if len(request.raw_path) > urls.MAX_URL:
            raise Refusal(f"a URL of {len(request.raw_path)} characters is over the limit of {urls.MAX_URL}", 414)
        if sum(len(name) + len(value) for name, value in request.raw_headers) > _MAX_HEADERS:
            raise Refusal(f"the request's headers are over the limit of {_MAX_HEADERS} bytes", 431)
        secret, route = unquote(call.secret_step)[2:], path.partition("?")[0]
        self._access.screen(call.listener, headers, bool(_ABSOLUTE.match(request.raw_path)), secret)
        if route in (routes.HEALTHY, routes.READY):
            return web.Response(text="ok\n")
        listener = self._access.admit(call.listener, headers, secret, child=header.CHILD in headers)
        call = call if listener is call.listener else replace(call, listener=listener)
        if route == routes.METRICS:
            self._access.require_identified(listener, route)
            self._require_coordinator()
            return web.Response(body=await self._metrics.render(), headers={"Content-Type": metrics.CONTENT_TYPE})
        if listener.kind == "metrics":
            raise Forbidden("this listener serves only /metrics, /-/healthy and /-/ready", "listener")
        if self._identity in headers.get(header.VIA, ""):
            raise Refusal(
                "a loop: the request came back to a daemon that was waiting for it", 508, {header.BLAME: "loop"}
            )
        self._require_our_protocol(call, connection)
        if not route.startswith(routes.CONTROL) or route.startswith((f"{routes.HUB}/", f"{routes.GCS}/")):
            self._require_shard()
        if listener.run is not None and header.CHILD not in headers:
            proxied = self._is_for_another_host(request.raw_path, listener.run)
            if not isinstance(taken := await self._passing.take(call, listener.run, proxied), Call):
                return taken
            call = taken
        if route.startswith(f"{routes.HUB}/"):
            with self._counting_failures(call):
                return await self._hub.serve(call)
        for_gcs = route.startswith(f"{routes.GCS}/")
        if route.startswith(routes.CONTROL) and not for_gcs:
            self._access.may_control(listener, headers)
            connection.resumes |= route != routes.STATUS
            if connection.resumes and self.connections.handed_over:
                raise ConnectionAbortedError
            return await self._serve_control(call, route)
        if request.method not in ("GET", "HEAD"):
            hint = (
                "https cannot be cached through a proxy: use /https/HOST/PATH."
                if request.method == "CONNECT"
                else s3.READ_ONLY
            )
            raise Refusal(hint, 405, {"Allow": "GET, HEAD"})
        if own_key := next((name for name in header.ENCRYPTION_KEYS if name in headers), None):
            raise Refusal(
                f"a reader's own encryption key ({own_key}) is not served, since other readers share the cache. "
                "Put the key's headers into a source, or read this object from its store.",
                501,
            )
        if for_gcs:
            with self._counting_failures(call) if gcs.is_download(call) else contextlib.nullcontext():
                return await self._gcs.serve(call)
        if self._dialect(path) == "s3" and header.CHILD not in headers:
            if bucket := s3.bucket_of(call):
                return await self._buckets.serve(call, bucket)
            if "?" in path and "partNumber" in call.parameters:
                call = replace(call, as_part=True)
        return await self._read(call, connection)

    def _require_our_protocol(self, call: Call, connection: Connection) -> None:
        """A greeting is always answered, so that the client can compare too. Its next request is refused."""
        headers = call.request.headers
        if call.path == routes.HELLO:
            connection.mismatch = protocol.mismatch(headers.get(header.PROTOCOL), "the client", "the daemon")
        elif connection.mismatch:
            raise Unavailable(connection.mismatch)
        elif header.CHILD in headers and (
            why := protocol.mismatch(headers.get(header.PROTOCOL), "the node", "the parent")
        ):
            raise Unavailable(why).because("protocol")

    async def _serve_control(self, call: Call, route: str) -> web.StreamResponse:
        name, _, rest = route.removeprefix(routes.CONTROL).partition("/")
        if routes.CONTROL + name in _OF_ANY_SHARD:
            self._require_shard()
        else:
            self._require_coordinator()
        handler = self.control.get(routes.CONTROL + name, {}).get(call.request.method)
        if handler is None:
            raise Refusal(f"there is no control call {call.request.method} /-/{printable(name, 40)}", 404)
        result = await handler(replace(call, path=rest))
        return result if isinstance(result, web.StreamResponse) else web.json_response(result)

    @contextlib.contextmanager
    def _counting_failures(self, call: Call) -> Iterator[None]:
        try:
            yield
        except (Error, data.FailedAfterHeaders) as raised:
            error = raised.__cause__ if isinstance(raised, data.FailedAfterHeaders) else raised
            waiting = isinstance(error, GaveUp) and header.CHILD in call.request.headers
            # With a HEAD, loaders ask whether a name is a folder, and a mount whether there is an index.
            asking = isinstance(error, NotFound) and call.request.method == "HEAD"
            if isinstance(error, Error) and not (waiting or (asking and call.listener.run)):
                self._stats.fail_read(codes.code_of(error))
                if run := call.listener.run:
                    run.examples.setdefault("error", str(error))
                if isinstance(error, Unavailable):
                    log.error("a read failed: %s", error, extra={"event": "read_failed"})
            raise

    async def _read(self, call: Call, connection: Connection) -> web.StreamResponse:
        headers, reloads = call.request.headers, self._reloads
        with self._counting_failures(call):
            if connection.failure is not None:
                raise connection.failure
            if header.CHILD in headers:
                return await self._children.serve(call)
            target = self._resolver.from_route(call.path)
            reader = call.reader(self._access.privilege(call.listener, target)).of(target)
            respond = partial(self._reply_with_checksum, call, reader) if s3.wants_checksum(call, target) else None
            try:
                reply = await self._objects.serve(call, target, reader, respond)
            except Elsewhere as owner:
                if owner.reply is not None and reloads == self._reloads:
                    self._approve(call, connection, target, reader, owner.reply)
                raise
        if reloads == self._reloads:
            self._approve(call, connection, target, reader, reply)
        return reply

    def _approve(
        self, call: Call, connection: Connection, target: Target, reader: Reader, reply: web.StreamResponse
    ) -> None:
        """The shortcut may answer the same request from now on, if it is a plain one."""
        request, headers = call.request, call.request.headers
        plain = request.method == "GET" and request.keep_alive and request.version == (1, 1) and not request.body_exists
        plain = plain and len(headers.getall("Range", ())) == 1 and not any(name in headers for name in _NOT_REPLAYED)
        if reply.status == 206 and plain and connection.head:
            handle = self._versions.known(target.key)
            if handle is not None and handle.record.version_id in reply.headers["ETag"]:
                connection.shortcut.approve(connection.head, handle, reader)

    async def _reply_with_checksum(self, call: Call, reader: Reader, handle: ObjectHandle) -> web.StreamResponse:
        await self._core.verifier.describe(handle, reader)
        return await self._objects.reply(call, handle, reader, s3.checksum_headers(handle.version))


class _ClosableRequest(web.BaseRequest):
    """Its reply announces the connection's end while connections are being closed."""

    def __init__(
        self, connections: Connections, message: Any, payload: Any, protocol: Any, writer: Any, task: Any
    ) -> None:
        super().__init__(message, payload, protocol, writer, task, asyncio.get_running_loop())
        self._connections = connections

    @property
    def keep_alive(self) -> bool:
        return super().keep_alive and not self._connections.closing
