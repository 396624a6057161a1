"""Which version of each object the cache takes for the current one, and each version's tar index.

The catalog has the current version's record. Every version that has pages also has its record in its segments' headers.
"""

import asyncio
import contextlib
from dataclasses import dataclass, replace

from rangefetch.cache.catalog import Catalog
from rangefetch.cache.disk import DISK_TIMEOUT
from rangefetch.cache.files import SegmentFiles
from rangefetch.cache.health import Health
from rangefetch.cache.ledger import Ledger
from rangefetch.cache.pages import Pages
from rangefetch.cache.policy import Policy
from rangefetch.cache.record import Record
from rangefetch.cache.space import Space
from rangefetch.cache.updates import SegmentUpdates
from rangefetch.clock import Clock
from rangefetch.ranges import SEGMENT
from rangefetch.shared_table import Place
from rangefetch.tasks import Tasks


@dataclass
class Records:
    _catalog: Catalog
    _indexes: Catalog
    _files: SegmentFiles
    _health: Health
    _ledger: Ledger
    _pages: Pages
    _policy: Policy
    _space: Space
    _updates: SegmentUpdates
    _clock: Clock
    _tasks: Tasks
    _place: Place

    async def lookup(self, key: str, *, with_older: bool = False, mirrored: bool = False) -> list[Record]:
        """The current version of an object, if one is on record, and perhaps the others that have pages after it."""
        if self._health.state == "off" and not self._health.released:
            return []
        current, others = None, list[Record | None]()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(4 * DISK_TIMEOUT):
                current = await self._catalog.get_record(key)
                if (current is None or with_older) and not self._updates.queue_for(key).stuck:
                    await self._updates.scan(key[:2])
                for version in self._ledger.versions_of(key) if current is None or with_older else ():
                    if version.allocated and (with_older or not version.superseded):
                        numbers = self._ledger.sizes(version_id := version.version_id)
                        others.append(await self._pages.queue.soon(self._files.record, version_id, numbers))
                if current is None and not any(others) and mirrored:
                    current = await self._indexes.get_record(key)
        in_headers = sorted((one for one in others if one and one.facts), key=lambda one: -one.checked)
        older = [replace(one, checked=0.0) for one in in_headers]
        if current := current or next(iter(older), None):
            self._ledger.make_current(key, current.version_id)
        found = [current, *(one for one in older if with_older and current and one.version_id != current.version_id)]
        return [record for record in found if record and record.facts]

    def remember(self, record: Record, *, mirrored: bool = False) -> None:
        """Make this the object's current version.

        A record that gets no page is not stored, or a full cache would collect one for every object read. That of a
        `mirrored` object is also kept with the tar indexes, within their budget, since it names the version.
        """
        if not self._place.owns(record.key):
            return
        if mirrored:
            self._indexes.put_record(record)
        if self.is_superseded(record):
            self.rewrite_headers(record)
        has_pages = self._ledger.make_current(record.key, record.version_id)
        if has_pages or not record.size or self._space.has_room or self._updates.unscanned:
            self._catalog.put_record(record)

    def supersede(self, record: Record) -> None:
        """The origin has replaced or removed this version. Its pages stay, and are the first to go for room."""
        if not self._place.owns(record.key):
            return
        self._indexes.drop_record(record)
        if self._ledger.make_current(record.key, "") or self._updates.unscanned:
            self._catalog.put_record(Record(record.key, 0, "", ""))  # So that its headers do not bring it back.
        else:
            self._catalog.drop_record(record)
        for number in self._ledger.sizes(record.version_id):
            self._policy.mark_consumed(record, number * SEGMENT, number * SEGMENT + SEGMENT)

    def rewrite_headers(self, record: Record) -> asyncio.Task[None]:
        """A version's headers stand in for its record once the catalog is lost, or has another version."""

        async def rewrite() -> None:
            stamped = replace(record, checked=self._clock.wall())
            await self._updates.scan(record.version_id[:2])
            for number in self._ledger.sizes(record.version_id):
                await self._updates.rewrite_header(stamped, number)

        return self._tasks.spawn("disk", rewrite(), must_finish=True)

    def is_superseded(self, record: Record) -> bool:
        return (version := self._ledger.version(record.version_id)) is not None and version.superseded

    async def find_superseded(self) -> None:
        """After a start, find which versions are not current. No pin holds those."""
        await self._updates.scan_all()
        for key in self._ledger.take_keys_with_several_versions():
            await self.lookup(key)

    def forget(self, record: Record) -> None:
        """Delete a version's record and tar index. `Cache.remove` deletes its pages."""
        if not self.is_superseded(record):
            self._catalog.drop_record(record)
            self._indexes.drop_record(record)
            self._ledger.make_current(record.key, "")

    async def get_index(self, version_id: str) -> bytes | None:
        """One that an earlier release left among the records is moved."""
        name = f"index:{version_id}"
        index = await self._indexes.get(name)
        if index is None and (index := await self._catalog.get(name)) and await self._indexes.put(name, index):
            self._catalog.put_soon(name, None)
        return index

    async def put_index(self, version_id: str, index: bytes | None) -> None:
        """None deletes it."""
        await self._indexes.put(f"index:{version_id}", index)
