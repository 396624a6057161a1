"""A cold read's own reply does what a revalidation would."""

import asyncio

import pytest

import rangefetch
from rangefetch.ranges import PAGE
from tests.faults.shards import Shard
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
