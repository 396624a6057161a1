"""A node's real HTTP server, and the real HTTP client, joined in memory."""

import asyncio

from rangefetch.origin.faults import Fault
from rangefetch.origin.http import connection
from rangefetch.origin.http.client import HttpClient
from rangefetch.origin.http.dialer import Route, Server
from rangefetch.server.access import ListenerInfo
from rangefetch.server.app import App
from rangefetch.server.connections import Connection, Listener
from rangefetch.server.moving import History
from rangefetch.server.shortcut import Shortcut
from rangefetch.shards.siblings import Descriptor

_SCRATCH = memoryview(bytearray(256 * 1024))


class _End(asyncio.Transport):
    """One end of a connection. Its buffers are unbounded."""

    def __init__(self, protocol, server):
        super().__init__()
        self.protocol, self.peer, self._successor = protocol, None, None
        self._server, self._closing = server, False
        self._loop = asyncio.get_running_loop()

    def write(self, data):
        if not self._closing and not self._server.silent:
            self._loop.call_soon(self.peer.deliver, bytes(data))

    def get_write_buffer_size(self):
        return 0

    def deliver(self, data):
        if self._successor is not None:
            return self._successor.deliver(data)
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
            self._loop.call_soon(self.peer.hang_up)

    abort = close

    def hang_up(self):
        self._successor.hang_up() if self._successor is not None else self.close()

    def take(self):
        """As `moving.take_socket`: this end closes, and the connection stays open in the one that is returned."""
        self._closing, self._successor = True, _End(asyncio.Protocol(), self._server)
        self._successor.peer, self.peer.peer = self.peer, self._successor
        self._loop.call_soon(self.protocol.connection_lost, None)
        return self._successor

    def is_closing(self):
        return self._closing

    def pause_reading(self):
        pass

    resume_reading = pause_reading


class _Door:
    """A process's server. It does the one step of a move for which a real one passes a descriptor."""

    def __init__(self, core, moving):
        self.app, self._siblings, self._moving = App(core, [], [], peers=None), core.siblings, moving
        self.listener = Listener("unix", None, ListenerInfo("socket"), {"trusted": Shortcut(core, True)})
        self.connections = self.app.connections
        self.connections.move = self._move
        core.siblings.provide(self)

    def take(self, end, history=None):
        end.protocol = Connection(self.connections, self.listener, "trusted", None, b"")
        (end.protocol.continuing(history) if history else end.protocol).connection_made(end)
        self.connections._count()

    def _move(self, connection, number, request):
        self.connections.flush()
        if not connection.transport.is_closing():
            facts, passed = (connection.resumes, connection.mismatch, connection.moves + 1), Descriptor(-1)
            self._moving[passed] = connection.transport.take()
            history = History(connection.listener.peer, connection.caller, request, *facts)
            self._siblings.tell(number, _Door.adopt, passed, history)

    def adopt(self, passed, history):
        if (end := self._moving.pop(passed, None)) and not end.is_closing():
            self.take(end, history)

    def break_connections(self):
        for transport in list(self.connections.open):
            transport.abort()


class DaemonServer:
    """An address at which one node after another may listen."""

    def __init__(self, port):
        self.port, self.base = port, f"http://127.0.0.1:{port}"
        self.silent = False
        """Whether all that is sent, either way, is lost."""
        self.app = self._listener = None
        """With several shards, these are the coordinator's."""
        self.doors, self._moving = {}, {}

    def start(self, *cores):
        self.doors = {}
        for core in cores:
            self.add(core)

    def add(self, core):
        door = self.doors[core.siblings.place.number] = _Door(core, self._moving)
        if core.siblings.place.is_coordinator:
            self.app, self._listener = door.app, door.listener

    def break_connections(self):
        for door in self.doors.values():
            door.break_connections()
        while self._moving:
            self._moving.popitem()[1].abort()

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
        if (door := self.doors.get(self.app.connections.dealer.next() if len(self.doors) > 1 else 0)) is None:
            raise Fault("connect", f"cannot connect to 127.0.0.1:{self.port}: no shard is ready")
        near, far = _End(connection.Connection(_SCRATCH), self), _End(None, self)
        near.peer, far.peer = far, near
        near.protocol.connection_made(near)
        door.take(far)
        return near.protocol
