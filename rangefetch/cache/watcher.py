"""Looking after the cache's folder and disk: opening it, giving space back, and recovering after trouble."""

import asyncio
import contextlib
import logging
import os
import time

from rangefetch.cache.cache import SHELVES, Cache
from rangefetch.cache.store import InUse
from rangefetch.cache.workers import PATIENCE, Workers
from rangefetch.ranges import SEGMENT
from rangefetch.units import format_size

log = logging.getLogger(__name__)

_NOTEWORTHY = 256 * 1024
_INTERVAL = 0.25
_DESCRIPTOR_AGE = 30.0


class Watcher:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._health = cache.health
        self._worker = Workers(1)
        self._scanning: asyncio.Task[None] | None = None
        self._relieved = False

    async def open(self, *, share: bool = False) -> None:
        """Raises InUse if another daemon has the folder, unless `share` says to do without it then."""
        cache = self._cache
        self._health.state = "off"
        cache.catalog.enable(False)
        cache.pages.forget_all()
        for stored in list(cache.ledger.versions.values()):
            for number in list(stored.segments):
                cache.ledger.resize(stored.record, number, 0)
        try:
            await self._worker.run(cache.store.open)
            await self._measure()
            shelves = await self._worker.run(os.listdir, cache.store.objects)
        except OSError as error:
            if isinstance(error, InUse) and not share:
                raise
            return self._health.set("off", f"{cache.store.root} cannot be used: {error.strerror or error}")
        cache.catalog.enable(True)
        cache.unscanned = set(SHELVES).intersection(shelves)
        self._health.set("ok")
        self._judge_space()
        self._scanning = asyncio.create_task(self._scan())
        await asyncio.wait([self._scanning], timeout=0.2)  # A large cache serves while it is still being counted.

    async def _scan(self) -> None:
        for shelf in SHELVES:
            await self._cache.scan(shelf)

    async def run(self) -> None:
        swept = time.monotonic()
        while True:
            await asyncio.sleep(_INTERVAL if self._health.state == "ok" else 4 * _INTERVAL)
            try:
                await self._look()
            except OSError as error:
                self._health.failed(error)
            if time.monotonic() - swept > _DESCRIPTOR_AGE:
                self._cache.pages.forget_all()
                swept = time.monotonic()

    async def _look(self) -> None:
        cache, health = self._cache, self._health
        if health.state == "off" or not await self._worker.run(cache.store.is_intact):
            await self.open(share=True)
            for callback in cache.catalog.on_loss if health.state != "off" else ():
                callback()
            return
        if cache.unscanned and self._scanning is not None and self._scanning.done():
            self._scanning = asyncio.create_task(self._scan())
        if cache.hanging:
            raise TimeoutError
        await self._measure()
        if cache.ledger.allocated > max(health.disk_limit, 0) + _NOTEWORTHY:
            log.warning(
                "the cache gives space back: its disk has %s free, and --min-free asks for %s",
                format_size(health.free),
                format_size(health.floor),
                extra={"event": "low_disk"},
            )
        await cache.make_room(0, None)
        await self._free_inodes()
        if self._judge_space() or health.state == "ok":
            return
        if health.state == "full" and not self._relieved:
            # A quota can refuse writes while the disk shows room. Give a little back, but only once each time.
            self._relieved = True
            if victim := cache.ledger.victim(cache.ledger.allocated // 16, 0, None):
                await cache.evict(victim, counted=True)
        began = time.monotonic()
        await self._worker.run(cache.store.exercise)
        if time.monotonic() - began < PATIENCE and not cache.readers.stuck:
            self._relieved = False
            health.set("ok")

    async def settle(self) -> None:
        """Make room for what the catalog has gained, now rather than at the next look."""
        with contextlib.suppress(OSError):  # A timeout too: a disk in trouble is the next look's business.
            async with asyncio.timeout(PATIENCE):
                await self._cache.catalog.flush()
                await self._measure()
                await self._cache.make_room(0, None)

    async def _measure(self) -> None:
        cache = self._cache
        before = cache.ledger.allocated
        disk, self._health.overhead = await self._worker.run(
            lambda: (os.statvfs(cache.store.root), cache.catalog.size())
        )
        self._health.measured(disk, min(before, cache.ledger.allocated))

    async def _free_inodes(self) -> None:
        ledger = self._cache.ledger
        target = ledger.files - -(-self._health.inodes_short // 2)  # Each file usually has a folder too.
        while ledger.files > target and (victim := ledger.victim(2 * SEGMENT, 0, None, floor=True)):
            if not await self._cache.evict(victim, counted=True):
                return

    def _judge_space(self) -> bool:
        if shortage := self._health.shortage():
            self._relieved = True
            self._health.set("full", shortage)
        return bool(shortage)
