import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import rangefetch
from tests.formats.archives import archive
from tests.support import faults

numbers = itertools.count()
DATA = archive({f"{number}.bin": bytes([number]) * 5000 for number in range(50)})


@pytest.fixture
def hook(module_daemon, tmp_path):
    return rangefetch.WidsFiles(tmp_path / "shards", client=module_daemon.client())


@pytest.fixture
def url(origin):
    return origin.add(f"{next(numbers)}/shard.tar", DATA)


def flip(path):
    with open(path, "r+b") as file:
        file.seek(100_000)
        file.write(b"\xff")


@pytest.mark.parametrize(
    "damage",
    [
        flip,
        os.remove,
        lambda path: os.truncate(path, 7170),
        lambda path: Path(path).with_suffix(".sum").write_bytes(b"?" * 999),
    ],
    ids=["a changed byte", "removed", "truncated", "its record"],
)
def test_a_damaged_copy_is_replaced_and_a_sound_one_is_kept(hook, url, damage):
    damage(hook(url))
    path = Path(hook(url))
    assert path.read_bytes() == DATA
    with path.open("rb") as held:
        assert os.path.samestat(os.stat(hook(url)), os.fstat(held.fileno()))


def test_workers_that_ask_together_get_one_whole_file(hook, origin, url):
    origin.fault = faults.first(2, faults.cut())
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda _: (path := hook(url), Path(path).read_bytes()), range(8)))
    assert set(found) == {(hook(url), DATA)}


def test_the_daemon_s_address_for_a_shard_means_that_shard(hook, module_daemon, url):
    address = module_daemon.address(url)
    assert hook(address) == hook(address.replace("127.0.0.1", "localhost", 1)) == hook(url)


def test_equal_file_names_do_not_collide(hook, origin, url):
    other = archive({"other.bin": b""})
    paths = hook(url), hook(origin.add("other/shard.tar", other))
    assert [Path(path).read_bytes() for path in paths] == [DATA, other]


def test_a_shard_that_is_truncated_at_the_origin_is_not_handed_over(hook, origin, tmp_path):
    with pytest.raises(rangefetch.Invalid, match=r"cut\.tar: truncated"):
        hook(origin.add("cut.tar", DATA[:100_000]))
    assert {path.suffix for path in (tmp_path / "shards").iterdir()} == {".sum"}
