"""The one way to read a version's bytes, for every route and job: for a reader that waits, or ahead of one."""

import contextlib
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

from rangefetch.cache.disk import Disk
from rangefetch.cache.record import KEY_LENGTH
from rangefetch.engine import readahead
from rangefetch.engine.context import EngineContext
from rangefetch.engine.cursor import Cursor
from rangefetch.engine.fetch import Fetch
from rangefetch.engine.fetches import LARGE, ReadObserver
from rangefetch.engine.fill import fill
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import Reader
from rangefetch.engine.verifier import Verifier, WholeCursor
from rangefetch.engine.versions import Versions
from rangefetch.engine.work import LINGER, Work
from rangefetch.errors import NotFound, ObjectChanged
from rangefetch.origin.backend import Demand, Request
from rangefetch.origin.target import Replica, Target
from rangefetch.origin.version import ProbeResult
from rangefetch.ranges import PAGE, SEGMENT, Span, merge, page_ceil, page_floor, without
from rangefetch.stats import Caller
from rangefetch.tasks import SingleFlight

T = TypeVar("T")

PIECE = 1024 * 1024
SMALL_PIECE = 32 * 1024
SMALL_READ = 128 * 1024

_READAHEAD = 32 * 1024 * 1024
_READAHEAD_SHARE = 1 / 40  # Of the cache: eviction leaves that much of what was fetched last.
_VERSIONS = 3  # How many versions a read may try while its object is being replaced.


class Condition(NamedTuple):
    """Which version a reader will take."""

    fits: Callable[[ObjectHandle], bool]
    name: str = ""
    """The version that the reader has read before, if it names one."""
    asks_origin: bool = False
    """Whether the reader may know of a newer version than the daemon does, so that the origin's verdict is awaited."""


