"""S3, and the stores that speak its protocol. `aws.py` has botocore's part."""

import contextlib
import math
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from urllib.parse import quote, urlencode

from rangefetch.errors import Denied, printable
from rangefetch.origin.backend import Demand, Head, ListedObject, ListPage, ListQuery, Reply, Request
from rangefetch.origin.faults import AT_ONCE, BRIEF, Fault
from rangefetch.origin.http import checksums, responses
from rangefetch.origin.http.backend import BackendSetup
from rangefetch.origin.http.network import Passed, Response
from rangefetch.origin.http.redirects import Label, Prepared
from rangefetch.origin.login import Login
from rangefetch.origin.stores import aws, s3_passing, trees
from rangefetch.origin.stores.buckets import BucketBackend, Fetch, anonymous
from rangefetch.origin.stores.s3_passing import Claim
from rangefetch.origin.target import Replica
from rangefetch.origin.version import Metadata, Validator
from rangefetch.protocol import header
from rangefetch.sources import Site

_METADATA = re.compile(
    r"content-(type|encoding|language|disposition)|cache-control|expires|x-amz-(version-id|meta-[!-~]*)"
)
_ARN = re.compile(r"s3://(arn:[^/]*?:(?:outpost[:/][^/:]+[:/])?accesspoint[:/][^/]+)/?(.*)", re.DOTALL)
_STALE_KEYS = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "InvalidToken", "InvalidAccessKeyId"}
_PAGE = 1000
_PAYER = {header.REQUEST_PAYER: "requester"}
_MAY_NEED_PAYING = {
    "AccessDenied": "If the requester pays for this bucket, make it a source with requester_pays = true"
}


