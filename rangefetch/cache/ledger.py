"""What the cache holds: the size and the read history of each segment, in order of use. No I/O.

`policy.py` decides from it what is written and what goes. A row must not be kept across an `await`.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, replace
from typing import Any

from rangefetch.cache.entries import CorpusUse, DiskUse, SegmentRow, VersionRow, corpus_of
from rangefetch.cache.holds import Holds, SegmentName
from rangefetch.cache.record import KEY_LENGTH, Record
from rangefetch.cache.rows import RowQueue, Rows
from rangefetch.protocol.segment import MAX_RECORD
from rangefetch.ranges import SEGMENT

_MAX_ABSENT = 262_144  # Segments that are remembered for their history alone: 16 TiB.
_MAX_FOUND = 16_384
_CORPORA = 4096

ABSENT, EVICTABLE, AHEAD, PARTLY_HELD, HELD = range(5)
"""The queues. PARTLY_HELD has the segments in which only held pages are left."""


def _hash(key: str) -> int:
    """The same in every process, so that the rows can be saved as they are."""
    return zlib.crc32(key.encode())


def _segment_hash(version: VersionRow, number: int) -> int:
    return version.id * 7919 + number


class Ledger:
    LAYOUT = 1
    """Of what `dump` gives. Another is not loaded, and the files are counted instead."""

    def __init__(self, now: Callable[[], float], disks: int = 1) -> None:
        self.disks = [DiskUse() for _ in range(disks)]
        self.allocated = 0
        self.files = 0
        self.held_bytes = 0
        """What the objects that are held whole take."""
        self.holds = Holds()
        self._now = now
        self._versions = Rows(VersionRow)
        self._segments = Rows(SegmentRow)
        self._queues = [[RowQueue(self._segments) for _ in range(HELD + 1)] for _ in range(disks)]
        self._absent = self._queues[0][ABSENT]
        self._corpora: dict[int, CorpusUse] = {}
        self._found: dict[SegmentName, SegmentRow] = {}
        self._with_several: set[str] | None = set()
        """The keys that have several versions. They are collected only at the start."""

    @property
    def held_space(self) -> int:
        """What all holds take, of whole objects and of pages."""
        return self.held_bytes + self.holds.page_space

    def versions(self) -> Iterator[VersionRow]:
        return iter(self._versions)

    def versions_of(self, key: str) -> list[VersionRow]:
        """Newest first."""
        return [version for version in self._versions.bucket(_hash(key)) if version.version_id.startswith(key)]

    def version(self, version_id: str) -> VersionRow | None:
        for version in self._versions.bucket(_hash(version_id[:KEY_LENGTH])):
            if version.version_id == version_id:
                return version
        return None

    def segments(self, version: VersionRow) -> list[SegmentRow]:
        found, id = [], version.first_segment
        while id:
            found.append(part := self._segments[id])
            id = part.following
        return found

    def sizes(self, version_id: str) -> dict[int, int]:
        """The bytes that each of a version's segments takes on disk, by its number."""
        version = self.version(version_id)
        parts = self.segments(version) if version else []
        return {part.number: part.allocated for part in reversed(parts) if part.allocated}

    def owner(self, part: SegmentRow) -> VersionRow:
        return self._versions[part.version]

    def corpus(self, part: SegmentRow) -> CorpusUse:
        return self._corpora[self._versions[part.version].corpus]

    def oldest(self, queue: int, disks: Sequence[int]) -> SegmentRow | None:
        found = [part for disk in disks if (part := self._queues[disk][queue].oldest)]
        return min(found, key=lambda part: part.used, default=None)

    def find(self, version_id: str, number: int) -> SegmentRow | None:
        if (part := self._found.get((version_id, number))) is not None:
            return part
        if (version := self.version(version_id)) is None:
            return None
        for part in self._segments.bucket(_segment_hash(version, number)):
            if part.version == version.id and part.number == number:
                if len(self._found) >= _MAX_FOUND:
                    self._found.clear()
                self._found[version_id, number] = part
                return part
        return None

    def segment(self, record: Record, number: int) -> SegmentRow:
        """Its row, which is made if there is none."""
        return self.find(record.version_id, number) or self._add_segment(record, number)

    def resize(self, record: Record, number: int, allocated: int, disk: int = 0) -> None:
        """This is no use of the segment, so it keeps its place. `disk` matters only to one that had no file."""
        part = self.segment(record, number)
        part.disk = part.disk if part.allocated else disk
        version, corpus, growth = self.owner(part), self.corpus(part), allocated - part.allocated
        self.allocated += growth
        self.files += bool(allocated) - bool(part.allocated)
        self.held_bytes += growth * version.held
        use = self.disks[part.disk]
        use.allocated += growth
        use.files += bool(allocated) - bool(part.allocated)
        use.held += growth * version.held
        use.slots[version.digits[0]] += growth
        version.allocated += growth
        version.size = version.size or record.size
        corpus.allocated += growth
        corpus.most_allocated = max(corpus.most_allocated, corpus.allocated)
        part.allocated = allocated
        if not allocated:
            part.ahead = part.only_held = False
        self.place(part)

    def needs_catalog(self, record: Record) -> bool:
        """False if this is an object of one file, one version and no pin, whose header can be its only record."""
        return (
            not 0 < record.size <= SEGMENT
            or record.key in self.holds.pinned
            or any(
                one.in_catalog or (one.allocated and one.version_id != record.version_id)
                for one in self.versions_of(record.key)
            )
            or len(record.encode()) > MAX_RECORD - 64
        )

    def dump(self) -> tuple[list[Any], list[bytes]]:
        """A copy, for `load`: fields for JSON, and the rows."""
        (versions, version_parts), (segments, segment_parts) = self._versions.dump(), self._segments.dump()
        queues = [[queue.dump() for queue in of_disk] for of_disk in self._queues]
        corpora = [(number, astuple(corpus)) for number, corpus in self._corpora.items()]
        several = sorted(self._with_several or ())
        fields = [versions, segments, queues, corpora, [astuple(disk) for disk in self.disks], several]
        return fields, version_parts + segment_parts

    def load(self, fields: Sequence[Any], parts: Sequence[bytes | memoryview]) -> None:
        """What was held stays so until `end_former_holds`."""
        versions, segments, queues, corpora, disks, several = fields
        self._versions.load(versions, *parts[:2])
        self._segments.load(segments, *parts[2:])
        for own, saved in zip(self._queues, queues, strict=True):
            for queue, ends in zip(own, saved, strict=True):
                queue.load(ends)
        self._corpora = {number: replace(CorpusUse(*use), used_at=self._now()) for number, use in corpora}
        self.disks, self._with_several, self._found = [DiskUse(*use) for use in disks], set(several), {}
        self.allocated, self.files = sum(use.allocated for use in self.disks), sum(use.files for use in self.disks)
        self.held_bytes = sum(use.held for use in self.disks)

    def end_former_holds(self) -> Iterator[None]:
        """Free what a loaded ledger has as held, and nobody holds now. It yields where the loop should have a turn."""
        for disk in range(len(self.disks)):
            for count in range(self._queues[disk][PARTLY_HELD].length):
                if part := self._queues[disk][PARTLY_HELD].oldest:
                    part.only_held = False
                    self.place(part)
                if not count % 1024:
                    yield
        for count, version in enumerate(self._versions):
            if version.held:
                self._hold(version, version.version_id[:KEY_LENGTH])
            if not count % 1024:
                yield

    def hold_object(self, key: str, change: int) -> None:
        self.holds.hold_object(key, change)
        for version in self.versions_of(key):
            self._hold(version, key)

    def make_current(self, key: str, version_id: str) -> bool:
        """The object's other versions are superseded. True if any version of the object has pages."""
        for version in (versions := self.versions_of(key)):
            version.superseded = version.version_id != version_id
            self._hold(version, key)
        return any(version.allocated for version in versions)

    def _hold(self, version: VersionRow, key: str) -> None:
        if version.held != (held := key in self.holds.keys and not version.superseded):
            version.held = held
            self.held_bytes += version.allocated if held else -version.allocated
            for part in reversed(self.segments(version)):
                self.disks[part.disk].held += part.allocated if held else -part.allocated
                self.place(part)

    def take_keys_with_several_versions(self) -> set[str]:
        keys, self._with_several = self._with_several, None
        return keys or set()

    def hold_pages(self, name: SegmentName, pages: int, change: int) -> None:
        self.holds.hold_pages(name, pages, change)
        if change < 0 and (part := self.find(*name)):
            part.only_held = False
            self.place(part)

    def note_only_held(self, name: SegmentName, pages: int) -> None:
        """A segment has no pages left but some of these."""
        if (part := self.find(*name)) and part.allocated and not pages & ~self.holds.pages(name):
            part.only_held = True
            self.place(part)

    def place(self, part: SegmentRow, *, as_newest: bool = False) -> None:
        """Move a segment to the queue where it now belongs."""
        if not part.allocated:
            queue = ABSENT
        elif self._versions[part.version].held:
            queue = HELD
        else:
            queue = PARTLY_HELD if part.only_held else AHEAD if part.ahead else EVICTABLE
        is_ordered = queue != ABSENT or self._absent.length > _MAX_ABSENT // 2  # Until then none is discarded.
        if (as_newest and is_ordered) or queue != part.queue:
            self._queue_of(part).remove(part)
            part.queue = queue
            self._queue_of(part).append(part)

    def _queue_of(self, part: SegmentRow) -> RowQueue[SegmentRow]:
        return self._absent if part.queue == ABSENT else self._queues[part.disk][part.queue]

    def _add_version(self, record: Record) -> VersionRow:
        others = self.versions_of(record.key)
        if self._with_several is not None and others:
            self._with_several.add(record.key)
        in_catalog = any(other.in_catalog for other in others)
        version = self._versions.add(_hash(record.key))
        version.digits[:] = list(bytes.fromhex(record.version_id))
        version.size, version.held, version.in_catalog = record.size, record.key in self.holds.keys, in_catalog
        # A corpus is only a hint, so two may share their entry.
        version.corpus = zlib.crc32(corpus_of(record.url).encode(errors="replace")) % _CORPORA
        if version.corpus not in self._corpora:
            self._corpora[version.corpus] = CorpusUse(self._now())
        return version

    def _add_segment(self, record: Record, number: int) -> SegmentRow:
        absent = self._absent
        for _ in range(2):  # What a bulk removal leaves is discarded little by little.
            if absent.length >= _MAX_ABSENT and (oldest := absent.oldest):
                self._discard(oldest)
        version = self.version(record.version_id) or self._add_version(record)
        part = self._segments.add(_segment_hash(version, number))
        part.version, part.number, part.following = version.id, number, version.first_segment
        if part.following:
            self._segments[part.following].previous = part.id
        version.first_segment = part.id
        absent.append(part)
        return part

    def _discard(self, part: SegmentRow) -> None:
        version = self.owner(part)
        self._found.pop((version.version_id, part.number), None)
        self._absent.remove(part)
        if part.following:
            self._segments[part.following].previous = part.previous
        if part.previous:
            self._segments[part.previous].following = part.following
        else:
            version.first_segment = part.following
        self._segments.remove(part, _segment_hash(version, part.number))
        if not version.first_segment:
            self._versions.remove(version, _hash(version.version_id[:KEY_LENGTH]))
