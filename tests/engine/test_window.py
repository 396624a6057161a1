"""How far a long read is fetched ahead of its reader."""

import asyncio
import contextlib

import pytest

from rangefetch.ranges import PAGE
from tests.faults.shards import MIB, Shard


@pytest.mark.parametrize(("latency", "least", "most"), [(0.001, 24, 40), (0.03, 150, 176)])
async def test_the_window_follows_the_origins_distance(world, latency, least, most):
    node, shard = await world.node(max_size="1MiB"), Shard(world.origin(), 1024 * MIB)
    shard.origin.latency = latency
    handle = await node.open(shard.url)
    with contextlib.closing(await node.core.reads.cursor(handle, node._reader, 0, shard.size)) as cursor:
        while cursor.position < MIB:
            await cursor.next(MIB)
        await asyncio.sleep(0.5)
        assert least * MIB <= sum(end - start for start, end in (r.span(shard.size) for r in shard.origin.requests))
        assert node.core.fetches.bytes <= most * MIB


@pytest.mark.parametrize("disk_latency", [0.001, 0.004, 0.02])
async def test_a_fetch_that_ends_while_another_reader_looks_at_the_cache_is_not_repeated(world, disk_latency):
    origin, node = world.origin(latency=0.01), await world.node(disk_latency)
    await node.core.cache.count_all()

    async def read_after(seconds, shard, pages):
        await asyncio.sleep(seconds)
        await node.read(shard, 0, pages * PAGE)

    for delay in range(60):
        shard = Shard(origin, 8 * PAGE)
        origin.clear_log()
        await node.read(shard, 3 * PAGE, 1)
        await asyncio.gather(read_after(0, shard, 1), read_after(0.005 + delay * disk_latency / 6, shard, 8))
        assert origin.bytes_sent == shard.size
