"""A run's writes, on MinIO. The store gets what it would get with no daemon, and a broken upload is never an object."""

import hashlib
import http.client
import os
import random
import re
import signal
import urllib.request
from pathlib import Path

import pytest
from botocore.exceptions import ClientError

from tests.support import uploads
from tests.support.node import finish
from tests.support.uploads import SIGNED, SIGNED_TRAILER, UNSIGNED_TRAILER, Upload
from tests.support.waiting import wait_until

MIB = 2**20
DATA = random.Random(0).randbytes(5 * MIB + 123)
FORMS = {
    "plain": lambda *where: Upload(*where),
    "hashed": lambda endpoint, path, data: Upload(endpoint, path, data, hashlib.sha256(data).hexdigest()),
    "unsigned trailer": lambda *where: Upload(*where, UNSIGNED_TRAILER),
    "unsigned trailer in HTTP chunks": lambda *where: Upload(*where, UNSIGNED_TRAILER).in_http_chunks(),
    "signed chunks": lambda *where: Upload(*where, SIGNED),
    "signed chunks and trailer": lambda *where: Upload(*where, SIGNED_TRAILER),
}


@pytest.fixture(scope="module")
def endpoint(shared_run):
    return shared_run.env["AWS_ENDPOINT_URL_S3"]


@pytest.fixture(scope="module")
def through(endpoint):
    return uploads.client(endpoint)


@pytest.fixture(scope="module")
def direct(minio):
    return uploads.client(minio.endpoint)


def stored(client, bucket, key):
    """All that the store says of an object, but its time. None if there is none."""
    try:
        reply = client.get_object(Bucket=bucket, Key=key, ChecksumMode="ENABLED")
    except client.exceptions.NoSuchKey:
        return None
    facts = {name: value for name, value in reply.items() if name not in ("ResponseMetadata", "LastModified")}
    return facts | {"Body": hashlib.sha256(reply["Body"].read()).hexdigest()}


def refusal(call, **arguments):
    with pytest.raises(ClientError) as caught:
        call(**arguments)
    return caught.value.response["Error"]


def uploads_at(minio):
    """How many bodies MinIO is receiving."""
    return sum(path.name != ".trash" for path in (minio.folder / "data/.minio.sys/tmp").iterdir() if path.is_dir())


@pytest.mark.parametrize("size", [0, 1, len(DATA)])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_upload_stores_what_it_stores_directly(minio, endpoint, direct, bucket, form, size):
    key = f"{form.replace(' ', '-')}-{size}"
    for way, address in (("direct", minio.endpoint), ("run", endpoint)):
        assert FORMS[form](address, f"{bucket}/{way}/{key}", DATA[:size]).send()[0] == 200
    assert stored(direct, bucket, f"run/{key}") == stored(direct, bucket, f"direct/{key}")
    assert stored(direct, bucket, f"run/{key}")["Body"] == hashlib.sha256(DATA[:size]).hexdigest()


@pytest.mark.parametrize("form", ["hashed", "unsigned trailer", "signed chunks", "signed chunks and trailer"])
def test_a_body_that_differs_from_its_hash_or_signature_is_not_stored(endpoint, direct, bucket, form):
    upload = FORMS[form](endpoint, f"{bucket}/damaged", DATA[:200_000])
    upload.frames[1] = upload.frames[1][:500] + bytes([upload.frames[1][500] ^ 1]) + upload.frames[1][501:]
    assert upload.send()[0] in (400, 403)
    assert stored(direct, bucket, "damaged") is None


@pytest.mark.parametrize("key", ["a b+c%2F&=é?#.pt", "/lead", "tilde~star*(x)'!", "folder/", "%41"])
def test_a_key_and_its_metadata_arrive_as_they_were_given(through, direct, bucket, key):
    facts = {
        "ContentType": "text/x-odd",
        "CacheControl": "no-cache",
        "Metadata": {"step": "1  2"},
        "Tagging": "a=b%20c",
    }
    body = b"" if key.endswith("/") else b"weights"
    for way, client in (("direct", direct), ("run", through)):
        client.put_object(Bucket=bucket, Key=f"{way}-keys{key}", Body=body, **facts)
    assert stored(direct, bucket, f"run-keys{key}") == stored(direct, bucket, f"direct-keys{key}")
    assert stored(through, bucket, f"run-keys{key}") == stored(direct, bucket, f"run-keys{key}")
    assert through.get_object_tagging(Bucket=bucket, Key=f"run-keys{key}")["TagSet"] == [{"Key": "a", "Value": "b c"}]


