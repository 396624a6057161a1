"""S3 as botocore does it: addresses, profiles, logins, and what a store may hold."""

import asyncio
import contextlib
import gzip
import hashlib
import io
import json
import os
import re
import ssl
import subprocess
import sys
import time
from urllib.parse import urlsplit

import botocore.session
import pytest
from botocore.endpoint_provider import EndpointProvider
from botocore.retries import standard

import rangefetch
from rangefetch.clock import Clock
from rangefetch.origin.backend import Demand, ListQuery, Request
from rangefetch.origin.faults import Fault
from rangefetch.origin.http import responses
from rangefetch.origin.http.backend import BackendSetup
from rangefetch.origin.http.network import Passed
from rangefetch.origin.stores.s3 import S3Backend
from rangefetch.origin.stores.s3_passing import Claim
from rangefetch.origin.target import Replica
from rangefetch.sources import Site
from tests.faults.shards import Shard, each
from tests.support import faults, s3
from tests.support.messages import Reply
from tests.support.programs import require
from tests.support.waiting import wait_until

NO_KEYS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
KEYS = f"aws_access_key_id = {s3.ACCESS_KEY}\naws_secret_access_key = {s3.SECRET_KEY}\n"
CLOSED_PROXY = {"https_proxy": "http://127.0.0.1:1"}  # Should an endpoint be ignored, nothing leaves loopback.


class Canned(io.BytesIO):
    def __init__(self, status, headers, body=b"x"):
        super().__init__(body)
        self.status, self.headers = status, headers

    async def receive(self, most=-1):
        return self.read(most)


class RecordingNetwork:
    """The bucket lies in us-west-2."""

    def __init__(self):
        self.sent = []

    async def get(self, outgoing, **_):
        self.sent.append(outgoing)
        if "us-west-2" not in outgoing.url and "usw2" not in outgoing.url:
            return Canned(301, {"x-amz-bucket-region": "us-west-2"})
        return Canned(206, {"Content-Range": "bytes 0-0/1", "Content-Length": "1"})


def sent_for(url, site=None):
    async def read():
        backend = S3Backend(BackendSetup(network := RecordingNetwork(), Clock(), os.environ, ""))
        try:
            for _ in range(2):
                with contextlib.suppress(Fault):
                    await backend.read(Request(Replica(url, site or Site()), Demand(), (0, 1)))
        finally:
            await backend.close()
        return network.sent[-1]

    return asyncio.run(read())


@pytest.fixture
def real_aws(monkeypatch, no_network):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    yield monkeypatch
    assert not no_network


ARN = "arn:aws:s3:us-west-2:111111111111:accesspoint"


@pytest.mark.parametrize(
    ("bucket", "options"),
    [
        ("bucket", {}),
        ("my.bucket", {}),
        (f"{ARN}/point", {}),
        (f"{ARN}:point", {}),
        ("arn:aws:s3-outposts:us-west-2:111111111111:outpost/op-0123/accesspoint/point", {}),
        ("bucket", {"UseDualStack": True}),
        ("bucket", {"UseFIPS": True}),
    ],
)
def test_the_address_is_botocore_s_also_after_a_redirect(real_aws, bucket, options):
    for option in options:
        real_aws.setenv(f"AWS_USE_{option[3:].upper()}_ENDPOINT", "true")
    loader = botocore.session.get_session().get_component("data_loader")
    rules = EndpointProvider(loader.load_service_model("s3", "endpoint-rule-set-1"), loader.load_data("partitions"))
    sent = sent_for(f"s3://{bucket}/a b/../k")
    assert sent.url == rules.resolve_endpoint(Region="us-west-2", Bucket=bucket, **options).url + "/a%20b/../k"
    assert "/us-west-2/s3" in sent.headers["Authorization"]


