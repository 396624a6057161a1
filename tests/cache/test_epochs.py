"""What the cache keeps from one epoch to the next."""

import random

import pytest

from rangefetch.engine import fetches
from rangefetch.ranges import PAGE
from tests.faults.shards import MIB, corpus
from tests.simulation.loop import until


async def epoch(node, shards, length, seed):
    """Read everything once in a new order, and return the share of bytes that the origin was not asked for."""
    reads = [(shard, offset) for shard in shards for offset in range(0, shard.size, length)]
    random.Random(seed).shuffle(reads)
    shards[0].origin.clear_log()
    for shard, offset in reads:
        await node.read(shard, offset, length)
    return 1 - shards[0].origin.bytes_sent / (len(reads) * length)


@pytest.mark.parametrize(("length", "room"), [(MIB, 32), (PAGE, 8)], ids=["whole shards", "random 16 KiB"])
async def test_twice_the_cache_hits_40_percent_and_a_new_corpus_takes_over(world, monkeypatch, length, room):
    monkeypatch.setattr(fetches, "_KEPT", 0)  # Or memory would hold what so small a cache refuses.
    origin, node = world.origin(), await world.node(max_size=room * MIB)
    large, small = corpus(origin, "large", 2 * room, MIB), corpus(origin, "small", room * 3 // 4, MIB)
    large_hits = [await epoch(node, large, length, seed) for seed in range(4)]
    assert node.on_disk() <= room * MIB
    small_hits = [await epoch(node, small, length, seed) for seed in range(3)]
    print(f"bytes hit in each epoch: {large_hits}, then for the new corpus: {small_hits}")
    assert min(large_hits[1:]) >= 0.4
    assert small_hits[2] >= 0.9


async def test_a_shard_larger_than_the_cache_keeps_a_part_from_epoch_to_epoch(world, monkeypatch):
    monkeypatch.setattr(fetches, "_KEPT", 0)
    shards, node = corpus(world.origin(), "single", 1, 16 * MIB), await world.node(max_size="8MiB")
    assert min([await epoch(node, shards, PAGE, seed) for seed in range(3)][1:]) >= 0.4


async def test_space_goes_back_when_the_disk_fills_and_is_used_again_afterwards(world):
    shards, node = corpus(world.origin(), "corpus", 8, MIB), await world.node(min_free="1GiB")
    await epoch(node, shards, MIB, 0)
    node.disk.free = 0
    await until(lambda: node.on_disk() == 0, 5)
    assert await epoch(node, shards, MIB, 1) == 0 and node.core.cache.state == "full"
    node.disk.free = node.disk.size
    await until(lambda: node.core.cache.state == "ok", 5)
    assert [await epoch(node, shards, MIB, seed) for seed in (2, 3)][1] == 1
