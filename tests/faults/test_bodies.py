"""Bodies that end early, and replies that are odd but legal."""

import pytest

from rangefetch.ranges import PAGE
from tests.faults.shards import KIB, MIB, Shard, each, side_by_side
from tests.support import faults
from tests.support.content import Part
from tests.support.messages import Reply


def truncations(count):
    return {
        "FIN before Content-Length is met": faults.cut(count),
        "reset before Content-Length is met": faults.cut(count, then="reset"),
        "Content-Length matches the short body": faults.short_body(count),
        "close-delimited": faults.cut_without_length(count),
        "chunked with no last chunk": faults.cut_chunked(count),
        "chunked and ended early": faults.chain(faults.short_body(count), faults.change(chunked=True)),
        "a 502 page of that size": faults.html_page(502, count),
    }


@pytest.mark.parametrize("size_known", [False, True], ids=["first contact", "size known"])
@each("fault", truncations(7170))
def test_a_truncated_body_is_retried_and_never_cached(patient, client, origin, shard, fault, size_known):
    if size_known:
        shard.read(client, 40 * PAGE)
    origin.clear_log()
    origin.fault = faults.first(1, fault)
    shard.get(patient)
    assert len(origin.requests) >= 2
    assert patient.metric("rangefetch_origin_failures_total") >= 1
    shard.heals(patient)


@pytest.mark.parametrize("count", [0, 1, PAGE - 1])
def test_a_body_cut_at_either_end_is_completed(patient, client, origin, shard, count):
    origin.fault = faults.first(2, faults.cut(count))
    shard.read(client)
    shard.heals(patient)


def test_bodies_that_never_arrive_end_in_an_error_that_no_loader_can_take_for_data(hasty):
    def check(origin, fault):
        shard = Shard(origin)
        origin.fault = fault
        response = shard.request(hasty)
        assert response.status == 502
        assert response.headers["Rangefetch-Error"] == "Unavailable"
        assert len(response.body) != PAGE
        assert shard.key.encode() in response.body
        shard.heals(hasty)

    side_by_side(check, truncations(0) | {"a 502 page as long as the read": faults.html_page(502, PAGE)})


@pytest.mark.parametrize("then", ["reset", "close"])
def test_a_body_that_breaks_on_every_attempt_resumes_where_it_broke(patient, client, origin, then):
    shard = Shard(origin, 3 * MIB + 5)
    origin.fault = faults.cut(256 * KIB, then)
    shard.read_all(client)
    assert origin.bytes_sent <= 2 * shard.size
    shard.heals(patient)


def test_an_origin_that_only_ever_sends_part_of_a_page_still_completes_a_read(patient, client, origin, shard):
    shard.read(client, 40 * PAGE)
    origin.fault = faults.cut(7170)
    shard.read(client, 100, 2 * PAGE)
    shard.heals(patient)


def test_a_failure_after_the_body_began_aborts_the_connection(hasty, origin):
    shard = Shard(origin, 48 * MIB)
    broken = faults.when(lambda request: request.span(shard.size)[1] > 40 * MIB, faults.html_page(502))
    origin.fault = broken
    connection = hasty.connect()
    connection.request("GET", hasty.address(shard.url).removeprefix(hasty.base))
    response = connection.getresponse()
    assert (response.status, response.length) == (200, shard.size)
    received = 0
    try:
        while piece := response.read1(MIB):
            assert piece == shard.content[received : received + len(piece)], f"wrong bytes after {received}"
            received += len(piece)
    except ConnectionResetError:
        pass
    connection.close()
    assert received <= 40 * MIB
    shard.heals(hasty)


def respan(choose):
    """Answer truthfully with the span `choose(start, end, size)`."""

    def fault(_, reply):
        whole = reply.body.whole
        start, end = choose(reply.body.start, reply.body.end, len(whole))
        reply.body = Part(whole, start, end)
        reply.headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(whole)}"

    return fault


def handwritten(status_line, name=str, then="keep"):
    def fault(_, reply):
        headers = reply.headers | {"Content-Length": len(reply.body)}
        lines = [status_line, *(f"{name(key)}: {value}" for key, value in headers.items() if value), "", ""]
        return Reply(206, raw="\r\n".join(lines).encode() + reply.body[:], then=then)

    return fault


