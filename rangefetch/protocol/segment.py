"""The segment file, which the daemon writes and clients read too.

    0       4 KiB   header: the object's record, so that a lost catalog can be rebuilt
    4096    32 KiB  table: a little-endian 64-bit sum for each of 4096 pages; 0 means absent
    36864   64 MiB  pages, as a sparse file

A page's sum is its xxh3, seeded with the version's id and the page's number in the object. A page is present only
if it matches, so torn writes, truncation, bit rot and misplaced data are all just misses.
"""

import os
import struct
from collections.abc import Callable

from xxhash import xxh3_64_intdigest

from rangefetch.ranges import PAGE, SEGMENT

FORMAT = 2
PAGES = SEGMENT // PAGE
TABLE_AT = 4096
DATA_AT = TABLE_AT + 8 * PAGES
NAME_COST = 512
"""What a file takes beyond its blocks: its inode, and its entry in its folder."""

_MAGIC = b"RFSEG\x00\x00\x01"
_PREFIX = struct.Struct("<8sQI")
MAX_RECORD = TABLE_AT - _PREFIX.size


def path(objects: str, version_id: str, number: int) -> str:
    return f"{objects}/{version_id[:2]}/{version_id}.{number}.seg"


def owner(version_id: str, shards: int) -> int:
    """The shard that fetches and writes it. Its slot is its first two digits, which are also those of its key."""
    return int(version_id[:2], 16) % shards


def seed(version_id: str) -> int:
    """Adding a page's number to this gives the page's seed, with no overflow."""
    return xxh3_64_intdigest(version_id.encode()) >> 1


def length(size: int, number: int) -> int:
    """How long the file of this segment of an object is."""
    return DATA_AT + min(size - number * SEGMENT, SEGMENT)


def table_offset(page: int) -> int:
    """Where the sum of a page, numbered within its object, lies in its segment's file."""
    return TABLE_AT + page % PAGES * 8


def data_offset(page: int) -> int:
    return DATA_AT + page % PAGES * PAGE


def sums(data: bytes | bytearray | memoryview, seed: int) -> bytes:
    """The table's entries for consecutive pages. `seed` is the first one's."""
    if len(data) <= PAGE:
        return (xxh3_64_intdigest(data, seed) or 1).to_bytes(8, "little")
    view = memoryview(data)
    found = [
        xxh3_64_intdigest(view[at : at + PAGE], own) or 1 for own, at in enumerate(range(0, len(view), PAGE), seed)
    ]
    return struct.pack(f"<{len(found)}Q", *found)


def present(table: bytes | bytearray) -> int:
    """How many of these entries, from the first on, claim a page."""
    at = table.find(bytes(8))
    while at > 0 and at % 8:
        at = table.find(bytes(8), at + -at % 8)
    return len(table) // 8 if at < 0 else at // 8


def sound(table: bytes | bytearray, data: bytes | bytearray | memoryview, seed: int) -> int:
    """How many of these pages, from the first on, match their entries."""
    found = sums(data, seed) if len(data) else b""
    if table.startswith(found):
        return len(found) // 8
    return next(at for at in range(0, len(found), 8) if found[at : at + 8] != table[at : at + 8]) // 8


def header(record: bytes) -> bytes:
    return _PREFIX.pack(_MAGIC, xxh3_64_intdigest(record), len(record)) + record


def parse_header(block: bytes) -> bytes | None:
    """The record in a file's first 4 KiB, or None if the header is damaged."""
    if len(block) < _PREFIX.size:
        return None
    magic, digest, count = _PREFIX.unpack_from(block)
    record = block[_PREFIX.size : _PREFIX.size + count]
    return record if magic == _MAGIC and len(record) == count and xxh3_64_intdigest(record) == digest else None


class Descriptor:
    """A segment file, open for reading. It closes with its last reference, never under a thread that is using it."""

    __slots__ = ("number", "seed")

    def __init__(self, path: str, version_id: str, opener: Callable[[str, int], int] | None = None) -> None:
        self.number = -1
        self.number = (opener or os.open)(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        self.seed = seed(version_id)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.number >= 0:
            close(self.number)
