"""A shard's process, in a daemon that has several. Its coordinator starts it, tells it what to do, and ends it."""

import asyncio
import logging
import mmap
import os
import pickle
import socket
from dataclasses import replace

import uvloop

from rangefetch.child import Parent
from rangefetch.config import Settings
from rangefetch.server import listeners, logs, process
from rangefetch.server.peers import Peers
from rangefetch.server.process import Process, Setup
from rangefetch.shards.crew import Berth
from rangefetch.shards.inboxes import Inboxes
from rangefetch.shards.siblings import Siblings
from rangefetch.shared_table import Place, SharedTable
from rangefetch.stats import Stats
from rangefetch.tasks import Tasks
from rangefetch.tcp_owners import TcpOwners

_MOST_UNSENT_LINES = 1000


class Shard:
    def __init__(self, berth: Berth) -> None:
        self._berth, self._loop = berth, asyncio.get_running_loop()
        self._inboxes = Inboxes(socket.socket(fileno=berth.inbox), [socket.socket(fileno=one) for one in berth.inboxes])
        self._tasks = Tasks(stats := Stats())
        table = SharedTable(Place(berth.number, berth.shards), mmap.mmap(berth.table, 0))
        self._siblings, self._stats = Siblings(table, self._tasks, self._inboxes.post, berth.turn), stats
        self._setup: asyncio.Future[tuple[bytes, Settings]] = self._loop.create_future()

    def take_setup(self, pickled: bytes, settings: Settings) -> None:
        """The first message. The next ones wait until the shard has been built."""
        self._inboxes.pause()
        self._setup.set_result((pickled, settings))

    async def run(self, parent: Parent) -> None:
        self._loop.add_reader(parent.fileno(), os._exit, 0)  # The coordinator has gone, or says stop.
        logs.configure_with(logs.Forwarded(lambda *line: self._loop.call_soon_threadsafe(self._log, *line)))
        self._siblings.provide(self)
        self._inboxes.read(self._siblings.receive)
        pickled, settings = await self._setup
        setup: Setup = replace(pickle.loads(pickled), settings=settings)
        del pickled, self._setup
        bound, peers = listeners.adopt(self._berth.listeners), Peers(TcpOwners(), setup.group)
        built = Process(setup, self._siblings, self._stats, self._tasks, bound, peers)
        await built.core.open()
        self._inboxes.read(self._siblings.receive)
        await built.has_opened.wait()
        parent.report_ready()
        await self._loop.create_future()

    def _log(self, level: str, kind: logs.Kind, message: str) -> None:
        if self._inboxes.backlog(coordinator := self._siblings.place.coordinator) < _MOST_UNSENT_LINES:
            self._siblings.tell(coordinator, logs.Lines.add, level, kind, message)


async def _run(berth: Berth, parent: Parent) -> None:
    await Shard(berth).run(parent)


def main() -> None:
    process.tune()
    with Parent() as parent:
        if (order := parent.receive()).kind == "order":
            uvloop.run(_run(Berth(*order.body), parent))
    logging.shutdown()