LEGAL = {
    "chunked": faults.change(chunked=True),
    "close-delimited": faults.chain(faults.with_headers({"Content-Length": None}), faults.change(then="close")),
    "Connection: close": faults.chain(faults.with_headers({"Connection": "close"}), faults.change(then="close")),
    "closing without notice": faults.change(then="close"),
    "HTTP/1.0": handwritten("HTTP/1.0 206 Partial Content", then="close"),
    "no reason phrase": handwritten("HTTP/1.1 206 "),
    "lower-case header names": handwritten("HTTP/1.1 206 OK", str.lower),
    "early hints first": handwritten("HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 206 OK"),
    "less than was asked": respan(lambda start, end, size: (start, min(end, start + 5000))),
    "on to the end of the object": respan(lambda start, end, size: (start, size)),
    "the unit in capitals": faults.content_range("BYTES {first}-{last}/{size}"),
    "identity encoding": faults.with_headers({"Content-Encoding": "identity"}),
    "a 20 kB header": faults.with_headers({"Content-Security-Policy": "x" * 20_000}),
    "200 headers": faults.with_headers({f"X-Amz-Meta-{number}": "x" for number in range(200)}),
    "headers that are not UTF-8": faults.with_headers({"ETag": '"caf\xe9\xff"', "Content-Type": "\xfe/\xff"}),
    "an empty ETag": faults.with_headers({"ETag": ""}),
    "a 5 kB ETag": faults.with_headers({"ETag": f'"{"e" * 5000}"'}),
    "an ETag like a path": faults.with_headers({"ETag": '"../../x"'}),
    "dates that are none": faults.with_headers({"ETag": None, "Date": "soon", "Last-Modified": "0"}),
    "no Content-Type or Accept-Ranges": faults.with_headers({"Content-Type": None, "Accept-Ranges": None}),
    "a malformed cookie": faults.with_headers({"Set-Cookie": '=;;"; Expires=never; Max-Age=x'}),
    "no-store": faults.with_headers({"Cache-Control": "no-store", "Vary": "*"}),
}


@each("habit", LEGAL)
def test_whatever_is_legal_http_works(patient, client, origin, habit):
    shard = Shard(origin, 8 * PAGE + 123)
    origin.fault = habit
    shard.read(client)
    shard.get(patient, 100, shard.size - 100)
    assert client.size(shard.url) == shard.size


def overlong(_, reply):
    reply.headers["Content-Length"] = len(reply.body)
    reply.body = reply.body[:] + b"HTTP/1.1 206 OK\r\n" + bytes(100)


NONSENSE = {
    "not HTTP": faults.change(raw=b"SSH-2.0-OpenSSH_9.6\r\n", then="close"),
    "binary": faults.change(raw=bytes(range(256)) * 8, then="close"),
    "cut inside the headers": faults.change(raw=b"HTTP/1.1 206 OK\r\nContent-Ra", then="close"),
    "an endless header": faults.change(raw=b"HTTP/1.1 206 OK\r\nX: " + b"x" * (2 * MIB), then="close"),
    "a negative length": faults.with_headers({"Content-Length": -1}),
    "a length in words": faults.with_headers({"Content-Length": "many"}),
    "a 5000-digit length": faults.with_headers({"Content-Length": "9" * 5000}),
    "a 5000-digit total": faults.content_range("bytes {first}-{last}/" + "9" * 5000),
    "a broken chunk size": faults.chain(
        faults.with_headers({"Transfer-Encoding": "chunked", "Content-Length": None}),
        faults.change(then="close"),
    ),
    "bytes after the body": overlong,
    "204": faults.status(204),
    "304": faults.status(304),
    "408": faults.status(408),
    "500": faults.status(500, b"\xff\x00\x1b[31m"),
    "504": faults.status(504),
    "Cloudflare's 520": faults.status(520),
}


@each("fault", NONSENSE)
def test_a_nonsensical_reply_is_retried(patient, client, origin, shard, fault):
    origin.fault = faults.first(1, fault)
    shard.read(client)
    shard.heals(patient)


def test_an_endless_error_body_is_not_downloaded(client, origin, shard):
    origin.fault = faults.first(1, faults.status(500, origin.add_virtual("noise", 80 << 30)))
    shard.read(client)
    assert origin.bytes_sent < 64 * MIB
