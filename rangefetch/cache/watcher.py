"""Looking after one folder and its disk: opening it, keeping its floor, and recovering after trouble.

Only the coordinator takes the folder. A shard uses it for as long as the coordinator's tenure lasts.
"""

import asyncio
import logging
import math
import os
from dataclasses import dataclass

from rangefetch.cache import snapshot
from rangefetch.cache.catalogs import Catalogs, written_at
from rangefetch.cache.counting import Counting
from rangefetch.cache.disk import DISK_TIMEOUT, Disk
from rangefetch.cache.eviction import Eviction
from rangefetch.cache.pages import Pages
from rangefetch.cache.quota import LearntQuota, Quota
from rangefetch.cache.room import Room
from rangefetch.cache.scan import SLOTS
from rangefetch.cache.store import InUse
from rangefetch.cache.tally import RELEASED, Cell
from rangefetch.cache.volume import Volume
from rangefetch.clock import Clock
from rangefetch.ranges import SEGMENT
from rangefetch.tasks import Tasks
from rangefetch.units import format_size

log = logging.getLogger(__name__)

INTERVAL = 0.25

_LOGGED_EXCESS = 256 * 1024
_SWEEP_EVERY = 30.0
_QUOTA_TIMEOUT = 5.0
_QUOTA_LAG = 60.0  # Some file systems take a while to count the space that was given back.
_LEAST_QUOTA = 16 << 20  # A smaller cache is not what has filled one.


