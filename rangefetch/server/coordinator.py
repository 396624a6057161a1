"""The daemon's first process, which takes all its processes through each step of their life together.

With several shards it holds the sockets, the settings, the pins and the jobs, and touches no read.
"""

import asyncio
import contextlib
import logging
import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from rangefetch import config_view
from rangefetch.cache.cache import DiskReport
from rangefetch.config import Settings
from rangefetch.protocol import routes
from rangefetch.protocol.messages import ReloadInfo
from rangefetch.server import callers, logs
from rangefetch.server.call import Call
from rangefetch.server.listeners import Listeners, address_of
from rangefetch.server.peers import Peers
from rangefetch.server.process import Process, Setup
from rangefetch.server.reload import Loaded, Reloader
from rangefetch.server.shard import Shard
from rangefetch.shards.crew import Crew
from rangefetch.shards.siblings import Siblings, together
from rangefetch.shared_table import CONNECTIONS, SharedTable
from rangefetch.stats import Stats
from rangefetch.tasks import Tasks

log = logging.getLogger(__name__)

_FOR_A_FROZEN_SHARD = 2.0


class Coordinator:
    def __init__(
        self,
        cleanup: contextlib.AsyncExitStack,
        setup: Setup,
        shards: int,
        listeners: Listeners,
        peers: Peers,
        reread: Callable[[], Settings],
        lines: logs.Lines,
    ) -> None:
        self.tasks = tasks = Tasks(stats := Stats())
        self._crew = crew = _crew_of(shards, listeners)
        if crew is not None:
            cleanup.callback(crew.close)
        self._siblings = Siblings(crew.table, tasks, crew.inboxes.post) if crew else Siblings(SharedTable(), tasks)
        self._siblings.provide(lines)
        self._process = Process(setup, self._siblings, stats, tasks, listeners, peers)
        self._core, self._pickled_setup = self._process.core, pickle.dumps(setup) if crew else b""
        self._keeping: asyncio.Task[None] | None = None
        listening = [address_of(one) for one in (listeners.tcp, listeners.tls) if one]
        self.reloader = Reloader(self._core, reread, listening, self._apply)
        bound = {"listen": listeners.tcp, "tls_listen": listeners.tls, "metrics_listen": listeners.metrics}
        self._chosen: dict[str, Any] = {name: address_of(one) for name, one in bound.items() if one}
        self._chosen["workers"] = shards if crew else 1
        self._process.app.control[routes.RELOAD] = {"POST": self._serve_reload}
        self._process.app.control[routes.SETTINGS] = {"GET": self._serve_settings}
        cleanup.callback(self._process.network.close)
        cleanup.push_async_callback(self._stop)

    async def start(self, temporary: bool, locks: Sequence[int | None]) -> None:
        await self._core.open(temporary=temporary, locks=locks)
        if (crew := self._crew) is None:
            return await self._begin()
        self._process.app.figures.ready_shards = lambda: crew.ready
        crew.inboxes.read(self._siblings.receive)
        for shard in self._siblings.shards:
            self._siblings.tell(shard, Shard.take_setup, self._pickled_setup, self._core.settings)
        await together([self._begin(), crew.wait_until_ready()])
        self._keeping = self.tasks.spawn("workers", crew.keep(self._replaced))

    async def _begin(self) -> None:
        await self._core.start()
        await together(self._siblings.call(number, Process.serve) for number in self._siblings.everyone)

    def _replaced(self, shard: int) -> None:
        assert self._crew is not None
        siblings = self._siblings
        siblings.turns[shard] = self._crew.turns[shard]
        siblings.tell(shard, Shard.take_setup, self._pickled_setup, self._core.settings)
        self._process.app.figures.note_death(shard)
        for number in set(siblings.everyone) - {shard}:
            siblings.tell(number, Process.note_successor, shard)
        self.tasks.spawn("workers", self._bring_in(shard))

    async def _bring_in(self, shard: int) -> None:
        if self._process.app.connections.handed_over:
            await self._siblings.call(shard, Process.hand_over)
        await self._process.app.runs.begin_in(shard)
        await self._core.take_successor(shard)
        await self._siblings.call(shard, Process.serve)

    def disks(self) -> list[DiskReport]:
        return self._core.cache.disks()

    async def _serve_reload(self, call: Call) -> ReloadInfo:
        return await self.reloader.reload(await callers.describe(call.caller))

    async def _serve_settings(self, call: Call) -> list[tuple[str, str, str]]:
        """With the addresses and the number of workers that the daemon really has."""
        settings = self._core.settings
        places = {name: "the start" for name, value in self._chosen.items() if value != getattr(settings, name)}
        return config_view.rows(replace(settings, **self._chosen, given_by={**places, **settings.given_by}))

    async def _apply(self, loaded: Loaded) -> None:
        self._process.apply(loaded)
        if self._crew is not None:
            await self._siblings.each(Process.configure, loaded.settings)

    async def hand_over(self) -> int:
        """Leave the listeners, the cache and the jobs to the next daemon. Returns how many connections are open.

        This daemon finishes its own replies, since a TLS connection cannot be passed to another process. It may go on
        reading the cache for them, since every page has its sum.
        """
        answered = await self._siblings.those_in_time(_FOR_A_FROZEN_SHARD, Process.hand_over)
        if self._crew is not None:
            self._crew.release_listeners(set(self._siblings.shards) - answered.keys())
        await self._process.app.runs.hand_over()
        await self._core.release()
        return int(self._siblings.table.total(CONNECTIONS))

    async def finish(self, unless: asyncio.Event) -> None:
        """Wait for the last reply, however long its reader takes."""
        finishing = together(self._siblings.call(number, Process.finish) for number in self._siblings.everyone)
        waits = [asyncio.ensure_future(finishing), asyncio.ensure_future(unless.wait())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()

    async def drain(self, grace: float) -> None:
        draining = together(self._siblings.call(number, Process.drain, grace) for number in self._siblings.everyone)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(draining, grace + _FOR_A_FROZEN_SHARD)

    async def _stop(self) -> None:
        if self._keeping is not None:
            self._keeping.cancel()
        await self._core.stop()


def _crew_of(shards: int, listeners: Listeners) -> Crew | None:
    try:
        return Crew(shards, "rangefetch.server", listeners.descriptors()) if shards > 1 else None
    except OSError as error:
        log.warning(
            "workers cannot be started, so one process does everything: %s", error, extra={"event": "worker_lost"}
        )
        return None
