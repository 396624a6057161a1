"""A daemon's processes on one loop. They share a table, and their messages take a moment of virtual time."""

import asyncio
import math
import mmap
from collections import deque
from functools import partial

from rangefetch import shared_table
from rangefetch.server.process import Process
from rangefetch.shards.siblings import Siblings
from rangefetch.shared_table import HEARTBEAT, Place, SharedTable
from rangefetch.stats import Stats
from rangefetch.tasks import Tasks

_IN_THE_POST = 0.00005


class Processes:
    def __init__(self, shards, disk, make_core):
        """`make_core` takes the Siblings, the Stats and the Tasks of a process."""
        self._shards, self._disk, self._make_core = shards, disk, make_core
        self._memory = mmap.mmap(-1, shared_table.size_for(shards))
        numbers = range(Place(0, shards).coordinator + 1)
        self._inboxes = [deque() for _ in numbers]
        self._queues, self._listening = {}, set()
        self.dead = []
        self.cores = [self._build(number, 1) for number in numbers]
        """By number, so the coordinator's is last."""
        self.coordinator = self.cores[-1]

    def _build(self, number, turn):
        place, stats, before = Place(number, self._shards), Stats(), len(self._disk.queues)
        table, tasks = SharedTable(place, self._memory), Tasks(stats)
        siblings = Siblings(table, tasks, partial(self._post, table), 0 if place.is_coordinator else turn)
        core = self._make_core(siblings, stats, tasks)
        self._queues[number] = self._disk.queues[before:]
        return core

    def _post(self, sender, number, data, enclosed):
        if not any(core.siblings.table is sender for core in self.dead):
            self._inboxes[number].append((data, enclosed))
            asyncio.get_running_loop().call_later(_IN_THE_POST, self._deliver, number)

    def _deliver(self, number):
        """As in the real daemon, an inbox outlives its process."""
        while self._inboxes[number] and number in self._listening:
            self.cores[number].siblings.receive(*self._inboxes[number].popleft())

    async def _open(self, number):
        await self.cores[number].open()
        self._listening.add(number)
        self._deliver(number)

    def _serve(self, number):
        siblings = self.cores[number].siblings
        siblings.open()
        if not siblings.place.is_coordinator:
            siblings.table.set(HEARTBEAT, math.inf)  # No shard freezes, and beats would cost time.

    async def start(self):
        for number in reversed(range(len(self.cores))):
            await self._open(number)
        await self.coordinator.start()
        for number in range(len(self.cores)):
            self._serve(number)

    async def stop(self):
        await self.coordinator.stop()
        await self.coordinator.cache.close()
        for number in range(len(self.cores) - 1):
            await self.kill(number)

    async def kill(self, number):
        """Nothing that the shard does from now on reaches the table, the disk or its siblings."""
        if (core := self.cores[number]) in self.dead:
            return
        self.dead.append(core)
        self._listening.discard(number)
        core.siblings.table._cells = memoryview(bytearray(self._memory)).cast("d")
        self.coordinator.siblings.table.clear(number)
        for queue in self._queues[number]:
            queue.ended = True
        while running := list(core.tasks._running):
            for task in running:
                task.cancel()
            await asyncio.sleep(0)

    async def replace(self, number, built):
        """As `Coordinator` brings a successor in. `built` is given its Core before that hears anything."""
        siblings = self.coordinator.siblings
        siblings.turns[number] += 1
        self.cores[number] = self._build(number, siblings.turns[number])
        built(self.cores[number])
        for other in self.cores:
            if other is not self.cores[number]:
                other.siblings.provide(_Process(other))
                siblings.tell(other.siblings.place.number, Process.note_successor, number)
        await self._open(number)
        await self.coordinator.take_successor(number)
        self._serve(number)


class _Process(Process):
    """Only what needs no sockets."""

    def __init__(self, core):
        self.core = core
