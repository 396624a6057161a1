"""The released client, commands and daemon work with today's daemon, since each may be a separate install."""

import io
import json
from pathlib import Path

import numpy as np
import pytest

from tests.release.contents import MEMBERS, PAGE, SEGMENT, tar_of
from tests.release.released import Release
from tests.support import faults
from tests.support.daemon import Daemon
from tests.support.origin import Origin
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def origin():
    """It and the daemon serve the whole file, so each test has keys of its own."""
    with Origin(s3=True) as origin:
        yield origin


@pytest.fixture(scope="module")
def daemon(origin):
    env = origin.aws_environment
    with Daemon("--allow", origin.base, "--allow", "s3://hop", env=env) as daemon:
        yield daemon


def add(origin, key, size):
    return origin.url(key), origin.add_virtual(key, size)


def job(daemon, id):
    return daemon.get(f"/-/jobs/{id}", over="socket").json()


def test_the_released_client_reads_ranges_sizes_and_files(release, daemon, origin):
    url, content = add(origin, "read/large.bin", SEGMENT + 100_000)
    spans = [(5, 70_000), (SEGMENT - 10, 20), (len(content) - 7, 7), (9, 0)]
    batch = [(1 << 20, 300_000), (7 << 20, 1), (SEGMENT + 50_000, PAGE)]
    script = """
        with client.open(url) as file:
            file.seek(-1000, 2)
            tail = file.read()
        many = client.read_many([(url, *span) for span in batch])
        result = client.size(url), [client.read(url, *span) for span in spans] + many, tail
    """
    size, pieces, tail = release.run(daemon, script, url=url, spans=spans, batch=batch)
    assert size == len(content)
    assert pieces == [content[offset : offset + length] for offset, length in spans + batch]
    assert tail == content[-1000:]


def test_the_released_client_reads_hits_from_todays_cache_files(release, daemon, origin):
    url, content = add(origin, "direct/large.bin", SEGMENT + 2 * PAGE + 99)
    spans = [(PAGE + 3, 100), (SEGMENT - PAGE, 3 * PAGE + 99)]
    script = "client.size(url); result = [client.read(url, *span) for span in spans]"
    release.run(daemon, script, url=url, spans=spans)

    def is_all_direct():
        """The daemon writes pages after it has served them, so an early read may still go through it."""
        before = daemon.status()["served_bytes"]["direct"]
        assert release.run(daemon, script, url=url, spans=spans) == [content[at : at + count] for at, count in spans]
        return daemon.status()["served_bytes"]["direct"] - before == sum(count for _, count in spans)

    wait_until(is_all_direct, "every byte to come from the cache's files", timeout=15)


def test_the_released_client_slices_arrays_and_token_datasets(release, daemon, origin):
    tokens, saved = np.arange(40_000, dtype=np.uint32), io.BytesIO()
    np.save(saved, tokens.reshape(400, 100))
    urls = [origin.add("arrays/rows.npy", saved.getvalue()), origin.add("arrays/flat.npy", tokens.tobytes())]
    script = """
        dataset = rangefetch.TokenDataset(urls, sequence_length=1000, dtype="uint32", client=client)
        dataset.prefetch([41, 3]).cancel()
        arrays = client.array(urls[0])[[399, 7]], client.array(urls[1], "uint32")[5000:9000]
        result = *arrays, len(dataset), dataset.__getitems__([41, 3])
    """
    rows, flat, count, items = release.run(daemon, script, urls=urls)
    assert np.array_equal(rows, tokens.reshape(400, 100)[[399, 7]])
    assert np.array_equal(flat, tokens[5000:9000])
    assert count == 80
    assert np.array_equal(items, [tokens[1000:2000], tokens[3000:4000]])


def test_the_released_client_reads_tars_and_keeps_their_indexes_in_the_daemon(release, daemon, origin, tmp_path):
    url = origin.add("tars/shard.tar", packed := tar_of(MEMBERS))
    script = """
        tar, dataset = client.tar(url), rangefetch.TarDataset(url, client=client)
        result = {name: tar.read(name) for name in tar}, dataset[3], rangefetch.WidsFiles(folder, client=client)(url)
    """
    members, sample, copy = release.run(daemon, script, url=url, folder=str(tmp_path))
    assert members == MEMBERS
    assert sample == {"__key__": "0003", "__url__": url, "jpg": MEMBERS["0003.jpg"], "cls": MEMBERS["0003.cls"]}
    assert Path(copy).read_bytes() == packed
    before = daemon.status()["served_bytes"]
    assert release.run(daemon, "result = client.tar(url).names()", url=url) == list(MEMBERS)
    assert daemon.status()["served_bytes"] == before


