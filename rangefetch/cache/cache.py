"""The cache, as all other code sees it. A disk that fails causes misses and skipped writes, never an exception."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from itertools import islice
from typing import NamedTuple

from rangefetch.cache.catalogs import Catalogs
from rangefetch.cache.counting import Counting
from rangefetch.cache.disk import Disk
from rangefetch.cache.entries import SegmentRow
from rangefetch.cache.eviction import Eviction
from rangefetch.cache.health import CacheState as CacheState
from rangefetch.cache.health import Health
from rangefetch.cache.holds import page_set as page_set
from rangefetch.cache.ledger import Ledger
from rangefetch.cache.pages import Pages
from rangefetch.cache.peers import Peers
from rangefetch.cache.policy import Claim as Claim
from rangefetch.cache.policy import Policy
from rangefetch.cache.reading import Reading
from rangefetch.cache.record import KEY_LENGTH, Record
from rangefetch.cache.records import Records
from rangefetch.cache.room import Room
from rangefetch.cache.saved import SavedFolder
from rangefetch.cache.space import Space
from rangefetch.cache.tally import Cell, Tally
from rangefetch.cache.updates import SegmentUpdates
from rangefetch.cache.upkeep import Upkeep
from rangefetch.cache.volume import Volume
from rangefetch.cache.watcher import Watcher
from rangefetch.clock import Clock
from rangefetch.config import Settings
from rangefetch.ranges import MAX_OFFSET, SEGMENT, Span
from rangefetch.shared_table import SharedTable
from rangefetch.stats import Stats
from rangefetch.tasks import Signal, Tasks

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


class Cache(Reading):
    """Every process has one, on the same folders. It can read any object, and changes only those that it owns."""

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
        self._clock, self._changed = clock, Signal()
        volumes, several = list[Volume](), len(settings.cache_dirs) > 1
        for number, folder in enumerate(settings.cache_dirs):
            tally = Tally(table, number)
            health = Health(str(folder) if several else "", settings.min_free, tally, self._changed, clock, stats)
            volumes.append(Volume(number, folder, group, disk, tally, health))
        self._ledger = ledger = Ledger(clock.now, len(volumes))
        room, pages = Room(volumes, Tally(table, None), ledger, settings.max_size), Pages(most_open, clock)
        self._policy = policy = Policy(ledger, lambda: room.capacity, clock.now)
        self._peers = peers = Peers(room, policy, clock)
        self._catalogs = catalogs = Catalogs(room, ledger, disk, clock, tasks)
        counting, updates = Counting(ledger, pages, room, tasks), SegmentUpdates(ledger, pages, room, stats)
        super().__init__(counting, pages, room, updates)
        eviction = Eviction(catalogs, ledger, peers, policy, room, updates, stats)
        self._space = Space(catalogs, counting, eviction, ledger, peers, policy, room, updates, stats, tasks)
        self._watchers = [
            Watcher(one, catalogs, counting, eviction, pages, room, disk, clock, tasks) for one in volumes
        ]
        self._upkeep = Upkeep(catalogs, counting, eviction, ledger, peers, policy, room, updates, self._watchers, tasks)
        self.records = Records(catalogs, counting, ledger, policy, room, self._space, updates, clock, tasks)
        self.objects_paths = [volume.store.objects for volume in volumes]
        """Where clients find the segment files."""

    # The folders and their state

    async def open(self, *, temporary: bool = False, locks: Sequence[int | None] = ()) -> None:
        """Raises if another daemon has a folder. A temporary daemon does without it then, and never shrinks it.

        `locks` are the folders', where those have been taken already. The coordinator opens before its shards.
        """
        for volume, lock in zip(self._room.volumes, locks, strict=False):
            volume.store.adopt(lock)
        self._room.keeps_initial_size = temporary
        await self._upkeep.open(share=temporary)

    async def release(self) -> None:
        """Save the ledger, and let the next daemon have the folders. From now on they are only read.

        Shards release before their coordinator, or the next daemon has to count their files.
        """
        await self._upkeep.release()

    async def close(self) -> None:
        """As `release`, at a clean stop. It may follow that."""
        await self._upkeep.release()

    def set_limits(self, settings: Settings) -> None:
        """The next check of the disks acts on them."""
        if settings.max_size != self._room.max_size:
            self._room.max_size = settings.max_size
            self._catalogs.set_budget()
        for volume, watcher in zip(self._room.volumes, self._watchers, strict=True):
            volume.health.wanted_floor = settings.min_free
            watcher.forget_quota()
        self._room.update()

    async def watch(self) -> None:
        """Keep to the limits and recover from trouble, for ever. Pins must be held before it starts."""
        await self._upkeep.run()

    async def settle(self) -> None:
        """Make room for what the catalog has gained, without waiting for the next check."""
        await self._upkeep.settle()

    async def changed(self, seconds: float) -> None:
        """Wait until the state or the room may have changed, but no longer than `seconds`."""
        await self._changed.wait(seconds)

    @property
    def state(self) -> CacheState:
        """That of the healthiest disk."""
        return self._room.health.state

    @property
    def reason(self) -> str:
        """Why the state is not "ok"."""
        return self._room.health.reason

    @property
    def capacity(self) -> int:
        return self._room.capacity

    @property
    def is_temporary(self) -> bool:
        """Whether this daemon only stands in for the usual one, whose limits may be larger."""
        return self._room.keeps_initial_size

    @property
    def generation(self) -> int:
        """It changes when a folder or the catalog starts afresh, so that owners can save their data again."""
        return sum(watcher.tenure for watcher in self._watchers) + self._catalogs.records.generation

    def usage(self) -> CacheUsage:
        """Of all shards and disks."""
        room, healths = self._room, [volume.health for volume in self._room.present]
        size, held, files = map(room.whole.total, (Cell.SIZE, Cell.HELD, Cell.FILES))
        free, floor = sum(health.free for health in healths), sum(health.floor for health in healths)
        under_quota = any(health.under_quota for health in healths)
        return CacheUsage(size, held, files, room.max_size, free, floor, room.limited_by_disk, under_quota)

    def disks(self) -> list[DiskReport]:
        """This process's part of each disk. Held pages, which may not have a disk yet, count on the first."""
        reports: list[DiskReport] = []
        for volume, use in zip(self._room.volumes, self._ledger.disks, strict=True):
            health, held = volume.health, use.held + (0 if reports else self._ledger.holds.page_space)
            sizes = volume.tally.size, held, use.files, health.free, health.floor
            reports.append(DiskReport(str(volume.store.root.parent), health.state, health.reason, *sizes))
        return reports

    def saved_folder(self, name: str) -> SavedFolder:
        """Only for the coordinator."""
        return SavedFolder(name, self._room.volumes, self._clock)

    # Changing pages

    def write(
        self, record: Record, start: int, data: bytes | memoryview, claim: Claim, read_soon: bool = False
    ) -> asyncio.Task[bool] | None:
        """Begin to store whole pages within one segment. None if they will not be. Those `read_soon` stay in memory."""
        return self._space.write(record, start, data, claim, read_soon) if self.place.owns(record.version_id) else None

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
        """After a start, the files are counted in the background. This waits for that, a coordinator's for all."""
        await self._counting.scan_all()
        while not self.place.is_shard and self.state == "ok" and not self._room.is_counted:
            await asyncio.sleep(0.02)

    async def contents(self) -> AsyncIterator[CachedVersion]:
        """Every version that has pages."""
        version_ids = (version.version_id for version in self._ledger.versions() if version.allocated)
        while some := list(islice(version_ids, _LISTED_AT_ONCE)):
            for found in await self.describe(some):
                yield found

    async def describe(self, version_ids: Sequence[str]) -> list[CachedVersion]:
        """Those of these versions that have pages. One whose record is lost everywhere has no URL and no facts."""
        segments = {version_id: sizes for version_id in version_ids if (sizes := self._ledger.sizes(version_id))}
        records: dict[str, Record | None] = {}
        for volume in self._room.volumes:
            here = {
                version_id: [number for number in sizes if self._room.home(version_id, number) is volume]
                for version_id, sizes in segments.items()
                if not records.get(version_id)
            }
            if any(here.values()) and (volume.is_usable or self.state != "ok"):
                records |= await volume.listing.run(volume.files.records, here)
        found = []
        for version_id, sizes in segments.items():
            record = records.get(version_id)
            if record is None or not record.facts:
                record = await self._catalogs.records.get_record(version_id[:KEY_LENGTH])
            if record is None or record.version_id != version_id:
                if not self._ledger.sizes(version_id):  # It has been evicted meanwhile.
                    continue
                record = Record(version_id, 0, "", "")
            found.append(CachedVersion(record, sizes, sum(sizes.values()), self.is_needed(record)))
        return found

    async def segments(self, record: Record) -> list[int]:
        """The numbers of a version's segments that have pages, in order."""
        await self._counting.scan(record.version_id[:2])
        return sorted(self._ledger.sizes(record.version_id))

    def size_of(self, key: str) -> int:
        """The bytes that an object's current version takes on disk."""
        return sum(version.allocated for version in self._ledger.versions_of(key) if not version.superseded)

    # What guides eviction

    def touch(self, record: Record, number: int, count: int) -> None:
        """A reader got this many bytes of a segment."""
        if self.place.owns(record.version_id):
            self._touch(self._ledger.segment(record, number), record.size, count)

    def touch_by_id(self, version_id: str, number: int, count: int) -> None:
        if part := self._ledger.find(version_id, number):
            self._touch(part, self._ledger.owner(part).size, count)

    def _touch(self, part: SegmentRow, size: int, count: int) -> None:
        self._policy.touch(part, size, count)
        if self._peers.exist:
            self._peers.note_read(count)

    def mark_consumed(self, record: Record, start: int, end: int) -> None:
        """These whole pages, within one segment, will not be read again soon."""
        if self.place.owns(record.version_id):
            self._policy.mark_consumed(record, start, end)

    def hold(self, key: str, change: int, *, pin: bool = False) -> None:
        """Add 1 to keep an object from eviction, and -1 to end that. A `pin` also keeps its record."""
        if self.place.owns(key):
            self._ledger.hold_object(key, change)
            if pin:
                self.records.pin(key, change)
            self._room.publish_holds()

    def holders(self, key: str) -> int:
        return self._ledger.holds.keys[key]

    def is_held(self, key: str) -> bool:
        return key in self._ledger.holds.keys

    def is_needed(self, record: Record) -> bool:
        """Whether the version, or any page of it, is held."""
        return (
            self.is_held(record.key) and not self.records.is_superseded(record)
        ) or record.version_id in self._ledger.holds.version_ids

    def hold_pages(self, version_id: str, number: int, pages: int, change: int) -> None:
        """As `hold`, for a `page_set` of one segment."""
        if self.place.owns(version_id):
            self._ledger.hold_pages((version_id, number), pages, change)
            self._room.publish_holds()

    def space_to_hold(self, version_id: str, number: int, pages: int) -> int:
        """What `hold_pages` would add to the held space."""
        return self._ledger.holds.space_to_hold((version_id, number), pages)

    def evict_last(self, wanted: Callable[[str, int, int], bool]) -> Callable[[], None]:
        """Evict last what `wanted(key, start, end)` says is about to be read. Call the result to end that."""
        self._policy.wanted.append(wanted)
        return lambda: self._policy.wanted.remove(wanted)
