"""The disk that the cache is given. Every call that may block runs in one of its queues."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from rangefetch.address_space import try_thread
from rangefetch.cache.quota import Quota, reported
from rangefetch.clock import Clock
from rangefetch.tasks import Signal

T = TypeVar("T")

DISK_TIMEOUT = 1.0
"""How long a reader waits for the disk before it does without."""

_IDLE = 10.0


class Disk:
    reads_without_waiting = hasattr(os, "RWF_NOWAIT")
    """Whether pages that are in memory may be read outside the queues."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def queue(self, threads: int) -> "DiskQueue":
        return DiskQueue(threads, self._clock)

    def space(self, path: Path) -> os.statvfs_result:
        """Blocks."""
        return os.statvfs(path)

    def quota(self, path: Path) -> Quota | None:
        """Blocks."""
        return reported(path)


class DiskQueue:
    """Unlike an executor, it says when it is stuck, and its threads never hold up the exit.

    Threads start when they are needed, and end when idle. If not even one can start, calls run on the loop.
    """

    def __init__(self, threads: int, clock: Clock) -> None:
        self._now = clock.now
        self._queue: SimpleQueue[tuple[asyncio.Future[Any], Callable[..., Any], tuple[Any, ...]]] = SimpleQueue()
        self._busy_since: dict[int, float] = {}
        self._most = threads
        self._counting = threading.Lock()
        self._threads = self._unfinished = 0
        self.when_idle: Callable[[], object] = bool
        """A thread calls this before it ends."""

    @property
    def busy_for(self) -> float:
        """How long the oldest call under way has taken so far."""
        now = self._now()
        return now - min(self._busy_since.copy().values(), default=now)

    @property
    def stuck(self) -> bool:
        return bool(self._busy_since) and self.busy_for > DISK_TIMEOUT

    async def soon(self, function: Callable[..., T], *arguments: Any, even_if_slow: bool = False) -> T:
        """Raises TimeoutError if the disk is stuck. A call that only waits for its turn gets more time."""
        future, ended = self.run(function, *arguments), Signal()
        future.add_done_callback(ended.announce)
        try:
            for _ in range(10 if even_if_slow else 5):
                await ended.wait(DISK_TIMEOUT)
                if future.done():
                    return future.result()
                if self.stuck and not even_if_slow:
                    break
        finally:
            future.cancel()
        raise TimeoutError

    def run(self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """Calls start in order. Cancelling the future skips a call that has not started."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._queue.put((future, function, arguments))
        with self._counting:
            self._unfinished += 1
            if self._threads < min(self._unfinished, self._most) and try_thread(self._work):
                self._threads += 1
            has_thread = self._threads > 0
        if not has_thread:
            self._call(*self._queue.get())
        return future

    def _work(self) -> None:
        while True:
            try:
                self._call(*self._queue.get(timeout=_IDLE))
            except Empty:
                self.when_idle()
                with self._counting:
                    if self._unfinished < self._threads:
                        self._threads -= 1
                        return

    def _call(self, future: asyncio.Future[Any], function: Callable[..., Any], arguments: Any) -> None:
        self._busy_since[thread := threading.get_ident()] = self._now()
        result = error = None
        try:
            result = None if future.cancelled() else function(*arguments)
        except Exception as raised:
            error = raised
        del self._busy_since[thread]
        with self._counting:
            self._unfinished -= 1
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            future.get_loop().call_soon_threadsafe(_settle, future, result, error)


def _settle(future: asyncio.Future[Any], result: Any, error: Exception | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
