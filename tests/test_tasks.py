import asyncio
import gc
import random
import threading
import weakref

import pytest

from rangefetch.stats import Stats
from rangefetch.tasks import Tasks, on_thread, sort_in_steps


async def crash(runs):
    runs.append(1)
    raise KeyError("a bug")


async def test_a_standing_task_that_crashes_is_logged_counted_and_restarted(world, caplog):
    tasks, runs = Tasks(stats := Stats()), []
    tasks.keep_running("scrub", lambda: crash(runs))
    await asyncio.sleep(2.5)
    await tasks.stop()
    assert len(runs) == stats.task_failures["scrub"] == 3
    assert [(record.event, record.reason) for record in caplog.records] == [("crash", "scrub")] * 3


async def test_a_one_off_task_counts_as_crashed_unless_its_error_is_expected(world):
    tasks = Tasks(stats := Stats())
    await asyncio.wait([tasks.spawn("fetch", crash([])), tasks.spawn("probe", crash([]), expected=(KeyError,))])
    assert stats.task_failures == {"fetch": 1}


async def test_stopping_waits_only_for_what_must_finish(world):
    tasks = Tasks(Stats())
    write, fetch = (
        tasks.spawn("disk", asyncio.sleep(1, "done"), must_finish=True),
        tasks.spawn("fetch", asyncio.sleep(1)),
    )
    await tasks.stop()
    assert write.result() == "done" and fetch.cancelled()


@pytest.mark.parametrize("allowed", [0, 1])
def test_calls_outlast_a_limit_on_threads_and_use_the_loop_only_if_there_is_none(monkeypatch, allowed):
    real, threads = threading.Thread.start, []

    def start(thread):
        if sum(one.is_alive() for one in threads) >= allowed:
            raise RuntimeError("can't start new thread")
        threads.append(thread)
        real(thread)

    async def call_all():
        return await asyncio.gather(*(on_thread(threading.current_thread) for _ in range(5)))

    monkeypatch.setattr("rangefetch.tasks._on_threads", set())
    monkeypatch.setattr(threading.Thread, "start", start)
    assert set(asyncio.run(call_all())) == set(threads or [threading.current_thread()])


@pytest.mark.parametrize("count", [0, 1, 4096, 20_000])
def test_a_long_sort_is_made_in_steps(count):
    items = random.Random(1).choices(range(5000), k=count)
    expected = sorted(items)
    assert len(list(sort_in_steps(items))) >= count // 4096 and items == expected


@pytest.mark.parametrize("cancelled", [True, False])
async def test_a_task_that_ends_early_frees_its_memory_without_a_collection(world, cancelled):
    class Owner:
        async def work(self):
            await asyncio.sleep(1)
            raise KeyError

    owner = Owner()
    owner.task, alive = Tasks(Stats()).spawn("fetch", owner.work(), expected=(KeyError,)), weakref.ref(owner)
    gc.disable()
    try:
        await asyncio.sleep(0.5)
        if cancelled:
            owner.task.cancel()
        del owner
        await asyncio.sleep(1)
        assert alive() is None
    finally:
        gc.enable()
