"""Taking pages in: whether they are written, on which disk, and what makes room for them."""

import asyncio
from dataclasses import dataclass

from rangefetch.cache.catalogs import Catalogs
from rangefetch.cache.counting import Counting
from rangefetch.cache.eviction import Eviction
from rangefetch.cache.holds import SegmentName
from rangefetch.cache.ledger import Ledger
from rangefetch.cache.peers import Peers
from rangefetch.cache.policy import Claim, Policy
from rangefetch.cache.record import Record
from rangefetch.cache.room import Room
from rangefetch.cache.tally import Cell, Tally
from rangefetch.cache.updates import SegmentUpdates
from rangefetch.cache.volume import Volume
from rangefetch.protocol import segment
from rangefetch.ranges import PAGE, SEGMENT, segment_end
from rangefetch.stats import Stats
from rangefetch.tasks import Signal, Tasks

MAX_FILES = 2_000_000
"""A shard is full at this many segment files, which bounds its ledger's memory."""

_MAX_UNWRITTEN = 192 * 1024 * 1024  # Fetches take no more, so none is lost in a burst.
_WRITE_COST = 16 * 1024  # A new file's header and table.
_POLL = 0.01
_MOST_POLLS = 300  # A shard that has made no room by then is taken to be stuck.


@dataclass(slots=True)
class _Writes:
    """Those to one segment that have not ended. They all go to one disk."""

    volume: Volume
    count: int = 0


