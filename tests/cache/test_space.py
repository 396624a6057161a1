"""A cache that is full, shrinking, or still being counted."""

import asyncio
import random

from rangefetch.cache import counting, scrub, space
from rangefetch.protocol.pieces import WHOLE
from rangefetch.ranges import PAGE, SEGMENT
from tests.faults.shards import MIB, Shard, corpus
from tests.simulation.loop import now, until


async def read_all(node, shards):
    for shard in shards:
        await node.read(shard, 0, shard.size)


async def test_a_full_cache_serves_a_first_epoch_without_writing_or_evicting(world):
    shards, node = corpus(world.origin(), "corpus", 8, SEGMENT), await world.node(max_size="2MiB")
    reads = random.Random(0).sample([(shard, at) for shard in shards for at in range(0, SEGMENT, PAGE)], 400)
    for shard, offset in reads[:200]:
        await node.read(shard, offset)
    await asyncio.sleep(10)  # The catalog is written and measured, and its size comes off the capacity.
    evicted, refused = node.stats.evicted, node.stats.not_admitted
    for shard, offset in reads[200:]:
        await node.read(shard, offset)
    assert (node.stats.evicted, node.stats.not_admitted) == (evicted, refused + 200 * PAGE)
    assert MIB < node.on_disk() <= 2 * MIB


