"""One limit and one pause for an origin, however many shards ask it. The ceiling follows what the origin can do."""

import asyncio
import itertools
import math
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from rangefetch.clock import Clock
from rangefetch.origin.backends import Backends
from rangefetch.origin.faults import Fault
from rangefetch.origin.health import FIRST_TRY, PREFETCH, RETRY, OriginHealth
from rangefetch.origin.http.backend import BackendSetup
from rangefetch.origin.registry import OriginRegistry
from rangefetch.origin.resolver import TargetResolver
from rangefetch.shared_table import Place, SharedTable, size_for
from rangefetch.stats import Stats
from tests.simulation.loop import now, until

BACKENDS = Backends(BackendSetup(None, Clock(), {}, ""))
RESOLVER = TargetResolver((), BACKENDS)
each_count = pytest.mark.parametrize("count", [1, 4])


class Daemon:
    """Registries on one table, whose clocks for deadlines all differ, and a model of their origin."""

    def __init__(self, world, count, most=2048):
        self.clock, self.count, self.most, self.memory = world.clock, count, most, bytearray(size_for(count))
        self.registries = [self.start(number) for number in range(count)]
        self.latency, self.fault = lambda: 0.03 * random.lognormvariate(0, 0.3), lambda: None
        self.active, self.peak, self.asked, self.done, self.tasks = 0, 0, [], [0] * count, []

    def start(self, number):
        table, settings = SharedTable(Place(number, self.count), self.memory), SimpleNamespace(offline=0, deadline=600)
        clock = replace(self.clock, now=lambda: self.clock.now() - 100 * number)
        return OriginRegistry(BACKENDS, RESOLVER, None, clock, Stats(), self.most, settings, table)

    def health(self, number, host="origin"):
        return self.registries[number].ways(RESOLVER.resolve(f"http://{host}.invalid/a"))[0].health

    async def read(self, number, rank=FIRST_TRY, health=None):
        health, clock = health or self.health(number), self.registries[number].clock
        while True:
            if slot := health.take_slot(rank, clock.now()):
                await slot
            self.active += 1
            self.peak, fault = max(self.peak, self.active), self.fault()
            self.asked.append(now())
            await asyncio.sleep(latency := self.latency())
            self.active -= 1
            health.failed(fault) if fault else health.answered(latency, clock.now())
            health.leave_slot()
            if not fault:
                self.done[number] += 1
                return
            rank = max(rank, RETRY)

    def keep_reading(self, readers, rank=FIRST_TRY, shards=None):
        async def read(number, health):
            while True:
                await self.read(number, rank, health)

        numbers = itertools.islice(itertools.cycle(shards or range(self.count)), readers)
        self.tasks += [asyncio.create_task(read(number, self.health(number))) for number in numbers]

    async def peak_after(self, seconds):
        await asyncio.sleep(seconds)
        self.peak = 0
        await asyncio.sleep(0.3)
        return self.peak


async def test_a_lone_shard_does_not_use_the_table(world):
    daemon = Daemon(world, 1)
    await daemon.read(0)
    assert type(daemon.health(0)) is OriginHealth and not any(daemon.memory)


async def test_all_shards_together_keep_to_one_limit_and_use_it(world):
    daemon = Daemon(world, 8, most=64)
    daemon.keep_reading(400)
    await asyncio.sleep(2)
    assert daemon.peak == 64 and sum(daemon.done) > 0.85 * 64 * 2 / 0.0315
    assert min(daemon.done) > 0.7 * max(daemon.done)


@pytest.mark.parametrize("most", [1, 2, 32])
async def test_a_busy_shard_starves_no_other(world, most):
    daemon = Daemon(world, 4, most)
    daemon.keep_reading(4 * most, shards=[0])
    await asyncio.sleep(1)
    async with asyncio.timeout(0.5):
        await asyncio.gather(*map(daemon.read, (1, 2, 3)))


async def test_a_reader_overtakes_another_shard_s_prefetches(world):
    daemon = Daemon(world, 2, most=1)
    daemon.keep_reading(100, PREFETCH, shards=[0])
    await asyncio.sleep(1)
    async with asyncio.timeout(0.2):
        await daemon.read(1)


