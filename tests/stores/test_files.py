"""Sources that are a folder, or lie in one of fsspec's protocols."""

import os
import re
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.tar import TarFileSystem

import rangefetch
from rangefetch import config
from rangefetch.clock import Clock
from rangefetch.origin.faults import Fault
from rangefetch.origin.http.backend import BackendSetup
from rangefetch.origin.stores import folder
from rangefetch.origin.stores.fsspec import FsspecBackend
from rangefetch.ranges import PAGE
from rangefetch.sources import Site
from tests.formats.archives import archive
from tests.stores.backends import INSTALLED
from tests.support.checksums import flipped
from tests.support.waiting import wait_until

_HANGING = """
import os, runpy, time
real = os.open

def hanging(path, *arguments, **options):
    while str(path).startswith("hangs") and os.path.exists({flag!r}):
        time.sleep(0.05)
    return real(path, *arguments, **options)

os.open = hanging
runpy.run_module("rangefetch", run_name="__main__")
"""


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "data set" / "sub").mkdir(parents=True)
    (root / "file").write_bytes(b"inside")
    (tmp_path / "secret").write_bytes(b"outside")
    return root.parent


@pytest.fixture
def serve(start_daemon, root):
    return lambda *flags, **options: start_daemon("--source", f"nfs={root.as_uri()}", *flags, **options)


def test_nothing_leads_out_of_the_folder(serve, root):
    links = {
        "out": "../secret",
        "up": "..",
        "absolute": root.parent / "secret",
        "in": "sub/file",
        "sub/loop": "..",
        "self": "self",
    }
    for name, target in links.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe")
    daemon = serve()
    client = daemon.client()
    assert client.read("nfs://in", 0, 6) == client.read("nfs://sub/loop/sub/file", 0, 6) == b"inside"
    for path in (
        "out",
        "up/secret",
        "absolute",
        "../secret",
        "sub/%2e%2e/../secret",
        f"{root.parent}/secret",
        "sub/file%00",
    ):
        with pytest.raises(rangefetch.Denied):
            client.size(f"nfs://{path}")
    for url in (f"file://{root}/sub/file", "file://nfs/sub/file"):
        with pytest.raises(rangefetch.Denied, match="only through a source"):
            client.size(url)
    for path in ("pipe", "self", "sub", "sub/file/", "x" * 300):
        with pytest.raises(rangefetch.NotFound):
            client.size(f"nfs://{path}")
    assert list(client.listing("nfs://", recursive=True)) == [("nfs://in", 6), ("nfs://sub/file", 6)]
    with pytest.raises(rangefetch.Denied):
        list(client.listing("nfs://up/"))
    daemon.wait_for_line("is left out of a listing", "leads out")


def test_a_copy_that_keeps_the_size_and_the_time_is_another_version(serve, root):
    (file := root / "shard").write_bytes(b"a" * 9 * PAGE)
    client, before = serve("--deadline", "3s").client(), file.stat()
    assert client.read("nfs://shard", 0, 1) == b"a"
    assert client.modified("nfs://shard").timestamp() == int(before.st_mtime)
    file.write_bytes(b"b" * 9 * PAGE)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(rangefetch.ObjectChanged, match="nfs://shard"):
        client.read("nfs://shard", 8 * PAGE, 1)


def test_a_hung_file_holds_up_neither_other_reads_nor_the_exit(serve, root, tmp_path):
    for name in ("hangs-1", "hangs-2", "first"):
        (root / name).write_bytes(b"late")
    daemon = serve("--deadline", "3s", launcher=("-c", _HANGING.format(flag=str(flag := tmp_path / "hang"))))
    client, threads = daemon.client(), lambda: len(os.listdir(f"/proc/{daemon.pid}/task"))
    assert client.read("nfs://first", 0, 4) == b"late"
    wait_until(daemon.segments, "the cache's threads to start")
    flag.touch()
    before = threads()
    with ThreadPoolExecutor(8) as pool:
        hung = [pool.submit(client.size, "nfs://hangs-1") for _ in range(8)]
        wait_until(lambda: daemon.status()["waiting"]["readers"] == 8, "the reads to hang")
        assert client.read("nfs://sub/file", 0, 6) == b"inside"
        assert all("nfs://hangs-1: gave up after 3s" in str(read.exception()) for read in hung)
    assert threads() <= before + 2
    (timer := threading.Timer(0.5, flag.unlink)).start()
    assert client.read("nfs://hangs-1", 0, 4) == b"late"
    timer.join()
    flag.touch()
    with pytest.raises(rangefetch.Unavailable):
        client.size("nfs://hangs-2")
    assert daemon.stop() == 0


