"""The steps of a job: size it, count what is missing, see that it fits, and fetch.

Each step tries each object once. `Reads.fill` waits for the origin and for room, and `Job` repeats the steps.
"""

import asyncio
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from rangefetch.cache.cache import page_set
from rangefetch.cache.record import Record
from rangefetch.engine.fill import CacheRefused
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import Reader
from rangefetch.errors import Error, ObjectChanged, OutOfRange, Unavailable
from rangefetch.origin.target import Target
from rangefetch.prefetch.context import PrefetchContext
from rangefetch.prefetch.footprint import by_segment, length, on_disk
from rangefetch.prefetch.pool import Pool, RateLimits
from rangefetch.prefetch.read_list import ReadList
from rangefetch.protocol.pieces import WHOLE
from rangefetch.ranges import PAGE, SEGMENT, SMALL_OBJECT, Span, page_floor, without
from rangefetch.stats import Caller
from rangefetch.units import format_size

_REQUESTS = 96
_TABLE_READS = 32
_AT_ONCE = 2048


@dataclass
class JobProgress:
    """Bytes are those of whole pages."""

    files: int = 0
    sized_files: int = 0
    total_bytes: int = 0
    cached_bytes: int = 0
    """What was cached at the start."""
    done_bytes: int = 0
    fetched_bytes: int = 0
    needed_bytes: int = 0
    """The cache space that the job takes, beyond what is pinned or held by other jobs."""
    available_bytes: int = 0
    pinned: bool = False
    uncompared: int = 0
    """The objects whose stores did not say what their checksums are."""
    failures: dict[int, str] = field(default_factory=dict)
    """By the object's number."""


class Need(NamedTuple):
    space: int
    """What the job takes, beyond what is pinned or held by other jobs."""
    taken: int
    """What those take, or have been promised."""


@dataclass(slots=True)
class Comparison:
    """The state of comparing a whole object with its digests."""

    due: bool
    mismatches: int = 0
    cause: str = ""


@dataclass(slots=True)
class SizedObject:
    """What sizing found out about an object."""

    version_id: str
    key: str
    size: int
    probed: int
    """The bytes fetched to learn its size; 0 if it was on record."""
    whole: bool = False
    total: int = 0
    space: int = 0
    missing: int = 0
    comparison: Comparison | None = None
    pages: dict[int, int] | None = None
    """Unless it is wanted whole, the `page_set` that is wanted of each segment."""


