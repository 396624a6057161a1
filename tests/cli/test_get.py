import json
import os
import sys
import threading

import pytest

from tests.check.datasets import edit_json, patch, write_litdata, write_mds, write_wids
from tests.support import faults, forks
from tests.support.waiting import wait_until

MiB = 1 << 20


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def served(tmp_path, start_origin):
    return start_origin(folder=tmp_path / "served")


def test_datasets_arrive_whole_from_a_faulty_origin(module_daemon, served, tmp_path):
    for name, write in (("wids", write_wids), ("mds", write_mds), ("litdata", write_litdata)):
        write(served.folder / "whole" / name)
    served.fault = faults.Mix(0.2, kinds=("cut", "errors"))
    arguments = ("get", served.base + "/whole/{wids,mds,litdata}/index.json", "-o", tmp_path / "out")
    done = module_daemon.cli(*arguments)
    assert done.returncode == 0, done.stderr
    assert contents(tmp_path / "out") == contents(served.folder / "whole")
    assert "Wrote 0 files" in (again := module_daemon.cli(*arguments).stdout) and "7 already there" in again


def test_failures_are_listed_the_rest_is_finished_and_indexes_are_held_back(module_daemon, served, tmp_path):
    write_wids(served.folder / "bad/wids")
    write_litdata(served.folder / "bad/litdata")
    patch(served.folder / "bad/wids/0.tar", 600, b"x")
    os.truncate(served.folder / "bad/litdata/chunk.bin", 100)
    keys = ("wids/index.json", "litdata/index.json", "gone.npy")
    done = module_daemon.cli("get", *(served.url(f"bad/{key}") for key in keys), "-o", tmp_path / "out")
    assert done.returncode == 1 and list(contents(tmp_path / "out")) == ["wids/1.tar"]
    for cause in (
        "0.tar: its md5 is",
        "chunk.bin: it has 100 bytes",
        "gone.npy",
        "index.json: the index is not written",
    ):
        assert cause in done.stderr


def test_a_corpus_larger_than_the_cache(start_daemon, origin, tmp_path):
    shards = {f"{number}.bin": origin.add_virtual(f"{number}.bin", 6 * MiB + number) for number in range(3)}
    done = start_daemon("--max-size", "4MiB").cli("get", origin.base + "/{0..2}.bin", "-o", tmp_path)
    assert done.returncode == 0, done.stderr
    assert contents(tmp_path) == {name: shard[:] for name, shard in shards.items()}


def test_a_corpus_larger_than_the_disk_is_refused_at_once(module_daemon, origin, tmp_path):
    origin.add_virtual("huge.bin", 1 << 60)
    done = module_daemon.cli("get", origin.url("huge.bin"), "-o", tmp_path)
    assert done.returncode == 1 and "free" in done.stderr and os.listdir(tmp_path) == []


@pytest.mark.parametrize("version", [0, 1], ids=["same version", "another version"])
def test_a_killed_download_leaves_no_file_and_resumes_only_onto_its_version(start_daemon, origin, tmp_path, version):
    size, release = 24 * MiB, threading.Event()
    origin.add_virtual("big.bin", size)
    origin.fault = faults.when(lambda request: request.span(size)[0] >= 16 * MiB, faults.hold(release))
    first = start_daemon()
    command = [sys.executable, "-m", "rangefetch", "get", origin.url("big.bin"), "-o", str(tmp_path)]
    process = forks.start(command, first.environment, sys.stderr)
    try:
        wait_until(lambda: any(path.stat().st_size >= 12 * MiB for path in tmp_path.glob(".*.part")))
    finally:
        process.kill()
        process.wait()
    first.kill()
    release.set()
    assert not (tmp_path / "big.bin").exists()

    shard = origin.add_virtual("big.bin", size, version)
    origin.clear_log()
    assert start_daemon().cli(*command[3:]).returncode == 0
    assert contents(tmp_path) == {"big.bin": shard[:]}
    assert (origin.bytes_sent < 20 * MiB) == (version == 0)


