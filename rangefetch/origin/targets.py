"""From a URL to the object that it names, and the places that hold it."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from urllib.parse import quote

from rangefetch import urls
from rangefetch.errors import Denied, Invalid
from rangefetch.sources import Site, Source, web_base

_NO_SITE = Site()
_HUB_PATH = re.compile(r"((?:datasets/|spaces/)?[^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(.*))?")


@dataclass(frozen=True, slots=True)
class Place:
    url: str
    """An http, https or s3 URL."""
    site: Site = _NO_SITE
    name: str = ""
    """Empty for the object's own URL; a mirror's prefix otherwise."""


@dataclass(frozen=True, slots=True)
class Target:
    key: str
    """The object's identity: 96 bits of a cryptographic hash, since other users may choose URLs."""
    places: tuple[Place, ...]
    source: Source | None = None

    @property
    def url(self) -> str:
        return self.places[0].url

    @property
    def immutable(self) -> bool:
        return self.source is not None and self.source.immutable

    def __str__(self) -> str:
        return urls.redact(self.url)


class Targets:
    def __init__(self, sources: Iterable[Source], environ: Mapping[str, str]) -> None:
        self.own: tuple[str, ...] = ()
        """The daemon's own addresses, each with its slash."""
        self.hub = web_base(environ.get("HF_ENDPOINT") or "https://huggingface.co")
        endpoint = environ.get("AWS_ENDPOINT_URL_S3") or environ.get("AWS_ENDPOINT_URL")
        self._endpoint = web_base(endpoint) if endpoint else ""
        self._named = {
            source.name: replace(source, sites=tuple(map(self._expand_site, source.sites))) for source in sources
        }
        self._longest_first = sorted(self._named.values(), key=lambda source: -len(source.sites[0].prefix))

    def is_source(self, name: str) -> bool:
        return name in self._named

    def expand(self, url: str) -> str:
        """An `hf://` URL or prefix as the hub's `resolve` URL; any other as it is."""
        if not url.startswith("hf://"):
            return url
        if url == "hf://":
            return self.hub + "/"
        match = _HUB_PATH.fullmatch(url.removeprefix("hf://").removeprefix("models/"))
        if match is None:
            raise Invalid(f"'{urls.redact(url)}' is not of the form hf://[datasets/]ORG/REPO[@REVISION]/PATH")
        repo, revision, path = match.groups()
        return f"{self.hub}/{quote(repo)}/resolve/{quote(revision or 'main', safe='%')}/{quote(path or '')}"

    def _expand_site(self, site: Site) -> Site:
        return replace(site, prefix=self.expand(site.prefix))

    def endpoint(self, site: Site) -> str:
        """The S3 endpoint that settings or variables give a site; empty if the AWS config decides."""
        return site.endpoint or self._endpoint

    def resolve(self, url: str, endpoint: str | None = None) -> Target:
        """`url` is normalized. `endpoint` is the one that a child daemon means, for an s3 URL."""
        while url.startswith(self.own):  # A loader's address in a list or a config.
            url = urls.from_route(urls.split(url)[2])
        url = self.expand(url)
        source, url = (None, url) if endpoint else self._by_name(url)
        if source is None:
            fitting = (s for s in self._longest_first if urls.is_under(url, s.sites[0].prefix))
            source = next((s for s in fitting if endpoint in (None, self.endpoint(s.sites[0]))), None)
        site = source.sites[0] if source else _NO_SITE
        if endpoint not in (None, self.endpoint(site)):
            raise Denied(f"{urls.redact(url)}: the parent has no source with the same S3 endpoint")
        places = [Place(url, site)]
        for mirror in source.sites[1:] if source else ():
            rest = _convert(url[len(site.prefix) :], site.prefix, mirror.prefix)
            places.append(Place(mirror.prefix + rest, mirror, urls.redact(mirror.prefix) + (mirror.endpoint or "")))
        # The same bucket name at two endpoints is two buckets.
        scope = (self.endpoint(site) or site.profile or "") if url.startswith("s3://") else ""
        return Target(hashlib.blake2b(f"{scope} {url}".encode(), digest_size=12).hexdigest(), tuple(places), source)

    def _by_name(self, url: str) -> tuple[Source | None, str]:
        scheme, _, rest = url.partition("://")
        name = scheme
        if scheme in urls.WEB:
            return None, url
        if scheme == "s3":
            name, _, rest = rest.partition("/")
            if name not in self._named or urls.is_under(url, self._named[name].sites[0].prefix):
                return None, url
        elif name not in self._named:
            raise Invalid(
                f"there is no source called '{name}'. Add it with --source {name}=URL, or use an http, https, "
                "s3 or hf URL."
            )
        source = self._named[name]
        prefix = source.sites[0].prefix
        url = prefix + _convert(rest, url, prefix)
        if not urls.is_under(url, prefix):
            raise Denied(f"{urls.redact(url)}: '..' may not climb out of the source '{name}'")
        return source, url


def _convert(path: str, old: str, new: str) -> str:
    """A path from under the prefix `old`, as it is spelt under `new`: literal for s3, else encoded."""
    if old.startswith("s3://") == new.startswith("s3://"):
        return path
    return urls.decode(path.partition("?")[0]) if new.startswith("s3://") else urls.encode(path)
