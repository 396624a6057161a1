"""The cache, as all other code sees it. A disk that fails causes misses and skipped writes, never an exception."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from itertools import islice
from typing import NamedTuple

from rangefetch.cache.catalog import Catalog
from rangefetch.cache.disk import DISK_TIMEOUT, Disk
from rangefetch.cache.files import SegmentFiles
from rangefetch.cache.health import CacheState as CacheState
from rangefetch.cache.health import Health
from rangefetch.cache.holds import page_set as page_set
from rangefetch.cache.ledger import Ledger
from rangefetch.cache.pages import Pages
from rangefetch.cache.policy import Claim as Claim
from rangefetch.cache.policy import Policy
from rangefetch.cache.record import KEY_LENGTH, Record
from rangefetch.cache.records import Records
from rangefetch.cache.saved import SavedFolder
from rangefetch.cache.space import Space
from rangefetch.cache.store import StoreFolder
from rangefetch.cache.updates import SegmentUpdates
from rangefetch.cache.watcher import Watcher
from rangefetch.clock import Clock
from rangefetch.config import Settings
from rangefetch.ranges import MAX_OFFSET, PAGE, SEGMENT, Span, merge, page_floor, segment_end
from rangefetch.shared_table import SharedTable
from rangefetch.stats import Stats
from rangefetch.tasks import Tasks

_NOTHING = memoryview(b"")
_INDEX_SHARE = 16  # Tar indexes may take one part in this many.
_LISTED_AT_ONCE = 256


class CacheUsage(NamedTuple):
    size: int
    held: int
    """What pins and running jobs hold."""
    files: int
    max_size: int
    free: int
    floor: int
    limited_by_disk: bool
    """Whether the floor, rather than `max_size`, sets the capacity."""
    under_quota: bool


class DiskReport(NamedTuple):
    folder: str
    state: CacheState
    reason: str
    size: int
    held: int
    files: int
    free: int
    floor: int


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
        table: SharedTable,
        clock: Clock,
        stats: Stats,
        tasks: Tasks,
        most_open: int,
    ) -> None:
        self.place = table.place
        self._stats = stats
        self._tasks = tasks
        self._store = store = StoreFolder(settings.cache_dirs[0], group)
        self._catalog = catalog = Catalog(store.root / "catalog", disk.queue(1), tasks)
        self._indexes = Catalog(store.root / "indexes", disk.queue(1), tasks, settings.max_size // _INDEX_SHARE)
        self._health = health = Health(settings.max_size, settings.min_free, clock, stats)
        self._ledger = ledger = Ledger(clock.now)
        self._policy = policy = Policy(ledger, lambda: health.capacity, clock.now)
        self._pages = pages = Pages(store.objects, most_open, disk, clock)
        self._files = files = SegmentFiles(store)
        self._updates = updates = SegmentUpdates(files, health, ledger, pages, disk, stats)
        self._space = space = Space(files, catalog, health, ledger, policy, updates, stats, tasks)
        self._watcher = Watcher(
            store, catalog, self._indexes, health, ledger, pages, updates, space, disk, clock, tasks, table
        )
        self.records = Records(
            catalog, self._indexes, files, health, ledger, pages, policy, space, updates, clock, tasks, self.place
        )
        self._saving, self._listing = disk.queue(1), disk.queue(1)
        self.objects_paths = [store.objects]
        """Where clients find the segment files."""

    # The folder and its state

    async def open(self, *, temporary: bool = False, locks: Sequence[int | None] = ()) -> None:
        """Raises if another daemon has the folder. A temporary daemon does without it then, and never shrinks it.

        `locks` are the folders', where those have been taken already.
        """
        self._store.adopt(next(iter(locks), None))
        self._health.keeps_initial_size = temporary
        await self._watcher.open(share=temporary)

    async def release(self) -> None:
        """Let the next daemon have the folder. From now on it is only read, as a Client reads it."""
        await self._watcher.release()

    async def close(self) -> None:
        """Call it last, at a clean stop. The shards close before their coordinator."""

    def set_limits(self, settings: Settings) -> None:
        """The next check of the disk acts on them."""
        if settings.max_size != self._health.max_size:
            self._tasks.spawn("disk", self._indexes.set_budget(settings.max_size // _INDEX_SHARE))
        self._health.set_limits(settings.max_size, settings.min_free)
        self._watcher.forget_quota()

    async def watch(self) -> None:
        """Keep to the limits and recover from trouble, for ever. Pins must be held before it starts."""
        await self._watcher.run()

    async def settle(self) -> None:
        """Make room for what the catalog has gained, without waiting for the next check."""
        await self._watcher.settle()

    async def changed(self, seconds: float) -> None:
        """Wait until the state or the room may have changed, but no longer than `seconds`."""
        await self._health.changed.wait(seconds)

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
    def is_temporary(self) -> bool:
        """Whether this daemon only stands in for the usual one, whose limits may be larger."""
        return self._health.keeps_initial_size

    @property
    def generation(self) -> int:
        """It changes when the folder or its catalog starts afresh, so that owners can save their data again."""
        return self._catalog.generation

    def usage(self) -> CacheUsage:
        health, ledger = self._health, self._ledger
        by_disk = health.disk_limit < health.max_size - health.overhead
        sizes = ledger.allocated, ledger.held_space, ledger.files, health.max_size, health.free, health.floor
        return CacheUsage(*sizes, by_disk, health.under_quota)

    def disks(self) -> list[DiskReport]:
        """This process's part of each disk."""
        ledger, health = self._ledger, self._health
        sizes = ledger.allocated, ledger.held_space, ledger.files, health.free, health.floor
        return [DiskReport(str(self._store.root.parent), health.state, health.reason, *sizes)]

    def saved_folder(self, name: str) -> SavedFolder:
        return SavedFolder(self._store.root / name, self._health, self._saving)

    # Pages

    def may_have(self, record: Record, offset: int) -> bool:
        """Whether the segment with this offset has a file, or may have one that has not been counted yet."""
        if not self._has_pages():
            return False
        if not self.place.owns(record.version_id):
            return True
        part = self._ledger.find(record.version_id, offset // SEGMENT)
        return bool(part and part.allocated) or record.version_id[:2] in self._updates.unscanned

    def read_now(self, record: Record, start: int, end: int) -> memoryview | None:
        """As `read`, but None where that would have to wait."""
        return None if self._health.state == "sick" else self._pages.read_now(record, start, end)

    async def read(self, record: Record, start: int, end: int, *, even_if_slow: bool = False) -> memoryview:
        """Verified pages from the boundary `start` on, at most up to `end` and within one segment. Empty is a miss.

        A sick disk is left alone, unless `even_if_slow` says that the origin is no better.
        """
        if not self.may_have(record, start) or not (even_if_slow or self.is_readable()):
            return _NOTHING
        if (data := self._pages.read_now(record, start, end)) is not None:
            return data
        try:
            data, suspect = await self._pages.read(record, start, end, even_if_slow)
            if suspect:
                async with asyncio.timeout(2 * DISK_TIMEOUT):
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
            if self.may_have(record, start) and self.is_readable():
                try:
                    claimed = await self._pages.queue.soon(self._files.claimed, record, start, stop)
                except OSError as error:
                    self._health.failed(error)
            for first, last in (*claimed, (stop, stop)):
                gaps.append((start, min(first, stop)))
                start = last
            start = stop
        return merge(gaps)

    def lacks_now(self, record: Record, start: int, end: int) -> bool:
        """Whether it is known at once that no page is cached of a span, as far as that lies in its first segment."""
        return not self.may_have(record, start) or (
            self._health.state != "sick" and self._pages.lacks_now(record, start, end)
        )

    async def lacks(self, record: Record, offset: int) -> bool:
        """Whether the page with this offset is certainly not cached."""
        page = page_floor(offset)
        if not self.may_have(record, page):
            return True
        return not await self.read(record, page, min(page + PAGE, record.size)) and self.is_readable()

    def _has_pages(self) -> bool:
        return self._health.state != "off" or self._health.released

    def is_readable(self) -> bool:
        """While this is false, every page counts as missing."""
        return self._health.state != "sick" and not self._pages.queue.stuck

    def write(self, record: Record, start: int, data: bytes | memoryview, claim: Claim) -> asyncio.Task[bool] | None:
        """Begin to store whole pages within one segment. None if they will not be."""
        return self._space.write(record, start, data, claim) if self.place.owns(record.version_id) else None

    async def inspect(self, record: Record, start: int, end: int) -> bool:
        """Verify a span within one segment, and drop and count what is damaged. True if anything was."""
        return self.place.owns(record.version_id) and await self._updates.inspect(record, start, end)

    async def next_damage(self) -> tuple[Record, list[Span]]:
        """Wait until pages have been dropped as damaged, and say which."""
        return await self._updates.damage.get()

    async def remove(self, record: Record, start: int = 0, end: int = MAX_OFFSET) -> None:
        """Delete a version's pages, from a page boundary on."""
        for number in await self.segments(record):
            if (first := max(start, number * SEGMENT)) < (last := min(end, number * SEGMENT + SEGMENT)):
                await self._updates.evict(record, first, last, 2 * SEGMENT)

    # What it holds

    async def count_all(self) -> None:
        """After a start, the files are counted in the background. This waits for the rest."""
        await self._updates.scan_all()

    async def contents(self) -> AsyncIterator[CachedVersion]:
        """Every version that has pages."""
        version_ids = (version.version_id for version in self._ledger.versions() if version.allocated)
        while some := list(islice(version_ids, _LISTED_AT_ONCE)):
            for found in await self.describe(some):
                yield found

    async def describe(self, version_ids: Sequence[str]) -> list[CachedVersion]:
        """Those of these versions that have pages. One whose record is lost everywhere has no URL and no facts."""
        segments = {version_id: sizes for version_id in version_ids if (sizes := self._ledger.sizes(version_id))}
        records = await self._listing.run(lambda: [self._files.record(*item) for item in segments.items()])
        found = []
        for (version_id, sizes), record in zip(segments.items(), records, strict=True):
            if record is None or not record.facts:
                record = await self._catalog.get_record(version_id[:KEY_LENGTH])
            if record is None or record.version_id != version_id:
                if not self._ledger.sizes(version_id):  # It has been evicted meanwhile.
                    continue
                record = Record(version_id, 0, "", "")
            found.append(CachedVersion(record, sizes, sum(sizes.values()), self.is_needed(record)))
        return found

    async def segments(self, record: Record) -> list[int]:
        """The numbers of a version's segments that have pages, in order."""
        await self._updates.scan(record.version_id[:2])
        return sorted(self._ledger.sizes(record.version_id))

    def size_of(self, key: str) -> int:
        """The bytes that an object's current version takes on disk."""
        return sum(version.allocated for version in self._ledger.versions_of(key) if not version.superseded)

    # What guides eviction

    def touch(self, record: Record, number: int, count: int) -> None:
        """A reader got this many bytes of a segment."""
        if self.place.owns(record.version_id):
            self._policy.touch(self._ledger.segment(record, number), record.size, count)

    def touch_by_id(self, version_id: str, number: int, count: int) -> None:
        if part := self._ledger.find(version_id, number):
            self._policy.touch(part, self._ledger.owner(part).size, count)

    def mark_consumed(self, record: Record, start: int, end: int) -> None:
        """These whole pages, within one segment, will not be read again soon."""
        self._policy.mark_consumed(record, start, end)

    def hold(self, key: str, change: int) -> None:
        """Add 1 to keep an object from eviction, and -1 to end that."""
        self._ledger.hold_object(key, change)

    def is_held(self, key: str) -> bool:
        return key in self._ledger.holds.keys

    def is_needed(self, record: Record) -> bool:
        """Whether the version, or any page of it, is held."""
        return (
            self.is_held(record.key) and not self.records.is_superseded(record)
        ) or record.version_id in self._ledger.holds.version_ids

    def hold_pages(self, version_id: str, number: int, pages: int, change: int) -> None:
        """As `hold`, for a `page_set` of one segment."""
        self._ledger.hold_pages((version_id, number), pages, change)

    def space_to_hold(self, version_id: str, number: int, pages: int) -> int:
        """What `hold_pages` would add to the held space."""
        return self._ledger.holds.space_to_hold((version_id, number), pages)

    def evict_last(self, wanted: Callable[[str, int, int], bool]) -> Callable[[], None]:
        """Evict last what `wanted(key, start, end)` says is about to be read. Call the result to end that."""
        self._policy.wanted.append(wanted)
        return lambda: self._policy.wanted.remove(wanted)
