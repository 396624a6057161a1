import gzip
import io
import itertools
import multiprocessing
import os
import pickle
import random
import zipfile

import fsspec
import pytest

from rangefetch import Denied, Invalid, NotFound, ObjectChanged, Unavailable
from tests.support import faults
from tests.support.daemon import Daemon
from tests.support.origin import Origin

DATA = random.Random(0).randbytes(100_000)
KEYS = ["top.txt", "a/1.npy", "a/2.npy", "a/x y+%é.txt", "a/deep/3.npy", "a/deep/er/4.npy", "ab/5.npy"]


@pytest.fixture(scope="module")
def store():
    objects = {f"bucket/{key}": key.encode() for key in KEYS} | {"bucket/a/": b"", "web/data.bin": DATA}
    with Origin(objects, s3=True) as origin:
        origin.page_size = 3
        yield origin


@pytest.fixture(scope="module")
def served(store):
    with Daemon(env=store.aws_environment) as daemon:
        yield daemon


@pytest.fixture
def fs(served, monkeypatch):
    monkeypatch.setenv("RANGEFETCH_SOCKET", served.socket)
    return fsspec.filesystem("rangefetch")


@pytest.fixture
def url(store):
    return store.url("web/data.bin")


def test_open_gives_a_seekable_file(fs, url):
    with fsspec.open(f"rangefetch://{url}?signature=a/b/") as file:
        assert (file.size, file.read(10), file.read(5)) == (len(DATA), DATA[:10], DATA[10:15])
        assert file.readline() == io.BytesIO(DATA[15:]).readline()
        file.seek(-7, os.SEEK_END)
        assert (file.read(100), file.read(1)) == (DATA[-7:], b"")
        assert "signature" not in repr(file)
    with fsspec.open("rangefetch://s3://bucket/a/x y+%é.txt", "rt", encoding="utf-8") as file:
        assert file.read() == "a/x y+%é.txt"


def test_fsspec_s_layers_work_on_top(fs, store, url, tmp_path):
    lines = [f"line {number}\n" for number in range(5000)]
    store.add("web/lines.gz", gzip.compress("".join(lines).encode()))
    with fsspec.open("rangefetch://s3://web/lines.gz", "rt", compression="infer") as file:
        assert list(file) == lines
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as zipped:
        zipped.writestr("inside", DATA)
    store.add("web/a.zip", packed.getvalue())
    with fsspec.open("zip://inside::rangefetch://s3://web/a.zip") as file:
        assert file.read() == DATA
    fs.get(url + "?v=1", str(tmp_path / "copy"))
    assert (tmp_path / "copy").read_bytes() == DATA
    fs.get("s3://bucket/a", str(tmp_path / "tree"), recursive=True)
    assert (tmp_path / "tree/deep/er/4.npy").read_bytes() == b"a/deep/er/4.npy"


def test_ranges_are_slices(fs, url):
    edges = [None, 0, 5, 50_000, -9, len(DATA), 10**9, -(10**9)]
    pairs = [(start, end) for start in edges for end in edges]
    expected = [DATA[start:end] for start, end in pairs]
    assert [fs.cat_file(url, start, end) for start, end in pairs] == expected
    assert fs.cat_ranges([url] * len(pairs), *map(list, zip(*pairs, strict=True))) == expected
    assert fs.cat(url + "?v=[1]") == DATA


def test_one_bad_range_does_not_spoil_the_others(fs, url):
    found, missing = fs.cat_ranges([url, url + ".gone"], 0, 4)
    assert found == DATA[:4]
    assert isinstance(missing, NotFound)
    with pytest.raises(FileNotFoundError):
        fs.cat_ranges([url, url + ".gone"], 0, 4, on_error="raise")
    with pytest.raises(Invalid, match="1 paths, 2 starts"):
        fs.cat_ranges([url], [0, 1], [2])


def test_small_random_reads_are_not_inflated(fs, origin):
    content = origin.add_virtual("big.bin", 1 << 30)
    with fs.open(origin.url("big.bin")) as file:
        for page in random.Random(0).sample(range(1 << 16), 40):
            file.seek(page << 14)
            assert file.read(4096) == content[page << 14 : (page << 14) + 4096]
    assert origin.bytes_sent <= 44 << 14


