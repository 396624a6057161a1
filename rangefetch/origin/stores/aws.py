"""Asking botocore for credentials, a bucket's address, signatures and the meaning of a redirect.

s3fs makes the client. For each bucket, one GetObject runs through botocore up to the point of sending, which shows its
address and how it is signed. `sigv4.py` then makes the usual signatures, and botocore the others, such as SigV4a and
S3 Express. The client also writes a listing's request and parses its reply, but sends it over our network. So botocore
itself talks only to the services that give out credentials or a region.
"""

import asyncio
import contextlib
import importlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from rangefetch import urls
from rangefetch.errors import Denied, Invalid, printable
from rangefetch.origin.backend import ListQuery
from rangefetch.origin.faults import AT_ONCE, BRIEF, Fault
from rangefetch.origin.http import responses
from rangefetch.origin.stores import sigv4
from rangefetch.origin.stores.buckets import Fetch, checked_xml
from rangefetch.sources import web_base
from rangefetch.tasks import SingleFlight, on_thread, shared, unobserved

_KEY = "key"
_SIGNATURE_KEPT = 60.0  # S3 accepts one for 15 minutes, and it does not cover the range.
_MOST_BUCKETS = 10_000
_MOST_EXPLAINED = 16  # Each may cost a request for the bucket's region.


class Profile(NamedTuple):
    """The settings of a source that botocore needs. None leaves one to the AWS config."""

    name: str | None
    endpoint: str | None
    region: str | None
    anonymous: bool
    addressing_style: str | None


def variable_endpoint(environ: Mapping[str, str]) -> str:
    endpoint = environ.get("AWS_ENDPOINT_URL_S3") or environ.get("AWS_ENDPOINT_URL")
    return web_base(endpoint) if endpoint else ""


def configured_endpoint(profile: str | None, environ: Mapping[str, str]) -> str:
    """The endpoint that variables or the AWS config give a profile, if any. It uses no network."""
    import botocore.config
    import botocore.exceptions
    import botocore.session

    session = botocore.session.Session(profile=profile)

    def endpoint(**options: object) -> str:
        config = botocore.config.Config(signature_version=botocore.UNSIGNED, defaults_mode="legacy", **options)
        return web_base(session.create_client("s3", config=config).meta.endpoint_url)

    try:
        found = endpoint()
        usual = found != variable_endpoint(environ) and found == endpoint(ignore_configured_endpoint_urls=True)
    except (botocore.exceptions.BotoCoreError, ValueError):  # The login will say what is wrong.
        return variable_endpoint(environ)
    return "" if usual else found


def is_directory_bucket(bucket: str) -> bool:
    from botocore.utils import is_s3express_bucket

    return bool(is_s3express_bucket(bucket))


class _ShiftedContext(dict[str, Any]):
    """A request's context. A signer reads the clock itself and notes the time here, where it is corrected."""

    now = 0.0

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, sigv4.stamp_of(int(self.now)) if name == "timestamp" else value)


@dataclass(eq=False)
class Address:
    bucket: str
    base: str = ""
    """An encoded key or a query follows it."""
    signer: Any = None
    signature_version: object = None
    scope: sigv4.Scope | None = None
    """Set where the signature is the usual one."""
    context: dict[str, Any] = field(default_factory=dict)
    refusal: Any = None
    """While it is being found: a response that botocore is to believe that it got."""
    explained: dict[tuple[int, str, bool], "Address"] = field(default_factory=dict)
    """What botocore made of each kind of refusal from here."""

    @property
    def region(self) -> str:
        return str(self.context.get("signing", {}).get("region", ""))


class _Found(Exception):
    """Ends a call at the point where botocore would send it."""


_finding: ContextVar[Address] = ContextVar("address")
_fetch: ContextVar[Fetch] = ContextVar("fetch")


def _note_signer(request: Any, request_signer: Any, signature_version: object, **_: object) -> None:
    if (address := _finding.get(None)) is not None:
        address.signer, address.context = request_signer, dict(request.context)
        address.signature_version = signature_version


def _note_url(request: Any, **_: object) -> Any:
    address = _finding.get()
    if (refusal := address.refusal) is not None:
        address.refusal = None
        return refusal
    address.base = urls.normalize(request.url).removesuffix(_KEY)
    if address.signature_version == "s3v4":
        authorization, payload = (request.headers[name].decode() for name in ("Authorization", "X-Amz-Content-SHA256"))
        *_rest, region, service = authorization.rpartition("/aws4_request")[0].split("/")
        address.scope = sigv4.Scope(region, service, payload)
    raise _Found


def _leave_unsigned(context: dict[str, Any], **_: object) -> object:
    from botocore import UNSIGNED

    context.pop("signing", None)  # Or botocore would look for a directory bucket's session all the same.
    return UNSIGNED


