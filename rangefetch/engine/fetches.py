"""Fetches of pages, shared by everyone who wants them, within one budget of memory.

A fetch keeps its bytes while it runs and while a reader has a lease on it, so reads work with no cache at all. What
the cache does not take stays a little longer, for a neighbouring read or another rank. Memory is never waited for:
when the budget is spent, finished fetches are dropped, and new ones are small.
"""

import asyncio
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from operator import attrgetter

from rangefetch.cache.cache import Claim
from rangefetch.cache.disk import DISK_TIMEOUT
from rangefetch.digests import PieceSums
from rangefetch.engine.context import EngineContext
from rangefetch.engine.evidence import known_spans
from rangefetch.engine.fetch import Fetch
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.leases import HitReports, Hits
from rangefetch.engine.reader import Reader
from rangefetch.errors import Error
from rangefetch.origin.compare import ComparingTransfer, KnownSpan
from rangefetch.origin.retry import Progress, RetryLoop
from rangefetch.origin.target import Target
from rangefetch.origin.transfer import Transfer
from rangefetch.origin.version import ProbeResult, sample_of
from rangefetch.ranges import PAGE, SEGMENT, Span, merge, page_floor, segment_end, without
from rangefetch.stats import Source
from rangefetch.tasks import Signal

_BUDGET = 192 * 1024 * 1024
_RESERVE = 16 * 1024 * 1024  # Never used for fetching ahead.
_LEAST = 8 * 1024 * 1024  # For fetching ahead, however short memory is.
_MOST_AHEAD = 256 * 1024 * 1024
SMALL = 64 * 1024
"""A fetch of this size is always allowed. The number of connections bounds these."""
LARGE = 4 * 1024 * 1024

_KEPT = 32 * 1024 * 1024
_KEPT_SECONDS = 5.0
_PIECE = 1024 * 1024
_PIECE_AGE = 0.1
_UNAWAITED_PIECE_AGE = 0.5
IDLE = 1.0  # A reader that has not moved for this long may lose its finished fetches.
_START = attrgetter("start")

ReadObserver = Callable[[str, int, int], None]
"""Told an object's key and a span that was read."""
ReviewFetch = Callable[[ObjectHandle, Target, Progress, Error], Awaitable[None]]


