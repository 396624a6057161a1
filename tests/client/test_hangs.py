"""A client outlasts a cache disk that hangs, and a frozen daemon does not keep it from exiting."""

import errno
import os
import subprocess
import sys
import threading

import pytest

from rangefetch.client import disk
from rangefetch.ranges import PAGE
from tests.faults.shards import Shard
from tests.support.waiting import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has reads that refuse to wait")


@pytest.fixture
def shard(module_daemon, origin):
    (shard := Shard(origin)).cache(module_daemon)
    return shard


def served(daemon, client, read):
    """Whether the client read the cache's files itself."""
    client.close()
    before = daemon.status()["served_bytes"]["direct"]
    read()
    client._direct.flush()
    return daemon.status()["served_bytes"]["direct"] > before


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("call", ["open", "pread"])
def test_a_disk_that_hangs_is_bypassed_until_it_answers(module_daemon, shard, monkeypatch, call, remote):
    client, answers, stuck, real = module_daemon.client(), threading.Event(), [], getattr(os, call)
    client.size(shard.url)

    def hang(*arguments, **options):
        stuck.append(threading.current_thread())
        assert answers.wait(60)
        return real(*arguments, **options)

    def refuse(*_):
        raise OSError(errno.EOPNOTSUPP if remote else errno.EAGAIN, "not now")

    with monkeypatch.context() as patch:
        patch.setattr(disk, "is_remote", lambda _: remote)
        patch.setattr(disk, "preadv", refuse)
        patch.setattr(os, call, hang)
        for page in range(20):
            shard.read(client, page * PAGE, PAGE + page % 2)
        assert len(stuck) == 1 and stuck[0] is not threading.current_thread()
        answers.set()
    wait_until(lambda: served(module_daemon, client, lambda: shard.read(client)), "the disk to be used again")


@pytest.mark.parametrize(("offset", "length"), [(0, PAGE), (PAGE + 1, 40 * PAGE), (64 * PAGE, 123)])
@pytest.mark.parametrize("preadv", [disk.preadv, disk._preadv2], ids=["usual", "through ctypes"])
def test_pages_that_are_not_in_memory_are_read_too(module_daemon, shard, monkeypatch, preadv, offset, length):
    monkeypatch.setattr(disk, "preadv", preadv)
    client = module_daemon.client()
    client.size(shard.url)
    for path in module_daemon.segments():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    for _ in range(2):
        assert served(module_daemon, client, lambda: shard.read(client, offset, length))


def test_a_local_file_system_that_cannot_refuse_to_wait_costs_no_thread_for_each_read(
    module_daemon, shard, monkeypatch
):
    client, real = module_daemon.client(), os.preadv

    def without_flags(descriptor, buffers, offset, flags):
        if flags:
            raise OSError(errno.EOPNOTSUPP, "not supported")
        return real(descriptor, buffers, offset)

    monkeypatch.setattr(disk, "preadv", without_flags)
    for _ in range(3):
        shard.read(client)
    monkeypatch.setattr(disk.DiskThreads, "call", None)
    shard.read(client)


def test_a_frozen_daemon_does_not_hold_up_the_exit(daemon, origin):
    (shard := Shard(origin)).cache(daemon)
    script = """
import sys, rangefetch
clients = [rangefetch.Client() for _ in range(2)]
plan = clients[0].prefetch([(sys.argv[1], 0, 10)])
for client in clients * 2:
    client.read(sys.argv[1], 0, 10)
print(flush=True), input()
with plan:
    for client in clients:
        client.read(sys.argv[1], 0, 10)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, shard.url], env=daemon.environment, **pipes) as process:
        process.stdout.readline()
        try:
            with daemon.paused():
                process.communicate(b"\n", timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0