async def _send_listing(request: Any, **_: object) -> Any:
    """`fetch` signs and sends it as it does a read, so the same corrections, guards and faults hold."""
    body = await _fetch.get()(dict(parse_qsl(urlsplit(request.url).query)))
    return _as_response(request.url, 200, {}, checked_xml(body, "ListBucketResult"))


def _as_response(url: str, status: int, headers: Mapping[str, str], body: bytes) -> Any:
    from aiobotocore.awsrequest import AioAWSResponse
    from botocore.awsrequest import HeadersDict

    async def read() -> bytes:
        return body

    pairs = [(name.lower(), value) for name, value in headers.items()]
    raw = SimpleNamespace(read=read, raw_headers=[(a.encode(), b.encode(errors="replace")) for a, b in pairs])
    return AioAWSResponse(url, status, HeadersDict(pairs), raw)


class Session:
    def __init__(self, client: Any, credentials: Any, keys: Any, ca_bundle: str) -> None:
        self.keys = keys
        """Those at the login. botocore may have renewed them since."""
        self.anonymous = keys is None
        self.ca_bundle = ca_bundle
        self._client = client
        self._credentials = credentials
        self._are_due = getattr(credentials, "refresh_needed", lambda *_: False)
        """Whether the credentials run out within minutes, or the seconds given. Static ones have no such method."""
        self._latest_keys: sigv4.Keys = keys
        self._renewals = SingleFlight[asyncio.Task[sigv4.Keys]]()
        self._addresses: dict[str, Address] = {}
        self._explaining = SingleFlight[asyncio.Task[Address]]()
        client.meta.events.register_last("before-sign.s3.GetObject", _note_signer)
        client.meta.events.register_last("before-send.s3.GetObject", _note_url)
        client.meta.events.register_first("choose-signer.s3.ListObjectsV2", _leave_unsigned)
        client.meta.events.register_last("before-send.s3.ListObjectsV2", _send_listing)

    async def address(self, bucket: str) -> Address:
        if (address := self._addresses.get(bucket)) is None:
            if len(self._addresses) >= _MOST_BUCKETS:
                self._addresses.clear()
            address = self._addresses.setdefault(bucket, await self._find(Address(bucket)))
        return address

    async def sign(self, address: Address, method: str, url: str, headers: dict[str, str], now: float) -> float:
        """Add a signature to the headers. Returns the seconds for which they may be sent."""
        if self.anonymous:
            return _SIGNATURE_KEPT
        try:
            if address.scope is None:
                headers |= await _signed_by_botocore(address, method, url, headers, now)
                return 0.0
        except Exception as error:
            raise _fault(error) from None
        headers |= sigv4.sign(method, url, headers, await self.current_keys(), address.scope, now)
        return 0.0 if self._are_due() else _SIGNATURE_KEPT

    async def current_keys(self) -> sigv4.Keys:
        """botocore would wait for a renewal, and fail with it, for the last ten minutes in which the keys are good."""
        if not self._are_due() or self._are_due(0):
            return await self._renewed_keys()
        self._renewals.join(None, lambda: unobserved(asyncio.create_task(self._renewed_keys())))
        return self._latest_keys

    async def _renewed_keys(self) -> sigv4.Keys:
        with _translated():
            keys: sigv4.Keys = await self._credentials.get_frozen_credentials()
        self._latest_keys = keys
        return keys

    def endpoint(self) -> Address:
        """For a call that names no bucket."""
        scope = sigv4.Scope(self._client.meta.region_name or "us-east-1", "s3", "")
        return Address("", f"{web_base(self._client.meta.endpoint_url)}/", scope=scope)

    async def list_objects(self, bucket: str, query: ListQuery, fetch: Fetch) -> Any:
        """One try at ListObjectsV2. A reply that is no listing raises a ValueError."""
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.parsers import ResponseParserError

        names = ("Prefix", "MaxKeys", "Delimiter", "ContinuationToken", "StartAfter")
        parameters = {name: value for name, value in zip(names, query, strict=True) if value != ""}
        token = _fetch.set(fetch)
        try:
            return await self._client.list_objects_v2(Bucket=bucket, **parameters)
        except (ClientError, ResponseParserError):
            raise ValueError from None
        except BotoCoreError as error:
            raise _fault(error) from None
        finally:
            _fetch.reset(token)

    async def _find(self, address: Address) -> Address:
        """Its base stays empty if botocore makes nothing of its refusal."""
        from botocore.exceptions import ClientError

        token, hopeless = _finding.set(address), (ClientError, ValueError) if address.refusal else ()
        try:
            with _translated(), contextlib.suppress(_Found, *hopeless):
                await self._client.get_object(Bucket=address.bucket, Key=_KEY)
        finally:
            _finding.reset(token)
        return address

    async def redirect(self, used: Address, status: int, headers: Mapping[str, str], body: bytes) -> str:
        """The bucket's region, if botocore takes a refusal to mean that it lies elsewhere."""
        kind = (status, headers.get("x-amz-bucket-region", ""), b"<Region>" in body)
        if (found := used.explained.get(kind)) is None:
            if len(used.explained) >= _MOST_EXPLAINED:
                return ""
            refused = Address(used.bucket, refusal=_as_response(used.base, status, headers, body))
            flight = self._explaining.join((used, kind), lambda: asyncio.create_task(self._find(refused)))
            try:
                found = used.explained[kind] = await shared(flight)
            except Fault:
                return ""
        if not found.base or (found.base, found.region) == (used.base, used.region):
            return ""
        if self._addresses.get(used.bucket) is used:
            self._addresses[used.bucket] = found
        return found.region

    async def close(self) -> None:
        for renewal in self._renewals.running.values():
            renewal.cancel()
        await self._client.close()


