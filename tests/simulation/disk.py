"""A disk whose size, speed and failures a test sets. Its files are real, and its calls run on the loop, in order."""

import asyncio
import contextlib
import errno
import os
from collections import deque
from unittest import mock

from rangefetch.cache.disk import Disk, DiskQueue

_BLOCK = 4096
_WRITES = ("pwrite", "pwritev", "write", "mkdir", "fsync", "ftruncate")
_OTHERS = ("open", "pread", "preadv", "scandir", "listdir", "stat", "lstat", "fstat", "unlink", "replace", "rmdir")


def _failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    names = _WRITES if number == errno.ENOSPC else _WRITES + _OTHERS
    return mock.patch.multiple(os, **dict.fromkeys(names, fail)) if number else contextlib.nullcontext()


class FakeDisk(Disk):
    reads_without_waiting = False

    def __init__(self, clock):
        super().__init__(clock)
        self.free = self.size = 1 << 40
        self.latency = 0.0
        self.queues = []
        self.error = None
        """An errno that system calls fail with: those that write if it is ENOSPC, and else all."""

    def queue(self, threads):
        self.queues.append(_Queue(self))
        return self.queues[-1]

    def forget_calls(self):
        """The process that made them has ended."""
        while self.queues:
            self.queues.pop().ended = True

    def free_at(self, path):
        return self.free

    def space(self, path):
        free = max(self.free_at(path), 0) // _BLOCK
        return os.statvfs_result((_BLOCK, _BLOCK, self.size // _BLOCK, free, free, 0, 0, 0, 0, 255))

    def quota(self, path):
        return None


class _Queue(DiskQueue):
    def __init__(self, disk):
        super().__init__(0, disk._clock)
        self._disk = disk
        self._calls = deque()
        self.ended = False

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
        if self.ended:
            return
        future, function, arguments = self._calls.popleft()
        self._busy_since.clear()
        if not future.cancelled():
            try:
                with _failing(self._disk.error):
                    future.set_result(function(*arguments))
            except Exception as error:
                future.set_exception(error)
        if self._calls:
            self._begin()
