"""Packed records, for what is kept about every cached file. Python objects would take ten times the memory.

A record has a number, by which others refer to it. The number 0 stands for none.
"""

import ctypes
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar

_BLOCK = 1024
_BUCKETS = 1 << 18  # Fixed, because rehashing a million records would stall every reader.


class Row(ctypes.Structure):
    id: int
    chained: int
    """The next row in its bucket, or the next free row."""

    _fields_: ClassVar[Any] = (("id", ctypes.c_uint32), ("chained", ctypes.c_uint32))


class QueuedRow(Row):
    older: int
    newer: int

    _fields_: ClassVar[Any] = (("older", ctypes.c_uint32), ("newer", ctypes.c_uint32))


R = TypeVar("R", bound=Row)
Q = TypeVar("Q", bound=QueuedRow)


class Rows(Generic[R]):
    """A hash table. A row that has been removed must not be used again, since its memory is."""

    def __init__(self, kind: type[R]) -> None:
        self._block = kind * _BLOCK
        self._blocks = [self._block()]
        self._buckets = array("I", bytes(4 * _BUCKETS))
        self._highest = self._free = 0

    def __getitem__(self, id: int) -> R:
        row: R = self._blocks[id // _BLOCK][id % _BLOCK]
        return row

    def __iter__(self) -> Iterator[R]:
        """Rows may be added and removed meanwhile."""
        return (row for id in range(1, self._highest + 1) if (row := self[id]).id)

    def dump(self) -> tuple[list[int], list[bytes]]:
        """A copy, for `load`."""
        return [self._highest, self._free], [bytes(self._buckets), b"".join(map(memoryview, self._blocks))]

    def load(self, fields: Sequence[int], buckets: bytes | memoryview, rows: bytes | memoryview) -> None:
        self._highest, self._free = fields
        self._buckets = array("I", bytes(buckets))
        self._blocks = [
            self._block.from_buffer_copy(rows, at) for at in range(0, len(rows), ctypes.sizeof(self._block))
        ]

    def bucket(self, hashed: int) -> Iterator[R]:
        """The rows that were added with this hash, newest first, and a few others."""
        id = self._buckets[hashed % _BUCKETS]
        while id:
            yield (row := self[id])
            id = row.chained

    def add(self, hashed: int) -> R:
        """A new row of zeros."""
        if id := self._free:
            self._free = self[id].chained
        else:
            id = self._highest = self._highest + 1
            if not id % _BLOCK:
                self._blocks.append(self._block())
        row = self[id]
        row.id, row.chained = id, self._buckets[hashed % _BUCKETS]
        self._buckets[hashed % _BUCKETS] = id
        return row

    def remove(self, row: R, hashed: int) -> None:
        id = row.id
        if before := next((other for other in self.bucket(hashed) if other.chained == id), None):
            before.chained = row.chained
        else:
            self._buckets[hashed % _BUCKETS] = row.chained
        ctypes.memset(ctypes.addressof(row), 0, ctypes.sizeof(row))
        row.chained, self._free = self._free, id


class RowQueue(Generic[Q]):
    """Rows in the order in which they were appended. A row is in one queue at most."""

    def __init__(self, rows: Rows[Q]) -> None:
        self.length = 0
        self._rows = rows
        self._oldest = self._newest = 0

    @property
    def oldest(self) -> Q | None:
        return self._rows[self._oldest] if self._oldest else None

    def dump(self) -> list[int]:
        return [self.length, self._oldest, self._newest]

    def load(self, fields: Sequence[int]) -> None:
        self.length, self._oldest, self._newest = fields

    def append(self, row: Q) -> None:
        row.older, row.newer = self._newest, 0
        if self._newest:
            self._rows[self._newest].newer = row.id
        else:
            self._oldest = row.id
        self._newest = row.id
        self.length += 1

    def remove(self, row: Q) -> None:
        older, newer = row.older, row.newer
        if older:
            self._rows[older].newer = newer
        else:
            self._oldest = newer
        if newer:
            self._rows[newer].older = older
        else:
            self._newest = older
        self.length -= 1
