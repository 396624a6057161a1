"""Reading an object through the cache, for a reader that waits or ahead of one."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from rangefetch.cache.cache import Cache
from rangefetch.clock import Clock
from rangefetch.engine import readahead
from rangefetch.engine.cursor import Cursor
from rangefetch.engine.fetch import Fetch
from rangefetch.engine.fetches import LARGE, Fetches
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import Reader, SharedTask
from rangefetch.engine.versions import FailureStreak, Versions
from rangefetch.errors import Error, ObjectChanged, Unavailable
from rangefetch.origin.backend import Request
from rangefetch.origin.faults import FetchState
from rangefetch.origin.origins import Origins
from rangefetch.origin.probe import ProbeResult
from rangefetch.origin.target import Replica, Target
from rangefetch.ranges import PAGE, page_ceil, page_floor
from rangefetch.stats import Stats
from rangefetch.tasks import Tasks

T = TypeVar("T")
ReadObserver = Callable[[str, int, int], None]
"""Told an object's key and a span that was read."""

_READAHEAD = 32 * 1024 * 1024
_READAHEAD_SHARE = 1 / 40  # Of the cache: eviction spares that much of what was fetched last.
_FILL_PATIENCE = 2.0  # A fetch that was joined may have been abandoned, or its write skipped.
_FILL_PAUSE = 0.25


class CacheRefused(Unavailable):
    """The bytes arrived, but the cache is full, sick or off."""


@dataclass(eq=False)
class Engine:
    _origins: Origins
    _cache: Cache
    _fetches: Fetches
    _versions: Versions
    _clock: Clock
    _stats: Stats
    _tasks: Tasks

    def __post_init__(self) -> None:
        self._observers: list[ReadObserver] = []

    def read(self, handle: ObjectHandle, reader: Reader, start: int, end: int, *, counted: bool = True) -> Cursor:
        """A cursor over a span that lies inside the object. Unless `counted`, its bytes are no reader's."""
        parts = self._fetches, self._versions, self._cache, self._clock, self._stats
        return Cursor(*parts, handle, reader, start, end, counted)

    def observe(self, observer: ReadObserver) -> Callable[[], None]:
        """Call the result to end it."""
        self._observers.append(observer)
        return lambda: self._observers.remove(observer)

    def report_read(self, key: str, start: int, end: int) -> None:
        for observer in self._observers:
            observer(key, start, end)

    def note_request(self, handle: ObjectHandle, start: int, end: int, pays: bool = False) -> None:
        """A reader asks for this span. Observers are told, and a sequential reader gets readahead."""
        if self._observers:
            self.report_read(handle.target.key, start, end)
        if handle.record.size <= 8 * PAGE:
            return
        if handle.streams is None:
            handle.streams = []
        if (stream := readahead.follow(handle.streams, start, end)) is None or self._cache.state != "ok":
            return
        handle.read_at = self._clock.now()
        spare = max((self._fetches.room_ahead - self._fetches.bytes) // 2, LARGE // 4)
        most = min(_READAHEAD, spare, int(self._cache.capacity * _READAHEAD_SHARE))
        if (span := readahead.advise(stream, most)) and span[0] < handle.record.size:
            start, end = page_ceil(span[0]), min(page_ceil(span[1]), handle.record.size)
            self._tasks.spawn("fetch", self._read_ahead(handle, stream, start, end, pays))

    async def _read_ahead(
        self, handle: ObjectHandle, stream: readahead.ReadStream, start: int, end: int, pays: bool
    ) -> None:
        def launch(at: int, stop: int) -> Fetch | None:
            reader = Reader(deadline=0, privileged=False, urgent=False, pays=pays)  # Nobody waits.
            if fetch := self._fetches.launch(handle, at, min(at + LARGE // 2, stop), reader, optional=True):
                fetch.awaits_reader = True
            else:  # Memory is short. A later read goes on from here.
                stream.ahead = min(stream.ahead, at)
            return fetch

        gaps = await self._fetches.gaps(handle, start, end)
        if not handle.gone:
            all(self._fetches.cover(handle, gaps, launch))

    @property
    def fill_limits(self) -> tuple[int, int]:
        """The bytes that one `fill` should ask for, and that a job's fills should together."""
        return self._fetches.largest, (self._fetches.room_ahead - 8 * LARGE) * 3 // 4

    async def fill(self, handle: ObjectHandle, reader: Reader, start: int, end: int) -> int:
        """Have a span cached, as fetched ahead. Returns the bytes that had to be fetched."""
        cache, fetched, now = self._cache, 0, self._clock.now

        def launch(at: int, stop: int) -> Fetch | None:
            nonlocal fetched
            if handle.gone:
                raise ObjectChanged(f"{handle}: it changed or was removed at the origin during the prefetch.")
            if cache.state != "ok":
                raise CacheRefused(f"{handle}: it cannot be cached, because {cache.reason}.")
            fetch = self._fetches.launch(handle, at, stop, reader, optional=stop - at > 4 * PAGE, ahead=True)
            fetched += fetch.end - fetch.start if fetch else 0
            return fetch

        start, end = page_floor(start), min(page_ceil(end), handle.record.size)
        streak, give_up_at = None, None
        while give_up_at is None or now() < give_up_at:
            complete, failed = True, False
            for fetch in self._fetches.cover(handle, await self._fetches.gaps(handle, start, end), launch):
                if fetch is None:  # Readers have the memory.
                    await asyncio.sleep(0.02)
                    continue
                await fetch.finish(reader, self._clock.now(), f"{handle} bytes {fetch.start}-{fetch.end - 1}")
                if fetch.error:
                    streak, failed = streak or FailureStreak(fetch.state.progress_at), True
                    await self._versions.recover(fetch.handle, reader, fetch.error, streak)
                if not fetch.cached and fetch.pieces and not handle.gone and not await self._fetches.store(fetch):
                    why = cache.reason or "pins and other jobs fill it"
                    raise CacheRefused(f"{handle}: the cache has no room for it: {why}.")
                complete &= fetch.cached and fetch.ready == fetch.end and not fetch.writes
            if complete:
                return fetched
            await asyncio.sleep(_FILL_PAUSE)
            give_up_at = None if failed else give_up_at or now() + _FILL_PATIENCE
        raise CacheRefused(f"{handle}: the cache did not take it.")

    async def call(
        self, replica: Replica, reader: Reader, what: str, once: Callable[[Request], Awaitable[T | None]]
    ) -> T:
        """As `Origins.call`, up to the reader's deadline."""
        return await self._ask(
            Target("", (replica,)), reader, what, lambda state: self._origins.call(replica, state, once)
        )

    async def probe(self, target: Target, reader: Reader) -> ProbeResult:
        """The version that the origin has now, with its first page, whatever is cached, pinned or locked."""

        async def work(state: FetchState) -> ProbeResult:
            state.suspects_change = True  # So that a parent asks too.
            return await self._origins.probe(target, state, 0, PAGE, reader.privileged)

        return await self._ask(target, reader, str(target), work)

    async def _ask(
        self, target: Target, reader: Reader, what: str, work: Callable[[FetchState], Coroutine[Any, Any, T]]
    ) -> T:
        shared = SharedTask[T](target, replace(reader, via=frozenset()), self._clock, self._stats)
        shared.state.privileged = reader.privileged
        shared.attach(self._tasks.spawn("listing", work(shared.state), expected=(Error,)))
        try:
            await shared.finish(reader, self._clock.now(), what)
            return shared.result(what)
        finally:
            shared.task.cancel()
