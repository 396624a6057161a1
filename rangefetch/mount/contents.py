"""The bytes of a mount's files: from the cache at once, or else by way of a thread."""

import mmap
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import NamedTuple

from rangefetch.client.client import Client, ObjectVersion
from rangefetch.mount.streams import MOST_AHEAD, Streams
from rangefetch.ranges import PAGE, page_ceil

_MOST_PAGES = 1024  # One for each reader that is between two faults is enough.


class _Window(NamedTuple):
    inode: int
    start: int
    end: int
    data: Future[bytes]

    def slice(self, start: int, end: int) -> memoryview:
        return memoryview(self.data.result())[start - self.start : end - self.start]


class Contents:
    def __init__(self, client: Client, threads: Executor, advise: Callable[[int, int, int], None]) -> None:
        """`advise(inode, start, end)` asks the kernel to read a span."""
        self._client = client
        self._threads = threads
        self._advise = advise
        self._pages: dict[tuple[int, int], bytes] = {}
        """The latest single pages of the cache, each of which the kernel asks for in four parts."""
        self._streams = Streams()
        self._windows: list[_Window] = []
        """Those that were not cached. They are kept here, since a full cache may not take them."""

    def read_now(self, inode: int, version: ObjectVersion, offset: int, end: int) -> bytes | memoryview | None:
        if (window := self._window_with(inode, offset, end)) and window.data.done() and not window.data.exception():
            return window.slice(offset, end)  # The daemon has counted these bytes as read.
        start = offset - offset % PAGE
        if end - start > PAGE:
            return self._client.read_cached(version, offset, end - offset)
        if (page := self._pages.get((inode, start))) is None:
            if (page := self._client.read_cached(version, start, min(PAGE, version.size - start))) is None:
                return None
            self._keep(inode, start, page)
        return memoryview(page)[offset - start : end - start]

    def _window_with(self, inode: int, offset: int, end: int) -> _Window | None:
        for window in reversed(self._windows):
            if window.inode == inode and window.start <= offset and end <= window.end:
                return window
        return None

    def _keep(self, inode: int, start: int, page: bytes) -> None:
        if len(self._pages) >= _MOST_PAGES:
            self._pages = {}
        self._pages[inode, start] = page

    def read(self, inode: int, version: ObjectVersion, offset: int, end: int) -> bytes | memoryview:
        """It waits as long as the client does."""
        if (window := self._window_with(inode, offset, end)) and not window.data.exception():
            return window.slice(offset, end)
        start = offset - offset % PAGE
        data = self._client.read_version(version, start, min(page_ceil(end), version.size) - start)
        if len(data) <= PAGE:
            self._keep(inode, start, data)
        return memoryview(data)[offset - start : end - start]

    def note_read(self, inode: int, version: ObjectVersion, offset: int, length: int) -> None:
        """Fetch ahead, if this read continues others."""
        for start, end in self._streams.follow(inode, offset, offset + length, version.size, time.monotonic()):
            if all(self._client.read_cached(version, at, 1) for at in (start, end - 1)):
                self._advise(inode, start + mmap.PAGESIZE, end)
            else:
                self._fetch(inode, version, start, end)

    def _fetch(self, inode: int, version: ObjectVersion, start: int, end: int) -> None:
        windows = list(self._windows)  # Other threads are going through the old list.
        while sum(one.end - one.start for one in windows) + end - start > MOST_AHEAD:
            if (oldest := next((one for one in windows if one.data.done()), None)) is None:
                return
            windows.remove(oldest)

        def fetch() -> bytes:
            data = self._client.read_version(version, start, end - start)
            self._advise(inode, start + mmap.PAGESIZE, end)
            return data

        self._windows = [*windows, _Window(inode, start, end, self._threads.submit(fetch))]
