"""What is passed on to stores that misbehave, and to those that are no S3."""

import http.client
import json
import socket
import threading
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from tests.support import faults, s3, uploads
from tests.support.daemon import Response
from tests.support.gcs import Gcs
from tests.support.hub import TOKEN, Hub
from tests.support.messages import Reply
from tests.support.node import Node, finish
from tests.support.origin import Origin
from tests.support.uploads import Upload
from tests.support.users import STRANGER, get_as


def ask(method, url, body=None, headers=None, proxy=None):
    address = urlsplit(proxy or url).netloc
    with closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.request(method, url if proxy else url.removeprefix(f"http://{address}"), body, headers or {})
        reply = connection.getresponse()
        return Response(reply.status, reply.headers, reply.read())


def on_writes(answer):
    return lambda request, reply: None if request.method in ("GET", "HEAD") else answer(request, reply)


@pytest.fixture(scope="module")
def impatient_run():
    """Its daemon gives a read up after a moment."""
    with Origin({"bucket/data/a": b"tokens"}, s3=True) as store, closing(Node()) as node:
        node.env |= store.aws_environment
        run = node.hold("--data", "s3://bucket/data/", "--deadline", "0.2s")
        run.store, run.endpoint, run.node = store, run.env["AWS_ENDPOINT_URL_S3"], node
        yield run


@pytest.fixture
def run(impatient_run):
    impatient_run.store.fault = None
    impatient_run.store.start().clear_log()
    return impatient_run


def test_an_error_after_white_space_is_streamed_as_it_is_with_no_deadline(run):
    body = b" " * 8 + b"<Error><Code>InternalError</Code></Error>"
    run.store.fault = lambda *_: Reply(200, {"x-amz-request-id": "7"}, body, chunked=True, pace=(4, 0.1))
    (upload := Upload(run.endpoint, "bucket/copy", b"", headers={"x-amz-copy-source": "bucket/data/a"})).begin()
    with closing(upload.connection):
        reply = upload.connection.getresponse()
        first = reply.read1()
        assert (reply.status, reply.headers["x-amz-request-id"], first.strip()) == (200, "7", b"")
        assert first + reply.read() == body


@pytest.mark.parametrize("fault", [faults.hang_up(), faults.hang_up("reset"), faults.s3_error(503, "SlowDown")])
def test_a_write_is_sent_once_and_its_failure_reaches_the_writer(run, fault):
    run.store.fault = fault
    status, body = Upload(run.endpoint, "bucket/checkpoint", b"weights").send()
    assert (status, len(run.store.requests)) in ((502, 1), (503, 1))
    assert b"SlowDown" in body or b"PUT s3://bucket/checkpoint has no reply from its store" in body


@pytest.mark.parametrize("chunked", [False, True])
def test_a_reply_that_is_cut_does_not_look_whole(run, chunked):
    run.store.fault = lambda *_: Reply(200, {}, bytes(100_000), chunked=chunked, cut_at=5000, then="close")
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        ask("GET", f"{run.endpoint}/bucket/checkpoint")


def test_every_header_but_the_connections_and_the_signatures_reaches_the_store_and_the_signature_is_right(run):
    run.store.fault = faults.chain(lambda *_: Reply(200), s3.require_signature())
    own = {"x-amz-checksum-crc32": "AAAAAA==", "x-amz-odd": "a", "x-other": "b", "if-none-match": "*"}
    assert Upload(run.endpoint, "bucket/checkpoint", b"weights", headers=own).send()[0] == 200
    (request,) = run.store.requests
    assert request.body == b"weights" and own.items() <= request.headers.items()
    assert request.headers.keys() - own.keys() == {
        *("host", "authorization", "x-amz-date", "x-amz-content-sha256", "content-length")
    }


def test_a_client_that_expects_100_gets_the_stores_refusal_before_it_sends_its_body(shared_run, bucket):
    for signed, expected in ((True, b"HTTP/1.1 100"), (False, b"HTTP/1.1 403")):
        upload = Upload(shared_run.env["AWS_ENDPOINT_URL_S3"], f"{bucket}/a", b"x", headers={"expect": "100-continue"})
        if not signed:
            del upload.headers["authorization"]
        with closing(upload.begin().connection) as connection:
            assert connection.sock.recv(12, socket.MSG_WAITALL) == expected


def test_after_a_wrong_clock_has_been_refused_the_clients_next_try_works(node, s3_origin):
    node.env |= s3_origin.aws_environment
    endpoint = node.hold("--data", "s3://bucket/data/").env["AWS_ENDPOINT_URL_S3"]
    s3_origin.fault = faults.chain(lambda *_: Reply(200), s3.require_signature(skew=3000))
    assert [Upload(endpoint, "bucket/checkpoint", b"weights").send()[0] for _ in range(2)] == [403, 200]


def test_another_user_gets_nothing_passed_on_even_with_the_runs_secret(run):
    path = urlsplit(run.endpoint).path
    for method, key in (("PUT", "checkpoint"), ("GET", "checkpoint"), ("GET", "data/a")):
        assert get_as(STRANGER, run.port, f"{path}/bucket/{key}", method=method).status in (401, 403)
    assert not run.store.requests