async def test_the_limit_holds_while_a_restarted_cache_is_counted(world):
    origin, first = world.origin(), await world.node(max_size="8MiB")
    await read_all(first, corpus(origin, "old", 40, MIB // 4))
    node = await world.restart(first, uncounted=True, disk_latency=0.05)
    began = now()
    await node.submit([(Shard(origin, 2 * MIB).url, 0, WHOLE)])
    for shard in corpus(origin, "new", 40, MIB // 4):
        await node.read(shard, 0, shard.size)
        assert node.on_disk() <= 8 * MIB
    assert now() - began > 1


async def test_giving_space_back_holds_up_no_read(world):
    origin, first = world.origin(), await world.node()
    old, new = Shard(origin, 400 * SEGMENT), Shard(origin, 4 * SEGMENT)
    await first.read_together(old, range(0, old.size, SEGMENT))
    node = await world.restart(first, disk_latency=0.02, max_size="1MiB")
    await node.read(new, 0)
    await until(lambda: node.stats.evicted)
    for offset in range(2 * PAGE, 100 * PAGE, 2 * PAGE):
        began = now()
        await node.read(new, offset)
        assert now() - began < 0.1
    assert node.on_disk() > MIB
    await until(lambda: node.on_disk() <= MIB)


async def test_verifying_a_page_does_not_count_as_using_it(world):
    origin, node = world.origin(), await world.node(max_size="14MiB")
    shards, cache = corpus(origin, "old", 24, MIB // 2), node.core.cache
    await read_all(node, shards + 3 * shards[:12])
    async for version in cache.contents():
        await scrub.verify(cache, node.stats, version)
    job = await node.submit([(Shard(origin, 6 * MIB).url, 0, WHOLE)])
    await until(lambda: job.state == "done")
    origin.clear_log()
    await asyncio.sleep(10)
    await read_all(node, shards[:12])
    assert node.stats.evicted and not origin.requests


async def test_a_job_of_ranges_holds_only_them_while_training_reads_the_same_files(world):
    origin, node, chance = world.origin(), await world.node(max_size="6MiB"), random.Random(0)
    shards, origin.latency = corpus(origin, "corpus", 2, SEGMENT), 0.02
    pages = chance.sample([(shard, at) for shard in shards for at in range(0, SEGMENT, PAGE)], 2000)
    wanted, others = pages[:256], iter(pages[256:])
    for _ in range(400):
        await node.read(*next(others))
    job = await node.submit(sorted((shard.url, at, PAGE) for shard, at in wanted))
    while job.live:
        await node.read(*next(others))
    assert job.state == "done", job.progress.failures
    await asyncio.sleep(10)
    origin.clear_log()
    for shard, offset in wanted:
        await node.read(shard, offset)
    assert not origin.requests and node.on_disk() <= 6 * MIB


async def test_the_number_of_files_has_a_limit_and_a_job_makes_room_under_it(world, monkeypatch):
    monkeypatch.setattr(space, "MAX_FILES", 10)
    origin, node = world.origin(), await world.node()
    await read_all(node, corpus(origin, "old", 20, PAGE))
    assert node.core.cache.usage().files == 10
    job = await node.submit([(Shard(origin, MIB).url, 0, WHOLE)])
    await until(lambda: job.state == "done")
    assert node.core.cache.usage().files == 10


async def test_tar_indexes_outlive_their_pages_within_a_sixteenth_of_the_cache(world):
    origin, node = world.origin(), await world.node(max_size="16MiB", min_free="1GiB")
    cache, index, etags = node.core.cache, random.Random(0).randbytes(50_000), []
    for shard in corpus(origin, "tars", 40, PAGE):
        await node.read(shard, 0)
        etags.append((await node.open(shard.url)).record.version_id)
        await cache.records.put_index(etags[-1], index)
    node.disk.free = 0
    await until(lambda: node.on_disk() == 0)
    kept = [await cache.records.get_index(etag) == index for etag in etags]
    assert all(kept[-10:]) and sum(kept) * len(index) <= MIB


async def test_a_smaller_limit_costs_tar_indexes_their_excess_and_leaves_the_pages(world):
    origin, first = world.origin(), await world.node(max_size="256MiB")
    await read_all(first, shards := corpus(origin, "tars", 4, MIB // 4))
    for number in range(80):
        await first.core.cache.records.put_index(f"{number:040x}", bytes(100_000))
    node = await world.restart(first, max_size="4MiB", disk_latency=0.1)
    await asyncio.sleep(10)
    origin.clear_log()
    await read_all(node, shards)
    assert not origin.requests
    assert sum(path.stat().st_size for path in node.core.settings.cache_dirs[0].glob("*/indexes/*")) <= MIB // 4


async def test_jobs_of_ranges_that_fitted_before_a_restart_fit_after_it(world):
    origin, first = world.origin(), await world.node(max_size="8MiB")
    shards = corpus(origin, "corpus", 2, SEGMENT)
    for shard in shards:
        await first.read(shard, 0, 4 * MIB)
    reads = [[(shard.url, at, MIB) for shard in shards] for at in (10 * MIB, 20 * MIB)]
    jobs = [await first.submit(each, rate=PAGE * 8) for each in reads]
    await until(lambda: all(job.state == "fetching" for job in jobs))
    await asyncio.sleep(1)
    node = await world.restart(first)
    jobs = [node.core.jobs.find(job.id) for job in jobs]
    await until(lambda: all(job.state != "sizing" for job in jobs))
    assert node.core.cache.usage().held < 5 * MIB
    await until(lambda: not any(job.live for job in jobs))
    assert [job.state for job in jobs] == ["done", "done"]


async def test_many_callers_count_each_folder_once(world, monkeypatch):
    first, scanned, scan = await world.node(), [], counting.scan
    await read_all(first, corpus(world.origin(), "old", 20, PAGE))
    monkeypatch.setattr(counting, "scan", lambda files, prefix: scanned.append(prefix) or scan(files, prefix))
    node = await world.restart(first, uncounted=True, disk_latency=0.1)
    await asyncio.gather(*(node.core.cache.count_all() for _ in range(8)))
    assert len(scanned) == len(set(scanned)) and node.core.cache.usage().files == 20


async def test_what_is_evicted_while_it_is_listed_is_left_out(world):
    node, shard = await world.node(), Shard(world.origin(), MIB)
    await node.read(shard)
    cache, record = node.core.cache, (await node.open(shard.url)).record
    removing = asyncio.create_task(cache.remove(record))
    node.disk.latency = 0.1
    await asyncio.sleep(0.05)
    cache.records.forget(record)
    assert await cache.describe([record.version_id]) == []
    await removing


async def test_all_that_is_fetched_ahead_of_a_reader_is_written(world):
    node, shard = await world.node(disk_latency=0.005), Shard(world.origin(), 160 * MIB)
    await node.read(shard, 0, shard.size)
    await asyncio.sleep(10)
    assert node.on_disk() >= shard.size
