"""What fails a read of a known object, or drops its cached bytes, is how long a fault lasts."""

import asyncio
import errno

import pytest

import rangefetch
from rangefetch.engine.reader import Reader
from rangefetch.ranges import PAGE
from tests.faults.shards import Shard, each
from tests.simulation.loop import now
from tests.simulation.origin_faults import KINDS, for_a_while
from tests.support import faults
from tests.support.content import Virtual


async def known(world, **flags):
    """Its first ten pages are cached."""
    shard, node = Shard(world.origin()), await world.node(revalidate="1s", **flags)
    await node.read(shard, 0, 10 * PAGE)
    await asyncio.sleep(2)
    shard.origin.clear_log()
    return shard, node


@pytest.mark.parametrize(("status", "seconds"), [(401, 590), (403, 590), (400, 590), (404, 55), (410, 55)])
async def test_a_refusal_that_passes_fails_no_read_and_drops_nothing(world, status, seconds):
    shard, node = await known(world)
    began, shard.origin.fault = now(), for_a_while(seconds, faults.status(status))
    cold = asyncio.create_task(node.read(shard, 40 * PAGE))
    await asyncio.sleep(1)
    await node.read(shard, 0, 10 * PAGE)
    assert now() - began < 1.5
    await cold
    assert now() - began < seconds + 2 and len(shard.origin.requests) < 2 * seconds
    shard.origin.stop()
    await node.read(shard, 0, 10 * PAGE)


@pytest.mark.parametrize(
    ("status", "deadline", "error", "seconds"),
    [(404, "10m", rangefetch.NotFound, 60), (410, "20s", rangefetch.NotFound, 20), (403, "2m", rangefetch.Denied, 120)],
)
async def test_a_refusal_that_lasts_is_believed(world, status, deadline, error, seconds):
    shard, node = await known(world, deadline=deadline)
    began, shard.origin.fault = now(), faults.status(status)
    assert str(status) in await node.fails(shard, error, 40 * PAGE)
    assert seconds <= now() - began < seconds + 2


@pytest.mark.parametrize(("status", "error"), [(404, rangefetch.NotFound), (403, rangefetch.Denied)])
async def test_an_object_that_was_never_seen_fails_at_once(world, status, error):
    shard, node, began = Shard(world.origin(fault=faults.status(status))), await world.node(), now()
    await node.fails(shard, error)
    assert now() - began < 0.1


async def test_another_etag_for_two_seconds_is_no_new_version(world):
    shard, node = await known(world)
    shard.origin.fault = for_a_while(2, faults.with_headers({"ETag": '"other"'}))
    await node.read(shard, 40 * PAGE)
    assert node.stats.changed == 0


@each("fault", {name: kind.fault for name, kind in KINDS.items() if kind.dead})
async def test_a_dead_origin_holds_up_one_cached_read_and_shows_as_down(world, fault):
    shard, node = await known(world)
    shard.origin.fault, waits = fault, []
    for _ in range(600):
        began = now()
        await node.read(shard, 0)
        waits.append(now() - began)
        await asyncio.sleep(0.2)
    assert max(waits) < 2.1 and sum(waits) < 2.5
    assert node.core.origins.registry.down() == {shard.origin.base}
    shard.origin.fault = None
    shard.replace()
    for _ in range(20):
        await node.open(shard.url)
        await asyncio.sleep(1)
    await node.read(shard, 0)
    assert not node.core.origins.registry.down()


async def test_a_pause_of_the_machine_uses_up_no_deadline(world):
    shard, node = await known(world, deadline="10s")
    shard.origin.fault = faults.slow(1)
    reading = asyncio.create_task(node.read(shard, 40 * PAGE))
    await asyncio.sleep(0.05)
    shard.origin.stop()
    world.loop.pause(3600)
    await asyncio.sleep(5)
    shard.origin.start()
    await reading


async def test_a_pause_of_the_machine_ages_what_the_origin_said(world):
    shard, node = Shard(world.origin()), await world.node(revalidate="1m")
    await node.read(shard, 0)
    shard.replace()
    world.loop.pause(3600)
    await node.read(shard, 0)