def test_a_write_that_waits_for_its_store_holds_up_no_read(run):
    run.store.fault = on_writes(faults.chain(lambda *_: Reply(200), faults.hold(answer := threading.Event())))
    upload = Upload(run.endpoint, "bucket/checkpoint", b"weights").begin(1)
    assert uploads.client(run.endpoint).get_object(Bucket="bucket", Key="data/a")["Body"].read() == b"tokens"
    answer.set()
    assert upload.finish()[0] == 200


def test_the_summary_names_a_write_that_did_not_reach_its_store(node, s3_origin):
    node.env |= s3_origin.aws_environment
    run = node.hold("--data", "s3://bucket/data/")
    s3_origin.stop()
    assert Upload(run.env["AWS_ENDPOINT_URL_S3"], "bucket/checkpoint", b"weights").send()[0] == 502
    assert "1 request could not be passed on to the store. The first: PUT s3://bucket/checkpoint" in finish(run)


def test_gcs_gets_uploads_with_a_token_and_the_run_reads_what_it_wrote(node, tmp_path):
    with Gcs({"bucket/data/latest": b"step 1", "bucket/other": b"outside"}) as gcs:
        reads = gcs.reply

        def reply(request):
            if not request.raw_path.startswith("/upload/"):
                return reads(request)
            if request.headers.get("authorization", "").removeprefix("Bearer ") not in gcs.tokens:
                return Reply(401)
            if request.method == "POST":
                return Reply(200, {"Location": f"{gcs.base}{request.target}&upload_id=7"})
            gcs.add(f"bucket/{request.query['name']}", request.body)
            return Reply(200, {}, json.dumps({"bucket": "bucket", "name": request.query["name"]}).encode())

        gcs.reply = reply
        node.env |= gcs.environment(tmp_path)
        base = node.hold("--data", "gs://bucket/data/").env["STORAGE_EMULATOR_HOST"]

        def read(name):
            return ask("GET", f"{base}/download/storage/v1/b/bucket/o/{name}?alt=media").body

        assert read("data%2Flatest") == b"step 1"
        begun = ask("POST", f"{base}/upload/storage/v1/b/bucket/o?uploadType=resumable&name=data/latest", b"{}")
        assert begun.headers["Location"].startswith(f"{base}/upload/")
        assert ask("PUT", begun.headers["Location"], b"step 2").status == 200
        assert read("data%2Flatest") == b"step 2"
        gcs.clear_log()
        assert [read(name) for name in ("data%2Flatest", "other", "other")] == [b"step 2", b"outside", b"outside"]
        assert len(gcs.requests) == 2


def test_the_hub_gets_commits_with_the_clients_token_and_the_run_reads_what_it_wrote(node):
    with Hub() as hub:
        hub.commit("datasets/org/set", {"a.txt": b"one"})
        hub.commit("org/model", {"config.json": b"{}"})
        reads = hub.site.reply

        def reply(request):
            if "/commit/" not in request.target:
                return reads(request)
            if request.headers.get("authorization") != f"Bearer {TOKEN}":
                return Reply(401)
            commit = hub.commit("datasets/org/set", {"a.txt": b"two"})
            return Reply(200, {}, f'{{"commitUrl": "{hub.site.base}/datasets/org/set/commit/{commit}"}}'.encode())

        hub.site.reply = reply
        node.env |= hub.environment | {"HF_TOKEN": TOKEN}
        base = node.hold("--data", "hf://datasets/org/set").env["HF_ENDPOINT"]
        file, commit = f"{base}/datasets/org/set/resolve/main/a.txt", f"{base}/api/datasets/org/set/commit/main"
        assert ask("GET", file).body == b"one"
        body = b'{"key": "file", "value": {"path": "a.txt", "content": "dHdv"}}\n'
        assert ask("POST", commit, body).status == 401
        assert ask("POST", commit, body, {"Authorization": f"Bearer {TOKEN}"}).json()["commitUrl"].startswith(base)
        assert ask("GET", file).body == b"two"
        outside = ask("GET", f"{base}/org/model/resolve/main/config.json")
        assert outside.status == 307
        assert ask("GET", f"http://{urlsplit(base).netloc}{outside.headers['Location']}").body == b"{}"


def test_the_proxy_serves_the_data_and_passes_the_rest_on(node, start_origin):
    site = start_origin({"data/a": b"tokens", "status": b"one"})
    proxy = node.hold("--data", site.url("data/")).env["http_proxy"]
    site.fault = on_writes(lambda request, _: Reply(201, {"Set-Cookie": "a=b"}, request.body.upper()))
    posted = ask("POST", site.url("log"), iter([b"loss", b" 3"]), {"Content-Length": "6"}, proxy)
    assert (posted.status, posted.headers["Set-Cookie"], posted.body) == (201, "a=b", b"LOSS 3")
    for content in (b"one", b"two"):
        site.add("status", content)
        assert [ask("GET", site.url(key), proxy=proxy).body for key in ("status", "data/a")] == [content, b"tokens"]
    assert [request.key for request in site.unhedged].count("data/a") == 1
