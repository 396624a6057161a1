"""Reading cached pages straight from the segment files, and telling the daemon about it afterwards.

Each page has a sum, and one that does not match it is a miss. So a read needs no lock, and no call to the daemon.
"""

import atexit
import errno
import fcntl
import os
import resource
import sys
import threading
import time
import weakref
from collections import deque
from functools import partial

from xxhash import xxh3_64_intdigest

from rangefetch.client import disk
from rangefetch.client.channel import Channel
from rangefetch.errors import Error
from rangefetch.protocol import routes, segment
from rangefetch.protocol.segment import DATA_AT, PAGES, TABLE_AT, Descriptor
from rangefetch.ranges import PAGE, SEGMENT

_FEW_OPEN, _MOST_OPEN = 128, 16384
_SELECT_LIMIT = 1024
_REPORT_EVERY = 0.25
_REPORT_TIMEOUT = 1.0
_NO_TABLE = memoryview(bytes(8 * PAGES)).cast("Q")
_LOOKUPS_PER_TABLE_READ = 32
_VAIN_TRIPS = 16
_MOST_UNREPORTED_BYTES = 512 * 1024
_SEGMENTS_PER_REPORT = 512  # Hits in more segments than this are reported less often.
_MOST_TURNS_UNREPORTED = 15
_IDLE_REPORTS = 8


class _OpenSegment(Descriptor):
    """A busy file's table of sums is copied to memory. If a copied entry does not match, `entry` reads the file's."""

    __slots__ = ("lookups", "table")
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


