"""Listing, for every front end: by any spelling of a URL, within the access rules, and with an end.

A listing whose prefix covers a locked file is answered from the lock alone, so that no glob finds another corpus.
"""

import base64
import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import xxhash

from rangefetch import schemes, urls
from rangefetch.clock import Clock
from rangefetch.engine.locked import file_of
from rangefetch.engine.reads import Reads
from rangefetch.engine.sweeps import Sweeps, listed_id
from rangefetch.engine.versions import Versions
from rangefetch.errors import SHOWN_PATH, Denied, Error, Invalid, Unavailable, printable
from rangefetch.forbidden import Forbidden
from rangefetch.origin.backend import ListedObject, ListPage, ListQuery
from rangefetch.origin.backends import Backends
from rangefetch.origin.resolver import TargetResolver
from rangefetch.origin.stores.trees import Entries, page_of
from rangefetch.origin.target import Replica, Target
from rangefetch.origin.version import Version
from rangefetch.server.access import Access
from rangefetch.server.call import Call
from rangefetch.server.data import etag_of
from rangefetch.server.replies import Refusal
from rangefetch.shards.siblings import Siblings

log = logging.getLogger(__name__)

MAX_KEYS = 1000

_TOKEN = re.compile(r"([0-9]{1,12})\.([0-9a-f]{16})\.((?:[\w-]{4})*(?:[\w-]{2}==|[\w-]{3}=)?)", re.ASCII)


class NotListable(Refusal):
    def __init__(self, message: str) -> None:
        super().__init__(message, 501)


class Entry(NamedTuple):
    key: str
    size: int
    modified: float
    etag: str
    """The ETag that a GET will have, since s3fs sends a listing's ETag back in If-Match."""
    identity: str = ""
    encoding: str = ""


class Page(NamedTuple):
    objects: Sequence[Entry] = ()
    folders: Sequence[str] = ()
    token: str | None = None
    left_out: Sequence[tuple[str, str]] = ()
    """The keys that cannot be read, each with the reason."""


class Position(NamedTuple):
    """A store's token, with enough of the earlier ones to notice a cycle of any length (Brent's method)."""

    token: str = ""
    pages: int = 0
    earlier: str = ""
    """A digest of the token at the latest page whose number was a power of two."""

    @classmethod
    def parse(cls, text: str) -> "Position":
        if match := _TOKEN.fullmatch(text):
            return cls(base64.urlsafe_b64decode(match[3]).decode(errors="replace"), int(match[1]), match[2])
        return cls(text)

    def then(self, token: str) -> "Position | None":
        """None if the store is repeating itself."""
        digest, pages = xxhash.xxh3_64_hexdigest(token.encode(errors="replace")), self.pages + 1
        if token == self.token or digest == self.earlier:
            return None
        return Position(token, pages, self.earlier if pages & self.pages else digest)

    def __str__(self) -> str:
        return f"{self.pages}.{self.earlier}.{base64.urlsafe_b64encode(self.token.encode(errors='replace')).decode()}"


