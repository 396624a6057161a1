"""How far a long read is fetched ahead of its reader."""

import asyncio
import contextlib

import pytest

from tests.faults.shards import MIB, Shard
from tests.simulation.world import NoWorkers


@pytest.mark.parametrize(("latency", "least", "most"), [(0.001, 24, 40), (0.03, 150, 176)])
async def test_the_window_follows_the_origins_distance(world, monkeypatch, latency, least, most):
    monkeypatch.setattr(NoWorkers, "running", 1)
    node, shard = await world.node(max_size="1MiB"), Shard(world.origin(), 1024 * MIB)
    shard.origin.latency = latency
    handle = await node.open(shard.url)
    with contextlib.closing(node.core.engine.read(handle, node._reader, 0, shard.size)) as cursor:
        while cursor.position < MIB:
            await cursor.next(MIB)
        await asyncio.sleep(0.5)
        assert least * MIB <= sum(end - start for start, end in (r.span(shard.size) for r in shard.origin.requests))
        assert node.core.fetches.bytes <= most * MIB
