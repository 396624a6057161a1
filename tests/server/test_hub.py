"""Hugging Face's `resolve` URLs, against a loopback hub and CDN that behave like the real ones."""

import random
from urllib.parse import quote, urlencode

import pytest

import rangefetch
from tests.support.content import Virtual
from tests.support.messages import Reply

TOKEN = "hf_marker0123456789"
SIGNATURE = "signature-marker"
PUBLIC = "datasets/org/open/resolve/main/data/a b.npy"
GATED = "datasets/org/gated/resolve/main/a.npy"
SMALL = "datasets/org/gated/resolve/main/index.json"
PAGE = 16 * 1024


class Hub:
    """Large files redirect to a signed CDN URL, which is bound to the Range that it was resolved with.

    Small files redirect within the hub. Gated repositories need the token at every hop there.
    """

    def __init__(self, start_origin):
        self.files = {key: Virtual(key, 1 << 30) for key in (PUBLIC, GATED)} | {SMALL: b'{"small": true}'}
        self.generation = 0
        """Raising it expires every signed URL."""
        self.site = start_origin(fault=self._resolve)
        self.cdn = start_origin(self.files, fault=self._check_signature)

    def _resolve(self, request, _):
        key = request.key.removeprefix("api/resolve-cache/")
        if "/gated/" in key and request.headers.get("authorization") != f"Bearer {TOKEN}":
            return Reply(401, {"X-Error-Code": "GatedRepo"}, b"Access to this dataset is restricted.")
        if key not in self.files:
            return Reply(404, {"X-Error-Code": "EntryNotFound"}, b"Entry not found")
        if key != request.key:
            return self.cdn.reply(request, key)
        linked = {
            "X-Linked-ETag": '"not-the-cdn-s"',
            "X-Linked-Size": len(self.files[key]),
            "X-Repo-Commit": "c0ffee",
        }
        if len(self.files[key]) < 1000:
            return Reply(307, linked | {"Location": f"/api/resolve-cache/{quote(key)}"})
        signed = {
            "Signature": SIGNATURE,
            "Expires": self.generation,
            "Range": request.headers.get("range", ""),
        }
        return Reply(302, linked | {"Location": f"{self.cdn.url(key)}?{urlencode(signed)}"})

    def _check_signature(self, request, _):
        if "authorization" in request.headers:
            return Reply(400, body=b"Only one auth mechanism allowed")
        if request.query.get("Expires") != str(self.generation):
            return Reply(403, body=b"Request has expired")
        if request.query["Range"] not in ("", request.headers.get("range")):
            return Reply(403, body=b"invalid range")


@pytest.fixture
def hub(start_origin):
    return Hub(start_origin)


@pytest.fixture
def serve(hub, start_daemon):
    def serve(*flags, token=TOKEN):
        return start_daemon("--deadline", "30s", *flags, env={"HF_ENDPOINT": hub.site.base, "HF_TOKEN": token})

    return serve


def read_pages(client, url, content, seed):
    offsets = [page * PAGE for page in random.Random(seed).sample(range(len(content) // PAGE), 30)]
    assert client.read_many([(url, offset, PAGE) for offset in offsets]) == [
        content[offset : offset + PAGE] for offset in offsets
    ]


def test_many_ranges_share_one_signed_url_until_it_expires(hub, serve):
    client, url = serve(token=None).client(), hub.site.url(PUBLIC)
    read_pages(client, url, hub.files[PUBLIC], seed=1)
    assert len(hub.site.unhedged) <= 3
    hub.site.clear_log()
    hub.generation += 1
    read_pages(client, url, hub.files[PUBLIC], seed=2)
    assert hub.site.requests and len(hub.site.unhedged) <= 3


def test_hf_is_short_for_the_resolve_url(hub, serve):
    daemon, short = serve(), "hf://datasets/org/open/data/a b.npy"
    expected = hub.files[PUBLIC][:100]
    assert daemon.client().read(hub.site.url(PUBLIC), 0, 100) == expected
    hub.cdn.clear_log()
    assert daemon.client().read(short, 0, 100) == expected
    assert daemon.client().read("hf://datasets/org/open@main/data/a b.npy", 0, 100) == expected
    assert not hub.cdn.requests, "all three are one cached object"
    assert daemon.get(short, {"Range": "bytes=0-99"}).body == expected

    for revision, step in ("v1.0", "v1.0"), ("refs/convert/parquet", "refs%2Fconvert%2Fparquet"):
        with pytest.raises(rangefetch.NotFound):
            daemon.client().size(f"hf://datasets/org/open@{revision}/a.npy")
        assert hub.site.requests[-1].target == f"/datasets/org/open/resolve/{step}/a.npy"
    with pytest.raises(rangefetch.Invalid, match="ORG/REPO"):
        daemon.client().size("hf://org")


def test_the_token_reaches_only_the_hub(hub, serve, origin):
    daemon = serve()
    client = daemon.client()
    read_pages(client, "hf://datasets/org/gated/a.npy", hub.files[GATED], seed=1)
    assert client.open(hub.site.url(SMALL)).read() == hub.files[SMALL]
    assert client.read(origin.add(GATED, b"elsewhere"), 0, 9) == b"elsewhere"
    assert not [request for request in hub.cdn.requests + origin.requests if TOKEN in repr(request)]

    written = (daemon.metrics() + str(daemon.status())).encode()
    daemon.stop()
    written += daemon.log.encode()
    written += b"".join(
        path.read_bytes() for path in daemon.cache_dir.rglob("*") if path.is_file() and path.suffix != ".seg"
    )
    assert TOKEN.encode() not in written
    assert SIGNATURE.encode() not in written


def test_a_gated_file_without_a_token_is_denied_with_advice(hub, serve):
    with pytest.raises(rangefetch.Denied, match=r"401.*HF_TOKEN"):
        serve(token=None).client().size("hf://datasets/org/gated/a.npy")


def test_the_token_is_not_lent_to_anonymous_tcp_readers(hub, serve):
    daemon, first_bytes = serve(), {"Range": "bytes=0-99"}
    spellings = "hf://datasets/org/gated/a.npy", hub.site.url(GATED)
    assert [daemon.get(url, first_bytes).status for url in spellings] == [403, 403]
    assert daemon.get(hub.site.url(PUBLIC), first_bytes).body == hub.files[PUBLIC][:100]
    assert not [request for request in hub.site.requests if "authorization" in request.headers]

    assert daemon.client().read(spellings[0], 0, 100) == hub.files[GATED][:100]
    for _ in "with the owner's copy cached", "after a restart":
        assert [daemon.get(url, first_bytes).status for url in spellings] == [403, 403]
        assert daemon.get(spellings[0], {"Range": "bytes=999999-1000000"}).status == 403
        daemon.restart()


@pytest.mark.parametrize(
    ("flags", "route"),
    [
        (("--allow", "hf://datasets/org/gated"), "/hf/datasets/org/gated/a.npy"),
        (("--source", "corpus=hf://datasets/org/gated"), "/corpus/a.npy"),
        (("--source", "corpus=hf://datasets/org/gated"), "/s3/corpus/a.npy"),
    ],
)
def test_a_repository_that_the_owner_names_is_served_over_tcp(hub, serve, flags, route):
    daemon = serve(*flags)
    assert daemon.get(route, {"Range": "bytes=50-99"}).body == hub.files[GATED][50:100]
    assert daemon.get(hub.site.url(PUBLIC), {"Range": "bytes=0-9"}).status == 403
