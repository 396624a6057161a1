"""Origins and daemon cores that share one network and one clock.

async def test_something(world):
    shard, node = Shard(world.origin()), await world.node(deadline="3s")
    await node.read(shard, 0, 100)      # Fails the test unless the bytes are the origin's.
"""

import asyncio
import random
import secrets

import pytest

import rangefetch
from rangefetch import config
from rangefetch.client.plans import pack
from rangefetch.engine.reader import Reader
from rangefetch.protocol.lock import LockedFile
from rangefetch.protocol.pieces import WHOLE
from rangefetch.ranges import PAGE
from rangefetch.server.core import Core
from rangefetch.server.data import if_match
from tests.faults.shards import MIB, assert_same
from tests.simulation.disk import FakeDisk
from tests.simulation.loop import VirtualLoop, until
from tests.simulation.network import FakeNetwork
from tests.simulation.processes import Processes


class World:
    def __init__(self, folder):
        self.folder = folder
        self.loop = VirtualLoop()
        self.clock = self.loop.clock
        self.network = FakeNetwork()
        self._nodes = []

    def origin(self, **options):
        return self.network.add(**options)

    async def node(self, disk_latency=None, disk=None, file=None, lock=(), environ=None, workers=1, **flags):
        """`flags` are those of `rangefetch serve`, `file` is its config file, and `lock` has LockedFiles."""
        given = {"cache_dir": str(self.folder / f"cache-{len(self._nodes)}"), "min_free": "0"} | flags
        disk, identity = disk or FakeDisk(self.clock), secrets.token_hex(8)
        disk.latency = disk.latency if disk_latency is None else disk_latency
        settings = config.build(given, {}, file or {})

        def make_core(siblings, stats, tasks):
            parts = self.network, siblings, disk, self.clock, stats, tasks
            return Core(settings, *parts, environ or {}, lock=lock, identity=identity)

        flags = given | {"file": file, "lock": lock, "environ": environ, "workers": workers}
        self._nodes.append(node := Node(Processes(workers, disk, make_core), disk, flags))
        await node.processes.start()
        return node

    async def restart(self, node, away=0.0, uncounted=False, **changes):
        """Another node on the same disk, `away` seconds later. If `uncounted`, it finds no ledger, as after a crash."""
        await node.processes.stop()
        node.disk.forget_calls()
        for path in node.core.settings.cache_dirs if uncounted else ():
            (path / "rangefetch-store/counts").unlink()
        await asyncio.sleep(away)
        return await self.node(disk=node.disk, **node.flags | changes)

    def run(self, test):
        """Fails if a background task crashed, too."""
        random.seed(0)  # Of the back-off.
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            try:
                runner.run(test)
            finally:
                for node in self._nodes:
                    runner.run(node.processes.stop())
        assert not any(core.stats.task_failures for node in self._nodes for core in node.processes.cores)


class Node:
    def __init__(self, processes, disk, flags):
        self.processes, self.disk, self.flags = processes, disk, flags
        self.core, self.stats = processes.coordinator, processes.coordinator.stats
        """With several shards, these are the coordinator's."""
        self._reader = Reader(self.core.settings.deadline)

    def _at_owner(self, url):
        """The Reads of the object's shard, and its Target."""
        core = self.processes.cores[self.core.siblings.place.owner(self.core.resolver.resolve(url).key)]
        return core.reads, core.resolver.resolve(url)

    async def open(self, url, start=0, end=PAGE, name=None):
        """A reader that has read a version gives its `name`."""
        reads, target = self._at_owner(url)
        return await reads.open(target, self._reader, (start, end), if_match(target, name))

    async def fetch(self, url, offset, length, name=None):
        """As a route reads, but once: it does not begin again with a new version."""
        (reads, target), span = self._at_owner(url), (offset, offset + length)
        handle = await reads.open(target, self._reader, span, if_match(target, name), will_read=True)
        reads.note_request(handle, *span)
        return b"".join(await reads.read(handle, self._reader, *span))

    async def read(self, shard, offset=5 * PAGE, length=PAGE):
        assert_same(await self.fetch(shard.url, offset, length), shard.content[offset : offset + length])

    async def read_together(self, shard, offsets):
        await asyncio.gather(*(self.read(shard, offset) for offset in offsets))

    async def fails(self, shard, kind=rangefetch.Unavailable, offset=5 * PAGE, length=PAGE):
        """The message of the error that the read must raise."""
        with pytest.raises(kind) as caught:
            await self.fetch(shard.url, offset, length)
        return str(caught.value)

    async def heals(self, shard):
        """With the fault gone, a reader gets the true size and every true byte: nothing bad stayed."""
        shard.origin.fault = None
        shard.origin.start()
        for tries_left in reversed(range(20)):  # A short deadline can pass once more while the back-off runs out.
            try:
                await self.read(shard, 0, min(shard.size, 2 * MIB))
                break
            except rangefetch.Unavailable:
                assert tries_left
        assert (await self.open(shard.url)).record.size == shard.size

    async def submit(self, reads, kind="job", **order):
        """Start a job or a plan of (url, offset, length) reads, and return it."""
        entry = self.core.jobs.create({"kind": kind, **order}, "tester")
        for piece in pack(reads):
            assert await self.core.jobs.receive(entry, piece)
        return entry

    async def lock(self, url):
        """What `rangefetch lock` would record of the object now."""
        reads, target = self._at_owner(url)
        version = (await reads.probe(target, self._reader)).version
        return LockedFile(url, version.size, *version.validators[""], first_page=version.sample)

    async def pin(self, url, name="run"):
        job = await self.submit([(url, 0, WHOLE)], pin=name)
        await until(lambda: not job.live)
        assert job.state == "done", job.progress.failures

    def on_disk(self):
        files = (path for folder in self.core.settings.cache_dirs for path in folder.glob("*/objects/*/*.seg"))
        return sum(path.stat().st_blocks * 512 for path in files)
