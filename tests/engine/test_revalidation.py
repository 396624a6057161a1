"""A cold read's own reply does what a revalidation would."""

import asyncio

import pytest

import rangefetch
from rangefetch.ranges import PAGE
from tests.faults.shards import Shard
from tests.simulation.loop import now
from tests.support import faults


async def due_for_a_check(world, fault=None):
    shard, node = Shard(world.origin(fault=fault)), await world.node(revalidate="1m")
    await node.read(shard, 0)
    await asyncio.sleep(61)
    shard.origin.clear_log()
    return shard, node


def asked(shard):
    return [request.span(shard.size)[0] // PAGE for request in shard.origin.requests]


async def test_a_cold_read_makes_one_request_and_that_renews_the_cached_pages(world):
    shard, node = await due_for_a_check(world)
    await node.read(shard, 9 * PAGE)
    await node.read(shard, 0)
    assert asked(shard) == [9]


async def test_a_cached_page_is_still_checked_before_it_is_served(world):
    shard, node = await due_for_a_check(world)
    shard.replace()
    await node.read(shard, 0, 3 * PAGE)
    assert node.stats.changed == 1


async def test_a_cold_read_that_meets_a_new_version_gives_no_old_bytes(world):
    shard, node = await due_for_a_check(world)
    shard.replace()
    with pytest.raises(rangefetch.ObjectChanged):  # The route then begins again.
        await node.fetch(shard.url, 9 * PAGE, PAGE)
    await node.read(shard, 0, 10 * PAGE)


async def test_a_reply_without_a_validator_is_not_used_until_the_first_page_has_matched(world):
    shard, node = await due_for_a_check(world, faults.with_headers({"ETag": None}))
    await node.read(shard, 9 * PAGE)
    assert asked(shard) == [0, 9]


@pytest.mark.parametrize("fate", ["removed", "empty"])
async def test_an_answer_with_no_bytes_does_not_make_cached_reads_wait_for_a_stalling_origin_again(world, fate):
    origin, node = world.origin(), await world.node(revalidate="0s")
    first, second, other = Shard(origin), Shard(origin), Shard(origin, 0 if fate == "empty" else PAGE)
    for shard in (first, second):
        await node.read(shard)
    await node.open(other.url)
    if fate == "removed":
        del origin.objects[other.key]
    origin.fault = faults.cut(0, "stall")
    await node.read(first)
    await asyncio.sleep(3)
    await node.open(other.url)
    await asyncio.sleep(1)
    began = now()
    await node.read(second)
    assert now() - began < 0.1
