"""Looking after the cache's folder and disk: opening it, giving space back, and recovering after trouble."""

import asyncio
import contextlib
import logging
import math
import os
from dataclasses import dataclass

from rangefetch.cache.catalog import Catalog
from rangefetch.cache.disk import DISK_TIMEOUT, Disk
from rangefetch.cache.health import Health
from rangefetch.cache.ledger import Ledger
from rangefetch.cache.pages import Pages
from rangefetch.cache.quota import LearntQuota, Quota
from rangefetch.cache.space import Space
from rangefetch.cache.store import InUse, StoreFolder
from rangefetch.cache.updates import PREFIXES, SegmentUpdates
from rangefetch.clock import Clock
from rangefetch.ranges import SEGMENT
from rangefetch.shared_table import CACHE_ROWS, SharedTable
from rangefetch.tasks import Tasks
from rangefetch.units import format_size

log = logging.getLogger(__name__)

_LOGGED_EXCESS = 256 * 1024
_INTERVAL = 0.25
_SWEEP_EVERY = 30.0
_QUOTA_TIMEOUT = 5.0
_QUOTA_LAG = 60.0  # Some file systems take a while to count the space that was given back.
_LEAST_QUOTA = 16 << 20  # A smaller cache is not what has filled one.
_RELEASE_TIMEOUT = 0.75


