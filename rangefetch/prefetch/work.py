"""The work of one job: size it, see that it fits, fetch what is missing, and make sure that all is there."""

import asyncio
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter

from rangefetch.cache.cache import page_set
from rangefetch.cache.record import Record
from rangefetch.engine.engine import CacheRefused
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import GaveUp, Reader
from rangefetch.errors import Error, ObjectChanged, OutOfRange, Unavailable
from rangefetch.origin.target import Target
from rangefetch.prefetch.context import PrefetchContext
from rangefetch.prefetch.footprint import by_segment, length, on_disk
from rangefetch.prefetch.pool import Pool, RateLimit
from rangefetch.prefetch.read_list import ReadList
from rangefetch.protocol.pieces import WHOLE
from rangefetch.ranges import PAGE, SEGMENT, Span, page_floor, without
from rangefetch.units import format_size
from rangefetch.waits import Caller

_REQUESTS = 96
_TABLE_READS = 32
_AFTER_GIVING_UP = 2.0  # The deadline at an origin that is still down after a whole deadline.
_CACHE_PATIENCE = 30.0  # A disk that stalls for a moment is marked sick, and soon recovers.
_SLACK = 64 * 1024  # A write reserves a little more than it takes.


@dataclass
class JobProgress:
    """Bytes are those of whole pages."""

    files: int = 0
    sized_files: int = 0
    total_bytes: int = 0
    cached_bytes: int = 0
    """What was there at the start."""
    done_bytes: int = 0
    fetched_bytes: int = 0
    needed_bytes: int = 0
    """The cache space that it takes, beyond what is pinned or held by other jobs."""
    available_bytes: int = 0
    pinned: bool = False
    uncompared: int = 0
    """The objects whose stores did not say what their checksums are."""
    failures: dict[int, str] = field(default_factory=dict)
    """By the object's number."""


@dataclass(slots=True)
class Comparison:
    """Of an object that is wanted whole, with its digests."""

    due: bool
    mismatches: int = 0
    cause: str = ""


