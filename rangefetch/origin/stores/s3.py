"""S3: addressing, signing and listing. s3fs finds the credentials and the endpoint; it sends no request itself."""

import asyncio
import contextlib
import hashlib
import importlib
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple
from urllib.parse import quote, unquote_plus
from xml.etree import ElementTree

from rangefetch import urls
from rangefetch.clock import Clock
from rangefetch.errors import Denied, printable
from rangefetch.origin.backend import ListedObject, ListPage, ListQuery, Request, receive_all
from rangefetch.origin.faults import AT_ONCE, BRIEF, LONG, Fault
from rangefetch.origin.http import responses
from rangefetch.origin.http.backend import BackendSetup, HttpBackend, Prepared
from rangefetch.origin.http.network import Response
from rangefetch.origin.target import Replica
from rangefetch.sources import Site, web_base

_MAX_LISTING = 16 * 1024 * 1024
_RENEW_EVERY = 2.0
_EMPTY_BODY = hashlib.sha256().hexdigest()
_AWS = re.compile(r"https://s3(?:\.[a-z0-9-]+)?\.amazonaws\.com(?:\.cn)?")
_DNS_BUCKET = re.compile(r"[a-z0-9][a-z0-9-]{1,61}[a-z0-9]")
_REGION = re.compile(r"[a-z0-9-]{1,40}")
_XML_REGION = re.compile(rb"<Region>([a-z0-9-]{1,40})</Region>")
_STALE_KEYS = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "InvalidToken", "InvalidAccessKeyId"}
_MISCONFIGURED = {
    "ProfileNotFound",
    "ConfigParseError",
    "PartialCredentialsError",
    "InvalidConfigError",
    "ImportError",
    "ModuleNotFoundError",
    "ValueError",
}


class S3Backend(HttpBackend):
    def __init__(self, setup: BackendSetup) -> None:
        super().__init__(setup)
        endpoint = setup.environ.get("AWS_ENDPOINT_URL_S3") or setup.environ.get("AWS_ENDPOINT_URL")
        self._endpoint = web_base(endpoint) if endpoint else ""
        self._accounts: dict[tuple[object, ...], _Account] = {}

    def endpoint(self, site: Site) -> str:
        """Empty if the AWS config decides."""
        return site.endpoint or self._endpoint

    def scope(self, site: Site) -> str:
        """The same bucket name at two endpoints is two buckets."""
        return self.endpoint(site) or site.profile or ""

    async def prepare(self, request: Request, query: str) -> Prepared:
        site = request.replica.site
        return Prepared(*await self._account(site).sign(request.replica.url, query, dict(site.headers)), private=True)

    def learn_from_refusal(self, replica: Replica, response: Response, body: bytes) -> Fault | None:
        return self._account(replica.site).correct(replica.url, response.status, response.headers, body)

    def renew_credentials(self, site: Site) -> None:
        self._account(site).log_out(_RENEW_EVERY)

    async def list(self, request: Request, query: ListQuery) -> ListPage:
        optional = {"delimiter": query.delimiter, "continuation-token": query.token, "start-after": query.start_after}
        parameters = {"list-type": "2", "encoding-type": "url", "prefix": query.prefix, "max-keys": str(query.most)}
        parameters |= {name: value for name, value in optional.items() if value}
        text = "&".join(f"{name}={quote(value, safe='')}" for name, value in sorted(parameters.items()))
        with contextlib.closing((await self._follow(request, query=text)).response) as response:
            return _parse_listing(await receive_all(response, _MAX_LISTING))

    def _account(self, site: Site) -> "_Account":
        key = (site.endpoint, site.profile, site.region, site.anonymous)
        return self._accounts.get(key) or self._accounts.setdefault(key, _Account(site, self._clock))


class _Login(NamedTuple):
    endpoint: str
    region: str
    credentials: Any
    made_at: float


