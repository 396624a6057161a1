"""Sources: named URL prefixes with their mirrors, headers and S3 settings."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from rangefetch import schemes, urls
from rangefetch.errors import Invalid, printable

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_OUR_HEADERS = {"range", "accept-encoding", "content-length", "transfer-encoding", "connection"}
_SITE_KEYS: dict[str, type] = {
    "url": str,
    "headers": dict,
    "endpoint": str,
    "profile": str,
    "region": str,
    "anonymous": bool,
}
_SOURCE_KEYS = _SITE_KEYS | {"mirrors": list, "immutable": bool}
_TYPE_NAMES = {str: "text", dict: "a table", list: "a list", bool: "true or false"}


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

    @property
    def has_credentials(self) -> bool:
        return bool(self.userinfo or self.query or self.headers)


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
        twin = seen.setdefault((site.prefix, site.endpoint), source)
        if twin.sites[0] != site or twin.immutable != source.immutable:
            raise Invalid(f"the sources '{twin.name}' and '{name}' have the same URL but different settings")
        sources.append(source)
    return tuple(sources)


def _source(name: str, table: Any) -> Source:
    if not urls.NAME.fullmatch(name) or name.lower() in urls.RESERVED:
        raise Invalid(f"a name is made of letters, digits and ._-, and is none of {', '.join(urls.RESERVED)}")
    table = _checked(table, _SOURCE_KEYS)
    own = _site(table)
    sites = [own]
    for mirror in table.get("mirrors", ()):
        site = _site(_checked(mirror, _SITE_KEYS))
        if isinstance(mirror, str) and not schemes.of(site.prefix).anonymous:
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


def _site(table: Mapping[str, Any]) -> Site:
    url = urls.normalize(table["url"].strip())
    scheme, authority, path = urls.split(url)
    userinfo = query = ""
    if scheme in urls.WEB:
        userinfo = authority.rpartition("@")[0]
        path, _, query = path.partition("?")
        url = urls.origin_of(url) + path
    elif scheme not in schemes.SCHEMES:
        raise Invalid(f"'{urls.redact(url)}' is not an {schemes.in_words()} URL")
    headers = table.get("headers", {})
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name) or name.lower() in _OUR_HEADERS:
            raise Invalid(f"the header '{printable(name.partition(':')[0])}' cannot be set")
        if not isinstance(value, str) or not value.strip().isprintable():
            raise Invalid(f"the header {name} must be one line of text")
    endpoint = table.get("endpoint")
    return Site(
        prefix=url if url.endswith("/") else url + "/",
        userinfo=userinfo,
        query=query,
        headers=tuple((name, value.strip()) for name, value in headers.items()),
        endpoint=web_base(endpoint) if endpoint else None,
        profile=table.get("profile"),
        region=table.get("region"),
        anonymous=table.get("anonymous", False),
    )


def web_base(text: str) -> str:
    """The address of a server, with no slash at its end."""
    url = urls.normalize(text)
    if urls.split(url)[0] not in urls.WEB or "?" in url:
        raise Invalid(f"'{urls.redact(url)}' is not the http or https address of a server")
    return url.rstrip("/")
