"""A shard that is killed or frozen is replaced, and none outlives its daemon."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from rangefetch.urls import to_route
from tests.support import faults, jobs
from tests.support.children import is_alive
from tests.support.jobs import MiB, shards
from tests.support.waiting import wait_until


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_client_and_a_job_only_wait_and_no_counter_falls(start_daemon, origin, how):
    daemon, read, wanted = start_daemon("--workers", "2"), shards(origin, 8, MiB), shards(origin, 8, MiB, "job")
    client = daemon.client()
    assert all(client.read(url, 0, 9) == content[:9] for url, content in read.items())
    requests, lost = daemon.metric("rangefetch_origin_requests_total"), daemon.shards()
    origin.fault = faults.hold(answer := threading.Event())
    with ThreadPoolExecutor(8) as pool:
        reads = {url: pool.submit(client.read, url, MiB // 2, 9) for url in read}
        job = jobs.submit(daemon, jobs.whole(wanted), pin="run")
        wait_until(lambda: daemon.status()["waiting"]["readers"] == 8, "the reads to be under way")
        for pid in lost:
            os.kill(pid, how)
        answer.set()
        assert daemon.metric("rangefetch_origin_requests_total") >= requests
        assert all(reads[url].result() == content[MiB // 2 : MiB // 2 + 9] for url, content in read.items())
    assert jobs.ended(daemon, job)["pinned"] and not any(map(is_alive, lost))
    assert (daemon.metric("rangefetch_workers_lost_total"), daemon.metric("rangefetch_workers")) == (2, 2)
    origin.stop()
    assert all(daemon.get(url).body == content[:] for url, content in wanted.items())


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_no_shard_outlives_the_daemon_even_if_it_is_frozen(start_daemon, how):
    daemon = start_daemon("--workers", "2")
    os.kill((pids := daemon.shards())[0], signal.SIGSTOP)
    daemon.process.send_signal(how)
    wait_until(lambda: daemon.process.poll() is not None and not any(map(is_alive, pids)), "every process to end")
    assert len(pids) == 2


def test_a_signal_to_the_whole_group_ends_no_shard_before_its_coordinator(start_daemon, origin):
    daemon, url = start_daemon("--workers", "2"), origin.add("a", b"data")
    for pid in (pids := daemon.shards()):
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            os.kill(pid, number)
    assert daemon.get(url).body == b"data" and daemon.shards() == pids


def test_old_shards_finish_their_replies_and_leave_the_port_to_the_next_daemon(start_daemon, origin):
    daemon, files = start_daemon("--linger", "--workers", "2"), shards(origin, 1, 32 * MiB)
    old, ((url, content),) = daemon.status()["pid"], files.items()
    with closing(daemon.connect()) as connection:
        connection.request("GET", to_route(url))
        reply = connection.getresponse()
        assert daemon.stop() == 0
        assert daemon.start().get(url, {"Range": "bytes=0-8"}).body == content[:9]
        assert reply.read() == content[:]
    wait_until(lambda: not is_alive(old), "the old daemon to end")


_READ_TWICE = """
import os, sys, urllib.request
def read(route):
    return urllib.request.urlopen(os.environ["RANGEFETCH_URL"] + route).read()
first = list(map(read, {routes!r}))
print(flush=True)
sys.stdin.readline()
assert list(map(read, {routes!r})) == first
"""


def test_a_run_keeps_its_versions_and_its_counts_over_all_shards_and_a_restart(node, origin, tmp_path):
    files = shards(origin, 8, 10_000)
    script = _READ_TWICE.format(routes=list(map(to_route, files)))
    run = node.run(script, "--workers", "2", "--revalidate", "0s", "--report", str(report := tmp_path / "report.json"))
    assert run.stdout.readline(), run.stderr.read()
    for number in range(8):
        origin.add_virtual(f"part-{number}", 10_000, version=1)
    os.kill(old := node.daemon_pid(), signal.SIGTERM)
    wait_until(lambda: node.daemon_pid() not in (old, None), "a new daemon")
    errors = run.communicate("\n", timeout=90)[1]
    assert run.returncode == 0, errors
    assert json.loads(report.read_text())["read_bytes"] == 2 * 8 * 10_000
