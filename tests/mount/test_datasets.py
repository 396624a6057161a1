"""Small files, whole files and weights, on real mounts with several servers."""

import errno
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rangefetch.mount.client import MountClient
from tests.mount.test_mount import KIB, MIB, mapped, pread
from tests.support import faults
from tests.support.waiting import wait_until


@pytest.fixture
def bucket(start_origin):
    return start_origin(s3=True)


def of_objects(origin):
    return [request for request in origin.unhedged if "list-type" not in request.query]


def pictures(bucket, count):
    chance = random.Random(0)
    files = {f"c{number % 3}/{number}.jpg": chance.randbytes(40_000 + number) for number in range(count)}
    for name, content in files.items():
        bucket.add(f"data/{name}", content)
    return files


def test_a_listed_small_file_costs_no_request_to_stat_and_one_to_read_once(bucket, start_daemon, mount):
    files = pictures(bucket, 300)
    folder = mount(start_daemon("--revalidate", "4s", env=bucket.aws_environment), "--workers", 3, "s3://data/").folder
    assert {name: (folder / name).stat().st_size for name in files} == {name: len(one) for name, one in files.items()}
    assert not of_objects(bucket)
    assert all((folder / name).read_bytes() == content for name, content in files.items())
    assert len(files) <= len(of_objects(bucket)) <= len(files) + 8  # Until it expects them, each needs a HEAD.
    time.sleep(4)
    bucket.clear_log()
    assert all((folder / name).read_bytes() == content for name, content in files.items())
    assert len(of_objects(bucket)) < len(files) / 2 and all(one.sent <= 1 for one in of_objects(bucket))


def test_a_mounted_lock_costs_no_request_to_stat(bucket, start_daemon, mount, tmp_path):
    files, lock = pictures(bucket, 5), tmp_path / "data.lock"
    assert start_daemon(env=bucket.aws_environment).cli("lock", "s3://data/", "-o", str(lock)).returncode == 0
    bucket.clear_log()
    folder = mount(start_daemon(env=bucket.aws_environment), lock).folder
    assert all((folder / name).stat().st_size == len(content) for name, content in files.items())
    assert not bucket.requests and all((folder / name).read_bytes() == content for name, content in files.items())


@pytest.mark.parametrize("more", [0, 5, -5])
def test_a_file_that_changed_after_the_listing_opens_at_its_new_version(bucket, start_daemon, mount, more):
    (name, old), (gone, _) = pictures(bucket, 2).items()
    folder = mount(start_daemon(env=bucket.aws_environment), "--workers", 2, "s3://data/").folder
    assert (folder / name).stat().st_size == len(old)
    bucket.add(f"data/{name}", new := os.urandom(len(old) + more))
    del bucket.objects[f"data/{gone}"]
    assert (folder / name).read_bytes() == new and (folder / name).stat().st_size == len(new)
    with pytest.raises(FileNotFoundError):
        (folder / gone).read_bytes()


def test_a_key_that_cannot_be_a_name_costs_only_itself(bucket, start_daemon, mount):
    files = pictures(bucket, 2)
    bucket.add("data/" + "n" * 300, b"a note")
    mounted = mount(start_daemon(env=bucket.aws_environment), "s3://data/")
    assert all((mounted.folder / name).read_bytes() == content for name, content in files.items())
    assert "nnn" in mounted.log and "is left out" in mounted.log


@pytest.mark.parametrize("cache", ["1GiB", "1MiB"])
def test_whole_files_take_few_requests_and_can_still_be_mapped(origin, start_daemon, mount, cache):
    files = {f"{number}.npz": origin.add_virtual(f"{number}.npz", 24 * MIB + number) for number in range(4)}
    folder = mount(start_daemon("--max-size", cache), "--workers", 3, origin.base + "/{0..3}.npz").folder
    for name, content in list(files.items())[:3]:
        origin.clear_log()
        with open(folder / name, "rb") as file:
            assert b"".join(iter(lambda file=file: file.read(256 * KIB + 1), b"")) == content[:]
    assert len(origin.unhedged) < 24 and origin.bytes_sent < 1.2 * 24 * MIB
    assert mapped(folder / "3.npz", 5000, [9 * MIB, 77]).stdout == b"".join(
        files["3.npz"][at : at + 5000] for at in (9 * MIB, 77)
    )
    assert pread(folder / "3.npz", 24 * MIB - 9, MIB) == files["3.npz"][24 * MIB - 9 :]


