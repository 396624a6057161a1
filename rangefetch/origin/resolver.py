"""From a URL to the object that it names, by way of the sources and each store's own spellings."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace

from rangefetch import schemes, urls
from rangefetch.errors import Denied, Invalid
from rangefetch.origin.backends import Backends
from rangefetch.origin.target import Replica, Target
from rangefetch.sources import Site, Source

_NO_SITE = Site()


class TargetResolver:
    def __init__(self, sources: Iterable[Source], backends: Backends, own: tuple[str, ...] = ()) -> None:
        """`own` has the daemon's own addresses, each with its slash."""
        self._backends = backends
        self._own = own
        self._named = {
            source.name: replace(source, sites=tuple(replace(s, prefix=self.expand(s.prefix)) for s in source.sites))
            for source in sources
        }
        self._longest_first = sorted(self._named.values(), key=lambda source: -len(source.sites[0].prefix))

    def is_source(self, name: str) -> bool:
        return name in self._named

    def expand(self, url: str) -> str:
        return self._backends.of(url).expand(url) if schemes.of(url).name else url

    def resolve(self, url: str, endpoint: str | None = None) -> Target:
        """`url` is normalized. `endpoint` is the one that a child daemon has for the URL's store."""
        while url.startswith(self._own):  # A list or a config may hold the address that a loader was given.
            url = urls.from_route(urls.split(url)[2])
        url = self.expand(url)
        source, url = (None, url) if endpoint and schemes.of(url).name else self._by_name(url)
        backend = self._backends.of(url)
        if source is None:
            fitting = (s for s in self._longest_first if urls.is_under(url, s.sites[0].prefix))
            source = next((s for s in fitting if endpoint in (None, backend.endpoint(s.sites[0]))), None)
        site = source.sites[0] if source else _NO_SITE
        if endpoint not in (None, backend.endpoint(site)):
            raise Denied(f"{urls.redact(url)}: the parent has no source with the same S3 endpoint")
        replicas = [Replica(url, site)]
        for mirror in source.sites[1:] if source else ():
            rest = _convert(url[len(site.prefix) :], site.prefix, mirror.prefix)
            replicas.append(Replica(mirror.prefix + rest, mirror, urls.redact(mirror.prefix) + (mirror.endpoint or "")))
        key = hashlib.blake2b(f"{backend.scope(site)} {url}".encode(), digest_size=12).hexdigest()
        return Target(key, tuple(replicas), source)

    def _by_name(self, url: str) -> tuple[Source | None, str]:
        name, _, rest = url.partition("://")
        if name == "s3":  # S3 clients reach a source by using its name as the bucket.
            name, _, rest = rest.partition("/")
            if name not in self._named or urls.is_under(url, self._named[name].sites[0].prefix):
                return None, url
        elif name not in self._named:
            if name in schemes.SCHEMES:
                return None, url
            raise Invalid(
                f"there is no source called '{name}'. Add it with --source {name}=URL, or use an "
                f"{schemes.in_words()} URL."
            )
        source = self._named[name]
        prefix = source.sites[0].prefix
        url = prefix + _convert(rest, url, prefix)
        if not urls.is_under(url, prefix):
            raise Denied(f"{urls.redact(url)}: '..' may not climb out of the source '{name}'")
        return source, url


def _convert(path: str, old: str, new: str) -> str:
    """A path from under the prefix `old`, as it is spelt under `new`: literal or percent-encoded."""
    if (literal := schemes.of(new).literal) == schemes.of(old).literal:
        return path
    return urls.decode(path.partition("?")[0]) if literal else urls.encode(path)
