"""Google Cloud Storage, through its JSON API. google-auth finds and renews the credentials."""

import json
import math
from collections.abc import Mapping
from datetime import UTC
from functools import partial
from urllib.parse import quote

from rangefetch.errors import Denied, printable
from rangefetch.origin.backend import ListedObject, ListPage, ListQuery, Request
from rangefetch.origin.faults import AT_ONCE, Fault
from rangefetch.origin.http.backend import BackendSetup
from rangefetch.origin.http.redirects import Label, Prepared
from rangefetch.origin.stores.buckets import BucketBackend, Fetch, Grant, anonymous, grant_login, install_line, iso_time
from rangefetch.origin.version import Validator
from rangefetch.sources import Site, web_base

_SCOPES = "https://www.googleapis.com/auth/devstorage."
_FIELDS = "items(name,size,updated,generation,contentEncoding),prefixes,nextPageToken"


class GcsBackend(BucketBackend):
    identity_header = "x-goog-generation"

    def __init__(self, setup: BackendSetup) -> None:
        super().__init__(setup)
        self._login = grant_login(partial(self._log_in, "read_only"), self._clock)
        self._login_to_write = grant_login(partial(self._log_in, "full_control"), self._clock)

    @property
    def address(self) -> str:
        universe = self._environ.get("GOOGLE_CLOUD_UNIVERSE_DOMAIN") or "googleapis.com"
        return self.endpoint(Site()) or f"https://storage.{universe}"

    async def headers_to_write(self) -> Mapping[str, str]:
        """With the scope that Google's own clients ask for. Only a run's requests that are passed on get them."""
        return (await self._login_to_write.get()).headers

    def endpoint(self, site: Site) -> str:
        """Empty for Google's own."""
        if site.endpoint or (host := self._environ.get("STORAGE_EMULATOR_HOST", "")) in ("", "default"):
            return site.endpoint or ""
        return web_base(host if "://" in host else f"http://{host}")

    def scope(self, site: Site) -> str:
        return self.endpoint(site)

    def label(self, headers: Mapping[str, str], earlier: Label) -> Label:
        return Label(generation := headers.get(self.identity_header, ""), printable(generation))

    async def prepare(self, request: Request, query: str) -> Prepared:
        site, (bucket, key) = request.replica.site, self.split(request.replica.url)
        base, objects = site.endpoint or self.address, f"storage/v1/b/{quote(bucket)}/o"
        url = f"{base}/{objects}?{query}" if query else f"{base}/download/{objects}/{quote(key, safe='')}?alt=media"
        if revision := request.replica.revision:
            url += f"&generation={quote(revision, safe='')}"

        def address(grant: Grant) -> str:
            return f"{url}&userProject={quote(grant.project)}" if site.requester_pays and grant.project else url

        prepared = await self.granted(site, self._login, address)
        if not query:  # Otherwise it unpacks an object that is stored as gzip, and ignores Range.
            prepared.headers["Accept-Encoding"] = "gzip"
        return prepared

    def _log_in(self, scope: str) -> tuple[Grant, float]:
        named = self._environ.get("GOOGLE_APPLICATION_CREDENTIALS")
        if not named and self.endpoint(Site()):
            return anonymous("STORAGE_EMULATOR_HOST is set and GOOGLE_APPLICATION_CREDENTIALS is not"), math.inf
        try:
            import google.auth
            from google.auth import exceptions
            from google.auth.transport.requests import Request as Transport
        except ImportError:
            return anonymous(install_line("gcs")), math.inf
        headers: dict[str, str] = {}
        try:
            credentials, project = google.auth.default([_SCOPES + scope])
            credentials.refresh(Transport())
            credentials.apply(headers)
        except Exception as error:
            if isinstance(error, exceptions.DefaultCredentialsError) and not named:
                return anonymous("no Google credentials were found"), math.inf
            if isinstance(error, exceptions.TransportError) or getattr(error, "retryable", False):
                raise Fault("credentials", f"cannot get Google credentials ({type(error).__name__})") from None
            advice = printable(str(error.args[0] if error.args else type(error).__name__), 500)
            raise Fault("credentials", f"cannot log in to Google Cloud: {advice}", AT_ONCE, Denied) from None
        expiry = credentials.expiry.replace(tzinfo=UTC).timestamp() if credentials.expiry else math.inf
        return Grant(headers, project=credentials.quota_project_id or project or ""), expiry - self._clock.wall()

    async def list_bucket(self, request: Request, query: ListQuery, fetch: Fetch) -> ListPage:
        parameters = {
            "prefix": query.prefix,
            "maxResults": str(query.most),
            "delimiter": query.delimiter,
            "pageToken": query.token,
            "startOffset": query.start_after,
            "fields": _FIELDS,
        }
        page = json.loads(await fetch(parameters))
        if "error" in page:
            raise ValueError
        items = [
            ListedObject(
                item["name"],
                int(item["size"]),
                iso_time(item.get("updated")),
                Validator.of({}, str(item.get("generation", ""))),
                str(item.get("contentEncoding", "")),
            )
            for item in page.get("items", ())
        ]
        return ListPage(items, page.get("prefixes", ()), page.get("nextPageToken"))

    async def close(self) -> None:
        self._login.close()
        self._login_to_write.close()