async def test_a_job_that_meets_a_full_disk_after_a_restart_waits_for_room(world):
    shard, node = Shard(world.origin(), 4_000_000), await world.node()
    job = await node.submit([(shard.url, 0, shard.size)], rate=500_000)
    await asyncio.sleep(3)
    node.disk.free = 100_000
    node = await world.restart(node)
    await asyncio.sleep(10)
    node.disk.free = node.disk.size
    await asyncio.sleep(20)
    assert node.core.jobs.find(job.id).state == "done"


async def test_a_silent_origin_does_not_hold_up_each_cached_read_until_its_mirror_is_asked(world):
    main, mirror = world.origin(latency=0.15), world.origin(latency=0.15)
    shard, file = Shard(main), {"sources": {"data": {"url": f"{main.base}/", "mirrors": [f"{mirror.base}/"]}}}
    mirror.add(shard.key, shard.content)
    node = await world.node(file=file, revalidate="0s")
    for _ in range(20):
        await node.read(shard, 0)
    main.fault, waited = faults.stall(), 0
    for _ in range(100):
        began = now()
        await node.read(shard, 0)
        waited += now() - began
        await asyncio.sleep(0.6)
    assert waited < 2.5


async def test_a_node_with_no_way_to_the_origin_learns_from_its_parent_that_a_version_is_gone(world):
    shard, server = Shard(world.origin()), world.network.add_daemon()
    server.start((await world.node(revalidate="1s")).core)
    node = await world.node(parent=server.base, revalidate="1s")
    etag = (await node.open(shard.url)).record.version_id
    shard.replace()
    node = await world.restart(node, away=2, cache_dir=str(world.folder / "empty"))
    world.network.cut_off(node)
    began, target = now(), node.core.resolver.resolve(shard.url)
    handle = await node.core.versions.open(target, Reader(600), 0, PAGE, name=etag)
    assert handle.record.version_id != etag and now() - began < 15


@pytest.mark.parametrize(("kind", "seconds"), [("403", 1.5), ("no such name", 25)])
@pytest.mark.parametrize("is_known", [True, False])
async def test_a_node_that_misses_its_parent_goes_on_once_the_origin_stops_refusing(world, kind, seconds, is_known):
    shard, server = Shard(world.origin()), world.network.add_daemon()
    server.start((await world.node()).core)
    node = await world.node(parent=server.base)
    await node.read(shard if is_known else Shard(shard.origin), 0)
    server.stop()
    shard.origin.fault, began = for_a_while(seconds, KINDS[kind].fault), now()
    await node.read(shard)
    assert now() - began < seconds + 3


@pytest.mark.parametrize("origin_is_back", [True, False])
async def test_a_job_that_could_not_be_saved_at_first_outlasts_a_later_restart(world, origin_is_back):
    shard, node = Shard(world.origin(), 4_000_000), await world.node()
    shard.origin.stop()
    node.disk.error = errno.EIO
    job = await node.submit([(shard.url, 0, shard.size)], rate=100_000)
    await asyncio.sleep(0.1)
    node.disk.error, shard.origin.up = None, origin_is_back
    await asyncio.sleep(2 if origin_is_back else 6)
    node = await world.restart(node)
    shard.origin.start()
    await asyncio.sleep(60)
    assert node.core.jobs.find(job.id).state == "done"


async def test_a_mirror_s_open_reply_is_never_taken_for_the_origin_s(world):
    main, mirror = world.origin(fault=faults.with_headers({"ETag": None})), world.origin(fault=faults.ignore_range())
    shard, file = Shard(main), {"sources": {"data": {"url": f"{main.base}/", "mirrors": [f"{mirror.base}/"]}}}
    mirror.add(shard.key, shard.content)
    node = await world.node(file=file, deadline="10s")
    await node.read(shard, 0)
    main.stop()
    for page in (5, 10):
        await node.read(shard, page * PAGE)
    main.start()
    await asyncio.sleep(2)
    for page in (20, 30):
        await node.read(shard, page * PAGE)
    assert not (await node.open(shard.url)).version.validators[""] and not node.stats.changed


