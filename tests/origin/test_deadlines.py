"""How long a read waits, and what counts as progress."""

import asyncio

import pytest

import rangefetch
from rangefetch.ranges import PAGE
from tests.faults.shards import KIB, Shard, each
from tests.simulation.loop import now, until
from tests.support import faults

ENDLESS = ("silent", "silent after the headers", "trickling headers", "trickling body")


@pytest.mark.parametrize("size_known", [False, True], ids=["during the probe", "during a read"])
async def test_a_read_rides_out_an_outage_of_ten_minutes(world, size_known):
    shard, node = Shard(world.origin()), await world.node(deadline="11m")
    if size_known:
        await node.read(shard, 40 * PAGE)
    shard.origin.stop()
    world.loop.call_later(600, shard.origin.start)
    began = now()
    await node.read(shard)
    assert 600 <= now() - began < 602


async def test_a_read_gives_up_at_its_deadline_and_a_failed_probe_is_not_remembered(world):
    shard, node = Shard(world.origin()), await world.node(deadline="30s")
    shard.origin.stop()
    began = now()
    assert "connect" in await node.fails(shard)
    assert now() - began == pytest.approx(30, abs=0.1)
    await node.heals(shard)


@pytest.mark.parametrize("later", [0.0, 0.2, 0.4, 0.6, 0.8, 1.0, 1.2, 1.4])
@pytest.mark.parametrize("first_refused", [0, 40], ids=["every page", "only later pages"])
@pytest.mark.parametrize("status", [403, 500])
async def test_a_read_that_arrives_during_a_back_off_gets_a_try_of_its_own(world, status, first_refused, later):
    shard, node = Shard(world.origin()), await world.node(deadline="0.5s")
    await node.read(shard)
    shard.origin.fault = faults.when(
        lambda request: request.span(shard.size)[0] >= first_refused * PAGE, faults.status(status)
    )
    for _ in range(6):  # These readers keep one fetch going until its pauses are long.
        assert str(status) in await node.fails(shard, rangefetch.Error, 40 * PAGE)
    await asyncio.sleep(later)
    shard.origin.fault = None
    await node.read(shard, 40 * PAGE)


@each("fault", {name: faults.STALLS[name] for name in ENDLESS})
async def test_a_stall_that_never_ends_is_an_error(world, fault):
    shard, node = Shard(world.origin(fault=fault)), await world.node(deadline="3s")
    assert "--deadline" in await node.fails(shard)
    await node.heals(shard)


async def test_a_slow_but_steady_body_outlives_the_deadline(world):
    origin = world.origin(fault=faults.change(pace=(4 * KIB, 0.05)))
    shard, node = Shard(origin, 400 * KIB), await world.node(deadline="3s")
    began = now()
    await node.read(shard, 0, shard.size)
    assert now() - began > 3 and origin.bytes_sent <= 2 * shard.size


@pytest.mark.parametrize("failures", [0, 1])
async def test_a_slow_and_steady_chunked_body_may_outlast_the_deadline(world, failures):
    shard, node = Shard(world.origin()), await world.node(deadline="3s")
    await node.open(shard.url)
    steady = faults.change(chunked=True, pace=(PAGE, 0.125))
    shard.origin.fault = faults.chain(steady, faults.first(failures, faults.status(500)))
    await node.read(shard, 5 * PAGE, 40 * PAGE)


async def test_a_chunked_body_that_always_stalls_at_one_place_is_no_progress(world):
    shard, node = Shard(world.origin()), await world.node(deadline="9s")  # Longer than the pause between two hedges.
    await node.open(shard.url)
    shard.origin.fault = faults.chain(faults.change(chunked=True), faults.cut(30 * PAGE, "stall"))
    assert "gave up" in await node.fails(shard, length=40 * PAGE)


async def test_a_steady_stream_with_no_end_does_not_outlast_the_deadline(world):
    origin = world.origin(fault=faults.chain(faults.ignore_range(), faults.change(chunked=True, pace=(PAGE, 0.5))))
    node = await world.node(deadline="3s")
    assert "gave up" in await node.fails(Shard(origin), offset=0)


async def test_a_first_reader_with_a_broken_range_does_not_fail_the_second(world):
    broken = faults.when(lambda request: request.headers["range"].startswith(f"bytes={32 * PAGE}-"), faults.status(500))
    shard, node = Shard(world.origin(fault=broken)), await world.node(deadline="60s")
    first = asyncio.create_task(node.read(shard, 32 * PAGE))
    await until(lambda: shard.origin.requests)
    await node.read(shard, 0)
    shard.origin.fault = None
    await first
