"""How a long list of reads travels to the daemon, and rests there: in numbered, compressed pieces.

A piece has three deflated columns: each read's object, offset and length. An object is
a number, given in the order in which URLs first appear, and a piece names only the URLs that are new in it.
"""

import base64
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rangefetch.errors import Invalid
from rangefetch.ranges import MAX_OFFSET

MAX_READS = 16384
"""In one piece: few enough to unpack between two turns of the event loop."""
WHOLE = MAX_OFFSET
"""The length that stands for all of an object."""

_ROW = 3 * 8


@dataclass(frozen=True, slots=True)
class Columns:
    count: int
    deflated: bytes

    @classmethod
    def of(cls, objects: "array[int]", offsets: "array[int]", lengths: "array[int]") -> "Columns":
        # All the numbers' first bytes, then their second ones and so on: most of these planes are constant.
        data = b"".join((objects, offsets, lengths))
        return cls(len(objects), zlib.compress(b"".join(data[plane::8] for plane in range(8)), 1))

    def inflate(self) -> bytearray:
        """Three rows of `count` 64-bit integers."""
        try:
            data = zlib.decompressobj().decompress(self.deflated, self.count * _ROW + 1)
        except zlib.error:
            data = None
        if data is None or len(data) != self.count * _ROW:
            raise Invalid(f"the piece does not hold the {self.count} reads that it announces")
        numbers, each = bytearray(len(data)), len(data) // 8
        for plane in range(8):
            numbers[plane::8] = data[plane * each : plane * each + each]
        return numbers

    def reads(self, skip: int = 0) -> Iterator[tuple[int, int, int]]:
        """(object, offset, length)"""
        numbers, count = memoryview(self.inflate()).cast("q"), self.count
        return zip(*(numbers[row * count + skip : row * count + count] for row in range(3)), strict=True)


@dataclass(frozen=True, slots=True)
class Piece:
    number: int
    """From 0. It lets the daemon ignore a piece that is sent twice."""
    urls: list[str]
    columns: Columns
    last: bool
    sizes: dict[str, list[int]] = field(default_factory=dict)
    """For some of `urls`, the sizes that an index allows."""
    digests: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    """Likewise, the algorithms and values that it gives."""

    def to_json(self) -> dict[str, Any]:
        columns = base64.b64encode(self.columns.deflated).decode()
        return {"piece": [self.number, self.urls, self.columns.count, columns, self.last, self.sizes, self.digests]}
