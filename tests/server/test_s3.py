import botocore.session
import pytest
import s3fs
from botocore.exceptions import ClientError

from tests.support.daemon import Daemon
from tests.support.origin import Origin

KEYS = ["a b+é%.bin", "plain.bin", "sub/2.bin", "sub/<1>&.bin"]


@pytest.fixture(scope="module")
def served():
    with Origin(s3=True) as s3, Origin({"web/x.bin": b"from the web"}) as web:
        for key in [*KEYS, "../outside"]:
            s3.add(f"bucket/data/{key}".replace("data/../", ""), key.encode() * 100)
        flags = (
            "--allow",
            "s3://bucket/data/",
            "--source",
            "named=s3://bucket/data/sub",
            "--source",
            f"web={web.url('web')}",
        )
        with Daemon(*flags, env=s3.aws_environment) as daemon:
            yield daemon


@pytest.fixture(scope="module")
def s3(served):
    return botocore.session.Session().create_client("s3", "us-east-1", endpoint_url=f"{served.base}/s3")


def code(call, **arguments):
    with pytest.raises(ClientError) as caught:
        call(**arguments)
    return caught.value.response["Error"]


def test_objects_are_read_by_bucket_or_by_a_source_name(s3):
    assert s3.get_object(Bucket="bucket", Key=f"data/{KEYS[0]}")["Body"].read() == KEYS[0].encode() * 100
    assert s3.head_object(Bucket="named", Key="2.bin")["ContentLength"] == 900
    assert s3.get_object(Bucket="web", Key="x.bin", Range="bytes=-3")["Body"].read() == b"web"
    part = s3.get_object(Bucket="web", Key="x.bin", PartNumber=1)
    assert (part["ContentRange"], part["Body"].read()) == ("bytes 0-11/12", b"from the web")
    assert code(s3.get_object, Bucket="web", Key="x.bin", PartNumber=2)["Code"] == "InvalidRange"


def test_listings_page_and_fold(s3):
    pages = list(s3.get_paginator("list_objects_v2").paginate(Bucket="bucket", Prefix="data/", MaxKeys=3))
    assert [[item["Key"][5:] for item in page["Contents"]] for page in pages] == [KEYS[:3], KEYS[3:]]
    folded = s3.list_objects_v2(Bucket="bucket", Prefix="data/", Delimiter="/")
    assert (folded["KeyCount"], folded["CommonPrefixes"]) == (3, [{"Prefix": "data/sub/"}])
    assert [item["Key"] for item in s3.list_objects_v2(Bucket="named")["Contents"]] == ["2.bin", "<1>&.bin"]


def test_s3fs_reads_what_it_listed(served):
    system = s3fs.S3FileSystem(endpoint_url=f"{served.base}/s3", skip_instance_cache=True)
    (path,) = system.glob("bucket/data/pl*.bin")
    system.ls("bucket/data")
    with system.open(path) as file:
        assert file.read() == b"plain.bin" * 100
    assert system.exists("web/x.bin") and not system.exists("web/missing")


def test_bucket_calls_and_errors(s3):
    assert s3.head_bucket(Bucket="web")["ResponseMetadata"]["HTTPStatusCode"] == 200
    assert s3.get_bucket_location(Bucket="bucket")["LocationConstraint"] is None
    assert code(s3.get_object, Bucket="bucket", Key="data/<none>")["Code"] == "NoSuchKey"
    assert code(s3.get_object, Bucket="bucket", Key="outside")["Code"] == "AccessDenied"
    assert code(s3.list_objects_v2, Bucket="bucket")["Code"] == "AccessDenied"
    assert code(s3.get_object, Bucket="web", Key="x.bin", Range="bytes=99-")["Code"] == "InvalidRange"
    assert code(s3.get_object, Bucket="web", Key="x.bin", IfMatch='"x"')["Code"] == "PreconditionFailed"
    assert code(s3.get_object, Bucket="web", Key="x.bin", VersionId="1")["Code"] == "NotImplemented"
    assert "rangefetch run --data" in code(s3.put_object, Bucket="bucket", Key="data/new", Body=b"x")["Message"]


@pytest.mark.parametrize("route", ["/s3/bucket/%ff", "/s3/%20/key", "/s3/bucket?list-type=2&prefix=data/&max-keys=x"])
def test_bad_requests_are_never_400(served, route):
    reply = served.get(route)
    assert reply.status == 403 and b"<Error>" in reply.body