@pytest.mark.parametrize(
    ("unlabelled", "labelled_later"), [("the mirror", True), ("the mirror", False), ("the origin", True)]
)
async def test_a_reply_without_a_validator_does_not_vouch_for_later_ones(world, unlabelled, labelled_later):
    main, mirror = world.origin(), world.origin()
    shard, file = Shard(main), {"sources": {"data": {"url": f"{main.base}/", "mirrors": [f"{mirror.base}/"]}}}
    mirror.add(shard.key, shard.content)
    node = await world.node(file=file, deadline="30s", revalidate="1h")
    serving = mirror if unlabelled == "the mirror" else main
    serving.fault = faults.with_headers({"ETag": None})
    await node.read(shard, 0)
    (main if serving is mirror else mirror).stop()
    await node.read(shard, 5 * PAGE)
    serving.add(shard.key, Virtual(shard.key, len(shard.content), 1))
    if labelled_later:
        serving.fault = None
    await node.fails(shard, rangefetch.Error, offset=20 * PAGE)


@pytest.mark.parametrize("status", [206, 404])
async def test_an_origin_that_says_an_object_has_changed_or_gone_is_no_longer_down(world, status):
    shard, node = Shard(world.origin()), await world.node(deadline="20s", revalidate="1h")
    await node.read(shard, 0)
    shard.origin.fault = faults.status(503)
    await node.fails(shard)
    assert node.core.origins.registry.down()
    shard.replace()
    shard.origin.fault = faults.status(404) if status == 404 else None
    before = len(shard.origin.requests)
    reading = asyncio.create_task(node.fails(shard, rangefetch.Error))
    while len(shard.origin.requests) < before + 2:
        await asyncio.sleep(0.001)
    assert not node.core.origins.registry.down()
    await reading


async def test_an_origin_that_has_sent_only_garbage_since_a_restart_holds_up_one_cached_read(world):
    origin, node = world.origin(), await world.node(revalidate="0s")
    shards = [Shard(origin) for _ in range(40)]
    for shard in shards:
        await node.read(shard)
    origin.fault, node, waited = faults.change(raw=b"hello"), await world.restart(node), 0
    for shard in shards * 3:
        began = now()
        await node.read(shard)
        waited += now() - began
        await asyncio.sleep(0.5)
    assert waited < 2.5


async def test_an_origin_that_ignores_ranges_is_read_although_a_mirror_that_serves_them_has_another_version(world):
    shard, mirror = Shard(world.origin(fault=faults.ignore_range(), latency=0.15)), world.origin()
    mirror.add(shard.key, b"0" * (shard.size + 1))
    source = {"url": f"{shard.origin.base}/", "mirrors": [f"{mirror.base}/"]}
    node = await world.node(file={"sources": {"data": source}})
    await node.read(shard, 0)
    node = await world.restart(node)
    outage = for_a_while(20, faults.status(503))  # The pauses grow until the mirror is asked in every other round.
    shard.origin.fault = faults.chain(faults.ignore_range(), outage)
    await node.read(shard, 40 * PAGE)


async def test_a_parent_s_answer_from_a_mirror_does_not_disprove_a_name_that_came_from_the_origin(world):
    shard, server = Shard(world.origin()), world.network.add_daemon()
    mirror = world.origin(fault=faults.with_headers({"ETag": '"mirror"'}))
    mirror.add(shard.key, shard.content)
    file = {"sources": {"data": {"url": f"{shard.origin.base}/", "mirrors": [f"{mirror.base}/"]}}}
    name = (await (await world.node(file=file)).open(shard.url)).record.version_id
    server.start((await world.node(file=file)).core)
    node = await world.node(file=file, parent=server.base, deadline="30s")
    shard.origin.fault = for_a_while(15, faults.status(503))
    assert await node.fetch(shard.url, 0, PAGE, name) == shard.content[:PAGE]
