"""S3's own faults, against an origin that checks signatures independently."""

import json
import time
from urllib.parse import quote

import pytest

import rangefetch
from rangefetch.ranges import PAGE
from tests.faults.shards import ODD_KEYS, Shard, each, in_parallel
from tests.support import faults, s3
from tests.support.daemon import Daemon
from tests.support.origin import Origin
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def store():
    with Origin(s3=True) as origin:
        yield origin


@pytest.fixture(scope="module")
def daemon(store):
    with Daemon("--deadline", "60s", "--allow", "s3://", env=store.aws_environment) as daemon:
        yield daemon


@pytest.fixture
def fresh(start_daemon, store):
    """A daemon at which the store has never worked, and so gets little patience."""
    return start_daemon("--allow", "s3://", env=store.aws_environment)


@pytest.fixture
def origin(store):
    store.fault, store.latency = s3.require_signature(), 0
    store.clear_log()
    return store


@pytest.fixture
def client(daemon):
    return daemon.client()


def test_keys_are_literal_encoded_once_and_signed_as_sent(daemon, client, origin):
    shards = [Shard(origin, 2 * PAGE, f"odd/{key}") for key in ODD_KEYS]
    for shard in shards:
        shard.read(client, 0)
        shard.get(daemon, PAGE, over="socket" if ".." in shard.key else "tcp")  # Over TCP nothing may climb.
    assert {request.status for request in origin.requests} == {200, 206}  # A 200 is a small object in one request.
    assert {request.raw_path for request in origin.requests} == {f"/{quote(shard.key)}" for shard in shards}


@each(
    "fault",
    {
        "InternalError": faults.s3_error(500, "InternalError"),
        "SlowDown": faults.s3_error(503, "SlowDown"),
        "RequestTimeout, a 400": faults.s3_error(400, "RequestTimeout"),
        "a cut body": faults.cut(),
        "a short body": faults.short_body(),
        "a dropped connection": faults.hang_up(),
        "a cut error": faults.chain(faults.s3_error(500, "InternalError"), faults.change(cut_at=9, then="close")),
    },
)
def test_a_passing_fault_costs_one_retry_and_not_a_tower_of_them(daemon, client, origin, shard, fault):
    origin.fault = faults.chain(origin.fault, faults.first(2, fault))
    shard.read(client)
    assert len(origin.requests) <= 5
    shard.heals(daemon)


@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [
        (404, "NoSuchKey", rangefetch.NotFound),
        (404, "NoSuchBucket", rangefetch.NotFound),
        (403, "AccessDenied", rangefetch.Denied),
        (403, "SignatureDoesNotMatch", rangefetch.Denied),
        (403, "InvalidObjectState", rangefetch.Denied),
    ],
)
def test_a_permanent_refusal_is_quoted_by_its_code(daemon, client, origin, shard, status, code, kind):
    origin.fault = faults.s3_error(status, code)
    assert code in shard.fails(client, kind)
    assert len(origin.requests) <= 3
    shard.heals(daemon)


def moved(request, reply):
    if s3.claims(request)["Region"] != "eu-west-1":
        return s3.error(301, "PermanentRedirect", headers={"x-amz-bucket-region": "eu-west-1"})


@each("complaint", {"301": moved, "400": faults.change()})
def test_a_wrong_region_is_corrected_once_for_the_bucket(client, origin, complaint):
    bucket = "moved" if complaint is moved else "malformed"
    abroad = faults.chain(s3.require_signature("eu-west-1"), complaint)
    origin.fault = lambda request, reply: (abroad if request.key.startswith(bucket) else s3.require_signature())(
        request, reply
    )
    for key in ("a", "b", "c"):
        Shard(origin, key=f"{bucket}/{key}").read(client)
    Shard(origin).read(client)
    assert sum(request.status != 206 for request in origin.requests) == 1
    assert {request.headers["host"] for request in origin.requests} == {f"127.0.0.1:{origin.port}"}


@each("region", {"none": None, "the one that was used": s3.REGION, "nonsense": "x/../y z"})
def test_a_301_that_names_no_usable_region_is_not_data(fresh, origin, shard, region):
    origin.fault = faults.s3_error(301, "PermanentRedirect", headers={"x-amz-bucket-region": region})
    assert "301" in shard.fails(fresh.client(), offset=0, length=50)
    shard.heals(fresh)