def test_reading_ahead_asks_the_daemon_for_nothing_that_is_cached(origin, daemon, monkeypatch):
    origin.add("a.bin", random.Random(0).randbytes(MIB))
    with MountClient(daemon.socket) as client:
        version = client.current(origin.url("a.bin"))
        assert client.ensure_cached(version, 0, MIB)
        monkeypatch.setattr(client, "have_fetched", lambda *_, **__: False)
        wait_until(lambda: client.ensure_cached(version, 0, MIB), "the pages to be found")


def test_weights_that_are_read_tensor_by_tensor_take_few_requests_but_their_header_fetches_little(
    origin, daemon, mount
):
    content = origin.add_virtual("model.safetensors", 128 * MIB)
    path = mount(daemon, "--workers", 2, origin.url("model.safetensors")).folder / "model.safetensors"
    assert mapped(path, 100_000, [0]).stdout == content[:100_000] and origin.bytes_sent <= 1.1 * MIB
    offsets = random.Random(0).sample(range(0, len(content), 4 * MIB), 32)
    assert mapped(path, 4 * MIB, offsets).stdout == b"".join(content[at : at + 4 * MIB] for at in offsets)
    assert len(origin.unhedged) < 100 and origin.bytes_sent < 1.1 * len(content)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_the_readers_of_a_killed_or_frozen_server_only_wait(origin, daemon, mount, how):
    content = origin.add_virtual("a.bin", 64 * MIB)
    mounted = mount(daemon, "--workers", 3, origin.url("a.bin"))
    wait_until(lambda: len(mounted.servers()) == 3, "three servers")
    path, offsets, first = mounted.folder / "a.bin", range(MIB, 64 * MIB, 4 * MIB), set(mounted.servers())
    path.stat()
    origin.fault = faults.hold(released := threading.Event())
    with ThreadPoolExecutor(len(offsets)) as pool:
        try:
            reads = [pool.submit(pread, path, offset, 100) for offset in offsets]
            wait_until(lambda: daemon.status()["waiting"]["readers"] == len(offsets), "the reads to wait")
            for pid in first:
                os.kill(pid, how)
        finally:
            released.set()
        assert [read.result() for read in reads] == [content[offset : offset + 100] for offset in offsets]
    wait_until(lambda: len(set(mounted.servers()) - first) == 3, "three new servers")


@pytest.mark.parametrize(("room", "size"), [(12 * MIB, 9), (64 * MIB, MIB)])
def test_a_server_that_gets_no_more_threads_serves_all_the_same(origin, daemon, mount, room, size):
    content = origin.add_virtual("a.bin", 256 * MIB)
    mounted = mount(daemon, origin.url("a.bin"))
    assert pread(path := mounted.folder / "a.bin", 0, 9) == content[:9]
    (pid,) = mounted.servers()
    used = int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * resource.getpagesize()
    resource.prlimit(pid, resource.RLIMIT_AS, (used + room,) * 2)
    origin.latency, offsets = 0.1, range(MIB, 256 * MIB, 4 * MIB)
    with ThreadPoolExecutor(len(offsets)) as pool:
        assert all(pool.map(lambda at: pread(path, at, size) == content[at : at + size], offsets))
    assert mounted.servers() == [pid]
    wait_until(lambda: len(os.listdir(f"/proc/{pid}/task")) <= 3, "the idle threads to end")


CATCHES = """
import mmap, os, signal, sys
signal.signal(signal.SIGINT, lambda *_: None)
if sys.argv[2] == "stat":
    sys.exit(not os.path.exists(sys.argv[1]))
with open(sys.argv[1], "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
    mapped.madvise(mmap.MADV_RANDOM)
    mapped[-1]
"""


@pytest.mark.parametrize("how", ["stat", "map"])
def test_a_caught_sigint_hides_no_file_and_breaks_no_mapping(origin, daemon, mount, how):
    origin.add_virtual("a1.bin", MIB)
    path = mount(daemon, "--workers", 2, origin.base + "/a{0..1}.bin").folder / "a1.bin"
    assert how == "stat" or path.exists()
    origin.fault = faults.hold(released := threading.Event())
    with subprocess.Popen([sys.executable, "-c", CATCHES, path, how]) as reader:
        try:
            wait_until(lambda: daemon.status()["waiting"]["readers"], "the reader to wait")
            reader.send_signal(signal.SIGINT)
            time.sleep(1)
        finally:
            released.set()
    assert reader.returncode == 0


def test_a_listed_file_whose_origin_is_down_can_be_sized_but_not_opened(bucket, start_daemon, mount):
    ((name, content),) = pictures(bucket, 1).items()
    folder = mount(start_daemon("--deadline", "1s", env=bucket.aws_environment), "s3://data/").folder
    bucket.stop()
    (path,) = folder.rglob(os.path.basename(name))
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        path.read_bytes()
    assert path.stat().st_size == len(content)
