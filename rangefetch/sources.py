"""Sources: named URL prefixes with their mirrors and the settings of their stores."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote

from rangefetch import schemes, urls
from rangefetch.errors import Invalid, printable

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_OUR_HEADERS = {"range", "accept-encoding", "content-length", "transfer-encoding", "connection"}
_SITE_KEYS: dict[str, type] = {
    **dict.fromkeys(("url", "endpoint", "profile", "region", "addressing_style"), str),
    **dict.fromkeys(("anonymous", "requester_pays", "ignore_query", "stored_bytes"), bool),
    **dict.fromkeys(("headers", "options"), dict),
}
_SOURCE_KEYS = _SITE_KEYS | {"mirrors": list, "immutable": bool}
_TYPE_NAMES = {str: "text", dict: "a table", list: "a list", bool: "true or false"}
_ADDRESSING_STYLES = ("auto", "path", "virtual")


@dataclass(frozen=True)
class Site:
    """One place that holds a source's objects. Its userinfo and query are credentials, not identity."""

    prefix: str = ""
    userinfo: str = ""
    query: str = ""
    headers: tuple[tuple[str, str], ...] = ()
    endpoint: str | None = None
    profile: str | None = None
    region: str | None = None
    anonymous: bool = False
    addressing_style: str | None = None
    requester_pays: bool = False
    ignore_query: bool = False
    stored_bytes: bool = False
    root: str = field(default="", repr=False)
    """The folder or the fsspec URL that its prefix stands for."""
    options: str = field(default="{}", repr=False)
    """For fsspec, as JSON."""
    alias: str = ""
    """NAME://, if its objects can be named in no other way."""

    @property
    def has_credentials(self) -> bool:
        return bool(self.userinfo or self.query or self.headers)

    def __str__(self) -> str:
        return urls.redact(self.root or self.prefix) + (self.endpoint or "")


@dataclass(frozen=True)
class Source:
    name: str
    sites: tuple[Site, ...]
    """The source's own URL, then its mirrors."""
    immutable: bool = False


def from_flags(texts: Iterable[str]) -> dict[str, dict[str, Any]]:
    """`NAME=URL` pairs as the tables of a config file. A name that comes again adds a mirror."""
    tables: dict[str, dict[str, Any]] = {}
    for text in texts:
        name, found, url = (part.strip() for part in text.partition("="))
        if not found or "://" in name:
            raise Invalid(f"the source '{urls.redact(text)}' is not of the form NAME=URL")
        if name in tables:
            tables[name].setdefault("mirrors", []).append(url)
        else:
            tables[name] = {"url": url}
    return tables


def from_tables(tables: Mapping[str, Any]) -> tuple[Source, ...]:
    sources = []
    seen: dict[tuple[str, str | None], Source] = {}
    for name, table in tables.items():
        try:
            source = _source(name, table)
        except Invalid as error:
            raise Invalid(f"source '{printable(name)}': {error}") from None
        site = source.sites[0]
        twin = seen.setdefault((site.alias or site.prefix, site.endpoint), source)
        if twin.sites[0] != site or twin.immutable != source.immutable:
            raise Invalid(f"the sources '{twin.name}' and '{name}' have the same URL but different settings")
        sources.append(source)
    return tuple(sources)


def _source(name: str, table: Any) -> Source:
    if not urls.NAME.fullmatch(name) or name.lower() in urls.RESERVED:
        raise Invalid(f"a name is made of letters, digits and ._-, and is none of {', '.join(urls.RESERVED)}")
    table = _checked(table, _SOURCE_KEYS)
    own = _site(name, table)
    sites = [replace(own, alias=f"{name}://") if own.root or own.prefix.endswith("://") else own]
    for mirror in table.get("mirrors", ()):
        site = _site(name, _checked(mirror, _SITE_KEYS))
        scheme = schemes.of(site.prefix)
        if isinstance(mirror, str) and scheme.buckets and scheme.backend == schemes.of(own.prefix).backend:
            site = replace(own, prefix=site.prefix, headers=(), region=None)
        elif isinstance(mirror, str) and scheme.name == "s3":
            site = replace(site, endpoint=own.endpoint, profile=own.profile, anonymous=own.anonymous)
        elif isinstance(mirror, str) and urls.origin_of(site.prefix) == urls.origin_of(own.prefix):
            site = replace(site, headers=own.headers)
        sites.append(site)
    return Source(name, tuple(sites), table.get("immutable", False))


