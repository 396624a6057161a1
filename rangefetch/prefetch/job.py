"""One job's life, and its stored form.

receiving -> sizing -> fetching -> done, or failed if anything is missing
                    -> refused, if it cannot fit
While fetching, a job makes passes over its objects until all are cached. That is its only retrying.
Any of the first three states can be cancelled. A dry run ends after sizing, in the state that it foresees.
"""

import asyncio
import io
import logging
import zlib
from collections import ChainMap
from collections.abc import Callable, Coroutine
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import Annotated, Any, NamedTuple, TypeVar, cast

from msgspec import Meta

from rangefetch import urls
from rangefetch.cache.saved import SavedFile, SavedFolder
from rangefetch.errors import Error
from rangefetch.prefetch.comparisons import Verification
from rangefetch.prefetch.context import PrefetchContext
from rangefetch.prefetch.parts import FORGOTTEN, Held, JobParts, PartOrder
from rangefetch.prefetch.pins import Pins
from rangefetch.prefetch.read_list import AT_ONCE, ReadList
from rangefetch.prefetch.work import JobProgress
from rangefetch.protocol.messages import JobInfo
from rangefetch.protocol.pieces import Columns, Piece
from rangefetch.protocol.segment import PAGES
from rangefetch.tasks import unobserved
from rangefetch.units import format_size

log = logging.getLogger(__name__)
T = TypeVar("T")

_PASSES = 5  # A later pass fetches what has changed, failed its digest or been lost to a disk's fault.
_LOST_SHARDS = 10
_SLACK = 64 * 1024  # A write reserves a little more than it takes.
_ASKED_EVERY = 0.2
_LETTING_GO = 2.0
_PAGE_SET_BYTES = PAGES // 8
_LIVE = ("receiving", "sizing", "fetching")


@dataclass(frozen=True, slots=True)
class JobOrder:
    name: str = ""
    pin: str | None = None
    pin_seconds: Annotated[float, Meta(gt=0, lt=1e12)] | None = None
    rate: Annotated[int, Meta(gt=0, le=2**63 - 1)] | None = None
    dry_run: bool = False


class JobContext(NamedTuple):
    """What all jobs have in common."""

    prefetch: PrefetchContext
    folder: SavedFolder
    pins: Pins
    admitting: asyncio.Lock
    """Held from asking whether a job fits until it holds its room, or two jobs could be promised the same."""


