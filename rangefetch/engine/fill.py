"""Having a span cached, for a job, a plan or a repair."""

import math

from rangefetch.engine.context import EngineContext
from rangefetch.engine.fetch import Fetch
from rangefetch.engine.fetches import IDLE
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import Reader
from rangefetch.engine.versions import Versions
from rangefetch.errors import ObjectChanged, Unavailable
from rangefetch.ranges import PAGE, page_ceil, page_floor

CACHE_TIMEOUT = 30.0  # A disk that stalls for a moment is marked sick, and soon recovers.


class CacheRefused(Unavailable):
    """The bytes arrived, but the cache is full, sick or off."""


async def fill(
    context: EngineContext, versions: Versions, handle: ObjectHandle, reader: Reader, start: int, end: int
) -> int:
    """Have a span cached, as fetched ahead. Returns the bytes that had to be fetched.

    This waits for memory, and for a while for a cache that is unusable or has no room.
    """
    cache, fetches, fetched, give_up_at = context.cache, versions.fetches, 0, math.inf

    async def await_cache() -> None:
        nonlocal give_up_at
        give_up_at = min(give_up_at, context.clock.now() + min(reader.deadline, CACHE_TIMEOUT))
        if (left := give_up_at - context.clock.now()) <= 0:
            why = cache.reason or "pins and other jobs fill it"
            raise CacheRefused(f"{handle}: the cache has no room for it: {why}.")
        await cache.changed(left)

    def launch(at: int, stop: int) -> Fetch | None:
        nonlocal fetched
        if handle.state.gone:
            raise ObjectChanged(f"{handle}: it changed or was removed at the origin during the prefetch.")
        if cache.state != "ok":
            return None
        stop = min(stop, at + fetches.largest)
        fetch = fetches.launch(handle, at, stop, reader, optional=stop - at > 4 * PAGE, ahead=True)
        fetched += fetch.end - fetch.start if fetch else 0
        return fetch

    async def store(fetch: Fetch) -> bool:
        """False if the fetch was abandoned, or its bytes were dropped before the cache took them."""
        await fetch.finish(reader, f"{handle} bytes {fetch.start}-{fetch.end - 1}")
        if fetch.error:
            raise versions.pinned.explain(handle, fetch.error)
        while not fetch.cached and fetch.pieces and not handle.state.gone and not await fetches.store(fetch):
            await await_cache()
        return fetch.cached and fetch.ready == fetch.end and not fetch.writes

    start, end = page_floor(start), min(page_ceil(end), handle.record.size)
    while True:
        complete = True
        for fetch in fetches.cover(handle, await fetches.gaps(handle, start, end), launch):
            if fetch is None and cache.state == "ok":  # Readers have the memory.
                await fetches.freed.wait(IDLE)
            elif fetch is None:
                complete = False
                break
            else:
                fetch.leases += 1
                try:
                    complete &= await store(fetch)
                finally:
                    fetches.release(fetch)
        if complete:
            return fetched
        await await_cache()
