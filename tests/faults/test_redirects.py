"""Redirects to signed URLs, and where credentials may follow."""

import pytest

import rangefetch
from rangefetch.ranges import PAGE
from tests.faults.shards import Shard, each, in_parallel, side_by_side
from tests.support import faults
from tests.support.daemon import Daemon
from tests.support.origin import Origin


@pytest.fixture
def cdn(start_origin):
    return start_origin()


@pytest.fixture
def shard(origin, cdn):
    """Stored at `cdn`, and addressed at `origin`."""
    shard = Shard(cdn, 256 * PAGE)
    shard.url = origin.url(shard.key)
    origin.fault = faults.redirect(cdn.url(shard.key))
    return shard


class Signer:
    """The origin hands out tokens, and the CDN accepts only those issued since the last `expire`."""

    def __init__(self, origin, cdn, refusal=403):
        self.period = 0
        origin.fault = faults.redirect(lambda request: f"{cdn.url(request.key)}?token={self.period}")
        cdn.fault = faults.when(
            lambda request: request.query["token"] != str(self.period), faults.status(refusal, b"expired")
        )

    def expire(self):
        self.period += 1


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_is_followed_with_the_range_and_remembered(client, origin, cdn, shard, status):
    origin.fault = faults.redirect(cdn.url(shard.key), status)
    for page in (90, 10, 50, 30, 70):
        shard.read(client, page * PAGE)
    assert cdn.bytes_sent <= 6 * PAGE
    assert len(origin.requests) <= 2


def test_get_alone_is_enough_behind_a_redirect(patient, client, origin, cdn, shard):
    only_get = faults.when(lambda request: request.method != "GET", faults.status(403))
    origin.fault, cdn.fault = faults.chain(origin.fault, only_get), only_get
    assert patient.get(shard.url, method="HEAD").headers["Content-Length"] == str(shard.size)
    shard.read(client)


@pytest.mark.parametrize("refusal", [400, 401, 403, 404, 410])
def test_an_expired_target_is_resolved_again_once_for_all_readers(patient, client, origin, cdn, shard, refusal):
    signer = Signer(origin, cdn, refusal)
    shard.read(client, 0)
    signer.expire()
    origin.clear_log()
    in_parallel(lambda page: shard.get(patient, page * PAGE), range(4, 256, 8))
    assert origin.requests and len(origin.unhedged) <= 4


def test_the_identity_is_the_original_url_so_a_new_target_keeps_the_cache(patient, client, origin, cdn, shard):
    signer = Signer(origin, cdn)
    shard.cache(patient, 0, PAGE)
    signer.expire()
    shard.read(client, 50 * PAGE)
    assert shard.is_hit(patient, 0, PAGE)


def test_a_dead_target_is_resolved_again(client, origin, cdn, shard, start_origin):
    shard.read(client, 0)
    other = start_origin(cdn.objects)
    origin.fault = faults.redirect(other.url(shard.key))
    cdn.stop()
    shard.read(client, 50 * PAGE)


def test_a_target_bound_to_the_range_it_was_resolved_with(client, origin, cdn, shard):
    origin.fault = faults.redirect(lambda request: f"{cdn.url(shard.key)}?r={request.headers.get('range', '')}")
    cdn.fault = faults.when(
        lambda request: request.query["r"] not in ("", request.headers.get("range")),
        faults.status(403, b"invalid range"),
    )
    for page in range(240, 0, -12):
        shard.read(client, page * PAGE)
    assert len(origin.unhedged) <= 3


def test_the_users_own_expired_url_is_a_clear_error_and_cached_pages_still_serve(hasty, origin):
    shard, client = Shard(origin), hasty.client()
    shard.url += "?Expires=1&Signature=abc"
    shard.cache(hasty, 0, PAGE)
    origin.fault = faults.s3_error(403, "AccessDenied", "Request has expired")
    origin.clear_log()
    assert "expired" in shard.fails(client, rangefetch.Denied, 40 * PAGE)
    assert len(origin.requests) < 20
    shard.get(hasty, 0)
    shard.read(client, 0)


TARGET = "/a%2Fb/%7Euser/./x%27%3b%40//y;v=1,2+3?sig=a%2Fb%27%3B%7E%40%2b+c&empty=&flag&b=2&a=[1]|~"


@pytest.mark.parametrize("redirected", [False, True], ids=["direct", "through Location"])
def test_a_signed_target_is_sent_byte_for_byte(patient, client, origin, cdn, shard, redirected):
    target = f"/{shard.key}{TARGET}"
    cdn.fault = lambda request, reply: cdn.reply(request, shard.key) if request.target == target else None
    if redirected:
        origin.fault = faults.redirect(cdn.base + target)
    else:
        shard.url = cdn.base + target
    shard.read(client)
    shard.get(patient, 50 * PAGE)
    assert {request.target for request in cdn.requests} == {target}


