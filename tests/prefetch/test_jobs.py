"""Jobs: their rules in virtual time, and their routes and files in a real daemon."""

import asyncio
import errno
import json
import random
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rangefetch
from rangefetch.corpus.spans import Spans
from rangefetch.prefetch.footprint import by_segment
from rangefetch.ranges import PAGE, SEGMENT, merge, without
from tests.prefetch import virtual
from tests.simulation.loop import now, until
from tests.support import damage, faults
from tests.support.jobs import MiB, call, ended, prefetch, shards, submit, whole
from tests.support.waiting import wait_until


def pages(spans):
    return {page for start, end in spans for page in range(start // PAGE, -(-end // PAGE))}


near_a_boundary = st.integers(SEGMENT - 9 * PAGE, SEGMENT + 9 * PAGE)


@given(st.lists(st.tuples(st.sampled_from("ab"), near_a_boundary, st.integers(1, 3 * PAGE))))
def test_reads_become_each_of_their_pages_once(reads):
    spans = list(Spans(reads))
    for url in "ab":
        wanted = pages((at, at + count) for name, at, count in reads if name == url)
        groups = list(by_segment([span[1:] for span in spans if span[0] == url], 2 * SEGMENT))
        assert all(group[0][0] // SEGMENT == (group[-1][1] - 1) // SEGMENT for group in groups)
        assert [page for group in groups for span in group for page in sorted(pages([span]))] == sorted(wanted)


some_spans = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40))).map(merge)


@given(some_spans, some_spans)
def test_spans_subtract_as_sets_do(spans, others):
    def members(some):
        return {n for span in some for n in range(*span)}

    assert members(without(spans, others)) == members(spans) - members(others)


def test_a_job_fetches_through_faults_and_a_second_one_fetches_only_what_was_damaged(origin, daemon):
    files = shards(origin, 3, 5 * MiB + 7) | {origin.add("empty", b""): b""}
    origin.fault = faults.Mix(0.2, kinds=("cut", "wrong", "errors"))
    job = prefetch(daemon, whole(files))
    assert (job["state"], job["done_bytes"], job["cached_bytes"]) == ("done", 3 * (5 * MiB + 7), 0)

    origin.fault = None
    origin.clear_log()
    job = prefetch(daemon, whole(files))
    assert (job["state"], job["cached_bytes"]) == ("done", job["total_bytes"])
    assert {request.span(1 << 40)[0] for request in origin.requests} == {0}  # Each asks for the current version.

    damage.flip(max(daemon.segments(), key=lambda path: path.stat().st_size), damage.page_at(70))
    assert prefetch(daemon, whole(files))["state"] == "done"
    assert {request.span(1 << 40) for request in origin.requests} - {(0, PAGE), (0, 1)} == {(70 * PAGE, 71 * PAGE)}
    origin.stop()
    assert all(daemon.get(url).body == content[:] for url, content in files.items())


async def assert_read(node, shard, reads):
    for url, at, count in reads:
        assert await node.fetch(url, at, count) == shard[at : at + count]


async def test_a_job_of_ranges_fetches_their_pages_and_no_others(world):
    origin, node = world.origin(), await world.node()
    (url, shard), chance = *shards(origin, 1, 1 << 34).items(), random.Random(1)
    reads = [(url, chance.randrange(len(shard) - PAGE), 9000) for _ in range(200)]
    job = await virtual.prefetch(node, Spans(reads))
    wanted = pages((at, at + count) for _, at, count in reads)
    assert pages(request.span(len(shard)) for request in origin.requests) == wanted
    assert job["total_bytes"] == len(wanted) * PAGE
    assert node.core.cache.usage().size <= job["needed_bytes"]
    origin.stop()
    await assert_read(node, shard, reads)

    job = await virtual.prefetch(node, [(url, reads[0][1], 10), (url, len(shard) - 5, 10)])
    assert job["state"] == "failed"
    assert f"the object has only {len(shard)} bytes" in job["errors"][0]


async def test_the_next_steps_of_a_run_take_the_room_of_the_last_ones(world):
    origin, node = world.origin(), await world.node(max_size="8MiB")
    ((url, shard),) = shards(origin, 1, 2 * SEGMENT).items()
    reads = [(url, at, PAGE) for at in random.Random(2).sample(range(0, len(shard), PAGE), 800)]
    for steps in reads[:400], reads[400:]:
        job = await virtual.prefetch(node, Spans(steps))
        assert job["state"] == "done", job
    origin.stop()
    await assert_read(node, shard, reads[400:])


