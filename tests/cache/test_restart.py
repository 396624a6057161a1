"""What the next daemon knows without counting."""

import asyncio

import pytest

from rangefetch.cache import counting
from rangefetch.cache.cache import Claim
from tests.cache.caches import MIB, Caches, content, record, records


@pytest.fixture
def scanned(monkeypatch):
    slots, scan = [], counting.scan
    monkeypatch.setattr(counting, "scan", lambda files, slot: slots.append(slot) or scan(files, slot))
    return slots


async def fill(world, shards=2, **options):
    async with Caches(world, shards, "ab", **options) as caches:
        await caches.epoch(some := records("corpus", 30))
        return some, caches.coordinator.usage()[:3]


async def test_after_a_clean_stop_nothing_is_counted_and_holds_have_ended(world, scanned):
    some, usage = await fill(world)
    for _ in range(2):
        async with Caches(world, 2, "ab") as caches:
            await asyncio.sleep(0.1)
            assert caches.coordinator.usage()[:3] == usage and await caches.count(some) == 30 and not scanned
            caches.owner(some[0]).hold(some[0].key, +1)


@pytest.mark.parametrize("shards", [1, 3])
async def test_with_other_shards_readers_are_cached_within_the_limit_while_the_files_are_counted(
    world, monkeypatch, shards
):
    some, usage = await fill(world)
    monkeypatch.setattr(counting.Counting, "scan_all", lambda _: asyncio.sleep(1))
    async with Caches(world, shards, "ab", max_size="9MiB") as caches:
        assert caches.coordinator.usage().size == usage[0]
        written = [await caches.write(one, Claim.READ) for one in records("corpus", 40)[30:]]
        assert written[0] and not written[-1] and caches.on_disk() <= 9 * MIB
        assert await caches.count(some) == 30


async def test_after_a_crash_the_files_are_counted(world):
    some, _ = await fill(world, 1)
    caches = await Caches(world, 1, "ab").__aenter__()
    grown = record("corpus/0000.bin", MIB // 4)
    await caches.coordinator.remove(grown, MIB // 8)
    await caches.kill(0)
    async with Caches(world, 1, "ab") as caches:
        assert caches.coordinator.usage().size == caches.on_disk() + 30 * 512 and await caches.count(some) == 29


DAMAGE = {
    "a file deleted": lambda folder: next(folder.glob("a/*/objects/*/*.seg")).unlink(),
    "the ledger cut": lambda folder: (path := next(folder.glob("a/*/ledger-*"))).write_bytes(path.read_bytes()[:-9]),
    "a count changed": lambda folder: (path := folder / "a/rangefetch-store/counts").write_bytes(
        bytes(byte ^ (at % 24 == 2) for at, byte in enumerate(path.read_bytes()))
    ),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
async def test_a_saved_ledger_that_does_not_fit_the_files_is_not_believed(world, scanned, damage):
    some, _ = await fill(world)
    damage(world.folder)
    async with Caches(world, 2, "ab") as caches:
        files = len(caches.files())
        assert scanned and caches.coordinator.usage()[:3] == (caches.on_disk() + files * 512, 0, files)
        assert await caches.count(some) == files


async def test_a_ledger_is_not_believed_once_another_daemon_has_used_one_of_its_disks(world):
    await fill(world, 1)
    async with Caches(world, 1, "b") as caches:
        one = next(one for one in records("corpus", 30) if one.version_id in caches.files("b")[0].name)
        await caches.coordinator.remove(one, MIB // 8)
    async with Caches(world, 1, "ab") as caches:
        assert caches.coordinator.usage().size == caches.on_disk() + 30 * 512
        assert await caches.coordinator.read(one, 0, one.size) == content(one)[: MIB // 8]
