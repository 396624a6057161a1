"""What is known of a wait while it lasts."""

import asyncio

import pytest

import rangefetch
from rangefetch.ranges import PAGE
from rangefetch.stats import MAX_ORIGINS, NOBODY, Wait, Waits
from tests.faults.shards import Shard
from tests.simulation.loop import now, until
from tests.support import faults


@pytest.mark.parametrize(
    ("known", "fault", "cause"),
    [
        (True, faults.status(500), "500"),
        (True, faults.stall(), "silent"),
        (True, faults.status(404), "404"),
        (False, faults.status(500), "500"),
        (False, faults.html_page(), "HTML"),
    ],
)
async def test_a_wait_has_its_cause_and_ends_when_it_said_that_it_would(world, known, fault, cause):
    shard, node = Shard(world.origin()), await world.node(deadline="100s")
    await node.read(shard if known else Shard(shard.origin), 0, PAGE)
    began, shard.origin.fault = now(), fault
    read = asyncio.create_task(node.fails(shard, rangefetch.Error, 40 * PAGE))
    await asyncio.sleep(1.5 if cause == "HTML" else 10)
    (wait,) = node.stats.waits.of_readers
    state, asked_at = wait.describe(), now()
    assert (state.url, wait.origin) == (shard.url, shard.origin.base)
    assert cause in state.cause and state.tries > 1
    assert state.stalled == pytest.approx(asked_at - began, abs=0.5)
    await read
    assert now() - asked_at == pytest.approx(state.gives_up_in, abs=2)
    total, oldest = node.stats.waits.by_origin(now())
    assert total[wait.origin] == pytest.approx(now() - began, abs=1) and oldest == {wait.origin: 0}


def test_seconds_waited_grow_during_a_wait_and_have_a_bounded_number_of_labels():
    waits = Waits()
    for number in range(200):
        waits.begin(wait := Wait(NOBODY, f"http://host-{number}", 0, 0, None), urgent=True)
        waits.end(wait, 1)
    waits.begin(Wait(NOBODY, "http://host-0", 3, 5, None), urgent=True)
    waits.begin(Wait(NOBODY, "http://host-1", 3, 5, None), urgent=False)
    total, oldest = waits.by_origin(10)
    assert len(total) == MAX_ORIGINS + 1 and sum(total.values()) == 205
    assert {origin: age for origin, age in oldest.items() if age} == {"http://host-0": 7}


@pytest.mark.parametrize("fate", ["replaced", "deleted", "down"])
async def test_an_error_about_a_file_that_is_pinned_in_part_names_the_pin(world, fate):
    shard, node = Shard(world.origin()), await world.node(deadline="30s")
    for name in ("first", "run 7"):
        job = await node.submit([(shard.url, 0, PAGE)], pin=name)
        await until(lambda job=job: not job.live)
    await node.core.jobs.unpin("first")
    changed = faults.with_headers({"ETag": '"new"'})
    shard.origin.fault = {"replaced": changed, "deleted": faults.status(404), "down": faults.status(500)}[fate]
    for message in await asyncio.gather(*(node.fails(shard, rangefetch.Error, 40 * PAGE) for _ in range(2))):
        assert message.count("A pin keeps this version, of whose") == 1
        assert message.endswith("End it with `rangefetch cache unpin 'run 7'`.")
