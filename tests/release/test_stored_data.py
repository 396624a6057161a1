"""A cache, a lock and a folder of `get` that a release wrote are used whole, and nothing in them is fetched again."""

import json
import shutil
from contextlib import contextmanager

import pytest

from tests.release import contents
from tests.release.contents import CACHED, GET_BEGUN, GET_DONE, JOB_BEGUN, JOB_DONE, PAGE, PINNED, TAR
from tests.release.released import RELEASES, unpack
from tests.support.daemon import Daemon
from tests.support.origin import Origin
from tests.support.waiting import wait_until


@contextmanager
def serving(folder, *flags):
    """Today's daemon on unpacked data, and its origin, which is off."""
    with Origin(contents.at_origin(), s3=True) as origin:
        origin.stop()
        options = {"env": contents.environment(origin), "config": contents.CONFIG, "cache_dir": folder / "cache"}
        with Daemon(*flags, **options) as daemon:
            yield daemon, origin


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def offline(release, tmp_path_factory):
    with serving(unpack(release, tmp_path_factory.mktemp("stored")), "--deadline", "5s") as (daemon, _):
        yield daemon


def printed(daemon, *arguments):
    done = daemon.cli(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def jobs(daemon):
    return daemon.get("/-/jobs", over="socket").json()


def assert_served(daemon, one):
    for start, end in one.spans:
        reply = daemon.get(one.url, {"Range": f"bytes={start}-{end - 1}"}, over="socket")
        assert reply.status == 206, reply.body
        assert reply.headers["Content-Range"] == f"bytes {start}-{end - 1}/{len(one.content)}"
        assert reply.body == one.content[start:end]


def assert_undamaged(daemon):
    cache = daemon.status()["cache"]
    assert (cache["state"], cache["corruptions"], cache["errors"], cache["evicted_bytes"]) == ("ok", 0, 0, 0)
    assert [path for mark in ("*.damaged", "*.stray-*") for path in daemon.cache_dir.rglob(mark)] == []


def pages_in(spans):
    return {page for start, end in spans for page in range(start // PAGE, -(-end // PAGE))}


def pages_fetched(origin, one):
    """Without the requests for the first page alone, by which the daemon confirms a version."""
    spans = {request.span(len(one.content)) for request in origin.requests if request.key == one.key}
    return pages_in(spans - {(0, PAGE)})


@pytest.mark.parametrize("name", CACHED)
def test_every_stored_byte_is_served_with_the_origin_off(offline, name):
    assert_served(offline, CACHED[name])


def test_the_client_reads_the_stored_files_directly(offline):
    one, before = contents.SPARSE, offline.status()["served_bytes"]["direct"]
    with offline.client() as client:
        assert client.size(one.url) == len(one.content)
        for start, end in one.spans:
            assert client.read(one.url, start, end - start) == one.content[start:end]
    assert offline.status()["served_bytes"]["direct"] - before == sum(end - start for start, end in one.spans)


def test_the_stored_tar_index_is_used_without_a_scan(offline):
    before = offline.status()["served_bytes"]
    with offline.client() as client:
        tar = client.tar(TAR.url)
        assert tar.names() == list(contents.MEMBERS)
    assert offline.status()["served_bytes"] == before
    with client:
        assert {name: tar.read(name) for name in tar} == contents.MEMBERS


def test_every_stored_object_is_listed_and_none_is_damaged(offline):
    listed = json.loads(printed(offline, "cache", "ls", "--json"))
    assert sorted(found["size"] for found in listed) == sorted(len(one.content) for one in CACHED.values())
    printed(offline, "cache", "verify")
    assert_undamaged(offline)


def test_the_stored_pin_and_the_finished_job_are_listed(offline):
    listing = jobs(offline)
    assert (contents.PIN, 1, None) in [(pin["name"], pin["files"], pin["expires"]) for pin in listing["pins"]]
    assert [job["state"] for job in listing["jobs"] if job["pin"] == contents.PIN] == ["done"]


def test_records_come_back_from_segment_headers_when_the_catalog_is_deleted(release, tmp_path):
    shutil.rmtree(unpack(release, tmp_path) / "cache/rangefetch-store/catalog")
    with serving(tmp_path, "--deadline", "5s") as (daemon, _):
        for one in CACHED.values():
            assert_served(daemon, one)
        assert_undamaged(daemon)


def test_the_stored_pin_keeps_its_version_through_a_removal_and_a_change_at_the_origin(release, tmp_path):
    with serving(unpack(release, tmp_path), "--revalidate", "0s") as (daemon, origin):
        origin.add(PINNED.key, b"another version" * PAGE)
        origin.start()
        printed(daemon, "cache", "rm", "--all")
        listed = {found["url"]: found["pinned"] for found in json.loads(printed(daemon, "cache", "ls", "--json"))}
        assert listed[PINNED.url] and TAR.url not in listed
        assert_served(daemon, PINNED)
        assert PINNED.key not in {request.key for request in origin.requests}


def test_the_unfinished_job_resumes_and_fetches_only_what_was_missing(release, tmp_path):
    with serving(unpack(release, tmp_path)) as (daemon, origin):

        def job():
            return next(job for job in jobs(daemon)["jobs"] if job["pin"] == contents.JOB_PIN)

        assert (job()["state"], job()["files"]) == ("running", 2)
        origin.start()
        wait_until(lambda: job()["state"] != "running", "the job to end")
        assert (job()["state"], job()["failures"], job()["pinned"]) == ("done", 0, True)
        origin.stop()
        assert pages_fetched(origin, JOB_DONE) == set()
        assert pages_fetched(origin, JOB_BEGUN) == pages_in([(0, len(JOB_BEGUN.content))]) - pages_in(JOB_BEGUN.spans)
        for one in JOB_DONE, JOB_BEGUN:
            assert daemon.get(one.url, over="socket").body == one.content[:]
        assert_undamaged(daemon)


def test_the_half_finished_get_resumes_and_fetches_only_what_was_missing(release, tmp_path):
    folder = unpack(release, tmp_path) / "get"
    with serving(tmp_path) as (daemon, origin):
        origin.start()
        printed(daemon, "get", GET_DONE.url, GET_BEGUN.url, "-o", folder)
        assert pages_fetched(origin, GET_DONE) == set()
        assert pages_fetched(origin, GET_BEGUN) == pages_in([(contents.GET_WRITTEN, len(GET_BEGUN.content))])
    written = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert written == {"done.bin": GET_DONE.content[:], "begun.bin": GET_BEGUN.content[:]}


def test_a_pin_whose_endpoint_is_in_a_profile_keeps_its_version_until_it_ends(release, tmp_path):
    one, cache = contents.BY_PROFILE, unpack(release, tmp_path) / "profile-cache"
    with Origin({one.key: b"another version"}, s3=True) as origin:
        env = contents.profile_environment(origin, tmp_path)
        with Daemon("--revalidate", "0s", env=env, cache_dir=cache) as daemon:
            assert_served(daemon, one)
            assert_served(daemon.restart(), one)
            assert not origin.requests
            daemon.client().control.unpin(contents.PIN)
            assert daemon.get(one.url, over="socket").body == b"another version"


@pytest.mark.parametrize("release", RELEASES[1:])
def test_the_stored_lock_holds_readers_to_its_versions_and_is_written_again_unchanged(release, tmp_path):
    lock = unpack(release, tmp_path) / "data.lock"
    stored = lock.read_bytes()
    shutil.rmtree(tmp_path / "cache")
    with serving(tmp_path, "--locked", lock) as (daemon, origin):
        origin.start()
        for one in contents.LOCKED:
            assert daemon.get(one.url, over="socket").body == one.content[:]
        assert "sha256" in printed(daemon, "check", lock)
        printed(daemon, "lock", "--checksums", *(one.url for one in contents.LOCKED), "-o", lock)
        assert lock.read_bytes() == stored
        origin.add(PINNED.key, b"another version" * PAGE)
        printed(daemon, "cache", "rm", "--all")
        assert b"the lock has" in daemon.get(PINNED.url, over="socket").body
