"""The catalog of records and that of tar indexes. All shards share them, and they lie on one of the disks.

When that disk is lost, or stays sick, they begin again on another. What a disk that returns has of them is out of
date, and is deleted.
"""

import contextlib
import shutil
from pathlib import Path

from rangefetch.cache.catalog import DATABASE, Catalog
from rangefetch.cache.disk import Disk
from rangefetch.cache.ledger import Ledger
from rangefetch.cache.record import Record
from rangefetch.cache.room import Room
from rangefetch.cache.tally import Cell
from rangefetch.cache.volume import Volume
from rangefetch.clock import Clock
from rangefetch.tasks import Tasks, unobserved

_NAMES = ("catalog", "indexes")
_INDEX_SHARE = 16  # Tar indexes may take one part in this many.
_SICK_FOR = 30.0


def written_at(root: Path) -> float:
    """0 if this folder has none. Blocks."""
    times = [0.0]
    for name in _NAMES:
        with contextlib.suppress(OSError):
            times.append((root / name / DATABASE).stat().st_mtime)
    return max(times)


def _delete(root: Path) -> None:
    for name in _NAMES:
        shutil.rmtree(root / name, ignore_errors=True)


class Catalogs:
    def __init__(self, room: Room, ledger: Ledger, disk: Disk, clock: Clock, tasks: Tasks) -> None:
        self._room = room
        self._ledger = ledger
        self._disk = disk
        self._now = clock.now
        self._tasks = tasks
        self._usable_at = 0.0
        self._settle_on(room.volumes[0])

    def _settle_on(self, home: Volume) -> None:
        records, indexes = (home.store.root / name for name in _NAMES)
        self.home = home
        self.records = Catalog(records, self._disk.queue(1), self._tasks)
        self.indexes = Catalog(indexes, self._disk.queue(1), self._tasks, self._room.max_size // _INDEX_SHARE)

    def follow(self, *, starting: bool = False) -> None:
        """Follow a change in the state of a disk. The coordinator chooses the home."""
        room, home = self._room, self.home
        usable = [volume for volume in room.volumes if volume.is_usable]
        if not room.place.is_coordinator:
            home = room.volumes[room.whole.total(Cell.CATALOG_DISK)]
        elif usable and (starting or home.health.state == "off" or self._now() - self._usable_at > _SICK_FOR):
            home = max(usable, key=lambda volume: (volume is home and not starting, volume.catalog_time))
            room.whole.set(Cell.CATALOG_DISK, home.number)
        if home is not self.home:
            self.enable(False)
            self._settle_on(home)
        self.enable(home.is_usable or (home.health.state == "sick" and not usable))
        if room.place.is_coordinator and home.is_usable:
            self._usable_at = home.catalog_time = self._now() or 1.0
            for other in usable:
                if other is not home and other.catalog_time:
                    other.catalog_time = 0.0
                    unobserved(other.listing.run(_delete, other.store.root))

    def enable(self, enabled: bool) -> None:
        self.records.enable(enabled)
        self.indexes.enable(enabled)

    def set_budget(self) -> None:
        self._tasks.spawn("disk", self.indexes.set_budget(self._room.max_size // _INDEX_SHARE))

    def size(self) -> int:
        """Blocks."""
        return self.records.size() + self.indexes.size()

    async def flush(self) -> None:
        await self.records.flush()
        await self.indexes.flush()

    def put_record(self, record: Record) -> None:
        self.records.put_record(record)
        self.note(record.key, True)

    def drop_record(self, record: Record) -> None:
        self.records.drop_record(record)
        self.note(record.key, False)

    def note(self, key: str, in_catalog: bool) -> None:
        for version in self._ledger.versions_of(key):
            version.in_catalog = in_catalog