@dataclass(slots=True)
class SizedObject:
    """What sizing found out about an object."""

    etag: str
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
    ) -> None:
        self.items: dict[int, SizedObject] = {}
        self._created = created
        self._caller = Caller(job=id)
        self._context = context
        self._cache = context.cache
        self._versions = context.versions
        self._read_list = read_list
        self._progress = progress
        self._rate = rate
        self._limit = RateLimit(rate, context.clock)
        self._chunk = max(page_floor(rate // 8), PAGE) if rate else SEGMENT
        self._given_up: set[str] = set()
        self._unusable_since: float | None = None
        self._refused_since: float | None = None
        self.cache_patience = min(context.deadline, _CACHE_PATIENCE)

    def _objects(self) -> Iterator[tuple[int, Iterator[tuple[int, int]]]]:
        """Each object that has not failed, with its reads."""
        for number, reads in groupby(self._read_list.reads(), itemgetter(0)):
            if number not in self._progress.failures:
                yield number, map(itemgetter(1, 2), reads)

    def target(self, number: int) -> Target:
        return self._context.resolver.resolve(self._read_list.urls[number])

    def reader(self, target: Target) -> Reader:
        deadline = self._context.deadline
        if target.origin in self._given_up and self._context.origin_is_down(target):
            deadline = min(deadline, _AFTER_GIVING_UP)
        return Reader(deadline, urgent=False, caller=self._caller, began=self._created).of(target)

    def fail(self, number: int, error: Error) -> None:
        item = self.items.get(number)
        earlier = item.comparison.cause if item and item.comparison and error.reason != "checksum" else ""
        self._progress.failures.setdefault(number, f"{earlier} Then {error}" if earlier else str(error))
        if isinstance(error, GaveUp):
            self._given_up.add(self.target(number).origin)
        if item:
            item.missing = 0

    def pool(self, group: asyncio.TaskGroup) -> Pool:
        context = self._context
        return Pool(
            group,
            _REQUESTS,
            context.clock,
            lambda: context.stats.waits.of_readers,
            lambda: context.engine.fill_limits[1],
        )

    async def await_cache(self) -> bool:
        """Wait until the cache is usable. False if that takes too long."""
        while self._cache.state != "ok":
            self._unusable_since = self._unusable_since or self._context.clock.now()
            if self._context.clock.now() - self._unusable_since > self.cache_patience:
                return False
            await asyncio.sleep(0.1)
        self._unusable_since = None
        return True

    async def size(self) -> None:
        """Learn each object's version, with a request for the first page that is wanted of it."""
        self._progress.sized_files = 0
        await self._cache.count_all()
        async with asyncio.TaskGroup() as group:
            pool = self.pool(group)
            for number, reads in self._objects():
                await pool.start(PAGE, self._size, number, next(reads)[0])

    async def _size(self, number: int, offset: int) -> None:
        try:
            target, start = self.target(number), page_floor(offset)
            await self._versions.check_if_older(target, self.reader(target), self._context.clock.wall() - self._created)
            known = await self._versions.stored(target)
            await self._limit.wait_for(0 if known else PAGE)
            handle = await self._versions.open(target, self.reader(target), start, start + PAGE)
            record, allowed = handle.record, self._read_list.sizes.get(number)
            if allowed and record.size not in allowed:
                raise Unavailable(
                    f"{target}: it has {record.size:,} bytes, but its index says {allowed[0]:,}. Run rangefetch check."
                )
            probed = 0 if known else min(max(record.size - start, 0), PAGE)
            self._progress.fetched_bytes += probed
            item = SizedObject(record.etag, target.key, record.size, probed)
            if (earlier := self.items.get(number)) and earlier.etag == item.etag:
                item.comparison = earlier.comparison
            self.items[number] = item
        except Error as error:
            self.fail(number, error)
        self._progress.sized_files += 1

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
        await self.await_cache()
        extent = spans[0][0], spans[-1][1]
        gaps = await self._cache.gaps(Record(item.etag, item.size, "", ""), *extent)
        return without(spans, without([extent], gaps))

    async def count(self, *, first: bool = False) -> int:
        """Compare what is wanted with what is cached. Returns the bytes that are missing."""
        async with asyncio.TaskGroup() as group:
            pool = Pool(group, _TABLE_READS, self._context.clock)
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
        for item in self.items.values() if first else ():
            item.missing = max(item.missing - item.probed, 0)
        self._progress.total_bytes = sum(item.total for item in self.items.values())
        return sum(item.missing for number, item in self.items.items() if number not in self._progress.failures)

    async def _count(self, item: SizedObject, spans: list[Span], new: bool) -> None:
        absent = spans if new else await self._absent(item, spans)
        item.missing += length(absent)

    def fits(self, promised: Mapping[str, int]) -> bool:
        """`promised` is what other jobs have yet to fetch of the objects that they hold whole, by key."""
        cache, progress = self._cache, self._progress
        whole = {item.key: item for item in self.items.values() if item.whole or cache.is_held(item.key)}
        ranges = self.pages_outside(whole)
        progress.needed_bytes = sum(map(self._space_needed, whole.values()))
        progress.needed_bytes += sum(cache.space_to_hold(*name, pages) for name, pages in ranges.items())
        taken = sum(count for key, count in promised.items() if not (key in whole and whole[key].whole))
        progress.available_bytes = max(cache.capacity - cache.usage().held - taken - _SLACK, 0)
        return progress.needed_bytes <= progress.available_bytes

    def _space_needed(self, item: SizedObject) -> int:
        if not self._cache.is_held(item.key):
            return item.space
        return item.missing and max(item.space - self._cache.size_of(item.key), item.missing)

    def pages_outside(self, whole: Container[str]) -> dict[tuple[str, int], int]:
        """The pages that it wants of the objects with other keys, by ETag and segment."""
        held: dict[tuple[str, int], int] = {}
        for item in self.items.values():
            for number, pages in item.pages.items() if item.pages and item.key not in whole else ():
                held[item.etag, number] = held.get((item.etag, number), 0) | pages
        return held

    async def fetch(self, *, verify: bool) -> None:
        """`verify` reads the pages that were there before, since a table may claim a damaged page."""
        self._progress.done_bytes = 0 if verify else self._progress.done_bytes
        async with asyncio.TaskGroup() as group:
            pool = self.pool(group)
            for number, reads in self._objects():
                item = self.items[number]
                for spans in self._spans(number, reads) if verify or item.missing else ():
                    for start, end in self._chunks(spans):
                        if number in self._progress.failures:
                            break
                        await pool.start(end - start, self._fetch, number, start, end, verify)

    def _chunks(self, spans: list[Span]) -> Iterator[Span]:
        for start, end in spans:
            while start < end:
                stop = min(start + min(self._chunk, self._context.engine.fill_limits[0]), end)
                yield start, stop
                start = stop

    async def handle(self, number: int) -> ObjectHandle | None:
        """The version that was sized, unless it has been replaced."""
        item = self.items[number]
        handle = self._versions.known(item.key) or await self._versions.stored(self.target(number))
        return handle if handle and handle.record.etag == item.etag else None

    async def _fetch(self, number: int, start: int, end: int, verify: bool) -> None:
        item = self.items[number]
        try:
            if (handle := await self.handle(number)) is None:
                return
            if verify and not item.probed and self._cache.may_have(handle.record, start):
                await self._cache.inspect(handle.record, start, end)
            if self._rate:
                await self._limit.wait_for(length(await self._absent(item, [(start, end)])))
            if number not in self._progress.failures:
                fetched = await self._fill(
                    handle, self.target(number) if handle.target.is_signed else handle.target, start, end
                )
                item.missing = max(item.missing - fetched, 0)
                self._progress.fetched_bytes += fetched
                self._progress.done_bytes += end - start if verify else 0
        except ObjectChanged as error:
            if await self.handle(number):  # The old version is still in use, so no later round can have the new one.
                self.fail(number, error)
        except Error as error:
            self.fail(number, error)

    async def _fill(self, handle: ObjectHandle, target: Target, start: int, end: int) -> int:
        now = self._context.clock.now
        while True:
            try:
                fetched = await self._context.engine.fill(handle, self.reader(target), start, end)
            except CacheRefused:
                self._refused_since = self._refused_since or now()
                if now() - self._refused_since > self.cache_patience or not await self.await_cache():
                    raise
                await asyncio.sleep(min(0.1 + (now() - (self._refused_since or now())) / 2, 5.0))
            else:
                self._refused_since = None if fetched else self._refused_since
                return fetched

    async def replaced(self) -> bool:
        """Whether any object has changed, or been removed from the cache, since it was sized."""
        for number in list(self.items):
            if number not in self._progress.failures and await self.handle(number) is None:
                return True
        return False

    def fail_missing(self) -> None:
        """For an offline daemon, which cannot fetch it."""
        for number, item in self.items.items():
            if item.missing:
                lacking = f"{format_size(item.missing)} of it is not cached, and the daemon is offline"
                self.fail(number, Unavailable(f"{self.target(number)}: {lacking}."))

    async def fail_incomplete(self) -> None:
        for number, item in self.items.items():
            if item.missing or (item.comparison and item.comparison.due) or await self.handle(number) is None:
                why = self._cache.reason or "it keeps changing at the origin, or being removed"
                self.fail(number, Unavailable(f"{self.target(number)}: it did not stay in the cache: {why}."))
