"""Changing and inspecting segment files. Everything here blocks, and runs in the one queue that has the object.

Pages are written before their sums and sums are cleared before their pages, so that a reader on another thread or
in another process sees at worst a mismatch, which it takes for a miss.
"""

import contextlib
import ctypes
import errno
import fcntl
import itertools
import os
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from rangefetch.cache.record import Record
from rangefetch.cache.store import StoreFolder, set_aside
from rangefetch.protocol import segment
from rangefetch.protocol.segment import DATA_AT, NAME_COST, PAGES, TABLE_AT
from rangefetch.ranges import PAGE, SEGMENT, Span, merge, page_floor

_ID_WITHIN = 64  # A record begins with its version's id.
_FLAGS = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
_IN_THE_WAY = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.EACCES, errno.ENXIO)
_DIRECT: int = getattr(os, "O_DIRECT", 0)
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE

_fallocate = getattr(ctypes.CDLL(None), "fallocate", None) if sys.platform == "linux" else None


@dataclass
class SegmentChange:
    """The state of a segment after an operation."""

    allocated: int = 0
    """The bytes that it takes on disk; 0 if it is gone."""
    damaged: bool = False
    lost: list[Span] = field(default_factory=list)
    """The parts of the object that were cached and are not any more."""
    unknown_loss: bool = False
    """Whether the damage took the table too, so that `lost` may be incomplete."""
    only_kept: bool = False
    """Whether an eviction left nothing that it may take."""
    error: OSError | None = None
    """Why the operation stopped part of the way."""


