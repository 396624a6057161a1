"""`rangefetch lock`, `--locked` and `--offline`, with real daemons."""

import hashlib
import json
import sys

import numpy as np
import pytest

import rangefetch
from rangefetch.ranges import PAGE
from tests.formats.archives import archive
from tests.support import faults
from tests.support.gcs import Gcs
from tests.support.hub import Hub
from tests.support.jobs import MiB

QUICK = "--deadline", "1.5s"


def lock(daemon, folder, *words):
    done = daemon.cli("lock", *words, "-o", folder / "data.lock")
    assert done.returncode == 0, done.stderr
    return folder / "data.lock"


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()[1:]]


@pytest.fixture
def shards(origin):
    return [origin.add_virtual(f"part-{number}.npy", 4 * MiB) for number in range(3)]


def test_locking_downloads_no_corpus_and_locking_again_says_what_differs(daemon, origin, shards, tmp_path):
    path = lock(daemon, tmp_path, origin.base + "/part-{0..2}.npy")
    assert origin.bytes_sent == 3 * PAGE and not daemon.segments()
    assert [(row["url"], row["size"]) for row in rows(path)] == [
        (origin.url(f"part-{n}.npy"), 4 * MiB) for n in range(3)
    ]
    before = path.read_text()
    assert "nothing differs" in daemon.cli("lock", path, "-o", path).stdout and path.read_text() == before

    for name in ("part-1.npy", "part-3.npy"):
        origin.add_virtual(name, 4 * MiB, version=1)
    done = daemon.cli("lock", origin.base + "/part-{1..3}.npy", "-o", path)
    kinds = zip(("removed", "changed", "added"), (0, 1, 3), strict=True)
    assert done.stdout.splitlines()[:3] == [f"{kind}: {origin.url(f'part-{n}.npy')}" for kind, n in kinds]
    assert before.splitlines()[3] in path.read_text()


def test_a_lock_is_written_whole_or_not_at_all_and_replaces_nothing_else(daemon, origin, shards, tmp_path):
    url = origin.url("part-0.npy")
    before = (path := lock(daemon, tmp_path, url)).read_text()
    done = daemon.cli("lock", url, origin.url("absent.npy"), "-o", path)
    assert (done.returncode, path.read_text()) == (1, before) and "absent.npy" in done.stderr
    done = daemon.cli("lock", f"{url}?sig=SECRET", "-o", path)
    assert done.returncode == 2 and "no query that could be a secret" in done.stderr and "SECRET" not in done.stderr
    for text, cause in (("my notes\n", "line 1"), (before.replace('lock": 1', 'lock": 3'), "format 3")):
        path.write_text(text)
        done = daemon.cli("lock", url, "-o", path)
        assert (done.returncode, path.read_text()) == (2, text) and cause in done.stderr
        assert cause in daemon.cli("serve", "--locked", path, "--socket", tmp_path / "s", "--no-listen").stderr
    assert [file.name for file in tmp_path.glob("data.*")] == ["data.lock"]


def test_a_signed_url_is_locked_without_its_signature(start_daemon, origin, shards, tmp_path):
    config = f'[sources.web]\nurl = "{origin.base}"\nignore_query = true'
    path = lock(start_daemon(config=config), tmp_path, origin.url("part-0.npy") + "?sig=SECRET", "--checksums")
    assert "SECRET" not in path.read_text()
    origin.add_virtual("part-0.npy", 4 * MiB, version=1)
    with pytest.raises(rangefetch.ObjectChanged, match="the lock has"):
        start_daemon(*QUICK, "--locked", path, config=config).client().size(origin.url("part-0.npy") + "?sig=other")


@pytest.mark.parametrize("labelled", [True, False])
def test_on_an_empty_cache_a_replaced_shard_fails_by_name(start_daemon, node, origin, shards, tmp_path, labelled):
    origin.fault = None if labelled else faults.with_headers({"ETag": None, "Last-Modified": None})
    daemon = start_daemon(*QUICK)
    path = lock(daemon, tmp_path, origin.base + "/part-{0..2}.npy")
    origin.add_virtual("part-1.npy", 4 * MiB, version=1)
    url, other = origin.url("part-1.npy"), origin.add("other.bin", b"free")

    script = f"import rangefetch; c = rangefetch.Client(); print(c.read({other!r}, 0, 4)); c.read({url!r}, {MiB}, 9)"
    done = node.cli("run", *QUICK, "--locked", path, "--", sys.executable, "-c", script)
    assert (done.returncode, done.stdout) == (1, "b'free'\n")
    assert f"ObjectChanged: {url}: the lock has 4194304 bytes with" in done.stderr and "and it is now" in done.stderr

    report = json.loads(daemon.cli("check", path, "--json").stdout)
    assert [(one["code"], one["file"]) for one in report["findings"]] == [("changed", url)]
    for words in (["prefetch"], ["get", "-o", tmp_path / "out"]):
        done = daemon.cli(*words, path)
        assert done.returncode == 1 and done.stderr.count("failed: ") == 1 and url in done.stderr
    dataset = rangefetch.TokenDataset(path, 1024, "uint16", client=daemon.client())
    assert dataset[0].tobytes() == shards[0][:2048]
    with pytest.raises(rangefetch.ObjectChanged, match=url):
        dataset[2048]


