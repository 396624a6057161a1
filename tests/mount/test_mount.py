"""Real mounts. A mapping is read in another process, since a page fault holds the GIL that the origin needs."""

import errno
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from rangefetch.errors import Unavailable
from rangefetch.mount import device
from tests.support import faults
from tests.support.mount import forget_pages, is_mounted, require_fuse
from tests.support.programs import require
from tests.support.waiting import wait_until

KIB, MIB = 2**10, 2**20
SLICES = """
import mmap, sys
with open(sys.argv[1], "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
    for offset in map(int, sys.argv[3:]):
        sys.stdout.buffer.write(mapped[offset : offset + int(sys.argv[2])])
"""


def mapped(path, length, offsets):
    command = [sys.executable, "-c", SLICES, path, *map(str, [length, *offsets])]
    return subprocess.run(command, capture_output=True, timeout=120)


def pread(path, offset, length):
    with open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), length, offset)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_tree_is_what_get_writes_and_cannot_be_changed(start_origin, daemon, mount, tmp_path):
    objects = {"a/x.bin": os.urandom(3 * MIB + 1), "a/b/é y.bin": b"small", "empty.bin": b""}
    origin = start_origin(objects)
    corpus = [origin.url(key) for key in objects]
    folder = mount(daemon, *corpus).folder
    assert daemon.cli("get", *corpus, "-o", str(tmp_path / "got")).returncode == 0
    assert files_in(folder) == files_in(tmp_path / "got") == objects
    assert not (folder / "absent").exists()
    for change in (lambda: open(folder / "empty.bin", "r+b"), (folder / "new").mkdir, (folder / "empty.bin").unlink):  # noqa: SIM115
        with pytest.raises(OSError) as raised:
            change()
        assert raised.value.errno == errno.EROFS


def test_a_large_corpus_is_listed_with_no_request(origin, daemon, mount):
    content = origin.add_virtual("part-7777.bin", 100)
    folder = mount(daemon, origin.base + "/part-{0000..9999}.bin").folder
    assert sorted(os.listdir(folder)) == [f"part-{number:04}.bin" for number in range(10_000)]
    assert origin.requests == []
    assert (folder / "part-7777.bin").read_bytes() == content[:]
    assert len(origin.requests) == 1


