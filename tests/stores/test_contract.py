"""What every store must do, through a real daemon. `backends.py` has the stores."""

import contextlib
import hashlib
import http.client
import json
import random
from urllib.parse import quote

import botocore.session
import fsspec
import pytest
import s3fs

import rangefetch
from rangefetch.ranges import PAGE
from tests.formats.archives import archive
from tests.stores import backends
from tests.support.checksums import flip_in_object, flipped
from tests.support.daemon import Daemon
from tests.support.waiting import wait_until

ODD_NAMES = [
    "a b+c.bin",
    "é/日本.bin",
    "100%.bin",
    "a%20b.bin",
    "q?x=1&y#z.bin",
    "<t>'\".bin",
    "s;c:=@~,.bin",
    "[1]*.bin",
]
TREE = ["a-b", "a.c", "a/1", "a/2", "a/deep/3", "a0", *(f"n{number:02}" for number in range(9))]


def data(seed, size=20 * PAGE + 7):
    return random.Random(seed).randbytes(size)


@pytest.fixture(scope="module", params=backends.ALL, ids=lambda backend: backend.__name__)
def store(request, tmp_path_factory):
    with request.param(tmp_path_factory.mktemp("store"), request) as store:
        for key in TREE:
            store.put(f"tree/{key}", key.encode())
        for key in ODD_NAMES:
            store.put(f"odd/{key}", data(key, 2000))
        store.put("odd/empty", b"")
        yield store


@pytest.fixture(scope="module")
def daemon(store):
    """It has the store as the source `named`, unless the store is a source itself."""
    flags = () if store.source else ("--source", f"named={store.root}")
    with Daemon("--revalidate", "1s", "--deadline", "30s", *flags, config=store.source, **store.daemon) as daemon:
        yield daemon


@pytest.fixture
def as_bucket(store):
    """The bucket and the key prefix under which /s3 has the store."""
    return tuple(store.root.split("://")) if store.source else ("named", "")


def test_odd_names_are_read_and_listed_as_they_are(store, daemon):
    client = daemon.client()
    for key in ODD_NAMES:
        assert client.read(store.url(f"odd/{key}"), 5, 1995) == data(key, 2000)[5:]
        assert daemon.get(store.url(f"odd/{key}"), {"Range": "bytes=-9"}).body == data(key, 2000)[-9:]
    expected = [(store.url(f"odd/{key}"), 0 if key == "empty" else 2000) for key in sorted([*ODD_NAMES, "empty"])]
    assert list(client.listing(store.url("odd/"), recursive=True)) == expected


def test_a_large_object_comes_whole(store, daemon):
    store.put("large", content := data(0, 9_000_001))
    assert daemon.client().open(store.url("large")).read() == content


def test_an_empty_object(store, daemon):
    client, url = daemon.client(), store.url("odd/empty")
    assert (client.size(url), client.read(url, 0, 0), daemon.get(url).body) == (0, b"", b"")
    with pytest.raises(rangefetch.OutOfRange):
        client.read(url, 0, 1)


@pytest.mark.parametrize("key", ["missing", "tree/a", "tree/a0/below"])
def test_a_missing_object_is_named(store, daemon, key):
    with pytest.raises(rangefetch.NotFound, match=key):
        daemon.client().size(store.url(key))


@pytest.mark.parametrize(
    "content", [b"<!DOCTYPE html><html>a crawled page</html>", b"<Error><Code>Stored</Code></Error>"]
)
def test_stored_bytes_are_served_whatever_they_look_like(store, daemon, content):
    store.put(key := f"page-{len(content)}", content)
    assert daemon.client().read(store.url(key), 0, len(content)) == content


def test_a_replaced_object_is_never_mixed_with_the_old(store, daemon):
    old, new, url = data(1), data(2, len(data(1)) + (not store.versioned)), store.url("replaced")
    store.put("replaced", old)
    early = daemon.client()
    assert early.read(url, 0, PAGE) == old[:PAGE]
    store.put("replaced", new)
    with contextlib.suppress(rangefetch.ObjectChanged):  # A signed URL may still lead to the old bytes.
        assert early.read(url, 9 * PAGE, PAGE) == old[9 * PAGE : 10 * PAGE]
    wait_until(lambda: daemon.client().version(url) != early.version(url), "the new version")
    assert daemon.client().open(url).read() == new
    with pytest.raises(rangefetch.ObjectChanged):
        early.read(url, 15 * PAGE, PAGE)