def test_several_processes_may_fill_one_folder(module_daemon, origin, tmp_path):
    shards = {f"many-{number}.bin": origin.add_virtual(f"many-{number}.bin", 2 * MiB)[:] for number in range(10)}
    command = [sys.executable, "-m", "rangefetch", "get", origin.base + "/many-{0..9}.bin", "-o", str(tmp_path)]
    processes = [forks.start(command, module_daemon.environment, sys.stderr) for _ in range(3)]
    assert [process.wait(120) for process in processes] == [0, 0, 0]
    assert contents(tmp_path) == shards


def test_no_index_writes_outside_the_folder(module_daemon, served, tmp_path):
    mds = write_mds(served.folder / "a/b/mds")
    edit_json(mds, lambda document: document["shards"][0]["raw_data"].update(basename="../../evil"))
    names = ["../../evil", "/evil", "%2e%2e/%2e%2e/%2e%2e/evil", "..%2f..%2f..%2fevil"]
    index = {"wids_version": 1, "shardlist": [{"url": name, "nsamples": 1} for name in names]}
    served.add("a/b/wids.json", json.dumps(index).encode())
    served.objects["evil"] = b"evil"
    served.fault = faults.on_path("*evil", lambda request, _: served.reply(request, "evil"))
    out = tmp_path / "1/2/3/out"
    for key in ("a/b/mds/index.json", "a/b/wids.json"):
        done = module_daemon.cli("get", served.url(key), "-o", out)
        assert done.returncode == 1 and "Traceback" not in done.stderr
    assert all(out in path.parents for path in tmp_path.rglob("*evil"))


def test_every_index_of_a_missing_shard_is_held_back(module_daemon, tmp_path):
    index = write_wids(tmp_path / "data")
    (twin := index.with_name("twin.json")).write_text(index.read_text())
    (outer := index.with_name("outer.json")).write_text(
        json.dumps({"wids_version": 1, "datasets": [{"source_url": "index.json"}]})
    )
    assert module_daemon.cli("get", outer, twin, "-o", tmp_path / "whole").returncode == 0
    assert contents(tmp_path / "whole") == contents(tmp_path / "data")
    os.unlink(tmp_path / "data/1.tar")
    assert module_daemon.cli("get", outer, twin, "-o", tmp_path / "out").returncode == 1
    assert list(contents(tmp_path / "out")) == ["0.tar"]


def test_a_shard_has_to_match_every_index_that_lists_it(module_daemon, tmp_path):
    index = write_wids(tmp_path / "data")
    (stale := index.with_name("stale.json")).write_text(index.read_text())
    edit_json(stale, lambda document: document["shardlist"][0].update(md5sum="0" * 32))
    done = module_daemon.cli("get", index, stale, "-o", tmp_path / "out")
    assert done.returncode == 1 and "0.tar: its md5 is" in done.stderr


def test_a_local_page_or_pointer_is_not_copied_as_data(module_daemon, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "a.npy").write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    for name in ("index.json", "about.html"):
        (data / name).write_bytes(faults.html())
    done = module_daemon.cli("get", data, "-o", tmp_path / "out")
    assert done.returncode == 1 and list(contents(tmp_path / "out")) == ["about.html"]
    assert "Git LFS pointer" in done.stderr and "HTML page" in done.stderr


def test_get_and_cat_give_what_the_origin_has_now_unless_it_is_pinned_locked_or_silent(start_daemon, origin, tmp_path):
    daemon = start_daemon("--deadline", "1s")

    def put(content):
        return [origin.add(name, content) for name in ("free.bin", "pinned.bin", "locked.bin")]

    free, pinned, locked = put(b"old.")
    assert daemon.cli("prefetch", pinned, "--pin", "run").returncode == 0
    assert daemon.cli("lock", locked, "-o", tmp_path / "data.lock").returncode == 0
    get = ("get", free, pinned, tmp_path / "data.lock", "-o", tmp_path / "out")
    assert daemon.cli(*get).returncode == 0
    put(b"new.")
    assert daemon.cli(*get).returncode == 0
    assert contents(tmp_path / "out") == {"free.bin": b"new.", "pinned.bin": b"old.", "locked.bin": b"old."}
    put(b"last")
    assert daemon.cli("cat", free).stdout == "last"

    origin.fault = faults.status(403)
    done = daemon.cli(*get)
    assert done.returncode == 0 and f"did not answer, so the cached version was used: {free}." in done.stderr
    assert contents(tmp_path / "out")["free.bin"] == b"last"