@dataclass
class Watcher:
    _volume: Volume
    _catalogs: Catalogs
    _counting: Counting
    _eviction: Eviction
    _pages: Pages
    _room: Room
    _disk: Disk
    _clock: Clock
    _tasks: Tasks

    def __post_init__(self) -> None:
        self.tenure = 0
        self.stamps: set[int] = set()
        """Those that its slots had when it was opened."""
        volume = self._volume
        self._store, self._health, self._tally, self._queue = volume.store, volume.health, volume.tally, volume.upkeep
        self._leads = self._room.place.is_coordinator
        self._gave_back = False
        self._ok_at = self._clock.now()
        self._quota = LearntQuota(self._store.root)
        self._learnt_at = -math.inf
        self._refusals = 0

    @property
    def is_held(self) -> bool:
        return self._tally.total(Cell.TENURE) == self.tenure > 0

    def begin(self, share: bool) -> asyncio.Task[None]:
        """The task raises InUse, unless the daemon can `share` the folder by doing without it."""
        self._opening = self._tasks.spawn("disk", self._open(share), expected=(InUse,))
        return self._opening

    async def _open(self, share: bool) -> None:
        volume, health, tally = self._volume, self._health, self._tally
        health.state = "off"
        tally.set(Cell.TENURE, 0)
        self._follow()
        await self._counting.forget(volume)
        try:
            tenure = self.tenure + 1 if self._leads else tally.total(Cell.TENURE)
            if tenure <= 0:
                raise OSError("the daemon does not hold it")
            counts = await self._queue.run(self._open_folder)
            volume.unscanned, volume.estimates, self.stamps = counts
            tally.set(Cell.INITIAL, sum(counts.sizes.values()))
            self._room.publish(volume)
            await self.measure()
        except OSError as error:
            await self._counting.forget(volume)
            if isinstance(error, InUse) and not share:
                raise
            return health.set("off", f"{self._store.root} cannot be used: {error.strerror or error}")
        self.tenure = tenure
        tally.set(Cell.TENURE, tenure * self._leads)
        health.set("ok")
        self._note_shortage()
        self._follow()

    def _open_folder(self) -> snapshot.Counts:
        place = self._room.place
        if self._leads:
            self._store.open()
            self._quota.load()
            self._volume.catalog_time = written_at(self._store.root)
            snapshot.remove_others(self._store, place)
        if not place.is_shard:
            return snapshot.Counts(set(), {}, set())
        return snapshot.take_counts(self._store, [slot for slot in SLOTS if place.owns(slot)])

    def _follow(self) -> None:
        self._room.update()
        if self._room.is_open:
            self._catalogs.follow()

    async def run(self) -> None:
        await asyncio.wait([self._opening])
        swept = self._clock.now()
        while True:
            if self._leads:
                await asyncio.sleep(INTERVAL if self._health.state == "ok" else 4 * INTERVAL)
            else:  # Many shards look less often, so that an idle daemon costs little.
                await asyncio.sleep(INTERVAL * min(max(self._room.place.shards / 8, 1), 4))
            if self._tally.total(Cell.TENURE) == RELEASED:
                return self._health.release()
            try:
                await self._check()
            except OSError as error:
                self._health.failed(error)
            if self._clock.now() - swept > _SWEEP_EVERY:
                await self._pages.close_deleted(self._volume)
                swept = self._clock.now()

    async def _check(self) -> None:
        health, tally = self._health, self._tally
        if health.state == "off" or not (await self._queue.run(self._store.is_intact) if self._leads else self.is_held):
            return await self._open(True)
        if self._volume.busy_for > 3 * DISK_TIMEOUT:
            raise TimeoutError
        await self.measure()
        held = min(self._room.whole.total(Cell.HELD), health.pin_limit)
        if self._leads and tally.total(Cell.SIZE) > max(health.disk_limit, held, 0) + _LOGGED_EXCESS:
            log.warning("the cache gives space back: its %s", health.room_in_words(), extra={"event": "low_disk"})
        await self._eviction.shrink(tally)
        await self._free_inodes()
        if health.state == "ok":
            self._ok_at = self._clock.now()
        if self._note_shortage():
            return
        if trouble := health.trouble_of_shards():
            health.set(*trouble)
        elif health.state != "ok":
            await self._try_again()

    async def _try_again(self) -> None:
        if self._health.state == "full" and not self._gave_back and self._clock.now() - self._ok_at > _QUOTA_TIMEOUT:
            # A disk can refuse writes while it shows room. Give a little back, but only once each time.
            self._gave_back = True
            await self._eviction.evict_oldest(self._tally.size // 16, self._tally)
        began = self._clock.now()
        await self._queue.run(self._store.test_write, self._room.place.number)
        if self._clock.now() - began < DISK_TIMEOUT and not self._volume.reads.stuck:
            self._gave_back = False
            self._health.set("ok")
            self._follow()

    async def measure(self) -> None:
        before = self._tally.total(Cell.SIZE)
        if self._leads:
            self._learn_quota(before)
        disk, quota, overhead = await self._queue.run(self._ask_disk)
        allocated = min(before, self._tally.total(Cell.SIZE))
        if quota is None and (room := self._tally.total(Cell.QUOTA)):
            quota = Quota(room, max(room - allocated, 0))
            allocated = min(allocated, room)
        self._health.measured(disk, quota, allocated)
        self._room.overhead = self._room.overhead if overhead is None else overhead
        self._room.update()

    def _ask_disk(self) -> tuple[os.statvfs_result, Quota | None, int | None]:
        self._quota.save()
        root, overhead = self._store.root, self._catalogs.size() if self._catalogs.home is self._volume else None
        return self._disk.space(root), self._disk.quota(root), overhead

    def _learn_quota(self, size: int) -> None:
        before, self._refusals = self._refusals, self._tally.total(Cell.REFUSALS)
        if self._refusals > before and self._clock.now() - self._learnt_at > _QUOTA_LAG and size >= _LEAST_QUOTA:
            self._learnt_at = self._clock.now()
            self._quota.learn(size, self._clock.wall())
            log.warning(
                "a quota refused a write when the cache held %s. That is its limit for a day, or until a reload",
                format_size(size),
                extra={"event": "quota"},
            )
        self._tally.set(Cell.QUOTA, self._quota.room(self._clock.wall()))

    def forget_quota(self) -> None:
        if self._quota.room(self._clock.wall()):
            self._quota.learn(0, 0.0)

    async def _free_inodes(self) -> None:
        """Each shard frees its share."""
        tally, number = self._tally, self._room.place.number
        own = tally.each(Cell.FILES)[number]
        target = own - self._health.inodes_short * own / max(tally.total(Cell.FILES), 1)
        while tally.each(Cell.FILES)[number] > target:
            if await self._eviction.evict_oldest(2 * SEGMENT, tally, floor=True) is None:
                return

    def _note_shortage(self) -> bool:
        if shortage := self._health.shortage():
            self._gave_back = True
            self._health.set("full", shortage)
        return bool(shortage)
