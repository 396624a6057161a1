"""Reading cached pages straight from the segment files, and telling the daemon about it afterwards.

Each page has a sum, and one that does not match it is a miss. So a read needs no lock, and no call to the daemon.
"""

import atexit
import contextlib
import fcntl
import os
import resource
import sys
import threading
import time
import weakref
from collections import deque
from os import pread

from xxhash import xxh3_64_intdigest

from rangefetch.client.channel import Channel
from rangefetch.errors import Error
from rangefetch.protocol import routes, segment
from rangefetch.protocol.segment import DATA_AT, PAGES, TABLE_AT, Descriptor
from rangefetch.ranges import PAGE, SEGMENT

_FEW_OPEN, _MOST_OPEN = 128, 16384
_SELECT_LIMIT = 1024
_REPORT_EVERY = 0.25
_NO_TABLE = memoryview(bytes(8 * PAGES)).cast("Q")
_LOOKUPS_PER_TABLE_READ = 32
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

    def entry(self, slot: int) -> int:
        if self.lookups:
            self.lookups += 1
            if not self.lookups % _LOOKUPS_PER_TABLE_READ:
                self.table = memoryview(pread(self.number, 8 * PAGES, TABLE_AT).ljust(8 * PAGES, b"\0")).cast("Q")
        return int.from_bytes(pread(self.number, 8, TABLE_AT + 8 * slot), "little")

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
        self._reports = Channel(channel.path, wait=False)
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
        self._finalized = False
        self._highest = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        """All clients together leave the program half of its descriptors."""

    def read(self, etag: str, offset: int, length: int) -> bytes | None:
        """The bytes, if all their pages are cached and sound. The span must lie inside the object."""
        page, skip = offset // PAGE, offset % PAGE
        key, slot = (etag, page // PAGES), page % PAGES
        count = 1 if skip + length <= PAGE else (skip + length + PAGE - 1) // PAGE
        if slot + count > PAGES:
            border = (key[1] + 1) * SEGMENT
            head = self.read(etag, offset, border - offset)
            tail = head and self.read(etag, border, offset + length - border)
            return head + tail if head and tail else None
        try:
            file = self._open.get(key) or self._open_file(key)
            if count == 1:
                data = pread(file.number, PAGE, DATA_AT + PAGE * slot)
                found = xxh3_64_intdigest(data, file.seed + page) or 1
                sound = found == file.table[slot] or found == file.entry(slot)
            else:
                table = pread(file.number, 8 * count, TABLE_AT + 8 * slot)
                sound = segment.present(table) == count
                data = pread(file.number, PAGE * count, DATA_AT + PAGE * slot) if sound else b""
                sound = sound and segment.sums(data, file.seed + page) == table
        except OSError as error:
            if not error.errno:  # Raised by a signal handler.
                raise
            sound = False
        if not sound:
            self._open.pop(key, None)  # The daemon may be about to replace the file.
            return None
        hits = self._hits
        hits[key] = hits.get(key, 0) + length
        self._latest.append((etag, offset, offset + length))
        return data if len(data) == length else data[skip : skip + length]

    def _open_file(self, key: tuple[str, int]) -> _OpenSegment:
        hello = self._channel.hello
        if not hello or hello["format"] != segment.FORMAT:
            raise FileNotFoundError(2, "no cache that this client can read")
        file = _OpenSegment(segment.path(hello["objects"], *key), key[0])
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
            if hits or latest:
                with contextlib.suppress(Error):  # A daemon that is away loses only statistics.
                    counts = [(*key, count) for key, count in hits.copy().items()]
                    self._reports.call("POST", routes.HITS, {"segments": counts, "latest": list(latest.copy())})

    def close(self) -> None:
        self.flush()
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
