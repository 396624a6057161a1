"""What many small objects in a bucket cost, for any reader."""

import random
import sys
import time

import pytest

import rangefetch
from tests.support import faults, jobs
from tests.support.checksums import checksum


@pytest.fixture
def bucket(start_origin):
    origin, chance = start_origin(s3=True), random.Random(0)
    origin.files = {f"s3://data/c{number % 7}/{number}.jpg": chance.randbytes(20_000 + number) for number in range(400)}
    for url, content in origin.files.items():
        origin.add(url.removeprefix("s3://"), content)
    return origin


def of_objects(origin):
    return [request for request in origin.unhedged if "list-type" not in request.query]


def epoch(daemon, bucket):
    """The requests for objects that it takes."""
    bucket.clear_log()
    with daemon.client() as client:
        for url, content in random.Random(1).sample(sorted(bucket.files.items()), len(bucket.files)):
            assert client.read(url, 0, client.size(url)) == content
    return of_objects(bucket)


@pytest.mark.parametrize("workers", ["1", "3"])
def test_a_small_file_costs_one_request_and_a_later_epoch_is_confirmed_by_listings(bucket, start_daemon, workers):
    bucket.page_size = 150
    daemon = start_daemon("--revalidate", "5s", "--workers", workers, env=bucket.aws_environment)
    assert len(epoch(daemon, bucket)) <= len(bucket.files) + 2 * 8 * int(workers)
    time.sleep(5)
    checks = epoch(daemon, bucket)
    assert 0 < len(checks) < len(bucket.files) / 2 and all(check.sent == 1 for check in checks)


@pytest.mark.parametrize("share", [0.05, 0.2])
def test_the_one_request_for_a_small_file_is_no_way_in_for_a_wrong_reply(bucket, start_daemon, share):
    bucket.fault = faults.Mix(share)
    epoch(start_daemon(env=bucket.aws_environment), bucket)
    assert bucket.fault.injected["cut"] > 5


def test_a_listing_confirms_only_the_versions_that_it_shows(bucket, start_daemon):
    daemon = start_daemon("--revalidate", "5s", env=bucket.aws_environment)
    bucket.files = dict(list(bucket.files.items())[:12])
    epoch(daemon, bucket)
    daemon.restart()  # The ledger takes the word for an object that is not in memory.
    changed, removed, *_ = bucket.files
    bucket.files[changed] = b"n" * len(bucket.files[changed])
    bucket.add(changed.removeprefix("s3://"), bucket.files[changed])
    del bucket.files[removed], bucket.objects[removed.removeprefix("s3://")]
    time.sleep(5)
    assert len(list(daemon.client().listing("s3://data/", recursive=True))) == 399
    bucket.clear_log()
    client = daemon.client()
    for url in [*list(bucket.files)[1:], changed]:
        assert client.read(url, 0, client.size(url)) == bucket.files[url]
    assert {request.key for request in of_objects(bucket)} == {changed.removeprefix("s3://")}
    bucket.clear_log()
    client.size(removed)
    assert of_objects(bucket)


def test_a_store_that_refuses_listings_is_asked_for_one_only(bucket, start_daemon):
    daemon = start_daemon("--revalidate", "2s", env=bucket.aws_environment)
    epoch(daemon, bucket)
    bucket.fault = faults.when(lambda request: "list-type" in request.query, faults.status(403))
    time.sleep(2)
    assert len(epoch(daemon, bucket)) >= len(bucket.files)
    assert 1 <= len(bucket.unhedged) - len(of_objects(bucket)) <= 2  # A refusal is asked about once more.


def test_a_prefetch_takes_one_request_for_each_and_a_second_one_hardly_any(bucket, start_daemon):
    daemon = start_daemon(env=bucket.aws_environment)
    assert jobs.prefetch(daemon, jobs.whole(bucket.files), dry_run=True)["state"] == "done"
    assert max(request.sent for request in bucket.requests) <= 16384
    daemon = start_daemon(env=bucket.aws_environment)
    for most in (len(bucket.files) + 2 * 110, len(bucket.files) / 2):  # The first hundred are asked for at once.
        bucket.clear_log()
        assert jobs.prefetch(daemon, jobs.whole(bucket.files))["state"] == "done"
        assert len(of_objects(bucket)) <= most
    assert not epoch(daemon, bucket)


def test_a_run_takes_its_own_listing_for_fresh(bucket, start_daemon):
    daemon = start_daemon(env=bucket.aws_environment)
    epoch(daemon, bucket)
    bucket.clear_log()
    script = "import rangefetch as r; c = r.Client(); "
    script += "print(sum(len(c.read(u, 0, n)) for u, n in c.listing('s3://data/', True)))"
    done = daemon.cli("run", "--", sys.executable, "-c", script)
    assert int(done.stdout) == sum(map(len, bucket.files.values())) and not of_objects(bucket), done.stderr


def test_a_small_file_is_compared_with_the_checksum_of_its_one_reply_and_a_large_one_is_still_ranged(
    bucket, start_daemon
):
    def with_checksum(request, reply):
        if request.headers.get("x-amz-checksum-mode") == "ENABLED" and "range" not in request.headers:
            content = b"other" if "wrong" in request.key else bucket.find(request.key)[:]
            reply.headers["x-amz-checksum-crc32"] = checksum("crc32", content)

    bucket.fault, bucket.files = with_checksum, dict(list(bucket.files.items())[:20])
    epoch(daemon := start_daemon(env=bucket.aws_environment), bucket)
    bucket.add("data/wrong.jpg", bytes(30_000))
    with pytest.raises(rangefetch.Unavailable, match="crc32"):
        daemon.client().read("s3://data/wrong.jpg", 0, 30_000)
    large = bucket.add_virtual("data/large.jpg", 3 << 20)
    assert daemon.client().read("s3://data/large.jpg", 0, len(large)) == large[:]


def test_a_whole_file_by_url_takes_few_requests(daemon, origin):
    content = origin.add_virtual("shard.tar", 41_000_000)
    assert daemon.get(origin.url("shard.tar")).body == content[:] and len(origin.unhedged) <= 18