def test_what_is_cached_is_served_at_its_locked_version_and_the_rest_fails(start_daemon, origin, shards, tmp_path):
    daemon, url = start_daemon(*QUICK, "--revalidate", "1ms"), origin.url("part-0.npy")
    daemon.flags += ["--locked", str(path := lock(daemon, tmp_path, url))]
    assert daemon.restart().client().read(url, 0, MiB) == shards[0][:MiB]
    origin.add_virtual("part-0.npy", 4 * MiB, version=1)
    for _ in range(2):
        with pytest.raises(rangefetch.ObjectChanged, match="The lock has"):
            daemon.client().read(url, 3 * MiB, 9)
        assert daemon.client().read(url, 0, MiB) == shards[0][:MiB]
        daemon.restart()
    assert "[changed]" in daemon.cli("check", path).stdout


def test_a_cached_copy_of_another_version_is_not_served(start_daemon, origin, shards, tmp_path):
    daemon, url = start_daemon(*QUICK), origin.url("part-0.npy")
    daemon.client().read(url, 0, MiB)
    new = origin.add_virtual("part-0.npy", 4 * MiB, version=1)
    daemon.flags += ["--locked", str(lock(daemon, tmp_path, url))]
    assert daemon.restart().client().read(url, 0, MiB) == new[:MiB]


@pytest.fixture(params=["minio", "gcs", "hub"])
def versioned(request):
    """A store's environment, and a function that writes its one object and returns the URL."""
    if request.param == "minio":
        minio = request.getfixturevalue("minio")
        minio.put("versioned", "first", b"")
        body = b"<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>"
        assert minio.request("PUT", "/versioned?versioning=", body)[0] == 200
        yield minio.aws_environment, lambda content: minio.put("versioned", "a b.npy", content)
    elif request.param == "gcs":
        with Gcs() as gcs:
            gcs.versioned.add("public")
            yield gcs.environment(), lambda content: gcs.add("public/a.npy", content) and "gs://public/a.npy"
    else:
        with Hub() as hub:
            url = "hf://datasets/org/open/a.npy"
            yield hub.environment, lambda content: hub.commit("datasets/org/open", {"a.npy": content}) and url


def test_a_store_that_keeps_old_versions_gives_the_locked_one(start_daemon, versioned, tmp_path):
    (env, put), (old, new) = versioned, (np.random.default_rng(seed).bytes(2 * MiB) for seed in range(2))
    path = lock(start_daemon(env=env), tmp_path, url := put(old))
    begun = start_daemon("--locked", path, env=env).client()
    assert begun.read(url, 0, 100) == old[:100]
    put(new)
    assert begun.read(url, 0, len(old)) == old
    empty = start_daemon("--locked", path, env=env)
    assert empty.client().read(url, MiB, 100) == old[MiB : MiB + 100]
    assert empty.cli("prefetch", path).returncode == 0
    assert empty.restart().client().read(url, 0, len(old)) == old
    assert start_daemon(env=env).client().read(url, 0, 100) == new[:100]


def test_datasets_start_from_a_lock_with_no_request_in_the_order_that_was_locked(daemon, origin, tmp_path):
    arrays, client = [np.arange(100, dtype="<u4") + 1000 * number for number in range(3)], daemon.client()
    for number, array in enumerate(arrays):
        np.save(file := tmp_path / "a.npy", array)
        origin.add(f"{number}.npy", file.read_bytes() if number else array.tobytes())
        origin.add(f"{number}.tar", archive({f"{number}-{key}.txt": b"text" for key in range(number + 1)}))
    path = lock(daemon, tmp_path, origin.base + "/{2,0,2,1}.npy")
    origin.clear_log()
    tokens = rangefetch.TokenDataset(path, 100, "uint32", client=client)
    assert not origin.requests and [item[0] for item in tokens] == [2000, 0, 2000, 1000]

    path = lock(daemon, tmp_path, origin.base + "/{0..2}.tar", "--checksums")
    assert rows(path)[1]["digests"] == {"sha256": hashlib.sha256(origin.find("1.tar")).hexdigest()}
    before = path.read_text()
    assert lock(daemon, tmp_path, origin.base + "/{0..2}.tar").read_text() == before
    daemon.stop()
    samples = rangefetch.TarDataset(str(path), client=client)
    daemon.start()
    assert [sample["__key__"] for sample in samples] == ["0-0", "1-0", "1-1", "2-0", "2-1", "2-2"]