class S3Backend(BucketBackend):
    def __init__(self, setup: BackendSetup) -> None:
        super().__init__(setup)
        self._configured: dict[str | None, str] = {}
        self._logins: dict[aws.Profile, Login[aws.Session]] = {}
        self._skews: dict[aws.Profile, float] = {}
        self._located: set[tuple[aws.Profile, str]] = set()
        self._directories = trees.TreeListings(self._clock, 0.0)

    def split(self, url: str) -> tuple[str, str]:
        arn = _ARN.fullmatch(url)
        return (arn[1], arn[2]) if arn else super().split(url)

    def endpoint(self, site: Site) -> str:
        """Empty for AWS itself. Cache keys depend on it, so it is settled once."""
        if site.endpoint:
            return site.endpoint
        if site.profile not in self._configured:
            self._configured[site.profile] = aws.configured_endpoint(site.profile, self._environ)
        return self._configured[site.profile]

    def required_endpoint(self, replica: Replica) -> str:
        endpoint = self.endpoint(replica.site)
        return endpoint if replica.site.endpoint or endpoint != aws.variable_endpoint(self._environ) else ""

    def scope(self, site: Site) -> str:
        """The same bucket name at two endpoints is two buckets. A source's profile stands for its own endpoint."""
        endpoint = self.endpoint(site)
        explicit = endpoint in (site.endpoint, aws.variable_endpoint(self._environ))
        return (explicit and endpoint) or site.profile or endpoint

    def former_scope(self, site: Site) -> str:
        """It left out an endpoint that only the AWS config names."""
        return site.endpoint or aws.variable_endpoint(self._environ) or site.profile or ""

    def digests(self, head: Head, headers: Mapping[str, str], label: Label) -> dict[str, str] | None:
        """S3 sends no checksum with a range."""
        return None

    async def describe(self, request: Request) -> Head:
        try:
            headers = await self._ask_head(request, 0)
            head = responses.head(200, headers, 0, stored=True)
            digests = checksums.of_object(headers, whole=True)
            if head.size and (composite := checksums.composite(headers)):
                algorithm, value, parts = composite
                if part_size := await self._part_size(request, head, parts):
                    digests[f"{algorithm}/{part_size}"] = value
        except Fault as fault:
            if fault.reason != "bad_status":
                raise
            return Head(200, 0, None, None, Validator())  # A gateway may lack HEAD, which costs only the checksum.
        return replace(head, digests=digests)

    async def _part_size(self, request: Request, whole: Head, parts: int) -> int | None:
        """None unless the first and the last part show that the object was uploaded in parts of one size."""
        sizes = []
        for number in (1, parts) if parts > 1 else ():
            headers = await self._ask_head(request, number)
            if not whole.validator.admits(Validator.of(headers)) or not headers.get("Content-Length", "").isdecimal():
                return None
            sizes.append(int(headers["Content-Length"]))
        first, last = sizes or (whole.size or 0,) * 2
        return first if 0 < last <= first and first * (parts - 1) + last == whole.size else None

    async def read(self, request: Request) -> Reply:
        if request.demand.expects_small and (whole := await self._read_whole(request)):
            return whole
        reply = await super().read(request)
        if reply.head.status == 416 and request.known is None and request.span and request.span[0] == 0:
            with contextlib.suppress(Fault):  # The object is empty, and a 416 has none of its labels.
                headers = await self._ask_head(request, 0)
                labels = [(name, headers[name]) for name in ("etag", "last-modified") if name in headers]
                return reply._replace(head=replace(reply.head, metadata=(*_metadata(headers), *labels)))
        return reply

    async def _read_whole(self, request: Request) -> Reply | None:
        """With no range, so that the checksum comes too. None if the object turns out not to fit into the span."""
        if not request.span or request.span[0] or not self.split(request.replica.url)[1]:
            return None
        reply = self._reply(request, followed := await self._follow(replace(request, span=None)))
        head, headers = reply.head, followed.response.headers
        if not (head.status == 200 and head.stored and head.counted and 0 < (head.size or 0) < request.span[1]):
            reply.body.close()
            return None
        digests = None if checksums.composite(headers) else checksums.of_object(headers, whole=True)
        return reply._replace(head=replace(head, status=206, digests=digests, unranged=True))

    def _head(self, request: Request, response: Response, label: Label, is_store: bool) -> Head:
        head = super()._head(request, response, label, is_store)
        return head if request.known or head.status == 416 else replace(head, metadata=_metadata(response.headers))

    def label(self, headers: Mapping[str, str], earlier: Label) -> Label:
        """The id "null" is that of whatever is written while versioning is off."""
        version_id = headers.get("x-amz-version-id", "")
        return Label(commit="" if version_id == "null" else printable(version_id, 1024))

    def _profile(self, site: Site) -> aws.Profile:
        return aws.Profile(site.profile, site.endpoint, site.region, site.anonymous, site.addressing_style)

    def _login(self, profile: aws.Profile, site: Site) -> Login[aws.Session]:
        async def log_in() -> tuple[aws.Session, float]:
            session = await aws.log_in(profile, self.endpoint(site), self._environ, self._logins[profile].latest)
            return session, math.inf  # botocore renews what can run out.

        return self._logins.get(profile) or self._logins.setdefault(profile, Login(log_in, self._clock))

    async def prepare(self, request: Request, query: str) -> Prepared:
        site, (bucket, key) = request.replica.site, self.split(request.replica.url)
        login = self._login(profile := self._profile(site), site)
        session, headers = await login.get(), dict(site.headers)
        if paid := site.requester_pays or request.demand.pays:
            headers |= _PAYER
        if request.head_of_part == 0 or not (request.span or request.head_of_part or query):
            headers[checksums.S3_MODE] = "ENABLED"
        advice = {} if paid else _MAY_NEED_PAYING
        if session.anonymous:
            why = "its source has anonymous = true" if site.anonymous else "no AWS credentials were found"
            advice = {"": anonymous(why).advice}
        try:
            if session.anonymous and aws.is_directory_bucket(bucket):
                raise Fault("credentials", f"a directory bucket needs a login, and {why}", AT_ONCE, Denied)
            address = await session.address(bucket)
            url = address.base + (f"?{query}" if query else quote(key))
            chosen = {"partNumber": request.head_of_part, "versionId": request.replica.revision}
            if parameters := {name: value for name, value in chosen.items() if value}:
                url += "?" + urlencode(parameters, quote_via=quote)
            method = "GET" if request.head_of_part is None else "HEAD"
            lasts = await session.sign(
                address, method, url, headers, self._clock.wall() + self._skews.get(profile, 0.0)
            )
        except Fault:
            await login.after_refusal()  # The next try may find that somebody has logged in again.
            raise
        correct = partial(self._correct, profile, session, address)
        renew = None if site.anonymous else partial(login.differs_after_refusal, session)
        return Prepared(url, headers, True, session.ca_bundle, advice=advice, correct=correct, renew=renew, lasts=lasts)

    async def passed_on(
        self, site: Site, bucket: str, request: Passed, claim: Claim | None
    ) -> tuple[Passed, Callable[[Response, bytes], Awaitable[None]]]:
        """A client's request for the store, and what learns from its refusal. Its URL is the key and the query."""
        login = self._login(profile := self._profile(site), site)
        if claim is not None and not await _is_same_user(await login.get(), claim):
            await login.after_refusal()  # Somebody may have logged in again.
            if not await _is_same_user(await login.get(), claim):
                raise s3_passing.refusal(
                    f"it is signed with the key {printable(claim.access_key, 40)}, which is not that of the run's "
                    "environment. Give that client the store's own endpoint"
                )
        is_aws = not self.endpoint(site)
        if is_aws and bucket and (profile, bucket) not in self._located:
            await self._locate(site, bucket)
        session = await login.get()
        address = await session.address(bucket) if bucket else session.endpoint()
        request = request._replace(url=address.base + request.url, ca_bundle=session.ca_bundle)
        if claim is not None:
            if address.scope is None:
                raise s3_passing.refusal("this bucket needs another kind of signature. Give that client its endpoint")
            scope = address.scope._replace(region=claim.region) if claim.region and not is_aws else address.scope
            now = self._clock.wall() + self._skews.get(profile, 0.0)
            request = s3_passing.signed(request, claim, await session.current_keys(), scope, now)

        async def learn(response: Response, body: bytes) -> None:
            fault = await self._correct(profile, session, address, response, body) if bucket else None
            if fault is not None and fault.reason == "credentials":
                await login.after_refusal()

        return request, learn

    async def _locate(self, site: Site, bucket: str) -> None:
        """AWS has an address for each region, and a body cannot be sent twice. Any answer shows the right one."""
        try:
            await self._ask_head(Request(Replica(f"s3://{bucket}/", site), Demand()), 0)
        except Fault as fault:
            if fault.reason not in ("region", "denied", "not_found", "bad_status"):
                return
        self._located.add((self._profile(site), bucket))

    async def _correct(
        self, profile: aws.Profile, session: aws.Session, address: aws.Address, response: Response, body: bytes
    ) -> Fault | None:
        """Learn from a refusal that the next try can avoid: a wrong region, a wrong clock, old credentials."""
        status, code = response.status, responses.error_code(body)
        if code in ("RequestTimeTooSkewed", "RequestExpired"):
            detail = f"{status} {code}: this machine's clock differs from the origin's"
            if (theirs := responses.http_time(response.headers.get("Date", ""))) is not None:
                self._skews[profile] = skew = theirs + 0.5 - self._clock.wall()
                detail += f" by {skew:.0f}s"
            return Fault("clock", detail, BRIEF, Denied)
        if code in _STALE_KEYS:
            detail = (
                f"{status} {code}: the AWS credentials are expired or invalid, and no newer ones were found. Static "
                "keys in variables cannot be refreshed; a profile, a role or a credential process can"
            )
            return Fault("credentials", detail, BRIEF, Denied)
        if status <= 400 and (region := await session.redirect(address, status, response.headers, body)):
            return Fault("region", f"{status} {code}: the bucket is in the region {region}", BRIEF)
        return None

    def lists_current_versions(self, url: str) -> bool:
        return not aws.is_directory_bucket(self.split(url)[0])

    async def list(self, request: Request, query: ListQuery) -> ListPage | None:
        """A directory bucket lists only whole folders, in no order."""
        if not aws.is_directory_bucket(self.split(request.replica.url)[0]):
            return await super().list(request, query)

        async def page(token: str, earlier: frozenset[str], request: Request) -> trees.Found:
            asked = ListQuery("", _PAGE, "" if trees.is_deep(query) else "/", token)
            objects, folders, following = await self._list_as_the_store_does(request, asked)
            if following in earlier:
                raise Fault("bad_status", "the store repeats its continuation token", AT_ONCE)
            more = [partial(page, following, earlier | {following})] if following else []
            return [*objects, *(trees.folder_entry(name[:-1]) for name in folders)], more

        return await self._directories.page(request, query, partial(page, "", frozenset()), "")

    async def list_bucket(self, request: Request, query: ListQuery, fetch: Fetch) -> ListPage:
        site, (bucket, _) = request.replica.site, self.split(request.replica.url)
        session = await self._login(self._profile(site), site).get()
        page = await session.list_objects(bucket, query, fetch)
        items = [
            ListedObject(
                item["Key"],
                item["Size"],
                item["LastModified"].timestamp() if "LastModified" in item else 0.0,
                Validator.of(item),
            )
            for item in page.get("Contents", ())
        ]
        token = page["NextContinuationToken"] if page.get("IsTruncated") else None
        if token == "":
            raise ValueError
        return ListPage(items, [folder["Prefix"] for folder in page.get("CommonPrefixes", ())], token)

    async def close(self) -> None:
        for login in self._logins.values():
            login.close()
            if login.latest:
                await login.latest.close()


def _metadata(headers: Mapping[str, str]) -> Metadata:
    pairs = ((name.lower(), value) for name, value in headers.items())
    return tuple((name, value) for name, value in pairs if _METADATA.fullmatch(name) and value.isprintable())


async def _is_same_user(session: aws.Session, claim: Claim) -> bool:
    """Each process gets temporary keys of its own for one role, so those cannot be compared."""
    if session.anonymous:
        return False
    keys = await session.current_keys()
    return keys.access_key == claim.access_key or (claim.temporary and bool(keys.token))
