"""Accepting connections, no more than there are descriptors for, and ending them without losing a request."""

import asyncio
import contextlib
import contextvars
import logging
import math
import resource
import socket
import ssl
import time
from collections.abc import Callable, Coroutine, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

from rangefetch.clock import Clock
from rangefetch.engine.fetch import Fetch
from rangefetch.errors import Error
from rangefetch.server import moving
from rangefetch.server.access import ListenerInfo, Peer
from rangefetch.server.callers import caller_of
from rangefetch.server.moving import Arrival, Dealer, History
from rangefetch.server.peers import Peers
from rangefetch.server.shortcut import Read, Reply, Shortcut
from rangefetch.shards.siblings import Descriptor, Elsewhere, Siblings
from rangefetch.shared_table import CONNECTIONS
from rangefetch.stats import ACCOUNT, Account, Caller

log = logging.getLogger(__name__)

AccountFor = Callable[[socket.socket], Account]

MAX_CONNECTIONS = 4096
_BURST = 16
_ACCEPTS = 128
_PEEK = 4096
_ACCEPTORS = 4  # Each new connection wakes every shard that listens. These deal them out to the others.
_SETTLED_FOR = 1.0  # A connection is not moved for balance more often.
_IDLE = 1.0  # When room is needed, a connection that has been idle for this long is closed.
_IDLE_AT_HANDOVER = 60.0  # A reader may not notice that its idle connection was closed. A reply tells it instead.


@dataclass(eq=False)
class Listener:
    name: Hashable
    """The same in every process."""
    socket: socket.socket
    info: ListenerInfo
    shortcuts: Mapping[Peer, Shortcut]
    """What was approved for one kind of peer is not approved for another."""
    tls: ssl.SSLContext | None = None
    peers: Peers | None = None
    """For a loopback listener whose peers can be identified. Otherwise they are all as `info` says."""
    account_for: AccountFor | None = None
    """For a run's listener."""


def _is_lone_request(data: bytes) -> bool:
    return data.startswith((b"GET ", b"HEAD ")) and data.find(b"\r\n\r\n") == len(data) - 4