@pytest.mark.parametrize("algorithm", ["CRC32", "SHA256"])
def test_a_multipart_upload_with_checksums_is_completed(through, direct, bucket, algorithm):
    for way, client in (("direct", direct), ("run", through)):
        where = {"Bucket": bucket, "Key": f"{way}/{algorithm}"}
        where["UploadId"] = client.create_multipart_upload(**where, ChecksumAlgorithm=algorithm)["UploadId"]
        replies = [
            client.upload_part(**where, PartNumber=1, Body=DATA, ChecksumAlgorithm=algorithm),
            client.upload_part(**where, PartNumber=2, Body=b"end", ChecksumAlgorithm=algorithm),
        ]
        names = ("ETag", f"Checksum{algorithm}")
        parts = [{"PartNumber": n} | {name: one[name] for name in names} for n, one in enumerate(replies, 1)]
        assert len(client.list_parts(**where)["Parts"]) == 2
        client.complete_multipart_upload(**where, MultipartUpload={"Parts": parts})
    found = stored(direct, bucket, f"run/{algorithm}")
    assert found == stored(direct, bucket, f"direct/{algorithm}") and f"Checksum{algorithm}" in found
    assert found["Body"] == hashlib.sha256(DATA + b"end").hexdigest()


@pytest.mark.parametrize("folder", ["data", "checkpoints"])
def test_conditions_copies_and_deletes_work_and_the_run_reads_what_it_wrote(through, bucket, folder):
    latest = {"Bucket": bucket, "Key": f"{folder}/latest"}

    def read():
        return through.get_object(**latest)["Body"].read()

    through.put_object(**latest, Body=b"step 1", IfNoneMatch="*")
    assert refusal(through.put_object, **latest, Body=b"lost", IfNoneMatch="*")["Code"] == "PreconditionFailed"
    assert read() == b"step 1"
    etag = through.head_object(**latest)["ETag"]
    through.put_object(**latest, Body=b"step 2", IfMatch=etag)
    assert refusal(through.put_object, **latest, Body=b"lost", IfMatch=etag)["Code"] == "PreconditionFailed"
    assert read() == b"step 2"
    through.copy_object(**latest, CopySource=f"{bucket}/data/shard")
    assert read() == b"tokens" * 10_000
    through.delete_object(**latest)
    assert refusal(read)["Code"] == "NoSuchKey"
    through.put_object(**latest, Body=b"step 3")
    assert read() == b"step 3"
    through.delete_objects(Bucket=bucket, Delete={"Objects": [{"Key": latest["Key"]}]})
    assert refusal(read)["Code"] == "NoSuchKey"
    assert "Contents" not in through.list_objects_v2(Bucket=bucket, Prefix=latest["Key"])


def test_a_cached_object_has_the_stores_metadata_as_it_was_when_the_run_first_read_it(shared_run, direct, bucket):
    where = {"Bucket": bucket, "Key": "data/labelled"}
    for label in ("cat", "dog"):
        facts = {"ContentType": f"image/{label}", "ContentEncoding": "br", "Metadata": {"label": label}}
        direct.put_object(**where, Body=b"same bytes", **facts)
        run = shared_run.node.hold("--data", f"s3://{bucket}/data/")
        client = uploads.client(run.env["AWS_ENDPOINT_URL_S3"])
        for reply in (client.head_object(**where), client.get_object(**where, Range="bytes=0-3")):
            assert facts.items() <= reply.items() and reply["ETag"] == direct.head_object(**where)["ETag"]
        assert "served 4 B" in finish(run)


def test_an_empty_object_of_the_data_has_the_stores_labels(through, direct, bucket):
    where = {"Bucket": bucket, "Key": "data/_SUCCESS"}
    etag = direct.put_object(**where, Metadata={"by": "spark"})["ETag"]
    ours, theirs = (stored(client, *where.values()) for client in (through, direct))
    assert ours == {name: value for name, value in theirs.items() if not name.startswith("Checksum")}
    assert through.get_object(**where, IfMatch=etag)["Metadata"] == {"by": "spark"}


def test_a_read_outside_the_data_is_never_cached(through, direct, bucket):
    for body in (b"one", b"two"):
        direct.put_object(Bucket=bucket, Key="data-2/latest", Body=body)
        assert through.get_object(Bucket=bucket, Key="data-2/latest")["Body"].read() == body


def test_calls_about_buckets_reach_the_store(through, direct, bucket):
    through.create_bucket(Bucket=f"{bucket}-made")
    assert f"{bucket}-made" in [one["Name"] for one in through.list_buckets()["Buckets"]]
    through.delete_bucket(Bucket=f"{bucket}-made")
    assert refusal(through.head_bucket, Bucket=f"{bucket}-made")["Code"] == "404"


