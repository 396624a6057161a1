"""Fetching again what the cache has dropped as damaged."""

import asyncio
import logging

from rangefetch.cache.cache import Cache
from rangefetch.cache.record import Record
from rangefetch.engine.reader import Reader
from rangefetch.engine.reads import Reads
from rangefetch.engine.versions import Versions
from rangefetch.errors import Error
from rangefetch.origin.resolver import TargetResolver
from rangefetch.ranges import Span
from rangefetch.tasks import Tasks

log = logging.getLogger(__name__)


async def repair_damage(
    cache: Cache, versions: Versions, reads: Reads, resolver: TargetResolver, tasks: Tasks, deadline: float
) -> None:
    """Runs for ever."""
    at_once = asyncio.Semaphore(4)

    async def repair(record: Record, lost: list[Span]) -> None:
        await asyncio.sleep(0.5)  # The reader that met the damage goes first.
        async with at_once:
            try:
                handle = versions.known(record.key)
                # A URL that had a query is not on record whole, so its repair is left to its next reader.
                if handle is None and (target := resolver.resolve(record.url)).key == record.key:
                    handle = await versions.stored(target)
                if handle is not None and handle.record.version_id == record.version_id:
                    for start, end in lost:
                        await reads.fill(handle, Reader(deadline, urgent=False), start, end)
            except Error as error:
                log.warning("damage in the cache was not repaired: %s", error, extra={"event": "repair_failed"})

    while True:
        tasks.spawn("repair", repair(*await cache.next_damage()))
