"""Reading an object through the cache: what the server and prefetch jobs call."""

import asyncio
import contextlib
import logging
import resource
import time
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any

from rangefetch.cache.cache import Cache
from rangefetch.cache.ledger import RECENT_SHARE
from rangefetch.cache.record import Record
from rangefetch.cache.scrub import scrub
from rangefetch.cache.watcher import Watcher
from rangefetch.config import Settings
from rangefetch.engine import readahead
from rangefetch.engine.cursor import Cursor
from rangefetch.engine.flights import LARGE, Flight, Flights
from rangefetch.engine.objects import Objects, Opened
from rangefetch.engine.reader import Errand, Reader
from rangefetch.errors import Error, Invalid, ObjectChanged, Unavailable
from rangefetch.origin.faults import Trace
from rangefetch.origin.listing import Page
from rangefetch.origin.origins import Origins
from rangefetch.origin.probe import Sighting
from rangefetch.origin.targets import Target
from rangefetch.ranges import PAGE, page_ceil, page_floor
from rangefetch.stats import Stats

log = logging.getLogger(__name__)

_SIGHTING_KEPT = 0.25
_READAHEAD = 32 * 1024 * 1024


class CacheRefused(Unavailable):
    """The bytes arrived, but the cache is full, sick or off."""


class Engine:
    def __init__(self, settings: Settings, group: int | None) -> None:
        from rangefetch.engine.jobs import Jobs  # Jobs are built on this module.

        self.settings = settings
        self.stats = Stats()
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.origins = Origins(settings, self.stats, concurrency=min(max(descriptors // 16, 2), 128))
        self.cache = Cache(settings, group, self.stats, most_open=min(max(descriptors // 8, 2), 4096))
        self.objects = Objects(self.origins, self.cache, self.stats, settings.revalidate)
        self.flights = Flights(self.origins, self.cache, self.objects)
        self.listeners: list[Callable[[str, int, int], None]] = []
        """Told of reads: the object's key, and the span."""
        self.objects.on_sighting = self._keep
        self.cache.on_damage = lambda record, lost: self.spawn(self._repair_soon(record, lost))
        self.watcher = Watcher(self.cache)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._repairs = asyncio.Semaphore(4)
        self.jobs = Jobs(self)

    @property
    def bytes_in_flight(self) -> int:
        return self.flights.bytes

    async def start(self, *, share: bool = False) -> None:
        """Raises if another daemon has the cache, unless `share` says to do without it then."""
        await self.watcher.open(share=share)
        await self.jobs.start()
        self.spawn(self.watcher.run())
        self.spawn(scrub(self.cache, self.stats))

    async def close(self) -> None:
        await self.jobs.close()
        for task in list(self._tasks):
            task.cancel()
        self.objects.close()
        self.flights.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2):
                await self.cache.flush()
        await self.origins.close()

    def spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def open(self, target: Target, reader: Reader, start: int = 0, end: int = PAGE) -> Opened:
        """The current version. For a new object, the request that learns it fetches the start of this span."""
        return self.objects.current(target, reader.privileged) or await self.objects.open(target, reader, start, end)

    def _keep(self, opened: Opened, sighting: Sighting, trace: Trace) -> None:
        if not sighting.data or self.flights.at(opened, sighting.start) is not None:
            return
        reader = Reader(self.settings.deadline, urgent=trace.urgent)
        end = sighting.start + len(sighting.data)
        flight = self.flights.launch(opened, sighting.start, end, reader, ahead=not trace.urgent, data=sighting.data)
        if flight is not None:  # Held for those who waited for it, in case the cache does not take it.
            flight.leases += 1
            flight.task.add_done_callback(
                lambda task: task.get_loop().call_later(
                    0 if flight.cached else _SIGHTING_KEPT, self.flights.release, flight
                )
            )

    def read(self, opened: Opened, reader: Reader, start: int, end: int) -> Cursor:
        """A cursor over a span that lies inside the object."""
        return Cursor(self.flights, self.objects, self.cache, self.stats, opened, reader, start, end)

    def tell(self, key: str, start: int, end: int) -> None:
        for listener in self.listeners:
            listener(key, start, end)

    def noticed(self, opened: Opened, start: int, end: int) -> None:
        """A reader asks for this span. Plans move on, and a sequential reader gets readahead."""
        if self.listeners:
            self.tell(opened.target.key, start, end)
        if opened.record.size <= 8 * PAGE or self.cache.health.state != "ok":
            return
        if opened.streams is None:
            opened.streams = []
        if (stream := readahead.follow(opened.streams, start, end)) is None:
            return
        most = min(_READAHEAD, int(self.cache.health.capacity * RECENT_SHARE / 2))
        if (span := readahead.advise(stream, most)) and span[0] < opened.record.size:
            self.spawn(self._read_ahead(opened, page_ceil(span[0]), min(page_ceil(span[1]), opened.record.size)))

    async def _read_ahead(self, opened: Opened, start: int, end: int) -> None:
        reader = Reader(self.settings.deadline, urgent=False)
        for at, stop in await self.cache.gaps(opened.record, start, end):
            while at < stop and not opened.gone:
                flight = self.flights.at(opened, at) or self.flights.launch(
                    opened, at, min(at + LARGE // 2, stop), reader, optional=True
                )
                if flight is None:
                    return
                at = flight.end

    async def fill(self, opened: Opened, reader: Reader, start: int, end: int) -> int:
        """Have a span cached, as fetched ahead. Returns the bytes that had to be fetched."""
        fetched, error = 0, None
        start, end = page_floor(start), min(page_ceil(end), opened.record.size)
        for _ in range(4):  # A flight that was joined may have been abandoned, or its write skipped.
            gaps = await self.cache.gaps(opened.record, start, end)
            complete = True
            for at, stop in gaps:
                while at < stop:
                    if opened.gone:
                        raise ObjectChanged(f"{opened}: it changed or was removed at the origin during the prefetch.")
                    if self.cache.health.state != "ok":
                        raise CacheRefused(f"{opened}: it cannot be cached, because {self.cache.health.reason}.")
                    flight = self.flights.at(opened, at)
                    if flight is None:
                        flight = self.flights.launch(
                            opened, at, stop, reader, optional=stop - at > 4 * PAGE, ahead=True
                        )
                        if flight is None:  # Readers have the memory.
                            await asyncio.sleep(0.02)
                            continue
                        fetched += flight.end - flight.start
                    await self._finish(flight, reader)
                    if flight.ahead and not flight.cached:
                        why = self.cache.health.reason or "pins and other jobs fill it"
                        raise CacheRefused(f"{opened}: the cache has no room for it: {why}.")
                    complete &= flight.cached and flight.ready == flight.end and not flight.writes
                    at, error = flight.end, flight.error or error
            if complete:
                return fetched
            await asyncio.sleep(_SIGHTING_KEPT)
        raise error or CacheRefused(f"{opened}: the cache did not take it.")

    async def _finish(self, flight: Flight, reader: Reader) -> None:
        since = time.monotonic()
        while not flight.landed_at:
            if await flight.wait(flight.moved, reader, self.stats, since, 60) <= 0 and flight.received < flight.end:
                raise flight.give_up(f"{flight.opened} bytes {flight.start}-{flight.end - 1}", reader)
            since = time.monotonic() if flight.received == flight.end else since
        if flight.error is not None and not await self.objects.doubt(flight.opened, reader, flight.error):
            raise flight.error

    async def _repair_soon(self, record: Record, lost: list[tuple[int, int]]) -> None:
        await asyncio.sleep(0.5)  # The reader that met the damage goes first.
        async with self._repairs:
            try:
                opened = self.objects.known(record.key)
                if opened is None:
                    target = self.origins.targets.resolve(record.url)
                    # A URL that had a query is not on record whole, and waits for its next reader.
                    opened = await self.objects.stored(target) if target.key == record.key else None
                for start, end in lost if opened and opened.record.etag == record.etag else ():
                    assert opened is not None
                    await self.fill(opened, Reader(self.settings.deadline, urgent=False), start, end)
            except Error as error:
                log.warning("damage in the cache was not repaired: %s", error, extra={"event": "repair_failed"})

    async def listing(self, target: Target, reader: Reader, parameters: dict[str, str]) -> Page:
        """One page of S3's listing of the bucket that `target` is in."""
        if not target.url.startswith("s3://"):
            raise Invalid(f"{target} cannot be listed: only S3 has listings. Name the files, or use a brace range.")
        errand, since = Errand(replace(reader, via=frozenset())), time.monotonic()
        errand.supervise(asyncio.create_task(self.origins.list(target, errand.trace, parameters)))
        try:
            while not errand.task.done():
                if await errand.wait(errand.task, reader, self.stats, since, 60) <= 0 and not errand.task.done():
                    raise errand.give_up(f"listing {target}", reader)
            return errand.task.result()  # type: ignore[no-any-return]
        finally:
            errand.task.cancel()
