"""Verifying what is cached, so that damage is found and repaired before a reader meets it."""

import asyncio
import time
from dataclasses import dataclass

from rangefetch.cache.cache import Cache
from rangefetch.cache.ledger import Stored
from rangefetch.ranges import SEGMENT
from rangefetch.stats import Stats

_RATE = 16 * 1024 * 1024  # Bytes a second: a pass over 200 GiB takes under four hours.
_STEP = 2 * 1024 * 1024
_LEAST = 256 * 1024  # What a look at any file counts as, since seeks cost too.


@dataclass
class Verdict:
    checked: int = 0
    damaged: bool = False


async def verify(cache: Cache, stats: Stats, stored: Stored, rate: float | None = None) -> Verdict:
    """Check every page of a version. The cache drops, counts and reports the damaged ones."""
    verdict = Verdict()
    record = stored.record if stored.record.size else await cache.lookup(stored.record.key)
    if record is None or record.etag != stored.record.etag:  # Its headers and its record are all gone.
        await cache.remove(stored.record)
        stats.corruptions += 1
        return Verdict(damaged=True)
    for part in list(stored.segments.values()):
        first, last = part.number * SEGMENT, min(part.number * SEGMENT + SEGMENT, record.size)
        step = _STEP if part.allocated > _STEP else SEGMENT
        for start in range(first, last, step):
            if not part.allocated:
                break
            end = min(start + step, last)
            share = min(part.allocated, last - first) * (end - start) // (last - first)
            verdict.damaged |= (await cache.inspect(record, start, end)).damaged
            verdict.checked += share
            stats.scrubbed += share
            if rate is not None:
                await asyncio.sleep(max(share, _LEAST) / rate)
    return verdict


async def scrub(cache: Cache, stats: Stats) -> None:
    """Pass over the cache for ever, resting for most of the time."""
    took = 0.0
    while True:
        await asyncio.sleep(5 + 3 * took)
        began = time.monotonic()
        for stored in list(cache.ledger.versions.values()):
            if stored.allocated and cache.health.state == "ok":
                await verify(cache, stats, stored, _RATE)
        took = time.monotonic() - began