def test_express_has_its_own_address_and_session(real_aws):
    from aiobotocore.utils import AioS3ExpressIdentityCache

    async def session(*_):
        return {"access_key": "express", "secret_key": "s", "token": "session", "expiry_time": "2100-01-01T00:00:00Z"}

    real_aws.setattr(AioS3ExpressIdentityCache, "build_refresh_callback", lambda *_, **__: session)
    real_aws.setenv("AWS_DEFAULT_REGION", "us-west-2")
    sent = sent_for("s3://data--usw2-az1--x-s3/k")
    assert sent.url == "https://data--usw2-az1--x-s3.s3express-usw2-az1.us-west-2.amazonaws.com/k"
    assert sent.headers["x-amz-s3session-token"] == "session"
    assert "Credential=express/" in sent.headers["Authorization"] and "/s3express/" in sent.headers["Authorization"]


@pytest.mark.parametrize("in_source", [True, False])
def test_a_store_can_be_virtual_hosted(start_daemon, start_origin, tmp_path, in_source):
    store = start_origin(
        {"key": b"data"}, fault=s3.require_signature()
    )  # It is its own proxy, so no name is looked up.
    (tmp_path / "config").write_text("[default]\n" + "s3 =\n    addressing_style = virtual\n" * (not in_source))
    source = '[sources.cw]\nurl = "s3://bucket"\naddressing_style = "virtual"' * in_source
    env = {"AWS_ENDPOINT_URL": "http://s3.invalid", "http_proxy": store.base, "AWS_CONFIG_FILE": tmp_path / "config"}
    assert start_daemon(env=env, config=source).client().read("s3://bucket/key", 0, 4) == b"data"
    assert {urlsplit(request.target).netloc for request in store.requests} == {"bucket.s3.invalid"}


@pytest.mark.parametrize("in_source", [True, False])
def test_two_endpoints_never_share_a_cache_entry(start_daemon, start_origin, tmp_path, in_source):
    """Not even under one profile's name, for immutable objects of one size."""
    source = '[sources.data]\nurl = "s3://data"\nimmutable = true\n' + 'profile = "one"' * in_source
    for content in (b"first", b"other"):
        store = start_origin({"data/key": content}, s3=True)
        (tmp_path / "config").write_text(f"[profile one]\nendpoint_url = {store.base}\n{KEYS}")
        env = {
            "AWS_ENDPOINT_URL": None,
            "AWS_CONFIG_FILE": tmp_path / "config",
            "AWS_PROFILE": None if in_source else "one",
        }
        daemon = start_daemon(env=env | CLOSED_PROXY, config=source, cache_dir=tmp_path / "cache")
        assert daemon.client().read("s3://data/key", 0, 5) == content
        daemon.stop()


@pytest.mark.parametrize(
    ("variable", "site", "scope"),
    [
        (None, Site(), ""),
        (None, Site(profile="plain"), "plain"),
        (None, Site(profile="r2"), "r2"),
        (None, Site(profile="absent"), "absent"),
        (None, Site(profile="r2", endpoint="http://own"), "http://own"),
        ("http://variable/", Site(profile="r2"), "http://variable"),
        ("https://s3.amazonaws.com", Site(), "https://s3.amazonaws.com"),
    ],
)
def test_keys_that_were_right_stay_as_they_were_released(real_aws, tmp_path, variable, site, scope):
    (tmp_path / "config").write_text("[profile plain]\nregion = eu-west-1\n[profile r2]\nendpoint_url = http://r2\n")
    real_aws.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    if variable:
        real_aws.setenv("AWS_ENDPOINT_URL", variable)
    assert S3Backend(BackendSetup(None, Clock(), os.environ, "")).scope(site) == scope


