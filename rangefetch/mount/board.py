"""What a mount's processes tell each other, in memory that they share. It is made before they are forked."""

import mmap
import struct
from enum import IntEnum
from typing import Any, Literal

from rangefetch.mount.tree import KINDS

_INTERRUPTS = 16_381  # A prime, since the ids of requests go in steps.


def shared_array(code: Literal["B", "I", "Q", "d"], count: int) -> Any:
    """Zeros, which take memory only where they are touched."""
    return memoryview(mmap.mmap(-1, count * struct.calcsize(code))).cast(code)


class Habit(IntEnum):
    """How the files of one kind have been read."""

    UNKNOWN = 0
    LARGE_READS = 1
    """They are opened for direct I/O, which saves a copy."""
    NEEDS_KERNEL = 2
    """They have been mapped, or read in small pieces, so they are better in the kernel's cache. This is final."""


class Board:
    def __init__(self, servers: int) -> None:
        self.beats = shared_array("Q", servers)
        """Each grows for as long as its server's loop can run."""
        self.habits = shared_array("B", KINDS)
        self._interrupted = shared_array("Q", _INTERRUPTS)

    def rule_out_direct_io(self) -> None:
        self.habits[:] = bytes([Habit.NEEDS_KERNEL]) * KINDS

    def note_interrupt(self, unique: int) -> None:
        """Any server may hear that the reader of another's request has had a signal."""
        self._interrupted[unique % _INTERRUPTS] = unique

    def is_interrupted(self, unique: int) -> bool:
        return bool(self._interrupted[unique % _INTERRUPTS] == unique)