def test_a_cut_reply_is_retried(store, daemon):
    store.put("cut", content := data(3))
    client = daemon.client()
    for offset in (0, 9 * PAGE):  # While the version is being learnt, and afterwards.
        was_cut = store.cut()
        assert client.read(store.url("cut"), offset, 2 * PAGE) == content[offset : offset + 2 * PAGE]
        assert was_cut()


def fails_everywhere(daemon, corpus, url, folder, algorithm):
    """Each command starts from a cache without the object, so that each makes the comparison itself."""
    for command in (("get", "-o", folder), ("check",), ("prefetch", "--pin", "damaged")):
        assert daemon.cli("cache", "rm", url).returncode == 0
        done = daemon.cli(*command, corpus)
        assert done.returncode == 1 and algorithm in done.stdout + done.stderr, (command, done)
    assert not list(folder.rglob("*.tar")) and not any(one["pinned"] for one in daemon.client().control.cached([url]))


def shard(seed, size=20 * PAGE):
    return archive({"0.bin": data(seed, size)})


def test_a_flipped_bit_fails_each_checksum_of_the_store(store, daemon, tmp_path):
    if not store.checksums:
        pytest.skip("this store keeps no checksum")
    for number, (kind, put) in enumerate(store.checksums.items()):
        content, algorithm = shard(kind, backends.PART + 9 if "parts" in kind else 20 * PAGE), kind.split()[0]
        put(key := f"sealed/{number}.tar", content)
        store.wire.fault, url = flip_in_object(len(content) // 2), store.url(key)
        fails_everywhere(daemon, url, url, tmp_path, algorithm)
        daemon.cli("cache", "rm", url)
        with pytest.raises(rangefetch.Unavailable, match=algorithm):
            daemon.client().read(url, 0, len(content))
        daemon.cli("cache", "rm", url)
        with contextlib.suppress(http.client.IncompleteRead):
            assert daemon.get(url).status == 502
        store.wire.fault = None
        daemon.cli("cache", "rm", url)
        assert daemon.get(url).body == content


def test_a_bit_that_flips_once_costs_only_a_second_fetch(store, daemon, tmp_path):
    if not store.checksums:
        pytest.skip("this store keeps no checksum")
    put = next(iter(store.checksums.values()))
    for command in (("get", "-o", tmp_path), ("check",), ("prefetch",), ("lock", "--checksums", "-o", tmp_path / "l")):
        put(key := f"mended/{command[0]}.tar", content := shard(key))
        store.wire.fault = fault = flip_in_object(len(content) // 2, times=1)
        done = daemon.cli(*command, store.url(key))
        assert done.returncode == 0 and fault.met, done
        assert daemon.client().read(store.url(key), 1, len(content) - 1) == content[1:]
    store.wire.fault = None
    assert (tmp_path / "get.tar").read_bytes() == shard("mended/get.tar")
    assert hashlib.sha256(content).hexdigest() in (tmp_path / "l").read_text()


@pytest.mark.parametrize("giver", ["list", "sums", "index", "lock"])
def test_a_flipped_bit_fails_a_digest_that_the_user_has(store, daemon, start_daemon, tmp_path, giver):
    good, url = shard(giver), store.url(f"listed/{giver}.tar")
    store.put(f"listed/{giver}.tar", bad := flipped(good, len(good) // 2))
    algorithm = {"list": "sha1", "sums": "sha512", "index": "md5", "lock": "sha256"}[giver]
    digest, corpus = hashlib.new(algorithm, good).hexdigest(), tmp_path / giver
    if giver == "lock":
        assert daemon.cli("lock", "--checksums", url, "-o", corpus).returncode == 0
        corpus.write_text(
            corpus.read_text().replace(f'"sha256": "{hashlib.sha256(bad).hexdigest()}', f'"sha256": "{digest}')
        )
    elif giver == "index":
        index = {"wids_version": 1, "shardlist": [{"url": url, "nsamples": 1, "md5sum": digest}]}
        store.put("listed/index.json", json.dumps(index).encode())
        corpus = store.url("listed/index.json")
    else:
        corpus.write_text(f"url,fingerprint\n{url},{digest}\n" if giver == "list" else f"{digest}  {url}\n")
    if giver in ("index", "lock"):
        with pytest.raises(rangefetch.Unavailable, match=algorithm):
            rangefetch.TarDataset(corpus, client=daemon.client())[0]
    fails_everywhere(daemon, corpus, url, tmp_path / "out", algorithm)
    if giver == "lock":
        locked = start_daemon("--locked", corpus, config=store.source, **store.daemon)
        with pytest.raises(rangefetch.Unavailable, match="the lock says"):
            locked.client().read(url, 0, len(good))


def test_expired_credentials_are_replaced(store, daemon):
    if store.expire is None:
        pytest.skip("this store has no credentials")
    for key in ("known", "new"):
        store.put(key, data(key))
    client = daemon.client()
    assert client.read(store.url("known"), 0, 9) == data("known")[:9]
    was_refused = store.expire()
    assert client.read(store.url("known"), 9 * PAGE, 9) == data("known")[9 * PAGE :][:9]
    assert client.read(store.url("new"), 0, 9) == data("new")[:9]
    assert was_refused()


@pytest.mark.parametrize("call", ["list_objects", "list_objects_v2"])
def test_a_listing_comes_in_pages(store, daemon, as_bucket, call):
    bucket, root = as_bucket
    paginator = botocore.session.Session().create_client("s3", endpoint_url=f"{daemon.base}/s3").get_paginator(call)

    def listed(**options):
        pages = list(paginator.paginate(Bucket=bucket, Prefix=f"{root}tree/", MaxKeys=2, **options))
        assert len(pages) > 3 or not store.versioned  # The emulator has no pages.
        entries = [entry for page in pages for entry in page.get("Contents", []) + page.get("CommonPrefixes", [])]
        return sorted((entry.get("Key") or entry["Prefix"]).removeprefix(f"{root}tree/") for entry in entries)

    assert listed() == TREE
    assert listed(Delimiter="/") == ["a-b", "a.c", "a/", *TREE[5:]]
    assert listed(**{"Marker" if call == "list_objects" else "StartAfter": f"{root}tree/a/2"}) == TREE[4:]


def test_s3fs_reads_what_it_has_listed(store, daemon, as_bucket):
    if not store.versioned:
        pytest.skip("the emulator lists a generation, and sends none with the bytes")
    system = s3fs.S3FileSystem(endpoint_url=f"{daemon.base}/s3", skip_instance_cache=True)
    folder = f"{as_bucket[0]}/{as_bucket[1]}odd"
    assert len(system.ls(folder)) == len(ODD_NAMES) + 1
    with system.open(f"{folder}/{ODD_NAMES[0]}") as file:
        assert file.read() == data(ODD_NAMES[0], 2000)
    assert system.info(f"{folder}/empty")["ETag"].strip('"') == daemon.client().version(store.url("odd/empty"))


def test_globs_and_folders_name_a_corpus(store, daemon, tmp_path):
    for number, (corpus, names) in enumerate(
        {"tree/a/": ["1", "2", "deep/3"], "tree/a": ["1", "2", "deep/3"], "tree/*/*": ["1", "2"]}.items()
    ):
        done = daemon.cli("get", store.root + corpus, "-o", str(folder := tmp_path / str(number)))
        assert done.returncode == 0, done.stderr
        found = {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}
        assert found == {name: f"a/{name}" for name in names}


def test_fsspec_lists_it(store, daemon):
    system = fsspec.filesystem("rangefetch", socket=daemon.socket, skip_instance_cache=True)
    assert system.glob(store.url("tree/a/") + "**") == [
        store.url(f"tree/{key}") for key in ("a", "a/1", "a/2", "a/deep", "a/deep/3")
    ]
    assert system.isdir(store.root) and system.isdir(store.url("tree/a")) and not system.exists(store.url("tree/b"))
    assert store.url("tree") in system.ls(store.root, detail=False)
    assert system.checksum(store.url("tree/a/1")) != system.checksum(store.url("tree/a/2"))


def test_tcp_is_refused_unless_it_is_allowed(store, start_daemon):
    key, content = "tree/a/1", b"a/1"
    closed = start_daemon(**store.daemon)
    routes = [
        f"/{store.url(key).replace('://', '/')}",
        f"/{store.root.replace('://', '/')}?list-type=2",
        "/file/etc/hostname",
    ]
    if not store.source:
        assert closed.client().read(store.url(key), 0, 3) == content
    for route in routes:
        reply = closed.get(route)
        assert reply.status in (400, 403, 404) and content not in reply.body.replace(quote(key).encode(), b"")
    flags = () if store.source else ("--allow", store.url("tree/a/"))
    opened = start_daemon(*flags, config=store.source, **store.daemon)
    assert opened.get(store.url(key)).body == content
    assert opened.get(store.url("tree/a/../a0")).status == 403
    assert opened.get(store.url("tree/a0")).status == (200 if store.source else 403)