def _checked(table: Any, keys: Mapping[str, type]) -> dict[str, Any]:
    if isinstance(table, str):
        return {"url": table}
    if not isinstance(table, dict):
        raise Invalid("expected a URL or a table")
    table = {key.strip().lower(): value for key, value in table.items()}
    for key, value in table.items():
        if key not in keys:
            raise Invalid(f"'{printable(key)}' is not one of its settings: {', '.join(keys)}")
        if not isinstance(value, keys[key]):
            raise Invalid(f"{key} must be {_TYPE_NAMES[keys[key]]}")
    if "url" not in table:
        raise Invalid("it has no url")
    return dict(table)


def _site(name: str, table: Mapping[str, Any]) -> Site:
    site = _place(name, table["url"].strip())
    for key in _SITE_KEYS.keys() & table.keys() - {"url"}:
        if key not in schemes.of(site.prefix).settings:
            raise Invalid(f"{key} does not apply to {urls.redact(table['url'])}")
    style, endpoint = table.get("addressing_style"), table.get("endpoint")
    if style is not None and style.lower() not in _ADDRESSING_STYLES:
        raise Invalid(f"addressing_style must be one of {', '.join(_ADDRESSING_STYLES)}")
    if endpoint and not endpoint.strip().lower().startswith(("http://", "https://")):
        raise Invalid("endpoint must begin with https:// or http://")
    plain = ("profile", "region", "anonymous", "requester_pays", "ignore_query", "stored_bytes")
    return replace(
        site,
        headers=_headers(table.get("headers", {})),
        endpoint=web_base(endpoint) if endpoint else None,
        addressing_style=style and style.lower(),
        options=json.dumps(table.get("options", {}), sort_keys=True, default=str),
        **{key: table[key] for key in plain if key in table},
    )


def _place(name: str, text: str) -> Site:
    """What a source's URL alone says."""
    protocol, found, rest = text.partition("://")
    if protocol.lower() in ("file", "local") and found:
        folder = unquote(rest.removeprefix("localhost"))
        if not folder.startswith("/") or "\0" in folder:
            raise Invalid(f"'{urls.redact(text)}' is not of the form file:///FOLDER, with three slashes")
        return Site(f"file://{name}/", root=os.path.normpath(folder))
    if found and protocol.lower() not in (*schemes.PUBLIC, "rangefetch"):
        _require_protocols(text)
        return Site(f"fsspec://{name}/", root=text)
    if found and not rest and schemes.of(protocol).buckets:
        return Site(f"{protocol.lower()}://")
    if text.startswith("/"):
        raise Invalid(f"'{printable(text)}' is not a URL. Write a folder as file://{printable(text)}")
    url = urls.normalize(text)
    scheme, authority, path = urls.split(url)
    if scheme not in schemes.PUBLIC:
        raise Invalid(f"'{urls.redact(url)}' is not an {schemes.in_words()} URL")
    userinfo = query = ""
    if scheme in urls.WEB:
        userinfo = authority.rpartition("@")[0]
        path, _, query = path.partition("?")
        url = urls.origin_of(url) + path
    return Site(url if url.endswith("/") else url + "/", userinfo, query)


def _require_protocols(url: str) -> None:
    import fsspec

    for protocol in filter(urls.NAME.fullmatch, (link.partition("://")[0] for link in url.split("::"))):
        try:
            fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            raise Invalid(f"fsspec cannot load {printable(protocol)}://: {printable(str(error))}") from None
        except ValueError:
            known = f"an {schemes.in_words()} URL, a file:///FOLDER, or in a protocol that fsspec has"
            raise Invalid(f"'{urls.redact(url)}' is not {known}") from None


def _headers(table: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    for name, value in table.items():
        if not _HEADER_NAME.fullmatch(name) or name.lower() in _OUR_HEADERS:
            raise Invalid(f"the header '{printable(name.partition(':')[0])}' cannot be set")
        if not isinstance(value, str) or not value.strip().isprintable():
            raise Invalid(f"the header {name} must be one line of text")
    return tuple((name, value.strip()) for name, value in table.items())


def web_base(text: str) -> str:
    """The address of a server, with no slash at its end."""
    url = urls.normalize(text)
    if urls.split(url)[0] not in urls.WEB or "?" in url:
        raise Invalid(f"'{urls.redact(url)}' is not the http or https address of a server")
    return url.rstrip("/")
