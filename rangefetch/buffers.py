"""Reused memory for large replies, which a worker process can share. Fresh memory costs a page fault every 4 KiB."""

import contextlib
import ctypes
import mmap
from collections.abc import Sequence
from functools import cache

_UNIT = 256 * 1024


class Arena:
    """Lends parts of one mapping. A part returns when the last view of it is gone, so it is never reused too early."""

    def __init__(self, size: int, descriptor: int = -1) -> None:
        self._memory = mmap.mmap(descriptor, size, mmap.MAP_PRIVATE if descriptor < 0 else mmap.MAP_SHARED)
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has huge pages, and they can be switched off.
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self.lent = bytearray(size // _UNIT)
        self._address = _address(self._memory)

    def take(self, size: int) -> memoryview | None:
        """None if there is no room. The lowest free part is taken, so that little of the mapping is ever touched."""
        units = -(-size // _UNIT)
        if (first := self.lent.find(bytes(units))) < 0:
            return None
        self.lent[first : first + units] = b"\1" * units
        part = _part_type(units).from_buffer(self._memory, first * _UNIT)
        part.arena, part.first = self, first
        return memoryview(part).cast("B")[:size]

    def offset(self, view: memoryview) -> int:
        return _address(view) - self._address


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


def arena_of(data: bytes | memoryview) -> Arena | None:
    return data.obj.arena if isinstance(data, memoryview) and isinstance(data.obj, _Part) else None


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
