"""Which spellings of a URL a lock holds. Nothing here makes a request."""

import asyncio
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rangefetch import sources, urls
from rangefetch.clock import Clock
from rangefetch.errors import Invalid
from rangefetch.origin.backend import ListQuery
from rangefetch.origin.backends import Backends
from rangefetch.origin.http.backend import BackendSetup
from rangefetch.origin.resolver import TargetResolver
from rangefetch.origin.stores.trees import page_of
from rangefetch.protocol.lock import LockedFile
from rangefetch.server.hub_trees import locked_tree

COMMIT, OTHER_COMMIT = "a" * 40, "b" * 40
HUB = "https://huggingface.co/datasets/org/set/resolve"
BACKENDS = Backends(BackendSetup(None, Clock(), {"AZURE_STORAGE_ACCOUNT_NAME": "acct"}, ""))
SOURCES = sources.from_tables(
    {
        "web": {"url": "https://host/data", "mirrors": ["https://copy/x", "s3://spare/y"]},
        "r2": {"url": "s3://", "endpoint": "https://store.example:9000"},
        "lake": {"url": "gs://lake", "endpoint": "http://emulator:4443"},
        "disk": "file:///mnt/data",
        "inner": "file:///mnt/data/d",
    }
)
SAME_FILE = {
    "web": [
        "https://host/data/d/a%20b.npy",
        "https://host/data/d/a%20b.npy?download=true",
        "https://host/data/d/a%20b.npy?X-Amz-Signature=a/b",
        "https://user:password@host/data/d/a%20b.npy",
        "https://host/%64ata/d%2F%61 b%2enpy",
        "HTTPS://HOST.:443/data/d/a%20b.npy#part",
        "https://host/data/./e/../d//a%20b.npy",
        "https://host/data/e/%2E%2E/d/a%20b.npy",
        "http://host/data/d/a%20b.npy",
        "web://d/a%20b.npy",
        "s3://web/d/a b.npy",
        "https://copy/x/d/a%20b.npy",
        "s3://spare/y/d/a b.npy",
    ],
    "s3": [
        "s3://my.bucket/d/a+b.npy",
        "https://s3.amazonaws.com/my.bucket/d/a%2Bb.npy",
        "https://s3.us-west-2.amazonaws.com/my.bucket/d/a%2Bb.npy",
        "https://my.bucket.s3.amazonaws.com/d/a%2Bb.npy?versionId=1",
        "https://my.bucket.s3-eu-west-1.amazonaws.com/d/a%2Bb.npy",
        "https://my.bucket.s3.dualstack.us-east-2.amazonaws.com/d/a%2Bb.npy",
    ],
    "endpoint": [
        "r2://bucket/d/a.npy",
        "https://store.example:9000/bucket/d/a.npy",
        "https://bucket.store.example:9000/d/a.npy",
    ],
    "gs": [
        "gs://bucket/d/a.npy",
        "https://storage.googleapis.com/bucket/d/a.npy",
        "https://bucket.storage.googleapis.com/d/a.npy",
        "https://storage.cloud.google.com/bucket/d/a.npy",
        "https://storage.googleapis.com/download/storage/v1/b/bucket/o/d%2Fa.npy?alt=media",
    ],
    "emulator": ["gs://lake/d/a.npy", "lake://d/a.npy", "http://emulator:4443/storage/v1/b/lake/o/d%2Fa.npy?alt=media"],
    "az": [
        "az://box/d/a.npy",
        "abfss://box@acct.dfs.core.windows.net/d/a.npy",
        "https://acct.blob.core.windows.net/box/d/a.npy?sig=x",
        "https://acct.dfs.core.windows.net/box/d/a.npy",
    ],
    "hub": [
        "hf://datasets/org/set/d/a.npy",
        f"{HUB}/main/d/a.npy",
        "https://hf.co/datasets/org/set/resolve/main/d/a.npy",
    ],
    "folder": ["disk://d/a.npy", "inner://a.npy"],
}


@pytest.fixture(autouse=True)
def aws_itself(monkeypatch):
    """The backend takes s3:// for AWS, and is never asked to read."""
    monkeypatch.setattr(BACKENDS.of("s3://"), "endpoint", lambda site: site.endpoint or "")


def resolver(*files):
    return TargetResolver(SOURCES, BACKENDS, lock=files)


def locked_as(resolver, url):
    return resolver.resolve(urls.normalize(url)).locked


@pytest.mark.parametrize("kind", SAME_FILE)
def test_a_lock_holds_every_spelling_of_its_file_and_no_other_file(kind):
    usual, *others = SAME_FILE[kind]
    locked = resolver(file := LockedFile(usual, 5, "tag"))
    for other_kind, spellings in SAME_FILE.items():
        for url in spellings:
            assert locked_as(locked, url) == (file if other_kind == kind else None), url
    for url in others:
        file = LockedFile(urls.normalize(url).partition("?")[0], 5, "tag")
        assert locked_as(resolver(file), usual) == file


def test_a_plus_in_a_web_address_may_be_a_space():
    file = LockedFile("s3://bucket/a b/c d.npy", 5)
    assert locked_as(resolver(file), "https://bucket.s3.amazonaws.com/a+b/c+d.npy") == file
    assert locked_as(resolver(file), "s3://bucket/a+b/c+d.npy") is None


@pytest.mark.parametrize(
    ("url", "other"),
    [
        ("https://host/a.npy", "https://host/A.npy"),
        ("https://host/a.npy", "https://host:8443/a.npy"),
        ("https://host/a.npy", "https://host/a.npy.idx"),
        ("s3://bucket/d/a.npy", "s3://bucket/d//a.npy"),
        ("s3://bucket/d/a.npy", "s3://bucket/d/a.npy?x"),
        ("s3://bucket/d/a.npy", "s3://bucket/d/%61.npy"),
        (f"{HUB}/main/a.npy", f"{HUB}/step1000/a.npy"),
    ],
)
def test_a_url_that_only_looks_alike_is_free(url, other):
    assert locked_as(resolver(LockedFile(url, 5)), other) is None