async def _signed_by_botocore(
    address: Address, method: str, url: str, headers: Mapping[str, str], now: float
) -> dict[str, str]:
    from botocore.awsrequest import AWSRequest

    request = AWSRequest(method, url, {name: headers[name] for name in headers if name.lower().startswith("x-amz-")})
    request.context = _ShiftedContext(address.context)
    request.context.now = now
    await address.signer.sign("GetObject", request)
    return dict(request.headers.items())


async def log_in(profile: Profile, endpoint: str, environ: Mapping[str, str], previous: Session | None) -> Session:
    """`previous` stays unless other keys are found. `endpoint` is the one that the profile's cache keys stand for."""
    with _translated():
        s3fs = await on_thread(partial(importlib.import_module, "s3fs"))
        from aiobotocore.session import AioSession

        session = AioSession(profile=profile.name)
        session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_parse_time)
        credentials = None if profile.anonymous else await session.get_credentials()
        keys = credentials and await credentials.get_frozen_credentials()
        if previous is not None and keys in (None, previous.keys):
            return previous
        if not profile.endpoint and await on_thread(partial(configured_endpoint, profile.name, environ)) != endpoint:
            raise ValueError("the endpoint in the AWS config has changed since the daemon read it. Restart the daemon")
        config: dict[str, object] = {"retries": {"total_max_attempts": 1}}
        if profile.addressing_style:
            config["s3"] = {"addressing_style": profile.addressing_style}
        system = s3fs.S3FileSystem(
            asynchronous=True,
            skip_instance_cache=True,
            session=session,
            anon=keys is None,
            endpoint_url=profile.endpoint,
            client_kwargs={"region_name": profile.region} if profile.region else {},
            config_kwargs=config,
        )
        client = await system.set_session()
        if previous is not None:
            await previous.close()
        return Session(client, credentials, keys, session.get_config_variable("ca_bundle") or "")


def _parse_time(value: Any) -> Any:
    """botocore's own parser, which knows more forms, would take most of a listing's time."""
    try:
        return datetime.fromisoformat(value)
    except (TypeError, ValueError):
        from botocore.utils import parse_timestamp

        return parse_timestamp(value)


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _fault(error) from None


def _fault(error: Exception) -> Fault:
    from botocore import exceptions

    kind, passing = type(error).__name__, (exceptions.ConnectionError, exceptions.HTTPClientError, TimeoutError)
    if isinstance(error, exceptions.CredentialRetrievalError):  # Its text is the provider's, and may hold secrets.
        if error.kwargs.get("provider") == "custom-process":
            detail = "cannot get AWS credentials: the profile's credential_process failed. Run it by hand to see why"
            return Fault("credentials", detail, BRIEF, Denied)
        return Fault("credentials", f"cannot get AWS credentials from {error.kwargs.get('provider')}")
    if isinstance(error, exceptions.ClientError):
        status, code = error.response["ResponseMetadata"].get("HTTPStatusCode", 0), error.response["Error"].get("Code")
        if status >= 500 or status == 429 or responses.retried_as(code) or code == "IDPCommunicationError":
            return Fault("credentials", f"cannot get AWS credentials ({status} {printable(str(code))})")
    elif isinstance(error, passing) or not isinstance(
        error, exceptions.BotoCoreError | ImportError | ValueError | OSError
    ):
        return Fault("credentials", f"cannot get AWS credentials ({kind})")
    if isinstance(error, exceptions.ParamValidationError):
        return Fault("bad_status", printable(" ".join(str(error).split()), 150), AT_ONCE, Invalid)
    return Fault(
        "credentials", f"cannot log in to AWS: {printable(' '.join(str(error).split()), 500)}", AT_ONCE, Denied
    )
