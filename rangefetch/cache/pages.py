"""Reading verified pages: at once if they are in memory, else on a thread."""

import contextlib
import errno
import os
from collections import OrderedDict

from rangefetch.cache.disk import Disk
from rangefetch.cache.record import Record
from rangefetch.clock import Clock
from rangefetch.protocol import segment
from rangefetch.protocol.segment import DATA_AT, PAGES, TABLE_AT, Descriptor
from rangefetch.ranges import PAGE, SEGMENT

_NOWAIT: int = getattr(os, "RWF_NOWAIT", 0)
_SLOW = 0.25
_LINK_CHECK = 0.001  # A deleted file still reads correctly, so a busy daemon need not check at every read.
_ABSENT = bytes(8)
_NOTHING = memoryview(b"")


class Pages:
    def __init__(self, objects: str, most_open: int, disk: Disk, clock: Clock) -> None:
        self.queue = disk.queue(8)
        self._now = clock.now
        self._objects = objects
        self._most_open = most_open
        self._open: OrderedDict[tuple[str, int], Descriptor] = OrderedDict()
        self._link_checked_at = 0.0
        self._blocking_until = 0.0 if disk.reads_without_waiting else float("inf")

    def forget(self, version_id: str, number: int) -> None:
        self._open.pop((version_id, number), None)

    def forget_all(self) -> None:
        self._open.clear()

    async def close_deleted(self) -> None:
        """A file that somebody else has deleted takes space for as long as it is open."""
        opened = list(self._open.items())
        for at in range(0, len(opened), 1024):
            for name in await self.queue.run(_deleted, opened[at : at + 1024]):
                self._open.pop(name, None)

    def read_now(self, record: Record, start: int, end: int) -> memoryview | None:
        """Pages from `start` up to `end`, within one segment, without blocking. None if `read` must be used."""
        descriptor = self._open.get((record.version_id, start // SEGMENT))
        began = self._now()
        if descriptor is None or began < self._blocking_until:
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
            data = bytearray(end - start if single else min(segment.present(table) * PAGE, end - start))
            os.preadv(number, [data], DATA_AT + page % PAGES * PAGE, _NOWAIT)
        except OSError as error:
            if error.errno in (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS):
                self._blocking_until = float("inf")
            return None
        finally:
            if (now := self._now()) - began > _SLOW:  # This file system blocks although asked not to.
                self._blocking_until = max(self._blocking_until, now + 10)
        if single:
            return memoryview(data) if segment.sums(data, descriptor.seed + page) == table else None
        count = segment.sound(table, data, descriptor.seed + page)
        return memoryview(data)[: count * PAGE] if count else None

    def lacks_now(self, record: Record, start: int, end: int) -> bool:
        """Whether the table shows at once that no page of this span is there."""
        descriptor = self._open.get((record.version_id, start // SEGMENT))
        if descriptor is None or self._now() < self._blocking_until:
            return False
        table = bytearray(-((start - end) // PAGE) * 8)
        with contextlib.suppress(OSError):
            count = os.preadv(descriptor.number, [table], TABLE_AT + start // PAGE % PAGES * 8, _NOWAIT)
            return count == len(table) and not any(table)
        return False

    async def read(self, record: Record, start: int, end: int, even_if_slow: bool) -> tuple[memoryview, bool]:
        """The sound pages from `start` on, which may be none, and whether the file looks damaged."""
        data, suspect, descriptor = await self.queue.soon(self._read, record, start, end, even_if_slow=even_if_slow)
        self.keep_open(record, start // SEGMENT, descriptor)
        return data, suspect

    def keep_open(self, record: Record, number: int, descriptor: Descriptor | None) -> None:
        if descriptor is not None:
            if len(self._open) >= self._most_open:
                self._open.popitem(last=False)
            self._open[record.version_id, number] = descriptor

    def _read(self, record: Record, start: int, end: int) -> tuple[memoryview, bool, Descriptor | None]:
        """The file is opened anew, in case it was replaced or removed."""
        page, number = start // PAGE, start // SEGMENT
        try:
            descriptor = Descriptor(segment.path(self._objects, record.version_id, number), record.version_id)
            if os.fstat(descriptor.number).st_size != segment.length(record.size, number):
                return _NOTHING, True, None
            table = os.pread(descriptor.number, -((start - end) // PAGE) * 8, segment.table_offset(page))
            length = min(segment.present(table) * PAGE, end - start)
            data = os.pread(descriptor.number, length, segment.data_offset(page))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EISDIR, errno.EACCES):
                return _NOTHING, True, None
            raise
        count = segment.sound(table, data, descriptor.seed + page)
        return memoryview(data)[: count * PAGE], bool(length and not count), descriptor


def _deleted(opened: list[tuple[tuple[str, int], Descriptor]]) -> list[tuple[str, int]]:
    found = []
    for name, descriptor in opened:
        with contextlib.suppress(OSError):
            if os.fstat(descriptor.number).st_nlink:
                continue
        found.append(name)
    return found
