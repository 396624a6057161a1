"""One reader's way through one span: from a flight if there is one, else the cache, else a new flight."""

import time
from collections import deque

from rangefetch.cache.cache import Cache
from rangefetch.engine import heap
from rangefetch.engine.flights import LARGE, Flight, Flights
from rangefetch.engine.objects import Objects, Opened
from rangefetch.engine.reader import Reader
from rangefetch.errors import ObjectChanged
from rangefetch.ranges import PAGE, SEGMENT, page_ceil, page_floor, segment_end
from rangefetch.stats import Stats

_LEAST_SPLIT = 1024 * 1024
_MOST_SPLIT = 2 * 1024 * 1024  # About forty requests to a window: more cost CPU, fewer leave a far origin idle.
_TAPER = 32
_LONG = 48 * 1024 * 1024
_LOOK_AGAIN = 2.0
_MAX_DOUBTS = 4


class Cursor:
    """It must be closed."""

    def __init__(
        self,
        flights: Flights,
        objects: Objects,
        cache: Cache,
        stats: Stats,
        opened: Opened,
        reader: Reader,
        start: int,
        end: int,
    ) -> None:
        self._flights = flights
        self._objects = objects
        self._cache = cache
        self._stats = stats
        self.opened = opened
        self._reader = reader
        self._start = self.position = start
        self.end = end
        self._last = min(page_ceil(end), opened.record.size)
        self._planned = 0
        self._doubts = 0
        self._streaming = False
        self._leases: deque[Flight] = deque()
        self.waited = False
        """Whether any of it came from the origin."""

    async def next(self, most: int) -> memoryview:
        """The next verified bytes: at least one, and up to `most`."""
        opened, start, end = self.opened, self.position, min(self.position + most, self.end)
        page, since, insist = page_floor(start), time.monotonic(), False
        while self._leases and self._leases[0].end <= start:
            self._flights.release(self._leases.popleft())
        for leased in self._leases:
            leased.read_at = since
        while True:
            flight = self._flights.at(opened, start)
            if flight is not None and self._has(flight):
                data = flight.take(start, end)
                self._stats.from_origin += len(data)
                break
            if flight is None or insist:
                stop = min(page_ceil(end), self._last, segment_end(page))
                data = (await self._cache.read(opened.record, page, stop, insist=insist))[start - page : end - page]
                if data:
                    self._stats.from_cache += len(data)
                    break
            if opened.gone and flight is None:
                raise ObjectChanged(f"{opened}: it changed or was removed at the origin while it was being read.")
            self.waited = True
            await self.plan(missed=page)
            if (flight := self._flights.at(opened, start)) is not None and not self._has(flight):
                insist = not await self._wait(flight, since)
        self.position += len(data)
        self._doubts = 0
        self._cache.ledger.touch(opened.record, start // SEGMENT, len(data))
        if self.waited and self._planned < self._last:
            await self.plan()
        return data

    async def _wait(self, flight: Flight, since: float) -> bool:
        """False if nothing happened for a while, so that a disk that was slow deserves another look."""
        self._lease(flight)
        moved = flight.moved
        left = await flight.wait(moved, self._reader, self._stats, since, _LOOK_AGAIN)
        if not moved.done() and flight.cut > flight.ready:
            flight.ready = flight.cut  # The bytes are here. It is only the disk that keeps a prefetch waiting.
        if self._has(flight) and not flight.dropped:
            self._stats.wait.observe(time.monotonic() - since)
        elif flight.error is not None and not self._has(flight) and flight.dropped:
            self._doubts += 1
            if not await self._objects.doubt(self.opened, self._reader, flight.error) or self._doubts > _MAX_DOUBTS:
                raise flight.error
        elif left <= 0:
            raise flight.give_up(f"{self.opened} bytes {self.position}-{self.end - 1}", self._reader)
        return moved.done() or self._has(flight)

    def _has(self, flight: Flight) -> bool:
        """A long read does not wait for the cache to take each piece: the disk would set its pace."""
        return (flight.cut if self.end - self._start >= _LONG else flight.ready) > self.position

    def _lease(self, flight: Flight) -> None:
        if flight not in self._leases:
            flight.leases += 1
            self._leases.append(flight)

    async def plan(self, missed: int | None = None, *, optional: bool = False) -> None:
        """Start flights for what is missing just ahead."""
        opened, first = self.opened, page_floor(self.position)
        if not self._streaming and self._last - first > LARGE:
            self._streaming = True
            self._flights.streams += 1
        window = self._flights.share
        if missed is None and not optional and self._planned + min(LARGE, window // 2) > first + window:
            return
        start, stop = (
            first if missed is not None else max(self._planned, first),
            min(first + page_floor(window), self._last),
        )
        one_page = stop - start <= PAGE and missed is not None
        gaps = [(start, stop)] if one_page else await self._cache.gaps(opened.record, start, stop)
        if missed is not None and not (gaps and gaps[0][0] == missed):
            # The tables claim a page that could not be read. The disk may be slow, or the page damaged.
            gaps.insert(
                0,
                (
                    missed,
                    min(
                        gaps[0][0] if gaps else stop,
                        missed + (PAGE if self._cache.health.state == "ok" else LARGE),
                    ),
                ),
            )
        if self._flights.bytes < LARGE and (missing := sum(end - at for at, end in gaps)) >= _LONG:
            heap.expect(missing)
        for at, end in gaps:
            while at < end:
                step = self._step(at)
                if at != missed and end == stop < self._last and end - at < min(step, window // 2):
                    self._planned = at  # A sliver at the window's edge would cost a request of its own.
                    return
                flight = self._flights.at(opened, at) or self._flights.launch(
                    opened, at, min(at + step, end), self._reader, optional=at != missed
                )
                if flight is None:
                    self._planned = at
                    return
                self._lease(flight)
                at = flight.end
        self._planned = stop

    def _step(self, at: int) -> int:
        """Requests are short near both ends of a read, so that the first land in order and the last together."""
        return min(_LEAST_SPLIT + page_floor(min(at - self._start, self._last - at) // _TAPER), _MOST_SPLIT)

    def close(self) -> None:
        self._flights.streams -= self._streaming
        while self._leases:
            flight = self._leases.pop()
            # What was fetched ahead of a reader that has left is not needed. A child daemon will be back for it.
            self._flights.release(
                flight, abandon=flight.start > self.position and self._streaming and not self._reader.via
            )
        self._streaming = False
