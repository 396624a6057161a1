"""Fetches of pages, shared by everyone who wants them, within one budget of memory.

A flight keeps its bytes while it runs and while a reader has a lease on it, so reads work with no cache at all. Memory
is never waited for: when the budget is spent, flights that have landed are dropped, and new ones are small.
"""

import asyncio
import time
from bisect import bisect_right, insort
from operator import attrgetter

from rangefetch.cache.cache import Cache
from rangefetch.cache.workers import PATIENCE
from rangefetch.engine.objects import Objects, Opened
from rangefetch.engine.reader import Errand, Reader
from rangefetch.errors import Error, Unavailable
from rangefetch.origin.origins import Origins
from rangefetch.ranges import page_floor, segment_end

BUDGET = 96 * 1024 * 1024
_RESERVE = 16 * 1024 * 1024  # Never used for fetching ahead.
SMALL = 64 * 1024
"""A flight of this size is always allowed. The number of connections bounds these."""
LARGE = 4 * 1024 * 1024

_PIECE = 1024 * 1024
_PIECE_AGE = 0.1
_IDLE = 1.0  # A reader that has not moved for this long is in no hurry for its landed bytes.
_START = attrgetter("start")


class Flight(Errand):
    def __init__(self, opened: Opened, start: int, end: int, reader: Reader, ahead: bool) -> None:
        super().__init__(reader)
        self.opened = opened
        self.start = start
        self.end = end
        self.ahead = ahead
        self.ready = start
        """Up to here its bytes may be taken: they have arrived, and been offered to the cache."""
        self.error: Error | None = None
        self.cached = True
        self.landed_at = 0.0
        self.read_at = time.monotonic()
        """When a reader with a lease on it last moved."""
        self.dropped = False
        self.moved: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.pieces: list[tuple[int, bytes]] = []
        self.writes: list[tuple[int, asyncio.Task[bool] | None]] = []
        self.pending: list[memoryview] = []
        self.cut = self.received = start
        self.cut_at = time.monotonic()

    def take(self, start: int, end: int) -> memoryview:
        """Ready bytes from `start` on, perhaps not all the way to `end`."""
        first, data = next(piece for piece in reversed(self.pieces) if piece[0] <= start)
        return memoryview(data)[start - first : end - first]

    def announce(self) -> None:
        self.moved.set_result(None)
        self.moved = self.moved.get_loop().create_future()


