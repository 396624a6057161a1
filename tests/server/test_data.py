import http.client
import io
import itertools
import socket
from contextlib import ExitStack, closing

import pytest

from rangefetch.ranges import SEGMENT
from rangefetch.urls import to_route
from tests.support import damage, faults, jobs
from tests.support.jobs import MiB
from tests.support.waiting import wait_until

SIZE = 100_000
numbers = itertools.count()


@pytest.fixture
def shard(origin):
    key = f"shard-{next(numbers)}"
    return origin.url(key), origin.add_virtual(key, SIZE)[:]


@pytest.mark.parametrize("over", ["tcp", "socket"])
@pytest.mark.parametrize(
    ("header", "start", "end"),
    [
        ("0-0", 0, 1),
        ("16383-16384", 16383, 16385),
        ("99000-", 99000, SIZE),
        ("-10", SIZE - 10, SIZE),
        ("-999999", 0, SIZE),
        ("5-999999", 5, SIZE),
    ],
)
def test_every_range_form_is_clipped_at_the_end(module_daemon, shard, over, header, start, end):
    url, content = shard
    for _ in range(3):  # A miss, a hit, and a hit by the shortcut.
        reply = module_daemon.get(url, {"Range": f"bytes={header}"}, over=over)
        assert (reply.status, reply.headers["Content-Range"]) == (206, f"bytes {start}-{end - 1}/{SIZE}")
        assert reply.body == content[start:end]
        assert reply.headers["Content-Type"] == "application/octet-stream"


@pytest.mark.parametrize("header", [f"{SIZE}-", "-0", f"{10**30}-"])
def test_a_range_past_the_end_is_416_with_the_size(module_daemon, shard, header):
    reply = module_daemon.get(shard[0], {"Range": f"bytes={header}"})
    assert (reply.status, reply.headers["Content-Range"]) == (416, f"bytes */{SIZE}")


def test_hits_arrive_whole_and_in_order_on_a_new_connection_with_a_small_buffer(daemon, origin):
    content, route = origin.add_virtual("shard", 1 << 20), to_route(origin.url("shard"))
    for turn in range(6):
        with socket.socket() as raw:
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
            with daemon.paused():  # So that the request is there when the connection is accepted.
                raw.connect(("127.0.0.1", daemon.port))
                raw.sendall(f"GET {route} HTTP/1.1\r\nHost: localhost\r\nRange: bytes=0-131071\r\n\r\n".encode())
            for first in 0, 7 + turn:
                if first:
                    raw.sendall(
                        f"GET {route} HTTP/1.1\r\nHost: localhost\r\nRange: bytes={first}-131071\r\n\r\n".encode()
                    )
                reply = http.client.HTTPResponse(raw)
                reply.begin()
                assert reply.read() == content[first:131072]


def test_a_date_is_a_condition_too(daemon, origin):
    url = origin.add("dated", b"data")
    origin.fault = lambda _, reply: reply.headers.update({"Last-Modified": "Wed, 01 Jan 2025 00:00:00 GMT"})
    dates = ("Wed, 01 Jan 2025 00:00:00 GMT", "Tue, 31 Dec 2024 23:59:59 GMT", "no date")
    assert [daemon.get(url, {"If-Unmodified-Since": date}).status for date in dates] == [200, 412, 200]


def test_conditions(module_daemon, shard):
    url, content = shard
    head = module_daemon.get(url, method="HEAD")
    etag = head.headers["ETag"]
    assert (head.status, head.headers["Content-Length"], etag[0]) == (200, str(SIZE), '"')
    for name, value, status, body in [
        ("If-Match", f'"x", {etag}', 206, content[:10]),
        ("If-Match", "*", 206, content[:10]),
        ("If-Match", f"W/{etag}", 412, None),
        ("If-None-Match", f"W/{etag}", 304, b""),
        ("If-None-Match", '"x"', 206, content[:10]),
        ("If-Range", etag, 206, content[:10]),
        ("If-Range", '"x"', 200, content),
    ]:
        reply = module_daemon.get(url, {"Range": "bytes=0-9", name: value})
        assert reply.status == status and body in (None, reply.body), (name, value)


