"""The coordinator's shard processes: starting them, and replacing one that dies or freezes."""

import asyncio
import contextlib
import logging
import mmap
import os
import signal
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from rangefetch import child, shared_table
from rangefetch.child import Child
from rangefetch.descriptors import unnamed_file
from rangefetch.errors import Unavailable
from rangefetch.shards import inboxes
from rangefetch.shared_table import HEARTBEAT, Place, SharedTable
from rangefetch.tasks import Signal

log = logging.getLogger(__name__)

# In the crew's own ticks, so that a pause of the whole daemon is held against no shard.
_TICK = 1.0
_SILENT_TICKS, _STARTING_TICKS = 8, 120


class Berth(NamedTuple):
    """A shard's order: its place, and the descriptors that it inherits."""

    number: int
    shards: int
    turn: int
    table: int
    inbox: int
    inboxes: list[int]
    listeners: list[tuple[int, str]]


class Crew:
    def __init__(self, shards: int, module: str, listeners: Sequence[tuple[int, str]]) -> None:
        """Starts the processes, which wait for their settings. Raises an OSError if that is not possible."""
        self._module, self._listeners, self._loop = module, list(listeners), asyncio.get_running_loop()
        self._children: dict[int, Child] = {}
        self._beats = [(0.0, 0)] * shards
        """The last that was seen of each, and for how many ticks."""
        self._changed = Signal()
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self._kill_all)
        self.turns = [0] * shards
        try:
            self._memory = unnamed_file("rangefetch-table")
            self._cleanup.callback(os.close, self._memory)
            os.ftruncate(self._memory, shared_table.size_for(shards))
            self.table = SharedTable(Place(shards, shards), mmap.mmap(self._memory, 0))
            self._ends = [tuple(map(self._cleanup.enter_context, inboxes.make())) for _ in range(shards + 1)]
            self.inboxes = inboxes.Inboxes(self._ends[shards][0], [writing for _, writing in self._ends])
            self._cleanup.callback(self.inboxes.pause)
            for number in range(shards):
                if (started := self._start(number)).status is not None:
                    raise started.failure()
        except OSError:
            self.close()
            raise

    @property
    def ready(self) -> int:
        return sum(one.ready and one.status is None for one in self._children.values())

    async def wait_until_ready(self) -> None:
        while self.ready < len(self._children):
            if failed := next((one for one in self._children.values() if one.status is not None), None):
                raise Unavailable(f"a worker did not start: {failed.failure()}. Try a lower --workers")
            await self._changed.wait()

    async def keep(self, replaced: Callable[[int], None]) -> None:
        """For ever. `replaced` is told the number of each successor, before any other message can be sent to it."""
        due: dict[int, float] = {}
        ticked_at = self._loop.time()
        while True:
            for number, shard in list(self._children.items()):
                if shard.status is not None and number not in due:
                    due[number] = self._loop.time() + shard.pause
                    self.table.clear(number)
                    is_frozen = self._beats[number][1] > _SILENT_TICKS
                    how = "stopped answering" if is_frozen else f"has gone: {shard.failure()}"
                    log.warning("worker %d %s. It is replaced", shard.pid, how, extra={"event": "worker_lost"})
                if due.get(number, float("inf")) <= self._loop.time():
                    del due[number]
                    self._start(number)
                    replaced(number)
            await self._changed.wait(0.05 if due or self.ready < len(self._children) else _TICK)
            if self._loop.time() >= ticked_at + _TICK:
                ticked_at = self._loop.time()
                self._kill_the_frozen()

    def release_listeners(self, still_holding: Iterable[int]) -> None:
        """The next daemon binds them anew. So a successor gets none, and a frozen shard is killed now."""
        self._listeners = []
        for number in still_holding:
            if self._beats[number][1]:
                self._children[number].kill()

    def _kill_the_frozen(self) -> None:
        for (number, shard), beat in zip(self._children.items(), self.table.row(HEARTBEAT), strict=False):
            last, ticks = self._beats[number]
            self._beats[number] = beat, (ticks := ticks + 1 if beat == last else 0)
            if ticks > (_SILENT_TICKS if shard.ready else _STARTING_TICKS):
                shard.kill()

    def _start(self, number: int) -> Child:
        self.turns[number] += 1
        self._beats[number] = 0.0, 0
        own, writing = self._ends[number][0].fileno(), [writing.fileno() for _, writing in self._ends]
        berth = Berth(number, len(self.turns), self.turns[number], self._memory, own, writing, self._listeners)
        inherited = [self._memory, own, *writing, *dict(self._listeners)]
        launch = child.program(self._module, pass_fds=inherited)
        earlier = self._children.get(number)
        started = self._children[number] = earlier.successor(berth) if earlier else Child(launch, berth)
        if started.status is None:
            self._loop.add_reader(started.fileno(), self._hear, started)
        return started

    def _hear(self, shard: Child) -> None:
        self._loop.remove_reader(shard.fileno())  # The message may be that the link has closed.
        shard.receive()
        if shard.status is None:
            self._loop.add_reader(shard.fileno(), self._hear, shard)
        self._changed.announce()

    def _kill_all(self) -> None:
        running = [one for one in self._children.values() if one.status is None]
        for shard in running:
            self._loop.remove_reader(shard.fileno())
            shard.kill(signal.SIGKILL)
        child.stop(running, 1.0)

    def close(self) -> None:
        self._cleanup.close()
