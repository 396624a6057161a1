"""Servers from which curl gets the bytes, and replies whose bytes a digest covers."""

import asyncio

import pytest

import rangefetch
from rangefetch.ranges import PAGE
from tests.faults.shards import MIB, Shard, each
from tests.simulation.loop import now
from tests.simulation.origin_faults import DIALECTS, digests, for_a_while
from tests.support import faults


@pytest.mark.parametrize("size", [1, 100, PAGE, 3 * PAGE + 1, MIB + 5])
@each("dialect", DIALECTS | {"416 with no size": faults.refuse_overshoot(says_size=False)})
async def test_every_dialect_gives_the_bytes_from_any_first_read(world, dialect, size):
    origin, node = world.origin(fault=dialect), await world.node(deadline="5s")
    for offset in 0, size - 1, size // 2:
        shard = Shard(origin, size)
        await node.read(shard, offset, size - offset)
        await node.read(shard, 0, size)
    assert (await node.open(Shard(origin, size).url, 0, 16 * PAGE)).record.size == size


async def test_a_redirects_cookie_goes_only_to_the_path_that_it_is_for(world):
    origin, node = world.origin(), await world.node()
    shard = Shard(origin, key="elsewhere/a.bin")
    cookie = faults.with_headers({"Set-Cookie": "pass=1; Path=/gate"})
    origin.fault = faults.on_path("gate/*", faults.chain(faults.redirect(shard.url), cookie))
    assert await node.fetch(origin.url("gate/a.bin"), 0, PAGE) == shard.content[:PAGE]
    assert not any("cookie" in request.headers for request in origin.requests)


async def test_ranges_that_are_ignored_for_a_while_are_waited_for_and_used_again(world):
    shard, node = Shard(world.origin(), 1024 * MIB), await world.node()
    await node.read(shard)
    shard.origin.fault = for_a_while(120, faults.ignore_range())
    await node.read(shard, 900 * MIB)
    await node.read(shard, 100 * MIB)
    assert shard.origin.bytes_sent < MIB


@pytest.mark.parametrize("seconds", [400, 590])
async def test_a_long_retry_after_is_honoured(world, seconds):
    shard, node, began = Shard(world.origin()), await world.node(), now()
    shard.origin.fault = for_a_while(seconds, faults.status(429, headers={"Retry-After": seconds}))
    await node.read(shard)
    assert len(shard.origin.requests) == 2 and now() - began < seconds + 1


async def test_one_beyond_the_deadline_leaves_a_last_try(world):
    shard, node = Shard(world.origin()), await world.node(deadline="60s")
    shard.origin.fault = faults.first(1, faults.status(503, headers={"Retry-After": 3600}))
    await node.read(shard)


@each(
    "ending",
    {
        "whole": faults.chain(),
        "cut": faults.cut(40_000),
        "cut in its chunks": faults.cut_chunked(40_000),
        "cut, with no length": faults.cut_without_length(40_000),
        "silent": faults.cut(40_000, "stall"),
    },
)
@pytest.mark.parametrize("ranges", [faults.chain(), faults.ignore_range()], ids=["ranges", "no ranges"])
@pytest.mark.parametrize("sound_replies", [0, 1, 3])
async def test_no_byte_that_a_digest_covers_is_used_before_it_has_matched(world, ending, ranges, sound_replies):
    spoil = faults.after(sound_replies, faults.first(1, faults.chain(faults.flip(), ending)))
    shard, node = Shard(world.origin(fault=faults.chain(ranges, digests, spoil)), 2 * MIB), await world.node()
    for offset in 0, MIB, MIB // 2, 0:
        await node.read(shard, offset, 200_000)
    await node.read(shard, 0, shard.size)


async def test_replies_with_a_digest_shrink_to_what_a_bad_link_lets_through(world):
    shard, node = Shard(world.origin(fault=faults.chain(digests, faults.cut(50_000))), MIB), await world.node()
    await node.read(shard, 0, shard.size)


async def test_a_digest_that_never_matches_is_named(world):
    shard, node = Shard(world.origin(fault=faults.chain(digests, faults.flip()))), await world.node(deadline="5s")
    assert "digest" in await node.fails(shard, rangefetch.Unavailable)
    await asyncio.sleep(5)
    await node.heals(shard)