def test_the_etag_is_the_same_on_another_daemon(module_daemon, daemon, shard):
    assert len({one.get(shard[0], method="HEAD").headers["ETag"] for one in (module_daemon, daemon)}) == 1


def test_errors_cannot_be_taken_for_data(module_daemon, origin):
    url = origin.url("missing")
    head = module_daemon.get(url, method="HEAD")
    assert head.status == 404 and "Content-Length" not in head.headers
    length = len(module_daemon.get(url).body)
    assert len(module_daemon.get(url, {"Range": f"bytes=0-{length - 1}"}).body) != length


@pytest.mark.parametrize("workers", [1, 2])
def test_a_whole_object_streams_across_segments_in_bounded_memory(start_daemon, origin, workers):
    daemon, size = start_daemon("--max-size", "0", "--workers", workers), 5 * SEGMENT + 5
    content = origin.add_virtual("large", size)
    connection = daemon.connect()
    connection.request("GET", to_route(origin.url("large")))
    reply, at, most = connection.getresponse(), 0, 0
    while data := reply.read(8 << 20):
        assert data == content[at : at + len(data)], at
        at, most = at + len(data), max(most, daemon.status()["load"]["bytes_in_flight"])
    assert at == size and most <= 196 << 20 and origin.bytes_sent <= 1.2 * size


def test_the_proxy_form_and_the_prefix_are_one_object(module_daemon, origin, shard):
    url, content = shard
    connection = module_daemon.connect()
    for target in (url, module_daemon.address(url), to_route(url)):
        connection.request("GET", target, headers={"Range": "bytes=7-9"})
        assert connection.getresponse().read() == content[7:10]
        origin.stop()
    assert module_daemon.client().read(module_daemon.address(url), 7, 3) == content[7:10]


def test_pipelined_requests_are_answered_in_order(module_daemon, origin, shard):
    url, content = shard
    request = f"GET {to_route(url)} HTTP/1.1\r\nHost: localhost\r\nRange: bytes=%d-%d\r\n\r\n".encode()
    with socket.create_connection(("127.0.0.1", module_daemon.port)) as peer, peer.makefile("rb") as replies:

        def body():
            while replies.readline() != b"\r\n":
                pass
            return replies.read(10)

        for _ in range(3):
            peer.sendall(request % (0, 9))
            assert body() == content[:10]
        origin.clear_log()
        origin.fault = faults.slow(0.3)
        peer.sendall(request % (50000, 50009))
        wait_until(lambda: origin.requests, "the miss to reach the origin")
        peer.sendall(request % (0, 9))  # A hit, which must wait its turn.
        assert (body(), body()) == (content[50000:50010], content[:10])


@pytest.mark.parametrize("over", ["tcp", "socket"])
def test_long_hits_that_take_turns_get_their_own_bytes_past_a_damaged_page(daemon, origin, over):
    files = jobs.shards(origin, 3, 12 * MiB)
    jobs.prefetch(daemon, jobs.whole(files))
    damage.flip(daemon.segments()[0], damage.page_at(500) + 9)
    with ExitStack() as stack:
        replies = []
        for start, (url, content) in enumerate(files.items()):
            connection = stack.enter_context(closing(daemon.connect(over)))
            connection.request("GET", to_route(url), headers={"Range": f"bytes={start}-{12 * MiB - 1 - start}"})
            replies.append((connection.getresponse(), io.BytesIO(content[start : 12 * MiB - start])))
        for _, (reply, expected) in itertools.product(range(50), replies):
            assert reply.read(300_000) == expected.read(300_000)
        assert all(reply.isclosed() for reply, _ in replies)
    wait_until(lambda: sum(daemon.status()["served_bytes"].values()) == 36 * MiB - 6, "each byte to be counted once")
