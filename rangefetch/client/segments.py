"""The segment files that a client has open: finding each on its disk, and reading pages that match their sums.

A read gives None for a miss. It raises BlockingIOError if only waiting for the disk could tell.
"""

import errno
import fcntl
import os
import resource
import struct
from collections.abc import Sequence
from functools import partial

from xxhash import xxh3_64_intdigest

from rangefetch.client import disk
from rangefetch.client.disk import Disk
from rangefetch.protocol import segment
from rangefetch.protocol.segment import DATA_AT, PAGES, TABLE_AT, Descriptor
from rangefetch.ranges import PAGE

Key = tuple[str, int]
"""A version's id, and the number of one of its segments."""

_FEW_OPEN, _MOST_OPEN = 128, 16384
_SELECT_LIMIT = 1024
_NO_TABLE = memoryview(bytes(8 * PAGES)).cast("Q")
_LOOKUPS_PER_TABLE_READ = 32


class OpenSegment(Descriptor):
    """A busy file's table of sums is copied to memory. If a copied entry does not match, `entry` reads the file's."""

    __slots__ = ("disk", "lookups", "table")
    disk: Disk
    table: "memoryview[int]"
    lookups: int
    """0 if its table is never copied."""

    def entry(self, slot: int, flags: int) -> int:
        if self.lookups:
            self.lookups += 1
            if not self.lookups % _LOOKUPS_PER_TABLE_READ:
                table = disk.read(self.number, 8 * PAGES, TABLE_AT, flags)
                self.table = memoryview(table.ljust(8 * PAGES, b"\0")).cast("Q")
        entry = bytearray(8)
        disk.preadv(self.number, (entry,), TABLE_AT + 8 * slot, flags)
        return int.from_bytes(entry, "little")

    def page(self, page: int, flags: int) -> bytes | None:
        slot = page % PAGES
        data = disk.read(self.number, PAGE, DATA_AT + PAGE * slot, flags)
        found = xxh3_64_intdigest(data, self.seed + page) or 1
        if found == self.table[slot] or found == self.entry(slot, flags):
            return data
        _unsure_if(len(data) < PAGE)
        return None

    def pages(self, page: int, count: int, flags: int) -> bytes | None:
        if (table := self._sums(page, count, flags)) is None:
            return None
        data = disk.read(self.number, PAGE * count, segment.data_offset(page), flags)
        if segment.sums(data, self.seed + page) == table:
            return data
        _unsure_if(len(data) < PAGE * count)
        return None

    def fill(self, view: memoryview, page: int, skip: int, count: int, flags: int) -> memoryview | None:
        """Read into `view` from `skip` bytes into the first of several pages. Only a page that it cuts is copied."""
        if (table := self._sums(page, count, flags)) is None:
            return None
        start, end = -skip % PAGE, len(view) - (skip + len(view)) % PAGE
        cut = memoryview(bytearray(2 * PAGE))
        head, tail = cut[: start and PAGE], cut[PAGE : 2 * PAGE if end < len(view) else 0]
        got = disk.preadv(self.number, (head, view[start:end], tail), segment.data_offset(page), flags)
        _unsure_if(got < skip + len(view))
        pages = [view[at : at + PAGE] for at in range(start, end, PAGE)]
        if head:
            pages.insert(0, head)
        if tail:
            pages.append(tail[: got - PAGE * (count - 1)])  # An object's last page is short.
        sums = [xxh3_64_intdigest(one, seed) or 1 for seed, one in enumerate(pages, self.seed + page)]
        if struct.pack(f"<{count}Q", *sums) != table:
            _unsure_if(got < PAGE * count)
            return None
        view[:start], view[end:] = head[skip:], tail[: len(view) - end]
        return view

    def _sums(self, page: int, count: int, flags: int) -> bytes | None:
        table = disk.read(self.number, 8 * count, segment.table_offset(page), flags)
        _unsure_if(len(table) < 8 * count)
        return table if segment.present(table) == count else None

    def move_up(self, below: int) -> bool:
        """Take a number that `select` cannot use, which leaves the others to the program. False if none is free."""
        try:
            high = fcntl.fcntl(self.number, fcntl.F_DUPFD_CLOEXEC, _SELECT_LIMIT)
        except OSError:
            return False
        if high >= below:
            os.close(high)
            return False
        self.number, low = high, self.number
        os.close(low)
        return True


def _unsure_if(was_short: bool) -> None:
    if was_short:
        raise BlockingIOError(errno.EAGAIN, "the rest may not be in memory")


class OpenSegments:
    def __init__(self) -> None:
        self.files: dict[Key, OpenSegment] = {}
        self.disks: dict[str, Disk] = {}
        """By folder."""
        self._likely: dict[str, str] = {}
        """The folder in which a version of each slot was last found. Most of a slot's versions share a disk."""
        self._surplus = ("", 0)
        """The one file that is open beyond the bounds, until the next takes its place."""
        self._highest = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        """All clients together leave the program half of its descriptors."""

    def find(self, key: Key, folders: Sequence[str]) -> OpenSegment | list[Disk]:
        """Open a file with no wait, or else give the disks that could have it, the likeliest first."""
        likely, unsure = self._likely.get(key[0][:2]), []
        for folder in sorted(folders, key=lambda folder: folder != likely):
            one = self.disks.get(folder) or self.disks.setdefault(folder, Disk(folder))
            try:
                return self.open(key, one, may_wait=False)
            except BlockingIOError:
                unsure.append(one)
            except OSError as error:
                if not error.errno:  # Raised by a signal handler.
                    raise
        return unsure

    def open(self, key: Key, on: Disk, *, may_wait: bool) -> OpenSegment:
        if on.remote is not False and not may_wait:
            raise BlockingIOError(errno.EAGAIN, "any call to this disk may wait")
        if on.remote is None:
            on.remote = disk.is_remote(on.folder)
        file = OpenSegment(segment.path(on.folder, *key), key[0], None if may_wait else disk.open_now)
        count = len(self.files)
        file.disk, file.table, file.lookups = on, _NO_TABLE, count < _FEW_OPEN
        if count >= _FEW_OPEN and not (
            count < _MOST_OPEN and self._highest > _SELECT_LIMIT and file.move_up(self._highest)
        ):
            self.files.pop(self._surplus, None)
            self._surplus = key
        self.files[key], self._likely[key[0][:2]] = file, on.folder
        return file

    def close(self) -> None:
        for one in list(self.disks.values()):
            if one.remote:  # Closing a file waits for its server.
                one.threads.call(partial(self._close_on, one))
            else:
                self._close_on(one)

    def _close_on(self, one: Disk) -> None:
        for key in [key for key, file in self.files.copy().items() if file.disk is one]:
            self.files.pop(key, None)
