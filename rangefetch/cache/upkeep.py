"""The life of the whole cache in one process: opening it, keeping it within its limit, and handing it on."""

import asyncio
import contextlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rangefetch.cache import snapshot
from rangefetch.cache.catalogs import Catalogs
from rangefetch.cache.counting import Counting
from rangefetch.cache.disk import DISK_TIMEOUT
from rangefetch.cache.eviction import Eviction
from rangefetch.cache.ledger import Ledger
from rangefetch.cache.peers import Peers
from rangefetch.cache.policy import Policy
from rangefetch.cache.room import Room
from rangefetch.cache.scan import SLOTS
from rangefetch.cache.snapshot import Snapshot
from rangefetch.cache.tally import RELEASED, Cell
from rangefetch.cache.updates import SegmentUpdates
from rangefetch.cache.volume import Volume
from rangefetch.cache.watcher import INTERVAL, Watcher
from rangefetch.tasks import Tasks, unobserved

_OPEN_TIMEOUT = 5.0  # A disk that takes longer than the others joins them later.
_RELEASE_TIMEOUT = 0.75
_SAVE_TIMEOUT = 3.0
_WHILE_WISHED = 0.01


@dataclass
class Upkeep:
    _catalogs: Catalogs
    _counting: Counting
    _eviction: Eviction
    _ledger: Ledger
    _peers: Peers
    _policy: Policy
    _room: Room
    _updates: SegmentUpdates
    _watchers: Sequence[Watcher]
    _tasks: Tasks

    def __post_init__(self) -> None:
        self._scanning: asyncio.Task[None] | None = None
        self._has_former_holds = False

    async def open(self, share: bool) -> None:
        room, opening = self._room, [watcher.begin(share) for watcher in self._watchers]
        await asyncio.wait(opening, return_when=asyncio.FIRST_COMPLETED)
        for task in (await asyncio.wait(opening, timeout=_OPEN_TIMEOUT))[0]:
            task.result()
        self._catalogs.follow(starting=True)
        if self._catalogs.home.is_usable:
            if room.keeps_initial_size:
                await self._catalogs.indexes.keep_size()
            self._tasks.spawn("disk", self._catalogs.indexes.trim())
            await asyncio.sleep(0)  # The trim begins, so that its excess is not measured.
            with contextlib.suppress(OSError):
                room.overhead = await self._catalogs.home.upkeep.soon(self._catalogs.size)
        await self._restore()
        room.is_open = True
        self._look()
        if self._scanning:
            await asyncio.wait([self._scanning], timeout=0.2)  # A large cache serves while it is still being counted.
        self._peers.publish()

    def _look(self) -> None:
        for volume in self._room.volumes:
            if volume.busy_for > 3 * DISK_TIMEOUT and volume.is_usable:
                volume.health.failed(TimeoutError())  # Even a busy disk does not take this long over one call.
            if volume.unscanned and volume.is_usable and (self._scanning is None or self._scanning.done()):
                self._scanning = self._tasks.spawn("disk", self._counting.scan_all())
        self._room.update()
        self._catalogs.follow()

    async def run(self) -> None:
        loops = [asyncio.ensure_future(each.run()) for each in self._watchers]
        loops += map(asyncio.ensure_future, (self._keep_looking(), self._keep_limit()))
        try:
            await asyncio.gather(*loops)
        finally:
            for loop in loops:
                loop.cancel()

    async def _keep_looking(self) -> None:
        if self._has_former_holds:
            for _ in self._ledger.end_former_holds():
                await asyncio.sleep(0)
            self._has_former_holds = False
            self._room.publish_holds()
        while True:
            await asyncio.sleep(INTERVAL)
            self._look()
            self._peers.publish()

    async def _keep_limit(self) -> None:
        while self._room.place.is_shard:
            for tally in self._peers.tallies if self._peers.exist else ():
                if set(tally.disks) <= set(self._room.whole.disks):
                    await self._eviction.give_way(tally)
            await asyncio.sleep(_WHILE_WISHED if self._peers.are_wishing else INTERVAL)
            await self._eviction.shrink(self._room.whole)

    async def settle(self) -> None:
        with contextlib.suppress(OSError):  # A timeout too. The next check deals with a disk in trouble.
            async with asyncio.timeout(DISK_TIMEOUT):
                await self._catalogs.flush()
                await self._watchers[self._catalogs.home.number].measure()
                await self._eviction.shrink(self._room.whole)

    async def release(self) -> None:
        """`run` must have ended. What a slow disk writes late does no harm, since pages prove themselves."""
        room = self._room
        usable = [volume for volume in room.volumes if volume.is_usable and room.is_open]
        for volume in room.volumes:
            volume.health.release()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RELEASE_TIMEOUT):
                await self._catalogs.flush()
        self._catalogs.enable(False)
        await self._tasks.stop(["disk"], _RELEASE_TIMEOUT)
        if room.place.is_shard and self._updates.are_idle:
            with contextlib.suppress(OSError, MemoryError):
                async with asyncio.timeout(_SAVE_TIMEOUT):
                    await self._save([volume for volume in usable if self._watchers[volume.number].is_held])
        for volume in room.volumes if room.place.is_coordinator else ():
            volume.tally.set(Cell.TENURE, RELEASED)
            volume.store.close()

    def _layout(self, volumes: Sequence[Volume]) -> list[Any]:
        return [Ledger.LAYOUT, [volume.store.objects if volume in volumes else None for volume in self._room.volumes]]

    async def _save(self, volumes: Sequence[Volume]) -> None:
        ledger, place, stamp = self._ledger, self._room.place, secrets.randbits(47) + 1
        has_all = ledger.files == sum(ledger.disks[volume.number].files for volume in volumes)
        if ledger.files and has_all and not any(volume.unscanned for volume in volumes):
            fields, parts = ledger.dump()
            saved = Snapshot([stamp, self._layout(volumes), self._policy.clock, fields], parts)
            await volumes[0].upkeep.run(snapshot.save_ledger, volumes[0].store, place, saved)
        saves = []
        for volume in volumes:
            sizes = {
                slot: size + volume.estimates.get(slot, 0)
                for slot, size in zip(SLOTS, ledger.disks[volume.number].slots, strict=True)
                if place.owns(slot) and (slot in volume.estimates or slot not in volume.unscanned)
            }
            if any(sizes.values()) or ledger.files:
                saves.append(unobserved(volume.upkeep.run(snapshot.save_counts, volume.store, sizes, stamp)))
        await asyncio.gather(*saves, return_exceptions=True)

    async def _restore(self) -> None:
        room, saved = self._room, None
        volumes = [volume for volume in room.volumes if volume.is_usable and room.place.is_shard]
        for volume in volumes:
            with contextlib.suppress(OSError):
                saved = (
                    await volume.upkeep.soon(snapshot.take_ledger, volume.store, room.place, even_if_slow=True) or saved
                )
        stamps = set().union(*(self._watchers[volume.number].stamps for volume in volumes))
        if saved and stamps == {saved.head[0]} and saved.head[1] == self._layout(volumes) and not self._ledger.files:
            self._policy.clock = saved.head[2]
            self._ledger.load(saved.head[3], saved.parts)
            self._has_former_holds = True
            for volume in volumes:
                volume.unscanned, volume.estimates = set(), {}
                room.publish(volume)
