"""Many blocking calls at once."""

import queue
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from rangefetch.address_space import try_thread

Item = TypeVar("Item")
Result = TypeVar("Result")


def concurrently(function: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """The results in order, or the first error as soon as it happens.

    A call may last for a whole outage, and neither an error nor Ctrl-C should wait for it. That rules out an
    executor, whose threads are joined at exit. Under a limit on threads or memory, fewer threads do the work.
    """
    if len(items) < 2:
        return [function(item) for item in items]
    results: dict[int, Result] = {}
    numbers = iter(range(len(items)))
    outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
    taking, stopped = threading.Lock(), threading.Event()

    def work() -> None:
        try:
            while not stopped.is_set():
                with taking:
                    number = next(numbers, None)
                if number is None:
                    break
                results[number] = function(items[number])
        except BaseException as error:
            outcomes.put(error)
        else:
            outcomes.put(None)

    workers: list[threading.Thread] = []
    try:
        while len(workers) < min(threads, len(items)) and (worker := try_thread(work)):
            workers.append(worker)
        if not workers:
            return [function(item) for item in items]
        for _ in workers:
            if error := outcomes.get():
                raise error
    finally:
        stopped.set()
    for worker in workers:  # A DataLoader may fork next.
        worker.join()
    return [results[number] for number in range(len(items))]
