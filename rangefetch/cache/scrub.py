"""Verifying what is cached, so that damage is found and repaired before a reader meets it."""

import asyncio
from typing import NamedTuple

from rangefetch.cache.cache import Cache, CachedVersion
from rangefetch.clock import Clock
from rangefetch.ranges import SEGMENT
from rangefetch.stats import Stats

_RATE = 16 * 1024 * 1024  # Bytes a second: a pass over 200 GiB takes under four hours.
_STEP = 2 * 1024 * 1024
_LEAST = 256 * 1024  # Every step counts as at least this much, since seeks cost too.


class Verified(NamedTuple):
    checked: int
    damaged_url: str | None = None


async def verify(cache: Cache, stats: Stats, version: CachedVersion, rate: float | None = None) -> Verified:
    """Check every page of a version. The cache drops, counts and reports the damaged ones."""
    record = version.record
    if not record.size:  # Its headers and its record are all gone.
        await cache.remove(record)
        stats.corruptions += 1
        return Verified(0, record.url)
    checked, damaged = 0, False
    for number, allocated in version.segments.items():
        first, last = number * SEGMENT, min(number * SEGMENT + SEGMENT, record.size)
        step = _STEP if allocated > _STEP else SEGMENT
        for start in range(first, last, step):
            if not cache.may_have(record, start):
                break
            end = min(start + step, last)
            share = min(allocated, last - first) * (end - start) // (last - first)
            damaged |= await cache.inspect(record, start, end)
            checked += share
            stats.scrubbed += share
            if rate is not None:
                await asyncio.sleep(max(share, _LEAST) / rate)
    return Verified(checked, record.url if damaged else None)


async def scrub(cache: Cache, clock: Clock, stats: Stats) -> None:
    """Pass over the cache for ever, resting for most of the time."""
    took = 0.0
    while True:
        await asyncio.sleep(5 + 3 * took)
        began = clock.now()
        async for version in cache.contents():
            if cache.state != "ok":
                break
            # The listing may be hours old. That matters only for a version whose record seemed to be lost.
            for current in [version] if version.record.size else await cache.describe([version.record.version_id]):
                await verify(cache, stats, current, _RATE)
        took = clock.now() - began