def test_a_profile_s_ca_bundle_is_trusted_by_workers_too(start_daemon, start_origin, tmp_path):
    def openssl(line):
        subprocess.run([require("openssl"), *line.split()], check=True, capture_output=True, cwd=tmp_path)

    key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    (tmp_path / "names").write_text("subjectAltName=IP:127.0.0.1\n")
    openssl(f"req -x509 {key} -nodes -keyout ca.key -out ca.pem -subj /CN=site")
    openssl(f"req {key} -nodes -keyout store.key -out store.csr -subj /CN=store")
    openssl("x509 -req -in store.csr -CA ca.pem -CAkey ca.key -CAcreateserial -extfile names -out store.pem")
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tmp_path / "store.pem", tmp_path / "store.key")
    (tmp_path / "config").write_text(f"[default]\nca_bundle = {tmp_path}/ca.pem\n")
    store = start_origin(s3=True, tls=tls)
    daemon = start_daemon(env=store.aws_environment | {"AWS_CONFIG_FILE": tmp_path / "config"})
    with pytest.raises(rangefetch.Unavailable, match="not trusted"):
        daemon.client().size(store.add("bucket/web", b"only the profile trusts it"))
    Shard(store, 2 << 20).read_all(daemon.client())
    assert daemon.metric("rangefetch_origin_failures_total", origin="s3://bucket") == 0


def test_credentials_that_appear_are_picked_up(start_daemon, s3_origin, tmp_path):
    s3_origin.fault, shard = s3.require_signature(), Shard(s3_origin)
    env = s3_origin.aws_environment | NO_KEYS | {"AWS_SHARED_CREDENTIALS_FILE": tmp_path / "keys"}
    daemon = start_daemon(env=env)
    assert "anonymous, since no AWS credentials were found" in shard.fails(daemon.client(), rangefetch.Denied)
    (tmp_path / "keys").write_text(f"[default]\n{KEYS}")
    wait_until(lambda: daemon.get(shard.url, method="HEAD", over="socket").status == 200, "the keys to be found")
    shard.read(daemon.client())


LOGINS = {
    "an expired SSO session": (
        "sso_session = work\nsso_account_id = 1\nsso_role_name = R\n[sso-session work]\n"
        "sso_start_url = http://127.0.0.1:1\nsso_region = us-east-1\n",
        "Token has expired",
    ),
    "a role that is refused": (
        f"role_arn = arn:aws:iam::111111111111:role/reader\nsource_profile = keys\n[profile keys]\n{KEYS}",
        "not authorized to perform: sts:AssumeRole",
    ),
    "half of a key": ("aws_access_key_id = dummy\n", "aws_secret_access_key"),
    "a process that fails": (
        "credential_process = sh -c 'echo secret-marker >&2; false'\n",
        "credential_process failed",
    ),
}


@each(("profile", "advice"), LOGINS)
def test_a_permanent_login_error_fails_long_before_the_deadline_with_advice(
    start_daemon, origin, tmp_path, profile, advice
):
    message = "<Code>AccessDenied</Code><Message>User is not authorized to perform: sts:AssumeRole</Message>"
    origin.fault = faults.status(403, f"<ErrorResponse><Error>{message}</Error></ErrorResponse>".encode())
    (cache := tmp_path / ".aws/sso/cache").mkdir(parents=True)
    expired = {"accessToken": "dummy", "expiresAt": "2020-01-01T00:00:00Z"}
    (cache / f"{hashlib.sha1(b'work').hexdigest()}.json").write_text(json.dumps(expired))
    (tmp_path / "config").write_text(f"[default]\n{profile}")
    env = origin.aws_environment | NO_KEYS | CLOSED_PROXY | {"AWS_CONFIG_FILE": tmp_path / "config", "HOME": tmp_path}
    with pytest.raises(rangefetch.Denied, match=advice) as caught:
        start_daemon(env=env).client().size("s3://bucket/key")
    assert "gave up" not in str(caught.value) and "secret-marker" not in str(caught.value)


def test_a_token_service_that_fails_for_a_while_is_retried(start_daemon, start_origin, s3_origin, tmp_path):
    keys = f"<AccessKeyId>{s3.ACCESS_KEY}</AccessKeyId><SecretAccessKey>{s3.SECRET_KEY}</SecretAccessKey>"
    keys += "<SessionToken>t</SessionToken><Expiration>2100-01-01T00:00:00Z</Expiration>"
    granted = f"<Response><AssumeRoleResult><Credentials>{keys}</Credentials></AssumeRoleResult></Response>"
    sts = start_origin(fault=faults.chain(faults.status(200, granted.encode()), faults.first(3, faults.status(503))))
    (tmp_path / "config").write_text("[default]\n" + LOGINS["a role that is refused"][0])
    env = {"AWS_CONFIG_FILE": tmp_path / "config", "AWS_ENDPOINT_URL_STS": sts.base, "AWS_MAX_ATTEMPTS": 1}
    s3_origin.fault = s3.require_signature()
    Shard(s3_origin).read(start_daemon(env=s3_origin.aws_environment | NO_KEYS | env).client())
    assert [request.status for request in sts.requests] == [503, 503, 503, 200]


