"""A replica is compared with what is known of a version before its bytes are mixed in."""

import asyncio

import pytest

import rangefetch
from rangefetch.ranges import PAGE
from tests.faults.shards import MIB, Shard, assert_same
from tests.support import faults

NO_VALIDATOR = faults.with_headers({"ETag": None})


def with_other_byte(content, *offsets):
    data = bytearray(content[:])
    for offset in offsets:
        data[offset] ^= 1
    return bytes(data)


async def mirrored(world, size=4 * MIB, source=None, **flags):
    main, mirror = world.origin(), world.origin()
    shard, source = Shard(main, size), {"url": f"{main.base}/", "mirrors": [f"{mirror.base}/"]} | (source or {})
    mirror.add(shard.key, shard.content)
    return shard, mirror, await world.node(file={"sources": {"data": source}}, deadline="20s", **flags)


@pytest.mark.parametrize("offset", [0, 65536, MIB + 77, 2 * MIB - 1])
@pytest.mark.parametrize("how", ["as it runs", "after a restart", "immutable"])
async def test_a_mirror_that_differs_in_one_cached_byte_is_refused_by_name(world, offset, how):
    shard, mirror, node = await mirrored(world, source={"immutable": how == "immutable"})
    mirror.add(shard.key, with_other_byte(shard.content, offset, 3 * MIB))
    await node.read(shard, 0, 2 * MIB)
    node = await world.restart(node) if how == "after a restart" else node
    shard.origin.stop()
    message = await node.fails(shard, offset=3 * MIB)
    assert f"{mirror.base}/: other bytes than" in message


async def test_a_mirror_that_has_only_answered_a_check_is_still_compared(world):
    shard, mirror, node = await mirrored(world, revalidate="1s")
    mirror.add(shard.key, with_other_byte(shard.content, MIB, 3 * MIB))
    await node.read(shard, 0, 2 * MIB)
    shard.origin.stop()
    await asyncio.sleep(2)
    await node.read(shard, 0)
    assert mirror.requests
    await (await world.restart(node)).fails(shard, offset=3 * MIB)


async def test_a_full_cache_compares_a_mirror_with_the_latest_page(world):
    shard, mirror, node = await mirrored(world, max_size="1B")
    mirror.add(shard.key, with_other_byte(shard.content, MIB, 3 * MIB))
    await node.read(shard, MIB)
    shard.origin.stop()
    assert "other bytes than" in await node.fails(shard, offset=3 * MIB)


async def test_a_mirror_with_another_digest_is_refused(world):
    shard, mirror, node = await mirrored(world)
    shard.origin.fault = faults.with_headers({"x-goog-hash": "crc32c=AAAAAQ=="})
    mirror.fault = faults.with_headers({"x-goog-hash": "crc32c=AAAAAg=="})
    await node.read(shard, 0)
    shard.origin.stop()
    assert "its crc32c is 00000002, where the object's is 00000001" in await node.fails(shard, offset=3 * MIB)


async def test_a_sound_mirror_is_compared_once_and_with_at_most_16_mib(world):
    shard, mirror, node = await mirrored(world, 64 * MIB)
    job = await node.submit([(shard.url, 0, 40 * MIB)])
    await job.task
    shard.origin.stop()
    await node.read(shard, 50 * MIB)
    assert 15 * MIB < mirror.bytes_sent <= 16 * MIB + 3 * PAGE
    mirror.clear_log()
    await (await world.restart(node)).read(shard, 60 * MIB)
    assert mirror.bytes_sent == PAGE


async def test_the_origin_is_compared_with_what_a_stale_mirror_gave_and_then_wins(world):
    shard, mirror, node = await mirrored(world)
    mirror.add(shard.key, stale := with_other_byte(shard.content, MIB, 3 * MIB))
    shard.origin.stop()
    assert_same(await node.fetch(shard.url, 0, 2 * MIB), stale[: 2 * MIB])
    name = (await node.open(shard.url)).record.version_id
    shard.origin.start()
    await asyncio.sleep(5)
    with pytest.raises(rangefetch.ObjectChanged):
        await node.fetch(shard.url, 3 * MIB, PAGE, name)
    await node.read(shard, 0, shard.size)
    with pytest.raises(rangefetch.ObjectChanged):
        await node.fetch(shard.url, 0, PAGE, name)


@pytest.mark.parametrize("changed_from", [0, 4 * PAGE], ids=["every page", "all but the first pages"])
@pytest.mark.parametrize("restarted", [False, True])
async def test_an_origin_with_no_validator_is_compared_for_each_fetch(world, changed_from, restarted):
    shard, node = Shard(world.origin(fault=NO_VALIDATOR), 2 * MIB), await world.node(revalidate="1h")
    await node.read(shard, 0, MIB)
    name = (await node.open(shard.url)).record.version_id
    node = await world.restart(node) if restarted else node
    shard.content = with_other_byte(shard.content, *range(changed_from, shard.size, PAGE))
    shard.origin.add(shard.key, shard.content)
    for offset in (shard.size - PAGE, 0):
        with pytest.raises(rangefetch.ObjectChanged):
            await node.fetch(shard.url, offset, PAGE, name)
    await node.read(shard, 0, shard.size)
    await (await world.restart(node, away=4000)).read(shard, 0, shard.size)
