"""Threads for disk I/O. Unlike an executor's, they say when they are stuck, and never hold up the exit."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

PATIENCE = 1.0
"""How long a reader waits for the disk before it does without."""


class Workers:
    def __init__(self, count: int) -> None:
        self._queue: SimpleQueue[tuple[asyncio.Future[Any], Callable[..., Any], tuple[Any, ...]]] = SimpleQueue()
        self._busy_since: dict[int, float] = {}
        for number in range(count):
            threading.Thread(target=self._work, args=(number,), daemon=True).start()

    @property
    def busy_for(self) -> float:
        """How long the oldest call under way has taken so far."""
        now = time.monotonic()
        return now - min(self._busy_since.copy().values(), default=now)

    @property
    def stuck(self) -> bool:
        return self.busy_for > PATIENCE

    async def soon(self, function: Callable[..., T], *arguments: Any, insist: bool = False) -> T:
        """Raises TimeoutError if the disk is stuck. A wait that is only the queue's, or the CPU's, gets longer."""
        future = self.run(function, *arguments)
        try:
            for _ in range(10 if insist else 5):
                if (await asyncio.wait([future], timeout=PATIENCE))[0]:
                    return future.result()
                if self.stuck and not insist:
                    break
        finally:
            future.cancel()
        raise TimeoutError

    def run(self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """Calls start in order. Cancelling the future skips a call that has not started."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._queue.put((future, function, arguments))
        return future

    def _work(self, number: int) -> None:
        while True:
            self._call(number, *self._queue.get())

    def _call(self, number: int, future: asyncio.Future[Any], function: Callable[..., Any], arguments: Any) -> None:
        if future.cancelled():
            return
        self._busy_since[number] = time.monotonic()
        result = error = None
        try:
            result = function(*arguments)
        except Exception as raised:
            error = raised
        del self._busy_since[number]
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            future.get_loop().call_soon_threadsafe(_settle, future, result, error)


def _settle(future: asyncio.Future[Any], result: Any, error: Exception | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