class Flights:
    def __init__(self, origins: Origins, cache: Cache, objects: Objects) -> None:
        self.bytes = 0
        self.streams = 0
        """How many long reads share the budget."""
        self._origins = origins
        self._cache = cache
        self._objects = objects
        self._by_version: dict[str, list[Flight]] = {}
        self._landed: dict[Flight, None] = {}

    @property
    def share(self) -> int:
        """What one long read may have fetched ahead of it."""
        return max((BUDGET - _RESERVE - LARGE) // max(self.streams, 1), _PIECE)

    def at(self, opened: Opened, offset: int) -> Flight | None:
        flights = self._by_version.get(opened.record.etag)
        if flights and (index := bisect_right(flights, offset, key=_START)) and offset < flights[index - 1].end:
            return flights[index - 1]
        return None

    def launch(
        self,
        opened: Opened,
        start: int,
        end: int,
        reader: Reader,
        *,
        optional: bool = False,
        ahead: bool = False,
        data: bytes | None = None,
    ) -> Flight | None:
        """Fetch from a page that no flight has, towards `end`. None if it is optional and memory is short."""
        flights = self._by_version.get(opened.record.etag, [])
        index = bisect_right(flights, start, key=_START)
        end = min(end, start + LARGE, segment_end(start), flights[index].start if index < len(flights) else end)
        if data is None and not self._afford(end - start, optional):
            if optional:
                return None
            end = min(end, start + SMALL)
        flight = Flight(opened, start, end, reader, ahead)
        insort(self._by_version.setdefault(opened.record.etag, flights), flight, key=_START)
        self.bytes += end - start
        flight.supervise(asyncio.create_task(self._fly(flight, data)))
        flight.task.add_done_callback(lambda _: self._land(flight))
        return flight

    def _afford(self, count: int, optional: bool) -> bool:
        room = BUDGET - _RESERVE if optional else BUDGET
        while self.bytes + count > room and self._landed:
            now = time.monotonic()
            idle = (f for f in self._landed if now - f.read_at > _IDLE and (f.cached or not optional))
            if (flight := next(idle, None)) is None:
                break
            self._drop(flight)
        return self.bytes + count <= room

    def release(self, flight: Flight, *, abandon: bool = False) -> None:
        flight.leases -= 1
        if not flight.leases and flight.landed_at:
            self._drop(flight)
        elif not flight.leases and abandon and not flight.ahead:
            flight.task.cancel()

    async def _fly(self, flight: Flight, data: bytes | None) -> None:
        opened = flight.opened
        validators = dict(opened.version.validators)
        try:
            if data is None:
                await self._origins.fetch(
                    opened.target,
                    flight.trace,
                    opened.version,
                    flight.start,
                    flight.end,
                    lambda data: self._receive(flight, data),
                )
            else:
                self._receive(flight, memoryview(data)[: flight.end - flight.start])
        except Error as error:
            flight.error = error
        finally:
            self._cut(flight)
        if opened.version.validators != validators and not opened.gone:
            self._objects.save(opened, opened.record.checked)
        if writes := [write for _, write in flight.writes if write is not None]:
            await asyncio.wait(writes, timeout=None if flight.ahead else PATIENCE)

    def _receive(self, flight: Flight, data: memoryview) -> None:
        flight.pending.append(data)
        flight.received += len(data)
        if (
            (flight.waiters and flight.received - flight.cut >= _PIECE)  # Each piece costs a trip to the disk's thread.
            or flight.received == flight.end
            or time.monotonic() - flight.cut_at > _PIECE_AGE
        ):
            self._cut(flight)

    def _cut(self, flight: Flight) -> None:
        """Make a piece of the whole pages received so far, and offer it to the cache."""
        end = flight.received if flight.received == flight.end else page_floor(flight.received)
        if end <= flight.cut:
            return
        rest: list[memoryview] = []
        excess = flight.received - end
        while excess:
            last = flight.pending.pop()
            keep = max(len(last) - excess, 0)
            rest.insert(0, last[keep:])
            excess -= len(last) - keep
            if keep:
                flight.pending.append(last[:keep])
        data = b"".join(flight.pending)
        flight.pieces.append((flight.cut, data))
        opened = flight.opened
        write = None if opened.gone else self._cache.write(opened.record, flight.cut, data, ahead=flight.ahead)
        flight.pending, flight.cut, flight.cut_at = rest, end, time.monotonic()
        flight.writes.append((end, write))
        self._publish(flight)
        if write is not None:
            write.add_done_callback(lambda _: self._publish(flight))

    def _publish(self, flight: Flight) -> None:
        """Readers get a piece once the cache has it, so that what has been read is there for the next reader."""
        while flight.writes and ((write := flight.writes[0][1]) is None or write.done()):
            flight.ready = max(flight.ready, flight.writes.pop(0)[0])
            flight.cached &= write is not None and not write.cancelled() and write.result()
        flight.announce()

    def _land(self, flight: Flight) -> None:
        self._publish(flight)
        flight.ready, flight.landed_at = flight.cut, time.monotonic()
        if not flight.task.cancelled() and (bug := flight.task.exception()) is not None:
            flight.task.get_loop().call_exception_handler({"message": "a fetch crashed", "exception": bug})
            flight.error = Unavailable(f"{flight.opened}: internal error ({type(bug).__name__}); see the daemon's log")
        if flight.leases and flight.ready == flight.end:
            self._landed[flight] = None
        else:
            self._drop(flight)

    def _drop(self, flight: Flight) -> None:
        if flight.dropped:
            return
        flight.dropped = True
        self._landed.pop(flight, None)
        self.bytes -= flight.end - flight.start
        flights = self._by_version[flight.opened.record.etag]
        flights.remove(flight)
        if not flights:
            del self._by_version[flight.opened.record.etag]
        flight.pieces = []

    def close(self) -> None:
        for flights in list(self._by_version.values()):
            for flight in flights:
                flight.task.cancel()
