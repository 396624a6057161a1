import asyncio
import os
import shutil

import pytest

import rangefetch
from rangefetch.protocol.pieces import WHOLE
from tests.faults.shards import Shard
from tests.prefetch import virtual
from tests.simulation.loop import until
from tests.support import faults
from tests.support.jobs import MiB, call, prefetch, shards, whole
from tests.support.waiting import wait_until


def pins(daemon):
    return {pin["name"]: pin["files"] for pin in call(daemon, "GET", "/-/jobs")["pins"]}


def test_a_pin_outlasts_pressure_changes_a_restart_and_the_catalog_until_it_is_ended(origin, start_daemon):
    daemon = start_daemon("--max-size", "8MiB", "--revalidate", "1ms")
    files = shards(origin, 2, 2 * MiB)
    assert prefetch(daemon, whole(files), pin="run")["pinned"]
    daemon.kill()
    shutil.rmtree(daemon.cache_dir / "rangefetch-store/catalog")
    daemon.start()

    origin.add_virtual("part-0", MiB, version=1)
    for url, content in shards(origin, 6, 4 * MiB, "other").items():
        assert daemon.get(url).body == content[:]
    origin.clear_log()
    assert all(daemon.get(url).body == content[:] for url, content in files.items())
    assert not [request for request in origin.requests if request.key.startswith("part")]
    assert "pins and other jobs take 4" in prefetch(daemon, whole(shards(origin, 1, 6 * MiB, "big")))["reason"]

    assert daemon.cli("cache", "unpin", "run").stdout.startswith("Unpinned 'run': 2 files")
    assert pins(daemon.restart()) == {}


async def test_readers_get_the_new_version_once_the_pin_is_ended(world):
    origin, first = world.origin(), await world.node(revalidate="1ms")
    files = shards(origin, 1, 2 * MiB)
    assert (await virtual.prefetch(first, whole(files), pin="run"))["pinned"]
    node, new = await world.restart(first), origin.add_virtual("part-0", MiB, version=1)
    await virtual.assert_served(node, files)
    await node.core.jobs.unpin("run")
    async with asyncio.timeout(30):
        while (await node.open(origin.url("part-0"))).record.size != MiB:
            await asyncio.sleep(0.1)
    await virtual.assert_served(node, {origin.url("part-0"): new})


@pytest.mark.parametrize("fate", ["replaced", "deleted"])
async def test_a_revalidation_that_ends_after_the_pinning_leaves_the_pin_alone(world, fate):
    origin, node = world.origin(), await world.node(revalidate="1ms")
    files = shards(origin, 1, MiB)
    await virtual.prefetch(node, whole(files))
    origin.fault = faults.stall()
    assert (await virtual.prefetch(node, whole(files), pin="run"))["pinned"]
    origin.add_virtual("part-0", MiB, version=1) if fate == "replaced" else origin.objects.pop("part-0")
    origin.fault = None
    origin.clear_log()
    await asyncio.sleep(120)
    assert origin.requests, "the revalidation must go on, and hear the news"
    await virtual.assert_served(node, files)


async def test_a_new_pin_takes_the_new_version_of_an_object_that_was_partly_cached(world):
    origin, node = world.origin(), await world.node()
    (url,) = shards(origin, 1, 2 * MiB)
    await node.fetch(url, 0, 10)
    new = origin.add_virtual("part-0", 3 * MiB, version=1)
    job = await virtual.prefetch(node, whole([url]), pin="run")
    assert (job["state"], job["pinned"], job["done_bytes"]) == ("done", True, 3 * MiB)
    origin.stop()
    await virtual.assert_served(node, {url: new})


async def test_a_job_names_the_pin_as_the_reason_that_it_cannot_have_a_new_version(world):
    origin, node = world.origin(), await world.node()
    (url,) = shards(origin, 1, 2 * MiB)
    await virtual.prefetch(node, [(url, 0, 10)], pin="run")
    origin.add_virtual("part-0", 2 * MiB, version=1)
    assert "A pin keeps this version" in (await virtual.prefetch(node, whole([url])))["errors"][0]
    await node.core.jobs.unpin("run")
    assert (await virtual.prefetch(node, whole([url])))["state"] == "done"


async def test_pins_grow_overlap_and_expire(world):
    node, (one, two) = await world.node(), shards(world.origin(), 2, MiB)
    for url, name in (one, "a"), (two, "a"), (two, "../b"):
        await virtual.prefetch(node, whole([url]), pin=name)
    assert virtual.pins(node) == {"a": 2, "../b": 1}
    with pytest.raises(rangefetch.NotFound, match=r"no pin called 'c'. The pins are: a, \.\./b"):
        await node.core.jobs.unpin("c")

    await virtual.prefetch(node, whole([one]), pin="a", pin_seconds=10)
    await asyncio.sleep(9)
    assert virtual.pins(node) == {"a": 2, "../b": 1}
    await until(lambda: virtual.pins(node) == {"../b": 1}, timeout=2)
    assert MiB < node.core.cache.usage().held < 2 * MiB


def test_a_pin_is_stored_again_when_the_cache_folder_vanishes(origin, daemon):
    prefetch(daemon, whole(shards(origin, 1, 10)), pin="run")
    (daemon.cache_dir / "rangefetch-store").rename(daemon.folder / "gone")
    wait_until(lambda: list(daemon.cache_dir.glob("*/pins/*.saved")))
    assert pins(daemon.restart()) == {"run": 1}


def test_a_newer_pin_is_left_untouched(origin, daemon):
    files = whole(shards(origin, 1, 10))
    prefetch(daemon, files, pin="run")
    daemon.stop()
    (path,) = daemon.cache_dir.glob("*/pins/*")
    path.write_bytes(newer := path.read_bytes().replace(b'"format": 1', b'"format": 2'))
    daemon.start()
    with pytest.raises(rangefetch.Invalid, match="newer rangefetch"):
        prefetch(daemon, files, pin="run")
    with pytest.raises(rangefetch.Invalid, match="newer rangefetch"):
        call(daemon, "POST", "/-/unpin", {"name": "run"})
    assert path.read_bytes() == newer


async def test_a_saved_pin_is_synced_with_every_folder_above_it_in_the_cache(world, monkeypatch):
    shard, node, synced = Shard(world.origin()), await world.node(), []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    job = await node.submit([(shard.url, 0, WHOLE)], pin="kept")
    await until(lambda: job.state == "done")
    (pin,) = node.core.settings.cache_dirs[0].glob("*/pins/*.saved")
    in_order = iter(synced)
    assert all(path.stat().st_ino in in_order for path in [pin, *pin.parents[:3]])
