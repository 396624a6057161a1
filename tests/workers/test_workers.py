"""Real worker processes: what they take on, and that losing one costs only a retry."""

import os
import signal
import sys
import threading
from pathlib import Path

import pytest

from rangefetch.ranges import PAGE
from tests.faults.shards import MIB, Shard, assert_same, in_parallel
from tests.support import faults
from tests.support.children import children_of, is_alive
from tests.support.jobs import ended, prefetch, submit, whole
from tests.support.waiting import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they look at /proc")


def written(pid):
    """The bytes that a process has passed to `write` and its kin."""
    return int(Path(f"/proc/{pid}/io").read_text().split("wchar:")[1].split()[0])


def stream(daemon, shard):
    at = 0
    for piece in daemon.client().stream(shard.url, 0, shard.size):
        assert_same(piece, shard.content[at : at + len(piece)])
        at += len(piece)
    assert at == shard.size


def with_workers(start_daemon, origin, count, *flags):
    """A daemon whose workers have all said that they are ready, and their pids."""
    daemon = start_daemon("--workers", count, *flags)
    assert not children_of(daemon.pid)
    stream(daemon, Shard(origin, 40 * MIB))
    wait_until(lambda: daemon.metric("rangefetch_workers") == count, "the workers to start")
    origin.clear_log()
    return daemon, children_of(daemon.pid)


def spans(origin, shard):
    return sorted(request.span(shard.size) for request in origin.unhedged)


def is_on_disk(daemon, shard):
    before = daemon.status()["served_bytes"]["origin"]
    stream(daemon, shard)
    return daemon.status()["served_bytes"]["origin"] == before


@pytest.mark.parametrize("way", ["prefetch", "get", "read"])
def test_one_large_object_spreads_over_the_workers(start_daemon, start_origin, tls, tmp_path, way):
    origin = start_origin(tls=tls)
    daemon, pids = with_workers(start_daemon, origin, 2, "--ca-file", tls.ca_file)
    shard, before = Shard(origin, 130 * MIB + 5), list(map(written, pids))
    if way == "prefetch":
        assert prefetch(daemon, whole([shard.url]))["state"] == "done"
        assert is_on_disk(daemon, shard)
    elif way == "get":
        assert daemon.cli("get", shard.url, "-o", tmp_path).returncode == 0
        (path,) = tmp_path.rglob("*.bin")
        assert_same(path.read_bytes(), shard.content[:])
    else:
        stream(daemon, shard)
    assert min(written(pid) - earlier for pid, earlier in zip(pids, before, strict=True)) > 4 * MIB
    assert daemon.metric("rangefetch_workers") == 2
    assert daemon.metric("rangefetch_origin_received_bytes_total") >= 170 * MIB
    assert daemon.metric("rangefetch_cache_corruptions_total") == 0


def test_readers_and_a_job_share_the_fetch_of_each_page(start_daemon, origin):
    daemon, _ = with_workers(start_daemon, origin, 2)
    shard = Shard(origin, 40 * MIB)
    job = submit(daemon, whole([shard.url]))
    in_parallel(lambda _: stream(daemon, shard), range(3))
    assert ended(daemon, job)["state"] == "done"
    starts, ends = zip(*spans(origin, shard), strict=True)
    assert (*starts, shard.size) == (0, *ends)


def test_what_workers_receive_is_judged_like_any_other_reply(start_daemon, origin):
    daemon, _ = with_workers(start_daemon, origin, 2)
    origin.fault = faults.Mix(0.4, kinds=("cut", "wrong", "errors"))
    read, fetched = Shard(origin, 40 * MIB + 1), Shard(origin, 70 * MIB + 1)
    stream(daemon, read)
    assert prefetch(daemon, whole([fetched.url]))["state"] == "done"
    assert is_on_disk(daemon, fetched) and len(origin.fault.injected) == 3
    assert daemon.metric("rangefetch_origin_failures_total") and not daemon.metric("rangefetch_workers_lost_total")


def test_workers_keep_to_the_size_of_the_cache(start_daemon, origin):
    daemon, _ = with_workers(start_daemon, origin, 2, "--max-size", "64MiB")
    for _ in range(2):
        assert prefetch(daemon, whole([Shard(origin, 56 * MIB).url]))["state"] == "done"
        on_disk = sum(path.stat().st_blocks * 512 for path in daemon.segments())
        assert 56 * MIB <= on_disk <= 64 * MIB


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_losing_the_workers_costs_a_retry_and_is_not_held_against_the_origin(start_daemon, origin, how):
    daemon, pids = with_workers(start_daemon, origin, 2)
    shard, release = Shard(origin, 48 * MIB), threading.Event()
    shard.read(daemon.client(), 0, PAGE)
    origin.fault = faults.hold(release)
    job = submit(daemon, whole([shard.url]))
    wait_until(lambda: origin.active >= 3, "the job's requests")
    for pid in pids:
        os.kill(pid, how)
    release.set()
    assert ended(daemon, job)["state"] == "done" and is_on_disk(daemon, shard)
    wait_until(lambda: not any(map(is_alive, pids)), "the workers to be ended")
    assert daemon.metric("rangefetch_workers_lost_total") == 2
    assert daemon.metric("rangefetch_origin_failures_total", reason="worker") == 0
    assert daemon.wait_for_line("worker", "died" if how == signal.SIGKILL else "stopped answering", "sent again")

    maps = Path(f"/proc/{daemon.pid}/maps")
    wait_until(lambda: maps.read_text().count("rangefetch-arena") <= len(children_of(daemon.pid)), "their memory to go")

    def replaced():
        stream(daemon, Shard(origin, 4 * MIB))
        return len(children_of(daemon.pid)) == 2

    wait_until(replaced, "new workers")


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_the_daemon_even_if_it_is_frozen(start_daemon, origin, how):
    daemon, pids = with_workers(start_daemon, origin, 2)
    os.kill(pids[0], signal.SIGSTOP)
    daemon.stop(how)
    wait_until(lambda: not any(map(is_alive, pids)), "the workers to end")


def test_without_workers_the_daemon_does_it_all(start_daemon, origin):
    daemon, shard = start_daemon("--workers", 0), Shard(origin, 48 * MIB)
    assert prefetch(daemon, whole([shard.url]))["state"] == "done"
    assert is_on_disk(daemon, shard) and not children_of(daemon.pid)
