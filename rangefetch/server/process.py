"""What each of the daemon's processes is made of, whether it is a shard, their coordinator, or both."""

import asyncio
import gc
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import get_args

from rangefetch import memory
from rangefetch.cache.disk import Disk
from rangefetch.clock import Clock, without_pauses
from rangefetch.config import Address, Settings
from rangefetch.descriptors import raise_limit
from rangefetch.origin.http.client import HttpClient
from rangefetch.origin.http.dialer import Dialer
from rangefetch.protocol.lock import LockedFile
from rangefetch.server.access import ListenerInfo, ListenerKind, Peer
from rangefetch.server.app import App
from rangefetch.server.connections import Listener
from rangefetch.server.core import Core
from rangefetch.server.listeners import Listeners, address_of
from rangefetch.server.peers import Peers
from rangefetch.server.reload import Loaded
from rangefetch.server.shortcut import Shortcut
from rangefetch.server.validation import listener_context, validate
from rangefetch.shards.siblings import Siblings
from rangefetch.shared_table import HEARTBEAT
from rangefetch.stats import Stats
from rangefetch.tasks import Tasks, on_thread

_SWITCH_INTERVAL = 0.0001  # How long a busy loop may keep the disk's threads from the GIL. Python's 5 ms starves them.
_BEAT = 0.5


@dataclass(frozen=True)
class Setup:
    """What the coordinator has decided for all."""

    settings: Settings
    group: int | None
    addresses: list[Address]
    listen: list[str]
    own_prefixes: tuple[str, ...]
    key: str
    """`peers.address_key` explains it."""
    identity: str
    lock: Sequence[LockedFile] = field(repr=False)


def tune() -> None:
    raise_limit()
    sys.setswitchinterval(_SWITCH_INTERVAL)
    memory.make_threads_small()


def unidentified(listeners: Listeners, peers: Peers) -> list[object]:
    """The loopback listeners on which this system cannot tell who connects."""
    on_loopback = [one for one in (listeners.tcp, listeners.tls) if one and address_of(one).is_loopback]
    return [one for one in on_loopback if not peers.can_identify(one)]


class Process:
    def __init__(
        self,
        setup: Setup,
        siblings: Siblings,
        stats: Stats,
        tasks: Tasks,
        listeners: Listeners,
        peers: Peers,
    ) -> None:
        settings, clock = setup.settings, without_pauses(Clock(), asyncio.get_running_loop())
        tls = listener_context(settings) if listeners.tls else None
        self.network = network = HttpClient(Dialer(settings.ca_file))
        given = os.environ, setup.group, setup.own_prefixes, setup.lock, setup.identity
        self.core = core = Core(settings, network, siblings, Disk(clock), clock, stats, tasks, *given)
        self.app = App(core, setup.addresses, setup.listen, peers, setup.key)
        self.has_opened = asyncio.Event()
        self._connections = self.app.connections
        kinds: tuple[ListenerKind, ...] = ("socket", "tcp", "tcp", "metrics")
        self._listeners, unknown = list[Listener](), unidentified(listeners, peers)
        for name, kind in zip(("unix", "tcp", "tls", "metrics"), kinds, strict=True):
            if (bound := getattr(listeners, name)) is not None:
                loopback = kind == "socket" or address_of(bound).is_loopback
                info = ListenerInfo(kind, loopback, _peer_unless_identified(kind, loopback), secure=name == "tls")
                shortcuts = {peer: Shortcut(core, kind == "socket") for peer in get_args(Peer)}
                identified = kind == "tcp" and loopback and bound not in unknown
                self._listeners.append(
                    Listener(name, bound, info, shortcuts, tls if info.secure else None, peers if identified else None)
                )
        siblings.provide(self)

    async def serve(self) -> None:
        if not self.has_opened.is_set():
            for listener in self._listeners:
                self._connections.serve(listener)
            gc.freeze()
            gc.set_threshold(20_000, 20, 100)  # A full collection over a large cache's ledger would stall every reader.
            self.core.siblings.open()
            self.has_opened.set()
            if not self.core.siblings.place.is_coordinator:
                self._beat()

    def _beat(self) -> None:
        self.core.siblings.table.set(HEARTBEAT, self.core.clock.elapsed())
        asyncio.get_running_loop().call_later(_BEAT, self._beat)

    def apply(self, loaded: Loaded) -> None:
        self.core.configure(loaded.settings)
        self.app.configure(loaded.settings, loaded.tls)
        self.network.use(loaded.dialer)

    async def configure(self, settings: Settings) -> None:
        """For a shard, once its coordinator has taken these settings."""
        tls, dialer = await on_thread(lambda: validate(settings))
        await self.core.resolver.prepare(settings.sources)
        self.apply(Loaded(settings, [], tls, dialer))

    def note_successor(self, shard: int) -> None:
        self.core.versions.forget_lent_by(shard)
        self.core.siblings.note_successor(shard)

    async def hand_over(self) -> None:
        self._connections.hand_over()
        if not self.core.siblings.place.is_coordinator:
            for listener in self._listeners:
                listener.socket.close()

    async def finish(self) -> None:
        await self._connections.finish()

    async def drain(self, grace: float) -> None:
        await self._connections.drain(grace)


def _peer_unless_identified(kind: ListenerKind, loopback: bool) -> Peer:
    """The socket's own permissions keep strangers out, and the metrics listener is for anybody."""
    return "trusted" if kind != "tcp" else "unidentified" if loopback else "stranger"
