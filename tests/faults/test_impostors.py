"""Replies that look right and are not the object: login pages, compressed forms, Git LFS pointers."""

import base64
import gzip
import hashlib
import subprocess

import pytest

import rangefetch
from rangefetch.ranges import PAGE
from tests.faults.shards import Shard, assert_same, each, side_by_side
from tests.support import faults
from tests.support.content import Part
from tests.support.messages import Reply
from tests.support.programs import require


def serve_instead(content, headers):
    """A fully correct reply, but about other content."""

    def fault(request, _):
        request.origin.add("other", content)
        reply = request.origin.reply(request, "other")
        reply.headers |= headers
        return reply

    return fault


def to_login(request, reply):
    return (faults.html_page() if request.key == "login" else faults.redirect("/login"))(request, reply)


HTML = {"Content-Type": "text/html"}
PAGES = {
    "200": faults.html_page(),
    "200 as long as the request": faults.html_page(size=PAGE),
    "200, chunked": faults.chain(faults.html_page(), faults.change(chunked=True)),
    "a redirect to a login page": to_login,
    "a correct 206": serve_instead(faults.html(), HTML),
    "a correct 206, longer than the offset": serve_instead(faults.html(20 * PAGE), HTML),
    "after a BOM and blank lines": serve_instead(b"\xef\xbb\xbf\r\n\r\n  <HTML><BODY>Wait</BODY></HTML>", HTML),
}


@pytest.mark.parametrize("offset", [0, 5 * PAGE])
@each("page", PAGES)
def test_a_page_on_first_contact_gives_neither_size_nor_data(patient, client, origin, shard, page, offset):
    origin.fault = faults.first(2 if page is to_login else 1, page)
    shard.read(client, offset)
    assert client.size(shard.url) == shard.size
    shard.heals(patient)


@each("page", PAGES)
def test_a_page_in_place_of_a_known_object_is_retried(patient, client, origin, shard, page):
    shard.read(client, 40 * PAGE)
    origin.fault = faults.first(2 if page is to_login else 1, page)
    shard.read(client, 0)
    shard.heals(patient)


def test_a_page_that_stays_is_named_and_is_not_a_new_version(hasty):
    def check(origin, variant):
        page, size_known, offset = variant
        shard, client = Shard(origin), hasty.client()
        if size_known:
            shard.read(client, 40 * PAGE)
        origin.fault = page
        assert "html" in shard.fails(client, offset=offset).lower()
        shard.heals(hasty)
        shard.read(client)

    side_by_side(
        check,
        {
            f"{name}, size known: {size_known}, at {offset}": (page, size_known, offset)
            for name, page in PAGES.items()
            for size_known in (False, True)
            for offset in (0, 5 * PAGE)
        },
    )


def test_data_that_is_merely_labelled_html_is_served(client, origin, shard):
    origin.fault = faults.with_headers(HTML)
    shard.read(client)
    shard.read_all(client)


def test_markup_inside_an_object_is_data(client, origin, shard):
    content = bytes(PAGE) + faults.html(PAGE)
    assert client.read(origin.add(shard.key, content), PAGE, PAGE) == content[PAGE:]


def gzipped(shard):
    return serve_instead(gzip.compress(shard.content[:], 1, mtime=0), {"Content-Encoding": "gzip"})


def test_compression_is_never_offered(client, origin, shard):

    def offered(request):
        return request.headers.get("accept-encoding") != "identity"

    origin.fault = faults.when(offered, gzipped(shard))
    shard.read_all(client)
    assert not any(map(offered, origin.requests))


def test_an_encoded_reply_is_never_mixed_with_plain_ones(patient, client, origin, shard):
    shard.read(client, 40 * PAGE)
    origin.fault = faults.first(1, faults.chain(gzipped(shard), faults.with_headers({"ETag": None})))
    shard.read(client)
    shard.heals(patient)


def test_an_origin_that_always_encodes_is_refused_by_name(hasty):
    def check(origin, encoding):
        shard = Shard(origin)
        origin.fault = faults.chain(gzipped(shard), faults.with_headers({"Content-Encoding": encoding}))
        assert encoding.lower() in shard.fails(hasty.client()).lower()
        shard.heals(hasty)

    side_by_side(check, {encoding: encoding for encoding in ("gzip", "GZIP", "br", "zstd", "identity, gzip")})


def test_an_origin_that_inflates_and_ignores_range_gives_the_inflated_bytes(client, origin, shard):
    stored = {"X-Goog-Stored-Content-Encoding": "gzip", "X-Goog-Stored-Content-Length": 999}
    origin.fault = faults.chain(faults.ignore_range(), faults.change(chunked=True), faults.with_headers(stored))
    shard.read(client)
    assert client.size(shard.url) == shard.size


