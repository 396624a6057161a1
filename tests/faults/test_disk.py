"""A cache disk that is full, sick, slow, shared or remote makes reads slower, never wrong or failed."""

import os
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from rangefetch.ranges import PAGE
from tests.faults.shards import MIB, Shard, in_parallel, side_by_side
from tests.support.daemon import Daemon
from tests.support.programs import require, skip_or_fail
from tests.support.sabotage import Sabotage
from tests.support.waiting import wait_until


@pytest.fixture
def daemon(start_daemon, sabotage):
    return start_daemon("--deadline", "60s", launcher=sabotage.launcher)


def allocated(daemon):
    total = 0
    for path in daemon.segments():
        with suppress(FileNotFoundError):
            total += path.stat().st_blocks * 512
    return total


SICKNESSES = {
    "ENOSPC": {"write": {"errno": "ENOSPC"}},
    "EDQUOT": {"write": {"errno": "EDQUOT"}},
    "EROFS": {"write": {"errno": "EROFS"}},
    "short writes": {"write": {"short": True}},
    "a tenth of calls give EIO": {call: {"errno": "EIO", "share": 0.1} for call in ("read", "write")},
    "every call gives EIO": {call: {"errno": "EIO"} for call in ("read", "write", "open")},
    "ESTALE": {"read": {"errno": "ESTALE"}},
    "EACCES": {"open": {"errno": "EACCES"}},
}


def test_reads_pass_a_failing_disk_and_caching_returns_by_itself(tmp_path):
    def check(origin, orders):
        sabotage = Sabotage(tempfile.mkdtemp(dir=tmp_path))
        with Daemon("--deadline", "60s", launcher=sabotage.launcher) as daemon:
            old, new = Shard(origin), Shard(origin, 256 * PAGE)
            old.cache(daemon)
            sabotage.order(**orders)
            for page in range(60, 0, -1):
                old.get(daemon, page * PAGE)
                new.get(daemon, 4 * page * PAGE)
            new.read_all(daemon.client())
            assert any(map(sabotage.struck, orders))
            assert daemon.log.count("\n") < 40
            sabotage.heal()
            Shard(origin).cache(daemon)
            old.heals(daemon)
            new.heals(daemon)

    side_by_side(check, SICKNESSES)


def test_a_write_error_is_counted(daemon, sabotage, shard):
    sabotage.order(write={"errno": "ENOSPC"})
    shard.get(daemon)
    wait_until(lambda: daemon.metric("rangefetch_cache_errors_total"), "the error to be counted", timeout=20)


@pytest.mark.parametrize("name", ["ENOSPC", "EIO"])
def test_a_file_whose_first_pages_cannot_be_written_is_not_left_behind(daemon, sabotage, shard, name):
    sabotage.order(write={"errno": name, "from": PAGE})
    shard.get(daemon)
    wait_until(lambda: daemon.metric("rangefetch_cache_errors_total"), "the write to fail", timeout=20)
    assert not daemon.segments()


def test_what_a_failed_write_adds_to_a_file_is_counted(daemon, sabotage, origin):
    shard = Shard(origin, 256 * PAGE)
    shard.cache(daemon, 0, PAGE)
    before = allocated(daemon)
    sabotage.order(write={"errno": "EIO", "below": PAGE})  # The pages are written, and then their sums are not.
    shard.get(daemon, 128 * PAGE, 32 * PAGE)
    wait_until(lambda: daemon.metric("rangefetch_cache_errors_total"), "the write to fail", timeout=20)
    wait_until(lambda: daemon.status()["load"]["bytes_in_flight"] == 0, "writes to finish")
    assert before < allocated(daemon) <= daemon.status()["cache"]["size_bytes"]


def test_running_out_of_descriptors_is_not_corruption_and_evicts_nothing(daemon, sabotage, origin, shard):
    files = shard.cache(daemon)
    daemon.restart()
    sabotage.order(open={"errno": "EMFILE"})
    shard.get(daemon, 0, shard.size)
    assert sabotage.struck("open")
    sabotage.heal()
    origin.stop()
    shard.get(daemon, 0, shard.size)
    assert daemon.segments() == files
    assert daemon.metric("rangefetch_cache_corruptions_total") == 0


def test_a_disk_that_hangs_is_bypassed_while_metrics_answer(daemon, sabotage, origin):
    old, new = Shard(origin), Shard(origin, 96 * MIB)
    old.cache(daemon)
    sabotage.order(read={"delay": 3600}, write={"delay": 3600})
    try:
        in_parallel(lambda page: old.get(daemon, page * PAGE), range(32))
        new.get(daemon, 0, new.size)
        assert sabotage.struck("read")
        assert "rangefetch_cache_corruptions_total" in daemon.metrics()
    finally:
        sabotage.heal()
    Shard(origin).cache(daemon)
    old.heals(daemon)


def test_a_disk_that_hangs_does_not_hold_up_the_stop(daemon, sabotage, shard):
    sabotage.order(write={"delay": 3600})
    shard.get(daemon)
    wait_until(lambda: sabotage.struck("write"), "a write")
    assert daemon.stop() == 0