def _answer_at_once(accepted: socket.socket, shortcut: Shortcut) -> bytes:
    """Answer before the transport exists, for readers that connect for every read. Returns the unsent rest."""
    with contextlib.suppress(OSError):
        data = accepted.recv(_PEEK, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        if _is_lone_request(data) and (read := shortcut.recognise(data)) and (reply := shortcut.answer(read)):
            accepted.recv(len(data))
            with contextlib.suppress(OSError):
                reply = reply[accepted.send(reply, socket.MSG_DONTWAIT) :]
            return reply
    return b""


class Connection(asyncio.Protocol):
    """Offers each request to the shortcut, and hands the others to aiohttp."""

    transport: asyncio.Transport
    _read: Read

    def __init__(self, owner: "Connections", listener: Listener, peer: Peer, uid: int | None, unsent: bytes) -> None:
        self.listener, self.listener_name = replace(listener.info, peer=peer), listener.name
        self.moves = 0
        """How often the request under way has been handed to another process."""
        self.shortcut = listener.shortcuts[peer]
        self.head: bytes | None = None
        """The request that aiohttp is answering, if it came in one piece with nothing behind it."""
        self.failure: Error | None = None
        """How the shortcut's read of that request failed, so that it is not waited for twice."""
        self.requests = 0
        self.resumes = False
        """Whether it is a Client's or a command's. Those go on by themselves with the next daemon."""
        self.mismatch = ""
        """Why its requests are refused, after a greeting in another protocol."""
        self.active_at = time.monotonic()
        self._settled_until = self.active_at + _SETTLED_FOR if owner.has_siblings else math.inf
        self._brought = b""
        self._owner = owner
        self._uid = uid
        self._unsent = unsent
        self._handler: asyncio.Protocol | None = None
        self._delegating = False
        self._given = 0.0
        """The bytes that aiohttp has been given, and has not answered."""
        self._paused = False
        self._reading: Fetch | asyncio.Task[bytes | None] | None = None
        """What the shortcut's reply to `_read` is waiting for."""

    @cached_property
    def caller(self) -> Caller:
        return caller_of(self.transport, self._uid)

    def continuing(self, history: History) -> "Connection":
        self.caller, self._brought, self.moves = history.caller, history.request, history.moves
        self.resumes, self.mismatch = history.resumes, history.mismatch
        return self

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._owner.open[self.transport] = self
        if self._unsent:
            self.transport.write(self._unsent)
            self._unsent = b""
        if self._brought:
            brought, self._brought, moves = self._brought, b"", self.moves
            self.data_received(brought)
            self.moves = moves

    def data_received(self, data: bytes) -> None:
        self.active_at, self.moves = time.monotonic(), 0
        if self._reading is not None:  # Replies must keep their order, so aiohttp gets both requests.
            data = (self.head or b"") + data
            self._stop_reading()
        alone = not (self._delegating or self.mismatch) and _is_lone_request(data)
        shortcut = self.shortcut
        if self.active_at > self._settled_until and alone and not self.resumes:
            self._settled_until = self.active_at + _SETTLED_FOR
            if (shard := self._owner.dealer.relief()) is not None:
                return self._owner.move(self, shard, data)
        if not alone or self._paused or self._owner.closing or (read := shortcut.recognise(data)) is None:
            self._delegate(data, alone)
        elif reply := shortcut.answer(read):
            self._owner.send(self.transport, reply)
        else:
            self.head, self._read = data, read
            self.requests += 1
            try:
                self._reading = shortcut.answer_soon(read, self.caller, self._fetched) or self._read_by_task(0.0)
            except Elsewhere as owner:
                self._owner.move(self, owner.number, data)

    def _read_by_task(self, waiting_since: float) -> asyncio.Task[bytes | None]:
        work = self.shortcut.answer_later(self._read, self.caller, waiting_since)
        return self.shortcut.tasks.spawn("fetch", work, expected=(Error, Elsewhere), ended=self._read_ended)

    def _fetched(self, reply: Reply | None) -> None:
        assert isinstance(self._reading, Fetch)
        if reply is None:
            self._reading = self._read_by_task(self._reading.began)
        else:
            self._reading = self.head = None
            self.requests, self.active_at = self.requests - 1, time.monotonic()
            self._owner.send(self.transport, *reply)

    def _read_ended(self) -> None:
        if not isinstance(task := self._reading, asyncio.Task) or not task.done():
            return
        head, self.active_at = self.head or b"", time.monotonic()
        self._stop_reading()
        error = None if task.cancelled() else task.exception()
        if task.cancelled() or self.transport.is_closing():
            self.transport.abort()
        elif error is None and (reply := task.result()):
            self._owner.send(self.transport, reply)
        elif isinstance(error, Elsewhere):
            self._owner.move(self, error.number, head)
        else:
            self.failure = error if isinstance(error, Error) else None
            self._delegate(head, True)

    def _stop_reading(self) -> None:
        if self._reading is not None:
            if isinstance(self._reading, Fetch):
                self._reading.dismiss_first_reader(call=False)
            else:
                self._reading.cancel()
            self._reading = self.head = None
            self.requests -= 1

    def _delegate(self, data: bytes, alone: bool) -> None:
        self.head, self._delegating = data if alone else None, True
        self._given += len(data)
        if self._handler is None:
            self._handler = self._owner.handler()
            self._handler.connection_made(self.transport)
            if self._paused:
                self._handler.pause_writing()
        self._handler.data_received(data)

    def eof_received(self) -> None:
        self._owner.flush()

    def has_only(self, length: float) -> bool:
        """Whether aiohttp has been given no more than a request of about so many bytes."""
        return self.head is not None or self._given <= length

    def leave_to(self, splice: asyncio.Protocol) -> None:
        """Its TLS stays here, but another process answers its requests."""
        earlier, self._handler = self._handler, splice
        self._stop_reading()
        self._delegating, self._given, self.requests = True, math.inf, self.requests + 1
        if earlier is not None:
            earlier.transport = None  # type: ignore[attr-defined]  # Or aiohttp would close it.
            earlier.connection_lost(None)

    def answered(self, length: float, had_body: bool) -> None:
        """aiohttp has answered a request of about so many bytes. If it was given no more, the shortcut may go on."""
        self._given = 0 if self.head is not None and not had_body else self._given - length
        self._delegating = self._given != 0
        self.head, self.failure, self.active_at = None, None, time.monotonic()

    def pause_writing(self) -> None:
        self._paused = True
        if self._handler is not None:
            self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._paused, self.active_at = False, time.monotonic()
        if self._handler is not None:
            self._handler.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._owner.remove(self)
        self._stop_reading()
        if self._handler is not None:
            self._handler.connection_lost(exc)


class Connections:
    def __init__(self, handler: Callable[[], asyncio.Protocol], siblings: Siblings, clock: Clock) -> None:
        self.handler, self.dealer = handler, Dealer(siblings.table, clock)
        self.has_siblings = siblings.place.shards > 1
        self._siblings, self._table = siblings, siblings.table
        self._known: dict[Hashable, Listener] = {}
        siblings.provide(self)
        self.open: dict[asyncio.BaseTransport, Connection] = {}
        self.closing = False
        """Whether connections should end after their current request: the daemon is full, or stopping."""
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._limit = min(max(descriptors // 2 - 8, 4), MAX_CONNECTIONS)
        self._listeners: list[Listener] = []
        self._arriving: set[asyncio.Task[None]] = set()
        self._outgoing: list[tuple[asyncio.Transport, tuple[bytes | memoryview, ...]]] = []
        self._stopping = False
        self.handed_over = False
        self._loop = asyncio.get_running_loop()

    def know(self, listener: Listener) -> None:
        """Other processes may hand over its connections."""
        self._known[listener.name] = listener

    def serve(self, listener: Listener) -> None:
        self.know(listener)
        place = self._siblings.place
        accepts = (
            place.is_coordinator if listener.info.kind == "metrics" else place.number < min(place.shards, _ACCEPTORS)
        )
        if not accepts or self._stopping or listener in self._listeners:
            return
        listener.socket.setblocking(False)
        self._listeners.append(listener)
        if not self.closing:
            self._loop.add_reader(listener.socket.fileno(), self._accept, listener)

    def end(self, listener: Listener) -> None:
        """Its run has ended."""
        self._listeners = [one for one in self._listeners if one is not listener]
        del self._known[listener.name]
        self._loop.remove_reader(listener.socket.fileno())
        for connection in [one for one in self.open.values() if one.listener.run is listener.info.run]:
            connection.transport.abort()

    def configure(self, tls: ssl.SSLContext | None) -> None:
        """The settings have changed. Open connections keep their certificate, but not their approvals."""
        for listener in self._known.values():
            for shortcut in listener.shortcuts.values():
                shortcut.forget()
            listener.tls = listener.tls and (tls or listener.tls)

    def send(self, transport: asyncio.Transport, *reply: bytes | memoryview) -> None:
        """Replies leave together after this turn of the loop. Waking a reader for each costs more than making it."""
        if not self._outgoing:
            self._loop.call_soon(self.flush)
        self._outgoing.append((transport, reply))
        if len(self._outgoing) >= _BURST:
            self.flush()

    def flush(self) -> None:
        outgoing, self._outgoing = self._outgoing, []
        for transport, reply in outgoing:
            if not transport.is_closing():
                if len(reply) == 1:
                    transport.write(reply[0])
                else:
                    transport.writelines(reply)

    def _accept(self, listener: Listener) -> None:
        """Takes many at a time: a busy turn of the loop is long, and else each new connection would wait one more."""
        room = self._limit - self._count()
        room = min(room, int(self._limit * self._siblings.place.shards - self._table.total(CONNECTIONS)))
        if room <= 0:
            return self._pause_accepting(f"{self._limit} connections are open")
        for _ in range(min(room, _ACCEPTS)):
            try:
                accepted, _ = listener.socket.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                return self._pause_accepting(str(error.strerror))
            shard = self.dealer.next() if self.has_siblings and listener.info.kind != "metrics" else None
            if shard in (None, self._siblings.place.number):
                self._take(listener, accepted)
            else:
                assert shard is not None
                self._siblings.tell(shard, Connections.adopt, Arrival(listener.name, Descriptor(accepted.detach())))

    def _take(self, listener: Listener, accepted: socket.socket) -> None:
        """The peer's user is looked up first: the shortcut needs it, and a peer that has closed looks like root."""
        uid = listener.peers.owners.of_peer(accepted) if listener.peers else None
        peer = listener.peers.standing_now(uid) if listener.peers else listener.info.peer
        context, unsent = contextvars.Context(), b""
        if listener.account_for is not None:
            context.run(ACCOUNT.set, listener.account_for(accepted))
        if peer and not listener.tls:
            unsent = context.run(_answer_at_once, accepted, listener.shortcuts[peer])
        self._count_during(self._connect(listener, accepted, uid, unsent), context)

    def _count_during(self, work: Coroutine[Any, Any, None], context: contextvars.Context | None = None) -> None:
        """A connection counts while it comes or goes."""
        self._arriving.add(task := self._loop.create_task(work, context=context))
        task.add_done_callback(self._arrived)
        self._count()

    def _arrived(self, task: asyncio.Task[None]) -> None:
        self._arriving.discard(task)
        self._count()

    def _count(self) -> int:
        self._table.set(CONNECTIONS, count := len(self.open) + len(self._arriving))
        return count

    async def _connect(self, listener: Listener, accepted: socket.socket, uid: int | None, unsent: bytes) -> None:
        peer = await listener.peers.standing(uid) if listener.peers else listener.info.peer
        await self._open(accepted, lambda: Connection(self, listener, peer, uid, unsent), listener.tls)

    async def _open(self, accepted: socket.socket, make: Callable[[], Connection], tls: ssl.SSLContext | None) -> None:
        try:
            await self._loop.connect_accepted_socket(make, accepted, ssl=tls)
        except OSError:
            accepted.close()

    def adopt(self, arrival: Arrival) -> None:
        """It is closed if its run has ended, or if it can go on with the next daemon."""
        listener, history = self._known.get(arrival.listener), arrival.history
        if listener is None or (history and history.resumes and self.handed_over):
            return
        arrived = socket.socket(fileno=arrival.socket.detach())
        if history is None:
            return self._take(listener, arrived)
        if listener.account_for and not ((account := ACCOUNT.get()) and account.tally.pid):
            ACCOUNT.set(listener.account_for(arrived))
        connection = Connection(self, listener, history.peer, None, b"").continuing(history)
        self._count_during(self._open(arrived, lambda: connection, None))

    def move(self, connection: Connection, number: int, request: bytes) -> None:
        """`moving.py` explains it."""
        peer, transport, moves = connection.listener.peer, connection.transport, connection.moves + 1
        history = History(peer, connection.caller, request, connection.resumes, connection.mismatch, moves)

        async def after_earlier_replies() -> None:
            transport.pause_reading()
            while transport.get_write_buffer_size() and not transport.is_closing():
                await asyncio.sleep(0.01)
            if is_secure:
                passed, splice = await moving.splice(transport)
                if transport.is_closing():
                    return splice.connection_lost(None)
                connection.leave_to(splice)
                transport.resume_reading()
                self._siblings.tell(number, Connections.adopt, Arrival(connection.listener_name, passed, history))
            else:
                at_once()

        def at_once() -> None:
            if not transport.is_closing():
                arrival = Arrival(connection.listener_name, moving.take_socket(transport), history)
                self._siblings.tell(number, Connections.adopt, arrival)

        self.flush()
        if (is_secure := transport.get_extra_info("sslcontext")) or transport.get_write_buffer_size():
            self._count_during(after_earlier_replies())
        else:
            at_once()

    def _pause_accepting(self, why: str) -> None:
        """New connections wait in the kernel's backlog while others finish."""
        log.warning("new connections have to wait: %s", why, extra={"event": "overload"})
        self._stop_accepting()
        self._close_idle()
        self._loop.call_later(0.02, self._resume)

    def _stop_accepting(self) -> None:
        if not self.closing:
            self.closing = True
            for listener in self._listeners:
                self._loop.remove_reader(listener.socket.fileno())

    def _resume(self) -> None:
        if not self._stopping:
            self.closing = False
            for listener in self._listeners:
                self._loop.add_reader(listener.socket.fileno(), self._accept, listener)

    def _close_idle(self, longer_than: float = _IDLE) -> None:
        for connection in list(self.open.values()):
            if not connection.requests and time.monotonic() - connection.active_at > longer_than:
                connection.transport.close()

    def remove(self, connection: Connection) -> None:
        self.open.pop(connection.transport, None)
        self._count()

    def hand_over(self) -> None:
        """Leave new connections, and the readers that can resume, to the next daemon."""
        self._stopping = self.handed_over = True
        self._stop_accepting()
        for connection in [connection for connection in self.open.values() if connection.resumes]:
            connection.transport.abort()

    async def finish(self) -> None:
        """Wait for the last connection of any process to end, however long its reader takes."""
        await self._wait_for_none(_IDLE_AT_HANDOVER, 0.1, math.inf)

    async def _wait_for_none(self, idle: float, step: float, until: float) -> None:
        quiet = 0  # A connection that is between two processes shows in neither for a moment.
        while (quiet := 0 if self._table.total(CONNECTIONS) else quiet + 1) <= 2 * self.has_siblings:
            if time.monotonic() >= until:
                return
            self._close_idle(idle)
            await asyncio.sleep(step)

    async def drain(self, grace: float) -> None:
        """Stop accepting, and give the requests under way `grace` seconds."""
        self._stopping = True
        self._stop_accepting()
        await self._wait_for_none(_IDLE, 0.02, time.monotonic() + grace)
        for connection in list(self.open.values()):
            with contextlib.suppress(RuntimeError):
                connection.transport.abort()
