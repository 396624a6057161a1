"""Work on many files at once, in a way that Ctrl-C ends at once."""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def each(work: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """The results in order. The first exception stops the rest and is raised.

    An executor would not do: the interpreter waits for its threads, and a read can block for minutes.
    """
    results: dict[int, Result] = {}
    failures: list[BaseException] = []
    waiting = iter(enumerate(items))
    lock = threading.Lock()

    def run() -> None:
        while not failures:
            with lock:
                turn = next(waiting, None)
            if turn is None:
                return
            try:
                results[turn[0]] = work(turn[1])
            except BaseException as error:
                failures.append(error)

    workers = [threading.Thread(target=run, daemon=True) for _ in range(min(threads, len(items)))]
    try:
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    except BaseException as error:
        failures.append(error)
        raise
    if failures:
        raise failures[0]
    return [results[number] for number in range(len(items))]