def test_a_folder_that_is_away_is_an_outage_and_not_a_missing_file(serve, root):
    daemon = serve("--deadline", "1s", "--revalidate", "0s")
    assert daemon.client().read("nfs://sub/file", 0, 6) == b"inside"
    root.rename(root.with_name("unmounted"))
    assert daemon.client().read("nfs://sub/file", 0, 6) == b"inside"
    with pytest.raises(rangefetch.Unavailable, match="data set does not exist"):
        daemon.client().size("nfs://other")
    assert [found["url"] for found in daemon.get("/-/cache-ls", method="POST", over="socket").json()["objects"]] == [
        "nfs://sub/file"
    ]
    assert list(daemon.status()["origins"]) == ["nfs://"]


def test_a_folder_can_mirror_a_server_and_is_never_asked_of_a_parent(start_daemon, serve, root, origin):
    origin.stop()
    mirrored = start_daemon("--source", f"web={origin.base}", "--source", f"web={root.as_uri()}")
    assert mirrored.client().read("web://sub/file", 0, 6) == b"inside"
    assert serve("--parent", mirrored.base).client().read("nfs://sub/file", 0, 6) == b"inside"


def test_a_large_folder_is_scanned_once_for_all_its_pages(serve, root):
    for number in range(3500):
        (root / f"{number:04}").touch()
    entries = serve().client().listing("nfs://")
    first = next(entries)
    (root / "3499").unlink()
    assert [first, *entries] == [*((f"nfs://{number:04}", 0) for number in range(3500)), ("nfs://sub/", None)]


def test_a_file_inside_a_zip_is_read_through_fsspec(start_daemon, tmp_path):
    with zipfile.ZipFile(tmp_path / "corpus.zip", "w") as archive:
        archive.writestr("shards/a.bin", content := os.urandom(100_000))
    daemon = start_daemon("--source", f"packed=zip://shards::{tmp_path}/corpus.zip")
    assert list(daemon.client().listing("packed://")) == [("packed://a.bin", 100_000)]
    assert daemon.client().read("packed://a.bin", 70_000, 99) == content[70_000:70_099]
    with pytest.raises(rangefetch.Invalid, match="no source called 'zip'"):
        daemon.client().size("zip://shards/a.bin")


def test_a_file_that_is_replaced_during_a_read_is_read_again(start_daemon, root, tmp_path):
    (tmp_path / "session").touch()
    (tmp_path / "replacement").write_bytes(b"INSIDE")
    source = (
        f'[sources.other]\nurl = "flaky://{root}"\noptions = {{ control = "{tmp_path}", password = "secret-marker" }}'
    )
    daemon = start_daemon(config=source, env=INSTALLED)
    assert daemon.client().read("other://sub/file", 0, 6) == b"INSIDE"
    version = daemon.client().version("other://sub/file")
    assert (
        start_daemon(config=source.replace("secret-marker", "new"), env=INSTALLED).client().version("other://sub/file")
        == version
    )


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"url": "htps://user:secret-marker@host/"}, "'htps://host/' is not an http"),
        ({"url": "hdfs3x::file:///a"}, "is not an http"),
        ({"url": "zip://::nosuch://a"}, "is not an http"),
        ({"url": "gs://a", "profile": "p"}, "profile does not apply"),
        ({"url": "s3://", "endpoint": "example.org"}, "endpoint must begin"),
        ({"url": "dropbox://a"}, "fsspec cannot load dropbox://.*dropboxdrivefs"),
        ({"url": "file://relative/path"}, "three slashes"),
        ({"url": "/mnt/data"}, "file:///mnt/data"),
        ({"url": "file:///a", "options": {}}, "options does not apply"),
        ({"url": "s3://a", "ignore_query": True}, "ignore_query does not apply"),
        ({"url": "s3://a", "addressing_style": "dns"}, "auto, path, virtual"),
    ],
)
def test_a_source_that_cannot_work_is_refused_at_the_start(table, message):
    with pytest.raises(rangefetch.Invalid, match=f"source 'data': .*{message}"):
        config.build({}, {}, {"sources": {"data": table}})


def test_names_are_plain_to_readers_globs_and_copies(serve, root, tmp_path):
    names = ["h", "h#1 é.bin", "h?2.bin", "100%.bin", "a%41.bin"]
    for name in (*names, ".snapshot/old.bin", "lost+found/1.bin"):
        (path := root / "my set" / name).parent.mkdir(exist_ok=True)
        path.write_text(name)
    (root / "my set/dangling").symlink_to("h/below")
    daemon = serve()
    for name in names[:4]:
        assert daemon.client().open(f"nfs://my set/{name}").read().decode() == name
    assert "Prefetched 2 files" in daemon.cli("prefetch", "nfs://my set/h?[12]*").stdout
    system = fsspec.filesystem("rangefetch", socket=daemon.socket, skip_instance_cache=True)
    found = system.glob("nfs://my set/**/*.bin")
    assert sorted(system.cat_file(url).decode() for url in found) == sorted(names[1:])
    system.get("nfs://my set/*é*", f"{tmp_path}/copy/")
    assert os.listdir(tmp_path / "copy") == [names[1]]
    assert [entry.size for entry in daemon.client().listing("nfs://my set/.snap", recursive=True)] == [17]


