"""Threads for work that waits. They start when they are needed and can be had, and end when they are idle."""

import logging
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from rangefetch import memory
from rangefetch.address_space import try_thread

log = logging.getLogger(__name__)

_IDLE = 3.0


class Threads:
    def __init__(self, most: int) -> None:
        self._most = most
        self._queue = SimpleQueue[Callable[[], object]]()
        self._counting = threading.Lock()
        self._count = self._unfinished = 0

    def submit(self, work: Callable[[], object]) -> None:
        """If no further thread can start, the work waits for one. If there is none at all, the caller does it."""
        self._queue.put(work)
        with self._counting:
            self._unfinished += 1
            if self._count < min(self._unfinished, self._most) and try_thread(self._serve):
                self._count += 1
        if not self._count:
            self._do(self._queue.get())

    def _do(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception:
            log.exception("a thread of the mount crashed")
        with self._counting:
            self._unfinished -= 1

    def _serve(self) -> None:
        """The last thread stays, since another might not be had."""
        while True:
            try:
                self._do(self._queue.get(timeout=_IDLE if self._count > 1 else None))
            except Empty:
                with self._counting:
                    if self._count <= max(self._unfinished, 1):
                        continue
                    self._count -= 1
                    is_quiet = self._count == 1
                return memory.give_back() if is_quiet else None
