"""To its users, a daemon with several shards is one daemon."""

import os
import random
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPSConnection
from pathlib import Path
from urllib.request import urlopen

import pytest
import trustme

import rangefetch
from rangefetch.ranges import PAGE
from rangefetch.urls import to_route
from tests.faults.test_checksums import sealed
from tests.support import faults, jobs
from tests.support.checksums import flip_in_object
from tests.support.gcs import Gcs
from tests.support.jobs import MiB, shards
from tests.support.waiting import wait_until


def read(connection, url, start, length):
    connection.request("GET", to_route(url), headers={"Range": f"bytes={start}-{start + length - 1}"})
    reply = connection.getresponse()
    assert reply.status == 206, reply.read()
    return reply.read()


def on_every_shard(daemon, url, start=0, length=PAGE):
    """New connections are dealt out in turn."""
    return {daemon.get(url, {"Range": f"bytes={start}-{start + length - 1}"}).body for _ in range(9)}


@pytest.mark.parametrize("listener", ["tcp", "socket"])
def test_readers_on_all_shards_share_one_fetch_of_each_page(three, start_origin, listener):
    files = shards(origin := start_origin(latency=0.01), 6, 2 * MiB, "once")
    pages = [(url, at) for url in files for at in range(0, 2 * MiB, 16 * PAGE)]

    def read_all(seed):
        with closing(three.connect(listener)) as connection:
            for url, at in random.Random(seed).sample(pages, len(pages)):
                assert read(connection, url, at, PAGE) == files[url][at : at + PAGE]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(read_all, range(8)))
    assert sorted((origin.url(one.key), one.span(2 * MiB)[0]) for one in origin.unhedged) == sorted(pages)


def test_every_shard_serves_hits_of_one_object(three, origin):
    def bytes_read(pid):
        return int(Path(f"/proc/{pid}/io").read_text().split()[1])

    content, url = origin.add_virtual("hot", 4 * MiB), origin.url("hot")
    jobs.prefetch(three, jobs.whole([url]))
    origin.clear_log()
    before = {pid: bytes_read(pid) for pid in (three.pid, *three.shards())}
    with ExitStack() as stack:
        for connection in [stack.enter_context(closing(three.connect())) for _ in range(9)]:
            assert read(connection, url, PAGE, 2 * MiB) == content[PAGE : PAGE + 2 * MiB]
    coordinator, *others = (bytes_read(pid) - count for pid, count in before.items())
    assert coordinator < MiB and len(others) == 3 and min(others) >= 2 * MiB and not origin.requests


def test_once_one_reader_has_met_a_new_version_no_shard_serves_the_old_one(three, origin):
    old, url = origin.add_virtual("replaced", MiB), origin.url("replaced")
    assert on_every_shard(three, url) == {old[:PAGE]}
    new = origin.add_virtual("replaced", MiB, version=1)
    assert three.get(url, {"Range": f"bytes={MiB - PAGE}-"}).body == new[MiB - PAGE :]
    assert on_every_shard(three, url) == {new[:PAGE]}


def test_no_shard_lets_a_client_read_a_version_that_has_failed_its_digest(start_daemon, s3_origin):
    daemon = start_daemon("--workers", "3", env=s3_origin.aws_environment)
    shard = sealed(s3_origin, 20 * PAGE, flip_in_object(5 * PAGE))
    assert jobs.prefetch(daemon, [(shard.url, 0, 100)], pin="run")["pinned"]
    shard.fails(daemon.client(), offset=0, length=shard.size)
    for client in (daemon.client() for _ in range(6)):
        client.size(shard.url)
        assert "crc32" in shard.fails(client)


def test_an_old_generation_is_served_whichever_shards_own_it_and_the_current_one(start_daemon):
    with Gcs() as gcs:
        daemon = start_daemon("--workers", "3", "--allow", "gs://public", "--revalidate", "0s", env=gcs.environment())
        gcs.versioned.add("public")
        for name in "abcdef":
            gcs.add(f"public/{name}", old := os.urandom(100))
            first = gcs.generation(f"public/{name}")
            urlopen(f"{gcs.base}/download/storage/v1/b/public/o/{name}?alt=media").close()  # The mock now keeps it.
            gcs.add(f"public/{name}", b"new")
            assert daemon.get(f"/-/gcs/storage/v1/b/public/o/{name}?alt=media&generation={first}").body == old