@pytest.mark.parametrize("skew", [1200, -1200])
def test_a_skewed_clock_is_corrected_from_the_date_header(client, origin, skew):
    origin.fault = s3.require_signature(skew=skew)
    for _ in range(3):
        Shard(origin).read(client)
    assert sum(request.status == 403 for request in origin.requests) == 1
    origin.fault = s3.require_signature()
    Shard(origin).read(client)


def test_a_skew_that_cannot_be_corrected_is_named(fresh, origin, shard):
    origin.fault = faults.s3_error(403, "RequestTimeTooSkewed")
    assert "clock" in shard.fails(fresh.client(), rangefetch.Error)
    shard.heals(fresh)


def test_a_request_is_signed_after_its_wait_in_the_queue(client, origin, shard):
    shard.read(client, 40 * PAGE)
    refusal = faults.status(503, headers={"Retry-After": 5})
    origin.fault = faults.chain(s3.require_signature(tolerance=4), faults.first(1, refusal))
    shard.read(client)
    assert [request.status for request in origin.requests][-2:] == [503, 206]


class Provider:
    """A credential process that rotates its token, and an origin that takes only the newest."""

    SCRIPT = 'echo >> "$1/calls"; if rm "$1/fail" 2> /dev/null; then exit 1; fi; cat "$1/credentials.json"\n'

    def __init__(self, folder, origin):
        self.folder, self.tokens = folder, 0
        (folder / "provide.sh").write_text(self.SCRIPT)
        (folder / "config").write_text(f"[default]\ncredential_process = sh {folder}/provide.sh {folder}\n")
        keys = {
            "AWS_ACCESS_KEY_ID": None,
            "AWS_SECRET_ACCESS_KEY": None,
            "AWS_CONFIG_FILE": folder / "config",
        }
        self.environment = origin.aws_environment | keys

        def stale(request):
            return s3.claims(request).get("Security-Token") != self.token

        origin.fault = faults.chain(s3.require_signature(), faults.when(stale, EXPIRED))

    def rotate(self, lifetime=7200):
        self.tokens += 1
        self.token = f"token-{self.tokens}"
        expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + lifetime))
        keys = {"AccessKeyId": s3.ACCESS_KEY, "SecretAccessKey": s3.SECRET_KEY, "SessionToken": self.token}
        (self.folder / "credentials.json").write_text(json.dumps({"Version": 1, "Expiration": expiry} | keys))

    @property
    def calls(self):
        return len((self.folder / "calls").read_text())


EXPIRED = faults.s3_error(400, "ExpiredToken", "The provided token has expired.")


def test_temporary_credentials_are_refreshed_early_on_refusal_and_after_a_failure(start_daemon, origin, tmp_path):
    provider = Provider(tmp_path, origin)
    provider.rotate(lifetime=300)
    client = start_daemon("--deadline", "60s", env=provider.environment).client()
    Shard(origin).read(client)

    strict, origin.fault = origin.fault, s3.require_signature()  # The old token is good for a while yet.
    provider.rotate()

    def uses_the_new_token():
        Shard(origin).read(client)
        return s3.claims(origin.requests[-1])["Security-Token"] == provider.token

    wait_until(uses_the_new_token, "an early renewal")
    origin.fault = strict
    assert {request.status for request in origin.requests} == {206}

    provider.rotate()
    calls = provider.calls
    in_parallel(lambda shard: shard.read(client), [Shard(origin) for _ in range(24)])
    assert provider.calls - calls <= 4

    provider.rotate()
    (tmp_path / "fail").touch()
    Shard(origin).read(client)
    assert not (tmp_path / "fail").exists()


def test_expired_static_credentials_are_explained(fresh, origin, shard):
    origin.fault = EXPIRED
    message = shard.fails(fresh.client(), rangefetch.Denied)
    assert "ExpiredToken" in message
    assert "refresh" in message
    shard.heals(fresh)


def test_sources_keep_their_own_endpoint_and_credentials(start_daemon, start_origin, origin):
    public = start_origin(s3=True, fault=faults.when(s3.claims, faults.s3_error(400, "InvalidRequest")))
    signed, anonymous = Shard(origin, key="same/key"), Shard(public, key="same/key")
    anonymous.replace()
    config = f"""
        [sources.signed]
        url = "s3://same/"
        endpoint = "{origin.base}"
        [sources.public]
        url = "s3://same/"
        endpoint = "{public.base}"
        anonymous = true
    """
    client = start_daemon(config=config).client()
    signed.url, anonymous.url = "signed://key", "public://key"
    for shard in (signed, anonymous) * 2:
        shard.read(client)
