"""Our signatures, against botocore's."""

import asyncio
import os
from datetime import UTC, datetime
from unittest.mock import patch
from urllib.parse import quote, urlencode

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import ReadOnlyCredentials
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from rangefetch import urls
from rangefetch.clock import Clock
from rangefetch.origin.backend import Demand, Request
from rangefetch.origin.http.backend import BackendSetup
from rangefetch.origin.stores import sigv4
from rangefetch.origin.stores.s3 import S3Backend
from rangefetch.origin.target import Replica
from rangefetch.sources import Site
from tests.stores.test_aws import RecordingNetwork
from tests.support import s3

EMPTY = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
TEXT = st.text(max_size=12) | st.text("/.+ %&=?#~-aé", max_size=12)
WORD = st.text("abcXYZ019/+=", min_size=1, max_size=20)
BASES = [
    "https://b.s3.amazonaws.com/",
    "HTTPS://Store.Example:443/b/",
    "http://127.0.0.1:9000/b/",
    "http://[::1]:81/b/",
]
NAMES = ["x-amz-request-payer", "X-Amz-Checksum-Mode", "x-amz-meta-a", "x-amz-meta-a-b", "x-amz-meta-a_b", "X-Api-Key"]


def by_botocore(method, url, headers, keys, scope, now):
    request = AWSRequest(method, url, {name: headers[name] for name in headers if name.lower().startswith("x-amz-")})
    request.context["client_config"] = Config(s3={"payload_signing_enabled": scope.payload == EMPTY})
    with patch("botocore.auth.get_current_datetime", lambda: datetime.fromtimestamp(int(now), UTC)):
        S3SigV4Auth(keys, scope.service, scope.region).add_auth(request)
    return headers | dict(request.headers.items())


@seed(4)
@settings(max_examples=150)
@given(
    method=st.sampled_from(["GET", "HEAD"]),
    url=st.builds(
        lambda base, key, query: urls.normalize(base) + quote(key) + (query and f"?{query}"),
        st.sampled_from(BASES),
        TEXT,
        st.lists(st.tuples(TEXT, TEXT), max_size=4).map(lambda pairs: urlencode(pairs, quote_via=quote)),
    ),
    headers=st.dictionaries(st.sampled_from(NAMES), st.text(" \taB,=é", max_size=8)),
    keys=st.builds(ReadOnlyCredentials, WORD, TEXT, st.none() | WORD),
    scope=st.builds(
        sigv4.Scope,
        st.sampled_from(["us-east-1", "auto", "cn-north-1"]),
        st.sampled_from(["s3", "s3-outposts"]),
        st.sampled_from([EMPTY, "UNSIGNED-PAYLOAD"]),
    ),
    now=st.floats(1.7e9, 4e9),
)
def test_any_request_is_signed_as_botocore_signs_it(method, url, headers, keys, scope, now):
    arguments = method, url, headers, keys, scope, now
    assert headers | sigv4.sign(*arguments) == by_botocore(*arguments)


def sent_at(moments, wall=1.8e9):
    """The request of a read at each of these seconds."""

    async def read():
        now, network = 0.0, RecordingNetwork()
        backend = S3Backend(BackendSetup(network, Clock(wall=lambda: wall + now, elapsed=lambda: now), os.environ, ""))
        for now in moments:  # noqa: B007
            await backend.read(Request(Replica("s3://bucket/a b", Site()), Demand(), (0, 1)))
        await backend.close()
        return network.sent

    return asyncio.run(read())


@pytest.fixture
def in_the_right_region(monkeypatch, no_network):
    for name, value in s3.environment("http://us-west-2.invalid").items():
        monkeypatch.setenv(name, value)


def test_a_signature_serves_every_range_for_a_minute(in_the_right_region):
    keys, scope = ReadOnlyCredentials(s3.ACCESS_KEY, s3.SECRET_KEY, None), sigv4.Scope(s3.REGION, "s3", EMPTY)
    for sent, signed_at in zip(sent_at([0, 59, 61]), [0, 0, 61], strict=True):
        assert by_botocore("GET", sent.url, {}, keys, scope, 1.8e9 + signed_at).items() <= sent.headers.items()


def test_no_signature_is_kept_while_its_credentials_are_running_out(in_the_right_region, monkeypatch):
    soon = datetime.fromtimestamp(datetime.now(UTC).timestamp() + 60, UTC)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "token")
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", soon.isoformat())
    assert len({sent.headers["Authorization"] for sent in sent_at([0, 1, 2])}) == 3