def test_a_gzip_file_is_served_as_stored(client, origin, shard):
    stored = gzip.compress(shard.content[:PAGE])
    origin.fault = faults.with_headers({"Content-Type": "application/gzip"})
    assert client.read(origin.add(f"{shard.key}.gz", stored), 0, len(stored)) == stored


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"4d" * 32 + b"\nsize 1048699\n"


@pytest.mark.parametrize("offset", [0, 64, 5 * PAGE])
def test_a_git_lfs_pointer_is_named_with_a_hint(patient, client, origin, shard, offset):
    origin.fault = serve_instead(POINTER, {"Content-Type": "text/plain"})
    message = shard.fails(client, offset=offset, length=16)
    assert "Git LFS pointer" in message
    assert "download" in message.lower()
    assert patient.get(shard.url).status == 502
    shard.heals(patient)


def slip(_, reply):
    """Right headers and length, over a body that is four bytes off."""
    reply.body = Part(reply.body.whole, reply.body.start + 4, reply.body.end + 4)


def test_wrong_bytes_under_right_headers_pass_until_the_entry_is_removed(patient, client, origin, shard):
    origin.fault = slip
    assert_same(client.read(shard.url, 0, PAGE), shard.content[4 : PAGE + 4])
    origin.fault = None
    result = patient.cli("cache", "rm", shard.url)
    assert result.returncode == 0, result.stderr
    shard.heals(patient)


def digest(name, data):
    return base64.b64encode(hashlib.new(name, data).digest()).decode()


def test_wrong_bytes_are_caught_where_the_reply_has_a_digest(patient, client, origin, shard):
    def signed(_, reply):
        return Reply(
            reply.status, reply.headers | {"Content-Digest": f"sha-256=:{digest('sha256', reply.body[:])}:"}, reply.body
        )

    origin.fault = faults.chain(signed, faults.first(1, slip))
    shard.read(client)
    shard.heals(patient)


def test_a_digest_of_the_whole_object_does_not_fail_a_range(client, origin, shard):
    whole = shard.content[:]
    origin.fault = faults.with_headers(
        {
            "Content-MD5": digest("md5", whole),
            "Repr-Digest": f"sha-256=:{digest('sha256', whole)}:",
            "X-Amz-Checksum-Sha256": digest("sha256", whole),
        }
    )
    shard.read(client)


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (404, rangefetch.NotFound),
        (410, rangefetch.NotFound),
        (401, rangefetch.Denied),
        (403, rangefetch.Denied),
    ],
)
def test_a_permanent_refusal_fails_at_once_and_is_not_remembered(patient, client, origin, shard, status, kind):
    origin.fault = faults.html_page(status, PAGE)
    assert str(status) in shard.fails(client, kind)
    assert len(origin.requests) <= 3
    assert "Content-Length" not in patient.get(shard.url, method="HEAD").headers
    origin.fault = None
    shard.read(client)


def test_a_gateway_that_answers_200_for_a_while_does_not_replace_a_known_object(patient, client, origin, shard):
    shard.read(client, 0)
    origin.fault = faults.first(9, faults.status(200, b"busy"))
    shard.read(client)
    assert shard.is_hit(patient, 0, PAGE) and f"{shard.url} changed" not in patient.log


def test_a_message_in_plain_text_is_retried_and_then_named(patient):
    def check(origin, key):
        message = faults.status(200, b"Too many requests, try again later.\n", {"Content-Type": "text/plain"})
        passing, lasting = (Shard(origin, key=f"{kind}/{key}") for kind in ("passing", "lasting"))
        client, origin.fault = patient.client(), faults.first(2, message)
        passing.read_all(client)
        origin.fault = message
        assert "with a text of 36 bytes instead of the data" in lasting.fails(client)

    side_by_side(check, {key: key for key in ("part-0.npy", "part-0.tar", "no-ending")})


@pytest.mark.parametrize(("key", "headers"), [("notes.txt", {}), ("labelled", {"ETag": '"1"'})])
def test_a_text_that_may_be_the_data_is_served(client, origin, key, headers):
    origin.fault = faults.status(200, b"an error is the topic", headers)
    assert client.open(origin.url(key)).read() == b"an error is the topic"


def test_curl_saves_no_refusal_and_can_still_resume(patient, origin, tmp_path):
    def curl(url, *flags):
        command = [require("curl"), "-q", "-s", "-o", tmp_path / "shard", *flags, patient.address(url)]
        return subprocess.run(command, check=False, timeout=60).returncode

    shard = Shard(origin)
    for url in (origin.url("missing.tar"), "s3://private/a.tar"):
        assert curl(url) != 0 and not list(tmp_path.iterdir())
    assert curl(shard.url) == curl(shard.url, "-C", "-") == 0
    assert (tmp_path / "shard").read_bytes() == shard.content[:]
