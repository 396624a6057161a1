"""What the cache holds: the size and the read history of each segment, in order of use. No I/O.

`policy.py` decides from it what is written and what goes. A row must not be kept across an `await`.
"""

import re
import zlib
from collections.abc import Callable, Iterator
from ctypes import Array, c_bool, c_double, c_float, c_uint8, c_uint16, c_uint32, c_uint64
from dataclasses import dataclass

from rangefetch.cache.holds import Holds, SegmentName
from rangefetch.cache.record import KEY_LENGTH, Record
from rangefetch.cache.rows import QueuedRow, Row, RowQueue, Rows

_MAX_ABSENT = 262_144  # Segments that are remembered for their history alone: 16 TiB.
_MAX_FOUND = 16_384
_CORPORA = 4096
_FOLDER_NUMBERING = re.compile(r"[0-9a-f]{8,}(?:-[0-9a-f]{4,})*|[0-9]{2,}|(?<=/)[0-9a-f]{1,2}(?=/)")
_NAME_NUMBERING = re.compile(r"[0-9a-f]{8,}(?:-[0-9a-f]{4,})*|[0-9]{2,}|[0-9](?=[^0-9]*$)")

ABSENT, EVICTABLE, AHEAD, PARTLY_HELD, HELD = range(5)
"""The queues. PARTLY_HELD has the segments in which only held pages are left."""


def corpus_of(url: str) -> str:
    """Shards are taken to belong together if their URLs differ only in numbers, hashes and extensions."""
    folder, _, name = url.rpartition("/")
    *origin, path = f"{folder}/".split("/", 3)
    return "/".join(origin) + _FOLDER_NUMBERING.sub("#", f"/{path}") + _NAME_NUMBERING.sub("#", name.partition(".")[0])


@dataclass(slots=True)
class CorpusUse:
    used_at: float
    """In seconds. `used` is by the policy's clock."""
    used: float = 0
    longest_rest: float = 0
    longest_rest_seconds: float = 0
    allocated: int = 0
    most_allocated: int = 0


class VersionRow(Row):
    size: int
    allocated: int
    digits: "Array[c_uint8]"
    first_segment: int
    corpus: int
    held: bool
    superseded: bool
    """Whether the origin has replaced or removed it. No pin holds it then, and its headers do not bring it back."""

    _fields_ = (
        ("size", c_uint64),
        ("allocated", c_uint64),
        ("digits", c_uint8 * 20),
        ("first_segment", c_uint32),
        ("corpus", c_uint16),
        ("held", c_bool),
        ("superseded", c_bool),
    )

    @property
    def version_id(self) -> str:
        return bytes(self.digits).hex()


class SegmentRow(QueuedRow):
    """A lap is one reading of as many bytes as the segment has. Times are by the policy's clock, and 0 is never."""

    used: float
    lap_began: float
    last_lap: float
    """How long before `lap_began` the lap before it began."""
    lap_before: float
    lap_read: int
    version: int
    number: int
    allocated: int
    previous: int
    following: int
    """Links among its version's segments."""
    queue: int
    ahead: bool
    only_held: bool

    _fields_ = (
        ("used", c_double),
        ("lap_began", c_double),
        ("last_lap", c_float),
        ("lap_before", c_float),
        *((name, c_uint32) for name in ("lap_read", "version", "number", "allocated", "previous", "following")),
        ("queue", c_uint8),
        ("ahead", c_bool),
        ("only_held", c_bool),
    )


class Ledger:
    def __init__(self, now: Callable[[], float]) -> None:
        self.allocated = 0
        self.files = 0
        self.held_bytes = 0
        """What the objects that are held whole take."""
        self.holds = Holds()
        self._now = now
        self._versions = Rows(VersionRow)
        self._segments = Rows(SegmentRow)
        self._queues = [RowQueue(self._segments) for _ in range(HELD + 1)]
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
        return [version for version in self._versions.bucket(hash(key)) if version.version_id.startswith(key)]

    def version(self, version_id: str) -> VersionRow | None:
        for version in self._versions.bucket(hash(version_id[:KEY_LENGTH])):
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

    def oldest(self, queue: int) -> SegmentRow | None:
        return self._queues[queue].oldest

    def find(self, version_id: str, number: int) -> SegmentRow | None:
        if (part := self._found.get((version_id, number))) is not None:
            return part
        if (version := self.version(version_id)) is None:
            return None
        for part in self._segments.bucket(hash((version.id, number))):
            if part.version == version.id and part.number == number:
                if len(self._found) >= _MAX_FOUND:
                    self._found.clear()
                self._found[version_id, number] = part
                return part
        return None

    def segment(self, record: Record, number: int) -> SegmentRow:
        """Its row, which is made if there is none."""
        return self.find(record.version_id, number) or self._add_segment(record, number)

    def resize(self, record: Record, number: int, allocated: int) -> None:
        """This is no use of the segment, so it keeps its place."""
        part = self.segment(record, number)
        version, corpus, growth = self.owner(part), self.corpus(part), allocated - part.allocated
        self.allocated += growth
        self.files += bool(allocated) - bool(part.allocated)
        self.held_bytes += growth * version.held
        version.allocated += growth
        version.size = version.size or record.size
        corpus.allocated += growth
        corpus.most_allocated = max(corpus.most_allocated, corpus.allocated)
        part.allocated = allocated
        if not allocated:
            part.ahead = part.only_held = False
        self.place(part)

    def clear(self) -> None:
        """Take every file to be gone."""
        for version in self._versions:
            record = Record(version.version_id, version.size, "", "")
            for number in [part.number for part in self.segments(version) if part.allocated]:
                self.resize(record, number, 0)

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
        is_ordered = queue != ABSENT or self._queues[ABSENT].length > _MAX_ABSENT // 2  # Until then none is discarded.
        if (as_newest and is_ordered) or queue != part.queue:
            self._queues[part.queue].remove(part)
            self._queues[queue].append(part)
            part.queue = queue

    def _add_version(self, record: Record) -> VersionRow:
        if self._with_several is not None and self.versions_of(record.key):
            self._with_several.add(record.key)
        version = self._versions.add(hash(record.key))
        version.digits[:] = list(bytes.fromhex(record.version_id))
        version.size, version.held = record.size, record.key in self.holds.keys
        # A corpus is only a hint, so two may share their entry.
        version.corpus = zlib.crc32(corpus_of(record.url).encode(errors="replace")) % _CORPORA
        if version.corpus not in self._corpora:
            self._corpora[version.corpus] = CorpusUse(self._now())
        return version

    def _add_segment(self, record: Record, number: int) -> SegmentRow:
        absent = self._queues[ABSENT]
        for _ in range(2):  # What a bulk removal leaves is discarded little by little.
            if absent.length >= _MAX_ABSENT and (oldest := absent.oldest):
                self._discard(oldest)
        version = self.version(record.version_id) or self._add_version(record)
        part = self._segments.add(hash((version.id, number)))
        part.version, part.number, part.following = version.id, number, version.first_segment
        if part.following:
            self._segments[part.following].previous = part.id
        version.first_segment = part.id
        absent.append(part)
        return part

    def _discard(self, part: SegmentRow) -> None:
        version = self.owner(part)
        self._found.pop((version.version_id, part.number), None)
        self._queues[part.queue].remove(part)
        if part.following:
            self._segments[part.following].previous = part.previous
        if part.previous:
            self._segments[part.previous].following = part.following
        else:
            version.first_segment = part.following
        self._segments.remove(part, hash((version.id, part.number)))
        if not version.first_segment:
            self._versions.remove(version, hash(version.version_id[:KEY_LENGTH]))
