"""Origins that get ranges, sizes or HEAD wrong, and objects of awkward sizes."""

import numpy
import pytest

import rangefetch
from rangefetch.ranges import PAGE, SEGMENT
from tests.faults.shards import GIB, MIB, Shard, assert_same, each, side_by_side
from tests.support import faults
from tests.support.content import Part
from tests.support.messages import Reply


@each("framing", {"with a length": faults.change(), "chunked": faults.change(chunked=True)})
def test_an_origin_that_always_ignores_range_is_read_forward(patient, client, origin, shard, framing):
    origin.fault = faults.chain(faults.ignore_range(), framing)
    shard.read(client)
    shard.read(client, 0, 100)
    shard.read(client, shard.size - 200, 200)
    assert client.size(shard.url) == shard.size
    shard.heals(patient)


@pytest.mark.parametrize("good_before", [0, 1], ids=["first contact", "size known"])
def test_one_200_in_place_of_a_206_is_not_taken_for_the_range(patient, client, origin, shard, good_before):
    origin.fault = faults.after(good_before, faults.first(1, faults.ignore_range()))
    shard.read(client, 40 * PAGE)
    shard.read(client)
    shard.heals(patient)


def test_an_80_gib_object_without_ranges_serves_its_start_and_refuses_the_rest(hasty, patient, client, origin):
    shard = Shard(origin, 80 * GIB)
    origin.fault = faults.ignore_range()
    shard.read(client, 0)
    assert client.size(shard.url) == shard.size
    assert "range" in shard.fails(hasty.client(), offset=40 * GIB).lower().replace("rangefetch", "")
    assert max(request.sent for request in origin.requests) < 64 * MIB
    shard.heals(patient)


def test_a_cut_200_without_a_length_does_not_set_the_size(patient, client, origin, shard):
    origin.fault = faults.first(1, faults.chain(faults.ignore_range(), faults.cut_without_length()))
    assert client.size(shard.url) == shard.size
    shard.heals(patient)


def multipart(_, reply):
    head = f"--edge\r\nContent-Range: {reply.headers['Content-Range']}\r\n\r\n".encode()
    headers = {"Content-Type": "multipart/byteranges; boundary=edge", "Content-Range": None}
    return Reply(206, reply.headers | headers, head + reply.body[:] + b"\r\n--edge--\r\n")


def from_the_start(_, reply):
    reply.body = Part(reply.body.whole, 0, len(reply.body))


MISLABELLED = {
    "start shifted": faults.shifted_range(4),
    "start shifted by a page": faults.shifted_range(PAGE),
    "header missing": faults.chain(from_the_start, faults.with_headers({"Content-Range": None})),
    "end at the total": faults.content_range("bytes {first}-{size}/{size}"),
    "end before the start": faults.content_range("bytes {last}-{first}/{size}"),
    "another unit": faults.chain(from_the_start, faults.content_range("items {first}-{last}/{size}")),
    "multipart": multipart,
}
WRONG_TOTALS = {
    "total is the slice's length": faults.content_range("bytes {first}-{last}/{length}"),
    "total is the slice's end": faults.content_range("bytes {first}-{last}/{end}"),
    "total unknown": faults.content_range("bytes {first}-{last}/*"),
    "the slice as a whole object": faults.chain(
        faults.change(status=200), faults.with_headers({"Content-Range": None})
    ),
}


@pytest.mark.parametrize("offset", [0, 5 * PAGE])
@each("fault", MISLABELLED | WRONG_TOTALS)
def test_a_wrong_content_range_on_first_contact_sets_no_size(patient, client, origin, shard, fault, offset):
    origin.fault = faults.first(1, fault)
    shard.read(client, offset)
    assert client.size(shard.url) == shard.size
    shard.heals(patient)


@each(
    "fault",
    MISLABELLED | WRONG_TOTALS | {"another total": faults.content_range("bytes {first}-{last}/9{size}")},
)
def test_a_wrong_content_range_for_a_known_object_is_retried(patient, client, origin, shard, fault):
    shard.read(client, 40 * PAGE)
    origin.fault = faults.first(1, fault)
    shard.read(client)
    shard.heals(patient)


def test_a_content_range_that_is_always_wrong_gives_no_wrong_byte_or_size(hasty):
    def check(origin, fault):
        shard, client = Shard(origin), hasty.client()
        origin.fault = fault
        for offset in (0, 5 * PAGE):
            if shard.succeeds(client, offset):
                assert client.size(shard.url) == shard.size
        shard.heals(hasty)

    side_by_side(check, MISLABELLED | WRONG_TOTALS)


def test_an_origin_that_never_tells_the_total_still_serves(patient, client, origin, shard):
    origin.fault = faults.content_range("bytes {first}-{last}/*")
    shard.read(client)
    shard.read(client, shard.size - 10, 10)
    assert client.size(shard.url) == shard.size


