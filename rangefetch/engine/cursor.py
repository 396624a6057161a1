"""Reading one span: each page comes from a fetch under way, or else from the cache, or else from a new fetch."""

import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from rangefetch.engine.context import EngineContext
from rangefetch.engine.fetch import Fetch
from rangefetch.engine.fetches import LARGE
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import Reader
from rangefetch.engine.versions import Versions
from rangefetch.errors import Denied, ObjectChanged
from rangefetch.origin.target import Target
from rangefetch.ranges import PAGE, SEGMENT, Span, page_ceil, page_floor, segment_end
from rangefetch.stats import Source

_LEAST_SPLIT = 1024 * 1024
_SPLITS = 38  # Requests to a window: more cost CPU, fewer leave a far origin idle.
_TAPER = 4
_LEAST_WINDOW = 32 * 1024 * 1024
_WINDOW_RATE = 8 * 1024**3  # The first window covers a round trip at this many bytes a second.
_LONG = 48 * 1024 * 1024
_RETRY_DISK_AFTER = 2.0
_LOOKED_AT = 16 * SEGMENT

Send = Callable[[memoryview], bool]
"""Takes bytes that are overwritten once it has returned, and says whether it has room for more."""


class Cursor:
    """A cursor must be closed."""

    waited = False
    """Whether any of its bytes came from the origin."""
    waiting_since = 0.0
    """When the reader began to wait for the next bytes, if that was before it asked this cursor."""
    _planned = 0
    _window = _LEAST_WINDOW
    """How far to fetch ahead. It grows whenever the reader waits, so a near origin costs little memory."""
    _awaited: Fetch | None = None
    _streaming = False

    def __init__(
        self,
        context: EngineContext,
        versions: Versions,
        handle: ObjectHandle,
        reader: Reader,
        span: Span,
        counted: bool,
    ) -> None:
        """Unless its bytes are `counted`, they are no reader's."""
        self.handle = handle
        self.position, self.end = self._start, _ = span
        self._counted = counted
        self._context, self._cache, self._stats, self._now = context, context.cache, context.stats, context.clock.now
        self._fetches, self._pinned = versions.fetches, versions.pinned
        self._reader = reader
        self._last = min(page_ceil(self.end), handle.record.size)
        self._leases: deque[Fetch] = deque()

    async def next(self, most: int) -> memoryview:
        """The next verified bytes: at least one, and up to `most`."""
        handle, start, end = self.handle, self.position, min(self.position + most, self.end)
        page, even_if_slow = page_floor(start), self._context.origins.offline
        since, self.waiting_since = self.waiting_since or self._now(), 0.0
        while self._leases and self._leases[0].end <= start:
            self._fetches.release(self._leases.popleft())
        if handle.lent_until and start == self._start and end < self.end:
            await self._require_all_cached()
        for leased in self._leases:
            leased.read_at = since
        while True:
            if handle.version.private and not self._reader.privileged:
                raise Denied(f"{handle}: the hub has restricted access to it since this read began.").because("denied")
            fetch = self._fetches.at(handle, start)
            if fetch is not None and self._has(fetch):
                data = self._fetches.take(fetch, start, end)
                source: Source = "origin"
                break
            if fetch is None or even_if_slow:
                stop = min(page_ceil(end), self._last, segment_end(page))
                pages = await self._cache.read(handle.record, page, stop, even_if_slow=even_if_slow)
                if data := pages[start - page : end - page]:
                    source = "cache"
                    break
            if handle.lent_until:
                data, source = await self._from_owner(start, min(end, segment_end(start))), "origin"
                break
            if handle.state.gone and fetch is None:
                raise ObjectChanged(f"{handle}: it changed or was removed at the origin while it was being read.")
            self.waited = True
            if (fetch := self._fetches.at(handle, start)) is not None:
                self._lease(fetch)  # Lease it first: it may finish during `plan`.
            await self.plan(missed=page)
            if (fetch := self._fetches.at(handle, start)) is not None and not self._has(fetch):
                even_if_slow = not await self._wait(fetch, since) or self._context.origins.offline
        self.position += len(data)
        if self._counted:
            self._fetches.count_served(handle, source, start, len(data))
        if self.waited and self._planned < self._last:
            await self.plan()
        return data

    def pour(self, send: Send) -> None:
        """Send the next few MiB, as far as they are in memory. A read that has had to fetch goes on with `next`."""
        handle, start = self.handle, self.position
        if self.waited or (handle.version.private and not self._reader.privileged):
            return
        at = page_floor(start)
        for block in self._cache.blocks_now(handle.record, at, min(at + LARGE, self._last, segment_end(at))):
            takes_more = send(block[self.position - at : self.end - at])
            at += len(block)
            self.position = min(at, self.end)
            if not takes_more:
                break
        if self._counted and self.position > start:
            self._fetches.count_served(handle, "cache", start, self.position - start)

    async def _require_all_cached(self) -> None:
        """The owner reads ahead, so it is the better shard for a span with holes."""
        if await self._cache.gaps(
            self.handle.record, page_floor(self.position), min(self._last, self.position + _LOOKED_AT)
        ):
            self._context.siblings.require(self.handle.target.key)

    async def _from_owner(self, start: int, end: int) -> memoryview:
        """A reply that has begun cannot go to another shard, so the bytes come here."""
        handle, siblings = self.handle, self._context.siblings
        if start == self._start and self._counted:
            siblings.require(handle.target.key)
        handle.matched = frozenset()
        owner, name = siblings.place.owner(handle.target.key), handle.record.version_id
        return memoryview(await siblings.call(owner, Lender.read, handle.target, self._reader, name, start, end))

    async def _wait(self, fetch: Fetch, since: float) -> bool:
        """False if nothing came for a while, so that the caller should try a slow disk again."""
        self._lease(fetch)
        if fetch is not self._awaited:
            self._awaited, self._window = fetch, self._window + fetch.end - fetch.start
        until = (now := self._now()) + _RETRY_DISK_AFTER
        while not (self._has(fetch) or fetch.ended) and now < until:
            if not await fetch.wait(self._reader, since, until - now) and fetch.assembled > fetch.ready:
                fetch.ready = fetch.assembled  # The bytes are here, and only their write is slow.
            now = self._now()
            if not (self._has(fetch) or fetch.ended) and fetch.time_left(self._reader, since, now) <= 0:
                error = fetch.give_up(f"{self.handle} bytes {self.position}-{self.end - 1}", self._reader)
                raise self._pinned.explain(self.handle, error)
        if self._has(fetch):
            self._stats.wait.observe(now - since)
        elif fetch.error is not None:
            raise self._pinned.explain(self.handle, fetch.error)
        return self._has(fetch) or fetch.ended

    def _has(self, fetch: Fetch) -> bool:
        """A long read does not wait for the cache to take each piece: the disk would set its pace."""
        return (fetch.assembled if self.end - self._start >= _LONG else fetch.ready) > self.position

    def _lease(self, fetch: Fetch) -> None:
        if fetch not in self._leases:
            fetch.leases += 1
            self._leases.append(fetch)

    async def plan(self, missed: int | None = None, *, optional: bool = False) -> None:
        """Start fetches for what is missing just ahead. `missed` is a page that the reader is waiting for."""
        handle, first = self.handle, page_floor(self.position)
        if not self._streaming and self._last - first > LARGE:
            self._streaming = True
            self._fetches.streams += 1
            round_trip = self._context.origins.health(handle.target).pace.round_trip
            self._window = max(self._window, int(round_trip * _WINDOW_RATE))
        window = self._fetches.share if optional else min(self._window, self._fetches.share)
        if missed is None and not optional and self._planned + min(LARGE, window // 2) > first + window:
            return
        start = first if missed is not None else max(self._planned, first)
        stop = min(first + page_floor(window), self._last)
        one_page = stop - start <= PAGE and missed is not None
        gaps = [(start, stop)] if one_page else await self._fetches.gaps(handle, start, stop)
        if missed is not None and not (gaps and gaps[0][0] == missed):
            # The tables claim a page that could not be read. The disk may be slow, or the page damaged.
            unreadable = PAGE if self._cache.state == "ok" else LARGE
            gaps.insert(0, (missed, min(gaps[0][0] if gaps else stop, missed + unreadable)))

        def launch(at: int, end: int) -> Fetch | None:
            self._planned, step = at, self._step(at)
            if at != missed and end == stop < self._last and end - at < min(step, window // 2):
                return None  # A sliver at the window's edge would cost a request of its own.
            return self._fetches.launch(handle, at, min(at + step, end), self._reader, optional=at != missed)

        for fetch in self._fetches.cover(handle, gaps, launch):
            if fetch is None:
                return
            self._lease(fetch)
        self._planned = stop

    def _step(self, at: int) -> int:
        """Requests are short near both ends of a read, so that the first finish in order and the last together."""
        tapered = _LEAST_SPLIT + min(at - self._start, self._last - at) // _TAPER
        return page_floor(min(tapered, max(self._fetches.share // _SPLITS, 2 * _LEAST_SPLIT)))

    def close(self) -> None:
        self._fetches.streams -= self._streaming
        while self._leases:
            fetch = self._leases.pop()
            # What was fetched ahead of a reader that has left is not needed. A child daemon will be back for it.
            unneeded = fetch.start > self.position and self._streaming and not self._reader.via
            self._fetches.release(fetch, abandon=unneeded)
        self._streaming = False


@dataclass
class Lender:
    """The owner's side of `Cursor._from_owner`."""

    _context: EngineContext
    _versions: Versions

    async def read(self, target: Target, reader: Reader, version_id: str, start: int, end: int) -> bytes:
        versions, target = self._versions, self._context.origins.registry.resolver.latest(target)
        handle = await versions.stored(target)
        if handle is None or not handle.is_called(version_id):
            handle = await versions.replaced(target, version_id) or await versions.open(
                target, reader, start, end, name=version_id
            )
        if not handle.is_called(version_id):
            raise ObjectChanged(f"{handle}: it changed at the origin while it was being read.").because("changed")
        span = start, min(start + LARGE, handle.record.size)  # The rest is fetched ahead.
        with contextlib.closing(Cursor(self._context, versions, handle, reader, span, False)) as cursor:
            return bytes(await cursor.next(end - start))
