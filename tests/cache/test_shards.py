"""Several processes on the same folders."""

import asyncio
import shutil
from dataclasses import replace

import pytest

from rangefetch.cache.cache import Claim
from rangefetch.cache.catalog import Catalog
from rangefetch.ranges import PAGE, SEGMENT
from tests.cache.caches import MIB, Caches, content, record, records
from tests.simulation.loop import now, until


async def test_every_process_reports_the_whole_cache_and_lists_its_own_part(world):
    async with Caches(world, 3) as caches:
        await caches.epoch(some := records("corpus", 12))
        for cache in caches.processes.values():
            cache.hold(some[0].key, +1)
        await asyncio.sleep(1)
        (usage,) = {cache.usage()[:3] for cache in caches.processes.values()}
        assert usage[0] >= caches.on_disk() and usage[1:] == (usage[0] // 12, 12)
        assert sum(cache.disks()[0].size for cache in caches.processes.values()) == usage[0]
        for cache in caches.processes.values():
            assert {found.record async for found in cache.contents()} == {r for r in some if caches.owner(r) is cache}


async def test_another_shard_s_object_is_read_and_never_changed(world):
    async with Caches(world, 2, "abc") as caches:
        one, absent, other = record("one", slot=0), record("absent", slot=0), caches.processes[1]
        await caches.write(one)
        assert await caches.has(one, other) and await other.gaps(one, 0, one.size) == []
        assert await other.lacks(absent, 0) and await other.gaps(absent, 0, PAGE) == [(0, PAGE)]
        (path,) = caches.files()
        path.write_bytes(damaged := path.read_bytes().replace(content(one)[:64], bytes(64)))
        assert not await other.read(one, 0, PAGE) and not await other.inspect(one, 0, PAGE)
        assert other.write(one, 0, content(one), Claim.AHEAD) is None
        other.touch(one, 0, PAGE), other.records.supersede(one), await other.remove(one)
        assert path.read_bytes() == damaged and not caches.stats.corruptions and not other.disks()[0].files
        assert await caches.owner(one).records.lookup(one.key) == [one]


async def test_one_pinned_object_takes_nearly_the_whole_cache_from_the_other_shards(world):
    async with Caches(world, 4, max_size="16MiB") as caches:
        await caches.epoch(records("old", 70))
        large, began = record("large", 15 * MIB), now()
        caches.owner(large).hold(large.key, +1)
        writing = asyncio.create_task(caches.write(large))
        while not writing.done():
            assert caches.on_disk() <= 16 * MIB
            await asyncio.sleep(0.01)
        assert writing.result() and await caches.has(large) and now() - began < 1.5
        assert not await caches.write(record("more", 2 * MIB), Claim.READ)


async def test_a_job_takes_room_from_the_shard_whose_pages_were_unused_longest(world):
    async with Caches(world, 2, max_size="8MiB") as caches:
        old, used = records("old", 14, slot=1), records("used", 14, slot=0)
        for some in (old, used, used):
            await caches.epoch(some)
        assert await caches.write(record("job", 2 * MIB, slot=0))
        assert await caches.count(used) == 14


@pytest.mark.parametrize("corpus", ["new", "old"], ids=["by names", "by laps"])
async def test_readers_that_have_moved_on_get_the_room_of_another_shard_s_stale_pages(world, corpus):
    async with Caches(world, 2, max_size="8MiB") as caches:
        await caches.epoch(records("old", 32, slot=1))
        new = records(corpus, 20, slot=0)
        hits = [await caches.epoch(new, seed) for seed in range(8)]
        assert hits[-1] == 1 and caches.on_disk() <= 8 * MIB


async def test_epochs_larger_than_the_cache_hit_as_with_one_shard_and_stop_writing(world):
    async with Caches(world, 4, max_size="12MiB") as caches:
        some = records("corpus", 160, MIB // 8)
        hits = [await caches.epoch(some, seed) for seed in range(5)]
        assert min(hits[1:]) > 0.5 and caches.stats.evicted < 4 * MIB


async def test_all_shards_give_space_back_for_one_floor_and_pins_go_last(world):
    sizes = {"a": 40 * MIB}
    async with Caches(world, 3, sizes=sizes, min_free="8MiB") as caches:
        pinned = records("pinned", 8, slot=0)
        for one in pinned:
            caches.owner(one).hold(one.key, +1)
        await caches.epoch(pinned + records("corpus", 40))
        sizes["a"] = 12 * MIB
        await asyncio.sleep(3)
        assert 3 * MIB < caches.on_disk() <= 4 * MIB and await caches.count(pinned) == 8
        sizes["a"] = 9 * MIB
        await until(lambda: caches.on_disk() <= MIB)


async def test_the_limit_holds_while_a_killed_shard_is_replaced_and_counts_its_files(world):
    async with Caches(world, 2, max_size="8MiB") as caches:
        await caches.epoch(old := records("corpus", 40))
        kept = [one for one in old if caches.owner(one) is caches.processes[1] and await caches.has(one)]
        await caches.kill(1)
        await caches.epoch(records("corpus", 10, slot=0))
        job = asyncio.create_task(caches.write(record("job", MIB, slot=0)))
        starting = asyncio.create_task(caches.start(1, latency=0.2))
        while not (job.done() and starting.done()):
            assert caches.on_disk() <= 8 * MIB
            await asyncio.sleep(0.05)
        assert job.result() and await caches.count(kept) >= len(kept) - 6


async def test_shards_follow_a_folder_that_is_deleted_or_lost_and_comes_back(world):
    async with Caches(world, 2) as caches:
        await caches.epoch(some := records("corpus", 6))
        generation = caches.coordinator.generation
        shutil.rmtree(caches.folders[0])
        await until(lambda: caches.coordinator.generation != generation and not caches.coordinator.usage().size)
        await asyncio.sleep(1)
        assert [await caches.epoch(some) for _ in range(2)] == [0, 1]
        caches.lose("a")
        await until(lambda: {cache.state for cache in caches.processes.values()} == {"off"})
        caches.bring_back("a")
        await until(lambda: caches.coordinator.usage().files == 6)
        assert await caches.count(some) == 6


async def test_the_coordinator_reports_a_disk_that_fails_for_a_shard(world):
    async with Caches(world, 2) as caches:
        caches.disks[0].error = 28
        assert not await caches.write(record("one", slot=0))
        await until(lambda: caches.coordinator.state == "full")
        caches.disks[0].error = None
        await until(lambda: caches.coordinator.state == "ok")


async def test_released_shards_still_read_while_the_next_daemon_has_the_folders(world):
    async with Caches(world, 2) as first:
        await first.epoch(some := records("corpus", 6))
        for number in range(3):
            await first._tasks[number].stop()
            await first.processes[number].release()
        async with Caches(world, 3) as second:
            assert await second.count(some) == await first.count(some, first.processes[0]) == 6
            assert not await first.write(record("late"))


async def test_records_and_indexes_survive_another_number_of_shards(world):
    some = [*records("small", 8), *records("empty", 4, 0), *records("large", 4, 2 * SEGMENT)]
    async with Caches(world, 4) as caches:
        for one in some:
            caches.owner(one).records.remember(one)
            await caches.owner(one).records.put_index(one.version_id, one.url.encode())
        await caches.epoch(some[:8])
    async with Caches(world, 3) as caches:
        for one in some:
            assert await caches.owner(one).records.lookup(one.key) == [one]
            assert await caches.owner(one).records.get_index(one.version_id) == one.url.encode()


async def test_a_small_object_costs_no_catalog_write_when_it_is_learnt_confirmed_or_evicted(world, monkeypatch):
    monkeypatch.setattr(Catalog, "put_soon", lambda *_: pytest.fail("a write"))
    async with Caches(world, max_size="2MiB") as caches:
        for one in (some := records("corpus", 12)):
            assert await caches.write(one)
        caches.coordinator.records.remember(replace(some[-1], facts='{"matched": 1}'))
        caches.coordinator.records.remember(latest := replace(some[-1], facts='{"matched": 1}', checked=7.0))
        assert caches.stats.evicted
    async with Caches(world) as caches:
        assert await caches.coordinator.records.lookup(latest.key) == [latest]


async def test_a_pin_keeps_the_record_of_a_small_object_whose_file_is_lost(world):
    async with Caches(world) as caches:
        await caches.write(one := record("one"))
        caches.coordinator.hold(one.key, +1, pin=True)
    caches.files()[0].unlink()
    async with Caches(world) as caches:
        assert await caches.coordinator.records.lookup(one.key) == [one]
