"""Keeping the cache within its limits: taking pages in, making room for them, and giving space back."""

import asyncio
import logging
from dataclasses import dataclass

from rangefetch.cache.catalog import Catalog
from rangefetch.cache.files import SegmentFiles
from rangefetch.cache.health import Health
from rangefetch.cache.ledger import Ledger
from rangefetch.cache.policy import Claim, Policy, Victim
from rangefetch.cache.record import Record
from rangefetch.cache.updates import SegmentUpdates
from rangefetch.ranges import PAGE, SEGMENT, segment_end
from rangefetch.stats import Stats
from rangefetch.tasks import Signal, Tasks

log = logging.getLogger(__name__)

MAX_FILES = 2_000_000
"""The cache is full at this many segment files, which bounds the ledger's memory."""

_MAX_UNWRITTEN = 192 * 1024 * 1024  # Fetches take no more, so none is lost in a burst.
_WRITE_COST = 16 * 1024  # A new file's header, table and folder.


@dataclass
class Space:
    _files: SegmentFiles
    _catalog: Catalog
    _health: Health
    _ledger: Ledger
    _policy: Policy
    _updates: SegmentUpdates
    _stats: Stats
    _tasks: Tasks

    def __post_init__(self) -> None:
        self._evicting = asyncio.Lock()
        self._shrinking = 0
        self._reserved = 0
        self._writing = 0
        self._written = Signal()
        self._unwritten = 0

    def _excess(self) -> int:
        return self._ledger.allocated + self._reserved - self._health.capacity

    def _lacks_file(self, record: Record, number: int) -> bool:
        return self._ledger.files >= MAX_FILES and not self._ledger.segment(record, number).allocated

    @property
    def has_room(self) -> bool:
        return self._excess() + PAGE + _WRITE_COST <= 0 and self._ledger.files < MAX_FILES

    def write(self, record: Record, start: int, data: bytes | memoryview, claim: Claim) -> asyncio.Task[bool] | None:
        end, cost = start + len(data), len(data) + _WRITE_COST
        if start % PAGE or (end % PAGE and end != record.size) or end > segment_end(start):
            raise ValueError("not whole pages of one segment")  # They would get valid sums in the wrong places.
        if self._health.state != "ok" or cost + self._ledger.held_bytes > self._health.capacity:
            return None
        if claim is not Claim.AHEAD:
            # A reader waits for its write, so that must not wait for a count, for a bulk eviction or for a backlog.
            backlog = self._unwritten and self._unwritten > _MAX_UNWRITTEN
            if self._updates.unscanned or self._shrinking or backlog:
                return None
            if claim is Claim.READ and (self._excess() + cost > 0 or self._lacks_file(record, start // SEGMENT)):
                if (admitted := self._policy.admit(record, start, end)) is None:
                    self._stats.not_admitted += len(data)
                    return None
                claim = admitted
            if self._updates.queue_for(record.version_id).stuck:
                return None
            self._unwritten += len(data)
        self._reserved += cost
        return self._tasks.spawn("disk", self._write(record, start, data, claim), must_finish=True)

    async def _write(self, record: Record, start: int, data: bytes | memoryview, claim: Claim) -> bool:
        cost = len(data) + _WRITE_COST
        try:
            if self._updates.unscanned:
                await self._updates.scan_all()
            if not await self._make_room(cost, record, start // SEGMENT, claim):
                return False
            version = self._ledger.owner(self._ledger.segment(record, start // SEGMENT))
            if not version.allocated and not version.superseded:
                self._catalog.put_record(record)
            self._writing += 1
            try:
                if written := await self._updates.write(record, start, data):
                    self._policy.wrote(record, start, start + len(data), claim)
            finally:
                self._writing -= 1
                self._written.announce()
            return written
        finally:
            self._reserved -= cost
            self._unwritten -= 0 if claim is Claim.AHEAD else len(data)

    async def _make_room(self, needed: int, record: Record, number: int, claim: Claim) -> bool:
        """A write frees at most its own share of an excess."""
        lacks_file, files = self._lacks_file(record, number), self._ledger.files

        def shortfall() -> int:
            return 2 * SEGMENT if lacks_file and self._ledger.files >= files else min(needed, self._excess())

        while shortfall() > 0:
            async with self._evicting:
                if (most := shortfall()) <= 0:
                    break
                victim = self._policy.victim(most, self._ledger.segment(record, number), claim)
                freed = victim and await self.evict(victim)
            if freed is not None:
                needed -= freed
            elif victim is None and self._writing and claim is not Claim.READ:
                await self._written.wait()  # Other writes are about to finish, and can then be evicted.
            else:
                return False
        return True

    async def shrink(self) -> None:
        """Evict until the cache is within its capacity, or nothing more may go."""
        self._shrinking += 1
        try:
            while self._ledger.allocated > self._health.capacity:
                async with self._evicting:
                    if (excess := self._ledger.allocated - self._health.capacity) <= 0:
                        return
                    victim = self._policy.victim(excess, None, Claim.AHEAD)
                    if victim is None and (excess := self._ledger.allocated - self._health.pin_limit) > 0:
                        victim = self._policy.victim(excess, None, Claim.AHEAD, floor=True)
                    if victim is None or await self.evict(victim) is None:
                        return
        finally:
            self._shrinking -= 1

    async def evict_oldest(self, most: int, *, floor: bool = False) -> bool:
        """False if nothing may go, or the disk failed."""
        victim = self._policy.victim(most, None, Claim.AHEAD, floor=floor)
        return victim is not None and await self.evict(victim) is not None

    async def evict(self, victim: Victim) -> int | None:
        """Returns the bytes that were freed, or None if the disk failed."""
        ledger, number = self._ledger, victim.start // SEGMENT
        if (version := ledger.version(victim.version_id)) is None:
            return 0
        record = Record(victim.version_id, version.size, "", "")
        if version.held or (not victim.keep and ledger.holds.pages((victim.version_id, number))):
            named = await self._updates.queue_for(victim.version_id).run(
                self._files.record, victim.version_id, [number]
            )
            message = "%s is pinned or being prefetched, but gives way to a disk that is about to fill"
            log.warning(message, named.url if named else victim.version_id, extra={"event": "pin_evicted"})
        if (freed := await self._updates.evict(record, *victim[1:])) is None:
            return None
        self._stats.evicted += freed
        if not any(version.allocated for version in ledger.versions_of(record.key)):
            self._catalog.drop_record(record)
        return freed