class Reads:
    def __init__(self, context: EngineContext, versions: Versions, disk: Disk) -> None:
        self.verifier = Verifier(context, versions, disk)
        self.fill = partial(fill, context, versions)
        self._context, self._cache, self._stats, self._clock = context, context.cache, context.stats, context.clock
        self._versions, self._fetches = versions, versions.fetches
        self._observers = self._fetches.observers
        self._calls = SingleFlight[Work[Any]]()

    async def open(
        self, target: Target, reader: Reader, span: Span, condition: Condition | None = None, *, will_read: bool = False
    ) -> ObjectHandle:
        """The current version, or ObjectChanged if that does not fit. `Versions.open` explains the rest."""
        versions = self._versions
        handle = await versions.open(
            target, reader, *span, will_read=will_read, name=condition.name if condition else ""
        )
        if condition is None or condition.fits(handle):
            return handle
        if condition.asks_origin:
            handle = await versions.await_verdict(handle, reader)
        elif self._clock.wall() - handle.record.checked > 1:  # The reader's version may have come back.
            handle.state.expire()
            handle = await versions.open(target, reader, *span)
        if condition.fits(handle):
            return handle
        change = f"{target}: it has changed since this reader first saw it, and is now {handle.version}."
        raise versions.pinned.explain(handle, ObjectChanged(change))

    async def serve(
        self,
        target: Target,
        reader: Reader,
        span: Span,
        condition: Condition | None,
        respond: Callable[[ObjectHandle], Awaitable[T]],
        *,
        will_read: bool = False,
    ) -> T:
        """`respond` with a version. If reading shows it to be gone, a reader with no condition gets the next."""
        if reader.run is not None:
            handle = await self.open(target, reader, span, condition)
            try:
                return await respond(handle)
            except (NotFound, ObjectChanged) as error:
                raise self._versions.lost_to_run(target, handle, error) from None
        for _ in range(0 if condition else _VERSIONS - 1):
            handle = await self.open(target, reader, span, will_read=will_read)
            with contextlib.suppress(ObjectChanged):
                return await respond(handle)
        return await respond(await self.open(target, reader, span, condition, will_read=will_read))

    async def cursor(self, handle: ObjectHandle, reader: Reader, start: int, end: int) -> Cursor | WholeCursor:
        """Over a span that lies inside the object. If that is all of it, its last bytes come once its digests match."""
        if handle.damage is not None:
            await self.verifier.require_sound(handle, reader, start, end)
        is_whole = not start and end == handle.record.size > 0
        if is_whole and reader.wants_verified and (whole := await self.verifier.whole_cursor(handle, reader)):
            return whole
        return Cursor(self._context, self._versions, handle, reader, (start, end), True)

    async def read(
        self, handle: ObjectHandle, reader: Reader, start: int, end: int, waiting_since: float = 0.0
    ) -> list[bytes | memoryview]:
        """A span that may be whole in memory."""
        began = self._clock.now()
        with contextlib.closing(await self.cursor(handle, reader, start, end)) as cursor:
            if isinstance(cursor, Cursor):
                cursor.waiting_since = waiting_since
            pieces = await gather(cursor)
        if not (cursor.waited or waiting_since):
            self._stats.hit_latency.observe(self._clock.now() - began)
        return pieces

    def read_soon(
        self,
        handle: ObjectHandle,
        reader: Reader,
        caller: Caller,
        start: int,
        end: int,
        done: Callable[[memoryview | None], None],
    ) -> Fetch | None:
        """Fetch a small part of an undamaged version, with no task for its reader. None if any of it may be cached.

        `done` gets the bytes, or None if the fetch is late or has failed. The reader then goes on with `read`.
        """
        record, first, fetches = handle.record, start - start % PAGE, self._fetches
        last = min(end + -end % PAGE, record.size)
        if reader.deadline < LINGER or end - start == record.size or fetches.at(handle, first):
            return None
        fetch = fetches.launch(handle, first, last, reader) if self._cache.lacks_now(record, first, last) else None
        if fetch is None or fetch.end < end:
            return None
        stats = self._stats

        def deliver() -> None:
            may_read = reader.privileged or not handle.version.private
            if fetch.ready < end or len(fetch.pieces) != 1 or not may_read:
                return done(None)
            fetches.count_served(handle, "origin", start, end - start)
            stats.wait.observe(fetch.wanted_at - fetch.began)
            done(memoryview(fetch.pieces[0][1])[start - first : end - first])

        fetch.await_with(deliver, reader, caller)
        return fetch

    def is_ready(self, handle: ObjectHandle, reader: Reader) -> bool:
        """Whether `open`, which has given the reader this handle before, would return it again at once."""
        may_read = reader.privileged or not handle.version.private
        return may_read and handle.state.may_serve(self._clock.elapsed(), reader.run is not None)

    def read_now(self, handle: ObjectHandle, start: int, end: int) -> memoryview | None:
        """A span that needs no comparing with a digest, if its pages are cached and in memory."""
        record, first = handle.record, start - start % PAGE
        if start // SEGMENT != (end - 1) // SEGMENT:
            return None
        pages = self._cache.read_now(record, first, min(end + -end % PAGE, record.size))
        if pages is None or len(pages) < end - first:
            return None
        self._fetches.count_served(handle, "cache", start, end - start)
        return pages[start - first : end - first]

    def count_direct(self, version_id: str, count: int) -> None:
        """A Client has read this many bytes from the cache's files."""
        if handle := self._versions.known(version_id[:KEY_LENGTH]):
            self._fetches.count_source(handle, "direct", count)
        else:
            self._stats.serve("direct", count)

    # Fetching ahead

    def observe(self, observer: ReadObserver) -> Callable[[], None]:
        """Call the result to end it."""
        self._observers.append(observer)
        return lambda: self._observers.remove(observer)

    def report_read(self, key: str, start: int, end: int) -> None:
        if self._observers and not self._context.siblings.place.owns(key):
            return self._fetches.hits.of(key).latest.append((key, start, end))
        for observer in self._observers:
            observer(key, start, end)

    def note_request(self, handle: ObjectHandle, start: int, end: int, pays: bool = False) -> None:
        """A reader asks for this span. Observers are told, and a sequential reader gets readahead."""
        if self._observers:
            self.report_read(handle.target.key, start, end)
        if handle.record.size <= 8 * PAGE or handle.lent_until:
            return
        if handle.streams is None:
            handle.streams = []
        if (stream := readahead.follow(handle.streams, start, end)) is None or self._cache.state != "ok":
            return
        handle.read_at = self._clock.now()
        room = max((self._fetches.room_ahead - self._fetches.bytes) // 2, LARGE // 4)
        most = min(_READAHEAD, room, int(self._cache.capacity * _READAHEAD_SHARE))
        if (span := readahead.advise(stream, most)) and span[0] < handle.record.size:
            start, end = page_ceil(span[0]), min(page_ceil(span[1]), handle.record.size)
            self._context.tasks.spawn("fetch", self._read_ahead(handle, stream, start, end, pays))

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
        if not handle.state.gone:
            all(self._fetches.cover(handle, gaps, launch))

    async def fetch_for(self, handle: ObjectHandle, reader: Reader, start: int, end: int) -> bool:
        """Fetch a span that its reader will take from the cache's files. False if not all of it is there afterwards.

        What a full cache turns away waits in memory for a few seconds.
        """
        fetches, start, end = self._fetches, page_floor(start), min(page_ceil(end), handle.record.size)
        probed = fetches.at(handle, start)
        gaps = [(start, end)] if probed and probed.end >= end else await fetches.gaps(handle, start, end)
        if gaps:
            self._context.siblings.require(handle.target.key)
        handle.read_at = self._clock.now()

        def launch(at: int, stop: int) -> Fetch | None:
            if fetch := fetches.launch(handle, at, stop, reader, optional=True):
                fetch.awaits_reader = True
                handle.probed += fetch.end - fetch.start if reader.urgent else 0
            return fetch

        begun = list(takewhile(bool, fetches.cover(handle, gaps, launch))) if not handle.state.gone else []
        for fetch in filter(None, begun):
            await fetch.finish(reader, f"{handle} bytes {start}-{end - 1}")
            if fetch.error:
                raise self._versions.pinned.explain(handle, fetch.error)
        return not without(gaps, merge((fetch.start, fetch.ready) for fetch in begun if fetch and fetch.cached))

    @property
    def fill_limits(self) -> tuple[int, int]:
        """The bytes that one `fill` should ask for, and that a job's fills should together."""
        return self._fetches.largest, max((self._fetches.room_ahead - 8 * LARGE) * 3 // 4, LARGE)

    # Other requests

    def start_call(
        self, replica: Replica, reader: Reader, once: Callable[[Request], Awaitable[T | None]], key: Hashable = None
    ) -> Work[T]:
        """As `Origins.call`. Callers with the same `key` share the work."""

        def start() -> Work[T]:
            target = Target("", (replica,), through_parent=False)
            work = Work[T](self._context, target, Demand(reader.urgent, reader.pays, privileged=reader.privileged))
            return work.launch("listing", self._context.origins.call(target, work.progress, once))

        return start() if key is None else self._calls.join((key, reader.privileged), start)

    async def call(
        self, replica: Replica, reader: Reader, what: str, once: Callable[[Request], Awaitable[T | None]]
    ) -> T:
        """As `Origins.call`, up to the reader's deadline."""
        return await _alone(self.start_call(replica, reader, once), reader, what)

    async def probe(self, target: Target, reader: Reader) -> ProbeResult:
        """The version that the origin has now, with its first page, whatever is cached, pinned or locked."""
        demand = Demand(reader.urgent, reader.pays, privileged=reader.privileged, suspects_change=True)
        work = Work[ProbeResult](self._context, target, demand)
        work.launch("probe", self._context.origins.probe(target, work.progress, (0, PAGE)))
        return await _alone(work, reader, target)


async def _alone(work: Work[T], reader: Reader, what: object) -> T:
    try:
        return await work.outcome(reader._replace(via=frozenset()), what)
    finally:
        work.abandon()


async def next_piece(cursor: Cursor | WholeCursor, most: int) -> bytes | memoryview:
    data = await cursor.next(most)
    return data if most > SMALL_PIECE else bytes(data)  # A view would keep its whole buffer in memory.


async def gather(cursor: Cursor | WholeCursor) -> list[bytes | memoryview]:
    """All that is left of a cursor's span."""
    pieces = []
    while cursor.position < cursor.end:
        pieces.append(await next_piece(cursor, min(cursor.end - cursor.position, PIECE)))
    return pieces