@pytest.mark.parametrize("version", ["s3", "s3v4"])
def test_a_presigned_upload_works(endpoint, direct, bucket, version):
    where = {"Bucket": bucket, "Key": f"presigned-{version}", "ContentType": "text/plain"}
    url = uploads.client(endpoint, signature_version=version).generate_presigned_url("put_object", where)
    urllib.request.urlopen(
        urllib.request.Request(url, b"weights", {"Content-Type": "text/plain"}, method="PUT")
    ).close()
    assert stored(direct, bucket, where["Key"])["Body"] == hashlib.sha256(b"weights").hexdigest()


def test_a_request_is_never_sent_as_somebody_else(shared_run, endpoint, direct, bucket):
    where = {"Bucket": bucket, "Key": "as-another", "Body": b"x"}
    error = refusal(uploads.client(endpoint, "other-key").put_object, **where)
    assert error["Code"] == "AccessDenied" and "other-key" in error["Message"]
    unsigned = uploads.client(endpoint, signature_version=uploads.botocore.UNSIGNED)
    assert refusal(unsigned.put_object, **where)["Code"] == "AccessDenied"
    for base in (shared_run.env["RANGEFETCH_URL"], shared_run.node.status()["listen"][-1]):
        assert "read-only" in refusal(uploads.client(f"{base}/s3").put_object, **where)["Message"]
    assert stored(direct, bucket, "as-another") is None


@pytest.mark.parametrize("form", FORMS)
def test_a_writer_that_dies_leaves_the_earlier_object(minio, endpoint, direct, bucket, form):
    direct.put_object(Bucket=bucket, Key="kept", Body=b"earlier")
    # The second lacks only 123 bytes. Never cut a trailer here: MinIO then allocates memory until it is killed.
    for frames in (40, 80):
        wait_until(lambda: not uploads_at(minio), "MinIO to be idle")
        upload = FORMS[form](endpoint, f"{bucket}/kept", DATA).begin(frames)
        wait_until(lambda: uploads_at(minio), "MinIO to receive the body")
        upload.connection.close()
        wait_until(lambda: not uploads_at(minio), "MinIO to give the body up")
        assert direct.get_object(Bucket=bucket, Key="kept")["Body"].read() == b"earlier"


def test_a_daemon_that_is_killed_reports_no_success_and_a_restart_finishes_the_upload(node, minio, direct, bucket):
    node.env |= minio.aws_environment
    run = node.hold("--data", f"s3://{bucket}/data/")
    endpoint = run.env["AWS_ENDPOINT_URL_S3"]

    def interrupted(how, forms):
        wait_until(lambda: not uploads_at(minio), "MinIO to be idle")
        begun = [FORMS[form](endpoint, f"{bucket}/{how.name}-{n}", DATA).begin(40) for n, form in enumerate(forms)]
        wait_until(lambda: uploads_at(minio) == len(forms), "MinIO to receive the bodies")
        os.kill(pid := node.daemon_pid(), how)
        wait_until(lambda: node.daemon_pid() not in (None, pid), "a new daemon")
        return enumerate(begun)

    for number, upload in interrupted(signal.SIGKILL, FORMS):
        with pytest.raises((OSError, http.client.HTTPException)):
            upload.finish()
        assert stored(direct, bucket, f"SIGKILL-{number}") is None
    for number, upload in interrupted(signal.SIGTERM, FORMS):
        assert upload.finish()[0] == 200
        assert stored(direct, bucket, f"SIGTERM-{number}")["Body"] == hashlib.sha256(DATA).hexdigest()
    assert "2 daemon restarts" in finish(run)


@pytest.mark.parametrize("form", ["plain", "signed chunks"])
def test_memory_does_not_follow_the_size_of_a_body(shared_run, endpoint, through, bucket, form):
    process = Path(f"/proc/{shared_run.node.daemon_pid()}")

    def peak():
        return int(re.search(r"VmHWM:\s+(\d+)", (process / "status").read_text())[1]) * 1024

    through.head_bucket(Bucket=bucket)
    (process / "clear_refs").write_text("5")
    before = peak()
    assert FORMS[form](endpoint, f"{bucket}/large", bytes(128 * MIB)).send()[0] == 200
    assert sum(map(len, through.get_object(Bucket=bucket, Key="large")["Body"].iter_chunks(MIB))) == 128 * MIB
    assert peak() - before < 24 * MIB
