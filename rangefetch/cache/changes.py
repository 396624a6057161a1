"""Changing segment files: writing, evicting and dropping damage, and counting what is there.

All changes to one object's files run in order in one queue, and reach the ledger in that same order.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from rangefetch.cache.catalog import Catalog
from rangefetch.cache.disk import Disk, DiskQueue
from rangefetch.cache.files import SegmentChange, SegmentFiles
from rangefetch.cache.health import Health
from rangefetch.cache.ledger import Ledger, Segment, Victim
from rangefetch.cache.pages import Pages
from rangefetch.cache.record import Record
from rangefetch.protocol import segment
from rangefetch.ranges import PAGE, SEGMENT, Span, merge, segment_end
from rangefetch.stats import Stats
from rangefetch.tasks import Tasks

log = logging.getLogger(__name__)

PREFIXES = tuple(f"{number:02x}" for number in range(256))
"""Each is a folder, for the ETags that begin with it."""

_MAX_UNWRITTEN = 96 * 1024 * 1024
_WRITE_COST = 16 * 1024  # A new file's header, table and folder.


class Changes:
    def __init__(
        self,
        files: SegmentFiles,
        catalog: Catalog,
        health: Health,
        ledger: Ledger,
        pages: Pages,
        disk: Disk,
        stats: Stats,
        tasks: Tasks,
    ) -> None:
        self.unscanned: set[str] = set()
        """The prefixes whose files the ledger may not know yet."""
        self.damage: asyncio.Queue[tuple[Record, list[Span]]] = asyncio.Queue()
        self.queues = [disk.queue(1) for _ in range(4)]
        self._files = files
        self._catalog = catalog
        self._health = health
        self._ledger = ledger
        self._pages = pages
        self._stats = stats
        self._tasks = tasks
        self._room = asyncio.Lock()
        self._reserved = 0
        self._unwritten = 0

    def queue_for(self, etag: str) -> DiskQueue:
        """An object's key or a prefix gives the same queue as its ETags."""
        return self.queues[int(etag[:2], 16) % len(self.queues)]

    async def scan(self, prefix: str) -> None:
        if prefix not in self.unscanned:
            return
        try:
            found = await self.queue_for(prefix).run(self._files.scan, prefix)
        except OSError as error:
            return self._health.failed(error)
        if prefix in self.unscanned:
            self.unscanned.remove(prefix)
            for version in sorted(found, key=lambda version: version.modified):
                for number, allocated in version.allocated.items():
                    self._ledger.resize(version.record, number, allocated)

    async def scan_all(self) -> None:
        for prefix in PREFIXES:
            await self.scan(prefix)

    async def inspect(self, record: Record, start: int, end: int) -> bool:
        change = await self._change(record, start // SEGMENT, self._files.inspect, record, start, end)
        return change is not None and change.damaged

    def write(self, record: Record, start: int, data: bytes, ahead: bool) -> asyncio.Task[bool] | None:
        end = start + len(data)
        if start % PAGE or (end % PAGE and end != record.size) or end > segment_end(start):
            raise ValueError("not whole pages of one segment")  # They would get valid sums in the wrong places.
        if self._health.state != "ok":
            return None
        if not ahead and (self._unwritten > _MAX_UNWRITTEN or self.queue_for(record.etag).stuck):
            return None
        self._unwritten += len(data)
        return self._tasks.spawn("disk", self._write(record, start, data, ahead), must_finish=True)

    async def _write(self, record: Record, start: int, data: bytes, ahead: bool) -> bool:
        number, cost = start // SEGMENT, len(data) + _WRITE_COST
        try:
            part = self._ledger.segment(record, number)
            part.ahead |= ahead
            if not await self.make_room(cost, part):
                return False
            self._reserved += cost
            try:
                owner = part.owner
                if not owner.allocated and owner.record.facts and self._ledger.newest.get(record.key) is owner:
                    self._catalog.put_record(owner.record)  # It was dropped with the version's last page.
                sums = segment.sums(data, segment.seed(record.etag) + start // PAGE)
                change = await self._change(record, number, self._files.write, record, start, data, sums)
            finally:
                self._reserved -= cost
            if change is not None:
                self._ledger.wrote(record, start, start + len(data), self._health.capacity, ahead)
            return change is not None
        finally:
            self._unwritten -= len(data)

    async def make_room(self, needed: int, wanted: Segment | None) -> bool:
        """Evict until `needed` more bytes fit. False if they cannot."""

        def excess() -> int:
            return self._ledger.allocated + self._reserved + needed - self._health.capacity

        if excess() <= 0:
            return True
        if needed + self._ledger.held_bytes > self._health.capacity and wanted is not None:
            return False
        async with self._room:
            while excess() > 0:
                floor = wanted is None and self._ledger.allocated > self._health.disk_limit
                victim = self._ledger.victim(excess(), self._health.capacity, wanted, floor=floor)
                if victim is None and self._reserved and wanted is not None:
                    await asyncio.sleep(0.005)  # Other writes are about to finish, and can then be evicted.
                elif victim is None or not await self.evict(victim, counted=True):
                    return False
        return True

    async def evict(self, victim: Victim, *, counted: bool = False) -> bool:
        part = victim.segment
        record, before = part.owner.record, part.allocated
        if counted and self._ledger.is_held(record.key):
            message = "%s is pinned or being prefetched, but gives way to --min-free"
            log.warning(message, record.url, extra={"event": "pin_evicted"})
        change = await self._change(record, part.number, lambda _: self._files.evict(record, *victim[1:]))
        if change is None:
            return False
        self._stats.evicted += max(before - change.allocated, 0) if counted else 0
        if counted and not part.owner.allocated and self._ledger.newest.get(record.key) is part.owner:
            self._catalog.drop_record(record)
        return True

    async def _change(
        self, record: Record, number: int, action: Callable[..., SegmentChange], *arguments: Any
    ) -> SegmentChange | None:
        """Run an action in the object's queue. Its last argument says whether the segment's file should exist."""
        if self._health.state == "off":
            return None
        future = self.queue_for(record.etag).run(self._act, record, number, action, arguments)
        future.add_done_callback(partial(self._changed, record, number))
        await asyncio.wait([future])  # Not cancelled with its caller, or the ledger would miss the result.
        return None if future.exception() or future.result().error else future.result()

    def _act(
        self, record: Record, number: int, action: Callable[..., SegmentChange], arguments: tuple[Any, ...]
    ) -> SegmentChange:
        # The ledger is updated a moment after each action, so `removed` notes what this queue has just deleted.
        part = self._ledger.find(record.etag, number)
        try:
            change = action(*arguments, bool(part and part.allocated and not part.removed))
        except OSError as error:
            change = self._files.after_error(error, record, number)
        if part is not None:
            part.removed = not change.allocated
        return change

    def _changed(self, record: Record, number: int, future: asyncio.Future[SegmentChange]) -> None:
        if (error := future.exception()) is not None:
            if not isinstance(error, OSError):
                raise error
            return self._health.failed(error)
        change = future.result()
        before = self._ledger.segment(record, number).allocated
        self._ledger.resize(record, number, change.allocated)
        if change.error is not None:
            self._health.failed(change.error)
        if change.damaged or not change.allocated:
            self._pages.forget(record.etag, number)
        if change.damaged:
            self._stats.corruptions += 1
            message = "%s: damaged pages in segment %d of its cache were dropped"
            log.warning(message, record.url, number, extra={"event": "corruption"})
            whole = (number * SEGMENT, min(number * SEGMENT + SEGMENT, record.size))
            was_whole = change.unknown_loss and before >= whole[1] - whole[0]
            self.damage.put_nowait((record, [whole] if was_whole else merge(change.lost)))