def test_two_files_of_one_moment_are_two_versions():
    first, second = (os.stat_result((0, inode, 0, 0, 0, 0, 9, 0, 0, 0, 0.0, 0.0, 0.0, 0, 0, 0)) for inode in (1, 2))
    assert not folder._status(first).validator.admits(folder._status(second).validator)


def test_an_empty_mount_point_is_an_outage(monkeypatch, tmp_path):
    monkeypatch.setitem(folder._devices, str(tmp_path), tmp_path.stat().st_dev + 1)
    backend, site = folder.FolderBackend(BackendSetup(None, Clock(), {}, "")), Site(root=str(tmp_path))
    with pytest.raises(Fault, match="no longer mounted") as caught:
        backend.read_piece(site, "file", 0, 9)
    (tmp_path / "file").write_bytes(b"back")
    assert caught.value.believed_after is None and backend.read_piece(site, "file", 0, 9)[1] == b"back"


def test_an_archive_that_is_rewritten_is_another_version(start_daemon, tmp_path):
    members = {name: os.urandom(20 * PAGE) for name in "ab"}
    (path := tmp_path / "corpus.tar").write_bytes(archive(members))
    daemon = start_daemon("--deadline", "3s", "--source", f"packed=tar://::{path}")
    early = daemon.client()
    assert early.read("packed://a", 0, 9) == members["a"][:9]
    path.write_bytes(archive(dict(reversed(members.items()))))
    with pytest.raises(rangefetch.ObjectChanged):
        early.read("packed://a", 9 * PAGE, 9)
    assert daemon.client().open("packed://a").read() == members["a"]


def test_a_listing_names_what_it_leaves_out(serve, root, caplog):
    (root / "set").mkdir()
    (root / "set/a.bin").write_bytes(b"a")
    (root / "set/b.bin").symlink_to("/etc/hostname")
    os.mkfifo(root / "set/c.bin")
    assert list(serve().client().listing("nfs://set/", recursive=True)) == [("nfs://set/a.bin", 1)]
    assert [f"set/{name} is left out" in caplog.text for name in ("b.bin", "c.bin")] == [True, True]


def bytes_read(daemon):
    return int(re.search(r"rchar: (\d+)", Path(f"/proc/{daemon.pid}/io").read_text())[1])


@pytest.mark.parametrize("kind", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_s_member_costs_about_what_is_read_of_it(start_daemon, tmp_path, kind):
    with zipfile.ZipFile(tmp_path / "corpus.zip", "w", kind, compresslevel=1) as packed:
        packed.writestr("first", b"x")
        packed.writestr("a.bin", content := os.urandom(size := 48 << 20))
    daemon = start_daemon("--source", f"packed=zip://::{tmp_path}/corpus.zip")
    assert (client := daemon.client()).read("packed://first", 0, 1) == b"x"
    before = bytes_read(daemon)
    if kind == zipfile.ZIP_STORED:
        assert client.read("packed://a.bin", size - PAGE, PAGE) == content[-PAGE:]
        assert bytes_read(daemon) - before < 1 << 20
    for at in range(0, size, 1 << 20):
        assert client.read("packed://a.bin", at, 1 << 20) == content[at : at + (1 << 20)]
    assert bytes_read(daemon) - before < 4 * size


def test_a_stored_member_is_held_to_its_crc(start_daemon, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "corpus.zip", "w") as packed:
        packed.writestr("a.bin", os.urandom(100_000))
    path.write_bytes(flipped(path.read_bytes(), 50_000))
    with pytest.raises(rangefetch.Unavailable, match="crc32"):
        start_daemon("--source", f"packed=zip://::{path}").client().read("packed://a.bin", 0, 100_000)


def test_an_archive_is_indexed_once_for_all_threads_and_for_each_version(monkeypatch, tmp_path):
    members = {f"{number % 7}/{number}.bin": os.urandom(999) for number in range(64)}
    (path := tmp_path / "corpus.tar").write_bytes(archive(members))
    indexings, real = [], TarFileSystem._index
    monkeypatch.setattr(TarFileSystem, "_index", lambda system: indexings.append(real(system)))
    backend, site = (
        FsspecBackend(BackendSetup(None, Clock(), {}, "")),
        Site("fsspec://a/", root=f"tar://::{path}", options="{}"),
    )
    with ThreadPoolExecutor(16) as pool:
        found = pool.map(lambda name: backend.read_piece(site, name, 0, 999)[1], members)
        assert list(found) == list(members.values())
    with pytest.raises(FileNotFoundError):
        backend.read_piece(site, "absent", 0, 1)
    assert len(backend.scan(site, "3/", "").files) == 9 and len(indexings) == 1
    path.write_bytes(archive({"new": b"data"}))
    with pytest.raises(Fault, match="changed"):
        backend.read_piece(site, "new", 0, 4)
    assert backend.read_piece(site, "new", 0, 4)[1] == b"data" and len(indexings) == 2
