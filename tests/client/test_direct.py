"""A client that reads thousands of segments keeps them open, within its share of the descriptors."""

import contextlib
import os
import resource
import sys

import pytest

from rangefetch.client.disk import Disk
from rangefetch.ranges import PAGE, SEGMENT
from tests.faults.shards import Shard
from tests.support.waiting import wait_until


def open_segments(daemon):
    links = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # It has been closed since.
            links[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return [number for number, path in links.items() if path.startswith(f"{daemon.cache_dir.resolve()}/")]


@pytest.mark.skipif(sys.platform != "linux", reason="it looks at /proc")
@pytest.mark.parametrize(("limit", "most"), [(1024, 129), (2200, 129 + 76), (4096, 300)])
def test_descriptors_are_bounded_and_given_back_and_every_hit_is_reported(daemon, origin, limit, most):
    shard, limits = Shard(origin, 300 * SEGMENT), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        client = daemon.client()
        client.read_many([(shard.url, at, PAGE) for at in range(0, shard.size, SEGMENT)])
        with client._direct._flushing:  # So that none is closed in turn meanwhile.
            for at in 2 * [*range(0, shard.size, SEGMENT)]:
                shard.read(client, at)
            opened = open_segments(daemon)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(opened) == most and sum(number < 1024 for number in opened) <= 129
    wait_until(lambda: not open_segments(daemon), "the idle client to close its files")
    assert daemon.status()["served_bytes"]["direct"] == 600 * PAGE


def test_a_client_that_keeps_missing_seldom_waits_for_the_disk_and_a_hit_ends_that(daemon, origin):
    shard, client, trips = Shard(origin, 100 * SEGMENT), daemon.client(), []
    shard.read(client, 0)
    (folder,) = client._channel.hello["objects"]
    disk = client._direct._segments.disks[folder] = Disk(folder)
    disk.remote, on_thread = True, disk.threads.call  # Every look at the cache's files then needs a thread.
    disk.threads.call = lambda function: trips.append(found := on_thread(function) or None) or found
    for number in range(1, 65):
        shard.read(client, number * SEGMENT)
    assert trips == [None] * 19
    for _ in range(20):
        shard.read(client, 0)
    shard.read(client, 70 * SEGMENT)
    assert set(trips[19:-1]) == {shard.content[:PAGE]} and trips[-1] is None