def test_todays_daemon_follows_and_cancels_the_released_clients_plans(release, daemon, origin):
    url, content = add(origin, "plans/part.bin", 1000 * PAGE)
    pages = {500, 20, 900}
    script = """
        with client.prefetch(ranges[:1]) as cancelled:
            pass
        plan = client.prefetch(iter(ranges))
        plan.wait()
        result = cancelled.id, plan.id
    """
    cancelled, followed = release.run(daemon, script, ranges=[(url, page * PAGE, PAGE) for page in pages])

    def fetched():
        spans = [request.span(len(content)) for request in origin.requests if request.key == "plans/part.bin"]
        return {page for start, end in spans for page in range(start // PAGE, end // PAGE)}

    wait_until(lambda: pages <= fetched(), "the plan's pages to be fetched")
    assert job(daemon, cancelled)["state"] == "cancelled"
    assert job(daemon, followed)["reads"] == len(pages)


def test_the_released_filesystem_lists_and_reads(release, daemon, origin):
    objects = {f"s3://files/{key}": origin.add_virtual(f"files/{key}", 50_000) for key in ("a.bin", "deep/b.bin")}
    script = """
        from rangefetch.client.filesystem import RangefetchFileSystem

        fs = RangefetchFileSystem()
        with fs.open("rangefetch://" + urls[0]) as file:
            result = {
                "whole": file.read(),
                "ranges": fs.cat_ranges(urls, 100, 20_000),
                "ls": fs.ls("s3://files", detail=False),
                "glob": fs.glob("s3://files/**/*.bin"),
                "exists": fs.exists("s3://files/absent"),
            }
    """
    assert release.run(daemon, script, urls=list(objects)) == {
        "whole": objects["s3://files/a.bin"][:],
        "ranges": [content[100:20_000] for content in objects.values()],
        "ls": ["s3://files/a.bin", "s3://files/deep"],
        "glob": list(objects),
        "exists": False,
    }


def test_the_released_client_raises_each_error_with_its_class_and_cause(release, start_daemon, start_origin):
    origin = start_origin({"short": b"0123456789", "changing": bytes(9 * PAGE)})
    origin.fault = faults.chain(
        faults.on_path("denied", faults.status(403)),
        faults.on_path("down", faults.status(503)),
    )
    daemon = start_daemon("--deadline", "1s")
    with daemon.client() as client:
        client.size(origin.url("short"))
    pickled = release.run(daemon, "client.size(url); result = pickle.dumps(client)", url=origin.url("changing"))
    origin.add("changing", b"new" * 3 * PAGE)
    reads = {
        "NotFound": (origin.url("absent"), 0, 1),
        "Denied": (origin.url("denied"), 0, 1),
        "OutOfRange": (origin.url("short"), 50, 1),
        "ObjectChanged": (origin.url("changing"), 5 * PAGE, 1),
        "Unavailable": (origin.url("down"), 0, 1),
        "Invalid": ("nameless://part", 0, 1),
    }
    script = """
        result = []
        for read in reads:
            for call in lambda fresh: fresh.read(*read), lambda fresh: fresh.read_many([read]):
                try:
                    result.append(("no error", call(pickle.loads(pickled))))
                except rangefetch.Error as error:
                    result.append((type(error).__name__, str(error)))
    """
    raised = release.run(daemon, script, reads=list(reads.values()), pickled=pickled)
    assert [kind for kind, _ in raised] == [kind for kind in reads for _ in range(2)], raised
    for kind, message in raised:
        assert ("nameless" if kind == "Invalid" else reads[kind][0]) in message


def test_the_released_commands_prefetch_show_and_remove(release, daemon, origin):
    url, content = add(origin, "commands/part.bin", 20 * PAGE + 1)
    done = json.loads(release.cli(daemon, "prefetch", url, "--pin", "old-command", "--json"))
    assert (done["ok"], done["state"], done["pinned"], done["files"]) == (True, "done", True, 1)
    assert url in release.cli(daemon, "cache", "ls", url)
    assert str(daemon.pid) in release.cli(daemon, "status")
    listing = release.cli(daemon, "jobs")
    assert done["id"] in listing and "old-command" in listing
    assert "old-command" in release.cli(daemon, "jobs", done["id"])
    assert "in 1 object: 0 had damaged pages" in release.cli(daemon, "cache", "verify", url)
    origin.clear_log()
    assert daemon.get(url).body == content[:]
    assert "commands/part.bin" not in {request.key for request in origin.requests}
    assert "Unpinned 'old-command': 1 file" in release.cli(daemon, "cache", "unpin", "old-command")
    assert "Removed 1 object" in release.cli(daemon, "cache", "rm", url)


def assert_fetches_through(child, parent, origin, name):
    web, content = add(origin, f"hop/{name}.bin", 40 * PAGE + 5)
    for url in web, f"s3://hop/{name}.bin":
        before = parent.metric("rangefetch_origin_received_bytes_total")
        assert child.get(url, {"Range": "bytes=20000-29999"}, over="socket").body == content[20_000:30_000]
        assert child.get(url, over="socket").body == content[:]
        assert parent.metric("rangefetch_origin_received_bytes_total") - before >= len(content)
    assert child.get(origin.url("hop/absent"), over="socket").headers["Rangefetch-Error"] == "NotFound"
    asked = {label: counts for label, counts in child.status()["origins"].items() if counts["requests"]}
    assert list(asked) == [parent.base]
    assert asked[parent.base]["received_bytes"] >= 2 * len(content)


def test_a_released_daemon_fetches_through_todays_as_its_parent(release, daemon, origin):
    with release.daemon("--parent", daemon.base, env=daemon.env) as child:
        assert_fetches_through(child, daemon, origin, "released-child")


def test_todays_daemon_fetches_through_a_released_parent(release, start_daemon, origin):
    env = origin.aws_environment
    with release.daemon("--allow", origin.base, "--allow", "s3://hop", env=env) as parent:
        assert_fetches_through(start_daemon("--parent", parent.base, env=env), parent, origin, "released-parent")
