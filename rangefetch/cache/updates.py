"""Changing segment files in order, and counting what is there.

All changes to one object's files run in one queue, and reach the ledger in that same order.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rangefetch.cache.disk import Disk, DiskQueue
from rangefetch.cache.files import ScannedVersion, SegmentChange, SegmentFiles
from rangefetch.cache.health import Health
from rangefetch.cache.holds import SegmentName
from rangefetch.cache.ledger import Ledger
from rangefetch.cache.pages import Pages
from rangefetch.cache.record import Record
from rangefetch.protocol import segment
from rangefetch.ranges import PAGE, SEGMENT, Span, merge
from rangefetch.stats import Stats, charge
from rangefetch.tasks import SingleFlight

log = logging.getLogger(__name__)

PREFIXES = tuple(f"{number:02x}" for number in range(256))
"""Each is a folder, for the ETags that begin with it."""

_SPARSE = 256 * 1024  # A file that begins with less is being read at random.
_MAX_DAMAGE = 10_000  # What is lost beyond this is left to its next reader.


@dataclass(slots=True)
class _UnderWay:
    """The changes to one segment that have not reached the ledger."""

    exists: bool
    """Whether its file should. The queue's thread keeps this up to date, since it knows before the ledger does."""
    futures: set[asyncio.Future[Any]] = field(default_factory=set)


class SegmentUpdates:
    def __init__(
        self,
        files: SegmentFiles,
        health: Health,
        ledger: Ledger,
        pages: Pages,
        disk: Disk,
        stats: Stats,
    ) -> None:
        self.unscanned: set[str] = set()
        """The prefixes whose files the ledger may not know yet."""
        self.damage: asyncio.Queue[tuple[Record, list[Span]]] = asyncio.Queue()
        self.queues = [disk.queue(1) for _ in range(4)]
        self._files = files
        self._health = health
        self._ledger = ledger
        self._pages = pages
        self._stats = stats
        self._under_way: dict[SegmentName, _UnderWay] = {}
        self._scans = SingleFlight[asyncio.Future[list[ScannedVersion]]]()

    @property
    def busy_for(self) -> float:
        return max(queue.busy_for for queue in self.queues)

    def queue_for(self, version_id: str) -> DiskQueue:
        """An object's key or a prefix gives the same queue as its version ids."""
        return self.queues[int(version_id[:2], 16) % len(self.queues)]

    async def scan(self, prefix: str) -> None:
        def start() -> asyncio.Future[list[ScannedVersion]]:
            scan = self.queue_for(prefix).run(self._files.scan, prefix)
            scan.add_done_callback(partial(self._scanned, prefix))
            return scan

        if prefix in self.unscanned and not self._health.released:
            await asyncio.wait([self._scans.join(prefix, start)])

    def _scanned(self, prefix: str, scan: asyncio.Future[list[ScannedVersion]]) -> None:
        try:
            found = scan.result()
        except OSError as error:
            return self._health.failed(error)
        if prefix in self.unscanned:
            self.unscanned.remove(prefix)
            for version in sorted(found, key=lambda version: version.modified):
                for number, allocated in version.allocated.items():
                    self._ledger.resize(version.record, number, allocated)
                    self._health.counted(self._health.initial_size + allocated)

    async def scan_all(self) -> None:
        for prefix in PREFIXES:
            await self.scan(prefix)

    async def inspect(self, record: Record, start: int, end: int) -> bool:
        change = await self._change(record, start // SEGMENT, self._files.inspect, record, start, end)
        return change is not None and change.damaged

    async def rewrite_header(self, record: Record, number: int) -> None:
        await self._change(record, number, self._files.rewrite_header, record, number)

    async def evict(self, record: Record, start: int, end: int, most: int, keep: int = 0) -> int | None:
        """Returns the bytes that were freed, or None if the disk failed."""
        number = start // SEGMENT
        before, action = self._allocated(record, number), partial(self._files.evict, record, start, end, most, keep)
        if (change := await self._change(record, number, lambda _: action())) is None:
            return None
        if change.only_kept:
            self._ledger.note_only_held((record.version_id, number), keep)
        return max(before - change.allocated, 0)

    async def write(self, record: Record, start: int, data: bytes | memoryview) -> bool:
        sums = segment.sums(data, segment.seed(record.version_id) + start // PAGE)
        number = start // SEGMENT

        def write(expected: bool) -> SegmentChange:
            change = self._files.write(record, start, data, sums, expected)
            if not expected and len(data) < min(record.size, _SPARSE):  # The next read of the file needs no thread.
                with contextlib.suppress(OSError):
                    change.opened = segment.Descriptor(self._files.path(record, number), record.version_id)
            return change

        return await self._change(record, number, write) is not None

    def _allocated(self, record: Record, number: int) -> int:
        part = self._ledger.find(record.version_id, number)
        return part.allocated if part else 0

    async def _await(self, name: SegmentName, under_way: _UnderWay, future: asyncio.Future[Any]) -> None:
        def ended(_: object) -> None:
            under_way.futures.remove(future)
            if not under_way.futures:
                del self._under_way[name]

        self._under_way[name] = under_way
        under_way.futures.add(future)
        future.add_done_callback(ended)
        await asyncio.wait([future])  # Not cancelled with its caller, or the ledger would miss the result.

    async def _change(
        self, record: Record, number: int, action: Callable[..., SegmentChange], *arguments: Any
    ) -> SegmentChange | None:
        """Run an action in the object's queue. Its last argument says whether the segment's file should exist."""
        if self._health.state == "off":
            return None
        under_way = self._under_way.get((record.version_id, number)) or _UnderWay(bool(self._allocated(record, number)))

        def act() -> SegmentChange:
            try:
                change = action(*arguments, under_way.exists)
            except OSError as error:
                change = self._files.after_error(error, record, number)
            under_way.exists = bool(change.allocated)
            return change

        future = self.queue_for(record.version_id).run(act)
        future.add_done_callback(partial(self._changed, record, number))
        await self._await((record.version_id, number), under_way, future)
        return None if future.exception() or future.result().error else future.result()

    def _changed(self, record: Record, number: int, future: asyncio.Future[SegmentChange]) -> None:
        if (error := future.exception()) is not None:
            if not isinstance(error, OSError):
                raise error
            return self._health.failed(error)
        change, before = future.result(), self._allocated(record, number)
        self._ledger.resize(record, number, change.allocated)
        if change.error is not None:
            self._health.failed(change.error)
        if change.damaged or not change.allocated:
            self._pages.forget(record.version_id, number)
        self._pages.keep_open(record, number, change.opened)
        if change.damaged:
            self._stats.corruptions += 1
            charge("corruptions")
            message = "%s: damaged pages in segment %d of its cache were dropped"
            log.warning(message, record.url, number, extra={"event": "corruption"})
            whole = (number * SEGMENT, min(number * SEGMENT + SEGMENT, record.size))
            was_whole = change.unknown_loss and before >= whole[1] - whole[0]
            if self.damage.qsize() < _MAX_DAMAGE:
                self.damage.put_nowait((record, [whole] if was_whole else merge(change.lost)))