@dataclass
class Watcher:
    _store: StoreFolder
    _catalog: Catalog
    _indexes: Catalog
    _health: Health
    _ledger: Ledger
    _pages: Pages
    _updates: SegmentUpdates
    _space: Space
    _disk: Disk
    _clock: Clock
    _tasks: Tasks
    _table: SharedTable

    def __post_init__(self) -> None:
        self._queue = self._disk.queue(1)
        self._gave_back, self._epoch = False, 0.0
        self._ok_at = self._clock.now()
        self._quota = LearntQuota(self._store.root)
        self._learnt_at = -math.inf

    async def open(self, *, share: bool = False) -> None:
        self._health.state = "off"
        self._health.counted(0)
        self._table.set(CACHE_ROWS[0], 0)
        self._enable_catalogs(False)
        self._pages.forget_all()
        self._ledger.clear()
        try:
            if self._table.place.is_coordinator:
                await self._queue.run(self._store.open)
                self._table.set(CACHE_ROWS[0], self._epoch + 1)
            if not (epoch := self._held()):
                raise OSError("the daemon does not hold it")
            self._epoch = epoch
            await self._queue.run(self._quota.load)
            folders = await self._queue.run(os.listdir, self._store.objects)
            if self._health.keeps_initial_size:
                await self._indexes.keep_size()
            self._enable_catalogs(True)
            self._tasks.spawn("disk", self._indexes.trim())
            await asyncio.sleep(0)  # The trim begins, so that its excess is not measured.
            await self._measure()
        except OSError as error:
            self._enable_catalogs(False)
            if isinstance(error, InUse) and not share:
                raise
            return self._health.set("off", f"{self._store.root} cannot be used: {error.strerror or error}")
        self._updates.unscanned = set(filter(self._table.place.owns, PREFIXES)).intersection(folders)
        self._health.set("ok")
        self._note_shortage()
        self._scanning = self._tasks.spawn("disk", self._updates.scan_all())
        await asyncio.wait([self._scanning], timeout=0.2)  # A large cache serves while it is still being counted.

    async def release(self) -> None:
        """`run` must have ended. What a slow disk writes late does no harm, since pages prove themselves."""
        health = self._health
        health.released, health.state, health.reason = health.state != "off", "off", "the next daemon has the cache"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RELEASE_TIMEOUT):
                await self._catalog.flush()
                await self._indexes.flush()
        self._enable_catalogs(False)
        await self._tasks.stop(["disk"], _RELEASE_TIMEOUT)
        self._store.close()

    def _held(self) -> float:
        return self._table.row(CACHE_ROWS[0])[self._table.place.coordinator]

    async def _is_intact(self) -> bool:
        if self._table.place.is_coordinator:
            return await self._queue.run(self._store.is_intact)
        return self._held() == self._epoch

    def _enable_catalogs(self, enabled: bool) -> None:
        self._catalog.enable(enabled)
        self._indexes.enable(enabled)

    async def run(self) -> None:
        swept = self._clock.now()
        while True:
            await asyncio.sleep(_INTERVAL if self._health.state == "ok" else 4 * _INTERVAL)
            try:
                await self._check()
            except OSError as error:
                self._health.failed(error)
            if self._clock.now() - swept > _SWEEP_EVERY:
                await self._pages.close_deleted()
                swept = self._clock.now()

    async def _check(self) -> None:
        health = self._health
        if health.state == "off" or not await self._is_intact():
            await self.open(share=True)
            self._catalog.generation += health.state != "off"
            return
        if self._updates.unscanned and self._scanning.done():
            self._scanning = self._tasks.spawn("disk", self._updates.scan_all())
        if max(self._pages.queue.busy_for, self._updates.busy_for) > 3 * DISK_TIMEOUT:
            raise TimeoutError  # Even a busy disk does not take this long over one call.
        await self._measure()
        held = min(self._ledger.held_space, health.pin_limit)
        if self._ledger.allocated > max(health.disk_limit, held, 0) + _LOGGED_EXCESS:
            log.warning("the cache gives space back: its %s", health.room_in_words(), extra={"event": "low_disk"})
        await self._space.shrink()
        await self._free_inodes()
        if health.state == "ok":
            self._ok_at = self._clock.now()
        if self._note_shortage() or health.state == "ok":
            return
        if health.state == "full" and not self._gave_back and self._clock.now() - self._ok_at > _QUOTA_TIMEOUT:
            # A disk can refuse writes while it shows room. Give a little back, but only once each time.
            self._gave_back = True
            await self._space.evict_oldest(self._ledger.allocated // 16)
        began = self._clock.now()
        await self._queue.run(self._store.test_write)
        if self._clock.now() - began < DISK_TIMEOUT and not self._pages.queue.stuck:
            self._gave_back = False
            health.set("ok")

    async def settle(self) -> None:
        with contextlib.suppress(OSError):  # A timeout too. The next check deals with a disk in trouble.
            async with asyncio.timeout(DISK_TIMEOUT):
                await self._catalog.flush()
                await self._measure()
                await self._space.shrink()

    async def _measure(self) -> None:
        before = self._ledger.allocated
        self._learn_quota()
        disk, quota, self._health.overhead = await self._queue.run(self._ask_disk)
        allocated = min(before, self._ledger.allocated)
        if quota is None and (room := self._quota.room(self._clock.wall())):
            quota = Quota(room, max(room - allocated, 0))
            allocated = min(allocated, room)
        self._health.measured(disk, quota, allocated)

    def _ask_disk(self) -> tuple[os.statvfs_result, Quota | None, int]:
        self._quota.save()
        root = self._store.root
        return self._disk.space(root), self._disk.quota(root), self._catalog.size() + self._indexes.size()

    def _learn_quota(self) -> None:
        refused, self._health.refused_by_quota = self._health.refused_by_quota, False
        rested = self._clock.now() - self._learnt_at > _QUOTA_LAG
        if refused and rested and self._ledger.allocated >= _LEAST_QUOTA:
            self._learnt_at = self._clock.now()
            self._quota.learn(self._ledger.allocated, self._clock.wall())
            log.warning(
                "a quota refused a write when the cache held %s. That is its disk's end for a day, or until a reload",
                format_size(self._ledger.allocated),
                extra={"event": "quota"},
            )

    def forget_quota(self) -> None:
        if self._quota.room(self._clock.wall()):
            self._quota.learn(0, 0.0)

    async def _free_inodes(self) -> None:
        ledger = self._ledger
        target = ledger.files - -(-self._health.inodes_short // 2)  # Each file usually has a folder too.
        while ledger.files > target:
            if not await self._space.evict_oldest(2 * SEGMENT, floor=True):
                return

    def _note_shortage(self) -> bool:
        if shortage := self._health.shortage():
            self._gave_back = True
            self._health.set("full", shortage)
        return bool(shortage)