async def test_a_job_that_only_just_fits_replaces_an_idle_corpus_and_is_all_there(world):
    origin, node = world.origin(), await world.node(max_size="16MiB")
    assert (await virtual.prefetch(node, whole(shards(origin, 3, 5 * MiB, "old"))))["state"] == "done"
    files = shards(origin, 3, 5 * MiB + 200_000)
    job = await virtual.prefetch(node, whole(files))
    assert job["state"] == "done", job
    usage = node.core.cache.usage()
    assert usage.size <= node.core.cache.capacity < usage.max_size, "the catalog has yet to get its room"
    origin.stop()
    await virtual.assert_served(node, files)


def past_the_first_page(fault):
    return faults.when(lambda request: request.span(1 << 40)[0] > 0, fault)


async def test_a_running_job_has_its_room_and_a_cancelled_one_gives_it_back(world):
    origin, node = world.origin(), await world.node(max_size="16MiB")
    origin.fault = faults.on_path("slow*", past_the_first_page(faults.stall()))
    slow, other = shards(origin, 1, 10 * MiB, "slow"), shards(origin, 1, 10 * MiB)
    first = await node.submit(whole(slow), pin="slow")
    await until(lambda: first.describe()["phase"] == "fetching")
    assert "other jobs take 10" in (await virtual.prefetch(node, whole(other)))["reason"]
    assert (await virtual.prefetch(node, whole(slow), dry_run=True))["state"] == "done"

    await node.core.jobs.cancel(first)
    assert first.describe()["state"] == "cancelled"
    origin.fault = None
    assert (await virtual.prefetch(node, whole(other)))["state"] == "done"
    assert virtual.pins(node) == {}
    assert node.core.cache.usage().held == 0


async def test_a_resumed_job_holds_what_it_held_before_it_is_sized_again(world):
    origin, first = world.origin(), await world.node()
    ranged, entire = shards(origin, 2, 2 * MiB)
    await first.fetch(ranged, 0, 2 * MiB)
    origin.fault = past_the_first_page(faults.stall())
    job = await first.submit([(ranged, PAGE, PAGE), (ranged, MiB, 3 * PAGE), *whole([entire])])
    await asyncio.sleep(1)
    held = first.core.cache.usage().held
    node = await world.restart(first, disk_latency=0.01)
    assert node.core.jobs.find(job.id).state == "sizing"
    await node.core.cache.count_all()
    assert 5 * PAGE < node.core.cache.usage().held == held < 8 * PAGE
    origin.fault = None
    assert (await virtual.ended(node.core.jobs.find(job.id)))["state"] == "done"
    assert node.core.cache.usage().held == 0


@pytest.mark.parametrize("error", [errno.ENOSPC, errno.EIO])
async def test_a_job_waits_for_a_failing_disk_only_once(world, error):
    origin, node = world.origin(latency=0.1), await world.node()
    job = await node.submit(whole(shards(origin, 200, 17 * PAGE)))  # Too large to come with their sizes.
    await until(lambda: job.state == "fetching")
    node.disk.error, began = error, now()
    report = await virtual.ended(job)
    assert report["state"] == "failed" and report["failures"] == 200
    assert now() - began < 45
    assert all("the cache's disk" in why for why in report["errors"])


async def test_a_job_waits_a_whole_deadline_for_a_dead_origin_only_once(world):
    origin, node = world.origin(), await world.node(deadline="20s")
    origin.stop()
    began = now()
    report = await virtual.prefetch(node, whole(shards(origin, 200, PAGE)))
    assert (report["state"], report["failures"]) == ("failed", 200)
    assert 20 <= now() - began < 30


def test_a_job_outlives_a_killed_daemon_and_no_secret_reaches_the_disk(origin, daemon):
    go, files = threading.Event(), shards(origin, 2, 18 * MiB)
    origin.fault = faults.when(lambda request: request.span(1 << 40)[0] >= 16 * MiB, faults.hold(go))
    signed = origin.add("signed", bytes(18 * MiB)) + "?signature=hunter2"
    id = submit(daemon, whole([*files, signed]))
    wait_until(lambda: call(daemon, "GET", f"/-/jobs/{id}")["done_bytes"] == 48 * MiB)
    daemon.kill()
    assert not any(b"hunter2" in path.read_bytes() for path in daemon.cache_dir.rglob("*") if path.is_file())

    go.set()
    origin.clear_log()
    daemon.start()
    job = ended(daemon, id)
    assert (job["state"], job["done_bytes"], job["failures"]) == ("failed", 36 * MiB, 1)
    assert "signed?...: the daemon restarted" in job["errors"][0]
    revalidation = (0, PAGE)  # Due if the kill came before the catalog's write.
    assert min({request.span(1 << 40) for request in origin.requests} - {revalidation})[0] == 16 * MiB
    origin.stop()
    daemon.restart()
    assert ended(daemon, id) == job
    assert all(daemon.get(url).body == content[:] for url, content in files.items())