def test_no_free_inodes_frees_files_and_unreported_inodes_do_not(start_daemon, sabotage, origin):
    daemon = start_daemon("--min-free", "1MiB", launcher=sabotage.launcher)
    sabotage.order(statvfs={"f_files": 0, "f_ffree": 0, "f_favail": 0})
    shard = Shard(origin)
    wait_until(lambda: sabotage.struck("statvfs"), "a look at the disk")
    assert shard.cache(daemon)

    sabotage.order(statvfs={"f_files": 100_000, "f_ffree": 0, "f_favail": 0})
    wait_until(lambda: not daemon.segments(), "files to be given back")
    shard.read_all(daemon.client())
    sabotage.heal()
    shard.cache(daemon)


def test_the_limit_counts_allocated_blocks_of_sparse_and_tiny_files(start_daemon, origin):
    daemon = start_daemon("--max-size", "2MiB")
    client = daemon.client()
    sparse = Shard(origin, 1 << 30)
    sparse.cache(daemon, sparse.size - PAGE)
    for _ in range(400):
        Shard(origin, 10).read_all(client)
    wait_until(lambda: allocated(daemon) <= 2 * MIB, "the limit to hold")


@pytest.fixture
def tmpfs():
    """A real file system of 64 MiB."""
    with tempfile.TemporaryDirectory() as folder:
        mount = [require("mount"), "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder]
        if (result := subprocess.run(mount, capture_output=True, text=True)).returncode:
            skip_or_fail(f"cannot mount a tmpfs: {result.stderr.strip()}")
        try:
            yield Path(folder)
        finally:
            subprocess.run([require("umount"), "--lazy", folder], check=True)


def free(folder):
    stat = os.statvfs(folder)
    return stat.f_bavail * stat.f_frsize


def fill(path, size):
    """Write as a checkpoint would, until `size` or a full disk."""
    with path.open("ab", buffering=0) as file, suppress(OSError):
        while file.tell() < size:
            file.write(bytes(MIB))


def test_a_neighbour_fills_a_real_disk_no_read_fails_and_the_floor_comes_back(tmpfs, origin):
    shards = [Shard(origin, 4 * MIB) for _ in range(10)]
    checkpoint, done = tmpfs / "checkpoint", threading.Event()
    with Daemon("--min-free", "16MiB", cache_dir=tmpfs / "cache") as daemon:

        def keep_reading(client):
            while not done.wait(0.01):
                for shard in shards:
                    shard.read(client, 3 * MIB)
                    shard.get(daemon, MIB, 8 * PAGE)

        def neighbour(_):
            try:
                fill(checkpoint, 36 * MIB)
                wait_until(lambda: fill(checkpoint, 36 * MIB) or free(tmpfs) >= 16 * MIB, "the floor")
                assert checkpoint.stat().st_size >= 36 * MIB
                wait_until(lambda: fill(checkpoint, 64 * MIB) or not daemon.segments(), "an empty cache")
                fill(checkpoint, 64 * MIB)
                for shard in [*shards, Shard(origin)]:
                    shard.read_all(daemon.client())
            finally:
                done.set()

        for shard in shards:
            shard.cache(daemon)
        assert allocated(daemon) >= 40 * MIB
        in_parallel(lambda task: task(daemon.client()), [keep_reading, neighbour])
        assert daemon.wait_for_line("free")

        shards[0].read_all(daemon.restart().client())
        checkpoint.unlink()
        assert Shard(origin).cache(daemon)


def test_a_second_daemon_on_the_same_cache_is_refused_naming_the_first(start_daemon, shard):
    first = start_daemon()
    second = Daemon(cache_dir=first.cache_dir)
    try:
        second.spawn()
        assert second.process.wait(60) != 0
        assert str(first.pid) in second.log
    finally:
        second.close()
    assert shard.cache(first)


def test_where_flock_excludes_nobody_two_daemons_still_serve_exact_bytes(start_daemon, origin, tmp_path):
    sabotage = Sabotage(tmp_path / "sabotage")
    sabotage.order(flock={"ignore": True})
    options = {"cache_dir": tmp_path / "cache", "launcher": sabotage.launcher}
    daemons = [start_daemon("--max-size", "3MiB", **options) for _ in range(2)]
    shards = [Shard(origin) for _ in range(6)]

    def read(daemon):
        client = daemon.client()
        for page in range(0, 60, 6):
            for shard in shards:
                shard.read(client, page * PAGE + 1, 5 * PAGE)

    in_parallel(read, daemons * 2)


@pytest.mark.parametrize("error", ["ENOSYS", "ENOLCK", "EOPNOTSUPP"])
def test_a_file_system_without_locks_gets_a_warning_and_a_cache(start_daemon, sabotage, shard, error):
    sabotage.order(flock={"errno": error})
    daemon = start_daemon(launcher=sabotage.launcher)
    assert shard.cache(daemon)
    assert daemon.wait_for_line("WARNING", "lock")
