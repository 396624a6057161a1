"""Reading cached pages straight from the segment files, and telling the daemon about it afterwards.

Each page has a sum, and one that does not match it is a miss. So a read needs no lock, and no call to the daemon.
"""

import atexit
import os
import sys
import threading
import time
import weakref
from collections import deque
from functools import partial
from typing import Any

from rangefetch.address_space import try_thread
from rangefetch.client import disk
from rangefetch.client.channel import Channel
from rangefetch.client.disk import Disk
from rangefetch.client.segments import Key, OpenSegment, OpenSegments
from rangefetch.errors import Error
from rangefetch.protocol import routes, segment
from rangefetch.protocol.segment import PAGES
from rangefetch.ranges import PAGE, SEGMENT

_STEP = 512 * 1024  # So much is still in the processor's cache when it is summed.
_FEW_PAGES = 3 * PAGE  # Less is copied sooner than it is read in place.
_REPORT_EVERY = 0.25
_REPORT_TIMEOUT = 1.0
_MOST_UNREPORTED_BYTES = 512 * 1024
_SEGMENTS_PER_REPORT = 512  # Hits in more segments than this are reported less often.
_MOST_TURNS_UNREPORTED = 15
_IDLE_REPORTS = 8


class DirectReader:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._reports = Channel(channel.path, timeout=_REPORT_TIMEOUT)
        self.reset()
        _all.add(self)

    def reset(self) -> None:
        self._segments = OpenSegments()
        self._open = self._segments.files
        self._hits: dict[Key, int] = {}
        self._latest: deque[tuple[str, int, int]] = deque(maxlen=256)
        self._reporting = threading.Lock()
        self._flushing = threading.Lock()
        self._report_from = 0.0
        self._finalized = False

    def read(self, version_id: str, offset: int, length: int, at_once: bool = False) -> bytes | None:
        """The bytes, if all their pages are cached and sound, and the disk answers. The span must lie in the object.

        With `at_once`, they must be in memory.
        """
        if (room := SEGMENT - offset % SEGMENT) < length:
            head = self.read(version_id, offset, room, at_once)
            tail = head and self.read(version_id, offset + room, length - room, at_once)
            return head + tail if head and tail else None
        found = self._read(version_id, offset, length)
        if type(found) is bytes:
            return found
        return None if at_once else self._wait(found, version_id, offset, length)

    def read_into(self, version_id: str, offset: int, view: memoryview, at_once: bool = False) -> int:
        """How many bytes of `view`, from its start on, are filled and sound. The rest may hold anything."""
        done = 0
        while part := view[done : done + _STEP - (offset + done) % _STEP]:
            found = self._read(version_id, offset + done, len(part), part)
            if type(found) is list:  # A thread never gets the caller's memory: it might write there long afterwards.
                found = None if at_once else self._wait(found, version_id, offset + done, len(part))
            if found is None:
                break
            if found is not part:
                part[:] = found
            done += len(part)
        return done

    def _read(
        self, version_id: str, offset: int, length: int, into: memoryview | None = None, waits_for: Disk | None = None
    ) -> Any:
        """A span of one segment: its bytes, or `into` with them, or else a list of the disks that are worth a wait."""
        page, skip = offset // PAGE, offset % PAGE
        key = version_id, page // PAGES
        file = self._open.get(key) or self._open_file(key, waits_for)
        if isinstance(file, list):
            return file
        flags, unsure = 0 if waits_for else file.disk.nowait, False
        data: bytes | memoryview | None
        try:
            if skip + length <= PAGE:
                data = file.page(page, flags)
            elif into is None or length < _FEW_PAGES:
                data = file.pages(page, (skip + length + PAGE - 1) // PAGE, flags)
            else:
                data = file.fill(into, page, skip, (skip + length + PAGE - 1) // PAGE, flags)
        except OSError as error:
            if not error.errno:  # Raised by a signal handler.
                raise
            if error.errno in disk.UNSUPPORTED and flags and file.disk.remote is False:
                file.disk.nowait = 0  # Such as tmpfs. A thread for each read would cost ten times the read.
            data, unsure = None, isinstance(error, BlockingIOError) or error.errno in disk.UNSUPPORTED
        if data is None:
            if unsure and not waits_for:
                return [file.disk]
            self._open.pop(key, None)  # The daemon may be about to replace the file.
            return []
        hits = self._hits
        hits[key] = hits.get(key, 0) + length
        self._latest.append((version_id, offset, offset + length))
        return data if len(data) == length else data[skip : skip + length]

    def _wait(self, disks: list[Disk], version_id: str, offset: int, length: int) -> bytes | None:
        for one in disks:
            if data := one.wait_for(partial(self._read, version_id, offset, length, None, one)):
                return data
        return None

    def _open_file(self, key: Key, waits_for: Disk | None) -> OpenSegment | list[Disk]:
        hello = self.channel.hello
        if not hello or hello["format"] != segment.FORMAT:
            return []
        try:
            file = (
                self._segments.open(key, waits_for, may_wait=True)
                if waits_for
                else self._segments.find(key, hello["objects"])
            )
        except OSError as error:
            if not error.errno:
                raise
            return []
        if self._open and not self._reporting.locked() and self._reporting.acquire(blocking=False):
            self._start_reporting()
        return file

    def _start_reporting(self) -> None:
        if not try_thread(partial(self._report, self._reporting), "rangefetch-hits"):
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
        self._segments.close()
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
