"""Origins that ask for less, and the back-off that all readers of one origin share."""

import asyncio
from email.utils import formatdate

import pytest

from rangefetch.ranges import PAGE
from tests.faults.shards import Shard, each, scattered
from tests.simulation.loop import now, until
from tests.support import faults
from tests.support.faults import SLOW_DOWN

ODD_WAITS = ["-5", "nan", "inf", "1e999", "9" * 5000, "soon", "", "\xb2", "Fri, 31 Dec 9999 23:59:59 GMT", "0"]


@each("refusal", {"SlowDown": SLOW_DOWN, "503": faults.status(503), "429": faults.status(429)})
async def test_lasting_throttling_is_reported_as_such_and_not_remembered(world, refusal):
    shard, node = Shard(world.origin(fault=refusal)), await world.node(deadline="3s")
    assert "throttl" in await node.fails(shard)
    assert len(shard.origin.requests) < 30
    await node.heals(shard)


@each(
    "headers",
    {
        "seconds": lambda wall: {"Retry-After": 2},
        "a date": lambda wall: {"Retry-After": formatdate(wall + 3, usegmt=True)},
        "RateLimit": lambda wall: {"RateLimit": '"api";r=0;t=2'},
    },
)
async def test_the_whole_origin_pauses_for_as_long_as_it_asks(world, headers):
    origin, node = world.origin(), await world.node()
    origin.fault = faults.first(1, faults.status(429, headers=headers(world.clock.wall())))
    first = asyncio.create_task(node.read(Shard(origin)))
    await asyncio.sleep(0.1)
    await node.read(Shard(origin))
    await first
    refused, *later = origin.requests
    assert min(request.time for request in later) - refused.time >= 1.9


async def test_64_workers_share_one_wait_and_one_resolution_at_a_rate_limited_hop(world):
    origin, shard, node = world.origin(), Shard(world.origin(), 256 * PAGE), await world.node()
    limited = faults.when(
        lambda request: request.time < origin.requests[0].time + 2,
        faults.status(429, headers={"RateLimit": '"api";r=0;t=2'}),
    )
    origin.fault = faults.chain(faults.redirect(shard.url), limited)
    shard.url = origin.url(shard.key)
    await node.read_together(shard, scattered(64))
    assert len(origin.requests) <= 4


@pytest.mark.parametrize("wait", ODD_WAITS, ids=lambda wait: ascii(wait[:40]))
@each("header", {"Retry-After": ("Retry-After", "{}"), "RateLimit": ("RateLimit", '"api";r=0;t={}')})
async def test_no_requested_wait_raises_or_holds_a_read_past_its_deadline(world, header, wait):
    origin = world.origin(fault=faults.status(429, headers={header[0]: header[1].format(wait)}))
    node, began = await world.node(deadline="3s"), now()
    assert "429" in await node.fails(Shard(origin))
    assert now() - began < 3.5


async def test_a_wait_of_zero_is_no_licence_to_spin(world):
    origin, node = world.origin(fault=faults.status(503, headers={"Retry-After": 0})), await world.node(deadline="3s")
    await node.fails(Shard(origin))
    assert len(origin.requests) < 30


async def test_256_readers_do_not_storm_a_failing_origin_and_all_resume(world):
    origin, node = world.origin(), await world.node()
    shard = Shard(origin, 1024 * PAGE)
    await node.read(shard, PAGE)
    origin.clear_log()
    origin.fault = faults.when(lambda request: request.time < origin.requests[0].time + 3, faults.html_page(502))
    await node.read_together(shard, scattered(256))
    # Retrying on their own, the readers would each fail about five times in those three seconds.
    assert sum(request.status == 502 for request in origin.requests) <= 256 + 64
    assert origin.requests[-1].time - origin.requests[0].time < 30


async def test_a_throttled_origin_does_not_hold_up_another(world):
    origin, node = world.origin(), await world.node()
    throttled, healthy = Shard(origin, 512 * PAGE), Shard(world.origin())
    await node.read(throttled, PAGE)
    origin.fault = SLOW_DOWN
    readers = asyncio.create_task(node.read_together(throttled, scattered(128)))
    await until(lambda: any(request.status == 503 for request in origin.requests))
    await node.read(healthy, 0, healthy.size)
    assert not readers.done()
    origin.fault = None
    await readers


async def test_a_demand_read_overtakes_queued_prefetches_which_do_not_time_out(world):
    origin, node, free_at = world.origin(), await world.node(deadline="3s"), 0.0
    hinted, wanted = Shard(origin, 1600 * PAGE), Shard(origin)

    def a_hundred_a_second(_, reply):
        nonlocal free_at
        free_at = max(free_at, now()) + 0.01
        reply.delay = free_at - now()

    origin.fault = a_hundred_a_second
    plan = await node.submit([(hinted.url, offset, PAGE) for offset in scattered(400)], "plan")
    await until(lambda: len(origin.requests) >= 4)
    await node.read(wanted)
    assert [request.key for request in origin.requests].index(wanted.key) < 300
    await until(lambda: origin.bytes_sent >= 401 * PAGE)
    assert plan.describe()["failures"] == 0 and node.stats.origins[origin.base].retries == 0
