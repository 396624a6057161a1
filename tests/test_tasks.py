import asyncio

from rangefetch.stats import Stats
from rangefetch.tasks import Tasks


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
