"""Reused memory for large replies. Fresh memory costs a page fault every 4 KiB."""

import asyncio
import ctypes
import mmap
from collections.abc import Sequence
from functools import cache

_UNIT = 256 * 1024
_KEPT_FOR = 10.0


class ReusedMemory:
    """An arena that exists only while it is in use, so that an idle daemon gives its memory back."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._arena: Arena | None = None
        self._was_used = False

    def take(self, size: int) -> memoryview | None:
        """As `Arena.take`. Under a limit on the address space there may be no arena."""
        if self._arena is None:
            try:
                mmap.mmap(-1, 2 * self._size, mmap.MAP_PRIVATE).close()  # It must not take the last of the room.
                self._arena = Arena(self._size)
            except OSError:
                return None
            asyncio.get_running_loop().call_later(_KEPT_FOR, self._drop_if_idle)
        self._was_used = True
        return self._arena.take(size)

    def _drop_if_idle(self) -> None:
        if self._was_used:
            asyncio.get_running_loop().call_later(_KEPT_FOR, self._drop_if_idle)
        else:
            self._arena = None  # It is unmapped with its last lent part.
        self._was_used = False


class Arena:
    """Lends parts of one mapping. A part returns when the last view of it is gone, so it is never reused too early."""

    def __init__(self, size: int) -> None:
        self._memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        self.lent = bytearray(size // _UNIT)

    def take(self, size: int) -> memoryview | None:
        """None if there is no room. The lowest free part is taken, so that little of the mapping is ever touched."""
        units = -(-size // _UNIT)
        if (first := self.lent.find(bytes(units))) < 0:
            return None
        self.lent[first : first + units] = b"\1" * units
        part = _part_type(units).from_buffer(self._memory, first * _UNIT)
        part.arena, part.first = self, first
        return memoryview(part).cast("B")[:size]


class _Part(ctypes.Structure):
    arena: Arena
    first: int

    def __del__(self, sizeof=ctypes.sizeof, unit=_UNIT) -> None:  # type: ignore[no-untyped-def]
        units = sizeof(self) // unit
        self.arena.lent[self.first : self.first + units] = bytes(units)


@cache
def _part_type(units: int) -> type[_Part]:
    return type("Part", (_Part,), {"_fields_": [("bytes", ctypes.c_ubyte * (units * _UNIT))]})


def _address(buffer: mmap.mmap | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def join(views: Sequence[memoryview]) -> bytes | memoryview:
    """The same bytes in one piece. Views that follow each other in a part of an arena are not copied."""
    part: object = views[0].obj
    if not isinstance(part, _Part):
        return views[0] if len(views) == 1 else b"".join(views)
    start = end = _address(views[0])
    for view in views:
        if view.obj is not part or _address(view) != end:
            return b"".join(views)
        end += len(view)
    base = ctypes.addressof(part)
    return memoryview(part).cast("B")[start - base : end - base]