def test_the_requester_pays_if_a_source_or_an_allowed_reader_says_so(start_daemon, s3_origin):
    unpaid = lambda request: "x-amz-request-payer" not in s3.claims(request)["SignedHeaders"]  # noqa: E731
    s3_origin.fault = faults.chain(s3.require_signature(), faults.when(unpaid, faults.s3_error(403, "AccessDenied")))
    shards = [Shard(s3_origin, key=f"{bucket}/key") for bucket in ("paid", "allowed", "closed")]
    config = 'allow = ["s3://allowed"]\n[sources.paid]\nurl = "s3://paid"\nrequester_pays = true'
    daemon = start_daemon(config=config, env=s3_origin.aws_environment)
    shards[0].read(daemon.client())
    assert list(daemon.client().listing("paid://")) == [("paid://key", shards[0].size)]
    statuses = [shard.request(daemon, headers={"x-amz-request-payer": "requester"}).status for shard in shards[1:]]
    assert statuses == [206, 403]
    assert "requester_pays = true" in shards[2].fails(daemon.client(), rangefetch.Denied)


def test_a_stored_encoding_is_part_of_the_object_but_a_proxy_s_is_not(start_daemon, s3_origin):
    packed = gzip.compress(os.urandom(50_000))
    s3_origin.add("bucket/a.gz", packed)
    portal = faults.in_turn(
        faults.html_page(), lambda *_: Reply(200, {"ETag": 'W/"x"', "Content-Encoding": "gzip"}, b"z" * 99)
    )
    s3_origin.fault = faults.chain(faults.with_headers({"Content-Encoding": "gzip"}), faults.first(2, portal))
    assert start_daemon(env=s3_origin.aws_environment).client().open("s3://bucket/a.gz").read() == packed


def test_a_redirect_that_is_not_about_the_region_is_followed(start_daemon, s3_origin, origin):
    s3_origin.fault = faults.redirect(origin.add("elsewhere", b"data"), 307)
    client = start_daemon(env=s3_origin.aws_environment).client()
    assert [client.read(f"s3://bucket/{key}", 0, 4) for key in "abc"] == [b"data"] * 3
    assert sum(request.method == "HEAD" and request.key == "bucket" for request in s3_origin.requests) <= 2
    assert not any("authorization" in request.headers for request in origin.requests)


LISTING = "<ListBucketResult>{}</ListBucketResult>".format
NO_LISTINGS = [
    "",
    "<html><body>Log in</body></html>",
    "<Error><Code>InternalError</Code></Error>",
    "<!DOCTYPE a>" + LISTING(""),
    LISTING("<Contents><Key>a</Key><Size>1</Size></Contents>")[:-9],
    LISTING("<Contents><Key>a</Key></Contents>"),
    LISTING("<IsTruncated>true</IsTruncated>"),
    LISTING("<IsTruncated>true</IsTruncated><NextContinuationToken/>"),
]


def test_a_listing_is_one_try_on_our_network_with_our_corrections(real_aws):
    sound = LISTING("<EncodingType>url</EncodingType><Contents><Key>f/a+%2B</Key><Size>3</Size></Contents>")
    bodies, request = [*NO_LISTINGS, sound], Request(Replica("s3://bucket/f/", Site()), Demand())

    class Listing(RecordingNetwork):
        async def get(self, outgoing, **_):
            if (response := await super().get(outgoing)).status == 206:
                response = Canned(200, {}, bodies.pop(0).encode())
            return response

    async def tries():
        backend, outcomes = S3Backend(BackendSetup(network, Clock(), os.environ, "")), []
        for _ in range(len(bodies) + 1):
            try:
                page = await backend.list(request, ListQuery("a +", 5))
                outcomes.append([item[:2] for item in page.objects])
            except Fault as fault:
                outcomes.append(fault.reason)
        await backend.close()
        return outcomes

    network = Listing()
    assert asyncio.run(tries()) == ["region", *["malformed"] * len(NO_LISTINGS), [("a +", 3)]]
    assert len(network.sent) == len(NO_LISTINGS) + 2
    assert network.sent[-1].url.endswith("/?encoding-type=url&list-type=2&max-keys=5&prefix=f%2Fa%20%2B")


