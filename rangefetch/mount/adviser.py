"""The process that reads ahead: it has the daemon fetch windows, and then has the kernel read them in large requests.

A server could deadlock if it touched its own mount, and sees only a part of each reader's requests.
"""

import contextlib
import mmap
import os
import re
import socket
import struct
import time
from collections.abc import Iterator
from functools import partial

from rangefetch.client.client import ObjectVersion
from rangefetch.mount import wire
from rangefetch.mount.client import MountClient
from rangefetch.mount.inodes import Inodes
from rangefetch.mount.streams import Read, Streams
from rangefetch.mount.threads import Threads
from rangefetch.mount.tree import Tree
from rangefetch.protocol import routes

OPEN_FLAGS = os.O_SYNC | os.O_NONBLOCK
"""By these a server knows the adviser's files, since they mean nothing to a reader."""

_REPORT = struct.Struct("=QIQQ?")
_THREADS = 96
_LANES = 8  # How many parts of a whole file are fetched at once.
_PART = routes.MAX_AHEAD // 2
_WANTED_FOR = 3.0


def report(link: socket.socket, read: Read, is_direct: bool) -> None:
    """A server's side. A report that finds no room is dropped."""
    with contextlib.suppress(OSError):
        link.send(_REPORT.pack(*read, is_direct), socket.MSG_DONTWAIT)


def advice(start: int, end: int, release: str, page: int = mmap.PAGESIZE) -> Iterator[tuple[int, int]]:
    """The offsets and lengths of the calls that make this kernel read a span.

    It cuts each to the larger of the file's readahead, which is one page, and the mount's usual request. That is
    128 KiB or more since Linux 5.10, and nothing before. Advice on pages that are under way does no harm.
    """
    step = page if tuple(map(int, re.findall(r"\d+", release)[:2])) < (5, 10) else max(128 * 1024, page)
    for offset in range(start, end, step):
        yield offset, min(step if (offset - start) % wire.MAX_READ else wire.MAX_READ, end - offset)


class Adviser:
    def __init__(self, folder: str, tree: Tree, inodes: Inodes, client: MountClient) -> None:
        self._folder, self._tree, self._inodes, self._client = folder, tree, inodes, client
        self._streams, self._threads = Streams(), Threads(_THREADS)
        self._wanted_at: dict[int, float] = {}
        """The inodes that are being fetched whole, and when each was last read."""

    def run(self, link: socket.socket) -> None:
        while message := link.recv(_REPORT.size):
            *facts, is_direct = _REPORT.unpack(message)
            read, now = Read(*facts), time.monotonic()
            file, version = self._inodes.version(read.inode)
            for window in self._streams.follow(read, version.size, kind := self._tree.kinds[file], now):
                self._threads.submit(partial(self._read_ahead, file, version, *window, is_direct))
            if self._streams.wants_all(read.inode, version.size, kind, now):
                self._fetch_all(read.inode, version, now)

    def _fetch(self, version: ObjectVersion, start: int, end: int) -> bool:
        """False if the span is not cached afterwards. A failure is for the reader to meet."""
        with contextlib.suppress(OSError):
            return self._client.ensure_cached(version, start, end)
        return False

    def _read_ahead(self, file: int, version: ObjectVersion, start: int, end: int, is_direct: bool) -> None:
        self._fetch(version, start, end)
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            if not is_direct:
                descriptor = os.open(os.path.join(self._folder, self._tree.file(file).path), OPEN_FLAGS)
                cleanup.callback(os.close, descriptor)
                for offset, length in advice(start + mmap.PAGESIZE, end, os.uname().release):
                    os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_WILLNEED)

    def _fetch_all(self, inode: int, version: ObjectVersion, now: float) -> None:
        """Into the daemon's cache, while that takes it and the reader goes on."""
        was_wanted = now - self._wanted_at.get(inode, -_WANTED_FOR) < _WANTED_FOR
        self._wanted_at = {one: at for one, at in self._wanted_at.items() if now - at < _WANTED_FOR} | {inode: now}
        starts = iter(range(0, version.size, _PART))

        def lane() -> None:
            for start in starts:
                is_wanted = time.monotonic() - self._wanted_at.get(inode, -_WANTED_FOR) < _WANTED_FOR
                if not (is_wanted and self._fetch(version, start, min(start + _PART, version.size))):
                    return

        for _ in range(0 if was_wanted else _LANES):
            self._threads.submit(lane)