def test_a_lock_changes_no_cache_key():
    locked, free = resolver(LockedFile("web://d/a%20b.npy", 5)), resolver()
    for url in map(urls.normalize, SAME_FILE["web"]):
        assert locked.resolve(url).key == free.resolve(url).key


def test_two_spellings_that_are_both_locked_keep_their_own_versions():
    named = ("http://host/data/a", "https://copy/x/a", "https://host/data/a")
    files = [LockedFile(url, 5, etag=url, revision="1") for url in named]
    assert [locked_as(resolver(*files), url) for url in named] == files


def test_a_commit_is_held_to_the_branchs_version_but_never_read_at_another_commit():
    main = LockedFile(f"{HUB}/main/a.npy", 5, identity="x", revision=COMMIT)
    step = LockedFile(f"{HUB}/step1/a.npy", 6, identity="y", revision=OTHER_COMMIT)
    assert locked_as(resolver(main), f"{main.url}?download=true") == main
    assert locked_as(resolver(main), f"hf://datasets/org/set@{OTHER_COMMIT}/a.npy") == replace(main, revision="")
    assert locked_as(resolver(main, step), f"{HUB}/{OTHER_COMMIT}/a.npy") == replace(step, revision="")


def test_a_large_lock_resolves_each_folder_once():
    asked = []

    class Counting(TargetResolver):
        def resolve(self, url):
            asked.append(url)
            return super().resolve(url)

    Counting((), BACKENDS, lock=[LockedFile(f"https://host/{n % 2}/{n}.npy", 5) for n in range(1000)])
    assert asked == ["https://host/0/", "https://host/1/"]


KEYS = st.lists(st.text("a-z", min_size=1, max_size=2), min_size=1, max_size=4).map("/".join)


@given(st.sets(KEYS, max_size=30), st.sampled_from(["", "a/", "a/z/"]), st.sampled_from(["", "/"]), st.integers(1, 4))
def test_a_locked_folder_is_listed_as_its_sorted_keys_are(keys, folder, delimiter, most):
    locked = resolver(*(LockedFile(f"gs://bucket/{key}", len(key)) for key in [*keys, "b"]))
    listing, found, token = locked.lock_index.listing(locked.resolve(f"gs://bucket/{folder}").replicas), [], ""
    while token is not None:
        page = page_of(listing, ListQuery("", most, delimiter, token))
        assert all(item.size == len(folder + item.key) for item in page.objects)
        found, token = found + sorted([*page.folders, *(item.key for item in page.objects)]), page.token
    below = [key.removeprefix(folder) for key in [*keys, "b"] if key.startswith(folder)]
    assert found == sorted({"".join(key.partition("/")[:2]) if delimiter else key for key in below})


async def test_new_sources_are_prepared_while_reads_go_on_and_then_cost_nothing(world, monkeypatch):
    locked, turns = resolver(*(LockedFile(f"web://{n}/a.npy", n) for n in range(2000))), 0
    with pytest.raises(Invalid, match="--locked"):
        await locked.prepare(())
    preparing = asyncio.create_task(locked.prepare(sources := SOURCES[::-1]))
    while not preparing.done():
        assert locked_as(locked, "web://7/a.npy").size == 7
        turns += await asyncio.sleep(0, 1)
    monkeypatch.setattr(locked, "_build", None)
    locked.configure(sources)
    assert turns > 10 and locked_as(locked, "web://1999/a.npy").size == 1999


@pytest.mark.parametrize(
    ("call", "paths"),
    [
        ("tree/main", ["d", "a.npy"]),
        ("tree/main?recursive=True&expand=False", ["d", "d/e f", "a.npy", "d/b.npy", "d/e f/c.npy"]),
        (f"tree/{OTHER_COMMIT}/d?recursive=False", ["d/e f", "d/b.npy"]),
        ("tree/main/d%2Fe%20f", ["d/e f/c.npy"]),
        ("tree/main/val", []),
        ("tree/step1000", []),
        ("revision/main", []),
    ],
)
def test_the_hubs_tree_of_a_locked_folder_is_the_locks(call, paths):
    locked = resolver(
        *(LockedFile(f"{HUB}/main/{name}", 5, identity="x") for name in ("a.npy", "d/b.npy", "d/e%20f/c.npy"))
    )
    tree = locked_tree(locked, "https://huggingface.co/", "datasets/org/set", f"api/datasets/org/set/{call}")
    entries = tree.entries if tree else []
    assert [entry["path"] for entry in entries] == paths
    assert all((entry["size"], entry["oid"]) == (5, "x") for entry in entries if entry["path"].endswith(".npy"))


def test_a_large_locked_tree_comes_in_pages_that_name_everything_once():
    names = [f"d{number % 3}/e/{number:04}.npy" for number in range(2500)]
    locked, pages, query = resolver(*(LockedFile(f"{HUB}/main/{name}", 5) for name in names)), [], "?recursive=True"
    while query:
        call = f"api/datasets/org/set/tree/main{query}"
        entries, query = locked_tree(locked, "https://huggingface.co/", "datasets/org/set", call)
        pages.append([entry["path"] for entry in entries])
    folders = [f"d{number}{rest}" for number in range(3) for rest in ("", "/e")]
    assert len(pages) == 3 and sorted(path for page in pages for path in page) == sorted(names + folders)