class JobWork:
    def __init__(
        self,
        context: PrefetchContext,
        id: str,
        created: float,
        read_list: ReadList,
        progress: JobProgress,
        rate: int | None,
        is_dry_run: bool,
    ) -> None:
        self.items: dict[int, SizedObject] = {}
        self.read_list = read_list
        self.progress = progress
        self._created = created
        self._caller = Caller(job=id)
        self._context = context
        self._cache = context.cache
        self._versions = context.versions
        self._rate = rate
        room = context.cache.capacity - context.cache.usage().held
        self._spare = room // 2 // context.siblings.place.shards if not (is_dry_run or rate) else 0
        """Small objects are fetched whole as they are sized, up to this much, since the job may yet be refused."""
        self._chunk = max(page_floor(rate // 8), PAGE) if rate else SEGMENT
        self._cache_timed_out = False
        """Whether the job has waited for the cache in vain. It then waits no more."""

    def sound(self) -> dict[int, SizedObject]:
        """The objects that have not failed, by number."""
        return {number: item for number, item in self.items.items() if number not in self.progress.failures}

    def _objects(self) -> Iterator[tuple[int, Iterator[tuple[int, int]]]]:
        """Each object that has not failed, with its reads."""
        for number, reads in groupby(self.read_list.reads(), itemgetter(0)):
            if self.read_list.urls[number] and number not in self.progress.failures:
                yield number, map(itemgetter(1, 2), reads)

    def target(self, number: int) -> Target:
        return self._context.resolver.resolve(self.read_list.urls[number])

    def reader(self, target: Target) -> Reader:
        return Reader(self._context.deadline, urgent=False, caller=self._caller, began=self._created).of(target)

    def fail(self, number: int, error: Error) -> None:
        item = self.items.get(number)
        earlier = item.comparison.cause if item and item.comparison and error.reason != "checksum" else ""
        self.progress.failures.setdefault(number, f"{earlier} Then {error}" if earlier else str(error))
        self._cache_timed_out |= isinstance(error, CacheRefused)
        if item:
            item.missing = 0

    def pool(self) -> Pool:
        """For requests to origins."""
        waits, reads = self._context.stats.waits, self._context.reads
        return Pool(_REQUESTS, self._context.clock, lambda: waits.of_readers, lambda: reads.fill_limits[1])

    async def _keep_to_rate(self, count: int) -> None:
        if self._rate and count:
            siblings, seconds = self._context.siblings, count / self._rate
            await asyncio.sleep(
                await siblings.call(siblings.place.coordinator, RateLimits.pause_for, self._caller.job, seconds)
            )

    async def await_cache(self, ready: Callable[[], bool]) -> None:
        """Wait for changes of the cache until `ready()`, but no longer than a fetch would wait for room."""
        now = self._context.clock.now
        until = now() + self._context.cache_wait
        while not (self._cache_timed_out or ready()):
            self._cache_timed_out = now() >= until
            await self._cache.changed(until - now())

    async def size(self) -> None:
        """Learn each object's version, with a request for the first page that is wanted of it."""
        self.progress.sized_files = 0
        await self._cache.count_all()
        async with self.pool() as pool:
            for number, reads in self._objects():
                await pool.start(PAGE, self._size, number, *next(reads))

    async def _size(self, number: int, offset: int, count: int) -> None:
        try:
            target, start = self.target(number), page_floor(offset)
            await self._versions.check_if_older(target, self.reader(target), self._context.clock.wall() - self._created)
            known = await self._versions.stored(target)
            is_small = count == WHOLE and self._spare > 0 and self._versions.small_files.is_likely(target)
            asked = SMALL_OBJECT if is_small else PAGE
            await self._keep_to_rate(0 if known else PAGE)
            handle = await self._versions.open(target, self.reader(target), start, start + asked)
            record, allowed = handle.record, self.read_list.sizes.get(number)
            if allowed and record.size not in allowed:
                raise Unavailable(
                    f"{target}: it has {record.size:,} bytes, but its index says {allowed[0]:,}. Run rangefetch check."
                )
            probed = 0 if known else min(max(record.size - start, 0), asked)
            self._spare -= record.size
            self.progress.fetched_bytes += probed
            item = SizedObject(record.version_id, target.key, record.size, probed)
            if (earlier := self.items.get(number)) and earlier.version_id == item.version_id:
                item.comparison = earlier.comparison
            self.items[number] = item
        except Error as error:
            self.fail(number, error)
        self.progress.sized_files += 1

    def _spans(self, number: int, reads: Iterator[tuple[int, int]]) -> Iterator[list[Span]]:
        item = self.items[number]

        def checked() -> Iterator[tuple[int, int]]:
            for offset, count in reads:
                item.whole |= count == WHOLE
                if count != WHOLE and offset + count > item.size:
                    asked = f"{self.target(number)} bytes {offset}-{offset + count - 1}"
                    self.fail(number, OutOfRange(f"{asked}: the object has only {item.size} bytes."))
                yield offset, count

        return by_segment(checked(), item.size)

    async def _absent(self, item: SizedObject, spans: list[Span]) -> list[Span]:
        extent = spans[0][0], spans[-1][1]
        gaps = await self._cache.gaps(Record(item.version_id, item.size, "", ""), *extent)
        return without(spans, without([extent], gaps))

    async def count(self, *, first: bool = False) -> int:
        """Compare what is wanted with what is cached. Returns the bytes that are missing."""
        await self.await_cache(lambda: self._cache.state != "off" and self._cache.is_readable())
        async with Pool(_TABLE_READS, self._context.clock) as pool:
            for number, reads in self._objects():
                item = self.items[number]
                new = first and item.probed > 0
                item.total = item.space = item.missing = 0
                for spans in self._spans(number, reads):
                    item.total += length(spans)
                    item.space += on_disk(spans)
                    if not item.whole:
                        pages, segment = item.pages or {}, spans[0][0] // SEGMENT
                        pages[segment] = pages.get(segment, 0) | page_set(spans)
                        item.pages = pages
                    await pool.start(0, self._count, item, spans, new)
        self.progress.total_bytes = sum(item.total for item in self.items.values())
        if first:
            self.progress.cached_bytes = sum(item.total - item.missing for item in self.sound().values())
            for item in self.items.values():
                item.missing = max(item.missing - item.probed, 0)
        return sum(item.missing for item in self.sound().values())

    async def _count(self, item: SizedObject, spans: list[Span], new: bool) -> None:
        absent = spans if new else await self._absent(item, spans)
        item.missing += length(absent)

    async def need(self, promised: Mapping[str, int], keys: set[str], pages: dict[tuple[str, int], int]) -> Need:
        """`promised` is what other jobs have yet to fetch of the objects that they hold whole, by key.

        The job itself holds `keys` and `pages` already.
        """
        cache, whole, space = self._cache, dict[str, SizedObject](), 0
        taken = sum(promised.values())
        for number, item in enumerate(list(self.items.values()), 1):
            others_hold = cache.holders(item.key) > (item.key in keys)
            if (item.whole or others_hold) and whole.setdefault(item.key, item) is item:
                # The cached part of an object that others hold is counted in the held space.
                space += item.space * item.missing // max(item.total, 1) if others_hold else item.space
                taken -= promised.get(item.key, 0) if item.whole else 0
                taken -= cache.size_of(item.key) if item.key in keys and not others_hold else 0
            if not number % _AT_ONCE:
                await asyncio.sleep(0)
        for name, bits in pages.items():
            cache.hold_pages(*name, bits, -1)
        space += sum(cache.space_to_hold(*name, bits) for name, bits in self.pages_outside(whole).items())
        taken += sum(disk.held for disk in cache.disks())
        for name, bits in pages.items():
            cache.hold_pages(*name, bits, +1)
        return Need(space, taken)

    def pages_outside(self, whole: Container[str]) -> dict[tuple[str, int], int]:
        """The wanted pages of the objects whose keys are not in `whole`, by version id and segment."""
        held: dict[tuple[str, int], int] = {}
        for item in self.items.values():
            for number, pages in item.pages.items() if item.pages and item.key not in whole else ():
                held[item.version_id, number] = held.get((item.version_id, number), 0) | pages
        return held

    async def fetch(self, *, verify: bool) -> None:
        """`verify` reads the pages that were there before, since a table may claim a damaged page."""
        self.progress.done_bytes = 0 if verify else self.progress.done_bytes
        async with self.pool() as pool:
            for number, reads in self._objects():
                item = self.items[number]
                for spans in self._spans(number, reads) if verify or item.missing else ():
                    for start, end in self._chunks(spans):
                        if number in self.progress.failures:
                            break
                        await pool.start(end - start, self._fetch, number, start, end, verify)

    def _chunks(self, spans: list[Span]) -> Iterator[Span]:
        for start, end in spans:
            while start < end:
                stop = min(start + min(self._chunk, self._context.reads.fill_limits[0]), end)
                yield start, stop
                start = stop

    async def handle(self, number: int) -> ObjectHandle | None:
        """The version that was sized, unless it has been replaced."""
        item = self.items[number]
        handle = self._versions.known(item.key) or await self._versions.stored(self.target(number))
        return handle if handle and handle.record.version_id == item.version_id else None

    async def _fetch(self, number: int, start: int, end: int, verify: bool) -> None:
        item = self.items[number]
        try:
            if (handle := await self.handle(number)) is None:
                return
            if verify and not item.probed and self._cache.may_have(handle.record, start):
                await self._cache.inspect(handle.record, start, end)
            if self._rate and not self._cache_timed_out:
                await self._keep_to_rate(length(await self._absent(item, [(start, end)])))
            if self._cache_timed_out and await self._absent(item, [(start, end)]):
                why = self._cache.reason or "the cache had no room for this job's earlier files"
                raise CacheRefused(f"{handle}: it cannot be cached, because {why}.")
            if number not in self.progress.failures:
                reader = self.reader(self.target(number) if handle.target.is_signed else handle.target)
                fetched = await self._context.reads.fill(handle, reader, start, end)
                item.missing = max(item.missing - fetched, 0)
                self.progress.fetched_bytes += fetched
                self.progress.done_bytes += end - start if verify else 0
        except ObjectChanged as error:
            if await self.handle(number):  # The old version is still in use, so no later pass can have the new one.
                self.fail(number, error)
        except Error as error:
            self.fail(number, error)

    async def replaced(self) -> bool:
        """Whether any object has changed, or been removed from the cache, since it was sized."""
        for number in self.sound():
            if await self.handle(number) is None:
                return True
            if not (number + 1) % _AT_ONCE:
                await asyncio.sleep(0)
        return False

    def fail_missing(self) -> None:
        """An offline daemon cannot fetch what is missing."""
        for number, item in self.items.items():
            if item.missing:
                lacking = f"{format_size(item.missing)} of it is not cached, and the daemon is offline"
                self.fail(number, Unavailable(f"{self.target(number)}: {lacking}."))

    async def fail_incomplete(self) -> None:
        for number, item in self.items.items():
            if item.missing or (item.comparison and item.comparison.due) or await self.handle(number) is None:
                why = self._cache.reason or "it keeps changing at the origin, or being removed"
                self.fail(number, Unavailable(f"{self.target(number)}: it did not stay in the cache: {why}."))
