"""One of the cache's disks, as one process has it. Each has its own threads, so that a stuck one holds up no other."""

import math
from pathlib import Path

from rangefetch.cache.disk import Disk, DiskQueue
from rangefetch.cache.files import SegmentFiles
from rangefetch.cache.health import Health
from rangefetch.cache.store import StoreFolder
from rangefetch.cache.tally import Tally


class Volume:
    def __init__(self, number: int, folder: Path, group: int | None, disk: Disk, tally: Tally, health: Health) -> None:
        self.number = number
        self.store = StoreFolder(folder, group)
        self.files = SegmentFiles(self.store)
        self.tally = tally
        self.health = health
        self.reads, self.saving, self.listing, self.upkeep = disk.queue(8), disk.queue(1), disk.queue(1), disk.queue(1)
        self._changes = [disk.queue(1) for _ in range(4)]
        self.blocking_until = 0.0 if disk.reads_without_waiting else math.inf
        """Until then, every read needs a thread."""
        self.unwritten = 0
        self.unscanned: set[str] = set()
        """The slots whose files the ledger may not know yet."""
        self.estimates: dict[str, int] = {}
        """What those take beyond what the ledger has, where that is known."""
        self.catalog_time = 0.0
        """When its catalog was written, if it has one."""

    def queue_for(self, version_id: str) -> DiskQueue:
        """All changes to one slot's files run in one queue. A key or a slot gives the same as its version ids."""
        return self._changes[int(version_id[:2], 16) // self.tally.place.shards % len(self._changes)]

    @property
    def busy_for(self) -> float:
        """How long the oldest read or change under way has taken so far."""
        return max(queue.busy_for for queue in (self.reads, *self._changes))

    @property
    def is_usable(self) -> bool:
        return self.health.state in ("ok", "full")

    @property
    def has_pages(self) -> bool:
        return self.health.state != "off" or self.health.released

    @property
    def is_readable(self) -> bool:
        return self.health.state != "sick" and not self.reads.stuck
