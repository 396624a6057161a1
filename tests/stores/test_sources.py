"""Sources with no bucket, with a scheme's name, with signed URLs, and with bytes that look like an error."""

import gzip
import os
from concurrent.futures import ThreadPoolExecutor

import botocore.session
import pytest

import rangefetch
from rangefetch import sources
from rangefetch.ranges import PAGE
from tests.support import faults, s3
from tests.support.content import Part
from tests.support.messages import Reply


@pytest.fixture
def two_stores(start_origin):
    aws, r2 = (start_origin({"data/key": content}, s3=True) for content in (b"on aws", b"on r2!"))
    return aws, r2, {"env": aws.aws_environment, "config": f'[sources.r2]\nurl = "s3://"\nendpoint = "{r2.base}"'}


def test_a_source_with_no_bucket_leaves_s3_alone(start_daemon, two_stores):
    daemon = start_daemon(**two_stores[2])
    client = daemon.client()
    assert [client.read(f"{scheme}://data/key", 0, 6) for scheme in ("r2", "s3")] == [b"on r2!", b"on aws"]
    assert [daemon.get(f"{scheme}://data/key").status for scheme in ("r2", "s3")] == [200, 403]
    assert set(daemon.status()["origins"]) == {"r2://data", "s3://data"}
    with pytest.raises(rangefetch.NotFound, match=r"^r2://data/none: 404"):
        client.size("r2://data/none")
    with pytest.raises(rangefetch.Invalid, match="name a bucket"):
        list(client.listing("r2://"))
    assert "Removed 1 " in daemon.cli("cache", "rm", "r2://data").stdout
    assert daemon.cli("prefetch", "r2://data").returncode == 0


def test_its_route_is_an_s3_endpoint(start_daemon, two_stores):
    s3 = botocore.session.Session().create_client("s3", endpoint_url=f"{start_daemon(**two_stores[2]).base}/r2")
    assert [item["Key"] for item in s3.list_objects_v2(Bucket="data")["Contents"]] == ["key"]
    assert s3.get_object(Bucket="data", Key="key")["Body"].read() == b"on r2!"
    with pytest.raises(s3.exceptions.NoSuchKey):
        s3.get_object(Bucket="data", Key="none")


def test_a_parent_reads_it_from_its_own_source_or_not_at_all(start_daemon, two_stores):
    aws, _, options = two_stores
    parent = start_daemon(**options)
    assert start_daemon("--parent", parent.base, **options).client().read("r2://data/key", 0, 6) == b"on r2!"
    assert parent.metric("rangefetch_origin_requests_total") > 0
    other = start_daemon("--allow", "s3://", env=aws.aws_environment)
    with pytest.raises(rangefetch.Invalid, match=r"no source called 'r2'.*from the parent"):
        start_daemon("--parent", other.base, **options).client().size("r2://data/key")


@pytest.mark.parametrize("name", ["gs", "AZ", "abfs", "fsspec"])
def test_no_source_can_have_the_name_of_a_scheme(name):
    with pytest.raises(rangefetch.Invalid, match=f"is none of .*{name.lower()}"):
        sources.from_tables({name: {"url": "https://example.org/"}})


def test_a_source_s_path_and_query_are_sent_as_they_are(start_daemon, origin):
    origin.add("corpus/é a%41.npy", b"data")
    daemon, path = start_daemon("--source", f"web={origin.base}/corpus"), "%C3%A9%20a%2541.npy"
    assert daemon.client().read(f"web://{path}?v=1", 0, 4) == daemon.get(f"/web/{path}?v=1").body == b"data"
    assert {request.target for request in origin.requests} == {f"/corpus/{path}?v=1"}
    assert daemon.cli("url", f"web://{path}").stdout.strip() == f"{daemon.base}/web/{path}"
    assert daemon.cli("prefetch", f"web://{path}").returncode == 0
    assert {request.raw_path for request in origin.requests} == {f"/corpus/{path}"}


