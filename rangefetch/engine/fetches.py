"""Fetches of pages, shared by everyone who wants them, within one budget of memory.

A fetch keeps its bytes while it runs and while a reader has a lease on it, so reads work with no cache at all. Memory
is never waited for: when the budget is spent, finished fetches are dropped, and new ones are small.
"""

import asyncio
import math
from bisect import bisect_right, insort
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import attrgetter

from rangefetch.cache.cache import Cache
from rangefetch.cache.disk import PATIENCE
from rangefetch.clock import Clock
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import Reader, SharedTask
from rangefetch.errors import Error, Unavailable
from rangefetch.origin.origins import Origins
from rangefetch.origin.probe import ProbeResult
from rangefetch.ranges import Span, page_floor, segment_end
from rangefetch.stats import Stats
from rangefetch.tasks import Tasks

BUDGET = 96 * 1024 * 1024
_RESERVE = 16 * 1024 * 1024  # Never used for fetching ahead.
SMALL = 64 * 1024
"""A fetch of this size is always allowed. The number of connections bounds these."""
LARGE = 4 * 1024 * 1024
PROBED_KEPT = 0.25
"""How long a probe's bytes stay in memory for those who waited for it, if the cache does not take them."""

_PIECE = 1024 * 1024
_PIECE_AGE = 0.1
_IDLE = 1.0  # A reader that has not moved for this long may lose its finished fetches.
_START = attrgetter("start")


class Fetch(SharedTask[None]):
    def __init__(
        self, handle: ObjectHandle, start: int, end: int, reader: Reader, ahead: bool, clock: Clock, stats: Stats
    ) -> None:
        super().__init__(reader, clock, stats)
        self.handle = handle
        self.start = start
        self.end = end
        self.ahead = ahead
        self.ready = start
        """Up to here its bytes may be taken: they have arrived, and been offered to the cache."""
        self.error: Error | None = None
        self.cached = True
        self.finished = False
        self.read_at = self._now()
        """When a reader with a lease on it last moved."""
        self.dropped = False
        self.moved: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.pieces: list[tuple[int, bytes]] = []
        self.writes: list[tuple[int, asyncio.Task[bool] | None]] = []
        self.pending: list[memoryview] = []
        self.assembled = self.received = start
        """Up to `assembled` its bytes are in `pieces`. The rest of what it has received is in `pending`."""
        self.assembled_at = self._now()

    def take(self, start: int, end: int) -> memoryview:
        """Ready bytes from `start` on, perhaps not all the way to `end`."""
        first, data = next(piece for piece in reversed(self.pieces) if piece[0] <= start)
        return memoryview(data)[start - first : end - first]

    def time_left(self, reader: Reader, since: float) -> float:
        """A deadline is for the origin. It does not end a wait for the disk."""
        return math.inf if self.received == self.end else super().time_left(reader, since)

    def announce(self) -> None:
        self.moved.set_result(None)
        self.moved = self.moved.get_loop().create_future()