def test_a_write_is_signed_for_its_buckets_region_before_its_body_is_sent(monkeypatch, no_network):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    claim = Claim(s3.ACCESS_KEY, False, s3.REGION, frozenset(), "", "")

    async def write_twice():
        backend = S3Backend(BackendSetup(network := RecordingNetwork(), Clock(), os.environ, ""))
        try:
            return network, [
                await backend.passed_on(Site(), "bucket", Passed("PUT", "a", {}, None), claim) for _ in "12"
            ]
        finally:
            await backend.close()

    network, writes = asyncio.run(write_twice())
    assert len(network.sent) == 1 and not no_network
    for request, _ in writes:
        assert request.url == "https://bucket.s3.us-west-2.amazonaws.com/a"
        assert "/us-west-2/s3/aws4_request" in request.headers["Authorization"]


def test_what_botocore_retries_is_retried_for_as_long_as_a_reader_waits():
    throttled = standard.ThrottledRetryableChecker._THROTTLED_ERROR_CODES
    for code in (*throttled, *standard.TransientRetryableChecker._TRANSIENT_ERROR_CODES, "InvalidArgument"):
        fault = responses.refusal(400, {}, s3.error(400, code).body, 0.0)
        assert (fault.believed_after is None, fault.reason == "throttled") == (
            code != "InvalidArgument",
            code in throttled,
        )


def test_keys_that_are_still_good_outlast_a_failing_renewal(start_daemon, s3_origin, tmp_path):
    keys = {"Version": 1, "AccessKeyId": s3.ACCESS_KEY, "SecretAccessKey": s3.SECRET_KEY, "SessionToken": "t"}
    keys["Expiration"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 500))
    (tmp_path / "keys").write_text(json.dumps(keys))
    script = f"echo >> {tmp_path}/calls; cat {tmp_path}/keys"
    (tmp_path / "config").write_text(f"[default]\ncredential_process = sh -c '{script}'\n")
    s3_origin.fault = s3.require_signature()
    client = start_daemon(env=s3_origin.aws_environment | NO_KEYS | {"AWS_CONFIG_FILE": tmp_path / "config"}).client()
    Shard(s3_origin).read(client)
    (tmp_path / "keys").unlink()
    calls = (tmp_path / "calls").stat().st_size
    wait_until(lambda: Shard(s3_origin).read(client) or (tmp_path / "calls").stat().st_size > calls + 2, "renewals")
    assert {request.status for request in s3_origin.requests} <= {200, 206}


def test_keys_stay_in_use_while_none_are_found(start_daemon, s3_origin, tmp_path):
    (tmp_path / "keys").write_text(f"[default]\n{KEYS}")
    s3_origin.fault = faults.chain(s3.require_signature(), faults.on_path("*/closed", faults.s3_error(403, "No")))
    daemon = start_daemon(env=s3_origin.aws_environment | NO_KEYS | {"AWS_SHARED_CREDENTIALS_FILE": tmp_path / "keys"})
    Shard(s3_origin).read(daemon.client())
    (tmp_path / "keys").unlink()
    time.sleep(1.1)  # A refusal starts no search within a second of the last.
    Shard(s3_origin, key="bucket/closed").fails(daemon.client(), rangefetch.Denied)
    Shard(s3_origin).read(daemon.client())


