"""The same reads against a real S3 server."""

import pytest

import rangefetch
from rangefetch.ranges import PAGE
from tests.faults.shards import MIB, ODD_KEYS, assert_same
from tests.support.content import Virtual
from tests.support.daemon import Daemon

BUCKET = "faults"


@pytest.fixture(scope="module")
def daemon(minio):
    with Daemon("--allow", f"s3://{BUCKET}/", "--deadline", "60s", env=minio.aws_environment) as daemon:
        yield daemon


def test_keys_with_spaces_plus_percent_and_accents(minio, daemon):
    # MinIO stores keys as paths, so it takes no empty or dotted step, and no key that is also a folder.
    keys = [key for key in ODD_KEYS if not key.startswith("a/")]
    contents = {minio.put(BUCKET, f"odd/{key}", content := Virtual(key, 2 * PAGE + 1)): content for key in keys}
    client = daemon.client()
    for url, content in contents.items():
        assert client.read(url, 10, 100) == content[10:110], url
        assert daemon.get(url).body == content[:], url


def test_ranges_whole_objects_and_empty_ones(minio, daemon):
    content = Virtual("big", 12 * MIB + 7)
    url, empty = minio.put(BUCKET, "big.bin", content), minio.put(BUCKET, "empty.bin", b"")
    client = daemon.client()
    assert daemon.get(url, {"Range": "bytes=-10"}).body == content[-10:]
    offsets = range(11 * MIB, 0, -MIB + 1)
    assert client.read_many([(url, at, 100) for at in offsets]) == [content[at : at + 100] for at in offsets]
    with client.open(url) as file:
        assert_same(file.read(), content[:])
    assert daemon.get(empty, {"Range": "bytes=-10"}).status in (200, 416)
    assert client.size(empty) == 0


def test_missing_keys_and_buckets_are_not_found(minio, daemon):
    minio.put(BUCKET, "present", b"x")
    for url in (f"s3://{BUCKET}/absent", "s3://no-such-bucket/present"):
        with pytest.raises(rangefetch.NotFound):
            daemon.client().size(url)


def test_a_replaced_object_is_not_mixed_with_the_old(minio, daemon):
    old, new = Virtual("swap", 64 * PAGE), Virtual("swap", 64 * PAGE, 1)
    url, client = minio.put(BUCKET, "swap.bin", old), daemon.client()
    assert client.read(url, 0, 100) == old[:100]
    minio.put(BUCKET, "swap.bin", new)
    with pytest.raises(rangefetch.ObjectChanged):
        client.read(url, 40 * PAGE, 100)
    assert_same(daemon.get(url).body, new[:])


def test_a_wrong_secret_is_denied(minio, start_daemon):
    url = minio.put(BUCKET, "present", b"x")
    client = start_daemon(env=minio.aws_environment | {"AWS_SECRET_ACCESS_KEY": "not-the-secret"}).client()
    with pytest.raises(rangefetch.Denied, match="SignatureDoesNotMatch"):
        client.size(url)