class Job:
    def __init__(self, shared: JobContext, id: str, order: JobOrder, owner: str) -> None:
        self.id = id
        self.owner = owner
        self.order = order
        self.state = "receiving"
        self.reason = ""
        self.created = self.touched = shared.prefetch.clock.wall()
        self.read_list = ReadList()
        self.task: asyncio.Task[None] | None = None
        self._shared = shared
        self._context = shared.prefetch
        self._cache, self._siblings = shared.prefetch.cache, shared.prefetch.siblings
        self._own = JobProgress()
        """What no shard counts. Once the job has ended, that is everything."""
        self._parts: list[tuple[JobProgress, Verification]] = []
        self._held = [Held(set(), {}) for _ in self._siblings.shards]
        self._left_for_later = False
        """Whether the stored job stays as it is, for the usual daemon to resume."""
        self._is_ending = False
        """Whether it is too late to cancel the job, though it is still live."""
        self._withheld = 0
        """How many URLs were lost in a restart, because they had secrets and were not stored."""

    @property
    def progress(self) -> JobProgress:
        parts = [self._own, *(progress for progress, _ in self._parts)]
        counts = vars(self._own).keys() - {"failures", "pinned"}
        sums: dict[str, Any] = {name: sum(getattr(part, name) for part in parts) for name in counts}
        failures = cast(dict[int, str], ChainMap(*(part.failures for part in parts)))
        return JobProgress(**sums, pinned=self._own.pinned, failures=failures)

    @property
    def live(self) -> bool:
        return self.state in _LIVE

    def describe(self) -> JobInfo:
        progress, compared = self.progress, [verification for _, verification in self._parts]
        fields = {
            "id": self.id,
            "kind": "job",
            "name": self.order.name,
            "state": "running" if self.live else self.state,
            "phase": "verifying" if any(one.under_way for one in compared) else self.state if self.live else None,
            "reason": self.reason,
            "created": self.created,
            "owner": self.owner,
            "pin": self.order.pin,
            "dry_run": self.order.dry_run,
            "urls_lost": self._withheld,
            **vars(progress),
            "verified_bytes": sum(one.done_bytes for one in compared),
            "bytes_to_verify": sum(one.total_bytes for one in compared),
            "failures": len(progress.failures),
        }
        return cast(JobInfo, fields)

    async def receive(self, piece: Piece) -> None:
        self.touched = self._context.clock.wall()
        if not await self.read_list.add(piece) or self.state != "receiving" or self._is_ending:
            return
        self._own.files = len(self.read_list.urls)
        if self.read_list.complete:
            self.state = "sizing"
            self.task = self._context.tasks.spawn("job", self._run(saved=False))

    def resume(self) -> None:
        self.task = self._context.tasks.spawn("job", self._run(saved=True))

    async def cancel(self) -> None:
        """Returns once the job has ended, which it does even if the caller is cancelled."""
        if self.live and not self._is_ending:
            self._is_ending = True
            if self.task is not None:
                self.task.cancel()
            self.task = self._context.tasks.spawn("job", self._end("cancelled"), must_finish=True)
        if self.task is not None:
            await asyncio.wait([self.task])

    async def _run(self, *, saved: bool) -> None:
        try:
            if not saved:
                await self.save()
            state = await self._prefetch_until_done(saved)
            self._left_for_later = saved and state == "refused" and self._cache.is_temporary
            await self._end(state)
        except Exception as bug:
            self.reason = f"internal error ({type(bug).__name__}); see the daemon's log"
            await self._end("failed")
            raise

    async def _prefetch_until_done(self, resumed: bool) -> str:
        """After the loss of a shard, the job goes on as after a restart of the daemon."""
        for _ in range(_LOST_SHARDS):
            try:
                return await self._prefetch(resumed=resumed)
            except Error as error:
                if error.reason != FORGOTTEN:
                    raise
                resumed, self.state, why = True, "sizing", str(error)
        self.reason = why
        return "failed"

    async def _prefetch(self, *, resumed: bool) -> str:
        cache, now = self._cache, self._context.clock.now
        until = now() + (self._context.cache_wait if cache.state == "sick" or resumed else 0.0)
        while cache.state != "ok" and now() < until:
            await cache.changed(until - now())
        if cache.state != "ok":
            self.reason = f"nothing can be cached, because {cache.reason.rstrip('.')}."
            return "refused"
        await self._deal()
        await cache.count_all()
        await self._step(JobParts.survey)
        # A resumed job was accepted once, so it waits for a disk that is full for the moment.
        until = now() + (self._context.cache_wait if resumed else 0.0)
        while not await self._take_room():
            if now() >= until or not cache.usage().limited_by_disk:
                self.reason = self._refusal()
                return "refused"
            await cache.changed(until - now())
        if self.order.dry_run:
            return "failed" if self.progress.failures else "done"
        await self._save_state()
        for number in range(_PASSES):
            results = await self._step(JobParts.make_pass, number == 0)
            if any(replaced for _, replaced in results):
                self._held = await self._step(JobParts.hold_wanted)
                await self._save_state()
            if not any(again for again, _ in results):
                break
        return await self._conclude()

    async def _deal(self) -> None:
        """Give each shard its part."""
        siblings, shares = self._siblings, [self.read_list]
        if siblings.place.shards > 1:
            owned: list[list[int]] = [[] for _ in siblings.shards]
            for number, url in enumerate(self.read_list.urls):
                try:
                    owned[siblings.place.owner(self._context.resolver.resolve(url).key)].append(number)
                except Error:  # Any shard can say why.
                    owned[0].append(number)
                if not number % AT_ONCE:
                    await asyncio.sleep(0)
            shares = list(map(self.read_list.share, owned))
        self._own.fetched_bytes, self._parts = self.progress.fetched_bytes, []
        for shard, share in enumerate(shares):
            terms = self.order.rate, self.order.pin, self.order.dry_run
            order = PartOrder(self.id, self.owner, self.created, share, dict(self._own.failures), *terms)
            await siblings.call(shard, JobParts.begin, order)
        await self._refresh()

    async def _step(self, method: Callable[..., Coroutine[Any, Any, T]], *arguments: object) -> list[T]:
        """Have every shard make a step, and follow their progress meanwhile."""
        step = asyncio.ensure_future(self._siblings.each(method, self.id, *arguments))
        try:
            while not step.done():
                # A lone shard's progress is this process's own.
                await asyncio.wait(
                    [unobserved(step)], timeout=_ASKED_EVERY if self._siblings.place.shards > 1 else None
                )
                await self._refresh()
            return step.result()
        finally:
            step.cancel()

    async def _refresh(self) -> None:
        self._parts = await self._siblings.each(JobParts.progress, self.id)

    async def _take_room(self) -> bool:
        async with self._shared.admitting:
            needs, own = await self._step(JobParts.need), self._own
            own.needed_bytes = sum(need.space for need in needs)
            own.available_bytes = max(self._cache.capacity - sum(need.taken for need in needs) - _SLACK, 0)
            if (fits := own.needed_bytes <= own.available_bytes) and not self.order.dry_run:
                self._held, self.state = await self._step(JobParts.hold_wanted), "fetching"
        return fits

    async def _conclude(self) -> str:
        sound, pin = list(chain.from_iterable(await self._step(JobParts.conclude))), self.order.pin
        self._own.pinned, self._is_ending = bool(sound), True
        if pin and sound and not await self._shared.pins.add(pin, sound, self.order.pin_seconds, self.owner):
            self.reason = "the pin could not be saved, and lasts only until the daemon stops. See its log."
        return "failed" if self.progress.failures or self.reason else "done"

    def _refusal(self) -> str:
        progress, usage, capacity = self.progress, self._cache.usage(), self._cache.capacity
        by_disk = usage.limited_by_disk
        limit = (
            f"its {'quota' if usage.under_quota else 'disk'} has {format_size(usage.free)} free, "
            f"and --min-free keeps {format_size(usage.floor)}"
            if by_disk
            else f"--max-size is {format_size(usage.max_size)}"
        )
        if (others := capacity - progress.available_bytes) > capacity / 100 + 65536:
            limit += f"; pins and other jobs take {format_size(others)}"
        return (
            f"it does not fit: {format_size(progress.total_bytes)} ({progress.total_bytes:,} bytes) need "
            f"{format_size(progress.needed_bytes)} of cache, and there is room for "
            f"{format_size(progress.available_bytes)} ({limit}). "
            f"{'Free some space' if by_disk else 'Raise --max-size'}, end a pin, or prefetch a part of it."
        )

    async def hold_in(self, shard: int) -> None:
        """For a shard that has just started."""
        if self.live:
            await self._siblings.call(shard, JobParts.hold, self.id, self._held[shard])

    async def _end(self, state: str) -> None:
        self._is_ending = True
        self._own, self._parts = replace(self.progress, failures=dict(self.progress.failures)), []
        self._held = [Held(set(), {}) for _ in self._siblings.shards]
        letting_go = self._context.tasks.spawn("job", self._let_go(), must_finish=True)
        await asyncio.wait([letting_go], timeout=_LETTING_GO)
        self.touched = self._context.clock.wall()
        self.state, self.read_list = state, ReadList()
        if not (self.order.dry_run or self._left_for_later):
            log.info("job %s has ended: %s", self.id, self.reason or state, extra={"event": f"job_{state}"})
            await asyncio.shield(self._context.tasks.spawn("job", self._save_end(), must_finish=True))

    async def _let_go(self) -> None:
        await self._siblings.each(JobParts.end, self.id)

    async def _save_end(self) -> None:
        await self._save_state()
        await self._shared.folder.remove(f"{self.id}.reads.saved")

    async def save(self) -> None:
        if self.order.dry_run or self._left_for_later or self.state == "receiving":
            return
        if self.live:
            listed = self.read_list.urls
            secret = {number for number, url in enumerate(listed) if urls.has_secrets(url)}
            pieces = [columns for _, columns in self.read_list.pieces]
            fields = {
                "urls": [urls.redact(url) if n in secret else url for n, url in enumerate(listed)],
                "withheld": list(secret),
                "sizes": list(self.read_list.sizes.items()),
                "digests": list(self.read_list.digests.items()),
                "pieces": [(columns.count, len(columns.deflated)) for columns in pieces],
            }
            await self._shared.folder.save(f"{self.id}.reads.saved", fields, [c.deflated for c in pieces])
        await self._save_state()

    async def _save_state(self) -> None:
        progress, held_pages = self.progress, {name: bits for held in self._held for name, bits in held.pages.items()}
        fields = {
            "id": self.id,
            "order": asdict(self.order),
            "state": self.state,
            "reason": self.reason,
            "created": self.created,
            "owner": self.owner,
            "held": [key for held in self._held for key in held.keys],
            "held_pages": list(held_pages),
            "urls_lost": self._withheld,
            "tally": vars(progress) | {"failures": list(progress.failures.items())},
        }
        page_sets = b"".join(pages.to_bytes(_PAGE_SET_BYTES) for pages in held_pages.values())
        await self._shared.folder.save(f"{self.id}.saved", fields, [zlib.compress(page_sets, 1)] if page_sets else [])

    async def forget(self) -> None:
        await self._shared.folder.remove(f"{self.id}.saved")

    @classmethod
    def restore(cls, shared: JobContext, saved: SavedFile, reads: SavedFile | None) -> "Job":
        fields = saved.fields
        job = cls(shared, fields["id"], JobOrder(**fields["order"]), fields.get("owner", ""))
        job.state, job.reason, job.created = fields["state"], fields["reason"], fields["created"]
        job._own = JobProgress(**fields["tally"] | {"failures": dict(fields["tally"]["failures"])})
        job._withheld, job.touched = fields["urls_lost"], job.created
        if job.live and reads is None:
            job.state, job.reason = "failed", "its list of files was lost in a restart. Run it again."
        elif job.live and reads is not None:
            job.state = "sizing"
            job._restore_reads(reads)
            if "held_pages" in fields:  # Without that key, "held" also names objects of which few pages are wanted.
                page_sets = io.BytesIO(saved.data and zlib.decompress(saved.data))
                owner = shared.prefetch.siblings.place.owner
                for key in fields["held"]:
                    job._held[owner(key)].keys.add(key)
                for version_id, n in fields["held_pages"]:
                    job._held[owner(version_id)].pages[version_id, n] = int.from_bytes(page_sets.read(_PAGE_SET_BYTES))
        return job

    def _restore_reads(self, reads: SavedFile) -> None:
        read_list, (fields, data) = self.read_list, reads
        read_list.urls, read_list.sizes = fields["urls"], dict(fields["sizes"])
        read_list.digests = {number: list(map(tuple, some)) for number, some in fields.get("digests", ())}
        for count, size in fields["pieces"]:
            read_list.append(Columns(count, bytes(data[:size])))
            data = data[size:]
        self._withheld = len(fields["withheld"])
        why = "the daemon restarted, and it never stores a URL's query or password. Run the prefetch again."
        lost = {number: f"{read_list.urls[number]}: {why}" for number in fields["withheld"]}
        self._own = JobProgress(files=len(read_list.urls), failures=lost)
