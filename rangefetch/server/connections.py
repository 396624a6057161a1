"""Accepting connections, no more than there are descriptors for, and ending them without losing a request."""

import asyncio
import contextlib
import contextvars
import logging
import resource
import socket
import ssl
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import cast

from rangefetch.engine.fetch import Fetch
from rangefetch.errors import Error
from rangefetch.server.access import ListenerInfo, Peer
from rangefetch.server.callers import caller_of
from rangefetch.server.peers import Peers
from rangefetch.server.shortcut import Read, Reply, Shortcut
from rangefetch.stats import ACCOUNT, Account, Caller

log = logging.getLogger(__name__)

AccountFor = Callable[[socket.socket], Account]

MAX_CONNECTIONS = 4096
_BURST = 16
_ACCEPTS = 128
_PEEK = 4096
_IDLE = 1.0  # When room is needed, a connection that has been idle for this long is closed.
_IDLE_AT_HANDOVER = 60.0  # A reader may not notice that its idle connection was closed. A reply tells it instead.


@dataclass
class Listener:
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
        self.listener = ListenerInfo(listener.info.kind, listener.info.loopback, peer, listener.info.run)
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

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._owner.open[self.transport] = self
        if self._unsent:
            self.transport.write(self._unsent)
            self._unsent = b""

    def data_received(self, data: bytes) -> None:
        self.active_at = time.monotonic()
        if self._reading is not None:  # Replies must keep their order, so aiohttp gets both requests.
            data = (self.head or b"") + data
            self._stop_reading()
        alone = not (self._delegating or self.mismatch) and _is_lone_request(data)
        shortcut = self.shortcut
        if not alone or self._paused or self._owner.closing or (read := shortcut.recognise(data)) is None:
            self._delegate(data, alone)
        elif reply := shortcut.answer(read):
            self._owner.send(self.transport, reply)
        else:
            self.head, self._read = data, read
            self.requests += 1
            self._reading = shortcut.answer_soon(read, self.caller, self._fetched) or self._read_by_task(0.0)

    def _read_by_task(self, waiting_since: float) -> asyncio.Task[bytes | None]:
        work = self.shortcut.answer_later(self._read, self.caller, waiting_since)
        return self.shortcut.tasks.spawn("fetch", work, expected=(Error,), ended=self._read_ended)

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
    def __init__(self, handler: Callable[[], asyncio.Protocol]) -> None:
        self.handler = handler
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

    def serve(self, listener: Listener) -> None:
        listener.socket.setblocking(False)
        self._listeners.append(listener)
        if not self.closing:
            self._loop.add_reader(listener.socket.fileno(), self._accept, listener)

    def end(self, listener: Listener) -> None:
        """Its run has ended."""
        self._listeners = [one for one in self._listeners if one is not listener]
        self._loop.remove_reader(listener.socket.fileno())
        for connection in [one for one in self.open.values() if one.listener.run is listener.info.run]:
            connection.transport.abort()

    def configure(self, tls: ssl.SSLContext | None) -> None:
        """The settings have changed. Open connections keep their certificate, but not their approvals."""
        for listener in self._listeners:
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
        room = self._limit - len(self.open) - len(self._arriving)
        if room <= 0:
            return self._pause_accepting(f"{self._limit} connections are open")
        for _ in range(min(room, _ACCEPTS)):
            try:
                accepted, _ = listener.socket.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                return self._pause_accepting(str(error.strerror))
            uid = listener.peers.owners.of_peer(accepted) if listener.peers else None
            peer = listener.peers.standing_now(uid) if listener.peers else listener.info.peer
            context, unsent = contextvars.Context(), b""
            if listener.account_for is not None:
                context.run(ACCOUNT.set, listener.account_for(accepted))
            if peer and not listener.tls:
                unsent = context.run(_answer_at_once, accepted, listener.shortcuts[peer])
            task = self._loop.create_task(self._connect(listener, accepted, uid, unsent), context=context)
            self._arriving.add(task)
            task.add_done_callback(self._arriving.discard)

    async def _connect(self, listener: Listener, accepted: socket.socket, uid: int | None, unsent: bytes) -> None:
        peer = await listener.peers.standing(uid) if listener.peers else listener.info.peer
        try:
            await self._loop.connect_accepted_socket(
                lambda: Connection(self, listener, peer, uid, unsent), accepted, ssl=listener.tls
            )
        except OSError:
            accepted.close()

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

    def hand_over(self) -> None:
        """Leave new connections, and the readers that can resume, to the next daemon."""
        self._stopping = self.handed_over = True
        self._stop_accepting()
        for connection in [connection for connection in self.open.values() if connection.resumes]:
            connection.transport.abort()

    async def finish(self, unless: asyncio.Event) -> None:
        """Wait for the last connection to end, however long its reader takes."""
        while (self.open or self._arriving) and not unless.is_set():
            self._close_idle(_IDLE_AT_HANDOVER)
            await asyncio.sleep(0.1)

    async def drain(self, grace: float) -> None:
        """Stop accepting, and give the requests under way `grace` seconds."""
        self._stopping, until = True, time.monotonic() + grace
        self._stop_accepting()
        while (self.open or self._arriving) and time.monotonic() < until:
            self._close_idle()
            await asyncio.sleep(0.02)
        for connection in list(self.open.values()):
            with contextlib.suppress(RuntimeError):
                connection.transport.abort()
