"""Azure Blob Storage, with the variables that adlfs reads. Azure's SDK makes the signatures and finds the tokens."""

import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit
from xml.etree import ElementTree

from rangefetch import urls
from rangefetch.errors import Denied, Invalid, NotFound, printable
from rangefetch.origin.backend import ListedObject, ListPage, ListQuery, Reply, Request
from rangefetch.origin.faults import AT_ONCE, Fault
from rangefetch.origin.http.backend import BackendSetup
from rangefetch.origin.http.redirects import Prepared
from rangefetch.origin.http.responses import http_time
from rangefetch.origin.stores.buckets import (
    BucketBackend,
    Fetch,
    Grant,
    anonymous,
    checked_xml,
    grant_login,
    install_line,
)
from rangefetch.origin.target import Replica
from rangefetch.origin.version import Validator
from rangefetch.sources import Site, web_base

_URL = re.compile(
    r"az://([\w$][\w.-]*)(?:@([a-z0-9]+)\.(?:dfs|blob)\.(core\.(?:windows\.net|usgovcloudapi\.net|chinacloudapi\.cn)))?(/.*)?",
    re.DOTALL | re.ASCII,
)
_FOLDER = re.compile("(x-ms-meta-)?hdi_isfolder=true|(x-ms-resource-|Resource)type=directory", re.IGNORECASE)
_VERSION = {"x-ms-version": "2021-08-06"}
_SCOPE = "https://storage.azure.com/.default"
_SIGNED_FOR = 3600.0  # Before and after now, since clocks differ.
_CLOUDS = {  # With the servers that give out their tokens.
    "core.windows.net": "login.microsoftonline.com",
    "core.usgovcloudapi.net": "login.microsoftonline.us",
    "core.chinacloudapi.cn": "login.chinacloudapi.cn",
}


def _cloud_of(endpoint: str) -> str:
    """Empty for an emulator, or a domain of the user's own."""
    return next((suffix for suffix in _CLOUDS if (urlsplit(endpoint).hostname or "").endswith(f".{suffix}")), "")


def _is_folder(labels: Mapping[str, str]) -> bool:
    """By its headers, or its properties and metadata in a listing. Each tool that marks folders has its own case."""
    return any(_FOLDER.fullmatch(f"{name}={value}") for name, value in labels.items())


class Account(NamedTuple):
    name: str = ""
    endpoint: str = ""
    key: str = ""
    signature: str = ""
    anonymous: str = ""
    """Why no other credentials are to be looked for."""


def configured_account(environ: Mapping[str, str]) -> Account:
    name, key, signature, text, unsigned = (
        environ.get(f"AZURE_STORAGE_{variable}", "").strip()
        for variable in ("ACCOUNT_NAME", "ACCOUNT_KEY", "SAS_TOKEN", "CONNECTION_STRING", "ANON")
    )
    if not text:
        why = "" if unsigned.lower() in ("false", "0", "f", "") else "AZURE_STORAGE_ANON is set"
        return Account(name, name and f"https://{name}.blob.core.windows.net", key, signature.lstrip("?"), why)
    fields = {field.strip().lower(): value for field, _, value in (part.partition("=") for part in text.split(";"))}
    if fields.get("usedevelopmentstorage", "").lower() == "true":
        return _development_account(text)
    name, scheme = fields.get("accountname", ""), fields.get("defaultendpointsprotocol", "https")
    usual = name and f"{scheme}://{name}.blob.{fields.get('endpointsuffix', 'core.windows.net')}"
    if not (endpoint := fields.get("blobendpoint", usual)):
        raise Invalid("AZURE_STORAGE_CONNECTION_STRING has neither an AccountName nor a BlobEndpoint")
    signature, why = fields.get("sharedaccesssignature", "").lstrip("?"), "the connection string has no key"
    return Account(name, web_base(endpoint), fields.get("accountkey", ""), signature, why)


def _development_account(text: str) -> Account:
    """Only the SDK has its address and key."""
    try:
        from azure.storage.blob import BlobServiceClient
    except ImportError:
        raise Invalid(f"UseDevelopmentStorage cannot be used, since {install_line('azure')}") from None
    service = BlobServiceClient.from_connection_string(text)
    return Account(service.account_name, web_base(service.url), service.credential.account_key)


