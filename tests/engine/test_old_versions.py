"""An old version that is still on the disk is never taken for the current one, nor for a public one."""

import asyncio
import shutil
from dataclasses import replace

import pytest

import rangefetch
from rangefetch.cache.counting import Counting
from rangefetch.origin.http.backend import HttpBackend
from rangefetch.ranges import PAGE
from tests.engine.test_held_versions import immutable, read_whole, replace_and_read
from tests.faults.shards import MIB, Shard, assert_same
from tests.support import faults
from tests.support.content import Virtual


async def restart_without_catalog(world, node, **changes):
    await asyncio.sleep(2)
    shutil.rmtree(next(node.core.settings.cache_dirs[0].glob("*/catalog")))
    return await world.restart(node, **changes)


@pytest.mark.parametrize("why", ["immutable", "one ETag for both"])
async def test_a_lock_that_is_newer_than_the_cache_gets_no_page_of_the_version_with_the_same_id(world, why):
    shard = Shard(world.origin(fault=faults.with_headers({"ETag": '"same"'})))
    node = await world.node(file=immutable(shard.origin) if why == "immutable" else None)
    await read_whole(node, shard)
    shard.replace()
    await read_whole(await world.restart(node, lock=[await (await world.node()).lock(shard.url)]), shard)


async def test_an_immutable_origin_that_contradicts_a_mirror_gets_an_id_and_pages_of_its_own(world):
    main, mirror = world.origin(), world.origin()
    shard, source = Shard(main, 2 * MIB), {"url": f"{main.base}/", "mirrors": [f"{mirror.base}/"], "immutable": True}
    mirror.add(shard.key, shard.content[:PAGE] + Virtual("stale", shard.size - PAGE)[:])
    node = await world.node(file={"sources": {"data": source}})
    main.stop()
    await node.fetch(shard.url, 0, MIB)
    name = (await node.open(shard.url)).record.version_id
    main.start()
    await asyncio.sleep(5)
    await node.fails(shard, rangefetch.ObjectChanged, shard.size - PAGE)
    await read_whole(node, shard)
    assert (await node.open(shard.url)).record.version_id != name


async def test_a_pin_holds_only_a_version_that_was_read_before_the_cache_had_been_counted(world, monkeypatch):
    shard, node, scan_all = Shard(world.origin(), 2 * MIB), await world.node(), Counting.scan_all
    await read_whole(node, shard)
    await replace_and_read(node, shard, MIB)

    async def scan_late(self):
        await asyncio.sleep(1)
        await scan_all(self)

    monkeypatch.setattr(Counting, "scan_all", scan_late)
    await (node := await world.restart(node, uncounted=True)).open(shard.url)
    await asyncio.sleep(2)
    await node.pin(shard.url)
    assert MIB <= node.core.cache.usage().held < 1.1 * MIB


@pytest.mark.parametrize("came_back", [False, True])
async def test_a_pin_keeps_its_version_when_the_catalog_is_lost(world, came_back):
    shard, node = Shard(world.origin(), MIB), await world.node()
    await read_whole(node, shard)
    other, first = (await node.open(shard.url)).record, await replace_and_read(node, shard)
    if came_back:
        other, shard.content = (await node.open(shard.url)).record, first
        shard.origin.add(shard.key, first)
        world.loop.pause(3600)
        await read_whole(node, shard)
    await node.pin(shard.url)
    await node.core.cache.remove(other, MIB // 2)  # As eviction does, which makes its file the newest.
    shard.origin.stop()
    await read_whole(await restart_without_catalog(world, node), shard)


@pytest.mark.parametrize("act", ["reads", "saves"])
async def test_a_reader_from_before_cache_rm_does_not_end_a_later_pin(world, act):
    shard, node = Shard(world.origin(), MIB), await world.node()
    stale = await node.open(shard.url)
    node.core.versions.forget(stale.target.key)
    node.core.cache.records.forget(stale.record)
    shard.replace()
    await node.pin(shard.url)
    pinned = shard.content
    shard.replace()
    if act == "saves":
        stale.save(node.core.cache)
    else:
        with pytest.raises(rangefetch.ObjectChanged):
            await node.core.reads.read(stale, node._reader, 9 * PAGE, 10 * PAGE)
    await read_whole(node, shard, pinned)
    await read_whole(await world.restart(node), shard, pinned)


async def test_an_old_revision_costs_one_request_a_read_and_is_not_current_without_the_lock(world, monkeypatch):
    monkeypatch.setattr(HttpBackend, "at_revision", lambda _, own, name: replace(own, url=f"{own.url}1", revision=name))
    shard = Shard(world.origin())
    locked, old = await (await world.node()).lock(shard.url), shard.content
    shard.origin.add(f"{shard.key}1", old)
    shard.replace()
    node = await world.node(lock=[replace(locked, revision="1")])
    await node.open(shard.url)
    shard.origin.clear_log()
    for offset in (40 * PAGE, 30 * PAGE, 20 * PAGE):
        assert_same(await node.fetch(shard.url, offset, PAGE), old[offset : offset + PAGE])
    assert len(shard.origin.requests) == 3
    await (await world.restart(node, lock=())).read(shard, 0)


async def test_pages_of_a_repository_that_became_gated_stay_private_when_the_catalog_is_lost(world):
    hub, path = world.origin(), "datasets/org/set/resolve/main/a.bin"
    shard, node = Shard(hub, key=path), await world.node(environ={"HF_ENDPOINT": hub.base, "HF_TOKEN": "dummy"})
    await node.read(shard, 0)
    hub.fault = faults.when(lambda request: "authorization" not in request.headers, faults.status(401))
    await node.read(shard, 9 * PAGE)
    node = await restart_without_catalog(world, node)
    node._reader = node._reader._replace(privileged=False)
    await node.fails(shard, rangefetch.Denied, 9 * PAGE)