@dataclass
class Listings:
    _reads: Reads
    _versions: Versions
    _resolver: TargetResolver
    _backends: Backends
    _access: Access
    _siblings: Siblings
    _sweeps: Sweeps
    _clock: Clock

    def url_of(self, root: str, key: str) -> str:
        return root + (key if schemes.of(root).literal else urls.encode(key))

    def _resolve(self, root: str, key: str) -> Target:
        return self._resolver.resolve(urls.normalize(self.url_of(root, key)))

    async def page(self, call: Call, root: str, query: ListQuery) -> Page:
        """`root` is a URL that ends with a slash. Keys, in the query and the page, are literal and relative to it.

        A page is empty only if it is the last.
        """
        folder = query.prefix[: query.prefix.rfind("/") + 1]
        target = self._resolve(root, folder)
        if target.url.endswith("://") or not self._resolver.can_list(target.url):
            why = "name a bucket" if target.url.endswith("://") else "web servers have no listings. Name the files"
            raise NotListable(f"{urls.redact(self.url_of(root, query.prefix))} cannot be listed: {why}.")
        # A prefix may be that of a source or of --allow, less its slash.
        inner = target if folder == query.prefix else self._resolve(root, f"{query.prefix}/")
        reader = call.reader(self._access.privilege(call.listener, inner))
        self._siblings.require(target.key)  # Readers that list a folder at once share its owner's calls.
        replica, backend = replace(target.replicas[0], site=inner.replicas[0].site), self._backends.of(target.url)
        after, position = "" if query.token else query.start_after, Position.parse(query.token)
        if after > folder and not after.startswith(folder):
            return Page()
        asked = query._replace(
            prefix=query.prefix[len(folder) :],
            most=max(query.most, 1),
            start_after=after[len(folder) :] if after > folder else "",
        )

        async def ask_store(query: ListQuery) -> ListPage:
            return await self._reads.call(replica, reader, f"listing {target}", partial(backend.list, query=query))

        locked = locked_listing(self._resolver, (replica, *target.replicas[1:]), asked.prefix)
        run, name = call.listener.run, target.unsigned_url + asked.prefix
        folders = run.listings.get(name) if run and run.listings is not None else [] if locked else None
        if folders is not None and not reader.privileged:  # The lock may name the files of a private repository.
            await ask_store(ListQuery("", 1, "/"))
        left_out: list[tuple[str, str]] = []
        while True:
            asked, asked_at = asked._replace(token=position.token), self._clock.wall()
            found = await ask_store(asked) if folders is None else _from_lock(locked, folders, asked)
            if run and run.versions.writes_lock:
                run.versions.record("listed", [name, found.folders, list(self._to_lock(root, folder, found))])
            listed: list[tuple[Target, ListedObject]] = []
            page = await self._visible(call, root, folder, found, after, listed) if query.most else Page()
            if folders is None and backend.lists_current_versions(target.url):
                await self._sweeps.confirm(listed, asked_at)
            left_out += page.left_out
            page = page._replace(left_out=left_out)
            if not (found.token and query.most):
                return page
            if (following := position.then(found.token)) is None:
                raise Unavailable(
                    f"listing {target}: the store repeats its continuation token, so the listing has no end."
                )
            if page.objects or page.folders:
                return page._replace(token=str(following))
            position = following

    def _to_lock(self, root: str, folder: str, found: ListPage) -> Iterator[object]:
        for item in found.objects:
            with contextlib.suppress(Denied, Invalid):
                target = self._resolve(root, folder + item.key)
                yield (target.locked or file_of(target, Version(item.size, {"": item.validator}))).to_json()

    async def _visible(
        self, call: Call, root: str, folder: str, found: ListPage, after: str, listed: list[tuple[Target, ListedObject]]
    ) -> Page:
        """The objects of the page are also added to `listed`."""
        left_out: list[tuple[str, str]] = []

        def allowed(key: str, why_not: str = "") -> Target | None:
            """What the access rules hide is not mentioned."""
            if key <= after:
                return None
            try:
                self._access.privilege(call.listener, target := self._resolve(root, key))
            except (Denied, Invalid) as error:
                if isinstance(error, Forbidden) and error.rule != "source":
                    return None
                why_not = why_not or "its name cannot be a part of a URL"
            if not why_not:
                return target
            left_out.append((printable(key, SHOWN_PATH), why_not))
            log.warning("%s%s is left out of a listing: %s", root, *left_out[-1], extra={"event": "not_listed"})
            return None

        listed += [(target, item) for item in found.objects if (target := allowed(folder + item.key, item.left_out))]
        objects = [await self._as_served(call, folder, item, target) for target, item in listed]
        return Page(objects, [folder + name for name in found.folders if allowed(folder + name)], None, left_out)

    async def _as_served(self, call: Call, folder: str, item: ListedObject, target: Target) -> Entry:
        """Readers send a listing's labels back, so a fixed object is listed at the version that they get."""
        entry, run = _entry(folder, item, target), call.listener.run
        kept = run.versions.version_of(target.key) if run else ""
        is_current = kept == entry.etag
        entry = entry._replace(etag=item.validator.etag) if call.as_the_store and item.validator.etag else entry
        is_fixed = kept or self._versions.is_fixed(target)
        if is_current or not (is_fixed or self._versions.may_be_pinned_elsewhere(target)):
            return entry
        with contextlib.suppress(Error):  # Its readers will be told.
            handle = await self._versions.stored(target)
            if kept and not (handle and handle.is_called(kept)):
                handle = await self._versions.replaced(target, kept)
            if handle is not None and (is_fixed or handle.state.fixed):
                version = handle.version
                return entry._replace(
                    size=version.size,
                    etag=etag_of(handle, call.as_the_store),
                    identity=version.identity,
                    encoding=version.encoding,
                )
        return entry._replace(size=locked.size, identity=locked.identity) if (locked := target.locked) else entry


def locked_listing(resolver: TargetResolver, folder: tuple[Replica, ...], prefix: str = "") -> Entries:
    """All the locked files below a folder, or none unless a key of theirs begins with `prefix`."""
    files: Entries = resolver.lock_index.listing(folder) if resolver.lock_index else ()
    return files if page_of(files, ListQuery(prefix, 1)).objects else ()


def _from_lock(files: Entries, folders: list[str], query: ListQuery) -> ListPage:
    """The `folders` are those that a run found, whether or not it looked into them."""
    page, after = page_of(files, query), query.token or query.start_after
    more = (name for name in folders if query.delimiter and after < name <= (page.token or name))
    return ListPage(page.objects, sorted({*page.folders, *more}), page.token)


def _entry(folder: str, item: ListedObject, target: Target) -> Entry:
    etag = listed_id(target, item)
    return Entry(folder + item.key, item.size, item.modified, etag, item.validator.identity, item.encoding)