def test_one_tls_connection_reads_the_cold_objects_of_every_shard(start_daemon, origin, tmp_path):
    (authority := trustme.CA()).configure_trust(context := ssl.create_default_context())
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    daemon = start_daemon("--workers", "3", "--tls-listen", "127.0.0.1:0", "--tls-cert", pem, "--tls-key", pem)
    address = daemon.status()["listen"][1].removeprefix("https://")
    with closing(HTTPSConnection(address, context=context)) as connection:
        connection.connect()
        first = connection.sock
        for url, content in shards(origin, 12, 3 * MiB).items():
            assert read(connection, url, 5, 2 * MiB) == content[5 : 5 + 2 * MiB]
        assert connection.sock is first
    wait_until(lambda: daemon.status()["load"]["connections"] == 1, "both ends of the joint to close")


def test_a_batch_may_span_the_shards_and_an_error_keeps_its_kind(three, origin):
    files, client = shards(origin, 12, MiB, "batch"), three.client()
    reads = [(url, at, 100) for at in (0, 9 * PAGE) for url in files]
    assert client.read_many(reads) == [files[url][at : at + 100] for url, at, _ in reads]
    for number in range(6):
        with pytest.raises(rangefetch.NotFound, match=f"absent-{number}"):
            client.read_many([(url, 20 * PAGE, 9) for url in files] + [(origin.url(f"absent-{number}"), 0, 9)])


def test_a_plan_is_followed_across_the_shards(three, origin):
    files, client = shards(origin, 6, 4 * MiB, "planned"), three.client()
    reads = random.Random(1).sample([(url, at, PAGE) for url in files for at in range(0, 4 * MiB, 4 * PAGE)], 100)
    plan = client.prefetch(iter(reads))
    wait_until(lambda: len(origin.unhedged) == 100, "the plan to be fetched")
    for url, at, count in reads:
        assert client.read(url, at, count) == files[url][at : at + count]
    assert jobs.ended(three, plan.id)["state"] == "done" and len(origin.unhedged) == 100


def test_status_metrics_and_the_log_cover_all_shards(start_daemon, origin):
    daemon, files = start_daemon("--workers", "3"), shards(origin, 12, PAGE)
    origin.fault = faults.first(1, faults.status(500))
    for url, content in files.items():
        assert daemon.get(url).body == content[:]
    status = daemon.status()
    assert (status["pid"], status["workers"], sum(status["served_bytes"].values())) == (daemon.pid, 3, 12 * PAGE)
    assert daemon.metric("rangefetch_origin_requests_total") == len(origin.requests)
    assert daemon.metric("rangefetch_origin_failures_total") == 1 and daemon.wait_for_line("500")
    wait_until(lambda: all(url in daemon.cli("cache", "ls").stdout for url in files), "every shard's objects")


def test_a_pin_holds_with_the_origin_off_after_the_number_of_workers_has_changed(start_daemon, origin):
    daemon, files = start_daemon("--workers", "3"), shards(origin, 12, MiB)
    assert jobs.prefetch(daemon, jobs.whole(files), pin="run")["pinned"]
    origin.stop()
    for workers in ("2", "1"):
        daemon.flags = ["--workers", workers, "--revalidate", "0s", "--deadline", "20s"]
        daemon.restart()
        assert all(daemon.get(url).body == content[:] for url, content in files.items())
        wait_until(lambda: daemon.metric("rangefetch_cache_pinned_bytes") >= 12 * MiB, "the pin's bytes to be counted")


def test_a_reload_reaches_every_shard(start_daemon, origin):
    daemon, url = start_daemon("--workers", "3", config=""), origin.add("a/b", b"data")
    assert on_every_shard(daemon, url, 0, 4) == {b"data"}
    (daemon.folder / "config.toml").write_text(f'allow = ["{origin.base}/other/"]\n')
    assert daemon.cli("reload").returncode == 0
    assert {daemon.get(url, {"Range": "bytes=0-3"}).status for _ in range(9)} == {403}