class DirectReader:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._reports = Channel(channel.path, timeout=_REPORT_TIMEOUT)
        self._nowait = disk.NOWAIT
        self._remote: bool | None = None
        """Whether the cache is on a network or FUSE file system, once that is known."""
        self.reset()
        _all.add(self)

    def reset(self) -> None:
        self._open: dict[tuple[str, int], _OpenSegment] = {}
        self._surplus = ("", 0)
        """The one file that is open beyond the bounds, until the next takes its place."""
        self._hits: dict[tuple[str, int], int] = {}
        self._latest: deque[tuple[str, int, int]] = deque(maxlen=256)
        self._reporting = threading.Lock()
        self._flushing = threading.Lock()
        self._threads = disk.DiskThreads()
        self._vain_trips = 0
        self._report_from = 0.0
        self._finalized = False
        self._highest = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        """All clients together leave the program half of its descriptors."""

    def read(
        self, version_id: str, offset: int, length: int, may_wait: bool = False, at_once: bool = False
    ) -> bytes | None:
        """The bytes, if all their pages are cached and sound, and the disk answers. The span must lie in the object.

        With `at_once`, they must be in memory.
        """
        page, skip = offset // PAGE, offset % PAGE
        key, slot = (version_id, page // PAGES), page % PAGES
        count = 1 if skip + length <= PAGE else (skip + length + PAGE - 1) // PAGE
        if slot + count > PAGES:
            border = (key[1] + 1) * SEGMENT
            head = self.read(version_id, offset, border - offset, at_once=at_once)
            tail = head and self.read(version_id, border, offset + length - border, at_once=at_once)
            return head + tail if head and tail else None
        flags = 0 if may_wait else self._nowait
        try:
            file = self._open.get(key) or self._open_file(key, may_wait)
            if count == 1:
                data = disk.read(file.number, PAGE, DATA_AT + PAGE * slot, flags)
                found = xxh3_64_intdigest(data, file.seed + page) or 1
                sound = found == file.table[slot] or found == file.entry(slot, flags)
                partly = len(data) < PAGE
            else:
                table = disk.read(file.number, 8 * count, TABLE_AT + 8 * slot, flags)
                sound = segment.present(table) == count
                data = disk.read(file.number, PAGE * count, DATA_AT + PAGE * slot, flags) if sound else b""
                partly = len(data) < PAGE * count if sound else len(table) < 8 * count
                sound = sound and segment.sums(data, file.seed + page) == table
        except OSError as error:
            if not error.errno:  # Raised by a signal handler.
                raise
            if error.errno in disk.UNSUPPORTED and flags and self._remote is False:
                self._nowait = 0  # Such as tmpfs. A thread for each read would cost ten times the read.
            sound, partly = False, isinstance(error, BlockingIOError) or error.errno in disk.UNSUPPORTED
        if not sound:
            if partly and not may_wait:
                return None if at_once else self._read_on_thread(version_id, offset, length)
            self._open.pop(key, None)  # The daemon may be about to replace the file.
            return None
        hits = self._hits
        hits[key] = hits.get(key, 0) + length
        self._latest.append((version_id, offset, offset + length))
        return data if len(data) == length else data[skip : skip + length]

    def _read_on_thread(self, version_id: str, offset: int, length: int) -> bytes | None:
        """While reads keep missing, most skip this. The daemon serves whatever is cached after all."""
        self._vain_trips += 1
        if self._vain_trips > _VAIN_TRIPS and self._vain_trips % _VAIN_TRIPS:
            return None
        if data := self._threads.call(partial(self.read, version_id, offset, length, True)):
            self._vain_trips = 0
        return data

    def _open_file(self, key: tuple[str, int], may_wait: bool) -> _OpenSegment:
        hello = self._channel.hello
        if not hello or hello["format"] != segment.FORMAT:
            raise FileNotFoundError(errno.ENOENT, "no cache that this client can read")
        if self._remote is not False and not may_wait:
            raise BlockingIOError(errno.EAGAIN, "any call to this disk may wait")
        if self._remote is None:
            self._remote = disk.is_remote(hello["objects"][0])
        file = _OpenSegment(segment.path(hello["objects"][0], *key), key[0], None if may_wait else disk.open_now)
        count = len(self._open)
        file.table, file.lookups = _NO_TABLE, count < _FEW_OPEN
        if count >= _FEW_OPEN and not (
            count < _MOST_OPEN and self._highest > _SELECT_LIMIT and file.move_up(self._highest)
        ):
            self._open.pop(self._surplus, None)
            self._surplus = key
        self._open[key] = file
        if not self._reporting.locked() and self._reporting.acquire(blocking=False):
            self._start_reporting()
        return file

    def _start_reporting(self) -> None:
        try:
            threading.Thread(target=self._report, args=(self._reporting,), name="rangefetch-hits", daemon=True).start()
        except RuntimeError:  # The interpreter is shutting down, or out of threads.
            self._reporting.release()
        if not self._finalized and (util := sys.modules.get("multiprocessing.util")):
            util.Finalize(None, _flush_all, exitpriority=0)  # Its workers do not run `atexit`.
            self._finalized = True

    def _report(self, running: threading.Lock) -> None:
        """The reporting thread, which ends when the client has stopped reading."""
        try:
            idle = unreported = 0
            while True:
                time.sleep(_REPORT_EVERY)
                idle = 0 if self._latest else idle + 1
                due = idle > 0 or unreported >= min(len(self._hits) // _SEGMENTS_PER_REPORT, _MOST_TURNS_UNREPORTED)
                unreported = 0 if due else unreported + 1
                self.flush(segments=due)
                # A file that somebody has deleted takes space for as long as it is open, so all are closed in turn.
                opened = list(self._open)
                for key in opened[: max(len(opened) // 64, 16) if idle < _IDLE_REPORTS else None]:
                    self._open.pop(key, None)
                if not opened:
                    return self.flush()
        finally:
            running.release()
            if self._open and running.acquire(blocking=False):  # A file was opened just as this thread was leaving.
                self._start_reporting()

    def catch_up(self) -> None:
        """Call it before a miss. That may cause an eviction, to which pages with unreported hits look unused."""
        if sum(self._hits.copy().values()) >= _MOST_UNREPORTED_BYTES:
            self.flush()

    def flush(self, *, segments: bool = True) -> None:
        """The latest reads tell a plan where its reader is. The hits in each segment guide eviction."""
        with self._flushing:
            hits, self._hits = (self._hits, {}) if segments else ({}, self._hits)
            latest, self._latest = self._latest, deque(maxlen=256)
            if not (hits or latest) or time.monotonic() < self._report_from:
                return
            counts, began = [(*key, count) for key, count in hits.copy().items()], time.monotonic()
            try:
                self._reports.call("POST", routes.HITS, {"segments": counts, "latest": list(latest.copy())})
            except Error:  # A daemon that is away loses only statistics. One that is frozen must not hold up an exit.
                self._report_from = time.monotonic() + min(time.monotonic() - began, _REPORT_TIMEOUT)

    def close(self) -> None:
        self.flush()
        if self._remote:  # Closing a file waits for its server.
            self._threads.call(self._open.clear)
        else:
            self._open = {}
        self._reports.close()


_all: "weakref.WeakSet[DirectReader]" = weakref.WeakSet()


def _flush_all() -> None:
    for direct in list(_all):
        direct.flush()


def _after_fork() -> None:
    for direct in list(_all):
        direct.reset()


atexit.register(_flush_all)
os.register_at_fork(after_in_child=_after_fork)
