"""What the ledger knows of a version, a segment, a corpus and a disk. A change here changes `Ledger.LAYOUT`."""

import re
import zlib
from ctypes import Array, c_bool, c_double, c_float, c_uint8, c_uint16, c_uint32, c_uint64
from dataclasses import dataclass, field

from rangefetch.cache.record import Record
from rangefetch.cache.rows import QueuedRow, Row

_FOLDER_NUMBERING = re.compile(r"[0-9a-f]{8,}(?:-[0-9a-f]{4,})*|[0-9]{2,}|(?<=/)[0-9a-f]{1,2}(?=/)")
_NAME_NUMBERING = re.compile(r"[0-9a-f]{8,}(?:-[0-9a-f]{4,})*|[0-9]{2,}|[0-9](?=[^0-9]*$)")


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
    checked: float
    """When the origin last confirmed it. A confirmation is stored nowhere else, so it costs no write."""
    facts: int
    """A sum of the facts that are on disk, or 0."""
    digits: "Array[c_uint8]"
    first_segment: int
    corpus: int
    held: bool
    in_catalog: bool
    """Whether the catalog may have an entry for its object."""
    superseded: bool
    """Whether the origin has replaced or removed it. No pin holds it then, and its headers do not bring it back."""

    _fields_ = (
        ("size", c_uint64),
        ("allocated", c_uint64),
        ("checked", c_double),
        ("facts", c_uint32),
        ("digits", c_uint8 * 20),
        ("first_segment", c_uint32),
        ("corpus", c_uint16),
        ("held", c_bool),
        ("in_catalog", c_bool),
        ("superseded", c_bool),
    )

    @property
    def version_id(self) -> str:
        return bytes(self.digits).hex()

    def note(self, record: Record) -> bool:
        """Take it that this record is stored. True if its facts are new."""
        before, self.facts, self.checked = self.facts, zlib.crc32(record.facts.encode()), record.checked
        return self.facts != before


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
    disk: int
    queue: int
    ahead: bool
    only_held: bool

    _fields_ = (
        ("used", c_double),
        ("lap_began", c_double),
        ("last_lap", c_float),
        ("lap_before", c_float),
        *((name, c_uint32) for name in ("lap_read", "version", "number", "allocated", "previous", "following")),
        ("disk", c_uint8),
        ("queue", c_uint8),
        ("ahead", c_bool),
        ("only_held", c_bool),
    )


@dataclass(slots=True)
class DiskUse:
    allocated: int = 0
    files: int = 0
    held: int = 0
    """What the objects that are held whole take."""
    slots: list[int] = field(default_factory=lambda: [0] * 256)
    """What is allocated in each."""
