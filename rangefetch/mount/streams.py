"""Telling readers that read through a file from random ones, and what to fetch ahead of them. No I/O.

A reader's requests are spread over the servers. So every file has a milestone at each multiple of `GAP`, and the
servers report only the reads that pass one. A random reader passes few, and never several in a row.

What is fetched ahead may go into the kernel's cache, where the reader gets it unseen. So the first page of each window
is left out as a mark. The reader's request for that page shows how far it has come.
"""

import mmap
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from rangefetch.mount.tree import WEIGHTS
from rangefetch.ranges import PAGE, Span

MIB = 1024 * 1024

GAP = 9 * max(PAGE, mmap.PAGESIZE)
"""An odd number of pages, so that ranks that take turns at a file do not pass milestones in a row."""
MOST_AHEAD = 512 * MIB
"""For all streams together."""

_IN_A_ROW = 4  # That is longer than the slices that loaders take at random.
_RUNS = 4  # For each thread and file.
_LARGEST_WINDOW, _FARTHEST, _HEAD_START = 8 * MIB, 48 * MIB, 16 * MIB
_LEAP = MIB  # A reader that copies its slices backwards begins each one this far ahead.
_MOST_STREAMS = 64  # In one file.
_MOST_TRUST = 8
_WEIGHTS_BEGUN = 4 * MIB  # More than a header.
_IDLE = 3.0


class Read(NamedTuple):
    inode: int
    thread: int
    offset: int
    end: int


@dataclass(slots=True, eq=False)
class _Stream:
    start: int
    end: int
    """What its reader has come through."""
    ahead: int
    head_start: int
    seen_at: float = 0.0
    marks: list[int] = field(default_factory=list)

    def is_passed_by(self, read: Read) -> bool:
        return read.offset - 2 * GAP < self.end < read.end or any(read.offset <= at < read.end for at in self.marks)


@dataclass(slots=True)
class _File:
    streams: list[_Stream] = field(default_factory=list)
    begun: int = 0
    covered: int = 0
    """The bytes that its streams have come through."""
    seen_at: float = 0.0


class Streams:
    def __init__(self) -> None:
        self._runs = LRUCache[tuple[int, int], list[range]](4096)
        """By inode and thread, the milestones that have been passed in a row. The latest run is last."""
        self._files = LRUCache[int, _File](1024)
        self._active: dict[_Stream, None] = {}
        """The latest is last."""
        self._trust = Counter[int]()
        """By kind, how many more streams get a head start, because earlier ones have read through their files."""

    def follow(self, read: Read, size: int, kind: int, now: float) -> list[Span]:
        """Note a read of a file of this size and kind, and return the windows to fetch now."""
        file = self._files.get(read.inode)
        for stream in file.streams if file else ():
            if stream.is_passed_by(read):
                return self._advance(file, stream, read.end, size, kind, now)  # type: ignore[arg-type]
        for stream in file.streams if file else ():
            if now - stream.seen_at < _IDLE and stream.end - _LARGEST_WINDOW <= read.offset < stream.ahead:
                return []  # Its reader has overtaken the advice, or copies a slice backwards.
        if len(run := self._extend_run(read)) < _IN_A_ROW:
            return []
        self._runs[read.inode, read.thread].pop()
        file, start, end = self._files.setdefault(read.inode, _File()), run[0] * GAP, max(run[-1] * GAP + 1, read.end)
        for stream in file.streams:
            if stream.end <= start < stream.ahead + _LEAP:
                return self._advance(file, stream, end, size, kind, now)
        if now - file.seen_at > _IDLE:
            file.begun = file.covered = 0
        is_trusted = start <= _IN_A_ROW * GAP and self._trust[kind] > 0
        self._trust[kind] -= is_trusted
        stream = _Stream(start, start, 0, _HEAD_START * is_trusted)
        file.streams, file.begun = [*file.streams[1 - _MOST_STREAMS :], stream], file.begun + 1
        return self._advance(file, stream, end, size, kind, now)

    def wants_all(self, inode: int, size: int, kind: int, now: float) -> bool:
        """Whether a file is being read through in some other order than its own, as weights are tensor by tensor."""
        if (file := self._files.get(inode)) is None or now - file.seen_at > _IDLE:
            return False
        return file.covered >= _WEIGHTS_BEGUN if kind == WEIGHTS else file.begun > 2 and 4 * file.covered >= size

    def _extend_run(self, read: Read) -> range:
        passed, runs = range(-(-read.offset // GAP), -(-read.end // GAP)), self._runs.setdefault(read[:2], [])
        for run in [run for run in runs if run.start <= passed.stop and passed.start <= run.stop]:
            runs.remove(run)
            passed = range(min(run.start, passed.start), max(run.stop, passed.stop))
        runs[:] = [*runs[1 - _RUNS :], passed]
        return passed

    def _advance(self, file: _File, stream: _Stream, end: int, size: int, kind: int, now: float) -> list[Span]:
        if stream.end - stream.start < size // 2 <= end - stream.start:
            self._trust[kind] = min(self._trust[kind] + 2, _MOST_TRUST)
        file.covered += max(end - stream.end, 0)
        stream.end, stream.seen_at, file.seen_at = max(stream.end, end), now, now
        stream.marks = [mark for mark in stream.marks if mark >= stream.end]
        self._active.pop(stream, None)
        while self._active and now - (oldest := next(iter(self._active))).seen_at > _IDLE:
            del self._active[oldest]
        self._active[stream] = None
        reach = min(stream.end - stream.start + stream.head_start, _FARTHEST, MOST_AHEAD // len(self._active))
        length, windows = max(min(reach // 2, _LARGEST_WINDOW) // GAP, 2) * GAP, []
        while (start := max(stream.ahead, stream.end + -stream.end % GAP)) < min(stream.end + reach, size):
            stream.ahead = min(start + length, size)
            stream.marks.append(start)
            windows.append((start, stream.ahead))
        if stream.ahead == size:
            del self._active[stream]
        return windows
