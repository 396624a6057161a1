"""From a URL to the object that it names, by way of the sources and each store's own spellings."""

import contextlib
import hashlib
import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from rangefetch import schemes, urls
from rangefetch.errors import Error, Invalid
from rangefetch.forbidden import Forbidden
from rangefetch.origin.backends import Backends
from rangefetch.origin.lock_index import LockIndex, by_folder
from rangefetch.origin.target import Replica, Target, without_signature
from rangefetch.protocol import runs
from rangefetch.protocol.lock import LockedFile
from rangefetch.sources import Site, Source
from rangefetch.tasks import in_turns

_NO_SITE = Site()
# A config that a trainer saved has the address of a run that may have ended.
_OF_A_RUN = re.compile(rf"http://127\.0\.0\.1:(?:{'|'.join(map(str, runs.PORTS))})/(?:{'|'.join(schemes.PUBLIC)})/")


class TargetResolver:
    def __init__(
        self, sources: Iterable[Source], backends: Backends, own: tuple[str, ...] = (), lock: Sequence[LockedFile] = ()
    ) -> None:
        """`own` has the daemon's own addresses, each with its slash."""
        self._backends = backends
        self._own = own
        self.lock = lock
        self.lock_index: LockIndex | None = None
        self._locked = by_folder(lock)
        self._prepared: tuple[tuple[Source, ...], LockIndex] | None = None
        self.generation = 0
        self._former_keys: Container[str] = ()
        self._is_pinned: Callable[[str], bool] = bool
        self.from_route = lru_cache(maxsize=2048)(self._from_route)
        self.configure(sources)

    async def prepare(self, sources: Iterable[Source]) -> "TargetResolver":
        """Index the lock for other sources while reads go on, so that `configure` with them takes no time.

        It raises what that would. The result resolves by those sources, with no lock.
        """
        trial = TargetResolver(sources := tuple(sources), self._backends, self._own)
        if self._locked and sources != self._given:
            await in_turns(trial._build(index := LockIndex(self._locked, self._backends)))
            self._prepared = sources, index
        return trial

    def _build(self, index: LockIndex) -> Iterator[None]:
        try:
            yield from index.build(self.resolve)
        except Error as error:
            raise Invalid(f"--locked: {error}") from None

    def configure(self, sources: Iterable[Source]) -> None:
        sources, prepared, self._prepared = tuple(sources), self._prepared, None
        self._given: tuple[Source, ...] = sources
        self.generation += 1
        self.from_route.cache_clear()
        self.sources = {
            source.name: replace(source, sites=tuple(replace(s, prefix=self.expand(s.prefix)) for s in source.sites))
            for source in sources
        }
        by_prefix = [source for source in self.sources.values() if not source.sites[0].alias]
        self._longest_first = sorted(by_prefix, key=lambda source: -len(source.sites[0].prefix))
        self.lock_index = None
        if prepared is not None and prepared[0] == sources:
            self.lock_index = prepared[1]
        elif self._locked:
            list(self._build(index := LockIndex(self._locked, self._backends)))
            self.lock_index = index

    def add_own_address(self, prefix: str) -> Callable[[], None]:
        """Call the result to end it."""

        def change(own: tuple[str, ...]) -> None:
            self._own = own
            self.from_route.cache_clear()

        change((*self._own, prefix))
        return lambda: change(tuple(one for one in self._own if one != prefix))

    def expand(self, url: str) -> str:
        """The one spelling of a URL or prefix in a built-in scheme."""
        scheme = schemes.of(url)
        url = f"{scheme.route or scheme.name}://{url.partition('://')[2]}"
        return self._backends.of(url).expand(url)

    def url_of(self, route: str) -> str:
        """A store's key has no query, so there the query is the request's own."""
        name = (route := urls.split_secret(route)[1])[1:].partition("/")[0]
        return urls.from_route(route.partition("?")[0] if self.is_literal(name) else route)

    def _from_route(self, route: str) -> Target:
        return self.resolve(self.url_of(route))

    def is_literal(self, name: str) -> bool:
        """Whether `name` is a source in which `?` and `#` can only be parts of a name."""
        return name in self.sources and schemes.of(self.sources[name].sites[0].prefix).literal

    def resolve(self, url: str, endpoint: str | None = None, *, by_name: bool = True) -> Target:
        """`url` is normalized. A child daemon gives the `endpoint` that it has for the URL's store.

        Without `by_name`, the URL's scheme and bucket are meant as they are, even if a source has the same name.
        """
        # A list or a config may hold the address that a loader was given.
        while url.startswith(self._own) or _OF_A_RUN.match(url):
            url = self.url_of(urls.split(url)[2])
        source, url = self._by_name(url) if by_name else (None, url)
        if source is None:
            _require_public(url)
            url = self.expand(url)
        backend = self._backends.of(url)
        if source is None:
            fitting = (s for s in self._longest_first if urls.is_under(url, s.sites[0].prefix))
            source = next((s for s in fitting if endpoint in (None, backend.endpoint(s.sites[0]))), None)
        site = source.sites[0] if source else _NO_SITE
        if endpoint not in (None, backend.endpoint(site)):
            raise Forbidden(f"{urls.redact(url)}: the parent does not have the same endpoint for it", "source")
        return self._target(url, source)

    def latest(self, target: Target) -> Target:
        """The same object with its source's present credentials and mirrors, for work that began before a reload."""
        if target.generation != self.generation and not target.replicas[0].revision:
            with contextlib.suppress(Error):
                source = self.sources.get(target.source.name) if target.source else None
                fits = source is not None and urls.is_under(target.url, source.sites[0].prefix)
                found = self._target(target.url, source) if fits else self.resolve(target.public_url, by_name=False)
                if (found.key, found.immutable) == (target.key, target.immutable):
                    return found
        return target

    def _target(self, url: str, source: Source | None) -> Target:
        backend, site = self._backends.of(url), source.sites[0] if source else _NO_SITE
        plain = without_signature(url) if site.ignore_query else url
        replicas = [Replica(url, site)]
        chooses_a_version = site.ignore_query and "?" in plain  # A mirror has other names for its versions.
        for mirror in source.sites[1:] if source and not chooses_a_version else ():
            rest = _convert(plain[len(site.prefix) :], site.prefix, mirror.prefix)
            replicas.append(Replica(mirror.prefix + rest, mirror, str(mirror)))
        # Other URLs reach the same buckets with other credentials, so such a source has cache keys of its own.
        alias = site.alias if site.prefix.endswith("://") else ""
        key = key_of(backend.scope(site) + alias, plain)
        if self._former_keys and (former := key_of(backend.former_scope(site) + alias, plain)) in self._former_keys:
            key = key if self._is_pinned(key) else former
        endpoint, has_digests = backend.endpoint(site), backend.has_digests(url)
        locked = self.lock_index.find(replicas, endpoint) if self.lock_index else None
        return Target(key, tuple(replicas), source, endpoint, self.generation, locked, has_digests)

    def use_former_keys(self, keys: Container[str], is_pinned: Callable[[str], bool]) -> None:
        """An object that a pin holds under its former key keeps that key, unless a pin has its usual one too."""
        self._former_keys, self._is_pinned = keys, is_pinned
        self.from_route.cache_clear()

    def can_list(self, url: str) -> bool:
        """`url` is a target's."""
        return self._backends.of(url).can_list(url)

    def has_buckets(self, name: str) -> bool:
        """Whether a bucket follows this first step of a route."""
        if source := self.sources.get(name):
            return source.sites[0].prefix.endswith("://")
        return name in schemes.SCHEMES and schemes.of(name).buckets

    def _by_name(self, url: str) -> tuple[Source | None, str]:
        name, _, rest = url.partition("://")
        given = url
        if name == "s3":  # S3 clients reach a source by using its name as the bucket.
            name, _, rest = rest.partition("/")
            source = self.sources.get(name)
            if source is None or (not source.sites[0].alias and urls.is_under(url, source.sites[0].prefix)):
                return None, url
        elif source := self.sources.get(name):
            rest, url = urls.source_path(url, self.is_literal(name)), ""
        else:
            return None, url
        prefix = source.sites[0].prefix
        url = prefix + _convert(rest, url, prefix)
        if not urls.is_under(url, prefix):
            raise Forbidden(f"{urls.redact(given)}: '..' may not climb out of the source '{name}'", "source")
        return source, self.expand(urls.normalize(url)) if prefix.endswith("://") and url != prefix else url


def key_of(scope: str, url: str) -> str:
    return hashlib.blake2b(f"{scope} {url}".encode(), digest_size=12).hexdigest()


def _require_public(url: str) -> None:
    name = url.partition("://")[0]
    if name == "file":
        raise Forbidden(
            f"{urls.redact(url)}: a folder is read only through a source. Add --source NAME=file:///FOLDER.", "source"
        )
    if name not in schemes.PUBLIC:
        raise Invalid(
            f"there is no source called '{name}'. Add it with --source {name}=URL, or use an {schemes.in_words()} URL."
        )


def _convert(path: str, old: str, new: str) -> str:
    """A path from under the prefix `old`, as it is spelt under `new`: literal or percent-encoded."""
    if (literal := schemes.of(new).literal) == schemes.of(old).literal:
        return path
    return urls.decode(path.partition("?")[0]) if literal else urls.encode(path)