@each(
    "spellings",
    {"query": ("x?v=1", "x?v=2"), "case": ("x", "X"), "slash": ("a/b", "a%2Fb"), "steps": ("a/b", "a//b")},
)
def test_two_urls_that_differ_are_two_objects(client, origin, spellings):
    folder = Shard(origin).key
    origin.fault = faults.chain(
        lambda request, _: origin.reply(request, request.target), faults.with_headers({"ETag": '"same"'})
    )
    contents = {path: origin.add_virtual(f"/{folder}/{path}", 2 * PAGE) for path in spellings}
    for path in spellings * 2:
        assert client.read(f"{origin.base}/{folder}/{path}", 0, 100) == contents[path][:100]


CREDENTIALS = {"authorization": "Bearer sesame", "x-api-key": "sesame", "cookie": "session=sesame"}


def has_credentials(request):
    return any(name in request.headers for name in CREDENTIALS)


@pytest.fixture(scope="module")
def private():
    """An origin that the daemon has credentials for, as the source `private`."""
    with Origin() as origin:
        headers = ", ".join(f'{name} = "{value}"' for name, value in CREDENTIALS.items())
        config = f'[sources.private]\nurl = "{origin.base}/"\nheaders = {{ {headers} }}\n'
        with Daemon("--deadline", "60s", config=config) as daemon:
            yield origin, daemon.client()


def test_credentials_stay_on_their_origin_and_do_not_follow_to_another_port(private, cdn):
    origin, client = private
    shard = Shard(cdn)
    shard.url = f"private://{shard.key}"
    origin.clear_log()
    origin.fault = faults.chain(
        faults.redirect("../resolve/here", 307),
        faults.on_path("resolve/here", faults.redirect(cdn.url(shard.key))),
        faults.when(lambda request: not has_credentials(request), faults.status(401)),
    )
    cdn.fault = faults.when(has_credentials, faults.status(400))
    shard.read(client)
    shard.read(client, 40 * PAGE)
    assert all(CREDENTIALS.items() <= request.headers.items() for request in origin.requests)
    assert not any(map(has_credentials, cdn.requests))


def test_credentials_do_not_follow_to_another_name_for_the_same_port(private):
    origin, client = private
    shard = Shard(origin)
    shard.url = "private://elsewhere"
    origin.clear_log()
    origin.fault = faults.on_path("elsewhere", faults.redirect(f"http://localhost:{origin.port}/{shard.key}"))
    shard.read(client)
    assert not any(has_credentials(request) for request in origin.requests if request.key == shard.key)


def test_a_password_in_the_url_is_sent_to_its_origin_only(client, origin, cdn, shard):
    shard.url = shard.url.replace("://", "://user:p%40ss@")
    shard.read(client)
    shard.read(client, 40 * PAGE)
    assert {request.headers["authorization"] for request in origin.requests} == {"Basic dXNlcjpwQHNz"}
    assert not any(map(has_credentials, cdn.requests))


def test_a_redirect_from_https_to_http_is_refused(client, cdn, start_origin, tls):
    shard = Shard(cdn)
    shard.url = start_origin(tls=tls, fault=faults.redirect(shard.url)).url(shard.key)
    assert "https" in shard.fails(client, rangefetch.Error).replace(shard.url, "").lower()
    assert not cdn.requests


def test_a_redirect_from_http_to_https_is_followed(client, origin, start_origin, tls):
    shard = Shard(start_origin(tls=tls))
    origin.fault = faults.redirect(shard.url)
    shard.url = origin.url(shard.key)
    shard.read(client)


@each(
    "location",
    {
        "a path": "/moved/é x",
        "a relative path": "../moved/%C3%A9%20x#part",
        "no scheme": "//HOST/moved/%C3%A9%20x",
    },
)
def test_every_form_of_location_is_resolved(client, origin, location):
    shard = Shard(origin)
    origin.add("moved/é x", shard.content)
    location = location.replace("HOST", f"127.0.0.1:{origin.port}").encode().decode("latin-1")
    origin.fault = faults.on_path(shard.key, faults.redirect(location))
    shard.read(client)


def test_a_redirect_that_leads_nowhere_is_a_bounded_and_explained_error(hasty):
    def check(origin, location):
        shard = Shard(origin)
        origin.fault = faults.redirect(location)
        message = shard.fails(hasty.client(), (rangefetch.Unavailable, rangefetch.Denied))
        assert "redirect" in message.lower() or "302" in message
        assert len(origin.requests) < 300
        shard.heals(hasty)

    side_by_side(
        check,
        {
            "to itself": lambda request: request.target,
            "ever deeper": lambda request: request.target + "/x",
            "no Location": None,
            "an empty Location": "",
            "no host": "http://",
            "an open bracket": "http://[::1/x",
            "a port out of range": "http://127.0.0.1:99999/x",
            "a local file": "file:///dev/null",
            "a bucket": "s3://bucket/key",
        },
    )


def test_a_cdn_that_refuses_fresh_tokens_is_denied_with_its_reason(patient, client, origin, cdn, shard):
    Signer(origin, cdn)
    cdn.fault = faults.status(403, b"Blocked in your region" + b" and so on" * 1000, {"Content-Type": "text/plain"})
    message = shard.fails(client, rangefetch.Denied)
    assert "403" in message
    assert f"127.0.0.1:{cdn.port}" in message
    assert "Blocked in your region" in message
    assert "token=" not in message
    assert len(message) < 1000
    assert len(cdn.requests) <= 12  # Those of two seconds.
    shard.heals(patient)
