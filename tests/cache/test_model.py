"""Shards and disks under random work and faults: the bytes stay right, the limit holds, and the count ends true."""

import asyncio
import random

import pytest

from rangefetch.cache.cache import Claim
from rangefetch.protocol.segment import NAME_COST
from tests.cache.caches import MIB, Caches, records


async def stir(caches, chance, some, shards):
    lost = None
    for _ in range(40):
        step = chance.random()
        if step < 0.7:
            await asyncio.gather(*(caches.write(one, chance.choice(list(Claim))) for one in chance.sample(some, 4)))
        elif step < 0.8:
            await caches.epoch(chance.sample(some, 6))
        elif step < 0.85:
            await caches.owner(one := chance.choice(some)).remove(one, chance.choice([0, MIB // 8]))
        elif step < 0.92 and shards > 1:
            await caches.kill(number := chance.randrange(shards))
            await caches.start(number)
        else:
            caches.bring_back(lost) if lost else caches.lose(disk := chance.choice("abc"))
            lost = None if lost else disk
            await asyncio.sleep(3)
        await caches.count(chance.sample(some, 3), caches.processes[chance.randrange(shards)])
        assert caches.on_disk() <= 6 * MIB
    if lost:
        caches.bring_back(lost)


@pytest.mark.parametrize("seed", range(3))
async def test_random_work_with_kills_lost_disks_and_restarts(world, seed):
    chance, some = random.Random(seed), records("corpus", 50)
    for shards in chance.choices([1, 2, 3], k=3):
        async with Caches(world, shards, "abc", {"a": 2 * MIB}, max_size="6MiB") as caches:
            await stir(caches, chance, some, shards)
            await asyncio.sleep(3)
            files = len(caches.files())
            assert caches.coordinator.usage()[:3] == (caches.on_disk() + files * NAME_COST, 0, files)
            assert caches.on_disk("a") <= 2 * MIB and not caches.stats.corruptions
