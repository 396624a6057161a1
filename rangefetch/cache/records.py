"""Which version of each object the cache takes for the current one, and each version's tar index.

Every version that has pages has its record in its segments' headers. For an object of one file, one version and no
pin, that is all. For any other, the catalog has the current version's record. When the origin confirms a version,
only the ledger hears of it, so a crash costs each object one early check.
"""

import asyncio
import contextlib
import math
from dataclasses import dataclass, replace

from rangefetch.cache.catalogs import Catalogs
from rangefetch.cache.counting import Counting
from rangefetch.cache.disk import DISK_TIMEOUT
from rangefetch.cache.ledger import Ledger
from rangefetch.cache.policy import Policy
from rangefetch.cache.record import Record
from rangefetch.cache.room import Room
from rangefetch.cache.space import Space
from rangefetch.cache.updates import SegmentUpdates
from rangefetch.clock import Clock
from rangefetch.ranges import SEGMENT
from rangefetch.tasks import SingleFlight, Tasks


@dataclass
class Records:
    _catalogs: Catalogs
    _counting: Counting
    _ledger: Ledger
    _policy: Policy
    _room: Room
    _space: Space
    _updates: SegmentUpdates
    _clock: Clock
    _tasks: Tasks

    def __post_init__(self) -> None:
        self._newly_pinned: list[str] = []
        self._copying = SingleFlight[asyncio.Task[None]]()

    async def lookup(self, key: str, *, with_older: bool = False, mirrored: bool = False) -> list[Record]:
        """The current version of an object, if one is on record, and perhaps the others that have pages after it."""
        if not (self._room.place.owns(key) and any(volume.has_pages for volume in self._room.volumes)):
            return []
        current, others = None, list[Record | None]()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(4 * DISK_TIMEOUT):
                current = await self._from_catalog(key)
                if current is None or with_older:
                    if not any(one.is_usable and one.queue_for(key).stuck for one in self._room.unscanned(key)):
                        await self._counting.scan(key[:2])
                    versions = [one for one in self._ledger.versions_of(key) if with_older or not one.superseded]
                    for version_id in [one.version_id for one in versions if one.allocated]:
                        others.append(await self._from_headers(version_id))
                    if current is None and not self._catalogs.records.is_behind(key):
                        self._catalogs.note(key, False)
                if current is None and not any(others) and mirrored:
                    current = await self._catalogs.indexes.get_record(key)
        in_headers = sorted((one for one in others if one and one.facts), key=lambda one: -max(one.checked, one.chosen))
        # A header that should have had the catalog beside it may be that of a version which is known to be gone.
        older = [
            replace(one, checked=one.checked if one.size <= SEGMENT and len(others) == 1 else 0.0, chosen=0.0)
            for one in in_headers
        ]
        if current := current or next(iter(older), None):
            self._ledger.make_current(key, current.version_id)
            if version := self._ledger.version(current.version_id):
                version.note(current := replace(current, checked=version.checked or current.checked))
        found = [current, *(one for one in older if with_older and current and one.version_id != current.version_id)]
        return [record for record in found if record and record.facts]

    async def _from_catalog(self, key: str) -> Record | None:
        record = await self._catalogs.records.get_record(key)
        if record and record.facts:
            self._ledger.segment(record, 0)  # So that there is a row to know that the catalog has it.
        elif record and self._room.is_scanned(key) and not any(one.allocated for one in self._ledger.versions_of(key)):
            self._catalogs.drop_record(record)  # It was there to hide headers, and would hide the next version's.
        if record:
            self._catalogs.note(key, True)
        return record

    async def _from_headers(self, version_id: str) -> Record | None:
        for number in self._ledger.sizes(version_id):
            volume = self._room.home(version_id, number)
            if volume is None or (volume.health.state == "sick" and self._room.health.state == "ok"):
                continue
            if record := await volume.reads.soon(volume.files.record, version_id, [number]):
                return record
        return None

    def remember(self, record: Record, *, mirrored: bool = False) -> None:
        """Make this the object's current version.

        A record that gets no page is not stored, or a full cache would collect one for every object read. That of a
        `mirrored` object is also kept with the tar indexes, within their budget, since it names the version.
        """
        if not self._room.place.owns(record.key):
            return
        if mirrored:
            self._catalogs.indexes.put_record(record)
        if returns := self.is_superseded(record):
            self.rewrite_headers(record)
        has_pages = self._ledger.make_current(record.key, record.version_id)
        version, is_scanned = self._ledger.version(record.version_id), self._room.is_scanned(record.key)
        has_file = version and (version.allocated or (record.version_id, 0) in self._space.writes)
        if version and has_file and not version.note(record) and not returns:
            return
        if self._ledger.needs_catalog(record) or not is_scanned:
            if has_pages or has_file or not record.size or self._space.has_room or not is_scanned:
                self._ledger.segment(record, 0)
                self._catalogs.put_record(record)
        elif has_file and not returns:
            self._rewrite(record)

    def confirm(self, version_id: str, checked: float) -> float:
        """The origin has shown this version to be current. Returns when it last did, or infinity if it is unknown."""
        if (version := self._ledger.version(version_id)) is None or version.superseded:
            return math.inf
        before, version.checked = version.checked, max(version.checked, checked)
        return before

    def supersede(self, record: Record) -> None:
        """The origin has replaced or removed this version. Its pages stay, and are the first to go for room."""
        if not self._room.place.owns(record.key):
            return
        self._catalogs.indexes.drop_record(record)
        has_file = self._ledger.make_current(record.key, "") or (record.version_id, 0) in self._space.writes
        if has_file or self._room.unscanned(record.key):
            self._catalogs.put_record(Record(record.key, 0, "", ""))  # So that its headers do not bring it back.
        else:
            self._catalogs.drop_record(record)
        for number in self._ledger.sizes(record.version_id):
            self._policy.mark_consumed(record, number * SEGMENT, number * SEGMENT + SEGMENT)

    def rewrite_headers(self, record: Record) -> asyncio.Task[None]:
        """A version's headers stand in for its record once the catalog is lost, or has another version."""
        return self._rewrite(replace(record, chosen=self._clock.wall()))

    def _rewrite(self, record: Record) -> asyncio.Task[None]:
        async def rewrite() -> None:
            await self._counting.scan(record.version_id[:2])
            if record.size <= SEGMENT:
                await self._space.written((record.version_id, 0))
            for number in self._ledger.sizes(record.version_id):
                await self._updates.rewrite_header(record, number)

        return self._tasks.spawn("disk", rewrite(), must_finish=True)

    def pin(self, key: str, change: int) -> None:
        """A pin keeps its version even if the file is lost, so the catalog has the record of a small object too."""
        self._ledger.holds.pin_object(key, change)
        if change > 0 and not all(version.in_catalog for version in self._ledger.versions_of(key)):
            self._newly_pinned.append(key)
            self._copying.join(None, lambda: self._tasks.spawn("disk", self._copy_headers(), must_finish=True))

    async def _copy_headers(self) -> None:
        while self._newly_pinned and self._room.health.state != "off":
            for record in await self.lookup(self._newly_pinned.pop()):
                version = self._ledger.version(record.version_id)
                if version and not (version.in_catalog or version.superseded):
                    self._catalogs.put_record(record)
            if not len(self._newly_pinned) % 1024:
                await self._catalogs.flush()

    def is_superseded(self, record: Record) -> bool:
        return (version := self._ledger.version(record.version_id)) is not None and version.superseded

    async def find_superseded(self) -> None:
        """After a start, find which versions are not current. No pin holds those."""
        await self._counting.scan_all()
        for key in self._ledger.take_keys_with_several_versions():
            await self.lookup(key)

    def forget(self, record: Record) -> None:
        """Delete a version's record and tar index. `Cache.remove` deletes its pages."""
        if self._room.place.owns(record.key) and not self.is_superseded(record):
            self._catalogs.drop_record(record)
            self._catalogs.indexes.drop_record(record)
            self._ledger.make_current(record.key, "")

    async def get_index(self, version_id: str) -> bytes | None:
        """One that an earlier release left among the records is moved."""
        name = f"index:{version_id}"
        index = await self._catalogs.indexes.get(name)
        if (
            index is None
            and (index := await self._catalogs.records.get(name))
            and await self._catalogs.indexes.put(name, index)
        ):
            self._catalogs.records.put_soon(name, None)
        return index

    async def put_index(self, version_id: str, index: bytes | None) -> None:
        """None deletes it."""
        await self._catalogs.indexes.put(f"index:{version_id}", index)
