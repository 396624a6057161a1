"""The cache, as all other code sees it. A disk that fails causes misses and skipped writes, never an exception."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from rangefetch.cache.catalog import Catalog
from rangefetch.cache.changes import Changes
from rangefetch.cache.disk import PATIENCE, Disk
from rangefetch.cache.files import SegmentFiles
from rangefetch.cache.health import CacheState as CacheState
from rangefetch.cache.health import Health
from rangefetch.cache.ledger import Ledger, Victim
from rangefetch.cache.pages import Pages
from rangefetch.cache.record import Record
from rangefetch.cache.saved import SavedFolder
from rangefetch.cache.store import StoreFolder
from rangefetch.cache.watcher import Watcher
from rangefetch.clock import Clock
from rangefetch.config import Settings
from rangefetch.ranges import SEGMENT, Span, merge, segment_end
from rangefetch.stats import Stats
from rangefetch.tasks import Tasks

_NOTHING = memoryview(b"")


class CacheUsage(NamedTuple):
    size: int
    held: int
    """The part of `size` that pins and running jobs hold."""
    files: int
    max_size: int
    free: int
    floor: int
    limited_by_disk: bool
    """Whether the floor, rather than `max_size`, sets the capacity."""


class CachedVersion(NamedTuple):
    record: Record
    segments: dict[int, int]
    """The bytes that each segment takes on disk, by its number."""
    allocated: int
    held: bool


class Cache:
    def __init__(
        self,
        settings: Settings,
        group: int | None,
        disk: Disk,
        clock: Clock,
        stats: Stats,
        tasks: Tasks,
        most_open: int,
    ) -> None:
        self._stats = stats
        self._store = store = StoreFolder(settings.cache_dir, group)
        self._catalog = catalog = Catalog(store.root / "catalog", disk.queue(1), tasks)
        self._health = health = Health(settings.max_size, settings.min_free, clock, stats)
        self._ledger = ledger = Ledger()
        self._pages = pages = Pages(store.objects, most_open, disk, clock)
        self._files = SegmentFiles(store)
        self._changes = Changes(self._files, catalog, health, ledger, pages, disk, stats, tasks)
        self._watcher = Watcher(store, catalog, health, ledger, pages, self._changes, disk, clock, tasks)
        self._saving = disk.queue(1)
        self.objects_path = store.objects
        """Where clients find the segment files."""

    # The folder and its state

    async def open(self, *, share: bool = False) -> None:
        """Raises if another daemon has the folder, unless `share` says to do without it then."""
        await self._watcher.open(share=share)

    async def watch(self) -> None:
        """Keep to the limits and recover from trouble, for ever. Pins must be held before it starts."""
        await self._watcher.run()

    async def settle(self) -> None:
        """Make room for what the catalog has gained, without waiting for the next check."""
        await self._watcher.settle()

    @property
    def state(self) -> CacheState:
        return self._health.state

    @property
    def reason(self) -> str:
        """Why the state is not "ok"."""
        return self._health.reason

    @property
    def capacity(self) -> int:
        return self._health.capacity

    @property
    def generation(self) -> int:
        """It changes when the folder or its catalog starts afresh, so that owners can save their data again."""
        return self._catalog.generation

    def usage(self) -> CacheUsage:
        health, ledger = self._health, self._ledger
        by_disk = health.disk_limit < health.max_size - health.overhead
        sizes = ledger.allocated, ledger.held_bytes, ledger.files, health.max_size, health.free, health.floor
        return CacheUsage(*sizes, by_disk)

    # Records, tar indexes and saved files

    async def lookup(self, key: str) -> Record | None:
        """The version of an object that is on record."""
        if self._health.state == "off":
            return None
        record = None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(4 * PATIENCE):
                record = await self._catalog.get_record(key)
                if record is None and not self._changes.queue_for(key).stuck:
                    await self._changes.scan(key[:2])
        stored = self._ledger.newest.get(key)
        if record is None and stored is not None and stored.allocated and stored.record.facts:
            record = stored.record
        if record is not None and (stored := self._ledger.versions.get(record.etag)):
            stored.record = record
        return record

    def remember(self, record: Record) -> None:
        self._catalog.put_record(record)
        if stored := self._ledger.versions.get(record.etag):
            stored.record = record
            self._ledger.newest[record.key] = stored

    def forget(self, record: Record) -> None:
        """Delete a version's record and tar index. `remove` deletes its pages."""
        self._catalog.drop_record(record)
        if stored := self._ledger.versions.get(record.etag):
            stored.record = replace(stored.record, facts="")

    async def get_index(self, etag: str) -> bytes | None:
        return await self._catalog.get(f"index:{etag}")

    async def put_index(self, etag: str, index: bytes) -> None:
        await self._catalog.put(f"index:{etag}", index)

    def saved_folder(self, name: str) -> SavedFolder:
        return SavedFolder(self._store.root / name, self._health, self._saving)

    # Pages

    def may_have(self, record: Record, offset: int) -> bool:
        """Whether the segment with this offset has a file, or may have one that has not been counted yet."""
        if self._health.state == "off":
            return False
        part = self._ledger.find(record.etag, offset // SEGMENT)
        return bool(part and part.allocated) or record.etag[:2] in self._changes.unscanned

    def read_now(self, record: Record, start: int, end: int) -> memoryview | None:
        """As `read`, but None where that would have to wait."""
        return None if self._health.state == "sick" else self._pages.read_now(record, start, end)

    async def read(self, record: Record, start: int, end: int, *, insist: bool = False) -> memoryview:
        """Verified pages from the boundary `start` on, at most up to `end` and within one segment. Empty is a miss.

        A sick disk is left alone, unless the caller insists because the origin is no better.
        """
        if not self.may_have(record, start) or not (insist or self._is_readable()):
            return _NOTHING
        if (data := self._pages.read_now(record, start, end)) is not None:
            return data
        try:
            data, suspect = await self._pages.read(record, start, end, insist)
            if suspect:
                async with asyncio.timeout(2 * PATIENCE):
                    await self.inspect(record, start, end)
            return data
        except OSError as error:
            self._health.failed(error)
            return _NOTHING

    async def gaps(self, record: Record, start: int, end: int) -> list[Span]:
        """The parts of a span, from a page boundary on, that the tables do not claim. No page is verified."""
        gaps = []
        while start < end:
            stop, claimed = min(segment_end(start), end), []
            if self.may_have(record, start) and self._is_readable():
                try:
                    claimed = await self._pages.queue.soon(self._files.claimed, record, start, stop)
                except OSError as error:
                    self._health.failed(error)
            for first, last in (*claimed, (stop, stop)):
                gaps.append((start, min(first, stop)))
                start = last
            start = stop
        return merge(gaps)

    def _is_readable(self) -> bool:
        return self._health.state != "sick" and not self._pages.queue.stuck

    def write(self, record: Record, start: int, data: bytes, *, ahead: bool = False) -> asyncio.Task[bool] | None:
        """Begin to store whole pages within one segment. None if they will not be.

        `ahead` marks what was fetched for later, which outlasts what readers have consumed already.
        """
        return self._changes.write(record, start, data, ahead)

    async def inspect(self, record: Record, start: int, end: int) -> bool:
        """Verify a span within one segment, and drop and count what is damaged. True if anything was."""
        return await self._changes.inspect(record, start, end)

    async def next_damage(self) -> tuple[Record, list[Span]]:
        """Wait until pages have been dropped as damaged, and say which."""
        return await self._changes.damage.get()

    async def evict(self, record: Record, start: int, end: int) -> None:
        """Give up these whole pages of one segment."""
        await self._changes.evict(Victim(self._ledger.segment(record, start // SEGMENT), start, end, end - start))
        self._stats.evicted += end - start

    async def remove(self, record: Record) -> None:
        """Delete all of a version's pages."""
        await self._changes.scan(record.etag[:2])
        stored = self._ledger.versions.get(record.etag)
        for part in list(stored.segments.values()) if stored else ():
            start = part.number * SEGMENT
            await self._changes.evict(Victim(part, start, start + SEGMENT, 2 * SEGMENT))

    # What it holds

    async def count_all(self) -> None:
        """After a start, the files are counted in the background. This waits for the rest."""
        await self._changes.scan_all()

    def etags(self) -> list[str]:
        return list(self._ledger.versions)

    def find(self, etag: str) -> CachedVersion | None:
        if (stored := self._ledger.versions.get(etag)) is None:
            return None
        segments = {number: part.allocated for number, part in stored.segments.items()}
        return CachedVersion(stored.record, segments, stored.allocated, self.is_held(stored.record.key))

    def size_of(self, key: str) -> int:
        """The bytes that an object's newest version takes on disk."""
        return self._ledger.newest[key].allocated if key in self._ledger.newest else 0

    # What guides eviction

    def touch(self, record: Record, number: int, count: int) -> None:
        """A reader got this many bytes of a segment."""
        self._ledger.touch(record, number, count)

    def touch_by_etag(self, etag: str, number: int, count: int) -> None:
        if part := self._ledger.find(etag, number):
            self._ledger.touch(part.owner.record, number, count)

    def spend(self, record: Record, start: int, end: int) -> None:
        """These whole pages, within one segment, will not be read again soon."""
        self._ledger.spend(record, start, end)

    def hold(self, key: str, change: int) -> None:
        """Add 1 to keep an object from eviction, and -1 to end that."""
        self._ledger.hold(key, change)

    def is_held(self, key: str) -> bool:
        return self._ledger.is_held(key)

    def spare(self, wanted: Callable[[str, int, int], bool]) -> Callable[[], None]:
        """Evict last what `wanted(key, start, end)` says is about to be read. Call the result to end that."""
        self._ledger.wanted.append(wanted)
        return lambda: self._ledger.wanted.remove(wanted)
