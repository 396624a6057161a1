"""A shard's part of each job: the objects that it owns. `job.py` calls the steps, in every shard at once."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from rangefetch.cache.record import Record
from rangefetch.errors import Unavailable
from rangefetch.prefetch.comparisons import Comparisons, Verification
from rangefetch.prefetch.context import PrefetchContext
from rangefetch.prefetch.pins import Pins
from rangefetch.prefetch.read_list import ReadList
from rangefetch.prefetch.work import JobProgress, JobWork, Need
from rangefetch.ranges import SEGMENT
from rangefetch.tasks import in_turns

FORGOTTEN = "worker"
"""The reason of the error for a job that this shard does not know, because it has replaced the one that did."""
_AT_ONCE = 2048


class Held(NamedTuple):
    keys: set[str]
    pages: dict[tuple[str, int], int]


class PartOrder(NamedTuple):
    id: str
    owner: str
    created: float
    read_list: ReadList
    """The URLs of other shards' objects are empty."""
    failures: dict[int, str]
    rate: int | None
    pin: str | None
    dry_run: bool


@dataclass
class _Part:
    order: PartOrder
    work: JobWork
    comparisons: Comparisons
    is_fetching: bool = False
    fixed: list[str] = field(default_factory=list)


class JobParts:
    def __init__(self, context: PrefetchContext) -> None:
        self._context, self._cache = context, context.cache
        self._parts: dict[str, _Part] = {}
        self._held: dict[str, Held] = {}

    def _part(self, id: str) -> _Part:
        if id not in self._parts:
            raise Unavailable("its workers keep dying. See the daemon's log.").because(FORGOTTEN)
        return self._parts[id]

    def owner_of(self, id: str) -> str | None:
        return self._parts[id].order.owner if id in self._parts else None

    def owners_holding(self, record: Record) -> set[str]:
        segments = [(record.version_id, number) for number in range(record.size // SEGMENT + 1)]
        return {
            self._parts[id].order.owner
            for id, held in self._held.items()
            if id in self._parts and (record.key in held.keys or any(name in held.pages for name in segments))
        }

    async def begin(self, order: PartOrder) -> None:
        """What the job holds from an earlier try stays held."""
        await self._drop(order.id)
        siblings, progress = self._context.siblings, JobProgress(failures=order.failures)
        work = JobWork(self._context, order.id, order.created, order.read_list, progress, order.rate, order.dry_run)

        async def leave_out(keys: set[str]) -> None:
            await siblings.call(siblings.place.coordinator, Pins.leave_out, order.pin or "", keys)

        self._parts[order.id] = _Part(order, work, Comparisons(self._context, work, leave_out if order.pin else None))

    async def progress(self, id: str) -> tuple[JobProgress, Verification]:
        return (part := self._part(id)).work.progress, part.comparisons.progress

    async def survey(self, id: str) -> None:
        await (work := self._part(id).work).size()
        await work.count(first=True)
        if self._context.versions.offline:
            work.fail_missing()

    async def need(self, id: str) -> Need:
        """What a resumed job holds already counts as room for that job."""
        work, held, promised = self._part(id).work, self._held.get(id, Held(set(), {})), Counter[str]()

        def add_promises() -> Iterator[None]:
            for other, part in list(self._parts.items()):
                keys = self._held[other].keys if other != id and part.is_fetching else set()
                for number, item in enumerate(list(part.work.items.values()) if keys else ()):
                    if item.key in keys and item.missing > promised[item.key]:
                        promised[item.key] = item.missing
                    if not number % _AT_ONCE:
                        yield

        await in_turns(add_promises())
        return await work.need(promised, held.keys, held.pages)

    async def hold_wanted(self, id: str) -> Held:
        part = self._part(id)
        whole = {item.key for item in part.work.items.values() if item.whole}
        await self.hold(id, held := Held(whole, part.work.pages_outside(whole)))
        part.is_fetching = True
        return held

    async def hold(self, id: str, wanted: Held) -> None:
        """Hold these objects and these pages, in place of what the job held. It is not interrupted."""
        before, self._held[id] = self._held.get(id, Held(set(), {})), wanted

        def steps() -> Iterator[None]:
            for keys, others, change in ((wanted.keys, before.keys, +1), (before.keys, wanted.keys, -1)):
                for number, key in enumerate(keys, 1):
                    if key not in others:
                        self._cache.hold(key, change)
                    if not number % _AT_ONCE:
                        yield
            for pages, change in ((wanted.pages, +1), (before.pages, -1)):
                for number, (name, bits) in enumerate(pages.items(), 1):
                    self._cache.hold_pages(*name, bits, change)
                    if not number % _AT_ONCE:
                        yield

        await in_turns_to_the_end(steps())

    async def make_pass(self, id: str, is_first: bool) -> tuple[bool, bool]:
        """Whether another pass is needed, and whether that is because an object has been replaced."""
        work, comparisons = (part := self._part(id)).work, part.comparisons
        if is_first:
            await comparisons.prepare()
        await work.fetch(verify=is_first)
        if replaced := await work.replaced():
            await work.size()
        await self._cache.settle()  # While the job's pages are held, so that its records displace other pages.
        missing = await work.count()
        if replaced:
            await self.hold_wanted(id)
        if mismatched := await comparisons.compare():
            await work.count()
        return bool(missing or replaced or mismatched), replaced

    async def conclude(self, id: str) -> list[str]:
        """Returns the keys of the objects that are complete, if they are to be pinned."""
        work, pin = (part := self._part(id)).work, part.order.pin
        # Versions are fixed only now, because a version that the origin has dropped could never be completed.
        part.fixed = [item.key for item in work.items.values()] if pin else []
        await self._pin_versions(part, True)
        await work.fail_incomplete()
        if not work.progress.failures:
            work.progress.done_bytes = work.progress.total_bytes
        return [item.key for item in work.sound().values()] if pin else []

    async def end(self, id: str) -> None:
        await self._drop(id)
        await self.hold(id, Held(set(), {}))
        self._held.pop(id, None)

    async def _drop(self, id: str) -> None:
        if part := self._parts.pop(id, None):
            part.comparisons.close()
            await self._pin_versions(part, False)

    async def _pin_versions(self, part: _Part, keeps: bool) -> None:
        holder, keys = f"{part.order.pin}\n{part.order.id}", iter(part.fixed)
        while some := list(islice(keys, _AT_ONCE)):
            self._context.versions.pinned.change(holder, some, keeps)
            if len(some) == _AT_ONCE:
                await asyncio.sleep(0)


async def in_turns_to_the_end(steps: Iterator[None]) -> None:
    """As `in_turns`. A cancellation makes the remaining steps at once."""
    try:
        await in_turns(steps)
    finally:
        list(steps)
