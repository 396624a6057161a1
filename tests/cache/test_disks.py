"""A cache on several disks."""

import asyncio

import pytest

from rangefetch import config
from rangefetch.cache.cache import Claim
from rangefetch.errors import Invalid
from tests.cache.caches import MIB, Caches, record, records
from tests.simulation.loop import now, until


def states(cache):
    return [disk.state for disk in cache.disks()]


@pytest.mark.parametrize("shards", [1, 3])
async def test_disks_of_different_sizes_are_each_filled_to_their_floor(world, shards):
    async with Caches(world, shards, "ab", {"a": 6 * MIB, "b": 14 * MIB}, min_free="2MiB") as caches:
        await caches.epoch(records("corpus", 80))
        assert 3.5 * MIB < caches.on_disk("a") <= 4 * MIB and 11.5 * MIB < caches.on_disk("b") <= 12 * MIB
        assert 15.5 * MIB < caches.coordinator.capacity < 16.5 * MIB
        for one in (pinned := records("pinned", 52)):
            caches.owner(one).hold(one.key, +1)
            assert await caches.write(one)
        assert await caches.count(pinned) == 52 and caches.on_disk("a") <= 4 * MIB


async def test_a_disk_that_fills_up_takes_nothing_from_another(world):
    sizes = {"a": 6 * MIB, "b": 6 * MIB}
    async with Caches(world, 2, "ab", sizes, min_free="2MiB") as caches:
        await caches.epoch(records("corpus", 40))
        before, sizes["b"] = caches.files("a"), 0
        await asyncio.sleep(3)
        assert caches.files() == before and states(caches.coordinator) == ["ok", "full"]


async def test_a_disk_that_is_added_or_moved_in_the_list_keeps_what_is_cached(world):
    async with Caches(world, disks="b") as caches:
        await caches.epoch(some := records("corpus", 20))
        await caches.coordinator.records.put_index(some[0].version_id, b"index")
    for disks in ("abc", "cab"):
        async with Caches(world, 2, disks) as caches:
            assert await caches.count(some) == 20
            assert await caches.owner(some[0]).records.get_index(some[0].version_id) == b"index"
            await caches.epoch(records(disks, 20))
            assert all(map(caches.files, "abc"))


@pytest.mark.parametrize("lost", "ab")
async def test_a_lost_disk_costs_only_its_own_bytes_and_leaves_no_second_copy_when_it_returns(world, lost):
    async with Caches(world, 2, "ab") as caches:
        await caches.epoch(some := records("corpus", 20))
        gone = len(caches.files(lost))
        caches.lose(lost)
        await asyncio.sleep(1)
        assert caches.coordinator.state == "ok" and states(caches.coordinator).count("off") == 1
        assert await caches.count(some) == caches.coordinator.usage().files == 20 - gone
        await caches.epoch(some[:10])
        await caches.owner(some[0]).records.put_index(some[0].version_id, b"index")
        caches.bring_back(lost)
        await asyncio.sleep(3)
        assert await caches.count(some) == len(caches.files()) == caches.coordinator.usage().files == 20
        assert await caches.owner(some[0]).records.get_index(some[0].version_id) == b"index"


@pytest.mark.parametrize("stuck", [0, 1])
async def test_a_disk_that_hangs_holds_up_no_job_and_no_pin(world, stuck):
    async with Caches(world, disks="ab") as caches:
        cache, some = caches.coordinator, records("corpus", 12)
        await caches.epoch(some)
        volume = cache._room.volumes[stuck]
        for queue in (volume.reads, volume.saving, volume.upkeep, volume.listing, *volume._changes):
            queue.ended = True
        assert await caches.count(some) == len(caches.files("ba"[stuck]))
        assert states(cache)[stuck] == "sick" and cache.state == "ok"
        began = now()
        assert all([await caches.write(one) for one in some]) and await caches.count(some) == 12
        assert await cache.saved_folder("pins").save("a.saved", 1) and now() - began < 3


async def test_pins_are_on_every_disk_and_one_that_was_ended_does_not_come_back(world):
    async def pins(disks):
        async with Caches(world, disks=disks) as caches:
            return {name: file.fields for name, file in (await caches.coordinator.saved_folder("pins").load()).items()}

    async with Caches(world, disks="ab") as caches:
        folder = caches.coordinator.saved_folder("pins")
        for name in ("ended", "changed", "again"):
            assert await folder.save(f"{name}.saved", 1)
        caches.lose("b")
        await until(lambda: "off" in states(caches.coordinator))
        assert await folder.remove("ended.saved") and await folder.remove("again.saved")
        assert await folder.save("changed.saved", 2) and await folder.save("again.saved", 3)
    caches.bring_back("b")
    assert await pins("bac") == await pins("b") == await pins("c") == {"again.saved": 3, "changed.saved": 2}


async def test_a_large_object_is_spread_over_the_disks(world):
    async with Caches(world, disks="abc") as caches:
        large, cache = record("large", 40 * 64 * MIB), caches.coordinator
        for start in range(0, large.size, 64 * MIB):
            assert await cache.write(large, start, bytes(16384), Claim.AHEAD)
        assert all(map(caches.files, "abc")) and await cache.segments(large) == list(range(40))
        assert [found.record async for found in cache.contents()] == [large]
        await cache.remove(large)
        assert not caches.files()


def test_folders_are_named_by_flags_commas_or_a_list(tmp_path):
    a, b, odd = (tmp_path / name for name in ("a", "b", "a,b"))
    odd.mkdir()
    for given in (
        ({"cache_dir": (str(a), str(b))}, {}, {}),
        ({"cache_dir": (f"{a},{b}",)}, {}, {}),
        ({"cache_dir": []}, {"RANGEFETCH_CACHE_DIR": f"{a}, {b}"}, {}),
        ({}, {}, {"cache_dir": [str(a), str(b)]}),
    ):
        assert config.build(*given).cache_dirs == (a, b)
    assert config.build({"cache_dir": (str(odd),)}, {}, {}).cache_dirs == (odd,)


@pytest.mark.parametrize(
    ("value", "words"),
    [("/a,/a/", "same folder"), ("/a/b,/a", "/a/b is inside /a"), ("/a,", "empty name"), ([], "expected one value")],
)
def test_folders_that_overlap_or_have_no_name_are_refused(value, words):
    with pytest.raises(Invalid, match=words):
        config.build({}, {}, {"cache_dir": value})
