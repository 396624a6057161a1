import json

import pytest

from rangefetch import Invalid
from rangefetch.corpus import Store
from rangefetch.corpus.text import read_json
from rangefetch.formats.wids import index as wids
from rangefetch.formats.wids.shards import count_samples
from rangefetch.parsers.tar import Kind, Member

URL = "https://example.org/set/index.json?signature=secret"


def shard(url, nsamples=1, **more):
    return {"url": url, "nsamples": nsamples, **more}


def parse(others=None, **document):
    return wids.parse_index({"wids_version": 1, **document}, URL, lambda url: others[url])


def load(tmp_path, data):
    (path := tmp_path / "index.json").write_bytes(data)
    return read_json(Store(None), str(path))


def test_a_shard_keeps_what_the_index_promises():
    index = parse(name="set", shardlist=[shard("a.tar", 5, filesize=10240, md5sum="AB" * 16)])
    assert index == wids.WidsIndex((wids.WidsShard("https://example.org/set/a.tar", 5, 10240, "ab" * 16),))


def test_nested_datasets_follow_the_top_level_shards():
    index = parse(
        {"https://example.org/set/more/index.json": {"shardlist": [shard("d.tar")]}},
        shardlist=[shard("a.tar")],
        datasets=[
            {"base": "s3://bucket/b", "shardlist": [shard("b.tar")]},
            {"shardlist": [shard("c.tar")]},
            {"source_url": "more/index.json"},
        ],
    )
    assert [shard.url.removeprefix("https://example.org/set/") for shard in index.shards] == [
        "a.tar",
        "s3://bucket/b/b.tar",
        "c.tar",
        "more/d.tar",
    ]


def test_a_top_level_base_is_reported_but_like_wids_not_applied():
    index = parse(base="s3://bucket/old", shardlist=[shard("a.tar")])
    assert (index.base, index.shards[0].url) == ("s3://bucket/old", "https://example.org/set/a.tar")


@pytest.mark.parametrize(
    ("folder", "reference", "url"),
    [
        ("http://h:81/a/b/", "../c.tar?v=1//2", "http://h:81/a/c.tar?v=1//2"),
        ("http://h/a/", "/c.tar", "http://h/c.tar"),
        ("http://h", "../../c.tar", "http://h/c.tar"),
        ("http://h/a/", "s3://b/c.tar", "s3://b/c.tar"),
        ("s3://b/a#1/", "./c?.tar", "s3://b/a#1/c?.tar"),
        ("corpus://", "c.tar", "corpus://c.tar"),
        ("corpus://a/", "../c.tar", "corpus://c.tar"),
        ("/data/a/", "c.tar", "/data/a/c.tar"),
    ],
)
def test_references_resolve(folder, reference, url):
    assert wids.resolve(folder, reference) == url


def test_a_byte_order_mark_and_crlf_are_accepted(tmp_path):
    text = json.dumps({"wids_version": 1, "shardlist": [shard("a.tar", 2.0)]}, indent=1).replace("\n", "\r\n")
    assert wids.parse_index(load(tmp_path, text.encode("utf-8-sig")), "index.json", None).shards == (
        wids.WidsShard("a.tar", 2),
    )


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"wids_version": 2}, "wids_version is 2; expected 1"),
        ({}, "lists no shards"),
        ({"shardlist": {}}, "shardlist is a table; expected a list"),
        ({"shardlist": [shard("a"), {"url": "b"}]}, r"shardlist\[1\].nsamples is missing"),
        ({"shardlist": [shard("a", -1)]}, "nsamples is -1"),
        ({"shardlist": [shard("a", True)]}, "nsamples is True"),
        ({"shardlist": [shard(" ")]}, "expected a URL"),
        ({"shardlist": [shard("a", md5sum="xyz")]}, "32 hex digits"),
        ({"shardlist": [URL]}, r"shardlist\[0\] is .*; expected a table"),
        ({"datasets": [{}]}, r"datasets\[0\].shardlist"),
        ({"datasets": [{"source_url": "s3://b/loop"}]}, "no second reference"),
    ],
)
def test_a_malformed_index_is_refused_by_place(document, message):
    with pytest.raises(Invalid, match=message) as caught:
        parse({"s3://b/loop": {"source_url": "s3://b/loop"}}, **document)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("data", [b"", b"<html>", b"\xff\x00\x80", b"[" * 100_000], ids=range(4))
def test_what_is_not_json_is_refused(tmp_path, data):
    with pytest.raises(Invalid, match=r"index\.json.*(it is empty|not valid|nests too deeply)"):
        load(tmp_path, data)


def test_wids_counts_hidden_files_and_each_name_once():
    names = ["a.jpg", "._a.txt", "a.txt", "README", "b.jpg", "a.jpg"]
    assert count_samples(Member(name, Kind.FILE, 0, 0) for name in names) == 4