class _Account:
    """One combination of endpoint and profile."""

    def __init__(self, site: Site, clock: Clock) -> None:
        self._site = site
        self._clock = clock
        self._login: _Login | None = None
        self._lock = asyncio.Lock()
        self._regions: dict[str, str] = {}
        self._skew = 0.0

    async def login(self) -> _Login:
        async with self._lock:
            if self._login is None:
                try:
                    self._login = await self._log_in()
                except Exception as error:
                    raise _credentials_fault(error) from None
            return self._login

    def log_out(self, older_than: float) -> None:
        """Look for new credentials at the next try, but only once for all the requests that were refused together."""
        if self._login is not None and self._clock.now() - self._login.made_at > older_than:
            self._login = None

    async def _log_in(self) -> _Login:
        s3fs = await asyncio.to_thread(importlib.import_module, "s3fs")
        site = self._site
        system = s3fs.S3FileSystem(
            asynchronous=True,
            skip_instance_cache=True,
            anon=site.anonymous,
            endpoint_url=site.endpoint,
            client_kwargs={"region_name": site.region} if site.region else {},
            **({"profile": site.profile} if site.profile else {}),
        )
        client = await system.set_session()
        try:
            credentials = None if site.anonymous else await system.session.get_credentials()
        finally:
            await client.close()
        region = "us-east-1" if client.meta.region_name in (None, "aws-global") else client.meta.region_name
        return _Login(client.meta.endpoint_url.rstrip("/"), region, credentials, self._clock.now())

    async def sign(self, url: str, query: str, extra: Mapping[str, str]) -> tuple[str, dict[str, str]]:
        """The http(s) URL and the headers that GET an s3 URL. `query` is canonical: sorted and encoded."""
        login = await self.login()
        bucket, _, key = url.removeprefix("s3://").partition("/")
        region = self._regions.get(bucket, login.region)
        base = f"{login.endpoint}/{quote(bucket)}"
        if _AWS.fullmatch(login.endpoint):
            host = f"s3.{region}.amazonaws.com{'.cn' if region.startswith('cn-') else ''}"
            base = f"https://{bucket}.{host}" if _DNS_BUCKET.fullmatch(bucket) else f"https://{host}/{quote(bucket)}"
        address = urls.normalize(f"{base}/{quote(key)}" + (f"?{query}" if query else ""))
        if login.credentials is None:
            return address, dict(extra)
        try:
            keys = await login.credentials.get_frozen_credentials()
        except Exception as error:
            raise _credentials_fault(error) from None
        return address, dict(extra) | _signature(address, extra, keys, region, self._clock.wall() + self._skew)

    def correct(self, url: str, status: int, headers: Mapping[str, str], body: bytes) -> Fault | None:
        """Learn from a refusal that the next try can avoid: a wrong region, a wrong clock, old credentials."""
        code = responses.error_code(body)
        bucket = urls.split(url)[1]
        named = _XML_REGION.search(body)
        region = headers.get("x-amz-bucket-region") or (named[1].decode() if named else "")
        moved = status == 301 or code in ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
        if moved and _REGION.fullmatch(region):
            if len(self._regions) > 10_000:
                self._regions.clear()
            self._regions[bucket] = region
            return Fault("region", f"{status} {code}: the bucket is in the region {region}", BRIEF)
        if code in ("RequestTimeTooSkewed", "RequestExpired"):
            detail = f"{status} {code}: this machine's clock differs from the origin's"
            if (theirs := responses.http_time(headers.get("Date", ""))) is not None:
                self._skew = theirs + 0.5 - self._clock.wall()
                detail += f" by {self._skew:.0f}s"
            return Fault("clock", detail, BRIEF, Denied)
        if code in _STALE_KEYS:
            self.log_out(0.25)
            detail = (
                f"{status} {code}: the AWS credentials are expired or invalid, and no newer ones were found. Static "
                "keys in variables cannot be refreshed; a profile, a role or a credential process can"
            )
            return Fault("credentials", detail, BRIEF, Denied)
        return None


def _credentials_fault(error: Exception) -> Fault:
    """botocore raises many kinds. A provider's own output may hold secrets, so most are only named."""
    kind = type(error).__name__
    if kind in _MISCONFIGURED:
        return Fault("credentials", f"cannot set up S3 access: {printable(str(error))}", AT_ONCE, Denied)
    return Fault("credentials", f"cannot get AWS credentials ({kind})")


def _signature(address: str, extra: Mapping[str, str], keys: Any, region: str, now: float) -> dict[str, str]:
    """botocore's `add_auth` reads the clock itself, so its steps are called one by one with the corrected time."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest

    stamp = datetime.fromtimestamp(now, UTC).strftime("%Y%m%dT%H%M%SZ")
    headers = {name: value for name, value in extra.items() if name.lower().startswith("x-amz-")}
    headers |= {"X-Amz-Date": stamp, "X-Amz-Content-SHA256": _EMPTY_BODY}
    if keys.token:
        headers["X-Amz-Security-Token"] = keys.token
    request = AWSRequest("GET", address, headers)
    request.context["timestamp"] = stamp
    auth = S3SigV4Auth(keys, "s3", region)
    signature = auth.signature(auth.string_to_sign(request, auth.canonical_request(request)), request)
    signed = auth.signed_headers(auth.headers_to_sign(request))
    headers["Authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={auth.scope(request)}, SignedHeaders={signed}, Signature={signature}"
    )
    return headers


def _parse_listing(body: bytes) -> ListPage:
    try:
        if b"<!DOCTYPE" in body or b"<!ENTITY" in body:
            raise ValueError
        root = ElementTree.fromstring(body)
        if root.tag.rpartition("}")[2] != "ListBucketResult":
            raise ValueError
        decode = unquote_plus if root.findtext("{*}EncodingType") == "url" else str
        items = [
            ListedObject(
                decode(item.findtext("{*}Key", "")),
                int(item.findtext("{*}Size", "")),
                item.findtext("{*}LastModified", ""),
                item.findtext("{*}ETag", "").strip('"'),
            )
            for item in root.iterfind("{*}Contents")
        ]
        folders = [decode(prefix.text or "") for prefix in root.iterfind("{*}CommonPrefixes/{*}Prefix")]
        token = root.findtext("{*}NextContinuationToken") if root.findtext("{*}IsTruncated") == "true" else None
        if root.findtext("{*}IsTruncated") == "true" and not token:
            raise ValueError
    except (ElementTree.ParseError, ValueError, LookupError):
        raise Fault("malformed", f"200 with {len(body)} bytes that are not a whole S3 listing", LONG) from None
    return ListPage(items, folders, token)
