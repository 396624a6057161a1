"""The half of `Cache` that reads pages. For another shard's object it only looks, and damage is a plain miss."""

import asyncio
import contextlib
from collections.abc import Iterator

from rangefetch.cache.counting import Counting
from rangefetch.cache.disk import DISK_TIMEOUT
from rangefetch.cache.pages import Pages
from rangefetch.cache.record import Record
from rangefetch.cache.room import Room
from rangefetch.cache.updates import SegmentUpdates
from rangefetch.ranges import PAGE, SEGMENT, Span, merge, page_floor, segment_end

BLOCK = 512 * 1024
"""So much stays in a core's own cache while it is read, verified and sent."""

_NOTHING = memoryview(b"")


class Reading:
    def __init__(self, counting: Counting, pages: Pages, room: Room, updates: SegmentUpdates) -> None:
        self._counting = counting
        self._pages = pages
        self._room = room
        self._updates = updates
        self._block = memoryview(bytearray(BLOCK))

    def may_have(self, record: Record, offset: int) -> bool:
        """Whether the segment with this offset has a file, or may have one that this process does not know of."""
        if not self._room.place.owns(record.version_id):
            return any(volume.has_pages for volume in self._room.volumes)
        return bool(self._room.places(record.version_id, offset // SEGMENT))

    def read_now(self, record: Record, start: int, end: int) -> memoryview | None:
        """As `read`, but None where that would have to wait."""
        return self._pages.read_now(record, start, end)

    def blocks_now(self, record: Record, start: int, end: int) -> Iterator[memoryview]:
        """As `read_now`, a block at a time. Each block overwrites the last, so the caller must keep none."""
        while start < end and (block := self._pages.read_now(record, start, min(start + BLOCK, end), self._block)):
            yield block
            start += len(block)

    async def read(self, record: Record, start: int, end: int, *, even_if_slow: bool = False) -> memoryview:
        """Verified pages from the boundary `start` on, at most up to `end` and within one segment. Empty is a miss.

        A sick disk is left alone, unless `even_if_slow` says that the origin is no better.
        """
        data = await self._read(record, start, end, even_if_slow)
        if data is None and await self._scan(record, even_if_slow):  # Its file may have had its name of format 1.
            data = await self._read(record, start, end, even_if_slow)
        return data or _NOTHING

    async def _read(self, record: Record, start: int, end: int, even_if_slow: bool) -> memoryview | None:
        """None if no file was found."""
        for volume in self._room.places(record.version_id, start // SEGMENT):
            if not (even_if_slow or volume.is_readable):
                continue
            if (data := self._pages.read_now(record, start, end)) is not None:
                return data
            try:
                found = await self._pages.read(volume, record, start, end, even_if_slow)
                if found.suspect and self._room.home(record.version_id, start // SEGMENT):
                    async with asyncio.timeout(2 * DISK_TIMEOUT):
                        await self._updates.inspect(record, start, end)
                if found.file:
                    return found.data
            except OSError as error:
                volume.health.failed(error)
        return None

    async def _scan(self, record: Record, even_if_slow: bool = False) -> bool:
        """Have its slot counted, if that is quick. False if there was no need."""
        if self._room.is_scanned(record.version_id):
            return False
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout((30 if even_if_slow else 2) * DISK_TIMEOUT):
                await self._counting.scan(record.version_id[:2])
        return True

    async def gaps(self, record: Record, start: int, end: int) -> list[Span]:
        """The parts of a span, from a page boundary on, that the tables do not claim. No page is verified."""
        gaps = []
        while start < end:
            stop = min(segment_end(start), end)
            claimed = await self._claimed(record, start, stop)
            if not claimed and await self._scan(record):
                claimed = await self._claimed(record, start, stop)
            for first, last in (*claimed, (stop, stop)):
                gaps.append((start, min(first, stop)))
                start = last
            start = stop
        return merge(gaps)

    async def _claimed(self, record: Record, start: int, end: int) -> list[Span]:
        for volume in self._room.places(record.version_id, start // SEGMENT):
            try:
                if volume.is_readable and (
                    claimed := await volume.reads.soon(volume.files.claimed, record, start, end)
                ):
                    return claimed
            except OSError as error:
                volume.health.failed(error)
        return []

    def lacks_now(self, record: Record, start: int, end: int) -> bool:
        """Whether it is known at once that no page is cached of a span, as far as that lies in its first segment."""
        return not self.may_have(record, start) or self._pages.lacks_now(record, start, end)

    async def lacks(self, record: Record, offset: int) -> bool:
        """Whether the page with this offset is certainly not cached."""
        page = page_floor(offset)
        if await self.read(record, page, min(page + PAGE, record.size)):
            return False
        return all(volume.is_readable for volume in self._room.places(record.version_id, page // SEGMENT))

    def is_readable(self) -> bool:
        """While this is false, every page counts as missing."""
        return any(volume.is_readable for volume in self._room.present)

    async def inspect(self, record: Record, start: int, end: int) -> bool:
        """Verify a span within one segment, and drop and count what is damaged. True if anything was."""
        await self._counting.scan(record.version_id[:2])
        return await self._updates.inspect(record, start, end)