def test_an_archived_object_fails_at_once_and_its_cached_bytes_are_still_served(start_daemon, s3_origin, tmp_path):
    daemon, known = start_daemon("--revalidate", "0s", env=s3_origin.aws_environment), Shard(s3_origin, 64 << 20)
    known.read(client := daemon.client())
    locked = Shard(s3_origin)
    assert daemon.cli("lock", locked.url, "-o", tmp_path / "lock").returncode == 0
    s3_origin.fault = faults.s3_error(403, "InvalidObjectState", "Not valid for the object's storage class")
    with_lock = start_daemon("--locked", tmp_path / "lock", env=s3_origin.aws_environment).client()
    for reader, shard in (client, known), (client, Shard(s3_origin)), (with_lock, locked):
        with pytest.raises(rangefetch.Denied, match=r"it is archived.*restored") as caught:
            reader.read(shard.url, shard.size - 9, 9)
        assert "gave up" not in str(caught.value) and caught.value.reason == "archived"
    known.read(daemon.client())
    done = daemon.cli(
        "run", "--", sys.executable, "-c", f"import rangefetch; rangefetch.Client().read('{known.url}', 81920, 9)"
    )
    assert done.returncode == 0, done.stderr


def test_a_reader_s_own_encryption_key_is_refused_by_name_and_a_source_s_is_signed(start_daemon, s3_origin):
    name = "x-amz-server-side-encryption-customer-key"
    lacks_it = lambda request: name not in s3.claims(request)["SignedHeaders"]  # noqa: E731
    s3_origin.fault = faults.chain(s3.require_signature(), faults.when(lacks_it, faults.s3_error(400, "NoKey")))
    config = f'[sources.sealed]\nurl = "s3://bucket"\nheaders = {{ {name} = "marker" }}'
    daemon, shard = start_daemon(config=config, env=s3_origin.aws_environment), Shard(s3_origin)
    shard.read(daemon.client())
    reply = shard.request(daemon, headers={name: "other-marker"})
    assert reply.status == 501 and name in reply.body.decode() and b"marker" not in reply.body


def test_a_directory_bucket_is_listed_by_whole_folders_and_put_in_order(start_daemon, s3_origin):
    bucket, names = "set--use1-az4--x-s3", [*(f"part-{n}.bin" for n in range(7)), "sub/part-9.bin", "z.txt"]
    s3_origin.objects |= {f"{bucket}/a/{name}": name.encode() for name in names}
    s3_origin.page_size = 3
    keys = s3._tags(SessionToken="t", SecretAccessKey="dummy", AccessKeyId="dummy", Expiration="2100-01-01T00:00:00Z")

    def as_a_directory_bucket(request, reply):
        query = request.query
        if "session" in query:
            return Reply(200, {}, f"<Result><Credentials>{keys}</Credentials></Result>".encode())
        if "start-after" in query or query.get("prefix", "/")[-1] != "/":
            return s3.error(400, "InvalidArgument")
        if "list-type" in query:
            rows = re.findall(rb"<Contents>.*?</Contents>", reply.body)
            reply.body = reply.body.replace(b"".join(rows), b"".join(reversed(rows)))

    s3_origin.fault = as_a_directory_bucket
    daemon = start_daemon("--allow", f"s3://{bucket}", "--deadline", "20s", env=s3_origin.aws_environment)
    root = f"s3://{bucket}/a/"
    assert [url for url, _ in daemon.client().listing(root, recursive=True)] == [root + name for name in names]
    for pattern, count in {"part-*.bin": 7, "part-{0..3}.bin": 4, "**/part-*": 8, "*/*.bin": 1}.items():
        done = daemon.cli("prefetch", "--dry-run", root + pattern)
        assert done.returncode == 0 and f"{count} file" in done.stdout + done.stderr, (pattern, done)
    page = daemon.get(f"/s3/{bucket}?list-type=2&prefix=a/p&start-after=a/part-4.bin").body
    assert re.findall(rb"<Key>a/(.*?)</Key>", page) == [b"part-5.bin", b"part-6.bin"]
    with pytest.raises(rangefetch.Denied, match="needs a login, and no AWS credentials were found"):
        start_daemon(env=s3_origin.aws_environment | NO_KEYS).client().size(root + "z.txt")
