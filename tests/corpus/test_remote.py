import json

import pytest

from rangefetch import Invalid, Unavailable
from rangefetch.ranges import PAGE
from tests.check.datasets import write_mds
from tests.support import faults
from tests.support.daemon import Daemon
from tests.support.origin import Origin


@pytest.fixture(scope="module")
def store():
    keys = ["p/a.npy", "p/b c+é.npy", "p/deep/c.npy", "p/deep/d.tar", "p/folder/", "p2/e.npy", "x[1].npy"]
    with Origin({f"bucket/{key}": b"\0\1" for key in keys}, s3=True) as origin:
        origin.page_size = 2
        yield origin


@pytest.fixture(scope="module")
def daemon(store):
    with Daemon(env=store.aws_environment) as daemon:
        yield daemon


@pytest.mark.parametrize(
    ("argument", "names"),
    [
        ("p/", ["a.npy", "b c+é.npy", "deep/c.npy", "deep/d.tar"]),
        ("p", ["a.npy", "b c+é.npy", "deep/c.npy", "deep/d.tar"]),
        ("p/*.npy", ["a.npy", "b c+é.npy"]),
        ("p/**/*.npy", ["a.npy", "b c+é.npy", "deep/c.npy"]),
        ("p*/?.npy", ["p/a.npy", "p2/e.npy"]),
        ("{p,p2}/[ae].npy", ["p/a.npy", "p2/e.npy"]),
        ("x[1].npy", ["x[1].npy"]),
    ],
)
def test_s3_prefixes_and_globs(read_through, daemon, argument, names):
    assert [shard.name for shard in read_through(daemon, f"s3://bucket/{argument}").shards] == names


def test_a_source_is_listed_if_it_is_on_s3(read_through, start_daemon, store, origin):
    daemon = start_daemon("--source", "r2=s3://bucket/p", "--source", f"web={origin.base}", env=store.aws_environment)
    for argument, names in {
        "r2://": ["a.npy", "b c+é.npy", "deep/c.npy", "deep/d.tar"],
        "r2://deep": ["c.npy", "d.tar"],
        "r2://**/*.npy": ["a.npy", "b c+é.npy", "deep/c.npy"],
    }.items():
        shards = read_through(daemon, argument).shards
        assert [shard.name for shard in shards] == names
        assert all(daemon.client().read(shard.location, 0, 2) == b"\0\1" for shard in shards)
    for argument in "web://data/", "web://*.npy":
        with pytest.raises(Invalid, match="no listings"):
            read_through(daemon, argument)


@pytest.mark.parametrize("argument", ["s3://bucket/none/", "s3://bucket/p/*.bin"])
def test_a_prefix_or_glob_of_nothing_is_an_error(read_through, daemon, argument):
    with pytest.raises(Invalid, match="no file"):
        read_through(daemon, argument)


def test_a_big_shard_is_told_by_one_page_and_a_pattern_by_none(read_through, daemon, origin):
    origin.add_virtual("big", 1 << 40)
    assert len(read_through(daemon, origin.base + "/part-{0..999}").shards) == 1000
    assert origin.requests == []
    assert read_through(daemon, origin.url("big")).urls == [origin.url("big")]
    assert origin.bytes_sent <= 4 * PAGE


def test_remote_lists_and_indexes_are_among_the_urls_to_cache(read_through, daemon, start_origin, tmp_path):
    write_mds(tmp_path / "a b")
    origin = start_origin({"all.txt": b"a b/index.json\nextra.npy\n"}, folder=tmp_path)
    keys = ["all.txt", "a b/index.json", "a b/shard.mds", "extra.npy"]
    corpus = read_through(daemon, origin.url("all.txt"))
    assert corpus.urls == [origin.url(key) for key in keys]
    assert [shard.name for shard in corpus.shards] == keys[2:]
    for folder in ("a b/", "a b"):
        assert read_through(daemon, origin.url(folder)).urls == [origin.url(key) for key in keys[1:3]]


@pytest.mark.parametrize(
    "document",
    [
        "/etc/hostname\n",
        "file:///etc/hostname\n",
        "data:\n  paths: [/etc/hostname]\n",
        "data:\n  paths: ['https://host/${oc.env:HOME}']\n",
        json.dumps({"wids_version": 1, "shardlist": [{"url": "file:///etc/hostname", "nsamples": 1}]}),
        json.dumps({"wids_version": 1, "datasets": [{"source_url": "file:///etc/hostname"}]}),
    ],
)
def test_a_remote_document_cannot_name_this_machine_s_files_or_variables(read_through, daemon, origin, document):
    with pytest.raises(Invalid, match=r"not a URL|local"):
        read_through(daemon, origin.add(f"corpus-{hash(document)}", document.encode()))


def test_a_mistyped_scheme_is_named_by_its_line(read_through, daemon, origin):
    url = origin.add("typo.txt", b"https://host/a.npy\nhtps://host/b.npy\n")
    with pytest.raises(Invalid, match=r"line 2: .*htps"):
        read_through(daemon, url)


def test_a_list_that_is_out_of_reach_never_passes_for_a_shard(read_through, start_daemon, origin):
    daemon = start_daemon("--deadline", "1s")
    origin.fault = faults.status(503)
    with pytest.raises(Unavailable):
        read_through(daemon, origin.add("down.txt", b"https://host/a.npy\n"))