def test_offline_serves_what_was_prefetched_and_says_at_once_what_is_missing(start_daemon, origin, shards, tmp_path):
    daemon = start_daemon("--revalidate", "1ms")
    path = lock(daemon, tmp_path, origin.base + "/part-{0..2}.npy")
    assert daemon.cli("prefetch", origin.url("part-0.npy")).returncode == 0
    daemon.client().read(origin.url("part-1.npy"), 0, MiB)
    daemon.flags.append("--offline")
    client = daemon.restart().client()
    origin.clear_log()

    assert client.read(origin.url("part-0.npy"), 0, 4 * MiB) == shards[0][:]
    for name in ("part-1.npy", "part-2.npy"):
        with pytest.raises(rangefetch.Unavailable, match=f"{name}.* not cached, and the daemon is offline"):
            client.read(origin.url(name), 2 * MiB, 9)
    assert (
        daemon.get(origin.url("part-2.npy"), {"If-Match": f'"{client.version(origin.url("part-0.npy"))}"'}).status
        == 502
    )
    with pytest.raises(rangefetch.Unavailable, match="offline"):
        list(client.listing("s3://bucket/"))
    done = daemon.cli("prefetch", path, "--dry-run")
    assert done.returncode == 1 and "part-0" not in done.stderr
    assert "part-1.npy: 3.0 MiB of it is not cached" in done.stderr and "part-2.npy: it is not cached" in done.stderr
    assert not origin.requests and "Offline" in daemon.cli("status").stdout


def test_a_run_does_not_share_a_daemon_that_lacks_its_lock_or_is_online(start_daemon, origin, shards, tmp_path):
    path = lock(daemon := start_daemon(), tmp_path, origin.url("part-0.npy"))
    for flags in (["--locked", path], ["--offline"]):
        done = daemon.cli("run", *flags, "--", "echo", "ran")
        assert done.stdout == "ran\n" and f"differs from this run in {flags[0]}" in done.stderr
    done = daemon.cli("prefetch", path, "--dry-run", env={"RANGEFETCH_OFFLINE": "1"})
    assert done.returncode == 2 and "is online" in done.stderr
    assert daemon.cli("prefetch", path, "--dry-run", env={"RANGEFETCH_OFFLINE": "0"}).returncode == 0
    daemon.flags += ["--locked", str(path)]
    done = daemon.restart().cli("run", "--locked", path, "--", "echo", "ran")
    assert done.stdout == "ran\n" and "differs" not in done.stderr
    lock(daemon, tmp_path, origin.url("part-1.npy"))
    assert "differs from this run in --locked" in daemon.cli("run", "--locked", path, "--", "echo", "ran").stderr


def test_other_first_bytes_under_the_same_label_are_another_version(start_daemon, origin, shards, tmp_path):
    origin.fault, url = faults.with_headers({"ETag": '"same"', "Last-Modified": None}), origin.url("part-0.npy")
    path = lock(start_daemon(), tmp_path, url)
    origin.add_virtual("part-0.npy", 4 * MiB, version=1)
    with pytest.raises(rangefetch.ObjectChanged, match="other first bytes"):
        start_daemon(*QUICK, "--locked", path).client().read(url, MiB, 9)


def test_check_does_not_judge_a_pinned_version_in_place_of_the_locked_one(daemon, origin, shards, tmp_path):
    assert daemon.cli("prefetch", origin.url("part-0.npy"), "--pin", "old").returncode == 0
    origin.add_virtual("part-0.npy", 4 * MiB, version=1)
    done = daemon.cli("check", lock(daemon, tmp_path, origin.url("part-0.npy")))
    assert done.returncode == 1 and "cache unpin old" in done.stdout


def test_a_dataset_leaves_out_a_locks_readme_and_refuses_files_of_another_kind(daemon, origin, tmp_path):
    urls = [origin.add(name, bytes(8)) for name in ("README.md", "a.bin", "a.parquet")]
    assert len(rangefetch.TokenDataset(lock(daemon, tmp_path, *urls[:2]), 4, "uint16", client=daemon.client())) == 1
    with pytest.raises(rangefetch.Invalid, match=r"and also .*a\.parquet"):
        rangefetch.TokenDataset(lock(daemon, tmp_path, *urls), 4, "uint16", client=daemon.client())


@pytest.mark.parametrize("wrong", [{"ask": "orign"}, {"urls": []}, {"locked": [{}, {}]}, {"max_age": "5"}], ids=str)
def test_a_bad_question_about_versions_is_refused_by_its_field(daemon, origin, wrong):
    body = {"ask": "confirm", "urls": [origin.url("a.bin")]} | wrong
    reply = daemon.get("/-/versions", method="POST", over="socket", body=json.dumps(body))
    assert reply.status == 400 and next(iter(wrong)).encode() in reply.body
    assert not origin.requests