@pytest.mark.parametrize("size", [1, PAGE - 1, PAGE, PAGE + 1, 2 * PAGE, SEGMENT - 1, SEGMENT, SEGMENT + 1])
def test_a_206_is_short_at_the_end_of_the_object(patient, client, origin, size):
    shard = Shard(origin, size)
    start = max(size - PAGE - 1, 0)
    response = shard.request(patient, start, 4 * PAGE)
    assert response.headers["Content-Range"] == f"bytes {start}-{size - 1}/{size}"
    assert_same(response.body, shard.content[start:])
    assert len(origin.requests) <= 4
    shard.read(client, size - 1, 1)
    shard.fails(client, rangefetch.OutOfRange, size - 1, 2)
    assert shard.request(patient, size).status == 416


def test_a_first_read_past_the_end_is_out_of_range(patient, client, shard):
    assert str(shard.size) in shard.fails(client, rangefetch.OutOfRange, 100 * PAGE)
    shard.heals(patient)


def on_head(fault):
    return faults.when(lambda request: request.method == "HEAD", fault)


@each(
    "lie",
    {
        "zero": faults.with_headers({"Content-Length": 0}),
        "no length": faults.with_headers({"Content-Length": None}),
        "the gzip length": faults.with_headers({"Content-Length": 999, "Content-Encoding": "gzip"}),
        "403, as for a presigned URL": faults.status(403),
        "404": faults.status(404),
        "405": faults.status(405),
        "silence": faults.stall(),
    },
)
def test_the_size_comes_from_get_whatever_head_says(patient, client, origin, shard, lie):
    origin.fault = on_head(lie)
    assert patient.get(shard.url, method="HEAD").headers["Content-Length"] == str(shard.size)
    assert client.size(shard.url) == shard.size
    shard.read_all(client)


EMPTY = {
    "416 with the size": None,
    "416 without Content-Range": faults.with_headers({"Content-Range": None}),
    "200 with no body": faults.status(200, headers={"ETag": '"empty"'}),
    "200 with no body or validator": faults.status(200),
}


@each("answer", EMPTY)
def test_an_empty_object_has_size_zero(patient, client, origin, answer):
    shard = Shard(origin, 0)
    origin.fault = answer
    assert client.size(shard.url) == 0
    assert client.read(shard.url, 0, 0) == b""
    whole = patient.get(shard.url)
    assert (whole.status, whole.body) == (200, b"")
    assert shard.request(patient, 0, 1).status == 416
    shard.fails(client, rangefetch.OutOfRange, 0, 1)
    assert len(origin.requests) <= 4


def test_prefetching_an_empty_object_completes(patient, origin):
    result = patient.cli("prefetch", Shard(origin, 0).url)
    assert result.returncode == 0, result.stderr


def test_a_zero_length_read_sends_no_backward_range(client, origin, shard):
    assert client.read(shard.url, 100, 0) == b""
    assert client.read(shard.url, shard.size, 0) == b""
    assert all(request.status in (200, 206) for request in origin.requests)


@each("headers", {"bare": {}, "claiming to be empty": {"Content-Range": "bytes */0"}})
def test_a_416_inside_a_known_size_is_not_the_end(patient, client, origin, shard, headers):
    shard.read(client, 40 * PAGE)
    origin.fault = faults.first(1, faults.status(416, headers=headers))
    shard.get(patient)
    shard.heals(patient)


@pytest.mark.parametrize("edge", [2**31, 2**32, 6 * GIB - PAGE])
def test_reads_across_32_bit_boundaries(patient, client, origin, edge):
    shard = Shard(origin, 6 * GIB)
    shard.get(patient, edge - 100, 200)
    shard.read(client, edge - PAGE, 2 * PAGE)
    assert origin.bytes_sent < MIB


@pytest.mark.parametrize("kind", [numpy.int32, numpy.uint32, numpy.int64, numpy.uint64])
def test_numpy_integers_do_not_wrap(client, origin, kind):
    shard = Shard(origin, 6 * GIB)
    offset = min(int(numpy.iinfo(kind).max), 2**32) - 10
    expected = shard.content[offset : offset + 100]
    for _ in ("cold", "warm"):
        assert client.read(shard.url, kind(offset), kind(100)) == expected
        assert client.read_many([(shard.url, kind(offset), kind(100))]) == [expected]
    row = 2**31 - 5
    assert client.array(shard.url, "uint16")[kind(row)].tobytes() == shard.content[2 * row : 2 * row + 2]


@pytest.mark.parametrize(("offset", "length"), [(-1, 10), (0, -1), (1.0, 10), (0, 10.5), ("0", 10), (0, None)])
def test_negative_and_fractional_positions_are_refused(client, origin, shard, offset, length):
    with pytest.raises((rangefetch.Invalid, TypeError)):
        client.read(shard.url, offset, length)
    assert not origin.requests


@pytest.mark.parametrize(("offset", "length"), [(0, 2**50), (2**63, 1), (2**70, 2**70)])
def test_an_absurd_read_is_refused_before_anything_is_downloaded(client, origin, offset, length):
    shard = Shard(origin, 6 * GIB)
    shard.fails(client, (rangefetch.OutOfRange, rangefetch.Invalid), offset, length)
    assert origin.bytes_sent < 64 * MIB