def test_s3_is_listed_like_a_local_tree(fs, tmp_path):
    local = fsspec.filesystem("file")
    for key in KEYS:
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_text(key, encoding="utf-8")
    calls = [
        *(("ls", path, {"detail": False}) for path in ("", "/a", "/a/", "/a/1.npy")),
        *(("glob", path, {}) for path in ("/*", "/a/*.npy", "/**/*.npy", "/a*/?.npy", "/a/*/", "/a/[1]*", "/no/*")),
        *(("find", path, {}) for path in ("", "/a/1.npy", "/none")),
        *(("find", "/a", {"maxdepth": depth, "withdirs": True}) for depth in (1, 2, None)),
    ]
    for (method, path, options), root in itertools.product(calls, ("rangefetch://s3://bucket", "s3://bucket")):
        expected = sorted(getattr(local, method)(f"{tmp_path}{path}", **options))
        found = getattr(fs, method)(root + path, **options)
        assert found == [name.replace(str(tmp_path), root) for name in expected], (method, path)
    assert [folders for _, folders, _ in fs.walk("s3://bucket/a")] == [["deep"], ["er"], []]
    assert fs.info("s3://bucket/top.txt") == {"name": "s3://bucket/top.txt", "size": 7, "type": "file"}
    assert [fs.isdir(f"s3://{path}") for path in ("bucket", "bucket/a", "bucket/to", "none")] == [
        True,
        True,
        False,
        False,
    ]
    with pytest.raises(FileNotFoundError):
        fs.ls("s3://bucket/none")


def test_http_says_that_it_cannot_be_listed(fs, store, url):
    assert fs.ls(url, detail=False) == fs.glob(url) == [url]
    for call in lambda: fs.glob(store.url("web/") + "*.bin"), lambda: fs.ls(store.url("web/")):
        with pytest.raises(Invalid, match="cannot be listed"):
            call()


def test_an_outage_is_not_taken_for_absence(start_daemon, s3_origin):
    s3_origin.fault = faults.status(503)
    fs = fsspec.filesystem(
        "rangefetch", socket=start_daemon("--deadline", "200ms", env=s3_origin.aws_environment).socket
    )
    for call in (
        fs.exists,
        fs.isfile,
        fs.isdir,
        fs.find,
        lambda path: fs.glob(path + "/*"),
        lambda path: list(fs.walk(path)),
    ):
        with pytest.raises(Unavailable):
            call("s3://bucket/key")


def test_a_new_version_is_taken_only_after_invalidate_cache(start_daemon, origin):
    fs = fsspec.filesystem("rangefetch", socket=start_daemon("--revalidate", "0").socket)
    url = origin.add("a", b"old")
    assert fs.cat_file(url) == b"old"
    origin.add("a", b"newer")
    with pytest.raises(ObjectChanged):
        fs.cat_file(url)
    fs.invalidate_cache()
    assert fs.cat_file(url) == b"newer"


def test_writes_are_refused(fs, url):
    for write in (
        lambda: fs.open(url, "wb"),
        lambda: fs.pipe(url, b""),
        lambda: fs.rm(url),
        lambda: fs.mkdir("s3://b/c"),
    ):
        with pytest.raises(Denied, match="only reads"):
            write()


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_an_open_file_survives_fork_and_pickling(fs, origin):
    content = origin.add_virtual("forked.bin", 1 << 24)
    file = fs.open(origin.url("forked.bin"))
    assert file.read(8) == content[:8]

    def read(worker):
        for offset in range(worker << 16, 1 << 24, 1 << 20):
            file.seek(offset)
            assert file.read(100) == content[offset : offset + 100]

    workers = [multiprocessing.get_context("fork").Process(target=read, args=(number,)) for number in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 4
    assert pickle.loads(pickle.dumps(file)).read(8) == content[8:16]


def test_a_folder_is_not_listed_inside_itself(fs, store):
    store.add("doubled/a//b", b"b")
    store.add("doubled/a/c", b"c")
    assert fs.ls("s3://doubled/a", detail=False) == ["s3://doubled/a/c"]


def test_a_name_keeps_the_protocol_that_leads_to_the_daemon(fs, origin, tmp_path):
    web = "rangefetch://" + origin.add("kept.jsonl", b"{}")
    assert fsspec.core.url_to_fs(web)[1] == web
    assert (fs.glob(web), fs.info(web)["name"], list(fs.cat([web]))) == ([web], web, [web])
    folder = "rangefetch://s3://bucket/a"
    assert all(root.startswith(folder) for root, _, _ in fs.walk(folder))
    fs.get(folder, str(tmp_path / "copy"), recursive=True)
    assert (tmp_path / "copy/1.npy").read_text() == "a/1.npy"
