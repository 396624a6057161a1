import boto3
import pytest
import s3fs
from botocore.exceptions import ClientError

MIB = 1024 * 1024
ODD_KEY = "odd/a b+c%20é=.bin"


@pytest.fixture
def endpoint(gateway):
    return f"{gateway.base}/s3"


@pytest.fixture
def s3(endpoint):
    client = boto3.Session().client("s3", endpoint_url=endpoint)
    yield client
    client.close()


@pytest.mark.parametrize("bucket", ["data", "web"])
def test_boto3_downloads_in_parallel_ranges(s3, faulty, bucket, tmp_path):
    content = faulty.add_virtual(f"data/{ODD_KEY}", 20 * MIB + 5)
    s3.download_file(bucket, ODD_KEY, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == content[:]
    assert s3.head_object(Bucket=bucket, Key=ODD_KEY)["ContentLength"] == len(content)
    assert s3.get_object(Bucket=bucket, Key=ODD_KEY, Range="bytes=-10")["Body"].read() == content[-10:]


def test_boto3_lists_in_pages(s3, faulty):
    keys = sorted([ODD_KEY, "odd/deep/x", *(f"odd/{number}.bin" for number in range(7))])
    faulty.objects.update({f"data/{key}": key.encode() for key in keys})
    pages = list(s3.get_paginator("list_objects_v2").paginate(Bucket="data", Prefix="odd/", MaxKeys=4))
    assert len(pages) == 3
    assert [(entry["Key"], entry["Size"]) for page in pages for entry in page["Contents"]] == [
        (key, len(key.encode())) for key in keys
    ]
    folders = s3.list_objects_v2(Bucket="data", Prefix="odd/", Delimiter="/")["CommonPrefixes"]
    assert folders == [{"Prefix": "odd/deep/"}]


def test_boto3_is_told_of_a_missing_key_and_where_checkpoints_go(s3, faulty):
    faulty.add("data/present", b"x")
    s3.head_bucket(Bucket="data")
    assert s3.get_bucket_location(Bucket="data")["LocationConstraint"] in (None, "us-east-1")
    with pytest.raises(s3.exceptions.NoSuchKey):
        s3.get_object(Bucket="data", Key="missing")
    with pytest.raises(ClientError, match=r"(?i)checkpoint"):
        s3.put_object(Bucket="data", Key="step-1.pt", Body=b"weights")
    assert {request.method for request in faulty.requests} <= {"GET", "HEAD"}


def test_s3fs_globs_and_reads(olmo_corpus, endpoint):
    fs = s3fs.S3FileSystem(endpoint_url=endpoint, skip_instance_cache=True)
    names = olmo_corpus.names("*.npy")
    assert fs.glob("data/olmo/*.npy") == [f"data/olmo/{name}" for name in names]
    assert not fs.exists("data/olmo/missing.npy")
    for name in names:
        local = (olmo_corpus.folder / name).read_bytes()
        assert fs.cat_file(f"data/olmo/{name}", start=70_000, end=90_000) == local[70_000:90_000]
        with fs.open(f"data/olmo/{name}") as file:
            assert file.read() == local
