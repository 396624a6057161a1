"""What the daemon's processes tell each other about the whole cache, and about each disk. No I/O."""

import math
from enum import IntEnum

from rangefetch.shared_table import CACHE_ROWS, SharedTable

RELEASED = -1
UNSIZED, SIZED, COUNTED = range(3)


class Cell(IntEnum):
    SIZE = 0
    CLAIMED = 1
    """The size, and what the writes under way will add."""
    FILES = 2
    INITIAL = 3
    """What was there when the folder was opened, as far as that has been counted."""
    HELD = 4
    HELD_WHOLE = 5
    """The part of it that is objects held whole."""
    COUNTED = 6
    """SIZED once a shard knows its size, and COUNTED once it knows every file."""
    STATE = 7
    REFUSALS = 8
    """How many writes a quota has refused."""

    # `peers.py` explains these.
    READ = 9
    OFFER = 10
    WISH = 11
    TURNED_AWAY = 12
    REPEATS = 13
    LAST_LAP = 14
    LAP_BEFORE = 15
    CORPUS = 16

    # Only the coordinator sets these.
    TENURE = 17
    """It grows each time that the folder is taken. It is 0 while the folder is not held, and RELEASED at the end."""
    QUOTA = 18
    CATALOG_DISK = 19


class Tally:
    def __init__(self, table: SharedTable, disk: int | None) -> None:
        """Of one disk, or of all."""
        self.place = table.place
        self.disks: tuple[int, ...] = () if disk is None else (disk,)
        """Where room can be made for it."""
        self.limit = 0
        self.pin_limit = math.inf
        """Pins give way only above this."""
        self.shrinking = 0
        self._table = table
        self._first = CACHE_ROWS[len(Cell) * (0 if disk is None else disk + 1)]
        self.size = self._reserved = 0

    def set(self, cell: Cell, value: float) -> None:
        self._table.set(self._first + cell, value)

    def add(self, cell: Cell, amount: float) -> None:
        self.set(cell, self.each(cell)[self.place.number] + amount)

    def each(self, cell: Cell) -> list[float]:
        """By the number of the process."""
        return self._table.row(self._first + cell)

    def total(self, cell: Cell) -> int:
        return int(self._table.total(self._first + cell))

    def set_size(self, size: int) -> None:
        self.size = size
        self.set(Cell.SIZE, size)
        self.set(Cell.CLAIMED, size + self._reserved)

    def reserve(self, amount: int) -> None:
        self._reserved += amount
        self.set(Cell.CLAIMED, self.size + self._reserved)

    def excess(self) -> int:
        """How far all shards are over the limit, once their writes have ended."""
        return self.total(Cell.CLAIMED) - self.limit
