"""Room for the user's own files, and for pins, with no limit given."""

import asyncio
import errno
import os
import struct

import pytest

from rangefetch.cache import quota
from rangefetch.protocol.pieces import WHOLE
from tests.faults.shards import GIB, MIB, Shard, corpus
from tests.simulation.loop import until


async def read_all(node, shards):
    for shard in shards:
        await node.read(shard, 0, shard.size)
        await asyncio.sleep(0.5)


async def pinned_on(world, **flags):
    shards, node = corpus(world.origin(), "corpus", 2, 4 * MIB), await world.node(**flags)
    job = await node.submit([(shards[0].url, 0, WHOLE)], pin="run")
    await until(lambda: job.state == "done")
    await read_all(node, shards)
    return node


async def test_by_default_a_pin_gives_way_only_to_a_disk_that_is_about_to_fill(world, caplog):
    node = await pinned_on(world, min_free=None)
    node.disk.free = 40 * GIB
    await asyncio.sleep(5)
    caplog.clear()
    await asyncio.sleep(5)
    assert 4 * MIB <= node.on_disk() < 5 * MIB and not caplog.records
    node.disk.free = GIB
    await until(lambda: node.on_disk() == 0)


async def test_a_floor_that_was_asked_for_is_kept_even_against_pins(world):
    node = await pinned_on(world, min_free="5%")
    node.disk.free = 40 * GIB
    await until(lambda: node.on_disk() == 0)


async def test_a_soft_limit_takes_no_pin(world):
    node = await pinned_on(world, min_free=None)
    node.disk.quota = lambda path: quota.Quota(100 * GIB, 0, grace=900 * GIB)
    await asyncio.sleep(5)
    assert 4 * MIB <= node.on_disk() < 5 * MIB


@pytest.mark.parametrize(("min_free", "most"), [(None, 20 * MIB), ("4MiB", 36 * MIB)])
async def test_a_quota_is_the_end_of_the_disk(world, min_free, most):
    node = await world.node(min_free=min_free)
    node.disk.quota = lambda path: quota.Quota(100 * MIB, 40 * MIB - node.on_disk())
    await read_all(node, corpus(world.origin(), "corpus", 60, MIB))
    assert most - 4 * MIB < node.on_disk() <= most


async def test_a_quota_that_shows_only_by_refusing_is_remembered_until_a_reload(world, monkeypatch):
    origin, node, refusals, write = world.origin(), await world.node(min_free=None), [], os.pwrite

    def within_quota(descriptor, data, offset):
        if len(data) > 32768 and node.on_disk() + len(data) > 40 * MIB:
            refusals.append(offset)
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        return write(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", within_quota)
    await read_all(node, corpus(origin, "first", 50, MIB))
    assert refusals and 16 * MIB < node.on_disk() <= 21 * MIB and node.core.cache.state == "ok"
    node, _ = await world.restart(node), refusals.clear()
    await read_all(node, corpus(origin, "second", 50, MIB))
    assert not refusals
    job = await node.submit([(Shard(origin, 30 * MIB).url, 0, WHOLE)])
    await until(lambda: job.reason)
    assert "its quota has" in job.reason
    monkeypatch.undo()
    node.core.configure(node.core.settings)
    await until(lambda: node.core.cache.capacity > GIB)


async def test_the_limit_holds_where_new_blocks_are_counted_late(world, monkeypatch):
    class Late:
        st_blocks = 1

        def __init__(self, status):
            self._status = status

        def __getattr__(self, name):
            return getattr(self._status, name)

    node, fstat = await world.node(max_size="8MiB"), os.fstat
    monkeypatch.setattr(os, "fstat", lambda descriptor: Late(fstat(descriptor)))
    await read_all(node, corpus(world.origin(), "corpus", 30, MIB))
    assert 6 * MIB < node.on_disk() < 9 * MIB


def test_the_tighter_of_the_user_s_and_the_group_s_quotas_counts(monkeypatch, tmp_path):
    def quotactl_fd(number, descriptor, command, owner, reply):
        hard, soft, used = {0x80000700: (4096, 2048, MIB), 0x80000701: (8192, 0, 5 * MIB)}[command.value]
        reply.raw = struct.pack("8QI4x", hard, soft, used, *[0] * 6)
        return 0

    monkeypatch.setattr(quota, "_syscall", quotactl_fd)
    assert quota.reported(tmp_path) == (2 * MIB, MIB, 2 * MIB)
