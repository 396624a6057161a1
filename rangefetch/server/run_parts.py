"""Each process's side of the runs: serving their listeners, and counting what their readers cause."""

import contextlib
import os
import socket
from dataclasses import dataclass
from typing import get_args

from rangefetch.engine.run_versions import RunVersions
from rangefetch.errors import printable
from rangefetch.protocol.runs import RunOrder, RunUpdate
from rangefetch.server.access import ListenerInfo, Peer
from rangefetch.server.connections import Connections, Listener
from rangefetch.server.core import Core
from rangefetch.server.listeners import address_of, skip_pacing
from rangefetch.server.peers import Peers
from rangefetch.server.run import Run, RunData
from rangefetch.server.run_readers import RunReaders
from rangefetch.server.shortcut import Shortcut
from rangefetch.server.waits import WaitReports
from rangefetch.shards.siblings import Descriptor
from rangefetch.stats import Account, Caller
from rangefetch.tasks import on_thread


@dataclass
class _Part:
    run: Run
    readers: RunReaders
    listeners: list[Listener]
    cleanup: contextlib.ExitStack


@dataclass
class RunParts:
    """A run is known by the time at which it began."""

    _core: Core
    _connections: Connections
    _peers: Peers
    _waits: WaitReports

    def __post_init__(self) -> None:
        self._parts: dict[float, _Part] = {}
        self._core.siblings.account_of = self._account_of

    def _account_of(self, began: float, pid: int | None) -> Account | None:
        return part.readers.account_of(pid) if (part := self._parts.get(began)) else None

    async def begin(self, order: RunOrder, given: dict[str, Descriptor], by: Caller) -> None:
        """Connections that other processes hand over are served from now on."""
        lock_rows = os.dup(given["lock"].number) if "lock" in given else None
        versions = RunVersions(order["began"], os.dup(given["versions"].number), lock_rows)
        await on_thread(versions.catch_up)
        self.end(order["began"])
        data, is_ours = RunData(order, self._core.resolver), by.uid in (None, os.geteuid())
        run = Run(printable(order["name"], 60), data, versions, order["secret"], is_ours, order["listings"])
        readers = RunReaders(versions.began, by.pid, self._peers.owners)
        part = self._parts[versions.began] = _Part(run, readers, [], contextlib.ExitStack())
        for kind in given.keys() & {"socket", "tcp"}:
            bound = part.cleanup.enter_context(socket.socket(fileno=os.dup(given[kind].number)))
            info, peers = ListenerInfo("socket", True, "owner", run), None
            if kind == "tcp":
                info, run.url = ListenerInfo("tcp", True, "unidentified", run), f"http://{address_of(bound)}"
                peers = self._peers.with_owner(by.uid) if self._peers.can_identify(bound) else None
                run.needs_secret = peers is None
                skip_pacing(bound)
                part.cleanup.callback(self._core.resolver.add_own_address(f"{run.url}/"))
            shortcuts = {peer: Shortcut(self._core, kind == "socket") for peer in get_args(Peer)}
            listener = Listener((versions.began, kind), bound, info, shortcuts, None, peers, readers.account_for)
            self._connections.know(listener)
            part.listeners.append(listener)
            part.cleanup.callback(self._connections.end, listener)

    def accept(self, began: float) -> None:
        """Every process has begun."""
        for listener in self._parts[began].listeners if began in self._parts else ():
            self._connections.serve(listener)

    async def update(self, began: float) -> RunUpdate:
        if (part := self._parts.get(began)) is None:
            return RunUpdate(readers=[], examples={}, waits=[], released=False)
        waits, readers = await self._waits.of_run(part.run.versions), part.readers.take_updates(self._core.clock.now())
        return RunUpdate(readers=readers, examples=part.run.examples, waits=waits, released=False)

    def end(self, began: float) -> None:
        if part := self._parts.pop(began, None):
            part.cleanup.close()
