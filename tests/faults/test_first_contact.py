"""What a bad first reply may not leave behind, and what one reader's trouble may not do to another."""

import threading

import pytest

import rangefetch
from rangefetch.ranges import PAGE
from tests.faults.shards import Shard, each, side_by_side
from tests.support import faults
from tests.support.messages import Reply


def test_the_size_in_a_reply_that_brought_nothing_is_forgotten(patient, client, origin, shard):
    head = b'HTTP/1.1 206 OK\r\nContent-Range: bytes 16384-19999/20000\r\nContent-Length: 3616\r\nETag: "x"\r\n\r\n'
    origin.fault = faults.first(1, lambda *_: Reply(raw=head, then="close"))
    shard.read(client, PAGE, 4 * PAGE)
    shard.read(client, 2 * PAGE, 100)
    shard.heals(patient)


def test_a_validator_that_comes_late_is_held_to(client, origin, shard):
    def bare(_, reply):
        return Reply(
            reply.status, {k: v for k, v in reply.headers.items() if k not in ("ETag", "Last-Modified")}, reply.body
        )

    origin.fault = faults.first(1, bare)
    shard.read(client, 0)
    shard.read(client, 9 * PAGE)
    shard.replace()
    shard.fails(client, rangefetch.ObjectChanged, 20 * PAGE)


def test_an_unused_mirror_does_not_hide_a_replacement(start_daemon, start_origin):
    own, mirror = (Shard(start_origin(), key="data/shard") for _ in range(2))
    client = start_daemon(*(f"--source=data={one.origin.url('data')}" for one in (own, mirror))).client()
    own.read(client, 0)
    own.replace(), mirror.replace()
    own.fails(client, rangefetch.ObjectChanged, 20 * PAGE)


def test_a_batch_stays_parallel_while_the_origin_is_silent(client, origin, shard):
    client.size(shard.url)
    origin.fault = faults.hold(answer := threading.Event())
    threading.Timer(3, answer.set).start()  # Longer than a fetch lasts that nobody wants.
    origin.clear_log()
    offsets = [10 * PAGE, 20 * PAGE, 30 * PAGE]
    assert client.read_many([(shard.url, at, 9) for at in offsets]) == [shard.content[at : at + 9] for at in offsets]
    first_asked = min(request.time for request in origin.requests)
    assert answer.is_set() and all(request.time - first_asked < 3 for request in origin.unhedged)


@pytest.mark.parametrize("batch", [False, True])
def test_a_new_client_gets_the_new_version_of_what_the_daemon_knew(patient, client, shard, batch):
    shard.read(client, 0)
    shard.replace()
    fresh, span = patient.client(), (shard.url, 20 * PAGE, 9)
    assert (fresh.read_many([span])[0] if batch else fresh.read(*span)) == shard.content[20 * PAGE : 20 * PAGE + 9]


HTML = {"Content-Type": "text/html"}
STAND_INS = {
    "nothing": faults.first(2, faults.status(200)),
    "a 416 for an empty object": faults.first(1, faults.status(416, b"", {"Content-Range": "bytes */0"})),
    "plain words": faults.first(2, faults.status(200, b"Try again later")),
    "a JSON error": faults.first(4, faults.status(200, b'{"code": 7, "error": "busy"}')),
    "an S3 error": faults.first(4, faults.s3_error(200, "InternalError")),
    "a piece of a page": faults.first(4, faults.status(200, b"<div>Maintenance</div>", HTML)),
    "a refresh": faults.first(4, faults.status(200, b"<meta http-equiv=refresh content=0>", HTML)),
}


@each("fault", STAND_INS)
def test_a_reply_that_stands_in_for_an_error_is_not_the_object(client, origin, shard, fault):
    origin.fault = fault
    assert client.size(shard.url) == shard.size
    shard.read(client, 0)


@pytest.mark.parametrize(
    ("key", "body"), [("log.json", b'{"error": 0.5}'), ("tokens.bin", b"<a \x00\x01"), ("notes.txt", b"words")]
)
def test_a_small_object_is_served_by_an_origin_with_no_ranges_and_no_validator(client, origin, key, body):
    origin.fault = faults.status(200, body, HTML)
    assert client.read(origin.url(key), 0, len(body)) == body


@each(
    "headers",
    {
        "range": {"content-range": "bytes 4-16387/1048699"},
        "encoding": {"Content-Encoding": "identity", "content-encoding": "gzip"},
    },
)
def test_a_repeated_header_does_not_hide_behind_its_first_value(client, origin, shard, headers):
    origin.fault = faults.first(1, faults.chain(faults.with_headers(headers), faults.change(body=bytes(PAGE))))
    shard.read(client, 0)


def test_a_header_that_is_repeated_word_for_word_is_accepted(client, origin, shard):
    origin.fault = lambda _, reply: reply.headers.update({"content-range": reply.headers["Content-Range"]})
    shard.read(client)


def test_an_origin_that_never_made_sense_fails_before_the_deadline(start_daemon):
    client = start_daemon("--deadline", "60s").client()

    def check(origin, variant):
        origin.fault, words = variant
        message = Shard(origin).fails(client)
        assert words in message and "gave up" not in message

    side_by_side(
        check,
        {
            "another protocol": (faults.change(raw=b"SSH-2.0-OpenSSH\r\n", then="close"), "not valid HTTP"),
            "no Content-Range": (faults.with_headers({"Content-Range": None}), "Content-Range"),
            "another version of HTTP": (faults.status(505), "505"),
        },
    )
