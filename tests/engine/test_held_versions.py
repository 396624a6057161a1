"""Versions that a lock, a pin, `immutable` or a reader holds, beside the newer ones."""

import asyncio
import contextlib
import shutil
from dataclasses import replace

import pytest

import rangefetch
from rangefetch.ranges import PAGE
from tests.faults.shards import MIB, Shard, assert_same, each
from tests.simulation.loop import now
from tests.support import faults
from tests.support.content import Virtual

RELABELLED = faults.with_headers({"ETag": '"other"'})
NO_VALIDATOR = faults.with_headers({"ETag": None})


def one_after_another(*periods):
    """Each is (seconds, fault), from now on."""
    began = now()

    def fault(request, reply):
        until = began
        for seconds, present in periods:
            if now() < (until := until + seconds):
                return present(request, reply)

    return fault


def immutable(origin):
    return {"sources": {"data": {"url": f"{origin.base}/", "immutable": True}}}


async def read_whole(node, shard, content=None):
    content = content or shard.content
    assert_same(await node.fetch(shard.url, 0, len(content)), content[:])


async def replace_and_read(node, shard, size=None):
    """Returns the old contents."""
    old = shard.content
    shard.replace(size)
    asyncio.get_running_loop().pause(3600)
    await read_whole(node, shard)
    return old


@each(
    "periods",
    {
        "403": [(5, faults.status(403))],
        "404, then another ETag": [(10, faults.status(404)), (2, RELABELLED)],
        "404 around an outage": [(1, faults.status(404)), (70, faults.status(503)), (2, faults.status(404))],
    },
)
async def test_a_locked_file_that_was_never_read_outlasts_what_a_known_file_does(world, periods):
    shard = Shard(world.origin())
    node = await world.node(lock=[await (await world.node()).lock(shard.url)])
    shard.origin.fault = one_after_another(*periods)
    await node.read(shard)


@pytest.mark.parametrize("name", ["another tag", "one of ours"])
async def test_a_wrong_if_match_does_not_end_immutable(world, name):
    shard = Shard(world.origin())
    node = await world.node(file=immutable(shard.origin))
    await read_whole(node, shard)
    await asyncio.sleep(5)
    shard.origin.fault = faults.status(404)
    shard.origin.clear_log()
    with pytest.raises(rangefetch.ObjectChanged):
        await node.open(shard.url, name=(await node.open(shard.url)).target.key * (name == "one of ours") + "0" * 16)
    for _ in range(20):
        await read_whole(node, shard)
        await asyncio.sleep(10)
    assert not shard.origin.requests


async def test_an_immutable_object_that_is_removed_keeps_its_cached_pages(world):
    shard = Shard(world.origin())
    node = await world.node(file=immutable(shard.origin))
    await node.read(shard, 0)
    shard.origin.fault = faults.status(404)
    await node.fails(shard, rangefetch.NotFound, 40 * PAGE)
    await node.read(shard, 0)


@pytest.mark.parametrize("fate", ["replaced", "removed", "replaced, and the catalog is lost"])
async def test_a_locked_version_is_served_after_a_daemon_without_the_lock_has_seen_its_end(world, fate):
    shard, node = Shard(world.origin()), await world.node()
    locked, old = await node.lock(shard.url), shard.content
    await read_whole(node, shard)
    if fate == "removed":
        del shard.origin.objects[shard.key]
        await node.read(shard, 0)
        asyncio.get_running_loop().pause(3600)
        await node.read(shard, 0)
        await asyncio.sleep(70)
        await node.fails(shard, rangefetch.NotFound)
        await (node := await world.restart(node)).fails(shard, rangefetch.NotFound)
    else:
        await replace_and_read(node, shard)
    if "catalog" in fate:
        await asyncio.sleep(1)
        shutil.rmtree(next(node.core.settings.cache_dirs[0].glob("*/catalog")))
        await read_whole(node := await world.restart(node), shard)
    shard.origin.clear_log()
    await read_whole(node := await world.restart(node, lock=[locked]), shard, old)
    assert not shard.origin.requests
    if fate != "removed":  # The newer version is still there too.
        await read_whole(await world.restart(node, lock=()), shard)
        assert shard.origin.bytes_sent < shard.size / 2


async def test_a_reply_under_way_ends_with_the_version_that_it_began_with(world):
    shard, node = Shard(world.origin(), 3 * MIB), await world.node()
    await read_whole(node, shard)
    handle = await node.open(shard.url)
    with contextlib.closing(await node.core.reads.cursor(handle, node._reader, 0, shard.size)) as cursor:
        pieces = [bytes(await cursor.next(MIB))]
        old = await replace_and_read(node, shard)
        while cursor.position < cursor.end:
            pieces.append(bytes(await cursor.next(MIB)))
    assert_same(b"".join(pieces), old[:])


async def test_an_old_version_is_the_first_to_go_for_room(world):
    origin, node = world.origin(), await world.node(max_size="8MiB")
    other, shard = Shard(origin, 2 * MIB), Shard(origin, 3 * MIB)
    for one in (other, shard):
        await read_whole(node, one)
    await replace_and_read(node, shard, 4 * MIB)
    origin.stop()
    for one in (other, shard):
        await read_whole(node, one)
    assert node.on_disk() <= 8 * MIB


@pytest.mark.parametrize("restarted", [False, True])
async def test_a_pin_holds_only_the_current_version(world, restarted):
    shard, node = Shard(world.origin(), 2 * MIB), await world.node()
    await read_whole(node, shard)
    await replace_and_read(node, shard, MIB)
    await node.pin(shard.url)
    node = await world.restart(node) if restarted else node
    await asyncio.sleep(1)
    assert MIB <= node.core.cache.usage().held < 1.1 * MIB < 3 * MIB < node.on_disk()


async def test_a_name_that_comes_back_without_a_validator_does_not_bring_old_pages_back(world):
    shard, node = Shard(world.origin(fault=NO_VALIDATOR)), await world.node()
    await read_whole(node, shard)
    first = await replace_and_read(node, shard, MIB)
    shard.content = first[:PAGE] + Virtual("third", len(first) - PAGE)[:]
    shard.origin.add(shard.key, shard.content)
    asyncio.get_running_loop().pause(3600)
    await read_whole(node, shard)


@pytest.mark.parametrize("cached_at", [None, 0, 9 * PAGE], ids=["uncached", "first page cached", "later page cached"])
@pytest.mark.parametrize("is_immutable", [False, True])
async def test_a_lock_s_first_page_is_compared_although_the_labels_fit(world, cached_at, is_immutable):
    shard = Shard(world.origin())
    node = await world.node(file=immutable(shard.origin) if is_immutable else None)
    locked = replace(await (await world.node()).lock(shard.url), first_page="0" * 16)
    if cached_at is not None:
        await node.read(shard, cached_at)
    node = await world.restart(node, lock=[locked])
    assert "The lock has" in (message := await node.fails(shard, rangefetch.ObjectChanged)) or "first bytes" in message


async def test_a_lock_s_digest_is_compared_with_the_one_that_the_origin_sends(world):
    shard = Shard(world.origin(fault=faults.with_headers({"x-goog-hash": "crc32c=AAAAAQ=="})))
    locked = await (await world.node()).lock(shard.url)
    await (await world.node(lock=[replace(locked, digests={"crc32c": "00000001"})])).read(shard)
    node = await world.node(lock=[replace(locked, digests={"crc32c": "00000002"})])
    assert "crc32c is 00000001, but the lock says 00000002" in await node.fails(shard)
