import gzip
import os
import tarfile
from urllib.parse import quote

import pytest

from rangefetch import Invalid
from tests.check.datasets import check, codes, edit_json, patch, tar_of, write_wids
from tests.formats.archives import archive, entry

SAMPLE = 2 * (512 + 1024)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WIDS_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (tar_of(200), []),
        (tar_of(5)[: 3 * SAMPLE], ["error truncated"]),
        (tar_of(5)[: 3 * SAMPLE + 600], ["error truncated"]),
        (tar_of(5)[: 5 * SAMPLE + 512], ["error truncated"]),
        (tar_of(5)[:SAMPLE] + b"x" + tar_of(5)[SAMPLE + 1 :], ["error bad-header"]),
        (tar_of(5) + tar_of(5), ["error data-after-end"]),
        (archive([("a.txt", b"1"), ("a.TXT", b"2")]), ["error duplicate-name"]),
        (archive({"README": b"1"}), ["warning no-samples"]),
    ],
    ids=lambda value: str(len(value)),
)
def test_a_tar_is_judged_plain_or_compressed(tmp_path, pack, data, expected):
    (tmp_path / "a.tar").write_bytes(pack(data))
    assert codes(check(tmp_path / "a.tar")) == expected


def test_a_cut_gzip_stream_is_truncated(tmp_path):
    (tmp_path / "a.tgz").write_bytes(gzip.compress(tar_of(5))[:-6])
    assert codes(check(tmp_path / "a.tgz")) == ["error truncated"]


@pytest.mark.parametrize(("count", "effect"), [(6, "list index out of range"), (4, "skips the rest")])
def test_nsamples_is_compared_with_the_count(tmp_path, count, effect):
    (finding,) = check(write_wids(tmp_path, counts=[5, count])).findings
    assert (finding.file, finding.code, finding.found) == (str(tmp_path / "1.tar"), "wrong-count", "5")
    assert effect in finding.advice


def test_sizes_and_digests_are_compared_with_the_index(tmp_path):
    index = write_wids(tmp_path)
    patch(tmp_path / "0.tar", 600, b"x")
    assert codes(check(index)) == ["error wrong-digest"]
    assert check(index, structure_only=True).ok
    edit_json(index, lambda document: document["shardlist"][0].update(filesize=1))
    assert codes(check(index)) == ["error wrong-size"]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (archive({"x" * 96 + ".txt": b"1"}), []),
        (archive({"é.txt": b"1"}, tarfile.GNU_FORMAT), []),
        (archive({"é.txt": b"1"}), ["error misread-name"]),
        (archive({"x" * 98 + ".txt": b"1"}), ["error misread-name"]),
        (archive({"d" * 90 + "/" + "x" * 20 + ".txt": b"1"}, tarfile.USTAR_FORMAT), ["error misread-name"]),
        (archive([("a.x", b"1"), ("a.y", b"2"), ("a.x", b"3")]), ["error duplicate-name"]),
        (archive([("a.x", b"1"), (entry("a.y", tarfile.LNKTYPE, "a.x"), b"")]), ["warning skipped-member"]),
        (archive({"a.x": b"1", "._a.x": b"2"}), ["warning stray-member", "error wrong-count"]),
        (gzip.compress(tar_of(1)), ["error compressed"]),
    ],
    ids=lambda value: str(len(value)),
)
def test_what_wids_would_misread(tmp_path, data, expected):
    assert codes(check(write_wids(tmp_path, [data], [1]))) == expected


@pytest.mark.parametrize("digests", [True, False])
@pytest.mark.parametrize("damage", [lambda data: data[:5000], lambda data: b"x" + data[1:], lambda data: b""])
def test_repair_replaces_just_the_bad_copies(tmp_path, cache, digests, damage):
    index = write_wids(tmp_path / "data", digests=digests)
    shards = sorted(index.parent.glob("*.tar"))
    good, bad = (cache / quote(str(shard), safe="+-") for shard in shards)
    good.write_bytes(shards[0].read_bytes())
    bad.write_bytes(damage(shards[1].read_bytes()))
    (cache / "1.tar").write_bytes(b"someone else's")
    before, names = good.stat(), sorted(os.listdir(cache))

    (finding,) = check(index).findings
    assert (finding.severity, finding.code) == ("error", "wids-cache") and bad.name in finding.place
    assert codes(check(index, repair=True)) == ["repaired wids-cache"]
    assert bad.read_bytes() == shards[1].read_bytes()
    assert (good.stat().st_ino, good.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert sorted(os.listdir(cache)) == names and (cache / "1.tar").read_bytes() == b"someone else's"
    assert check(index).findings == ()


def test_bare_names_count_in_a_folder_that_is_named(tmp_path, cache):
    index = write_wids(tmp_path / "data")
    (cache / "1.tar").write_bytes(b"<html>")
    assert codes(check(index, loader_cache=str(cache))) == ["error wids-cache"]


def test_a_bad_shard_is_never_used_for_a_repair(tmp_path, cache):
    index = write_wids(tmp_path / "data")
    patch(index.with_name("1.tar"), 600, b"x")
    (cache / "1.tar").write_bytes(b"cut")
    assert codes(check(index, loader_cache=str(cache), repair=True)) == [
        "error wrong-digest",
        "error wids-cache",
    ]
    assert (cache / "1.tar").read_bytes() == b"cut"
    with pytest.raises(Invalid, match="wids index"):
        check(index.with_name("0.tar"), repair=True)


@pytest.mark.parametrize(("key", "code"), [("nsamples", "wrong-count"), ("filesize", "wrong-size")])
def test_a_shard_is_compared_with_every_entry_that_lists_it(tmp_path, key, code):
    index = write_wids(tmp_path)
    (other := tmp_path / "other.json").write_text(index.read_text())
    assert (check(index, other).findings, check(index, other).sound) == ((), 2)
    edit_json(other, lambda document: document["shardlist"].append(document["shardlist"][0] | {key: 99}))
    assert codes(check(other)) == codes(check(index, other)) == [f"error {code}"]


def test_a_field_that_is_a_link_is_reported_as_lost(tmp_path):
    link = tarfile.TarInfo("b.jpg")
    link.type, link.linkname = tarfile.LNKTYPE, "a.jpg"
    with tarfile.open(tmp_path / "a.tar", "w") as file:
        file.addfile(tarfile.TarInfo("a.jpg"))
        file.addfile(link)
    assert codes(check(tmp_path / "a.tar")) == ["warning skipped-member"]
