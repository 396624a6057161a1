"""Telling sequential readers from random ones, and what to fetch ahead of them. No I/O.

What is fetched ahead goes into the kernel's cache, where the reader gets it unseen. So the first page of each window is
left out as a mark. The reader's request for that page shows how far it has come.
"""

from dataclasses import dataclass, field

from rangefetch.ranges import PAGE, Span, page_ceil

MOST_AHEAD = 192 * 1024 * 1024
"""For all streams together."""

_SEQUENTIAL_AFTER = 512 * 1024  # Longer than the slices that loaders take at random.
_DENSE = 0.75  # Of its span, a run must have read this much. Ranks that take turns at a file do not.
_SLACK = 64 * 1024  # The page faults of one copy need not ascend.
_SMALLEST_WINDOW, _LARGEST_WINDOW = 256 * 1024, 8 * 1024 * 1024
_WINDOWS_AHEAD = 3
_MOST_STREAMS = MOST_AHEAD // (_WINDOWS_AHEAD + 1) // _SMALLEST_WINDOW
_MOST_RUNS = 8192
_IDLE = 10.0  # After this long, a stream no longer makes the others' windows smaller.


@dataclass(slots=True)
class _Run:
    start: int
    end: int
    read: int = 0


@dataclass(slots=True, eq=False)
class _Stream:
    inode: int
    start: int
    end: int
    """What its reader has come through."""
    ahead: int
    seen_at: float = 0.0
    marks: list[int] = field(default_factory=list)


class Streams:
    def __init__(self) -> None:
        self._runs: dict[tuple[int, int], _Run] = {}
        """Reads that may become streams, by inode and roughly where their latest read ended. The latest is last."""
        self._streams: list[_Stream] = []
        """The latest is last."""
        self._marks: dict[tuple[int, int], _Stream] = {}

    def follow(self, inode: int, offset: int, end: int, size: int, now: float) -> list[Span]:
        """Note a read of a file of this size, and return the windows to fetch now."""
        if self._marks:
            for page in range(page_ceil(offset), end, PAGE):
                if stream := self._marks.get((inode, page)):
                    return self._advance(stream, end, size, now)
        run = self._extend_run(inode, offset, end)
        if run.end - run.start < _SEQUENTIAL_AFTER + end - offset:
            return []
        del self._runs[inode, end // _SLACK]
        overtook = any(one.inode == inode and one.end - _SLACK <= offset < one.ahead for one in self._streams)
        if overtook or run.read < _DENSE * (run.end - run.start):
            return []
        return self._advance(_Stream(inode, run.start, run.end, page_ceil(run.end)), run.end, size, now)

    def _extend_run(self, inode: int, offset: int, end: int) -> _Run:
        runs, place = self._runs, offset // _SLACK
        run = runs.pop((inode, place), None) or runs.pop((inode, place - 1), None) or runs.pop((inode, place + 1), None)
        if run is None:
            run = _Run(offset, end)
            if len(runs) >= _MOST_RUNS:
                runs = self._runs = dict(list(runs.items())[_MOST_RUNS // 2 :])
        run.read += end - offset
        run.start, run.end = min(run.start, offset), max(run.end, end)  # memcpy may copy a slice backwards.
        runs[inode, end // _SLACK] = run
        return run

    def _advance(self, stream: _Stream, end: int, size: int, now: float) -> list[Span]:
        self._forget(stream)
        stream.end, stream.seen_at = max(stream.end, end), now
        stream.marks = [mark for mark in stream.marks if mark >= stream.end]
        active = 1 + sum(now - one.seen_at < _IDLE for one in self._streams)
        length = min((stream.end - stream.start) // 2, _LARGEST_WINDOW, MOST_AHEAD // (_WINDOWS_AHEAD + 1) // active)
        windows = []
        while len(stream.marks) < _WINDOWS_AHEAD and (start := page_ceil(max(stream.ahead, stream.end))) < size:
            stream.ahead = min(start + page_ceil(length), size)
            stream.marks.append(start)
            windows.append((start, stream.ahead))
        for other in list(self._streams):
            met = other.inode == stream.inode and other.end < stream.ahead and stream.end < other.ahead
            if met or len(self._streams) >= _MOST_STREAMS:
                self._forget(other)
        self._streams.append(stream)
        self._marks |= {(stream.inode, mark): stream for mark in stream.marks}
        return windows

    def _forget(self, stream: _Stream) -> None:
        if stream in self._streams:
            self._streams.remove(stream)
        for mark in stream.marks:
            self._marks.pop((stream.inode, mark), None)
