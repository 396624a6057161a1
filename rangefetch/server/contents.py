"""The control routes behind `rangefetch cache ls|rm|verify`."""

import json
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

import msgspec
from aiohttp import web

from rangefetch import urls
from rangefetch.cache import scrub
from rangefetch.cache.cache import Cache, CachedVersion
from rangefetch.cache.record import Record
from rangefetch.engine.verifier import Verifier
from rangefetch.engine.versions import Versions
from rangefetch.origin.resolver import TargetResolver
from rangefetch.prefetch.pins import Pins
from rangefetch.protocol.messages import CachedObject, RemovalInfo, VerificationInfo
from rangefetch.server.call import Call
from rangefetch.server.callers import log_action
from rangefetch.stats import Stats

_SORTED_AT_ONCE = 10_000


class _Selection(msgspec.Struct):
    prefixes: tuple[str, ...] = ()
    urls: tuple[str, ...] = ()
    etags: tuple[str, ...] = ()
    pin: str | None = None


@dataclass
class CacheRoutes:
    _cache: Cache
    _verifier: Verifier
    _versions: Versions
    _resolver: TargetResolver
    _pins: Pins
    _stats: Stats

    def _matcher(self, texts: Sequence[str]) -> Callable[[Record], bool]:
        """For what these prefixes name, whole path steps only, or for everything if there are none."""
        targets = [self._resolver.resolve(urls.normalize(text)) for text in texts]
        keys = {target.key for target in targets}
        return lambda record: (
            not targets or record.key in keys or any(urls.is_under(record.url, target.public_url) for target in targets)
        )

    async def _select(self, texts: Sequence[str]) -> AsyncIterator[CachedVersion]:
        await self._cache.count_all()
        is_named = self._matcher(texts)
        return (found async for found in self._cache.contents() if is_named(found.record))

    async def ls(self, call: Call) -> web.StreamResponse:
        """The reply is sent in sorted runs, since it can have millions of entries."""
        selected = await self._select((await call.parse(_Selection)).prefixes)
        reply = web.StreamResponse(headers={"Content-Type": "application/json"})
        await reply.prepare(call.request)
        await reply.write(b'{"objects": [')
        run: list[CachedObject] = []
        async for record, _, allocated, held in selected:
            if len(run) == _SORTED_AT_ONCE:
                await reply.write(_entries(run) + b", ")
                run = []
            run.append(
                {
                    "url": record.url,
                    "etag": record.version_id,
                    "size": record.size,
                    "on_disk": allocated,
                    "pinned": held,
                }
            )
        await reply.write(_entries(run) + b"]}")
        return reply

    async def rm(self, call: Call) -> RemovalInfo:
        removed = freed = pinned = 0
        selected = await self._select(prefixes := (await call.parse(_Selection)).prefixes)
        named = ", ".join(map(urls.redact, prefixes[:3])) + (f" and {len(prefixes) - 3:,} more" if prefixes[3:] else "")
        await log_action(call.caller, "remove", f"is removing {named or 'all that is not pinned'} from the cache")
        async for record, _, allocated, _ in selected:
            if self._cache.is_needed(record):  # Asked now, since a pin can begin during a long removal.
                pinned += 1
                continue
            removed, freed = removed + 1, freed + allocated
            await self._remove(record)
        self._versions.forget_failures(self._matcher(prefixes))
        return {"removed": removed, "freed": freed, "pinned": pinned}

    async def _remove(self, record: Record) -> None:
        if not self._cache.records.is_superseded(record):
            self._versions.forget(record.key)
        self._cache.records.forget(record)
        await self._cache.remove(record)

    async def discard(self, call: Call) -> dict[str, object]:
        """Take these `urls` out of the `pin`, and out of the cache unless another pin holds them."""
        body = await call.parse(_Selection)
        targets = [self._resolver.resolve(urls.normalize(url)) for url in body.urls]
        for target in targets:
            await log_action(call.caller, "remove", f"found that {target} fails its digest, and is removing it")
        await self._pins.leave_out(body.pin or "", {target.key for target in targets})
        for target in targets:
            if handle := await self._versions.stored(target):
                await self._verifier.distrust(handle)
        return {}

    async def verify(self, call: Call) -> VerificationInfo:
        """Checks the versions with these `etags`. The CLI sends a few at a time, so that no call is long."""
        versions = await self._cache.describe((await call.parse(_Selection)).etags)
        results = [await scrub.verify(self._cache, self._stats, version) for version in versions]
        damaged = [result.damaged_url for result in results if result.damaged_url is not None]
        return {"checked": sum(result.checked for result in results), "damaged": damaged}


def _entries(objects: list[CachedObject]) -> bytes:
    return json.dumps(sorted(objects, key=lambda found: found["url"]))[1:-1].encode()
