"""A node's real HTTP server, and the real HTTP client, joined in memory."""

import asyncio

from rangefetch.origin.faults import Fault
from rangefetch.origin.http import connection
from rangefetch.origin.http.client import HttpClient
from rangefetch.origin.http.dialer import Route, Server
from rangefetch.server.access import ListenerInfo
from rangefetch.server.app import App
from rangefetch.server.connections import Connection, Listener
from rangefetch.server.shortcut import Shortcut

_SCRATCH = memoryview(bytearray(256 * 1024))


class _End(asyncio.Transport):
    """One end of a connection. Its buffers are unbounded."""

    def __init__(self, protocol, server):
        super().__init__()
        self.protocol, self.peer = protocol, None
        self._server, self._closing = server, False
        self._loop = asyncio.get_running_loop()

    def write(self, data):
        if not self._closing and not self._server.silent:
            self._loop.call_soon(self.peer.deliver, bytes(data))

    def deliver(self, data):
        if self._closing:
            return
        if not isinstance(self.protocol, asyncio.BufferedProtocol):
            return self.protocol.data_received(data)
        rest = memoryview(data)
        while rest:
            buffer = self.protocol.get_buffer(-1)
            count = min(len(buffer), len(rest))
            buffer[:count], rest = rest[:count], rest[count:]
            self.protocol.buffer_updated(count)

    def close(self):
        if not self._closing:
            self._closing = True
            self._loop.call_soon(self.protocol.connection_lost, None)
            self._loop.call_soon(self.peer.close)

    abort = close

    def is_closing(self):
        return self._closing

    def pause_reading(self):
        pass

    resume_reading = pause_reading


class DaemonServer:
    """An address at which one node after another may listen."""

    def __init__(self, port):
        self.port, self.base = port, f"http://127.0.0.1:{port}"
        self.silent = False
        """Whether all that is sent, either way, is lost."""
        self.app = self._listener = None

    def start(self, core):
        self.app = App(core, [], [], reload=None, peers=None)
        self._listener = Listener("unix", None, ListenerInfo("socket"), {"trusted": Shortcut(core, True)})

    def break_connections(self):
        for transport in list(self.app.connections.open):
            transport.abort()

    def stop(self):
        self._listener = None
        self.break_connections()

    def client(self):
        return HttpClient(self)

    def route(self, origin, proxied, ca_bundle):
        return Route(Server.of(origin, {"http": 80}), None)

    async def connect(self, route):
        await asyncio.sleep(0.0002)
        if self._listener is None:
            raise Fault("connect", f"cannot connect to 127.0.0.1:{self.port}: Connection refused")
        near = _End(connection.Connection(_SCRATCH), self)
        far = _End(Connection(self.app.connections, self._listener, "trusted", None, b""), self)
        near.peer, far.peer = far, near
        for end in (near, far):
            end.protocol.connection_made(end)
        return near.protocol