async def test_a_pause_holds_for_every_shard_and_outlives_the_one_that_was_told(world):
    daemon, began = Daemon(world, 3), now()
    daemon.health(1).failed(Fault("throttled", "429", pause=5))
    assert not daemon.health(2).ready and daemon.health(2).last_fault.reason == "throttled"
    assert daemon.health(2, "other").ready
    SharedTable(Place(3, 3), daemon.memory).clear(1)
    daemon.registries[1] = daemon.start(1)
    await asyncio.gather(*map(daemon.read, range(3)))
    assert 4.99 < min(daemon.asked) - began <= max(daemon.asked) - began < 5.2


async def test_one_shard_at_a_time_probes_an_origin_that_is_down_and_all_resume(world):
    daemon = Daemon(world, 4)
    daemon.fault = lambda: Fault("connect", "refused")
    daemon.keep_reading(40)
    await asyncio.sleep(5)
    daemon.asked.clear()
    await asyncio.sleep(10)
    assert len(daemon.asked) >= 18 and min(b - a for a, b in itertools.pairwise(daemon.asked)) > 0.49
    assert all(registry.down() for registry in daemon.registries)
    daemon.fault = lambda: None
    await until(lambda: all(daemon.done), timeout=1)
    assert not any(registry.down() for registry in daemon.registries)


async def test_a_frozen_shard_does_not_keep_its_turn_to_probe(world):
    daemon = Daemon(world, 2)
    (frozen := daemon.health(0)).leave_alone(0.1)
    frozen.take_slot(FIRST_TRY, 0)
    frozen._timer.cancel()
    async with asyncio.timeout(1.5):
        await daemon.read(1)


async def test_what_one_shard_learns_of_an_origin_s_speed_holds_for_all(world):
    daemon = Daemon(world, 2)
    one, other = daemon.health(0), daemon.health(1)
    one.slow_at = daemon.registries[0].clock.now()
    assert other.slow and other.slow_at == pytest.approx(daemon.registries[1].clock.now())
    other.slow_at = -math.inf
    assert not one.slow
    await daemon.read(0)
    assert other.ready and other.answered_at == pytest.approx(daemon.registries[1].clock.now())


async def test_origins_never_share_rows_even_when_the_table_is_full(world):
    daemon = Daemon(world, 2)
    for number in range(0, 2500, 2):
        daemon.health(0, f"host-{number}").failed(Fault("throttled", "429", pause=60))
    assert not any(daemon.health(1, f"host-{number}").ready for number in range(0, 1000, 2))
    assert all(daemon.health(1, f"host-{number}").ready for number in range(1, 2500, 2))
    assert daemon.health(1, "host-2499")._most == 64


@each_count
@pytest.mark.parametrize("trouble", ["slows", "throttles"])
async def test_the_ceiling_grows_while_the_origin_keeps_up_and_then_falls_back(world, count, trouble):
    daemon = Daemon(world, count)
    daemon.keep_reading(700)
    assert await daemon.peak_after(1.5) >= 600
    if trouble == "slows":
        daemon.latency = lambda: 0.03 * max(daemon.active / 100, 1)
    else:
        daemon.fault = lambda: Fault("throttled", "503") if daemon.active > 150 else None
    assert await daemon.peak_after(3) <= 200


@each_count
async def test_the_ceiling_stays_at_an_origin_that_only_queues_more_requests(world, count):
    daemon = Daemon(world, count)
    daemon.latency = lambda: 0.03 * max(daemon.active / 20, 1)
    daemon.keep_reading(700)
    await asyncio.sleep(20)
    assert daemon.peak <= 200


@each_count
async def test_prefetches_do_not_raise_the_ceiling(world, count):
    daemon = Daemon(world, count)
    daemon.keep_reading(700, PREFETCH)
    daemon.keep_reading(20)
    await asyncio.sleep(2)
    assert 96 <= daemon.peak <= 116 and daemon.health(0)._ceiling == 128


async def test_the_ceiling_keeps_within_the_descriptors(world):
    daemon = Daemon(world, 1, most=200)
    daemon.keep_reading(700)
    assert await daemon.peak_after(1) == 200
