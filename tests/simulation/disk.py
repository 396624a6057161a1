"""A disk whose size, speed and failures a test sets. Its files are real, and its calls run on the loop, in order."""

import asyncio
import os
from collections import deque

from rangefetch.cache.disk import Disk, DiskQueue

_BLOCK = 4096


class FakeDisk(Disk):
    reads_without_waiting = False

    def __init__(self, clock):
        super().__init__(clock)
        self.free = self.size = 1 << 40
        self.latency = 0.0
        self.error = None
        """An errno that every call fails with."""

    def queue(self, threads):
        return _Queue(self)

    def space(self, path):
        free = self.free // _BLOCK
        return os.statvfs_result((_BLOCK, _BLOCK, self.size // _BLOCK, free, free, 0, 0, 0, 0, 255))


class NoWorkers:
    running = busy_for = 0

    def has(self, data):
        return False


class _Queue(DiskQueue):
    def __init__(self, disk):
        super().__init__(0, disk._clock)
        self._disk = disk
        self._calls = deque()

    def run(self, function, *arguments):
        future = asyncio.get_running_loop().create_future()
        self._calls.append((future, function, arguments))
        if len(self._calls) == 1:
            self._begin()
        return future

    def _begin(self):
        loop = asyncio.get_running_loop()
        self._busy_since[0] = self._now()
        if self._disk.latency:
            loop.call_later(self._disk.latency, self._finish)
        else:
            loop.call_soon(self._finish)

    def _finish(self):
        future, function, arguments = self._calls.popleft()
        self._busy_since.clear()
        if not future.cancelled():
            try:
                if self._disk.error:
                    raise OSError(self._disk.error, os.strerror(self._disk.error))
                future.set_result(function(*arguments))
            except Exception as error:
                future.set_exception(error)
        if self._calls:
            self._begin()
