import random
import struct

import pytest

from rangefetch.corpus import Shard
from rangefetch.errors import Invalid
from rangefetch.mount import wire
from rangefetch.mount.tree import UNKNOWN, Tree
from rangefetch.protocol.lock import LockedFile


def tree_of(names, left_out):
    return Tree([Shard(f"s3://b/{name}", name=name) for name in names], {}, left_out.append)


def walk(tree, folder=wire.ROOT):
    for name, number, is_folder in tree.entries(folder, 2):
        assert tree.child(folder, name) == number and tree.parents[number] == folder
        yield from walk(tree, number) if is_folder else [tree.file(number)]


@pytest.mark.parametrize("seed", range(20))
def test_every_name_is_found_or_left_out(seed):
    chance, left_out = random.Random(seed), []
    names = {"/".join(chance.choices(["a", "a.b", "é", "b c"], k=chance.randint(1, 4))) for _ in range(30)}
    files = list(walk(tree := tree_of(sorted(names), left_out)))
    assert {file.path for file in files} == {one for one in names if not any(n.startswith(f"{one}/") for n in names)}
    assert all(file.url == f"s3://b/{file.path}" for file in files)
    assert tree.files == len(files) == len(names) - len(left_out) and tree.child(wire.ROOT, b"absent") is None


@pytest.mark.parametrize("name", ["語" * 100, "a/../b", "a//b"])
def test_a_key_that_cannot_be_a_name_is_left_out_and_named(name):
    left_out = []
    assert [file.path for file in walk(tree_of(["x", name], left_out))] == ["x"]
    assert len(left_out) == 1 and f"s3://b/{name[:4]}" in left_out[0]
    with pytest.raises(Invalid, match="no file"):
        tree_of([name], [])


def test_a_listing_or_a_lock_gives_the_size_and_the_time():
    locked = LockedFile("http://h/l", 7, "tag", "Thu, 01 Jan 1970 00:01:00 GMT", digests={"md5": "00"}, order=[1])
    shards = [
        Shard("http://h/l?sig=1", name="l", locked=locked),
        Shard("s3://b/m", (5,), name="m"),
        Shard("s3://b/n", name="n"),
    ]
    tree = Tree(shards, {"s3://b/m": (5, 9.0)}, pytest.fail)
    assert (list(tree.sizes[2:]), list(tree.times[2:])) == ([7, 5, UNKNOWN], [60, 9, 0])
    assert [(file.url, file.locked, file.sizes) for file in walk(tree)] == [
        (s.location, s.locked, s.sizes) for s in shards
    ]


@pytest.mark.parametrize("page", [4096, 65536])
@pytest.mark.parametrize(("offered", "further"), [(0x3FFFFF, 0), (0x7FFFFFFF, 1), (0x7FFFFFFF, 0x1F)])
def test_the_kernel_is_told_its_own_page_and_only_what_it_offers(page, offered, further):
    request = memoryview(bytes(40) + struct.pack("=5I", 7, 27, 131072, offered, further))
    *_, readahead, flags, _, _, _, _, pages, more = struct.unpack("=4I2H2IH2xI28x", wire.initialised(request, page))
    assert (readahead, pages * page, flags & ~offered, more) == (page, wire.MAX_READ, 0, further & 0x10)
