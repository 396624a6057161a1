"""The runs that this daemon serves: taking over each one's listeners, and reporting to it. See `protocol/runs.py`."""

import asyncio
import contextlib
import json
import os
import socket
from collections import Counter
from dataclasses import dataclass
from typing import NoReturn, get_args

from rangefetch.engine.run_versions import RunVersions
from rangefetch.errors import Invalid, printable
from rangefetch.forbidden import Forbidden
from rangefetch.protocol.runs import MAX_ORDER, RunOrder, RunUpdate
from rangefetch.server.access import ListenerInfo, Peer
from rangefetch.server.call import Call
from rangefetch.server.connections import Connections, Listener
from rangefetch.server.core import Core
from rangefetch.server.listeners import address_of, skip_pacing
from rangefetch.server.peers import Peers
from rangefetch.server.run import Run, RunData
from rangefetch.server.run_readers import RunReaders
from rangefetch.server.shortcut import Shortcut
from rangefetch.server.waits import WaitReports
from rangefetch.stats import Caller
from rangefetch.tasks import on_thread

_UPDATE_EVERY = 0.5
_DESCRIPTORS_WITHIN = 30.0


@dataclass(eq=False)
class _Link:
    run: Run
    readers: RunReaders
    writer: asyncio.StreamWriter
    totals: Counter[str]


@dataclass
class Runs:
    _core: Core
    _connections: Connections
    _peers: Peers
    _waits: WaitReports

    def __post_init__(self) -> None:
        self._links: set[_Link] = set()

    async def register(self, call: Call) -> NoReturn:
        if call.listener.kind != "socket" or (transport := call.request.transport) is None:
            raise Forbidden("a run needs the daemon's Unix socket", "control")
        order = await call.parse(RunOrder, MAX_ORDER)
        if not {"socket", "versions"} <= set(order["descriptors"]):
            raise Invalid("a run must bring its socket and its record of versions")
        try:
            data = RunData(order, self._core.resolver)
        except ValueError as error:
            raise Invalid(f"the run's data: {error}") from None
        link = socket.socket(fileno=os.dup(transport.get_extra_info("socket").fileno()))
        transport.abort()
        self._core.tasks.spawn("run", self._serve(link, order, data, call.caller), expected=(OSError,))
        raise ConnectionAbortedError

    async def hand_over(self) -> None:
        """Tell each run that it needs the next daemon."""
        for link in list(self._links):
            await self._update(link)

    async def _serve(self, link: socket.socket, order: RunOrder, data: RunData, caller: Caller) -> None:
        with contextlib.ExitStack() as cleanup:
            given = await _receive(cleanup.enter_context(link), order["descriptors"])
            bound = {
                kind: cleanup.enter_context(socket.socket(fileno=given[kind]))
                for kind in given.keys() & {"socket", "tcp"}
            }
            versions = RunVersions(order["began"], given["versions"], given.get("lock"))
            await on_thread(versions.catch_up)
            is_ours = caller.uid in (None, os.geteuid())
            run = Run(printable(order["name"], 60), data, versions, order["secret"], is_ours, order["listings"])
            readers = RunReaders(versions.began, caller.pid, self._peers.owners)
            incoming, writer = await asyncio.open_unix_connection(sock=link.dup())
            cleanup.callback(writer.close)
            self._links.add(
                served := _Link(run, readers, writer, self._core.stats.runs.setdefault(run.name, Counter()))
            )
            cleanup.callback(self._core.stats.runs.pop, run.name, None)
            cleanup.callback(self._links.remove, served)
            self._listen(bound, run, readers, caller, cleanup)
            try:
                while not incoming.at_eof():
                    if not writer.transport.get_write_buffer_size():  # A run that is stopped reads nothing.
                        await self._update(served)
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_UPDATE_EVERY):
                            await incoming.read(1)
            finally:
                await self._update(served)

    def _listen(
        self, bound: dict[str, socket.socket], run: Run, readers: RunReaders, by: Caller, cleanup: contextlib.ExitStack
    ) -> None:
        for kind, one in bound.items():
            info, peers = ListenerInfo("socket", True, "owner", run), None
            if kind == "tcp":
                info, run.url = ListenerInfo("tcp", True, "unidentified", run), f"http://{address_of(one)}"
                peers = self._peers.with_owner(by.uid) if self._peers.can_identify(one) else None
                run.needs_secret = peers is None
                skip_pacing(one)
                cleanup.callback(self._core.resolver.add_own_address(f"{run.url}/"))
            shortcuts = {peer: Shortcut(self._core, kind == "socket") for peer in get_args(Peer)}
            self._connections.serve(listener := Listener(one, info, shortcuts, None, peers, readers.account_for))
            cleanup.callback(self._connections.end, listener)

    async def _update(self, link: _Link) -> None:
        waits = await self._waits.of_run(link.run.versions)
        readers = link.readers.take_updates(self._core.clock.now())
        for reader in readers:
            link.totals.update(reader["counts"])
        released = self._connections.handed_over
        update = RunUpdate(readers=readers, examples=link.run.examples, waits=waits, released=released)
        if not link.writer.is_closing():
            link.writer.write(json.dumps(update).encode() + b"\n")


async def _receive(link: socket.socket, names: list[str]) -> dict[str, int]:
    """Ask for the descriptors, and return them by name."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    link.setblocking(False)
    link.send(b"HTTP/1.1 101 Switching Protocols\r\n\r\n")
    loop.add_reader(link.fileno(), readable.set)
    try:
        await asyncio.wait_for(readable.wait(), _DESCRIPTORS_WITHIN)
    finally:
        loop.remove_reader(link.fileno())
    descriptors = socket.recv_fds(link, 1, len(names))[1]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if len(descriptors) != len(set(names)):
        for descriptor in descriptors:
            os.close(descriptor)
        raise ConnectionError
    return dict(zip(names, descriptors, strict=True))