@pytest.mark.parametrize(("length", "shift", "most"), [(16, 0, 1.25), (16, 6002, 2.25), (64, 6002, 1.5)])
def test_shuffled_slices_fetch_little_more_than_themselves(origin, daemon, mount, length, shift, most):
    content, length = origin.add_virtual("a.bin", 1024 * MIB), length * KIB
    offsets = [number * length + shift for number in random.Random(0).sample(range(len(content) // length - 1), 60)]
    done = mapped(mount(daemon, origin.url("a.bin")).folder / "a.bin", length, offsets)
    assert done.stdout == b"".join(content[offset : offset + length] for offset in offsets)
    assert origin.bytes_sent <= most * length * len(offsets)


def test_a_mapping_whose_slices_are_copied_backwards_is_fetched_ahead_too(origin, daemon, mount):
    """glibc's memcpy does that for some addresses of its destination."""
    content = origin.add_virtual("a.bin", 32 * MIB)
    offsets = [at + MIB - back for at in range(0, len(content), MIB) for back in range(4 * KIB, MIB + 1, 4 * KIB)]
    done = mapped(mount(daemon, origin.url("a.bin")).folder / "a.bin", 4 * KIB, offsets)
    assert done.stdout == b"".join(content[at : at + 4 * KIB] for at in offsets)
    assert len(origin.requests) < len(content) / (128 * KIB) and origin.bytes_sent < 1.1 * len(content)


def test_a_sequential_mapping_is_fetched_ahead_in_large_requests(origin, daemon, mount):
    content = origin.add_virtual("a.bin", 64 * MIB + 5)
    done = mapped(mount(daemon, origin.url("a.bin")).folder / "a.bin", MIB, range(0, len(content), MIB))
    assert done.stdout == content[:]
    assert len(origin.requests) < len(content) / (256 * KIB) and origin.bytes_sent < 1.1 * len(content)


def test_a_slow_miss_holds_up_no_other_read_and_its_reader_can_be_killed(origin, daemon, mount):
    slow, other = origin.add_virtual("slow.bin", MIB), origin.add_virtual("other.bin", MIB)
    folder = mount(daemon, origin.base + "/{slow,other}.bin").folder
    assert pread(folder / "slow.bin", 0, 10) == slow[:10]
    asked = len(origin.requests)
    origin.fault = faults.on_path("slow.bin", faults.hold(released := threading.Event()))
    with subprocess.Popen([sys.executable, "-c", SLICES, folder / "slow.bin", "10", "500000"]) as reader:
        try:
            wait_until(lambda: len(origin.requests) > asked)
            assert (folder / "other.bin").read_bytes() == other[:]
            assert pread(folder / "slow.bin", 8192, 10) == slow[8192:8202]
            reader.kill()
            assert reader.wait(30) == -signal.SIGKILL
        finally:
            released.set()


LOOK_UP = """
import os, signal, sys
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
found = open(sys.argv[1]) if sys.argv[2] == "open" else os.path.exists(sys.argv[1])
signal.setitimer(signal.ITIMER_REAL, 0)
sys.exit(not found)
"""


@pytest.mark.parametrize("how", [None, signal.SIGINT, signal.SIGKILL])
def test_a_waiting_look_up_ends_for_ctrl_c_or_a_kill_but_not_for_a_timer(origin, daemon, mount, how):
    origin.add("a0.bin", b"a")
    origin.add("a1.bin", b"a")
    mounted = mount(daemon, origin.base + "/a{0..1}.bin")
    origin.clear_log()
    origin.fault = faults.hold(released := threading.Event())
    call = "open" if how == signal.SIGINT else "stat"
    with subprocess.Popen([sys.executable, "-c", LOOK_UP, mounted.folder / "a1.bin", call]) as reader:
        try:
            wait_until(lambda: origin.requests)
            time.sleep(0.3)
            assert mounted.kill_server() and reader.poll() is None
            if how:
                reader.send_signal(how)
                assert reader.wait(30) != 0
        finally:
            released.set()
    assert how or reader.returncode == 0


def test_a_mapping_outlives_an_outage_and_the_deaths_of_the_daemon_and_the_server(origin, daemon, mount):
    content = origin.add_virtual("a.bin", 64 * MIB)
    mounted, offsets = mount(daemon, origin.url("a.bin")), range(5, 60 * MIB, 3 * MIB)
    with open(mounted.folder / "a.bin", "rb") as held, ThreadPoolExecutor() as pool:
        origin.stop()
        reading = pool.submit(mapped, held.name, 20_000, offsets)
        wait_until(lambda: daemon.status()["waits"], "the read to wait")
        assert mounted.kill_server()
        daemon.kill()
        time.sleep(1)
        assert not reading.done()
        daemon.start()
        origin.start()
        assert reading.result().stdout == b"".join(content[offset : offset + 20_000] for offset in offsets)
        assert held.read(MIB) == content[:MIB]
    assert "is restarted" in mounted.log


def test_an_open_file_keeps_its_version_and_a_new_one_gets_the_next(origin, start_daemon, mount):
    old, new = os.urandom(MIB), os.urandom(MIB + 1)
    origin.add("a.bin", old)
    mounted = mount(start_daemon("--revalidate", "1s"), origin.url("a.bin"))
    with open(path := mounted.folder / "a.bin", "rb", buffering=0) as held:
        assert held.read(4096) == old[:4096]
        origin.add("a.bin", new)
        wait_until(lambda: path.stat().st_size == len(new))
        assert mounted.kill_server()
        assert path.read_bytes() == new
        assert os.pread(held.fileno(), 4096, 0) == old[:4096] and os.fstat(held.fileno()).st_size == len(old)
        with pytest.raises(OSError) as raised:
            os.pread(held.fileno(), 4096, 512 * KIB)
    assert raised.value.errno == errno.ESTALE
    assert "a.bin has changed at its origin" in mounted.log and "a.bin cannot be read" in mounted.log


def test_a_lock_refuses_a_replaced_file_by_name(start_origin, start_daemon, mount, tmp_path):
    origin, lock = start_origin({"a.bin": b"first", "b.bin": b"second"}), tmp_path / "data.lock"
    assert start_daemon().cli("lock", origin.base + "/{a,b}.bin", "-o", str(lock)).returncode == 0
    origin.add("b.bin", b"SECOND")
    mounted = mount(start_daemon(), lock)
    assert (mounted.folder / "a.bin").read_bytes() == b"first"
    with pytest.raises(OSError) as raised:
        (mounted.folder / "b.bin").read_bytes()
    assert raised.value.errno == errno.ESTALE and "b.bin cannot be read" in mounted.log


def test_a_damaged_cache_file_is_not_served(origin, daemon, mount):
    content = origin.add_virtual("a.bin", MIB)
    path = mount(daemon, origin.url("a.bin")).folder / "a.bin"
    assert daemon.cli("prefetch", origin.url("a.bin")).returncode == 0
    (segment,) = daemon.segments()
    with segment.open("r+b") as file:
        file.seek(600_000)
        file.write(bytes(100))
    forget_pages(path)
    assert path.read_bytes() == content[:]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_unmounts_despite_an_open_file(start_origin, daemon, mount, how):
    mounted = mount(daemon, start_origin({"a.bin": b"a"}).url("a.bin"))
    assert (mounted.folder / "a.bin").read_bytes() == b"a"
    with open(mounted.folder / "a.bin", "rb"):
        assert mounted.stop(how) == 0
    assert not is_mounted(mounted.folder) and os.listdir(mounted.folder) == []


def test_a_stale_mount_is_cleared_but_a_live_one_and_a_full_folder_are_refused(start_origin, daemon, mount, tmp_path):
    url = start_origin({"a.bin": b"a"}).url("a.bin")
    first = mount(daemon, url)
    (tmp_path / "kept").write_text("kept")
    for folder, cause in ((first.folder, "already mounted"), (tmp_path, "not empty")):
        done = daemon.cli("mount", url, str(folder))
        assert done.returncode and cause in done.stderr
    first.stop(signal.SIGKILL)
    assert is_mounted(first.folder)
    assert (mount(daemon, url, folder=first.folder).folder / "a.bin").read_bytes() == b"a"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize("flags", [(), ("--allow-other",)])
def test_other_users_need_the_flag(start_origin, daemon, short_path, mount, flags):
    short_path.chmod(0o755)
    folder = mount(daemon, *flags, start_origin({"a.bin": b"a"}).url("a.bin"), folder=short_path / "data").folder
    done = subprocess.run(["cat", folder / "a.bin"], user=65534, group=65534, capture_output=True)
    assert done.stdout == (b"a" if flags else b"")


def test_run_mounts_for_its_command_and_passes_the_status_on(start_origin, daemon, tmp_path):
    require_fuse()
    origin, folder = start_origin({"a=1.bin": b"one", "b.bin": b"two"}), tmp_path / "data"
    mounts = [f"--mount={origin.base}/{key}={folder}" for key in ("a=1.bin", "b.bin")]
    done = daemon.cli("run", *mounts, "--", "sh", "-c", 'cat "$0"/*; exit 7', str(folder))
    assert (done.returncode, done.stdout) == (7, "onetwo"), done.stderr
    assert not is_mounted(folder)
    for value, cause in ((f"{origin.base}/b.bin={tmp_path}", "not empty"), ("data.lock", "CORPUS=DIR")):
        done = daemon.cli("run", "--mount", value, "--", "echo", "ran")
        assert done.returncode and cause in done.stderr and not done.stdout


def test_a_runs_summary_has_the_mounts_last_hits_and_not_its_search_for_an_index(start_origin, daemon, tmp_path):
    require_fuse()
    index = {"__kind__": "wids-shard-index-v1", "wids_version": 1}
    index["shardlist"] = [{"url": "a.tar", "nsamples": 1, "filesize": MIB}]
    origin = start_origin({"set/index.json": json.dumps(index).encode(), "set/a.tar": os.urandom(MIB)})
    assert daemon.cli("prefetch", origin.url("set/")).returncode == 0
    for corpus, stopped in ((origin.url("set"), False), (origin.url("set/"), True)):
        if stopped:
            origin.stop()
        done = daemon.cli("run", f"--mount={corpus}={tmp_path}/data", "--", "cksum", f"{tmp_path}/data/a.tar")
        assert done.returncode == 0 and "error" not in done.stderr, done.stderr
        hits = "100%" if stopped else "98.4%"  # Confirming the version fetches one page.
        assert f"served 1.0 MiB ({hits} hits)" in done.stderr, done.stderr


def test_of_runs_that_start_together_on_one_folder_none_sees_anothers_files(start_origin, daemon, tmp_path):
    require_fuse()
    origin, folder = start_origin({name: name.encode() for name in "abc"}), tmp_path / "data"

    def run(name):
        command = ["sh", "-c", 'sleep 1; cat "$0"/*', str(folder)]
        return name, daemon.cli("run", f"--mount={origin.url(name)}={folder}", "--", *command)

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(run, "abc"))
    assert all(done.stdout == name or "already mounted" in done.stderr for name, done in results), results
    assert any(done.returncode == 0 for _, done in results) and not is_mounted(folder)


def test_a_runs_readers_outlive_the_mount_command_and_its_mount_still_ends(start_origin, daemon, tmp_path):
    require_fuse()
    url, folder = start_origin({"a.bin": b"a"}).url("a.bin"), tmp_path / "data"
    script = """
import os, sys
from rangefetch.mount.device import owner_of
os.stat(sys.argv[1] + "/a.bin")
os.kill(owner_of(sys.argv[1]), 9)
print(open(sys.argv[1] + "/a.bin").read())
"""
    done = daemon.cli("run", f"--mount={url}={folder}", "--", sys.executable, "-c", script, str(folder))
    assert (done.returncode, done.stdout) == (0, "a\n") and not is_mounted(folder)


def test_fusermount3_mounts_and_unmounts_for_a_user(tmp_path, monkeypatch):
    require_fuse()
    require("fusermount3")
    monkeypatch.setattr(device, "_has_the_right", lambda: False)
    with ExitStack() as cleanup:
        descriptor = device.mount(str(tmp_path), False, cleanup)
        assert device.owner_of(str(tmp_path)) == os.getpid() and len(os.read(descriptor, 8192)) > 40
    assert not is_mounted(tmp_path)


def test_without_fuse_the_error_points_to_get(monkeypatch):
    monkeypatch.setattr(os.path, "exists", lambda path: False)
    with pytest.raises(Unavailable, match="rangefetch get"):
        device.require_fuse()


def test_a_file_of_another_size_than_its_list_gives_cannot_be_opened(origin, daemon, mount, tmp_path):
    rows = [f"{origin.add(name, bytes(size))},9" for name, size in (("whole.bin", 9), ("cut.bin", 8))]
    (tmp_path / "list.csv").write_text("\n".join(["url,bytes", *rows]))
    folder = mount(daemon, tmp_path / "list.csv").folder
    assert (folder / "whole.bin").read_bytes() == bytes(9)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        (folder / "cut.bin").read_bytes()
