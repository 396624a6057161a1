"""Origins in memory. They take the faults of `tests.support.faults`, and fail as the real `Network` does."""

import asyncio
import itertools
from urllib.parse import urlsplit

from multidict import CIMultiDict

from rangefetch.origin.faults import Fault
from rangefetch.protocol import header
from tests.simulation.loop import now
from tests.simulation.wire import DaemonServer
from tests.support.messages import Request
from tests.support.site import Site

_ROUND_TRIP = 0.001
_PIECE = 256 * 1024


async def _forever():
    await asyncio.get_running_loop().create_future()


class FakeOrigin(Site):
    def __init__(self, port, **options):
        super().__init__(**options)
        self.port = port
        self.up = True
        self.idle_connections = []

    def start(self):
        self.up = True

    def stop(self):
        self.up = False


class FakeNetwork:
    def __init__(self):
        self._origins, self._daemons = {}, {}
        self._connections = itertools.count(1)
        self._cut_off = set()

    def cut_off(self, node):
        """The node's requests to origins go unanswered. It still reaches other daemons."""
        self._cut_off.add(node.core.identity)

    def add(self, **options):
        origin = FakeOrigin(1000 + len(self._origins), **options)
        self._origins[origin.port] = origin
        return origin

    def add_daemon(self):
        server = DaemonServer(2000 + len(self._daemons))
        self._daemons[server.port] = server.client()
        return server

    async def get(self, outgoing, *, fresh=False, expected=0):
        url, headers = outgoing.url, outgoing.headers
        await asyncio.sleep(_ROUND_TRIP)
        if client := self._daemons.get(urlsplit(url).port):
            return await client.get(outgoing, fresh=fresh)
        if headers.get(header.VIA) in self._cut_off:
            await _forever()
        origin = self._origins[urlsplit(url).port]
        if not origin.up:
            raise Fault("connect", f"cannot connect to 127.0.0.1:{origin.port}: Connection refused")
        sent = {name.lower(): value for name, value in headers.items()} | ({"connection": "close"} if fresh else {})
        connection = origin.idle_connections.pop() if origin.idle_connections and not fresh else next(self._connections)
        request = Request(
            "HEAD" if outgoing.head_only else "GET", url.removeprefix(origin.base), sent, connection, origin, now()
        )
        origin.requests.append(request)
        response = _Response(origin, request)
        try:
            await response.begin()
        except BaseException:
            response.close()
            raise
        return response


class _Response:
    def __init__(self, origin, request):
        self._origin, self._request, self._reply = origin, request, origin.faulty_reply(request)
        self._at, self._promised, self._open = 0, -1, True
        origin.active += 1
        origin.most_active = max(origin.most_active, origin.active)

    async def begin(self):
        reply, size = self._reply, len(self._reply.body)
        await asyncio.sleep(self._origin.latency + reply.delay)
        self._request.status = self.status = reply.status
        if reply.raw:
            raise Fault("malformed", "a reply that is not valid HTTP")
        if reply.raw is not None:
            if reply.then == "stall":
                await _forever()
            raise Fault("disconnected", "the connection broke: closed by the origin")
        given = ({"Transfer-Encoding": "chunked"} if reply.chunked else {"Content-Length": size}) | reply.headers
        self.headers = CIMultiDict((name, str(value)) for name, value in given.items() if value is not None)
        if reply.pace_head:
            await asyncio.sleep(len(str(given)) / reply.pace[0] * reply.pace[1])
        self._promised = size if reply.chunked else int(self.headers.get("Content-Length", -1))
        self._promised = 0 if self._request.method == "HEAD" else self._promised
        self._end = min(size, size if reply.cut_at is None else reply.cut_at)
        self._end = self._end if self._promised < 0 else min(self._end, self._promised)

    async def receive(self, most=-1):
        reply, (step, pause) = self._reply, self._reply.pace or (_PIECE, 0)
        if self._at < self._end:
            await asyncio.sleep(pause if self._at and not self._at % step else 0)
            if not self._origin.up:
                raise Fault("truncated", "the body was cut short")
            end = min(self._at - self._at % step + step, self._end, self._at + most if most > 0 else self._end)
            data, self._at = bytes(reply.body[self._at : end]), end
            self._request.sent = end
            return data
        if self._at != self._promised and reply.then in ("stall", "keep"):
            await _forever()
        if self._at < self._promised:
            raise Fault("truncated", "the body was cut short")
        return b""

    def close(self):
        if self._open and self._at == self._promised and "connection" not in self._request.headers:
            self._origin.idle_connections.append(self._request.connection)
        self._origin.active -= self._open
        self._open = False
