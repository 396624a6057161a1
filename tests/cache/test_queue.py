import asyncio
import threading
import time

import pytest

from rangefetch.cache import disk
from rangefetch.clock import Clock
from tests.support.waiting import wait_until


def ran_on(queue, count):
    async def run():
        return await asyncio.gather(
            *(queue.run(lambda: time.sleep(0.005) or threading.current_thread()) for _ in range(count))
        )

    return set(asyncio.run(run()))


def test_threads_start_when_they_are_needed_and_end_when_idle(monkeypatch):
    monkeypatch.setattr(disk, "_IDLE", 0.2)
    queue = disk.DiskQueue(4, Clock())
    for _ in range(2):
        threads = ran_on(queue, 12)
        assert 1 < len(threads) <= 4
        wait_until(lambda: not any(thread.is_alive() for thread in threads))  # noqa: B023


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_queue_makes_do_with_the_threads_that_it_gets(monkeypatch, allowed):
    start, left = threading.Thread.start, iter(range(allowed))

    def start_if_allowed(thread):
        if next(left, None) is None:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_if_allowed)
    assert len(ran_on(disk.DiskQueue(4, Clock()), 12)) == 1
