"""A tar's listing and samples as bytes that are used as they are stored, at about 10 bytes a member.

    head     magic and format version, an xxh3 sum of the rest, then the counts
    ends     for each block, where it ends (u64)
    blocks   zlib; each holds 32 samples and the other members among them, so a look-up inflates only one
    defect   JSON, or nothing

The sum is seeded with the object's version, so a damaged or misplaced index is simply not one.
"""

import bisect
import itertools
import json
import struct
import zlib
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property

import xxhash

from rangefetch.parsers import samples
from rangefetch.parsers.samples import Sample
from rangefetch.parsers.tar import Defect, Flaw, Kind, Listing, Member

_MAGIC = b"rftarix1"
_SUMMED = len(_MAGIC) + 8
_COUNTS = struct.Struct("<QQQ")  # Members, samples, blocks.
_SPAN = struct.Struct("<QQ")
_PER_BLOCK = 32
_BLOCK_HEAD = struct.Struct(f"<{_PER_BLOCK + 1}I")  # Where each sample starts, then the number of members.
_ROW = struct.Struct("<BQQ")  # Kind, offset, size. After the rows come each name and link, ended by NUL.
_KINDS = tuple(Kind)


def encode(listing: Listing, version: str) -> bytes:
    members, defect = listing.members, listing.defect
    starts = [sample.first for sample in samples.group(members)]
    edges = [0, *starts[_PER_BLOCK::_PER_BLOCK], len(members)]
    blocks = [
        _pack(members[first:end], [start - first for start in starts[at : at + _PER_BLOCK]])
        for at, (first, end) in zip(itertools.count(0, _PER_BLOCK), itertools.pairwise(edges))
    ]
    ends = itertools.accumulate(map(len, blocks), initial=_SUMMED + _COUNTS.size + 8 * (len(blocks) + 1))
    flaw = json.dumps([defect.flaw.name, defect.offset, defect.expected, defect.found]) if defect else ""
    counts = _COUNTS.pack(len(members), len(starts), len(blocks))
    body = b"".join([counts, struct.pack(f"<{len(blocks) + 1}Q", *ends), *blocks, flaw.encode()])
    return _MAGIC + _sum(body, version) + body


def is_sound(data: bytes, version: str) -> bool:
    """Whether `data` is an intact index of this object version, in today's format."""
    return data[:_SUMMED] == _MAGIC + _sum(memoryview(data)[_SUMMED:], version)


class TarIndex:
    """Reads what `encode` made."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        counts: tuple[int, int, int] = _COUNTS.unpack_from(data, _SUMMED)
        self.member_count, self.sample_count, self._blocks = counts
        self.defect: Defect | None = None
        if flaw := data[self._span(self._blocks - 1)[1] :]:
            name, *details = json.loads(flaw)
            self.defect = Defect(Flaw[name], *details)

    @property
    def memory(self) -> int:
        """The bytes that this holds once `find` has been used."""
        return 1024 + len(self._data) + 8 * self.member_count

    def members(self) -> Iterator[Member]:
        for number in range(self._blocks):
            block = self._block(number)
            yield from map(block.member, range(block.count))

    def sample(self, number: int) -> Sample:
        """Its `first` and `last` count from the sample's own start."""
        block = self._block(number // _PER_BLOCK)
        rows = range(block.starts[number % _PER_BLOCK], block.starts[number % _PER_BLOCK + 1])
        return next(samples.group(map(block.member, rows)))

    def find(self, name: str, before: int | None = None) -> Member | None:
        """The last member of that name, as extraction would leave it, or the last before an offset."""
        try:
            wanted = _bytes(name)
        except UnicodeError:
            return None
        hashed = xxhash.xxh32_intdigest(wanted) << 32
        first, end = (
            bisect.bisect_left(self._by_name, hashed),
            bisect.bisect_left(self._by_name, hashed + 2**32),
        )
        for entry in reversed(self._by_name[first:end]):
            block = self._block(entry - hashed)
            for row in reversed([row for row, found in enumerate(block.names) if found == wanted]):
                member = block.member(row)
                if before is None or member.offset < before:
                    return member
        return None

    @cached_property
    def _by_name(self) -> Sequence[int]:
        """Sorted pairs of a name's hash and a block that has it: a dict would take twenty times the room."""
        pairs = {
            xxhash.xxh32_intdigest(name) << 32 | number
            for number in range(self._blocks)
            for name in self._block(number).names
        }
        return array("Q", sorted(pairs))

    def _span(self, block: int) -> tuple[int, int]:
        return _SPAN.unpack_from(self._data, _SUMMED + _COUNTS.size + 8 * block)

    def _block(self, number: int) -> "_Block":
        start, end = self._span(number)
        return _Block(zlib.decompress(self._data[start:end]))


class _Block:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.starts: tuple[int, ...] = _BLOCK_HEAD.unpack_from(data)
        self.count = self.starts[-1]
        self._texts = data[_BLOCK_HEAD.size + self.count * _ROW.size :].split(b"\0")
        self.names = self._texts[:-1:2]

    def member(self, row: int) -> Member:
        kind, offset, size = _ROW.unpack_from(self._data, _BLOCK_HEAD.size + row * _ROW.size)
        name, link = self._texts[2 * row], self._texts[2 * row + 1]
        return Member(_text(name), _KINDS[kind], offset, size, _text(link))


def _pack(members: list[Member], starts: list[int]) -> bytes:
    head = _BLOCK_HEAD.pack(*starts, *[len(members)] * (_PER_BLOCK + 1 - len(starts)))
    rows = b"".join(_ROW.pack(member.kind, member.offset, member.size) for member in members)
    return zlib.compress(head + rows + _bytes("".join(f"{member.name}\0{member.link}\0" for member in members)))


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def _sum(body: bytes | memoryview, version: str) -> bytes:
    return xxhash.xxh3_64_digest(body, seed=xxhash.xxh3_64_intdigest(version.encode()))