class AzureBackend(BucketBackend):
    def __init__(self, setup: BackendSetup) -> None:
        super().__init__(setup)
        self._logins = {own: grant_login(partial(self._log_in, own), self._clock) for own in (True, False)}

    @cached_property
    def _account(self) -> Account:
        return configured_account(self._environ)

    @cached_property
    def _home_cloud(self) -> str:
        """The one whose tokens the SDK finds."""
        authority = self._environ.get("AZURE_AUTHORITY_HOST", "").lower()
        named = next((suffix for suffix, host in _CLOUDS.items() if host in authority), "")
        return named or _cloud_of(self._account.endpoint) or "core.windows.net"

    def expand(self, url: str) -> str:
        """A URL names its account only if that is not the configured one, in the configured cloud."""
        if url == "az://":
            return url
        if (match := _URL.fullmatch(url)) is None:
            forms = "az://CONTAINER/KEY or abfs://CONTAINER@ACCOUNT.dfs.core.windows.net/KEY"
            raise Invalid(f"'{urls.redact(url)}' is not of the form {forms}")
        container, account, suffix, path = match.groups("")
        is_own = account == self._account.name and _cloud_of(self._account.endpoint) in ("", suffix)
        return f"az://{container}{f'@{account}.blob.{suffix}' if account and not is_own else ''}{path}"

    def endpoint(self, site: Site) -> str:
        return site.endpoint or self._account.endpoint

    def required_endpoint(self, replica: Replica) -> str:
        return (replica.site.endpoint or "") if "@" in self.split(replica.url)[0] else self.endpoint(replica.site)

    def scope(self, site: Site) -> str:
        return self.endpoint(site)

    async def read(self, request: Request) -> Reply:
        reply = await super().read(request)
        head = reply.head
        if request.known is None and (head.size == 0 or (head.size, head.status) == (None, 416)):
            reply.body.close()  # It has no bytes.
            if _is_folder(await self._ask_head(request, 0)):  # A 416 has none of a blob's labels.
                raise Fault("not_found", "it is a folder", AT_ONCE, NotFound)
        return reply

    async def prepare(self, request: Request, query: str) -> Prepared:
        site, (bucket, key) = request.replica.site, self.split(request.replica.url)
        container, _, host = bucket.partition("@")
        if not (endpoint := site.endpoint or (f"https://{host}" if host else self._account.endpoint)):
            detail = "it names no account. Set AZURE_STORAGE_ACCOUNT_NAME or AZURE_STORAGE_CONNECTION_STRING"
            raise Fault("credentials", f"{detail} for the daemon", AT_ONCE, Denied)
        # The account's own key and signature are for its own endpoint. Azurite has the account's name in its path.
        account = self._account
        own = account.endpoint == endpoint or bool(account.name and endpoint.endswith(f"/{account.name}"))
        own |= not account.endpoint and _cloud_of(endpoint) in ("", self._home_cloud)
        url = f"{endpoint}/{quote(container)}" + (f"?{query}" if query else f"/{quote(key)}")
        if own or (cloud := _cloud_of(endpoint)) in ("", self._home_cloud):
            prepared = await self.granted(site, self._logins[own], lambda _: url)
        else:  # Another cloud is another operator's, who could use our token.
            why = f"the daemon logs in to another Azure cloud. For this one, set AZURE_AUTHORITY_HOST={_CLOUDS[cloud]}"
            prepared = Prepared(url, dict(site.headers), True, advice={"": anonymous(why).advice})
        return prepared._replace(headers=_VERSION | prepared.headers)

    def _log_in(self, own: bool) -> tuple[Grant, float]:
        account = self._account if own else Account()
        try:
            if account.key:
                return Grant(query=self._sign(account)), _SIGNED_FOR
            if account.signature:
                return Grant(query=account.signature), math.inf
            return (anonymous(account.anonymous), math.inf) if account.anonymous else self._get_token()
        except ImportError:
            return anonymous(install_line("azure")), math.inf

    def _sign(self, account: Account) -> str:
        """A shared access signature that can only read and list. The SDK has no public way to sign one request."""
        from azure.storage.blob import generate_account_sas

        start, expiry = (datetime.fromtimestamp(self._clock.wall() + side, UTC) for side in (-_SIGNED_FOR, _SIGNED_FOR))
        try:
            return str(generate_account_sas(account.name, account.key, "co", "rl", expiry, start))
        except ValueError:
            raise Fault("credentials", "the Azure account key is not valid base64", AT_ONCE, Denied) from None

    def _get_token(self) -> tuple[Grant, float]:
        from azure import identity
        from azure.core import exceptions

        principal = [
            self._environ.get(f"AZURE_STORAGE_{name}", "") for name in ("TENANT_ID", "CLIENT_ID", "CLIENT_SECRET")
        ]
        try:
            credential = (
                identity.ClientSecretCredential(*principal) if principal[1] else identity.DefaultAzureCredential()
            )
            with credential:
                token = credential.get_token(_SCOPE)
        except (exceptions.AzureError, ValueError) as error:
            advice, cause = printable(" ".join(str(error).split()), 600), error.__cause__ or error
            if isinstance(cause, exceptions.ServiceRequestError | exceptions.ServiceResponseError):
                raise Fault("credentials", f"cannot get Azure credentials ({type(cause).__name__})") from None
            if principal[1]:
                raise Fault("credentials", f"cannot log in to Azure: {advice}", AT_ONCE, Denied) from None
            return anonymous(f"no Azure credentials were found: {advice}"), math.inf
        return Grant({"Authorization": f"Bearer {token.token}"}), token.expires_on - self._clock.wall()

    async def list_bucket(self, request: Request, query: ListQuery, fetch: Fetch) -> ListPage:
        parameters = {
            "restype": "container",
            "comp": "list",
            "include": "metadata",
            "prefix": query.prefix,
            "maxresults": str(query.most),
            "delimiter": query.delimiter,
            "marker": query.token,
        }
        root = ElementTree.fromstring(checked_xml(await fetch(parameters), "EnumerationResults"))
        items, folders = [], []
        for entry in root.iterfind("Blobs/*"):
            name = entry.findtext("Name", "")
            name = name if entry.find("Name[@Encoded='true']") is None else unquote(name)
            if entry.tag == "BlobPrefix":
                folders.append(name)
            elif not _is_folder({label.tag: label.text or "" for label in entry.iterfind("*/*")}):
                size, modified = (
                    entry.findtext("Properties/Content-Length", ""),
                    entry.findtext("Properties/Last-Modified", ""),
                )
                validator = Validator.of({"ETag": entry.findtext("Properties/Etag", "")})
                items.append(ListedObject(name, int(size), http_time(modified) or 0.0, validator))
        return ListPage(items, folders, root.findtext("NextMarker"))

    async def close(self) -> None:
        for login in self._logins.values():
            login.close()
