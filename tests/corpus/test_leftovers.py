"""Only data becomes a shard, and whatever else is left out is named."""

import json
import os

import pytest

import rangefetch
from tests.formats.archives import archive
from tests.support.daemon import Daemon
from tests.support.origin import Origin

TAR = archive({"0.txt": b"sample"})
DATA = ["_first.tar", "a.tar", "deep/b.tar"]
LEFTOVERS = ["._a.tar", ".a.tar.crc", ".ipynb_checkpoints/a.tar", "_SUCCESS", "_temporary/0/a.tar", "deep/.c.tar"]


@pytest.fixture(scope="module")
def store():
    with Origin({f"bucket/.cache/{name}": TAR for name in DATA + LEFTOVERS}, s3=True) as origin:
        yield origin


@pytest.fixture(scope="module")
def daemon(store):
    with Daemon(env=store.aws_environment) as daemon:
        yield daemon


@pytest.fixture(params=["store", "folder"])
def root(request, tmp_path):
    """It is hidden itself, which does not count, since the user has named it."""
    for name in DATA + LEFTOVERS:
        (path := tmp_path / ".cache" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(TAR)
    return "s3://bucket/.cache/" if request.param == "store" else f"{tmp_path}/.cache/"


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("", DATA),
        ("**/*.tar", DATA),
        ("*", DATA[:2]),
        ("._*", ["._a.tar"]),
        ("_temporary/*/*", ["_temporary/0/a.tar"]),
        (".ipynb_checkpoints/", [".ipynb_checkpoints/a.tar"]),
    ],
)
def test_leftovers_are_shards_only_when_they_are_spelled_out(read_through, daemon, root, pattern, names):
    assert list(read_through(daemon, root + pattern).sequence) == [root + name for name in names]


def test_a_command_says_what_it_leaves_out(daemon, root):
    done = daemon.cli("check", root)
    assert done.returncode == 0 and "Left out what tools leave beside shards" in done.stderr


def test_a_dataset_has_no_leftover_and_names_shards_that_it_cannot_read(daemon, store):
    assert len(rangefetch.TarDataset("s3://bucket/.cache/", client=daemon.client())) == len(DATA)
    store.objects |= {f"bucket/mixed/{name}": TAR for name in ("a.tar", "a.tar.gz", "a.json", "b.tgz")}
    with pytest.warns(UserWarning, match="1 compressed files, such as s3://bucket/mixed/b.tgz"):
        assert len(rangefetch.TarDataset("s3://bucket/mixed/", client=daemon.client())) == 1


def test_a_link_that_leads_nowhere_is_a_missing_shard(read):
    os.symlink("gone", "a.tar")
    assert read("*.tar").sequence == ("a.tar",)


@pytest.mark.parametrize(
    ("name", "text", "warned"),
    [
        ("manifest.jsonl", json.dumps({"shard": "shard_00000000", "num_sequences": 8192}) + "\n", True),
        ("info.json", json.dumps({"shard_counts": {"shards/000.tar": 1000}}), True),
        ("splits.toml", "[train]\nweight = 5\n", True),
        ("damaged.csv", "url,note\nhttps://host/a.npy,\0\n", True),
        ("prose.jsonl", json.dumps({"text": "a sample"}) + "\n", False),
        ("tokens.bin", "abcd", False),
    ],
)
def test_a_document_of_no_known_form_is_not_taken_for_data_in_silence(daemon, origin, name, text, warned):
    done = daemon.cli("prefetch", origin.add(name, text.encode()))
    assert ("no list, index or config that rangefetch knows" in done.stderr) == warned, done.stderr


def test_a_digest_that_cannot_be_computed_is_named(daemon, origin, tmp_path):
    (tmp_path / "B3SUMS").write_text(f"{'0' * 64}  {origin.add('b3.tar', TAR)}\n")
    assert "cannot compute blake3" in daemon.cli("prefetch", tmp_path / "B3SUMS").stderr
