"""S3 clients under `rangefetch run --data`, each set up by the ordinary variables alone."""

import random
import sys

import pytest

from rangefetch.supervisor.redirects import Steering
from tests.loaders.programs.store import ODD, enlarged
from tests.loaders.runs import directly, obstore_site, stored, under_run
from tests.support.programs import require

_OF_THE_LOCAL_FILE = ("mtime", "atime", "btime")
_WITHOUT_TLS = {
    "AWS_ALLOW_HTTP": "true",
    "RCLONE_S3_USE_UNSIGNED_PAYLOAD": "true",
    "RCLONE_S3_USE_DATA_INTEGRITY_PROTECTIONS": "false",
}
"""What the clients need for MinIO's plain http. A user of AWS has none of these, so the run gets none."""


@pytest.mark.parametrize("client", ["s5cmd", "rclone", "pyarrow", "obstore", "s3torchconnector"])
def test_a_client_reads_through_the_daemon_and_stores_the_same_objects(minio, node, tmp_path_factory, client):
    if client in ("s5cmd", "rclone"):
        require(client)
    data, env = random.Random(client).randbytes(300_000), minio.aws_environment | {"PYTHONPATH": obstore_site()}

    def command(bucket):
        minio.put(bucket, f"data/{client}", data)
        return [sys.executable, "-m", "tests.loaders.programs.store", client, bucket, tmp_path_factory.mktemp(client)]

    env |= {"S3_ENDPOINT_URL": minio.endpoint}
    directly(node, command("clients-directly"), env | _WITHOUT_TLS)
    _, report = under_run(node, ["s3://clients-under-run/data/"], command("clients-under-run"), env)

    expected, found = (stored(minio, f"clients-{way}", f"out/{client}/") for way in ("directly", "under-run"))
    for one in (*expected.values(), *found.values()):
        one["Metadata"] = {name: value for name, value in one["Metadata"].items() if name not in _OF_THE_LOCAL_FILE}
    bodies = {key: one["Body"] for key, one in found.items() if key}  # pyarrow marks the folder.
    assert bodies == {ODD: data, "large": enlarged(data), "moved": data}
    assert found == expected
    assert "-" in found["large"]["ETag"], "the upload had one part"
    assert (report["read_bytes"], report["origin_bytes"], report["errors"]) == (len(data), len(data), 0)


_ELSEWHERE = """
import contextlib, sys, boto3, polars, pyarrow.fs, sitecustomize
from obstore.store import S3Store
from s3torchconnector._s3client import S3Client

other = sys.argv[1]
for service, call in (("sts", "get_caller_identity"), ("sqs", "list_queues")):
    with contextlib.suppress(Exception):  # The stand-in has no answer.
        getattr(boto3.client(service), call)()
found = [
    boto3.client("s3", endpoint_url=other).get_object(Bucket="twin", Key="data/a")["Body"].read(),
    pyarrow.fs.S3FileSystem(endpoint_override=other).open_input_file("twin/data/a").read(),
    bytes(S3Store("twin", endpoint=other).get("data/a").bytes()),
    S3Client("us-east-1", endpoint=other).get_object("twin", "data/a").read(),
    polars.scan_csv("s3://twin/data/a", storage_options={"endpoint_url": other}).collect().write_csv().encode(),
]
assert set(found) == {b"other\\n1\\n"}, found
assert polars.read_lines("s3://twin/data/a", storage_options={"endpoint": other}).height == 2
assert polars.read_ndjson("s3://twin/data/b", storage_options={"aws_endpoint_url": other}).height == 1
assert bytes(S3Store("twin", virtual_hosted_style_request=True).get("data/a").bytes()) == b"the run's"
virtual = {"aws_virtual_hosted_style_request": "true"}
polars.DataFrame({"a": [1]}).write_csv("s3://twin/own.csv", storage_options=virtual)
with contextlib.suppress(Exception):
    polars.DataFrame({"a": [1]}).write_csv("s3://twin/other.csv", storage_options={"aws_endpoint": other})
assert sitecustomize.OWN
"""


def test_other_services_other_stores_and_the_user_s_sitecustomize_are_left_alone(minio, node, s3_origin, tmp_path):
    minio.put("twin", "data/a", b"the run's")
    s3_origin.add("twin/data/a", b"other\n1\n")
    s3_origin.add("twin/data/b", b'{"a": 1}')
    (tmp_path / "sitecustomize.py").write_text("OWN = True")
    env = s3_origin.aws_environment | {"AWS_ENDPOINT_URL_S3": minio.endpoint, "AWS_MAX_ATTEMPTS": "1"}
    env |= {"PYTHONPATH": f"{tmp_path}:{obstore_site()}"}
    _, report = under_run(node, ["s3://twin/data/"], [sys.executable, "-c", _ELSEWHERE, s3_origin.base], env)
    assert report["read_bytes"] == len(b"the run's")
    assert sum(request.method == "POST" for request in s3_origin.requests) == 2
    assert stored(minio, "twin").keys() == {"data/a", "own.csv"}
    assert any(request.key == "twin/other.csv" for request in s3_origin.requests)


@pytest.mark.parametrize(
    ("environ", "redirected"),
    [
        ({}, {"AWS_ENDPOINT_URL_S3", "S3_ENDPOINT_URL"}),
        ({"S3_ENDPOINT_URL": "http://a/", "AWS_ENDPOINT_URL": "http://a"}, {"AWS_ENDPOINT_URL_S3", "S3_ENDPOINT_URL"}),
        ({"S3_ENDPOINT_URL": "http://a"}, {"AWS_ENDPOINT_URL_S3"}),
        ({"AWS_ENDPOINT": "http://a"}, {"S3_ENDPOINT_URL"}),
    ],
)
def test_no_variable_takes_a_client_to_another_store_than_its_own(tmp_path, environ, redirected):
    steering = Steering(["s3"], implied=["s3"])
    values = steering.variables("socket", "http://127.0.0.1:1", "secret", environ, tmp_path)
    assert {name for name, value in values.items() if value.endswith("/s3")} == redirected
