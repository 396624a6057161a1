"""Direct reads from a cache that has several disks, some of which may be hung or missing."""

import errno
import os
import random
import threading
from types import SimpleNamespace

import pytest

from rangefetch.client import disk
from rangefetch.client.direct import DirectReader
from rangefetch.protocol import segment
from rangefetch.ranges import PAGE, SEGMENT
from tests.faults.shards import Shard


@pytest.fixture
def cache(module_daemon, origin, tmp_path):
    """A reader with no daemon, and four versions on each of three disks. A first disk is missing."""
    client, folders, versions = module_daemon.client(), [str(tmp_path / name) for name in "xabc"], []
    for folder in folders[1:] * 4:
        (shard := Shard(origin, 8 * PAGE)).cache(module_daemon)
        version = client.version(shard.url)
        os.makedirs(os.path.dirname(path := segment.path(folder, version, 0)), exist_ok=True)
        os.link(segment.path(client._channel.hello["objects"][0], version, 0), path)
        versions.append((version, folder, shard.content[:]))
    reader = DirectReader(SimpleNamespace(path=tmp_path / "none", hello={"format": segment.FORMAT, "objects": folders}))
    yield reader, versions
    reader.close()


def test_a_version_is_found_on_any_disk_and_looked_for_there_first(cache, monkeypatch):
    reader, versions = cache
    for version, _, content in versions:
        assert reader.read(version, 5, 2 * PAGE) == content[5 : 5 + 2 * PAGE]
    reader.close()
    asked, real = [], segment.path
    monkeypatch.setattr(segment, "path", lambda folder, *key: asked.append(folder) or real(folder, *key))
    version, folder, content = versions[-1]
    assert reader.read(version, 0, PAGE) == content[:PAGE] and set(asked) == {folder}
    assert reader.read("00" + version[::-1], 0, PAGE) is None


@pytest.mark.skipif(not disk.NOWAIT, reason="only Linux has reads that refuse to wait")
def test_a_hung_disk_costs_only_its_own_versions(cache, monkeypatch):
    (reader, versions), answers, stuck, real = cache, threading.Event(), [], os.open
    hung = versions[0][1]

    def refuse(*_):
        raise OSError(errno.EAGAIN, "not now")

    def open_or_hang(path, *arguments, **options):
        if str(path).startswith(hung):
            stuck.append(path)
            assert answers.wait(60)
        return real(path, *arguments, **options)

    monkeypatch.setattr(disk, "open_now", refuse)
    # A version of the hung disk is a miss on the others, and after many misses a reader leaves its reads to the daemon.
    monkeypatch.setattr(disk, "_VAIN_TRIPS", 1000)
    monkeypatch.setattr(os, "open", open_or_hang)
    try:
        for version, folder, content in versions + random.Random(1).choices(versions, k=100):
            view = memoryview(bytearray(len(content)))
            assert view[: reader.read_into(version, 0, view)] == (b"" if folder == hung else content)
        assert len(stuck) == 1
    finally:
        answers.set()


def test_a_client_reads_one_object_from_several_disks_with_no_daemon(start_daemon, origin, tmp_path):
    daemon = start_daemon("--cache-dir", tmp_path / "second", "--revalidate", "1h")
    content, url, client = origin.add_virtual("long", 32 * SEGMENT), origin.url("long"), daemon.client()
    seams = range(SEGMENT - 100, 32 * SEGMENT - 100, SEGMENT)
    for at in [*seams, *seams]:
        client.read(url, at, 200)
    assert 0 < len(list(tmp_path.glob("second/*/objects/*/*.seg"))) < 32
    with daemon.paused():
        assert all(client.read(url, at, 200) == content[at : at + 200] for at in seams)
