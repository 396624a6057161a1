"""Reading verified pages: at once if they are in memory, else on a thread."""

import contextlib
import errno
import os
from collections import OrderedDict
from typing import NamedTuple

from rangefetch.buffers import ReusedMemory
from rangefetch.cache.record import Record
from rangefetch.cache.volume import Volume
from rangefetch.clock import Clock
from rangefetch.protocol import segment
from rangefetch.protocol.segment import DATA_AT, PAGES, TABLE_AT, Descriptor
from rangefetch.ranges import PAGE, SEGMENT

_NOWAIT: int = getattr(os, "RWF_NOWAIT", 0)
_SLOW = 0.25
_LINK_CHECK = 0.001  # A deleted file still reads correctly, so a busy daemon need not check at every read.
_LEAST_REUSED = 192 * 1024
_MOST_REUSED = 64 * 1024 * 1024
_ABSENT = bytes(8)
_NOTHING = memoryview(b"")


class OpenSegment(Descriptor):
    __slots__ = ("volume",)

    def __init__(self, volume: Volume, record: Record, number: int) -> None:
        super().__init__(volume.files.path(record, number), record.version_id)
        self.volume = volume


class Found(NamedTuple):
    data: memoryview
    """The sound pages, which may be none."""
    suspect: bool
    """Whether the file looks damaged."""
    file: OpenSegment | None = None


class Pages:
    def __init__(self, most_open: int, clock: Clock) -> None:
        self._now = clock.now
        self._most_open = most_open
        self._open: OrderedDict[tuple[str, int], OpenSegment] = OrderedDict()
        self._link_checked_at = 0.0
        self._memory = ReusedMemory(_MOST_REUSED)

    def forget(self, version_id: str, number: int) -> None:
        self._open.pop((version_id, number), None)

    def forget_all(self, volume: Volume) -> None:
        for name, _ in self._opened_on(volume):
            del self._open[name]

    def _opened_on(self, volume: Volume) -> list[tuple[tuple[str, int], OpenSegment]]:
        return [item for item in self._open.items() if item[1].volume is volume]

    async def close_deleted(self, volume: Volume) -> None:
        """A file that somebody else has deleted takes space for as long as it is open."""
        opened = self._opened_on(volume)
        for at in range(0, len(opened), 1024):
            for name in await volume.reads.run(_deleted, opened[at : at + 1024]):
                self._open.pop(name, None)

    def _reused(self, size: int) -> memoryview | None:
        return self._memory.take(size) if size >= _LEAST_REUSED else None

    def read_now(self, record: Record, start: int, end: int, into: memoryview | None = None) -> memoryview | None:
        """Pages from `start` up to `end`, within one segment, without blocking. None if `read` must be used."""
        descriptor = self._open.get((record.version_id, start // SEGMENT))
        began = self._now()
        if descriptor is None or began < descriptor.volume.blocking_until or descriptor.volume.health.state == "sick":
            return None
        page, number, single = start // PAGE, descriptor.number, end - start <= PAGE
        table = bytearray(-((start - end) // PAGE) * 8)
        try:
            if began - self._link_checked_at > _LINK_CHECK:
                if not os.fstat(number).st_nlink:
                    return None
                self._link_checked_at = began
            if os.preadv(number, [table], TABLE_AT + page % PAGES * 8, _NOWAIT) < len(table):
                return None
            if table.startswith(_ABSENT):
                return _NOTHING
            length = end - start if single else min(segment.present(table) * PAGE, end - start)
            data = into[:length] if into else self._reused(length) or bytearray(length)
            length = os.preadv(number, [data], DATA_AT + page % PAGES * PAGE, _NOWAIT)
        except OSError as error:
            if error.errno in (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS):
                descriptor.volume.blocking_until = float("inf")
            return None
        finally:
            if (now := self._now()) - began > _SLOW:  # This file system blocks although asked not to.
                descriptor.volume.blocking_until = max(descriptor.volume.blocking_until, now + 10)
        if single:
            return memoryview(data) if segment.sums(data, descriptor.seed + page) == table else None
        count = segment.sound(table, view := memoryview(data)[:length], descriptor.seed + page)
        return view[: count * PAGE] if count else None

    def lacks_now(self, record: Record, start: int, end: int) -> bool:
        """Whether the table shows at once that no page of this span is there."""
        descriptor = self._open.get((record.version_id, start // SEGMENT))
        if (
            descriptor is None
            or self._now() < descriptor.volume.blocking_until
            or descriptor.volume.health.state == "sick"
        ):
            return False
        table = bytearray(-((start - end) // PAGE) * 8)
        with contextlib.suppress(OSError):
            count = os.preadv(descriptor.number, [table], TABLE_AT + start // PAGE % PAGES * 8, _NOWAIT)
            return count == len(table) and not any(table)
        return False

    async def read(self, volume: Volume, record: Record, start: int, end: int, even_if_slow: bool) -> Found:
        into = self._reused(end - start)
        found = await volume.reads.soon(_read, volume, record, start, end, into, even_if_slow=even_if_slow)
        self.keep_open(record, start // SEGMENT, found.file)
        return found

    def keep_open(self, record: Record, number: int, file: OpenSegment | None) -> None:
        if file is not None and file.volume.has_pages:
            if len(self._open) >= self._most_open:
                self._open.popitem(last=False)
            self._open[record.version_id, number] = file


def _read(volume: Volume, record: Record, start: int, end: int, into: memoryview | None) -> Found:
    """The file is opened anew, in case it was replaced or removed."""
    page, number = start // PAGE, start // SEGMENT
    try:
        file = OpenSegment(volume, record, number)
        if os.fstat(file.number).st_size != segment.length(record.size, number):
            return Found(_NOTHING, True)
        table = os.pread(file.number, -((start - end) // PAGE) * 8, segment.table_offset(page))
        length, offset = min(segment.present(table) * PAGE, end - start), segment.data_offset(page)
        if into is None or length < _LEAST_REUSED:
            data = memoryview(os.pread(file.number, length, offset))
        else:
            data = into[: os.preadv(file.number, [into[:length]], offset)]
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EISDIR, errno.EACCES):
            return Found(_NOTHING, True)
        raise
    count = segment.sound(table, data, file.seed + page)
    return Found(data[: count * PAGE], bool(length and not count), file)


def _deleted(opened: list[tuple[tuple[str, int], OpenSegment]]) -> list[tuple[str, int]]:
    found = []
    for name, descriptor in opened:
        with contextlib.suppress(OSError):
            if os.fstat(descriptor.number).st_nlink:
                continue
        found.append(name)
    return found