async def test_an_object_that_changes_during_a_job_is_fetched_in_its_new_version(world):
    origin, node = world.origin(fault=past_the_first_page(faults.stall())), await world.node()
    (url,) = shards(origin, 1, 2 * MiB)
    job = await node.submit(whole([url]))
    await until(lambda: len(origin.requests) > 1)
    new, origin.fault = origin.add_virtual("part-0", 3 * MiB, version=1), None
    job = await virtual.ended(job)
    assert (job["state"], job["done_bytes"]) == ("done", 3 * MiB)
    origin.stop()
    await virtual.assert_served(node, {url: new})


async def test_a_rate_limit_is_never_outrun(world):
    origin, node = world.origin(), await world.node()
    began = now()
    assert (await virtual.prefetch(node, whole(shards(origin, 2, MiB)), rate=2 * MiB))["state"] == "done"
    asked = {}
    for request in origin.requests:
        asked[request.key, request.headers["range"]] = request.span(MiB)
        assert sum(end - start for start, end in asked.values()) <= 2 * MiB * (request.time - began + 0.01)


async def test_a_reader_is_served_while_a_job_has_all_the_requests_that_it_may(world):
    origin, node = world.origin(fault=faults.on_path("part-*", faults.stall())), await world.node()
    job = await node.submit(whole(shards(origin, 200, 100)))
    await until(lambda: origin.active >= 20)
    async with asyncio.timeout(0.1):
        await virtual.assert_served(node, {origin.add("live", b"now"): b"now"})
    origin.fault = None
    assert (await virtual.ended(job))["state"] == "done"


def test_stored_jobs_that_are_newer_or_damaged_do_not_stop_the_daemon(origin, daemon):
    ids = [prefetch(daemon, whole(shards(origin, 1, 10)))["id"] for _ in range(3)]
    daemon.stop()
    folder = daemon.cache_dir / "rangefetch-store/jobs"
    newer = {folder / f"{ids[0]}{ending}": b'{"format": 2}\n?' for ending in (".saved", ".reads.saved")}
    for path, content in newer.items():
        path.write_bytes(content)
    damage.flip(folder / f"{ids[1]}.saved", 100)
    daemon.start()
    assert [job["id"] for job in daemon.status()["jobs"]] == ids[2:]
    assert all(path.read_bytes() == content for path, content in newer.items())
    assert daemon.wait_for_line(ids[0], "newer rangefetch") and daemon.wait_for_line(ids[1], "is damaged")


def test_malformed_submissions_are_refused_by_name(daemon):
    for order in {}, {"kind": "job", "rate": 0}, {"kind": "job", "pin": "a\nb"}, {"kind": "job", "name": 3}:
        with pytest.raises(rangefetch.Invalid):
            call(daemon, "POST", "/-/jobs", order)
    for name, value in [
        *(("rate", rate) for rate in (True, 1.5, 2**63)),
        *(("pin_seconds", seconds) for seconds in (0, "1", float("nan"), 10**400)),
        ("dry_run", 1),
    ]:
        with pytest.raises(rangefetch.Invalid, match=name):
            call(daemon, "POST", "/-/jobs", {"kind": "job", name: value})
    id = call(daemon, "POST", "/-/jobs", {"kind": "job", "name": "not UTF-8: \udcff"})["id"]
    for piece in (
        None,
        [0, ["http://a/b"], 1, "AAAA", True, {}],
        [0, ["http://a/b"], 1, "AAAA", True, {}, {}],
        [0, [], 10**9, "", True, {}, {}],
        [0, [], 0, "\udcff", True, {}, {}],
        [0, [], 0, "", True, {"http://a/b": ["1"]}, {}],
    ):
        with pytest.raises(rangefetch.Invalid, match="piece"):
            call(daemon, "POST", f"/-/jobs/{id}/reads", {"piece": piece})
    assert daemon.get("/-/jobs", method="POST", body=json.dumps({"kind": "job"})).status in (401, 403)


async def test_a_job_ends_even_if_whoever_cancels_it_goes_away(world):
    origin, node = world.origin(), await world.node()
    origin.fault = past_the_first_page(faults.stall())
    job = await node.submit(whole(shards(origin, 1, MiB)))
    await until(lambda: job.describe()["phase"] == "fetching")
    cancelling = asyncio.ensure_future(node.core.jobs.cancel(job))
    await asyncio.sleep(0)
    cancelling.cancel()
    await until(lambda: job.state == "cancelled")
    assert node.core.cache.usage().held == 0


async def test_a_pin_ends_wholly_even_if_whoever_ends_it_goes_away(world):
    origin, node = world.origin(), await world.node()
    files = whole(shards(origin, 2, MiB))
    for turns in range(1, 12):
        assert (await virtual.prefetch(node, files, pin="run"))["pinned"]
        unpinning = asyncio.ensure_future(node.core.jobs.unpin("run"))
        for _ in range(turns):
            await asyncio.sleep(0)
        unpinning.cancel()
        await until(lambda: not virtual.pins(node))
        assert node.core.cache.usage().held == 0