class Fetches:
    def __init__(self, origins: Origins, cache: Cache, clock: Clock, stats: Stats, tasks: Tasks) -> None:
        self.bytes = 0
        self.streams = 0
        """How many long reads share the budget."""
        self._origins = origins
        self._cache = cache
        self._clock = clock
        self._stats = stats
        self._tasks = tasks
        self._by_version: dict[str, list[Fetch]] = {}
        self._finished: dict[Fetch, None] = {}

    @property
    def share(self) -> int:
        """What one long read may have fetched ahead of it."""
        return max((BUDGET - _RESERVE - LARGE) // max(self.streams, 1), _PIECE)

    def at(self, handle: ObjectHandle, offset: int) -> Fetch | None:
        fetches = self._by_version.get(handle.record.etag)
        if fetches and (index := bisect_right(fetches, offset, key=_START)) and offset < fetches[index - 1].end:
            return fetches[index - 1]
        return None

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
        if not result.data or self.at(handle, result.start) is not None:
            return
        reader, end = Reader(deadline=0, urgent=urgent), result.start + len(result.data)
        if fetch := self.launch(handle, result.start, end, reader, ahead=not urgent, data=result.data):
            fetch.leases += 1
            fetch.task.add_done_callback(
                lambda task: task.get_loop().call_later(0 if fetch.cached else PROBED_KEPT, self.release, fetch)
            )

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
        fetches = self._by_version.get(handle.record.etag, [])
        index = bisect_right(fetches, start, key=_START)
        end = min(end, start + LARGE, segment_end(start), fetches[index].start if index < len(fetches) else end)
        if data is None and not self._afford(end - start, optional):
            if optional:
                return None
            end = min(end, start + SMALL)
        fetch = Fetch(handle, start, end, reader, ahead, self._clock, self._stats)
        insort(self._by_version.setdefault(handle.record.etag, fetches), fetch, key=_START)
        self.bytes += end - start
        fetch.attach(self._tasks.spawn("fetch", self._run(fetch, data)))
        fetch.task.add_done_callback(lambda _: self._finish(fetch))
        return fetch

    def _afford(self, count: int, optional: bool) -> bool:
        room = BUDGET - _RESERVE if optional else BUDGET
        while self.bytes + count > room and self._finished:
            now = self._clock.now()
            idle = (f for f in self._finished if now - f.read_at > _IDLE and (f.cached or not optional))
            if (fetch := next(idle, None)) is None:
                break
            self._drop(fetch)
        return self.bytes + count <= room

    def release(self, fetch: Fetch, *, abandon: bool = False) -> None:
        fetch.leases -= 1
        if not fetch.leases and fetch.finished:
            self._drop(fetch)
        elif not fetch.leases and abandon and not fetch.ahead:
            fetch.task.cancel()

    async def _run(self, fetch: Fetch, data: bytes | None) -> None:
        handle = fetch.handle
        validators = dict(handle.version.validators)
        try:
            if data is None:
                sink = partial(self._receive, fetch)
                await self._origins.fetch(handle.target, fetch.state, handle.version, fetch.start, fetch.end, sink)
            else:
                self._receive(fetch, memoryview(data)[: fetch.end - fetch.start])
        except Error as error:
            fetch.error = error
        finally:
            self._assemble(fetch)
        if handle.version.validators != validators and not handle.gone:
            handle.save(self._cache)
        if writes := [write for _, write in fetch.writes if write is not None]:
            await asyncio.wait(writes, timeout=None if fetch.ahead else PATIENCE)

    def _receive(self, fetch: Fetch, data: memoryview) -> None:
        fetch.pending.append(data)
        fetch.received += len(data)
        if (
            (
                fetch.waiters and fetch.received - fetch.assembled >= _PIECE
            )  # Each piece costs a trip to the disk's thread.
            or fetch.received == fetch.end
            or self._clock.now() - fetch.assembled_at > _PIECE_AGE
        ):
            self._assemble(fetch)

    def _assemble(self, fetch: Fetch) -> None:
        """Make a piece of the whole pages received so far, and offer it to the cache."""
        end = fetch.received if fetch.received == fetch.end else page_floor(fetch.received)
        if end <= fetch.assembled:
            return
        rest: list[memoryview] = []
        excess = fetch.received - end
        while excess:
            last = fetch.pending.pop()
            keep = max(len(last) - excess, 0)
            rest.insert(0, last[keep:])
            excess -= len(last) - keep
            if keep:
                fetch.pending.append(last[:keep])
        data = b"".join(fetch.pending)
        fetch.pieces.append((fetch.assembled, data))
        handle = fetch.handle
        write = None if handle.gone else self._cache.write(handle.record, fetch.assembled, data, ahead=fetch.ahead)
        fetch.pending, fetch.assembled, fetch.assembled_at = rest, end, self._clock.now()
        fetch.writes.append((end, write))
        self._publish(fetch)
        if write is not None:
            write.add_done_callback(lambda _: self._publish(fetch))

    def _publish(self, fetch: Fetch) -> None:
        """Readers get a piece once the cache has it, so that what has been read is there for the next reader."""
        while fetch.writes and ((write := fetch.writes[0][1]) is None or write.done()):
            fetch.ready = max(fetch.ready, fetch.writes.pop(0)[0])
            fetch.cached &= write is not None and not write.cancelled() and write.result()
        fetch.announce()

    def _finish(self, fetch: Fetch) -> None:
        self._publish(fetch)
        fetch.ready, fetch.finished = fetch.assembled, True
        if not fetch.task.cancelled() and (bug := fetch.task.exception()) is not None:
            fetch.error = Unavailable(f"{fetch.handle}: internal error ({type(bug).__name__}); see the daemon's log")
        if fetch.leases and fetch.ready == fetch.end:
            self._finished[fetch] = None
        else:
            self._drop(fetch)

    def _drop(self, fetch: Fetch) -> None:
        if fetch.dropped:
            return
        fetch.dropped = True
        self._finished.pop(fetch, None)
        self.bytes -= fetch.end - fetch.start
        fetches = self._by_version[fetch.handle.record.etag]
        fetches.remove(fetch)
        if not fetches:
            del self._by_version[fetch.handle.record.etag]
        fetch.pieces = []