def _allocated(descriptor: int) -> int:
    """At least its pages, because ZFS leaves the writes of the last few seconds out of a file's blocks."""
    status = os.fstat(descriptor)
    length = max(status.st_size - DATA_AT, 0)
    table = os.pread(descriptor, 8 * min(-(-length // PAGE), PAGES), TABLE_AT)
    pages = len(table) // 8 - table.count(bytes(8))
    return max(status.st_blocks * 512, min(pages * PAGE, length)) + NAME_COST


def _stop_reading_ahead(descriptor: int) -> None:
    """Reading ahead of a table would cache holes that a direct write is filling."""
    if _DIRECT:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)


def _write_all(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    view = memoryview(data)
    while view:
        count = os.pwrite(descriptor, view, offset)
        if count == 0:
            raise OSError(errno.ENOSPC, "the disk took no more")
        view, offset = view[count:], offset + count


def _write_pages(descriptor: int, page: int, data: bytes | memoryview, sums: bytes, direct: bool) -> int:
    """Returns what the file then takes on disk. `direct` pages go past the kernel's page cache."""
    view, offset, written = memoryview(data), segment.data_offset(page), 0
    if direct and _DIRECT:
        with contextlib.suppress(OSError):  # The file system may not offer it, or the memory be unaligned.
            fcntl.fcntl(descriptor, fcntl.F_SETFL, _DIRECT)
            written = os.pwrite(descriptor, view[: page_floor(len(view))], offset)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
    _write_all(descriptor, view[written:], offset + written)
    _write_all(descriptor, sums, segment.table_offset(page))
    return _allocated(descriptor)


def runs(table: bytes, first_page: int, size: int) -> list[Span]:
    """The spans of an object that these table entries claim."""
    entries = memoryview(table[: len(table) // 8 * 8]).cast("Q")
    if entries and segment.present(table) == len(entries):
        return merge([(first_page * PAGE, min((first_page + len(entries)) * PAGE, size))])
    pages = itertools.compress(itertools.count(first_page), entries)
    return merge((page * PAGE, min(page * PAGE + PAGE, size)) for page in pages)


class SegmentFiles:
    def __init__(self, store: StoreFolder) -> None:
        self.objects = store.objects
        self._store = store

    def path(self, record: Record, number: int) -> str:
        return segment.path(self.objects, record.version_id, number)

    @contextlib.contextmanager
    def _open(self, record: Record, number: int) -> Iterator[int | None]:
        try:
            descriptor = os.open(self.path(record, number), _FLAGS)
        except OSError as error:
            if error.errno not in _IN_THE_WAY:
                raise
            yield None
            return
        try:
            regular = stat.S_ISREG(os.fstat(descriptor).st_mode)
            if regular:
                _stop_reading_ahead(descriptor)
            yield descriptor if regular else None
        finally:
            os.close(descriptor)

    def _create(self, record: Record, start: int, data: bytes | memoryview, sums: bytes, direct: bool) -> int:
        """Under another name until it is whole, so that a crash leaves nothing that looks damaged."""
        path, folder = self.path(record, start // SEGMENT), f"{self.objects}/{record.version_id[:2]}"
        draft = f"{folder}/{record.version_id}.new"
        self._store.make_folder(folder)
        set_aside(path, stat.S_ISREG)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
        descriptor = os.open(draft, _FLAGS | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            self._store.share(descriptor, 0o600)
            _stop_reading_ahead(descriptor)
            _write_all(descriptor, record.header(), 0)
            os.ftruncate(descriptor, segment.length(record.size, start // SEGMENT))
            allocated = _write_pages(descriptor, start // PAGE, data, sums, direct)
            os.rename(draft, path)
            return allocated
        except OSError:
            with contextlib.suppress(OSError):  # The disk may be short of room.
                os.unlink(draft)
                os.rmdir(folder)
            raise
        finally:
            os.close(descriptor)

    def write(
        self, record: Record, start: int, data: bytes | memoryview, sums: bytes, expected: bool, direct: bool = False
    ) -> SegmentChange:
        """Store whole pages of one segment. `expected` says that its file should exist already."""
        with self._open(record, start // SEGMENT) as descriptor:
            if descriptor is not None:
                self._restore_layout(descriptor, record, start // SEGMENT, change := SegmentChange())
                change.allocated = _write_pages(descriptor, start // PAGE, data, sums, direct)
                return change
        return SegmentChange(self._create(record, start, data, sums, direct), expected, unknown_loss=expected)

    def after_error(self, error: OSError, record: Record, number: int) -> SegmentChange:
        """What a failed operation left, which may be more than before. Raises `error` if that cannot be found out."""
        try:
            return SegmentChange(os.lstat(self.path(record, number)).st_blocks * 512 + NAME_COST, error=error)
        except OSError:
            raise error from None

    def _restore_layout(self, descriptor: int, record: Record, number: int, change: SegmentChange) -> None:
        """Give a file its proper header and length back."""
        length, proper = os.fstat(descriptor).st_size, segment.length(record.size, number)
        stored = segment.parse_header(os.pread(descriptor, TABLE_AT, 0))
        if stored is None or record.version_id.encode() not in stored[:_ID_WITHIN]:
            change.damaged = change.unknown_loss = True
            _write_all(descriptor, record.header(), 0)
        if length != proper:
            change.damaged = True
            change.unknown_loss |= length < DATA_AT
            os.ftruncate(descriptor, proper)
            first = number * PAGES + max(length - DATA_AT, 0) // PAGE
            if length < proper:
                table = os.pread(descriptor, DATA_AT - segment.table_offset(first), segment.table_offset(first))
                change.lost += runs(table, first, record.size)
                _write_all(descriptor, bytes(len(table)), segment.table_offset(first))

    def inspect(self, record: Record, start: int, end: int, expected: bool) -> SegmentChange:
        """Check the pages of a span within one segment, and drop those that do not match their sums."""
        number, change, seed = start // SEGMENT, SegmentChange(), segment.seed(record.version_id)
        with self._open(record, number) as descriptor:
            if descriptor is None:
                return SegmentChange(damaged=expected, unknown_loss=expected)
            self._restore_layout(descriptor, record, number, change)
            for first, last in self._claimed(descriptor, record, start, end):
                page, count = first // PAGE, -((first - last) // PAGE)
                table = os.pread(descriptor, count * 8, segment.table_offset(page))
                found = segment.sums(os.pread(descriptor, last - first, segment.data_offset(page)), seed + page)
                for at in range(0, len(table) if found != table else 0, 8):
                    if found[at : at + 8] != table[at : at + 8]:
                        bad = page + at // 8
                        _write_all(descriptor, bytes(8), segment.table_offset(bad))
                        change.damaged = True
                        change.lost.append((bad * PAGE, min(bad * PAGE + PAGE, record.size)))
            change.allocated = _allocated(descriptor)
        return change

    def _claimed(self, descriptor: int, record: Record, start: int, end: int, but: int = 0) -> list[Span]:
        page = start // PAGE
        table = os.pread(descriptor, (-(-end // PAGE) - page) * 8, segment.table_offset(page))
        if but := but >> page % PAGES:
            table = b"".join(bytes(8) if but >> n & 1 else table[n * 8 : n * 8 + 8] for n in range(len(table) // 8))
        return runs(table, page, record.size)

    def rewrite_header(self, record: Record, number: int, _expected: bool) -> SegmentChange:
        with self._open(record, number) as descriptor:
            if descriptor is None:
                return SegmentChange()
            _write_all(descriptor, record.header(), 0)
            return SegmentChange(_allocated(descriptor))

    def claimed(self, record: Record, start: int, end: int) -> list[Span]:
        """The pages of a span within one segment that have sums. Safe on any thread."""
        with self._open(record, start // SEGMENT) as descriptor:
            if descriptor is None or os.fstat(descriptor).st_size != segment.length(record.size, start // SEGMENT):
                return []
            return self._claimed(descriptor, record, start, end)

    def evict(self, record: Record, start: int, end: int, most: int, keep: int) -> SegmentChange:
        """Free up to about `most` bytes of a span within one segment, from its end, but not the set of pages `keep`."""
        number = start // SEGMENT
        with self._open(record, number) as descriptor:
            if descriptor is not None and (
                (punched := self._punch(descriptor, record, start, end, most, keep)) or keep
            ):
                whole = number * SEGMENT, number * SEGMENT + SEGMENT
                only_kept = bool(keep) and not (punched and self._claimed(descriptor, record, *whole, keep))
                return SegmentChange(_allocated(descriptor), only_kept=only_kept)
        self.remove(record, number)
        return SegmentChange()

    def _punch(self, descriptor: int, record: Record, start: int, end: int, most: int, keep: int) -> bool:
        """False if the whole file should go instead: nothing would be left, or holes cannot be made here."""
        whole = end - start >= SEGMENT and most >= _allocated(descriptor) and not keep
        if _fallocate is None or not record.size or whole:
            return False
        claimed = self._claimed(descriptor, record, start, end, keep)
        if not claimed and end - start >= SEGMENT:
            return False
        for first, last in reversed(claimed):
            count = min(-((first - last) // PAGE), -(-most // PAGE))
            page = -(-last // PAGE) - count
            try:
                _write_all(descriptor, bytes(count * 8), segment.table_offset(page))
            except OSError:
                return False
            if _fallocate(
                descriptor,
                _PUNCH_HOLE,
                ctypes.c_int64(segment.data_offset(page)),
                ctypes.c_int64(count * PAGE),
            ):
                return False
            if (most := most - count * PAGE) <= 0:
                break
        return os.pread(descriptor, DATA_AT - TABLE_AT, TABLE_AT) != bytes(DATA_AT - TABLE_AT)

    def remove(self, record: Record, number: int) -> None:
        path = self.path(record, number)
        with self._open(record, number) as descriptor:
            if descriptor is not None:
                with contextlib.suppress(OSError):  # A client may keep the file open, and with it the space.
                    os.ftruncate(descriptor, 0)
                os.unlink(path)
        with contextlib.suppress(OSError):  # It may hold other files.
            os.rmdir(os.path.dirname(path))

    def records(self, versions: Mapping[str, Iterable[int]]) -> dict[str, Record | None]:
        return {version_id: self.record(version_id, numbers) for version_id, numbers in versions.items()}

    def record(self, version_id: str, numbers: Iterable[int]) -> Record | None:
        """The record in the first sound header of these segments. Safe on any thread."""
        for number in numbers:
            with contextlib.suppress(OSError):
                file = segment.Descriptor(segment.path(self.objects, version_id, number), version_id)
                record = Record.decode(segment.parse_header(os.pread(file.number, TABLE_AT, 0)))
                if record is not None and record.version_id == version_id:
                    return record
        return None
