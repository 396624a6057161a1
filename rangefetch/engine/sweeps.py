"""Confirming versions a thousand at a time, by a bucket's listing.

Every listing confirms the cached versions that it shows, whoever asked for it. When many objects of one bucket need a
check, the daemon also lists their folder by itself, a page after every few checks. Readers do not wait for that.
A listing never replaces a version, since it may be older than what the cache knows.
"""

import asyncio
import math
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

from cachetools import LRUCache

from rangefetch import schemes, urls
from rangefetch.cache.record import KEY_LENGTH
from rangefetch.engine import run_versions
from rangefetch.engine.checks import BRIEF_WAIT
from rangefetch.engine.context import EngineContext
from rangefetch.engine.reader import Reader
from rangefetch.engine.reads import Reads
from rangefetch.engine.versions import Versions
from rangefetch.errors import Denied, Error, Invalid
from rangefetch.origin.backend import ListedObject, ListQuery
from rangefetch.origin.resolver import key_of
from rangefetch.origin.target import Target
from rangefetch.origin.version import Version, sample_of
from rangefetch.shards.siblings import together
from rangefetch.stats import ACCOUNT

_PAGE = 1000
_DEADLINE = 30.0
# How many checks pay for a page: the first of a folder, one after a useful page, and one after many useless pages.
_FIRST, _FEWEST, _MOST = 16, 4, 4096
_USEFUL = 16  # S3 charges about twelve reads for a page.


def listed_id(target: Target, item: ListedObject) -> str:
    """The id that a probe would give this version."""
    if target.immutable:
        return target.key + Version(item.size).fingerprint
    version = Version(item.size, {"": item.validator}) if item.size else Version(0, sample=sample_of(b""))
    return target.key + version.fingerprint


@dataclass
class _Sweep:
    folder: str
    """The URL that the checked objects share."""
    token: str = ""
    checks: int = 0
    price: int = _FIRST
    page: asyncio.Task[None] | None = None


class Sweeps:
    def __init__(self, context: EngineContext, versions: Versions, reads: Reads) -> None:
        self._context, self._siblings, self._registry = context, context.siblings, context.origins.registry
        self._versions, self._reads = versions, reads
        self._sweeps = LRUCache[str, _Sweep](256)

    async def confirm(self, listed: Iterable[tuple[Target, ListedObject]], asked_at: float, due: float = 0.0) -> int:
        """A listing that was asked for then has shown these. Counts those that were last confirmed before `due`."""
        by_shard = defaultdict[int, list[str]](list)
        for target, item in listed:
            if item.validator and not target.immutable:
                by_shard[self._siblings.place.owner(target.key)].append(listed_id(target, item))
        calls = (self._siblings.call(shard, Sweeps.confirm_own, ids, asked_at, due) for shard, ids in by_shard.items())
        return sum(await together(calls))

    async def confirm_own(self, version_ids: list[str], asked_at: float, due: float) -> int:
        clock, count = self._context.clock, 0
        run = run_versions.begun_at(account.run) if (account := ACCOUNT.get()) else None
        since = clock.elapsed() - max(clock.wall() - asked_at, 0.0)
        for version_id in version_ids:
            before = math.inf
            if handle := self._versions.known(version_id[:KEY_LENGTH]):
                if not (handle.is_called(version_id) and handle.state.see_listed(since)):
                    continue
                version_id, before = handle.record.version_id, handle.record.checked
                handle.record = replace(handle.record, checked=max(before, asked_at))
            before = min(before, self._context.cache.records.confirm(version_id, asked_at))
            if run is not None and before < math.inf:
                run.note_listed(version_id)
            count += before < due
        return count

    async def before_check(self, target: Target, reader: Reader, due: float) -> None:
        """An object that was last confirmed before `due` is about to be checked. A job waits for the page."""
        if self._registry.parent is None and self._registry.ways(target)[0].backend.lists_current_versions(target.url):
            shard, url = self._siblings.place.owner(key_of(target.origin, "")), target.replicas[0].public_url
            if reader.urgent:
                self._siblings.tell(shard, Sweeps.count_check, target.origin, url, reader.pays, due)
            else:
                await self._siblings.call(shard, Sweeps.join, target.origin, url, reader.pays, due)

    def count_check(self, origin: str, url: str, pays: bool, due: float) -> None:
        sweep = self._sweeps.setdefault(origin, _Sweep(url))
        is_new = not (sweep.checks or sweep.token or sweep.page)
        shared = url if is_new else os.path.commonprefix([url, sweep.folder])  # noqa: RUF071
        if (folder := shared[: shared.rfind("/") + 1]) != sweep.folder:
            sweep.folder, sweep.token = folder, ""
        sweep.checks += 1
        if sweep.checks >= sweep.price and sweep.page is None:
            sweep.page = self._context.tasks.spawn("listing", self._list(sweep, pays, due))

    async def join(self, origin: str, url: str, pays: bool, due: float) -> None:
        self.count_check(origin, url, pays, due)
        if page := self._sweeps[origin].page:
            await asyncio.wait([page], timeout=BRIEF_WAIT)

    async def _list(self, sweep: _Sweep, pays: bool, due: float) -> None:
        folder, asked_at, sweep.checks = sweep.folder, self._context.clock.wall(), 0
        try:
            target = self._registry.resolver.resolve(folder)
            once = partial(self._registry.ways(target)[0].backend.list, query=ListQuery("", _PAGE, "", sweep.token))
            reader = Reader(_DEADLINE, urgent=False, pays=pays)
            page = await self._reads.call(target.replicas[0], reader, f"listing {target}", once)
            listed = [(found, item) for item in page.objects if (found := self._resolve(folder, item.key))]
            is_useful = await self.confirm(listed, asked_at, due) >= _USEFUL
            sweep.token = (page.token or "") if sweep.folder == folder else ""
            sweep.price = (_FEWEST if page.token else _FIRST) if is_useful else min(2 * sweep.price, _MOST)
            sweep.checks = sweep.checks if page.token else 0
        except Error:  # Its readers may have no right to list.
            sweep.token, sweep.price = "", _MOST
        finally:
            sweep.page = None

    def _resolve(self, folder: str, key: str) -> Target | None:
        try:
            url = urls.normalize(folder + (key if schemes.of(folder).literal else urls.encode(key)))
            return self._registry.resolver.resolve(url)
        except (Denied, Invalid):
            return None