class Fetches:
    def __init__(self, context: EngineContext, review: ReviewFetch) -> None:
        self.bytes = 0
        self.streams = 0
        """How many long reads share the budget."""
        self.piece_sums: dict[str, PieceSums] = {}
        """By version id, for the objects whose CRC a job will compare."""
        self.freed = Signal()
        """Announced when the budget gains room."""
        self.observers: list[ReadObserver] = []
        self.hits = HitReports(
            context.siblings.place, lambda to, hits: context.siblings.tell(to, Fetches.take_hits, hits)
        )
        self._context = context
        self._origins, self._cache, self._clock = context.origins, context.cache, context.clock
        self._review = review
        self._by_version: dict[str, list[Fetch]] = {}
        self._finished: dict[Fetch, None] = {}
        """Finished fetches that are not read yet."""
        self._kept: OrderedDict[Fetch, None] = OrderedDict()
        """Fetches that have been read and are not cached. They are outside the budget."""
        self._kept_bytes = 0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def room_ahead(self) -> int:
        """What all fetches together may take before none is started ahead of its reader."""
        return int(min(max((self._context.spare_memory() + self.bytes) / 2 - _RESERVE, _LEAST), _BUDGET - _RESERVE))

    @property
    def share(self) -> int:
        """What one long read may have fetched ahead of it."""
        return min(max((self.room_ahead - LARGE) // max(self.streams, 1), _PIECE), _MOST_AHEAD)

    @property
    def largest(self) -> int:
        """The most to ask for when no reader waits. Each request costs CPU, and so does each connection in use."""
        return min(4 * LARGE if self.room_ahead >= _BUDGET / 2 else LARGE, self._origins.largest)

    def at(self, handle: ObjectHandle, offset: int) -> Fetch | None:
        fetches = self._by_version.get(handle.record.version_id)
        if fetches and (index := bisect_right(fetches, offset, key=_START)) and offset < fetches[index - 1].end:
            return fetches[index - 1]
        return None

    async def gaps(self, handle: ObjectHandle, start: int, end: int) -> list[Span]:
        """What the cache lacks of a span. A fetch that ends while its tables are read may not show in them."""
        fetches = self._by_version.get(handle.record.version_id, [])
        first = max(bisect_right(fetches, start, key=_START) - 1, 0)
        under_way = fetches[first : bisect_left(fetches, end, key=_START)]
        gaps = await self._cache.gaps(handle.record, start, end)
        written = [(fetch.start, fetch.ready) for fetch in under_way if fetch.dropped and fetch.cached]
        return without(gaps, merge(written)) if written else gaps

    def cover(
        self, handle: ObjectHandle, gaps: Iterable[Span], launch: Callable[[int, int], Fetch | None]
    ) -> Iterator[Fetch | None]:
        """The fetches for these gaps, in order: one that is under way, or else `launch(start, end of the gap)`.

        After a None, the next step tries the same offset again.
        """
        for at, end in gaps:
            while at < end:
                yield (fetch := self.at(handle, at) or launch(at, end))
                at = fetch.end if fetch else at

    def keep_probed(self, handle: ObjectHandle, result: ProbeResult, urgent: bool) -> None:
        """Treat the bytes that a probe brought as a fetch's, so that they reach its readers and the cache."""
        if not result.data or result.start % PAGE or self.at(handle, result.start) is not None:
            return
        reader, end = Reader(deadline=0, urgent=urgent), result.start + len(result.data)
        self.launch(handle, result.start, end, reader, ahead=not urgent, data=result.data)

    def count_served(self, handle: ObjectHandle, source: Source, start: int, count: int) -> None:
        """A reader has got these bytes, which lie in one segment."""
        if handle.lent_until:
            self.hits.of(handle.target.key).segments[handle.record.version_id, start // SEGMENT] += count
        else:
            self._cache.touch(handle.record, start // SEGMENT, count)
        self.count_source(handle, source, count)

    def count_source(self, handle: ObjectHandle, source: Source, count: int) -> None:
        """What a reader's own probe has brought is no hit, although the reader then finds it in the cache."""
        if missed := min(handle.probed, count):
            handle.probed -= missed
            self._context.stats.serve("origin", missed)
        self._context.stats.serve(source, count - missed)

    def take_hits(self, hits: Hits) -> None:
        """Another shard, or a Client, has read them from the cache's files."""
        for (version_id, number), count in hits.segments.items():
            self._cache.touch_by_id(version_id, number, min(count, SEGMENT))
        for read in hits.latest:
            for observer in self.observers:
                observer(*read)

    def launch(
        self,
        handle: ObjectHandle,
        start: int,
        end: int,
        reader: Reader,
        *,
        optional: bool = False,
        ahead: bool = False,
        data: bytes | None = None,
    ) -> Fetch | None:
        """Fetch from a page that no fetch has, towards `end`. None if it is optional and memory is short."""
        if end - start > PAGE:
            fetches = self._by_version.get(handle.record.version_id, [])
            index = bisect_right(fetches, start, key=_START)
            following = fetches[index].start if index < len(fetches) else end
            end = min(end, start + self._origins.largest, segment_end(start), following)
        if data is None and not self._afford(end - start, optional):
            if optional:
                return None
            end = min(end, start + SMALL)
        if handle.matched:
            handle.matched = frozenset()
            handle.save(self._cache)
        # A child's siblings will soon ask for the same bytes.
        claim = Claim.AHEAD if ahead else Claim.REPEAT if reader.via else Claim.READ
        fetch = Fetch(self._context, handle, start, end, reader, claim, self._settle)
        insort(self._by_version.setdefault(handle.record.version_id, []), fetch, key=_START)
        self.bytes += end - start
        return fetch.launch("fetch", self._run(fetch, data))

    def _afford(self, count: int, optional: bool) -> bool:
        if self.bytes + count <= _LEAST:
            return True
        room = self.room_ahead + (0 if optional else _RESERVE)
        while self.bytes + count > room and self._finished:
            now = self._clock.now()
            idle = (f for f in self._finished if now - f.read_at > IDLE and (f.cached or not optional))
            if (fetch := next(idle, None)) is None:
                break
            self._drop(fetch)
        return self.bytes + count <= room

    def take(self, fetch: Fetch, start: int, end: int) -> memoryview:
        """As `Fetch.take`, for a reader."""
        data = fetch.take(start, end)
        if fetch.awaits_reader and start + len(data) == fetch.end:
            fetch.awaits_reader = False
            self._settle(fetch)
        return data

    def release(self, fetch: Fetch, *, abandon: bool = False) -> None:
        fetch.leases -= 1
        if fetch.ended:
            self._settle(fetch)
        elif not fetch.leases and abandon and not fetch.ahead:
            fetch.abandon()

    async def store(self, fetch: Fetch) -> bool:
        """Offer the cache a finished fetch again, as fetched ahead. False if it still does not take it all."""
        writes = [self._cache.write(fetch.handle.record, *piece, Claim.AHEAD) for piece in fetch.pieces]
        if begun := [write for write in writes if write is not None]:
            await asyncio.wait(begun)
        fetch.cached = bool(writes) and all(write is not None and write.result() for write in writes)
        return fetch.cached

    def forget(self, handle: ObjectHandle) -> None:
        """Drop what is in memory of a version and is not being read."""
        for fetch in list(self._by_version.get(handle.record.version_id, ())):
            if fetch.ended and not fetch.leases:
                self._drop(fetch)

    async def discard(self, handle: ObjectHandle, start: int, end: int) -> None:
        """Drop the bytes that have arrived of a span, from memory and from the cache."""
        fetches = self._by_version.get(handle.record.version_id, ())
        arrived = [one for one in fetches if one.received == one.end and one.start < end and start < one.end]
        if arrived:  # Their writes must not come after the removal.
            await asyncio.wait([fetch.task for fetch in arrived])
        for fetch in arrived:
            self._drop(fetch)
        await self._cache.remove(handle.record, start, end)

    async def _run(self, fetch: Fetch, data: bytes | None) -> None:
        handle, version = fetch.handle, fetch.handle.version
        labels = version.validators.copy(), version.uncompared
        try:
            if data is None:
                fetch.transfer = self._transfer(fetch)
                step, review = fetch.transfer.attempt, partial(self._refused, fetch)
                await RetryLoop(self._origins.registry, fetch.target, fetch.progress, step, review, known=True).run()
            else:
                fetch.receive(memoryview(data)[: fetch.end - fetch.start])
        except Error as error:
            fetch.error = error
        finally:
            if fetch.received > fetch.assembled:
                self._offer(fetch)
        if (version.validators, version.uncompared) != labels:
            handle.save(self._cache)
        if fetch.writes and (writes := [write for _, write in fetch.writes if write is not None]):
            await asyncio.wait(writes, timeout=None if fetch.ahead else DISK_TIMEOUT)

    def _transfer(self, fetch: Fetch) -> Transfer:
        handle, sink = fetch.handle, partial(self._receive, fetch)
        parts = self._origins.registry, fetch.target, handle.version, fetch.start, fetch.end, sink
        if fetch.is_vouched_for:
            return Transfer(*parts)
        return ComparingTransfer(*parts, partial(known_spans, self._cache, handle))

    async def _refused(self, fetch: Fetch, target: Target, error: Error | None) -> None:
        assert error is not None
        self._offer(fetch)
        await self._review(fetch.handle, target, fetch.progress, error)

    def _receive(self, fetch: Fetch, data: memoryview) -> None:
        if fetch.received == fetch.start:
            self._note_confirmation(fetch)
        fetch.receive(data)
        if fetch.received < fetch.end:  # Each piece costs a trip to the disk, so a piece is large or old.
            awaited, now = fetch.progress.waiters and fetch.progress.demand.urgent, self._clock.now()
            is_old = now - fetch.assembled_at > (_PIECE_AGE if awaited else _UNAWAITED_PIECE_AGE)
            if not (is_old or (awaited and fetch.received - fetch.assembled >= _PIECE)):
                return
            fetch.assembled_at = now
        self._offer(fetch)

    def _note_confirmation(self, fetch: Fetch) -> None:
        """A reply of the version does what a revalidation would. The catalog hears of it once in each period."""
        handle, transfer = fetch.handle, fetch.transfer
        handle.state.deliver()
        handle.fetches_confirm = transfer.confirms if transfer else handle.fetches_confirm
        if transfer and transfer.confirms and handle.target.locked is None:  # A lock may lead to an old revision.
            handle.state.confirm(fetch.launched_at)
            if (now := self._clock.wall()) - handle.record.checked > max(self._context.timing.revalidate, 60.0):
                handle.save(self._cache, now)

    def _offer(self, fetch: Fetch) -> None:
        """Offer the cache the whole pages that have been received."""
        if (piece := fetch.assemble()) is None:
            return
        if self.piece_sums and (sums := self.piece_sums.get(fetch.handle.record.version_id)):
            sums.add(*piece)
        if not fetch.is_vouched_for and (last := page_floor(len(piece[1]) - 1)) + piece[0]:
            fetch.handle.latest_page = KnownSpan(piece[0] + last, fetch.assembled, sample_of(piece[1][last:]))
        is_gone, record = fetch.handle.state.gone, fetch.handle.record
        write = None if is_gone else self._cache.write(record, *piece, fetch.claim, fetch.awaits_reader)
        fetch.writes.append((fetch.assembled, write))
        fetch.publish()
        if write is not None:
            write.add_done_callback(fetch.publish)

    def _settle(self, fetch: Fetch) -> None:
        """Decide what becomes of a fetch's memory, once it has finished."""
        if not fetch.ended or fetch.dropped or fetch in self._kept:
            return
        if fetch.ready < fetch.end or (not fetch.leases and (fetch.cached or fetch.handle.state.gone)):
            return self._drop(fetch)
        if fetch.leases or fetch.awaits_reader:
            self._finished[fetch] = None
        else:
            self._finished.pop(fetch, None)
            self._kept[fetch], fetch.read_at = None, self._clock.now()
            self.bytes -= fetch.end - fetch.start
            self.freed.announce()
            self._kept_bytes += max(fetch.end - fetch.start, PAGE)
            while self._kept_bytes > _KEPT:
                self._drop(next(iter(self._kept)))
        self._timer = self._timer or asyncio.get_running_loop().call_later(1, self._expire)

    def _expire(self) -> None:
        since = self._clock.now() - _KEPT_SECONDS
        while self._kept and (oldest := next(iter(self._kept))).read_at < since:
            self._drop(oldest)
        for fetch in [f for f in self._finished if not f.leases and f.handle.read_at < since]:
            self._drop(fetch)
        self._timer = asyncio.get_running_loop().call_later(1, self._expire) if self._kept or self._finished else None

    def _drop(self, fetch: Fetch) -> None:
        if fetch.dropped:
            return
        fetch.drop()
        if fetch in self._kept:
            del self._kept[fetch]
            self._kept_bytes -= max(fetch.end - fetch.start, PAGE)
        else:
            self._finished.pop(fetch, None)
            self.bytes -= fetch.end - fetch.start
            self.freed.announce()
        fetches = self._by_version[fetch.handle.record.version_id]
        del fetches[bisect_left(fetches, fetch.start, key=_START)]
        if not fetches:
            del self._by_version[fetch.handle.record.version_id]
