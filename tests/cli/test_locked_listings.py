"""Listings under `--locked`, after the bucket has lost one locked file and gained others."""

import json
import re
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import rangefetch
from rangefetch.client.filesystem import RangefetchFileSystem
from tests.support.daemon import Daemon
from tests.support.gcs import Gcs
from tests.support.hub import Hub
from tests.support.origin import Origin

LOCKED = ["data/train/0.npy", "data/train/1.npy", "data/train/more/2.npy", "data/train/z.npy"]
LATER = ["data/train/9.npy", "data/train/new/8.npy", "data/val/0.npy", "data/train/val-0.npy"]


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    path = tmp_path_factory.mktemp("lock") / "data.lock"
    with ExitStack() as stack:
        s3, gcs, hub = (stack.enter_context(one) for one in (Origin(s3=True), Gcs(), Hub()))

        def put(keys):
            for key in keys:
                s3.add(f"bucket/{key}", bytes(8))
                gcs.add(f"public/{key}", bytes(8))
            hub.commit("datasets/org/private", dict.fromkeys(keys, bytes(8)))

        put(LOCKED)
        env = s3.aws_environment | gcs.environment() | hub.environment | {"HF_TOKEN": hub.token}
        allowed = ("s3://bucket/data/train/more", "s3://bucket/data/val", "gs://public")
        daemon = stack.enter_context(Daemon(*(f"--allow={prefix}" for prefix in allowed), env=env))
        folders = ("s3://bucket/data/", "gs://public/data/", "hf://datasets/org/private/data/")
        assert daemon.cli("lock", *folders, "-o", path).returncode == 0
        put(LATER)
        del s3.objects[f"bucket/{LOCKED[0]}"], gcs.objects[f"public/{LOCKED[0]}"]
        daemon.flags += ["--locked", str(path), "--deadline", "3s", "--source", "train=s3://bucket/data/train/more"]
        yield SimpleNamespace(daemon=daemon.restart(), s3=s3, gcs=gcs, hub=hub, folder=path.parent)


def names(setup, prefix, recursive=False):
    return [entry.url for entry in setup.daemon.client().listing(prefix, recursive)]


@pytest.mark.parametrize("root", ["s3://bucket/", "gs://public/", "hf://datasets/org/private/"])
def test_a_listing_that_covers_a_locked_file_is_the_locks_and_any_other_is_the_stores(setup, root):
    def keys(prefix, recursive=False):
        return [url.removeprefix(root) for url in names(setup, root + prefix, recursive)]

    assert keys("", True) == keys("data/tr", True) == LOCKED
    assert keys("data/") == ["data/train/"]
    assert keys("data/train/") == [*LOCKED[:2], "data/train/more/", LOCKED[3]]
    assert keys("data/val/") + keys("data/train/val-") == LATER[2:]


def test_globs_and_datasets_find_the_locked_corpus_without_asking_the_store(setup):
    setup.s3.clear_log()
    system = RangefetchFileSystem(socket=setup.daemon.socket)
    assert [name.partition("bucket/")[2] for name in system.glob("s3://bucket/**/*.npy")] == LOCKED
    assert names(setup, "train://") == ["train://2.npy"]
    assert not setup.s3.requests
    assert (
        len(rangefetch.TokenDataset("s3://bucket/data/train/*/*.npy", 4, "uint16", client=setup.daemon.client())) == 1
    )


def test_the_s3_dialect_pages_through_the_lock_with_the_etags_that_reads_have(setup):
    def page(query):
        body = setup.daemon.get(f"/s3/bucket?{query}&max-keys=2&prefix=data/train/", over="socket").body.decode()
        return re.findall(r"<(?:Key|CommonPrefixes><Prefix)>([^<]*)", body), body

    first, body = page("list-type=2&delimiter=/")
    token = re.search("<NextContinuationToken>([^<]*)", body)[1]
    second, last = page(f"list-type=2&delimiter=/&continuation-token={token}")
    assert (first, sorted(second)) == (LOCKED[:2], ["data/train/more/", LOCKED[3]])
    assert "<IsTruncated>false" in last
    assert page(f"marker={LOCKED[0]}")[0] == page(f"list-type=2&start-after={LOCKED[0]}")[0] == LOCKED[1:3]
    assert setup.daemon.client().version(f"s3://bucket/{LOCKED[1]}") in body


def test_the_gcs_dialect_lists_the_locked_generations(setup):
    items = setup.daemon.get("/-/gcs/storage/v1/b/public/o?prefix=data/").json()["items"]
    assert [item["name"] for item in items] == LOCKED
    assert items[1]["generation"] == str(setup.gcs.generation(f"public/{LOCKED[1]}"))


def test_the_access_rules_apply_to_the_locks_listings(setup):
    assert setup.daemon.get("/s3/bucket?list-type=2&prefix=data/train/").status == 403
    assert LOCKED[2].encode() in setup.daemon.get("/s3/bucket?list-type=2&prefix=data/train/more").body


def test_locking_again_through_this_daemon_says_that_it_cannot_find_new_files(setup):
    done = setup.daemon.cli("lock", "s3://bucket/data/train/more/", "-o", setup.folder / "other.lock")
    assert done.returncode == 0 and "new files in them are not found" in done.stderr


def test_another_spelling_of_a_replaced_file_is_refused_with_both_versions(setup):
    url = setup.s3.url(f"bucket/{LOCKED[3]}")
    assert setup.daemon.client().read(f"{url}?download=true", 0, 8) == bytes(8)
    setup.s3.add(f"bucket/{LOCKED[3]}", b"replaced")
    reply = setup.daemon.get(f"{url}?signature=1", over="socket")
    assert reply.status >= 400 and re.search(b"the lock has 8 bytes with .* and it is now 8 bytes with", reply.body)


def test_the_lock_lists_offline_and_shows_a_private_repository_only_to_those_who_may_read_it(setup, start_daemon):
    locked, folder = ("--locked", setup.folder / "data.lock"), "hf://datasets/org/private/data/train/more/"
    offline = start_daemon(*locked, "--offline", env=setup.daemon.env)
    assert [entry.url for entry in offline.client().listing(folder)] == [f"{folder}2.npy"]
    online = start_daemon(*locked, env=setup.daemon.env | {"RANGEFETCH_TOKEN": "key"})
    reply = online.get("/-/list", {"Authorization": "Bearer key"}, "POST", body=json.dumps({"prefix": folder}))
    assert reply.status in (401, 403) and b"HF_TOKEN" in reply.body


def test_a_hub_file_at_a_later_commit_is_served_only_while_it_is_the_locked_version(setup):
    commit = setup.hub.commit("datasets/org/private", {LOCKED[1]: b"replaced"})
    client, root = setup.daemon.client(), "hf://datasets/org/private"
    assert client.read(f"{root}@{commit}/{LOCKED[0]}", 0, 8) == client.read(f"{root}/{LOCKED[1]}", 0, 8) == bytes(8)
    with pytest.raises(rangefetch.ObjectChanged, match="the lock has"):
        client.size(f"{root}@{commit}/{LOCKED[1]}")
