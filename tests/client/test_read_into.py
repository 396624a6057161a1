"""Reading into the caller's memory gives the bytes and the errors that `read` gives."""

import array
import io
import mmap
import os
import random

import numpy as np
import pytest

import rangefetch
from rangefetch.client import disk
from rangefetch.protocol import segment
from rangefetch.ranges import PAGE, SEGMENT
from tests.faults.shards import Shard


@pytest.fixture
def client(module_daemon):
    return module_daemon.client()


def fill(client, shard, offset, length):
    memory = bytearray(b"?" * (length + 2))
    client.read_into(shard.url, offset, memoryview(memory)[1:-1])
    assert memory == b"?" + shard.content[offset : offset + length] + b"?"


@pytest.mark.parametrize("preadv", [disk.preadv, disk._preadv2], ids=["usual", "through ctypes"])
def test_any_span_is_filled_from_the_daemon_and_then_without_it(daemon, origin, monkeypatch, preadv):
    monkeypatch.setattr(disk, "preadv", preadv)
    client, shard, chance = daemon.client(), Shard(origin, SEGMENT + 40 * PAGE + 5), random.Random(1)
    ends = [SEGMENT + page * PAGE + odd for page in (-70, -4, -1, 0, 1, 5, 40) for odd in (-1, 0, 5)]
    spans = [(start, end - start) for start in ends for end in ends if start <= end]
    for span in chance.sample(spans, len(spans)):
        fill(client, shard, *span)
    daemon.stop()
    for span in spans:
        fill(client, shard, *span)


@pytest.mark.parametrize("page", [0, 1, 40, 63, 64])
def test_a_damaged_page_is_never_given(client, module_daemon, origin, page):
    (shard := Shard(origin, 64 * PAGE + 100)).cache(module_daemon)
    version = client.version(shard.url)
    with open(segment.path(client._channel.hello["objects"][0], version, 0), "r+b") as file:
        os.pwrite(file.fileno(), b"damage", segment.data_offset(page) + 20)
    fill(client, shard, 7, shard.size - 8)


def test_any_writable_contiguous_buffer_will_do(client, origin):
    shard = Shard(origin)
    arrays = [np.empty((3, 500), ">u4"), np.empty(9, [("Odd", "u1"), ("b", "<f8")]), np.empty(()), np.empty((0, 4))]
    for buffer in [bytearray(), array.array("H", range(99)), mmap.mmap(-1, 5 * PAGE), *arrays]:
        client.read_into(shard.url, np.int32(3), buffer)
        assert (found := bytes(memoryview(buffer))) == shard.content[3 : 3 + len(found)]


def test_other_buffers_and_spans_are_refused(client, origin):
    shard, grid = Shard(origin, 1000), np.zeros((4, 4))
    for buffer, why in [(b"abc", "read-only"), (grid[::2], "contiguous"), (grid.T, "C order"), ([], "list")]:
        with pytest.raises(TypeError, match=why):
            client.read_into(shard.url, 0, buffer)
    with pytest.raises(TypeError, match="Python objects"):
        client.read_into(shard.url, 0, np.empty(2, object))
    for offset, length in [(990, 11), (1000, 1), (1001, 0)] * 2:
        with pytest.raises(rangefetch.OutOfRange):
            client.read_into(shard.url, offset, bytearray(length))
    with pytest.raises(rangefetch.Invalid):
        client.read_into(shard.url, -1, bytearray(1))
    with pytest.raises(rangefetch.NotFound):
        client.read_into(origin.url("missing"), 0, bytearray(1))


def test_a_file_reads_into_a_buffer_like_a_local_one(client, origin):
    shard, chance = Shard(origin, 9 * PAGE + 7), random.Random(2)
    with client.open(shard.url) as file, io.BytesIO(shard.content[:]) as model:
        for _ in range(100):
            at, length = chance.randrange(10 * PAGE), chance.choice([0, 5, PAGE, 4 * PAGE + 1])
            ours, theirs = bytearray(length), bytearray(length)
            assert file.seek(at) == model.seek(at) and file.readinto(ours) == model.readinto(theirs)
            assert (ours, file.tell()) == (theirs, model.tell())