def test_signed_urls_share_a_cache_entry_and_each_reader_uses_its_own(start_daemon, origin):
    content, valid = origin.add_virtual("bucket/a", 1 << 24), {"first"}
    origin.fault = faults.when(lambda request: request.query["sig"] not in valid, faults.status(403))
    daemon = start_daemon(
        "--deadline", "3s", config=f'[sources.signed]\nurl = "{origin.url("bucket")}"\nignore_query = true'
    )

    def read(signature, page):
        url, at = f"{origin.url('bucket/a')}?sig={signature}", page * PAGE
        assert daemon.client().read_many([(url, at, 9)]) == [content[at : at + 9]]
        assert daemon.get(url, {"Range": f"bytes={at + PAGE}-{at + PAGE}"}).body == content[at + PAGE :][:1]

    read("first", 0)
    valid = {"second"}
    origin.clear_log()
    read("second", 0)
    assert not origin.requests
    with ThreadPoolExecutor(1) as pool:
        expired = pool.submit(read, "first", 500)
        for page in range(10, 400, 10):
            read("second", page)
        assert isinstance(expired.exception(), rangefetch.Denied)
    assert len(daemon.get("/-/cache-ls", method="POST", over="socket").json()["objects"]) == 1
    assert "sig=" not in daemon.log


def test_a_web_source_can_say_that_its_bytes_are_stored(start_daemon, origin):
    page, packed = b"<!DOCTYPE html><html>a crawled page</html>", gzip.compress(os.urandom(999))
    origin.objects |= {"crawl/page": page, "crawl/packed": packed, "other/page": page}
    origin.fault = faults.on_path("packed", faults.with_headers({"Content-Encoding": "gzip"}))
    client = start_daemon(config=f'[sources.crawl]\nurl = "{origin.url("crawl")}"\nstored_bytes = true').client()
    assert [client.open(f"crawl://{name}").read() for name in ("page", "packed")] == [page, packed]
    with pytest.raises(rangefetch.Unavailable, match="stored_bytes = true"):
        client.size(origin.url("other/page"))


def test_a_large_object_that_comes_only_whole_and_in_chunks_streams(start_daemon, origin):
    """As from a server that unpacks what it stores."""
    content = origin.add_virtual("unpacked", 270 << 20)
    origin.fault = lambda *_: Reply(200, {"ETag": 'W/"one"'}, Part(content, 0, len(content)), chunked=True)
    at = 0
    for piece in start_daemon().client().stream(origin.url("unpacked"), 0, len(content)):
        assert piece == content[at : (at := at + len(piece))]
    assert at == len(content) and origin.bytes_sent < 3.2 * len(content)


def test_a_parent_never_reads_a_profile_s_objects_from_another_store(start_daemon, two_stores, tmp_path):
    aws, r2, _ = two_stores
    (tmp_path / "config").write_text(f"[profile r2]\nendpoint_url = {r2.base}\n")
    env = {"AWS_ENDPOINT_URL": None, "AWS_CONFIG_FILE": tmp_path / "config", "https_proxy": "http://127.0.0.1:1"}
    options = {"env": env, "config": '[sources.data]\nurl = "s3://data"\nprofile = "r2"\nanonymous = true'}
    alike, other = start_daemon(**options), start_daemon("--allow", "s3://", env=aws.aws_environment)
    assert start_daemon("--parent", alike.base, **options).client().read("data://key", 0, 6) == b"on r2!"
    with pytest.raises(rangefetch.Denied, match="same endpoint"):
        start_daemon("--parent", other.base, **options).client().size("data://key")


def test_an_anonymous_source_never_serves_what_the_daemon_s_keys_have_fetched(start_daemon, s3_origin):
    s3_origin.objects["private/key"], s3_origin.fault = b"secret", s3.require_signature()
    daemon = start_daemon(config='[sources.open]\nurl = "s3://"\nanonymous = true', env=s3_origin.aws_environment)
    assert daemon.client().read("s3://private/key", 0, 6) == b"secret"
    assert daemon.get("open://private/key").status == 403


def test_the_query_of_a_source_s_url_is_sent_and_stays_secret(start_daemon, origin):
    origin.add("a.bin", b"data")
    daemon = start_daemon("--source", f"web={origin.base}")
    done = daemon.cli("prefetch", "web://a.bin?sig=marker", "web://none.bin?sig=marker")
    assert done.returncode == 1 and "1 of 2" in done.stdout + done.stderr and "marker" not in done.stdout + done.stderr
    assert {request.query["sig"] for request in origin.requests} == {"marker"}
    assert daemon.client().read("web://a.bin#fragment", 0, 4) == b"data"
