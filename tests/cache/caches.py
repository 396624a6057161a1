"""The caches of one daemon's processes, on one table and on virtual time, with no engine above them."""

import asyncio
import hashlib
import random
import shutil

from rangefetch import config
from rangefetch.cache.cache import Cache, Claim
from rangefetch.cache.record import Record
from rangefetch.shared_table import Place, SharedTable, size_for
from rangefetch.stats import Stats
from rangefetch.tasks import Tasks
from tests.simulation.disk import FakeDisk

MIB = 2**20


def record(name, size=MIB // 4, slot=None):
    digits = hashlib.sha1(name.encode()).hexdigest()
    return Record(digits if slot is None else f"{slot:02x}{digits[2:]}", size, f"https://example.org/{name}", "{}", 1.0)


def records(corpus, count, size=MIB // 4, slot=None):
    return [record(f"{corpus}/{number:04}.bin", size, slot) for number in range(count)]


def content(one):
    return random.Random(one.version_id).randbytes(one.size)


class Caches:
    def __init__(self, world, shards=1, disks="a", sizes=None, **flags):
        """Each letter of `disks` is a folder. `sizes` has the sizes of those that are small."""
        self.folders = [world.folder / name for name in disks]
        self.settings = config.build({"cache_dir": list(map(str, self.folders)), "min_free": "0"} | flags, {}, {})
        self.stats, self.processes, self.disks = Stats(), {}, {}
        self._world, self._place, self._memory = world, Place(0, shards), bytearray(size_for(shards))
        self._sizes, self._tasks = sizes or {}, {}

    async def __aenter__(self):
        for number in sorted({self._place.coordinator, *range(self._place.shards)}, reverse=True):
            await self.start(number)
        return self

    async def __aexit__(self, *_):
        for number in sorted(self.processes):
            await self._tasks[number].stop()
            await self.processes[number].close()
        assert not self.stats.task_failures

    async def start(self, number, latency=0.0):
        clock, table = self._world.clock, SharedTable(self._place._replace(number=number), self._memory)
        disk, tasks = self.disks[number], self._tasks[number] = FakeDisk(clock), Tasks(self.stats)
        disk.latency = latency
        disk.free_at = lambda path: self._sizes.get(path.parent.name, 1 << 40) - self.on_disk(path.parent.name)
        cache = self.processes[number] = Cache(self.settings, None, disk, table, clock, self.stats, tasks, 64)
        await cache.open()
        tasks.keep_running("watcher", cache.watch)

    async def kill(self, number):
        self.disks[number].forget_calls()
        await self._tasks[number].stop(seconds=0.01)
        for volume in self.processes.pop(number)._room.volumes:
            volume.store.close()
        SharedTable(self._place, self._memory).clear(number)

    @property
    def coordinator(self):
        return self.processes[self._place.coordinator]

    def owner(self, one):
        return self.processes[self._place.owner(one.version_id)]

    def files(self, disk="*"):
        return sorted(self._world.folder.glob(f"{disk}/rangefetch-store/objects/*/*.seg"))

    def on_disk(self, disk="*"):
        return sum(path.stat().st_blocks * 512 for path in self.files(disk))

    def lose(self, disk):
        """Nothing can be made in its place."""
        (self._world.folder / ".away").mkdir(exist_ok=True)
        shutil.move(self._world.folder / disk, self._world.folder / f".away/{disk}")
        (self._world.folder / disk).touch()

    def bring_back(self, disk):
        (self._world.folder / disk).unlink()
        shutil.move(self._world.folder / f".away/{disk}", self._world.folder / disk)

    async def write(self, one, claim=Claim.AHEAD):
        cache, data, written = self.owner(one), content(one), []
        if not await cache.records.lookup(one.key):
            cache.records.remember(one)
        for at in range(0, one.size, MIB):
            write = cache.write(one, at, data[at : at + MIB], claim)
            written.append(write is not None and await write)
        return all(written)

    async def has(self, one, cache=None):
        """Whether all of it is cached. What is must be right."""
        data = await (cache or self.owner(one)).read(one, 0, one.size)
        assert content(one).startswith(data)
        return len(data) == one.size

    async def count(self, some, cache=None):
        return sum([await self.has(one, cache) for one in some])

    async def epoch(self, some, seed=0):
        """Read them in a new order, as a reader would. Returns the share of hits."""
        hits = 0
        for one in random.Random(seed).sample(some, len(some)):
            hits += (hit := await self.has(one))
            if not hit:
                await self.write(one, Claim.READ)
            self.owner(one).touch(one, 0, one.size)
            await asyncio.sleep(0.1)
        return hits / len(some)
