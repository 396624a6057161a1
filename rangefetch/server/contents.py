"""The control routes behind `rangefetch cache ls|rm|verify`."""

import json
import secrets
from collections.abc import AsyncIterator, Callable, Sequence

import msgspec
from aiohttp import web
from cachetools import LRUCache

from rangefetch import urls
from rangefetch.cache import scrub
from rangefetch.cache.cache import CachedVersion
from rangefetch.cache.record import Record
from rangefetch.errors import Unavailable
from rangefetch.origin.target import Target
from rangefetch.protocol.messages import CachedObject, RemovalInfo, VerificationInfo
from rangefetch.server.call import Call
from rangefetch.server.callers import log_action
from rangefetch.server.core import Core
from rangefetch.server.owners import user_of
from rangefetch.stats import Caller

_SORTED_AT_ONCE = 10_000
_MOST_LISTINGS = 64


class _Selection(msgspec.Struct):
    prefixes: tuple[str, ...] = ()
    urls: tuple[str, ...] = ()
    etags: tuple[str, ...] = ()
    pin: str | None = None


class CacheRoutes:
    """The coordinator has the requests, and each shard does its part."""

    def __init__(self, core: Core) -> None:
        self._cache, self._verifier, self._versions, self._resolver = (
            core.cache,
            core.verifier,
            core.versions,
            core.resolver,
        )
        self._jobs, self._stats, self._siblings = core.jobs, core.stats, core.siblings
        self._listings = LRUCache[str, AsyncIterator[CachedVersion]](_MOST_LISTINGS)

    def _matcher(self, texts: Sequence[str]) -> Callable[[Record], bool]:
        """For what these prefixes name, whole path steps only, or for everything if there are none."""
        targets = [self._resolver.resolve(urls.normalize(text)) for text in texts]
        keys = {target.key for target in targets}
        return lambda record: (
            not targets or record.key in keys or any(urls.is_under(record.url, target.public_url) for target in targets)
        )

    async def _valid_prefixes(self, call: Call) -> tuple[str, ...]:
        """A bad prefix fails here, before the reply begins."""
        prefixes = (await call.parse(_Selection)).prefixes
        self._matcher(prefixes)
        return prefixes

    async def _select(self, texts: Sequence[str]) -> AsyncIterator[CachedVersion]:
        await self._cache.count_all()
        is_named = self._matcher(texts)
        return (found async for found in self._cache.contents() if is_named(found.record))

    async def ls(self, call: Call) -> web.StreamResponse:
        """The reply is sent in sorted runs, since it can have millions of entries."""
        prefixes = await self._valid_prefixes(call)
        reply, separator = web.StreamResponse(headers={"Content-Type": "application/json"}), b""
        await reply.prepare(call.request)
        await reply.write(b'{"objects": [')
        for shard in self._siblings.shards:
            name, is_first = secrets.token_hex(8), True
            try:
                while run := await self._siblings.call(shard, CacheRoutes.next_run, name, prefixes, is_first):
                    await reply.write(separator + run)
                    separator, is_first = b", ", False
            except Unavailable:  # The command then asks again.
                raise ConnectionAbortedError from None
        await reply.write(b"]}")
        return reply

    async def next_run(self, name: str, prefixes: Sequence[str], is_first: bool) -> bytes:
        """The next sorted batch of the listing with this name, or nothing at its end."""
        if is_first:
            self._listings[name] = await self._select(prefixes)
        if (selected := self._listings.get(name)) is None:
            raise Unavailable("the listing was lost with its worker")
        run: list[CachedObject] = []
        while len(run) < _SORTED_AT_ONCE and (found := await anext(selected, None)):
            record, _, allocated, held = found
            run.append(
                {
                    "url": record.url,
                    "etag": record.version_id,
                    "size": record.size,
                    "on_disk": allocated,
                    "pinned": held,
                }
            )
        if not run:
            self._listings.pop(name, None)
        return _entries(run)

    async def rm(self, call: Call) -> RemovalInfo:
        prefixes = await self._valid_prefixes(call)
        named = ", ".join(map(urls.redact, prefixes[:3])) + (f" and {len(prefixes) - 3:,} more" if prefixes[3:] else "")
        await log_action(call.caller, "remove", f"is removing {named or 'all that is not pinned'} from the cache")
        removed, freed, pinned = map(
            sum, zip(*await self._siblings.each(CacheRoutes.remove_own, prefixes), strict=True)
        )
        return {"removed": removed, "freed": freed, "pinned": pinned}

    async def remove_own(self, prefixes: Sequence[str]) -> tuple[int, int, int]:
        removed = freed = pinned = 0
        async for record, _, allocated, _ in await self._select(prefixes):
            if self._cache.is_needed(record):  # Asked now, since a pin can begin during a long removal.
                pinned += 1
                continue
            removed, freed = removed + 1, freed + allocated
            await self._remove(record)
        self._versions.forget_failures(self._matcher(prefixes))
        return removed, freed, pinned

    async def _remove(self, record: Record) -> None:
        if not self._cache.records.is_superseded(record):
            self._versions.forget(record.key)
        self._cache.records.forget(record)
        await self._cache.remove(record)

    async def discard(self, call: Call) -> dict[str, object]:
        """Take these `urls` out of the `pin`, and out of the cache unless somebody else holds them."""
        body, user = await call.parse(_Selection), await user_of(call.caller)
        user.require_right_to_pin(self._jobs, body.pin)
        targets = [self._resolver.resolve(urls.normalize(url)) for url in body.urls]
        for target in targets:
            await log_action(call.caller, "remove", f"found that {target} fails its digest, and is removing it")
        await self._jobs.pins.leave_out(body.pin or "", {target.key for target in targets})
        for target in targets:
            await self._siblings.call(self._siblings.place.owner(target.key), CacheRoutes.distrust, target, call.caller)
        return {}

    async def distrust(self, target: Target, caller: Caller) -> None:
        if handle := await self._versions.stored(self._resolver.latest(target)):
            await self._verifier.distrust(handle, caller)

    async def verify(self, call: Call) -> VerificationInfo:
        """Checks the versions with these `etags`. The CLI sends a few at a time, so that no call is long."""
        parts = await self._siblings.each(CacheRoutes.verify_own, (await call.parse(_Selection)).etags)
        results = [result for part in parts for result in part]
        damaged = [result.damaged_url for result in results if result.damaged_url is not None]
        return {"checked": sum(result.checked for result in results), "damaged": damaged}

    async def verify_own(self, etags: Sequence[str]) -> list[scrub.Verified]:
        return [await scrub.verify(self._cache, self._stats, version) for version in await self._cache.describe(etags)]


def _entries(objects: list[CachedObject]) -> bytes:
    return json.dumps(sorted(objects, key=lambda found: found["url"]))[1:-1].encode()
