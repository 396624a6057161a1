"""Changing segment files in order.

All changes to one slot's files on one disk run in one queue, and reach the ledger in that same order.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rangefetch.cache.disk import DISK_TIMEOUT
from rangefetch.cache.files import SegmentChange
from rangefetch.cache.ledger import Ledger
from rangefetch.cache.pages import OpenSegment, Pages
from rangefetch.cache.record import Record
from rangefetch.cache.room import Room
from rangefetch.cache.volume import Volume
from rangefetch.protocol import segment
from rangefetch.ranges import PAGE, SEGMENT, Span, merge
from rangefetch.stats import Stats, charge

log = logging.getLogger(__name__)

_SPARSE = 256 * 1024  # A file that begins with less is being read at random.
_MAX_DAMAGE = 10_000  # What is lost beyond this is left to its next reader.
_LEAST_DIRECT = 512 * 1024  # Filling the kernel's page cache costs more CPU than receiving the bytes does.
_DISK_IS_BEHIND = 48 * 1024 * 1024  # With more than this unwritten, the page cache takes what the disk cannot.

Action = Callable[[bool], SegmentChange]
"""It runs in the slot's queue, and is told whether the segment's file should exist."""


@dataclass(slots=True)
class _UnderWay:
    """The changes to one file that have not reached the ledger."""

    exists: bool
    """Whether it should. The queue's thread keeps this up to date, since it knows before the ledger does."""
    futures: set[asyncio.Future[Any]] = field(default_factory=set)


class SegmentUpdates:
    def __init__(self, ledger: Ledger, pages: Pages, room: Room, stats: Stats) -> None:
        self.damage: asyncio.Queue[tuple[Record, list[Span]]] = asyncio.Queue()
        self._ledger = ledger
        self._pages = pages
        self._room = room
        self._stats = stats
        self._under_way: dict[tuple[Volume, str, int], _UnderWay] = {}

    @property
    def are_idle(self) -> bool:
        return not self._under_way

    async def inspect(self, record: Record, start: int, end: int) -> bool:
        if (volume := self._room.home(record.version_id, start // SEGMENT)) is None:
            return False
        change = await self._change(volume, record, start // SEGMENT, partial(volume.files.inspect, record, start, end))
        return change is not None and change.damaged

    async def rewrite_header(self, record: Record, number: int) -> None:
        if volume := self._room.home(record.version_id, number):
            await self._change(volume, record, number, partial(volume.files.rewrite_header, record, number))

    async def evict(self, record: Record, start: int, end: int, most: int, keep: int = 0) -> int | None:
        """Returns the bytes that were freed, or None if the disk failed."""
        if (volume := self._room.home(record.version_id, number := start // SEGMENT)) is None:
            return 0
        before, action = (
            self._allocated(volume, record, number),
            partial(volume.files.evict, record, start, end, most, keep),
        )
        if (change := await self._change(volume, record, number, lambda _: action())) is None:
            return None
        if change.only_kept:
            self._ledger.note_only_held((record.version_id, number), keep)
        return max(before - change.allocated, 0)

    async def write(
        self, volume: Volume, record: Record, start: int, data: bytes | memoryview, read_soon: bool
    ) -> bool:
        sums = segment.sums(data, segment.seed(record.version_id) + start // PAGE)
        number, opened = start // SEGMENT, None

        def write(expected: bool) -> SegmentChange:
            nonlocal opened
            direct = len(data) >= _LEAST_DIRECT and volume.unwritten <= _DISK_IS_BEHIND and not read_soon
            change = volume.files.write(record, start, data, sums, expected, direct)
            if not expected and len(data) < min(record.size, _SPARSE):  # The next read of the file needs no thread.
                with contextlib.suppress(OSError):
                    opened = OpenSegment(volume, record, number)
            return change

        volume.unwritten += len(data)
        try:
            written = await self._change(volume, record, number, write) is not None
        finally:
            volume.unwritten -= len(data)
        if opened and self._allocated(volume, record, number):
            self._pages.keep_open(record, number, opened)
        return written

    def disown(self, volume: Volume, record: Record, number: int) -> None:
        """Leave a file out of the ledger, until its slot is scanned again."""
        if self._allocated(volume, record, number):
            self._ledger.resize(record, number, 0)
            self._pages.forget(record.version_id, number)
        if volume.has_pages and record.version_id[:2] not in volume.unscanned:
            volume.unscanned.add(record.version_id[:2])
            volume.estimates[record.version_id[:2]] = 0
        self._room.publish(volume)

    def _allocated(self, volume: Volume, record: Record, number: int) -> int:
        part = self._ledger.find(record.version_id, number)
        return part.allocated if part and part.disk == volume.number else 0

    async def _change(self, volume: Volume, record: Record, number: int, action: Action) -> SegmentChange | None:
        """None if it failed. A sick disk is not waited for while there is another to go on with."""
        if volume.health.state == "off":
            return None
        name = volume, record.version_id, number
        under_way = self._under_way.setdefault(name, _UnderWay(bool(self._allocated(volume, record, number))))

        def act() -> SegmentChange:
            try:
                change = action(under_way.exists)
            except OSError as error:
                change = volume.files.after_error(error, record, number)
            under_way.exists = bool(change.allocated)
            return change

        def ended(future: asyncio.Future[SegmentChange]) -> None:
            under_way.futures.remove(future)
            if not under_way.futures:
                del self._under_way[name]
            self._changed(volume, record, number, future)

        under_way.futures.add(future := volume.queue_for(record.version_id).run(act))
        future.add_done_callback(ended)
        while future in under_way.futures:  # It is not cancelled with its caller, or the ledger would miss the result.
            await asyncio.wait([future], timeout=DISK_TIMEOUT if len(self._room.volumes) > 1 else None)
            if not future.done() and not volume.is_usable and self._room.health.state == "ok":
                return None
        return None if future.exception() or future.result().error else future.result()

    def _changed(self, volume: Volume, record: Record, number: int, future: asyncio.Future[SegmentChange]) -> None:
        if (error := future.exception()) is not None:
            if not isinstance(error, OSError):
                raise error
            return volume.health.failed(error)
        change, before = future.result(), self._allocated(volume, record, number)
        if not volume.has_pages or self._room.home(record.version_id, number) not in (None, volume):
            return self.disown(volume, record, number)
        self._ledger.resize(record, number, change.allocated, volume.number)
        self._room.publish(volume)
        if change.error is not None:
            volume.health.failed(change.error)
        if change.damaged or not change.allocated:
            self._pages.forget(record.version_id, number)
        if change.damaged:
            self._stats.corruptions += 1
            charge("corruptions")
            message = "%s: damaged pages in segment %d of its cache were dropped"
            log.warning(message, record.url, number, extra={"event": "corruption"})
            whole = (number * SEGMENT, min(number * SEGMENT + SEGMENT, record.size))
            was_whole = change.unknown_loss and before >= whole[1] - whole[0]
            if self.damage.qsize() < _MAX_DAMAGE:
                self.damage.put_nowait((record, [whole] if was_whole else merge(change.lost)))