@dataclass
class Space:
    _catalogs: Catalogs
    _counting: Counting
    _eviction: Eviction
    _ledger: Ledger
    _peers: Peers
    _policy: Policy
    _room: Room
    _updates: SegmentUpdates
    _stats: Stats
    _tasks: Tasks

    def __post_init__(self) -> None:
        self.writes: dict[SegmentName, _Writes] = {}
        self._at_disk = 0
        self._written = Signal()
        self._unwritten = 0

    def _lacks_file(self, record: Record, number: int) -> bool:
        return self._ledger.files >= MAX_FILES and not self._ledger.segment(record, number).allocated

    @property
    def has_room(self) -> bool:
        excess = min(self._tightest(volume)[1] for volume in self._room.present)
        return excess + PAGE + _WRITE_COST <= 0 and self._ledger.files < MAX_FILES

    async def written(self, name: SegmentName) -> None:
        while name in self.writes:
            await self._written.wait()

    def write(
        self, record: Record, start: int, data: bytes | memoryview, claim: Claim, read_soon: bool = False
    ) -> asyncio.Task[bool] | None:
        room, number, end, cost = self._room, start // SEGMENT, start + len(data), len(data) + _WRITE_COST
        if start % PAGE or (end % PAGE and end != record.size) or end > segment_end(start):
            raise ValueError("not whole pages of one segment")  # They would get valid sums in the wrong places.
        if room.health.state != "ok" or cost + room.whole.total(Cell.HELD_WHOLE) > room.capacity:
            return None
        # A reader waits for its write, so that must not wait for a count, for a bulk eviction or for a backlog.
        if not (room.is_sized and room.is_scanned(record.version_id)):
            if claim is not Claim.AHEAD:
                return None
            return self._tasks.spawn("disk", self._write_once_counted(record, start, data), must_finish=True)
        if (volume := self._place(record, number, claim)) is None:
            return None
        if claim is Claim.AHEAD:
            self._peers.renew_wishes()
        elif self._unwritten > _MAX_UNWRITTEN or room.whole.shrinking or volume.tally.shrinking:
            return None
        elif (admitted := self._admit(record, start, end, claim, volume)) is None:
            self._stats.not_admitted += len(data)
            return None
        elif volume.queue_for(record.version_id).stuck:
            return None
        else:
            claim = admitted
            self._unwritten += len(data)
        if (record.version_id, number) not in self.writes:
            self.writes[record.version_id, number] = _Writes(volume)
            if not (version := self._ledger.owner(self._ledger.segment(record, number))).allocated:
                version.note(record)
        self.writes[record.version_id, number].count += 1
        room.whole.reserve(cost)
        volume.tally.reserve(cost)
        return self._tasks.spawn("disk", self._write(volume, record, start, data, claim, read_soon), must_finish=True)

    async def _write_once_counted(self, record: Record, start: int, data: bytes | memoryview) -> bool:
        room = self._room
        await self._counting.scan(record.version_id[:2])
        while not room.is_sized and room.health.state == "ok":
            await asyncio.sleep(5 * _POLL)
        write = self.write(record, start, data, Claim.AHEAD) if room.is_scanned(record.version_id) else None
        return write is not None and await write

    def _place(self, record: Record, number: int, claim: Claim) -> Volume | None:
        """A segment stays on its disk, unless that is sick and a job needs it. A new one goes where there is room."""
        room, writes = self._room, self.writes.get((record.version_id, number))
        home = writes.volume if writes else room.home(record.version_id, number)
        if home and (home.is_usable or writes or claim is not Claim.AHEAD):
            return home if home.health.state == "ok" else None
        if home:
            self._updates.disown(home, record, number)
        volumes = room.ranked([one for one in room.volumes if one.health.state == "ok"], record.version_id, number)
        if len(volumes) == 1:
            return volumes[0]
        needed = segment.length(record.size, number) + _WRITE_COST
        if roomy := next((one for one in volumes if one.tally.excess() + needed <= 0), None):
            return roomy
        return max(volumes, key=lambda one: (self._peers.best_offer(one.tally), -one.tally.excess()))

    def _tightest(self, volume: Volume) -> tuple[Tally, int]:
        """The limit that a write to this disk meets first, and the excess over it."""
        on_disk, in_all = volume.tally.excess(), self._room.whole.excess()
        return (volume.tally, on_disk) if on_disk > in_all else (self._room.whole, in_all)

    def _admit(self, record: Record, start: int, end: int, claim: Claim, volume: Volume) -> Claim | None:
        tally, excess = self._tightest(volume)
        if excess + end - start + _WRITE_COST <= 0 and not self._lacks_file(record, start // SEGMENT):
            return claim
        admitted = self._policy.admit(record, start, end, tally.disks) if claim is Claim.READ else claim
        if self._peers.exist and admitted is not Claim.READ:
            kind = Cell.REPEATS if admitted and not self._policy.offer(tally.disks) else Cell.TURNED_AWAY
            demand = self._policy.demand(self._ledger.segment(record, start // SEGMENT))
            self._peers.ask(tally, kind, end - start + _WRITE_COST, demand)
        return admitted

    async def _write(
        self, volume: Volume, record: Record, start: int, data: bytes | memoryview, claim: Claim, read_soon: bool
    ) -> bool:
        cost, name = len(data) + _WRITE_COST, (record.version_id, start // SEGMENT)
        try:
            if not await self._make_room(cost, volume, record, name[1], claim):
                return False
            version = self._ledger.owner(self._ledger.segment(record, name[1]))
            if not version.allocated and not version.superseded and self._ledger.needs_catalog(record):
                self._catalogs.put_record(record)
            self._at_disk += 1
            try:
                if written := await self._updates.write(volume, record, start, data, read_soon):
                    self._policy.wrote(record, start, start + len(data), claim)
            finally:
                self._at_disk -= 1
            return written
        finally:
            self._room.whole.reserve(-cost)
            volume.tally.reserve(-cost)
            self._unwritten -= 0 if claim is Claim.AHEAD else len(data)
            self.writes[name].count -= 1
            if not self.writes[name].count:
                del self.writes[name]
            self._written.announce()

    async def _make_room(self, needed: int, volume: Volume, record: Record, number: int, claim: Claim) -> bool:
        """A write frees at most its own share of an excess."""
        lacks_file, files, polls = self._lacks_file(record, number), self._ledger.files, 0

        def shortfall() -> int:
            return 2 * SEGMENT if lacks_file and self._ledger.files >= files else min(needed, self._tightest(volume)[1])

        while shortfall() > 0:
            tally = self._room.whole if lacks_file else self._tightest(volume)[0]
            if claim is Claim.AHEAD and not lacks_file and polls < _MOST_POLLS and not self._peers.share(tally):
                self._peers.wish(tally)
                polls += 1
                await asyncio.sleep(_POLL)
                continue
            async with self._eviction.lock:
                if (most := shortfall()) <= 0:
                    break
                victim = self._policy.victim(most, self._ledger.segment(record, number), claim, tally.disks)
                freed = victim and await self._eviction.evict(victim, tally)
            if freed is not None:
                needed -= freed
            elif victim is None and self._at_disk and claim is not Claim.READ:
                await self._written.wait()  # Other writes are about to finish, and can then be evicted.
            else:
                return False
        return True
