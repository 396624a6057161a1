"""Jobs in a real daemon, submitted as the command submits them."""

import json
import random
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rangefetch
from rangefetch.corpus.spans import Spans
from rangefetch.prefetch.footprint import by_segment
from rangefetch.ranges import PAGE, SEGMENT, merge, without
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


def test_a_job_of_ranges_fetches_their_pages_and_no_others(origin, daemon):
    (url, shard), chance = *shards(origin, 1, 1 << 34).items(), random.Random(1)
    reads = [(url, chance.randrange(len(shard) - PAGE), 9000) for _ in range(200)]
    job = prefetch(daemon, Spans(reads))
    wanted = pages((at, at + count) for _, at, count in reads)
    assert pages(request.span(len(shard)) for request in origin.requests) == wanted
    assert job["total_bytes"] == len(wanted) * PAGE
    assert daemon.metric("rangefetch_cache_size_bytes") <= job["needed_bytes"]
    origin.stop()
    assert daemon.client().read_many(reads) == [shard[at : at + count] for _, at, count in reads]

    job = prefetch(daemon, [(url, reads[0][1], 10), (url, len(shard) - 5, 10)])
    assert job["state"] == "failed"
    assert f"the object has only {len(shard)} bytes" in job["errors"][0]


def test_the_next_steps_of_a_run_take_the_room_of_the_last_ones(origin, start_daemon):
    daemon = start_daemon("--max-size", "8MiB")
    ((url, shard),) = shards(origin, 1, 2 * SEGMENT).items()
    order = random.Random(2).sample(range(0, len(shard), PAGE), 800)
    for offsets in order[:400], order[400:]:
        job = prefetch(daemon, Spans((url, at, PAGE) for at in offsets))
        assert job["state"] == "done", job
    origin.stop()
    assert all(daemon.client().read(url, at, PAGE) == shard[at : at + PAGE] for at in order[400:])


def test_a_job_that_only_just_fits_replaces_an_idle_corpus_and_is_all_there(origin, start_daemon):
    daemon = start_daemon("--max-size", "16MiB")
    assert prefetch(daemon, whole(shards(origin, 3, 5 * MiB, "old")))["state"] == "done"
    files = shards(origin, 3, 5 * MiB + 200_000)
    job = prefetch(daemon, whole(files))
    assert job["state"] == "done", job
    cache = daemon.status()["cache"]
    assert cache["size_bytes"] <= cache["capacity_bytes"] < cache["max_bytes"], "the catalog has yet to get its room"
    origin.stop()
    assert all(daemon.get(url).body == content[:] for url, content in files.items())


def past_the_first_page(fault):
    return faults.when(lambda request: request.span(1 << 40)[0] > 0, fault)


def test_a_running_job_has_its_room_and_a_cancelled_one_gives_it_back(origin, start_daemon):
    daemon, go = start_daemon("--max-size", "16MiB"), threading.Event()
    origin.fault = faults.on_path("slow*", past_the_first_page(faults.hold(go)))
    slow, other = shards(origin, 1, 10 * MiB, "slow"), shards(origin, 1, 10 * MiB)
    first = submit(daemon, whole(slow), pin="slow")
    wait_until(lambda: call(daemon, "GET", f"/-/jobs/{first}")["phase"] == "fetching")
    assert "other jobs take 10" in prefetch(daemon, whole(other))["reason"]
    assert prefetch(daemon, whole(slow), dry_run=True)["state"] == "done"

    assert call(daemon, "DELETE", f"/-/jobs/{first}")["state"] == "cancelled"
    go.set()
    assert prefetch(daemon, whole(other))["state"] == "done"
    assert call(daemon, "GET", "/-/jobs")["pins"] == []
    assert daemon.metric("rangefetch_cache_pinned_bytes") == 0


def test_a_job_outlives_a_killed_daemon_and_no_secret_reaches_the_disk(origin, daemon):
    go, files = threading.Event(), shards(origin, 2, 6 * MiB)
    origin.fault = faults.when(lambda request: request.span(1 << 40)[0] >= 4 * MiB, faults.hold(go))
    signed = origin.add("signed", bytes(6 * MiB)) + "?signature=hunter2"
    id = submit(daemon, whole([*files, signed]))
    wait_until(lambda: call(daemon, "GET", f"/-/jobs/{id}")["done_bytes"] == 12 * MiB)
    daemon.kill()
    assert not any(b"hunter2" in path.read_bytes() for path in daemon.cache_dir.rglob("*") if path.is_file())

    go.set()
    origin.clear_log()
    daemon.start()
    job = ended(daemon, id)
    assert (job["state"], job["done_bytes"], job["failures"]) == ("failed", 12 * MiB, 1)
    assert "signed?...: the daemon restarted" in job["errors"][0]
    revalidation = (0, PAGE)  # Due if the kill came before the catalog's write.
    assert min({request.span(1 << 40) for request in origin.requests} - {revalidation})[0] == 4 * MiB
    origin.stop()
    daemon.restart()
    assert ended(daemon, id) == job
    assert all(daemon.get(url).body == content[:] for url, content in files.items())


def test_an_object_that_changes_during_a_job_is_fetched_in_its_new_version(origin, daemon):
    go, (url,) = threading.Event(), shards(origin, 1, 2 * MiB)

    def later(request, reply):
        go.wait(120)
        return origin.reply(request)

    origin.fault = past_the_first_page(later)
    id = submit(daemon, whole([url]))
    wait_until(lambda: len(origin.requests) > 1)
    new = origin.add_virtual("part-0", 3 * MiB, version=1)
    go.set()
    job = ended(daemon, id)
    assert (job["state"], job["done_bytes"]) == ("done", 3 * MiB)
    origin.stop()
    assert daemon.get(url).body == new[:]


def test_a_rate_limit_is_never_outrun(origin, daemon):
    began = time.monotonic()
    assert prefetch(daemon, whole(shards(origin, 2, MiB)), rate=2 * MiB)["state"] == "done"
    asked = {}
    for request in origin.requests:
        asked[request.key, request.headers["range"]] = request.span(MiB)
        assert sum(end - start for start, end in asked.values()) <= 2 * MiB * (request.time - began + 0.01)


def test_a_reader_is_served_while_a_job_has_all_the_requests_that_it_may(origin, daemon):
    go = threading.Event()
    origin.fault = faults.on_path("part-*", faults.hold(go))
    id = submit(daemon, whole(shards(origin, 200, 100)))
    wait_until(lambda: origin.active >= 20)
    assert daemon.get(origin.add("live", b"now")).body == b"now"
    go.set()
    assert ended(daemon, id)["state"] == "done"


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
    id = call(daemon, "POST", "/-/jobs", {"kind": "job"})["id"]
    for piece in None, [0, ["http://a/b"], 1, "AAAA", True, {}], [0, [], 10**9, "", True, {}]:
        with pytest.raises(rangefetch.Invalid, match="piece"):
            call(daemon, "POST", f"/-/jobs/{id}/reads", {"piece": piece})
    assert daemon.get("/-/jobs", method="POST", body=json.dumps({"kind": "job"})).status in (401, 403)
