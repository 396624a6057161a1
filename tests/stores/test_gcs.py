import gzip
import os

import pytest

import rangefetch
from rangefetch.clock import Clock
from rangefetch.origin.http.backend import BackendSetup
from rangefetch.origin.stores.gcs import GcsBackend
from rangefetch.ranges import PAGE
from tests.support import faults
from tests.support.gcs import Gcs
from tests.support.waiting import wait_until


@pytest.fixture
def gcs():
    with Gcs({"public/key": b"open", "private/key": b"closed"}) as gcs:
        yield gcs


def test_public_buckets_need_no_extra_and_the_others_say_how_to_get_it(gcs, start_daemon, without, tmp_path):
    client = start_daemon(env=gcs.environment(tmp_path), **without("google")).client()
    assert client.read("gs://public/key", 0, 4) == b"open"
    assert list(client.listing("gs://public")) == [("gs://public/key", 4)]
    with pytest.raises(rangefetch.Denied, match=r"Anonymous caller.*was anonymous.*pip install '\.\[gcs\]'"):
        client.size("gs://private/key")


def test_with_no_credentials_anywhere_it_is_anonymous(monkeypatch, no_network):
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    grant, _ = GcsBackend(BackendSetup(None, Clock(), os.environ, ""))._log_in("read_only")
    assert not grant.headers and "no Google credentials were found" in grant.advice and not no_network


def test_a_token_is_renewed_before_it_runs_out(gcs, start_daemon, tmp_path):
    gcs.lifetime, content = 2, gcs.add_virtual("private/large", 1 << 30)
    client, pages = start_daemon(env=gcs.environment(tmp_path)).client(), iter(range(0, 1 << 30, 64 * PAGE))

    def read():
        assert client.read("gs://private/large", at := next(pages), 9) == content[at : at + 9]
        return gcs.issued >= 3

    wait_until(read, "two renewals")
    assert {request.status for request in gcs.requests} == {200, 206}


def test_a_login_that_is_refused_fails_with_google_s_words(gcs, start_daemon, tmp_path):
    gcs.fault = faults.status(400, b'{"error": "invalid_grant", "error_description": "Invalid JWT Signature."}')
    with pytest.raises(rangefetch.Denied, match="cannot log in to Google Cloud: invalid_grant: Invalid JWT"):
        start_daemon(env=gcs.environment(tmp_path)).client().size("gs://private/key")
    missing = gcs.environment() | {"GOOGLE_APPLICATION_CREDENTIALS": tmp_path / "absent.json"}
    with pytest.raises(rangefetch.Denied, match=r"absent\.json was not found"):
        start_daemon(env=missing).client().size("gs://private/key")


def test_an_object_that_is_stored_as_gzip_is_read_as_stored(gcs, start_daemon):
    gcs.add("public/a.gz", packed := gzip.compress(os.urandom(100_000)))
    gcs.gzipped.add("public/a.gz")
    assert start_daemon(env=gcs.environment()).client().read("gs://public/a.gz", 70_000, 99) == packed[70_000:70_099]


def test_the_account_s_project_pays_where_a_source_says_so(gcs, start_daemon, tmp_path):
    config = '[sources.paid]\nurl = "gs://private"\nrequester_pays = true'
    client = start_daemon(env=gcs.environment(tmp_path), config=config).client()
    assert client.read("paid://key", 0, 6) + client.read("gs://public/key", 0, 4) == b"closedopen"
    paid = {"/private/" in request.target: request.query.get("userProject") for request in gcs.requests[1:]}
    assert paid == {True: "dummy-project", False: None}


def test_the_daemon_speaks_the_json_api_within_the_access_rules(gcs, start_daemon, tmp_path):
    gcs.objects |= {"private/data/a b": b"0123456789", "private/data/sub/c": b"c"}
    daemon, objects = (
        start_daemon("--allow", "gs://private/data/", env=gcs.environment(tmp_path)),
        "storage/v1/b/private/o",
    )
    assert daemon.get(f"/-/gcs/{objects}/data%2Fa%20b").json()["size"] == "10"
    for _ in range(2):
        assert daemon.get(f"/-/gcs/download/{objects}/data%2Fa%20b?alt=media", {"Range": "bytes=2-3"}).body == b"23"
    listing = daemon.get(f"/-/gcs/{objects}?prefix=data/&delimiter=/").json()
    assert ([item["name"] for item in listing["items"]], listing["prefixes"]) == (["data/a b"], ["data/sub/"])
    for route, status in {
        "/key": 403,
        "/key?alt=media": 403,
        "": 403,
        "/data%2Fx": 404,
        "/data%2Fx?generation=1": 404,
        "/data%2Fx?ifGenerationNotMatch=1": 501,
    }.items():
        assert daemon.get(f"/-/gcs/{objects}{route}").status == status
    assert daemon.get(f"/-/gcs/upload/{objects}", method="POST").status == 405
