"""Locks and pins in a scenario. A node restarts with and without its lock, so versions come to lie side by side."""

import asyncio

from rangefetch.ranges import PAGE
from tests.simulation.model import require
from tests.simulation.readers import HttpReader

_SIZE = 10 * PAGE + 5


class Holds:
    def __init__(self, scenario, host, add, disk_is_sound):
        self._scenario, self.host = scenario, host
        self._reader = HttpReader(scenario, host, False)
        self.objects = self._whole, self._half, self._unread, self._pinned = [
            add(name, _SIZE) for name in ("locked-whole", "locked-half", "locked-unread", "pinned")
        ]
        self._cached = {self._pinned: _SIZE} if disk_is_sound else {}
        """How much of each object's first version the cache must keep."""
        if disk_is_sound and not host.small:
            self._cached |= {self._whole: _SIZE, self._half: _SIZE // 2}
        self._pin_holds = disk_is_sound
        self.lock = ()

    async def prepare(self):
        node = self.host.node
        self.lock = [await node.lock(history.url) for history in self.objects[:3]]
        await self._reader.read(self._whole, 0, _SIZE)
        await self._reader.read(self._half, 0, _SIZE // 2)
        await node.pin(self._pinned.url)

    async def read(self, chance):
        scenario, host = self._scenario, self.host
        while scenario.running:
            await asyncio.sleep(chance.expovariate(1))
            await host.up.wait()
            history, offset, life = chance.choice(self.objects), chance.randrange(_SIZE), host.life
            is_held = self._pin_holds if history is self._pinned else bool(host.node.flags["lock"])
            if is_held:  # A held object must outlast the same faults as an object that has been read.
                host.known.add(history)
            etag = await self._reader.read(history, offset, 100, is_held)
            if not is_held or host.life != life:
                continue
            what = f"{history.url} at {offset}, {scenario.now():.1f}"
            require(etag or offset + 100 > self._cached.get(history, 0), f"a held version was lost: {what}")
            require(not etag or history.versions[0] in history.named[etag], f"not the held version: {what}")
            scenario.counts["held reads"] += bool(etag)
            scenario.counts["held reads of a replaced version"] += bool(etag) and len(history.versions) > 1

    async def end(self):
        self._reader.close()
        if any(pin["name"] == "run" for pin in await self.host.node.core.jobs.pins.summaries()):
            await self.host.node.core.jobs.unpin("run")
