"""Second requests beside silent or crawling ones."""

import asyncio

import pytest

from rangefetch.origin.faults import Fault
from rangefetch.origin.health import OriginHealth
from rangefetch.ranges import PAGE
from rangefetch.stats import OriginStats
from tests.faults.shards import Shard, each
from tests.simulation.loop import now, until
from tests.simulation.origin_faults import for_a_while
from tests.support import faults


@pytest.mark.parametrize("latency_known", [False, True])
@each("fault", faults.STALLS)
async def test_a_silent_or_crawling_request_is_overtaken_on_a_new_connection(world, fault, latency_known):
    origin, node = world.origin(), await world.node(deadline="60s")
    shard = Shard(origin)
    for page in range(60, 20, -2) if latency_known else ():
        await node.read(shard, page * PAGE)
    origin.clear_log()
    origin.fault = faults.first(1, fault)
    await node.read(shard)
    stuck, rescue, *_ = origin.requests
    assert rescue.connection != stuck.connection
    assert rescue.time - stuck.time < (0.5 if latency_known else 5)
    await until(lambda: origin.active == 0, 1)
    await node.heals(shard)


async def test_hedges_stay_within_a_budget_when_the_whole_origin_slows_down(world):
    origin, node = world.origin(), await world.node()
    shard = Shard(origin, 1024 * PAGE)
    for page in range(1000, 900, -4):
        await node.read(shard, page * PAGE)
    origin.clear_log()
    origin.latency = 1.5
    await node.read_together(shard, range(256 * PAGE, 0, -4 * PAGE))
    assert len(origin.requests) <= 64 * 1.5


async def test_an_origin_that_trickled_is_not_taken_for_a_slow_link_afterwards(world):
    shard, node = Shard(world.origin(), 4096 * PAGE), await world.node(deadline="30s")
    await node.read(shard)
    shard.origin.fault = for_a_while(20, faults.STALLS["trickling body"])
    began = now()
    await asyncio.gather(*(node.read(shard, page * PAGE, 6 * PAGE) for page in range(4000, 3000, -200)))
    assert now() - began < 26


async def test_a_request_that_was_lost_in_an_outage_needs_no_budget_once_the_origin_replies(world):
    health, tried_at, large = OriginHealth("origin", OriginStats(), 128, 600, world.clock), now(), 1 << 20
    await asyncio.sleep(30)
    while health.may_hedge(large, 30, tried_at):  # Others use up the budget.
        pass
    health.failed(Fault("not_found", "404"))
    assert health.may_hedge(large, 30, tried_at)
    assert not health.may_hedge(large, 30, now()) and not health.may_hedge(large, 10, tried_at)


async def test_a_failing_mirror_does_not_keep_a_trickling_request_from_being_replaced(world):
    main, mirror = world.origin(), world.origin()
    shard, file = Shard(main), {"sources": {"data": {"url": f"{main.base}/", "mirrors": [f"{mirror.base}/"]}}}
    mirror.add(shard.key, shard.content)
    node = await world.node(file=file, deadline="60s")
    await node.read(shard)
    main.fault, mirror.fault, began = faults.first(1, faults.STALLS["trickling body"]), faults.status(400), now()
    await node.read(shard, 20 * PAGE)
    assert now() - began < 10
