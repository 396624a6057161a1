"""Which of the daemon's processes this is, and the numbers that they all see. No I/O.

A shard owns the objects whose keys begin with one of its slots. With several shards, one more process is their
coordinator, and owns no slot. A lone shard is its own coordinator.

The table has a column for each process, and only that process writes it. So no lock is needed. The column of a shard
that has died is set to zeros before its successor starts.
"""

from mmap import mmap
from typing import NamedTuple

from rangefetch.protocol import segment

ROWS = 65_000
# Where each part of the daemon has its rows.
SERVER_ROWS, CACHE_ROWS, ORIGIN_ROWS = range(16), range(16, 1024), range(1024, ROWS)
HEARTBEAT, CONNECTIONS = SERVER_ROWS[:2]
"""When a shard's loop last went round, by `Clock.elapsed`, and how many connections it has."""


class Place(NamedTuple):
    number: int = 0
    shards: int = 1

    @property
    def coordinator(self) -> int:
        """Its number."""
        return self.shards if self.shards > 1 else 0

    @property
    def is_coordinator(self) -> bool:
        return self.number == self.coordinator

    @property
    def is_shard(self) -> bool:
        return self.number < self.shards

    def owner(self, key: str) -> int:
        """The number of the shard that has this key, version id or slot."""
        return segment.owner(key, self.shards)

    def owns(self, key: str) -> bool:
        return self.shards == 1 or segment.owner(key, self.shards) == self.number


def size_for(shards: int) -> int:
    return 8 * ROWS * (Place(0, shards).coordinator + 1)


class SharedTable:
    def __init__(self, place: Place = Place(), memory: mmap | bytearray | None = None) -> None:  # noqa: B008
        """`memory` has `size_for` bytes, and every process maps it. A lone shard needs none."""
        self.place = place
        self._cells = memoryview(mmap(-1, size_for(1)) if memory is None else memory).cast("d")
        self._own = place.number * ROWS

    def set(self, row: int, value: float) -> None:
        self._cells[self._own + row] = value

    def row(self, row: int) -> list[float]:
        """Each process's value, by its number."""
        return list(self._cells[row::ROWS])

    def total(self, row: int) -> float:
        return sum(self._cells[row::ROWS])

    def clear(self, number: int) -> None:
        self._cells[number * ROWS : (number + 1) * ROWS] = memoryview(bytes(8 * ROWS)).cast("d")
