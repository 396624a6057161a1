"""The owner of the daemon's background tasks. Every crash is logged and counted.

A standing task is then restarted. A one-off task fails the operation that it belongs to, and nothing else.
"""

import asyncio
import contextlib
import heapq
import itertools
import logging
import math
from collections.abc import Callable, Collection, Coroutine, Hashable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, Literal, Protocol, TypeVar, get_args

from rangefetch.address_space import try_thread
from rangefetch.stats import Stats

log = logging.getLogger(__name__)

T = TypeVar("T")
F = TypeVar("F", bound=asyncio.Future[Any])
TaskName = Literal[
    "watcher", "scrub", "repair", "upkeep", "disk", "probe", "fetch", "listing", "job", "plan", "workers", "run"
]
Expected = tuple[type[Exception], ...]

_RESTART_PAUSE = 1.0
_STOP_TIMEOUT = 4.0
_THREAD_PAUSE = 0.02
_SORTED_AT_ONCE = 4096

_on_threads: set[object] = set()


def on_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    """Call something that may hang, on a thread of its own. Unlike an executor's, that never holds up the exit.

    Under a limit on threads or memory, the call waits for another's thread to end. If there is none, the loop makes it.
    """
    answer = Future[T]()
    answer.set_running_or_notify_cancel()
    waited_for = asyncio.wrap_future(answer)

    def call() -> None:
        try:
            answer.set_result(function())
        except Exception as error:
            answer.set_exception(error)
        finally:
            _on_threads.discard(answer)

    def start(may_free_up: bool) -> None:
        _on_threads.add(answer)
        if not try_thread(call):
            _on_threads.discard(answer)
            if not (_on_threads or may_free_up):  # A thread lives on for a moment after its call.
                call()
            elif not waited_for.cancelled():
                waited_for.get_loop().call_later(_THREAD_PAUSE, start, bool(_on_threads))

    start(True)
    return waited_for


async def in_turns(steps: Iterator[object]) -> None:
    """Do long work on the loop, which goes round after each step. Several tasks may advance the same steps."""
    for _ in steps:
        await asyncio.sleep(0)


def sort_in_steps(items: list[Any]) -> Iterator[None]:
    """As `items.sort()`, which would hold every thread for a second with a million items."""
    runs = []
    for at in range(0, len(items), _SORTED_AT_ONCE):
        runs.append(sorted(items[at : at + _SORTED_AT_ONCE]))
        yield
    merged = heapq.merge(*runs)
    for at in range(0, len(items), _SORTED_AT_ONCE):
        items[at : at + _SORTED_AT_ONCE] = itertools.islice(merged, _SORTED_AT_ONCE)
        yield


def unobserved(task: F) -> F:
    """For a task or future whose failure is news only to those who wait for it, and so may go unnoticed."""
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


async def shared(future: asyncio.Future[T]) -> T:
    """The result of a future that others may wait for too. It goes on if this caller is cancelled."""
    await asyncio.wait([unobserved(future)])
    return future.result()


class Signal:
    """Wakes all who wait for it, each time that something has changed."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[bool]] = []

    def announce(self, _: object = None) -> None:
        for waiter in self._waiters:
            _wake(waiter, True)

    async def wait(self, seconds: float = math.inf) -> bool:
        """False if `seconds` passed with no announcement."""
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[bool] = loop.create_future()
        timer = loop.call_later(max(seconds, 0.0), _wake, waiter, False) if seconds < math.inf else None
        self._waiters.append(waiter)
        try:
            return await waiter
        finally:
            self._waiters.remove(waiter)
            if timer is not None:
                timer.cancel()


def _wake(waiter: asyncio.Future[bool], announced: bool) -> None:
    if not waiter.done():
        waiter.set_result(announced)


class Flight(Protocol):
    """Work that is under way, such as a task."""

    def done(self) -> bool: ...

    def add_done_callback(self, callback: Callable[[Any], object], /) -> None: ...


W = TypeVar("W", bound=Flight)


class SingleFlight(Generic[W]):
    """At most one flight for each key, which later callers join. Each caller waits as long as it likes."""

    def __init__(self) -> None:
        self.running: dict[Hashable, W] = {}

    def join(self, key: Hashable, start: Callable[[], W]) -> W:
        """The flight that is under way for this key, or else a new one. Await a task with `shared`."""
        flight = self.running.get(key)
        if flight is None or flight.done():
            flight = self.running[key] = start()
            flight.add_done_callback(lambda _: self.running.get(key) is flight and self.running.pop(key))
        return flight


class Tasks:
    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._running: dict[asyncio.Task[Any], tuple[TaskName, bool]] = {}

    def spawn(
        self,
        name: TaskName,
        work: Coroutine[Any, Any, T],
        *,
        expected: Expected = (),
        must_finish: bool = False,
        ended: Callable[[], object] = bool,
    ) -> asyncio.Task[T]:
        """An `expected` exception is a result, not a crash. `stop` waits for a task that `must_finish`."""
        task = asyncio.create_task(work)
        self._running[task] = name, must_finish
        task.add_done_callback(partial(self._ended, name, expected, ended))
        return task

    def keep_running(self, name: TaskName, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async def run_again_and_again() -> None:
            while True:
                try:
                    await work()
                except Exception as error:
                    self._report(name, error)
                await asyncio.sleep(_RESTART_PAUSE)

        self.spawn(name, run_again_and_again())

    async def stop(self, names: Collection[TaskName] = get_args(TaskName), seconds: float = _STOP_TIMEOUT) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                # A cancelled fetch still starts a write of what it has received.
                while found := {task: must for task, (name, must) in self._running.items() if name in names}:
                    for task, must_finish in found.items():
                        if not must_finish:
                            task.cancel()
                    await asyncio.wait(found)

    def _ended(self, name: TaskName, expected: Expected, ended: Callable[[], object], task: asyncio.Task[Any]) -> None:
        del self._running[task]
        # A task keeps the frames of the exception that ended it, and they refer back to it. That cycle would hold its
        # memory until the next full collection. Asking the task for its result makes it let go of them.
        try:
            task.result()
        except BaseException as error:
            if task.cancelled() or isinstance(error, expected):
                error.__traceback__ = None
            else:
                self._report(name, error)
        ended()

    def _report(self, name: TaskName, error: BaseException) -> None:
        self._stats.task_failures[name] += 1
        log.error("the task '%s' crashed", name, exc_info=error, extra={"event": "crash", "reason": name})
