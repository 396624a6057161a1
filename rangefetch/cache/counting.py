"""Finding out what is on the disks, one slot at a time, while the cache is in use."""

import asyncio
from dataclasses import dataclass

from rangefetch.cache.ledger import EVICTABLE, HELD, Ledger
from rangefetch.cache.pages import Pages
from rangefetch.cache.record import Record
from rangefetch.cache.room import Room
from rangefetch.cache.scan import SLOTS, scan
from rangefetch.cache.tally import Cell
from rangefetch.cache.volume import Volume
from rangefetch.tasks import SingleFlight, Tasks, unobserved

_AT_ONCE = 256  # Rows that are changed in one turn of the loop.


@dataclass
class Counting:
    _ledger: Ledger
    _pages: Pages
    _room: Room
    _tasks: Tasks

    def __post_init__(self) -> None:
        self._scans = SingleFlight[asyncio.Task[None]]()

    async def scan_all(self) -> None:
        for slot in SLOTS:
            await self.scan(slot)

    async def scan(self, slot: str) -> None:
        """A disk that is sick, or falls sick meanwhile, is not waited for."""
        scans = [(volume, self._join(volume, slot)) for volume in self._room.unscanned(slot) if volume.is_usable]
        for volume, task in scans:
            while not task.done() and volume.is_usable:
                await asyncio.wait([task], timeout=1)

    def _join(self, volume: Volume, slot: str) -> asyncio.Task[None]:
        return self._scans.join((volume, slot), lambda: self._tasks.spawn("disk", self._scan(volume, slot)))

    async def _scan(self, volume: Volume, slot: str) -> None:
        unscanned = volume.unscanned
        try:
            found = await volume.queue_for(slot).run(scan, volume.files, slot)
        except OSError as error:
            return volume.health.failed(error)
        for first in range(0, len(found), _AT_ONCE):
            if first:
                await asyncio.sleep(0)
            if volume.unscanned is not unscanned:  # The folder has been lost meanwhile.
                return
            added = sum(self._add(volume, *file) for file in found[first : first + _AT_ONCE])
            if expected := min(volume.estimates.get(slot, 0), added):
                volume.estimates[slot] -= expected
            volume.tally.add(Cell.INITIAL, added - expected)
            self._room.publish(volume)
        if volume.unscanned is unscanned:
            unscanned.discard(slot)
            volume.estimates.pop(slot, None)
            self._room.publish(volume)
            self._room.update()

    def _add(self, volume: Volume, record: Record, number: int, allocated: int) -> int:
        """A segment that was fetched again while its disk was away is on two disks. The fuller file stays."""
        part, home = self._ledger.segment(record, number), self._room.home(record.version_id, number)
        if home is volume:
            return 0
        if home is not None:
            loser = volume if allocated <= part.allocated else home
            unobserved(loser.queue_for(record.version_id).run(loser.files.remove, record, number))
            if loser is volume:
                return 0
            self._pages.forget(record.version_id, number)
            self._ledger.resize(record, number, 0)
            self._room.publish(home)
        self._ledger.owner(part).in_catalog = True  # For all that is known.
        self._ledger.resize(record, number, allocated, volume.number)
        return allocated

    async def forget(self, volume: Volume) -> None:
        """Take every file of a disk to be gone."""
        ledger = self._ledger
        volume.unscanned, volume.estimates = set(), {}
        volume.tally.set(Cell.INITIAL, 0)
        self._pages.forget_all(volume)
        for queue in 2 * [*range(EVICTABLE, HELD + 1)]:  # A row may change queues meanwhile.
            while part := ledger.oldest(queue, volume.tally.disks):
                version = ledger.owner(part)
                ledger.resize(Record(version.version_id, version.size, "", ""), part.number, 0)
                if ledger.files % _AT_ONCE == _AT_ONCE - 1:
                    await asyncio.sleep(0)
        self._room.publish(volume)
