"""The cache as the engine sees it. It never raises for the disk's sake: a failed read is a miss, a failed write a no.

All changes to one object's files run in order on one thread, its lane, and reach the ledger in that same order.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from rangefetch.cache.catalog import Catalog
from rangefetch.cache.files import Files, Found, Outcome, Span
from rangefetch.cache.health import Health
from rangefetch.cache.ledger import Ledger, Segment, Victim
from rangefetch.cache.pages import Pages
from rangefetch.cache.record import Record
from rangefetch.cache.store import Store
from rangefetch.cache.workers import PATIENCE, Workers
from rangefetch.config import Settings
from rangefetch.protocol import segment
from rangefetch.ranges import PAGE, SEGMENT, merge, segment_end
from rangefetch.stats import Stats

log = logging.getLogger(__name__)

_MAX_UNWRITTEN = 96 * 1024 * 1024
_WRITE_COST = 16 * 1024  # A new file's header, table and folder.
_NOTHING = memoryview(b"")
SHELVES = tuple(f"{number:02x}" for number in range(256))


class Cache:
    def __init__(self, settings: Settings, group: int | None, stats: Stats, most_open: int) -> None:
        self.store = Store(settings.cache_dir, group)
        self.catalog = Catalog(self.store.root / "catalog")
        self.health = Health(settings.max_size, settings.min_free, stats)
        self.ledger = Ledger()
        self.pages = Pages(self.store.objects, most_open)
        self.readers = Workers(8)
        self.unscanned: set[str] = set()
        """The shelves whose files the ledger may not know yet."""
        self.on_damage: Callable[[Record, list[Span]], None] = lambda record, lost: None
        self._stats = stats
        self._files = Files(self.store)
        self._lanes = [Workers(1) for _ in range(4)]
        self._room = asyncio.Lock()
        self._reserved = 0
        self._unwritten = 0
        self._writes: set[asyncio.Task[bool]] = set()

    def _lane(self, etag: str) -> Workers:
        return self._lanes[int(etag[:2], 16) % len(self._lanes)]

    @property
    def hanging(self) -> bool:
        """Whether some call has taken longer than even a busy disk would."""
        return any(workers.busy_for > 3 * PATIENCE for workers in (self.readers, *self._lanes))

    async def lookup(self, key: str) -> Record | None:
        """The version of an object that is on record."""
        if self.health.state == "off":
            return None
        record = None
        try:
            async with asyncio.timeout(4 * PATIENCE):
                if not self.catalog.stuck:
                    record = Record.decode(await self.catalog.get(f"object:{key}"))
                if record is None and key[:2] in self.unscanned and not self._lane(key).stuck:
                    await self.scan(key[:2])
        except TimeoutError:
            pass
        stored = self.ledger.newest.get(key)
        if record is None and stored is not None and stored.allocated and stored.record.facts:
            record = stored.record
        if record is not None and (stored := self.ledger.versions.get(record.etag)):
            stored.record = record
        return record

    def remember(self, record: Record) -> None:
        self.catalog.put_soon(f"object:{record.key}", record.encode())
        if stored := self.ledger.versions.get(record.etag):
            stored.record = record
            self.ledger.newest[record.key] = stored

    async def remove(self, record: Record) -> None:
        """Delete a version's pages, and its record unless a newer one has taken its place."""
        await self.scan(record.etag[:2])
        stored = self.ledger.versions.get(record.etag)
        for part in list(stored.segments.values()) if stored else ():
            start = part.number * SEGMENT
            await self.evict(Victim(part, start, start + SEGMENT, 2 * SEGMENT))

    def forget(self, record: Record) -> None:
        self.catalog.put_soon(f"object:{record.key}", None)
        self.catalog.put_soon(f"index:{record.etag}", None)
        if stored := self.ledger.versions.get(record.etag):
            stored.record = replace(stored.record, facts="")

    async def scan(self, shelf: str) -> None:
        if shelf not in self.unscanned:
            return
        try:
            found: list[Found] = await self._lane(shelf).run(self._files.scan, shelf)
        except OSError as error:
            return self.health.failed(error)
        if shelf in self.unscanned:
            self.unscanned.remove(shelf)
            for version in sorted(found, key=lambda version: version.modified):
                for number, allocated in version.allocated.items():
                    self.ledger.resize(version.record, number, allocated)

    def _may_hold(self, record: Record, start: int) -> bool:
        if self.health.state == "off":
            return False
        part = self.ledger.find(record.etag, start // SEGMENT)
        return bool(part and part.allocated) or record.etag[:2] in self.unscanned

    async def read(self, record: Record, start: int, end: int, *, insist: bool = False) -> memoryview:
        """Verified pages from the boundary `start` on, at most up to `end` and within one segment. Empty is a miss.

        A sick disk is left alone, unless the caller insists because the origin is no better.
        """
        if not self._may_hold(record, start):
            return _NOTHING
        if (self.health.state == "sick" or self.readers.stuck) and not insist:
            return _NOTHING
        if (data := self.pages.read_now(record, start, end)) is not None:
            return data
        try:
            found, descriptor = await self.readers.soon(self.pages.read, record, start, end, insist=insist)
            if descriptor is not None:
                self.pages.keep(record, start, descriptor)
            if found.suspect:
                async with asyncio.timeout(2 * PATIENCE):
                    await self.inspect(record, start, end)
            return found.data
        except OSError as error:
            self.health.failed(error)
            return _NOTHING

    async def gaps(self, record: Record, start: int, end: int) -> list[Span]:
        """The parts of a span, from a page boundary on, that the tables do not claim. No page is verified."""
        gaps = []
        while start < end:
            stop, claimed = min(segment_end(start), end), []
            if self._may_hold(record, start) and self.health.state != "sick" and not self.readers.stuck:
                try:
                    claimed = await self.readers.soon(self._files.claimed, record, start, stop)
                except OSError as error:
                    self.health.failed(error)
            for first, last in (*claimed, (stop, stop)):
                gaps.append((start, min(first, stop)))
                start = last
            start = stop
        return merge(gaps)

    async def inspect(self, record: Record, start: int, end: int) -> Outcome:
        """Verify a span within one segment, and drop and count what is damaged."""
        outcome = await self._change(record, start // SEGMENT, self._files.inspect, record, start, end)
        return outcome or Outcome()

    def write(
        self, record: Record, start: int, data: bytes | memoryview, *, ahead: bool = False
    ) -> asyncio.Task[bool] | None:
        """Begin to store whole pages within one segment. None if they will not be.

        `ahead` marks what was fetched for later, which outlasts what readers have consumed already.
        """
        end = start + len(data)
        if start % PAGE or (end % PAGE and end != record.size) or end > segment_end(start):
            raise ValueError("not whole pages of one segment")  # They would get valid sums in the wrong places.
        if self.health.state != "ok" or (self._unwritten > _MAX_UNWRITTEN and not ahead):
            return None
        if self._lane(record.etag).stuck and not ahead:
            return None
        self._unwritten += len(data)
        task = asyncio.create_task(self._write(record, start, data, ahead))
        self._writes.add(task)
        task.add_done_callback(self._writes.discard)
        return task

    async def _write(self, record: Record, start: int, data: bytes | memoryview, ahead: bool) -> bool:
        number, cost = start // SEGMENT, len(data) + _WRITE_COST
        try:
            part = self.ledger.segment(record, number)
            part.ahead |= ahead
            if not await self.make_room(cost, part):
                return False
            self._reserved += cost
            try:
                if (
                    not part.owner.allocated
                    and part.owner.record.facts
                    and self.ledger.newest.get(record.key) is part.owner
                ):
                    self.remember(part.owner.record)
                sums = segment.sums(data, segment.seed(record.etag) + start // PAGE)
                outcome = await self._change(record, number, self._files.write, record, start, data, sums)
            finally:
                self._reserved -= cost
            if outcome is not None:
                self.ledger.wrote(record, start, start + len(data), self.health.capacity, ahead)
            return outcome is not None
        finally:
            self._unwritten -= len(data)

    async def make_room(self, needed: int, wanted: Segment | None) -> bool:
        """Evict until `needed` more bytes fit. False if they cannot."""

        def excess() -> int:
            return self.ledger.allocated + self._reserved + needed - self.health.capacity

        if excess() <= 0:
            return True
        if needed + self.ledger.held_bytes > self.health.capacity and wanted is not None:
            return False
        async with self._room:
            while excess() > 0:
                floor = wanted is None and self.ledger.allocated > self.health.disk_limit
                victim = self.ledger.victim(excess(), self.health.capacity, wanted, floor=floor)
                if victim is None and self._reserved and wanted is not None:
                    await asyncio.sleep(0.005)  # Other writes are about to land, and can then make way.
                elif victim is None or not await self.evict(victim, counted=True):
                    return False
        return True

    async def evict(self, victim: Victim, *, counted: bool = False) -> bool:
        part = victim.segment
        record, before = part.owner.record, part.allocated
        if counted and self.ledger.is_held(record.key):
            log.warning(
                "%s is pinned or being prefetched, but gives way to --min-free",
                record.url,
                extra={"event": "pin_evicted"},
            )
        outcome = await self._change(record, part.number, lambda _: self._files.evict(record, *victim[1:]))
        if outcome is None:
            return False
        self._stats.evicted += max(before - outcome.allocated, 0) if counted else 0
        if counted and not part.owner.allocated and self.ledger.newest.get(record.key) is part.owner:
            self.catalog.put_soon(f"object:{record.key}", None)
            self.catalog.put_soon(f"index:{record.etag}", None)
        return True

    async def _change(
        self, record: Record, number: int, action: Callable[..., Outcome], *arguments: Any
    ) -> Outcome | None:
        """Run an action on the object's lane. Its last argument says whether the segment's file should exist."""
        if self.health.state == "off":
            return None
        future = self._lane(record.etag).run(self._act, record, number, action, arguments)
        future.add_done_callback(partial(self._changed, record, number))
        await asyncio.wait([future])  # Not cancelled with its caller, or the ledger would miss the result.
        return None if future.exception() or future.result().error else future.result()

    def _act(self, record: Record, number: int, action: Callable[..., Outcome], arguments: tuple[Any, ...]) -> Outcome:
        # The ledger hears of a lane's work a moment later, so what this lane has just removed is noted here.
        part = self.ledger.find(record.etag, number)
        try:
            outcome = action(*arguments, bool(part and part.allocated and not part.removed))
        except OSError as error:
            outcome = self._files.left_by(error, record, number)
        if part is not None:
            part.removed = not outcome.allocated
        return outcome

    def _changed(self, record: Record, number: int, future: asyncio.Future[Outcome]) -> None:
        if (error := future.exception()) is not None:
            if not isinstance(error, OSError):
                raise error
            return self.health.failed(error)
        outcome = future.result()
        before = self.ledger.segment(record, number).allocated
        self.ledger.resize(record, number, outcome.allocated)
        if outcome.error is not None:
            self.health.failed(outcome.error)
        if outcome.damaged or not outcome.allocated:
            self.pages.forget(record.etag, number)
        if outcome.damaged:
            self._stats.corruptions += 1
            log.warning(
                "%s: damaged pages in segment %d of its cache were dropped",
                record.url,
                number,
                extra={"event": "corruption"},
            )
            whole = (number * SEGMENT, min(number * SEGMENT + SEGMENT, record.size))
            was_whole = outcome.unknown_loss and before >= whole[1] - whole[0]
            self.on_damage(record, [whole] if was_whole else merge(outcome.lost))

    async def flush(self) -> None:
        if self._writes:
            await asyncio.wait(self._writes)
        await self.catalog.flush()
