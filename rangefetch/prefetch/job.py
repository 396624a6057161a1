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
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, NamedTuple, cast

from msgspec import Meta

from rangefetch import urls
from rangefetch.cache.saved import SavedFile, SavedFolder
from rangefetch.prefetch.comparisons import Comparisons
from rangefetch.prefetch.context import PrefetchContext
from rangefetch.prefetch.pins import Pins
from rangefetch.prefetch.read_list import ReadList
from rangefetch.prefetch.work import JobProgress, JobWork
from rangefetch.protocol.messages import JobInfo
from rangefetch.protocol.pieces import Columns, Piece
from rangefetch.protocol.segment import PAGES
from rangefetch.units import format_size

log = logging.getLogger(__name__)

_PASSES = 5  # A later pass fetches what has changed, failed its digest or been lost to a disk's fault.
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
    promised: Callable[["Job"], Mapping[str, int]]
    """What the other jobs have yet to fetch, by key."""


class Job:
    def __init__(self, shared: JobContext, id: str, order: JobOrder, owner: str) -> None:
        self.id = id
        self.owner = owner
        self.order = order
        self.state = "receiving"
        self.reason = ""
        self.created = self.touched = shared.prefetch.clock.wall()
        self.read_list = ReadList()
        self.progress = JobProgress()
        self.task: asyncio.Task[None] | None = None
        self._shared = shared
        self._context = shared.prefetch
        self._cache = shared.prefetch.cache
        self._work: JobWork | None = None
        self._comparisons: Comparisons | None = None
        self._held: set[str] = set()
        self._held_pages: dict[tuple[str, int], int] = {}
        self._left_for_later = False
        """Whether the stored job stays as it is, for the usual daemon to resume."""
        self._withheld = 0
        """How many URLs were lost in a restart, because they had secrets and were not stored."""

    @property
    def live(self) -> bool:
        return self.state in _LIVE

    def outstanding(self) -> dict[str, int]:
        items = self._work.items.values() if self._work and self.state == "fetching" else ()
        return {item.key: item.missing for item in items if item.missing and item.key in self._held}

    def describe(self) -> JobInfo:
        compared = self._comparisons
        fields = {
            "id": self.id,
            "kind": "job",
            "name": self.order.name,
            "state": "running" if self.live else self.state,
            "phase": "verifying" if compared and compared.under_way else self.state if self.live else None,
            "reason": self.reason,
            "created": self.created,
            "owner": self.owner,
            "pin": self.order.pin,
            "dry_run": self.order.dry_run,
            "urls_lost": self._withheld,
            **vars(self.progress),
            "verified_bytes": compared.done_bytes if compared else 0,
            "bytes_to_verify": compared.total_bytes if compared else 0,
            "failures": len(self.progress.failures),
        }
        return cast(JobInfo, fields)

    async def receive(self, piece: Piece) -> None:
        self.touched = self._context.clock.wall()
        if not await self.read_list.add(piece) or self.state != "receiving":
            return
        self.progress.files = len(self.read_list.urls)
        if self.read_list.complete:
            self.state = "sizing"
            self.task = self._context.tasks.spawn("job", self._run(saved=False))

    def resume(self) -> None:
        self.task = self._context.tasks.spawn("job", self._run(saved=True))

    async def cancel(self) -> None:
        if self.live:
            if self.task is not None:
                self.task.cancel()
            await self._end("cancelled")

    async def _run(self, *, saved: bool) -> None:
        try:
            if not saved:
                await self.save()
            state = await self._prefetch(resumed=saved)
            self._left_for_later = saved and state == "refused" and self._cache.is_temporary
            await self._end(state)
        except Exception as bug:
            self.reason = f"internal error ({type(bug).__name__}); see the daemon's log"
            await self._end("failed")
            raise

    async def _prefetch(self, *, resumed: bool) -> str:
        cache, progress = self._cache, self.progress
        work = self._work = JobWork(self._context, self.id, self.created, self.read_list, progress, self.order.rate)
        if cache.state == "sick" or resumed:
            await work.await_cache(lambda: cache.state == "ok")
        if cache.state != "ok":
            self.reason = f"nothing can be cached, because {cache.reason.rstrip('.')}."
            return "refused"
        await work.size()
        await work.count(first=True)
        if self._context.versions.offline:
            work.fail_missing()
        if resumed:  # The job was accepted once, so it waits for a disk that is full for the moment.
            await work.await_cache(lambda: not cache.usage().limited_by_disk or self._fits(work))
        if not self._fits(work):
            self.reason = self._refusal()
            return "refused"
        if self.order.dry_run:
            return "failed" if progress.failures else "done"
        self.state = "fetching"
        await self._hold_wanted(work)  # Nothing may wait since `_fits`, or two jobs could be promised the same room.
        await self._make_passes(work)
        # Versions are fixed only now, because a version that the origin has dropped could never be completed.
        fixed = {item.key for item in work.items.values()} if self.order.pin else set()
        self._context.versions.pinned.change(self.order.pin or "", fixed, +1)
        try:
            return await self._conclude(work)
        finally:
            self._context.versions.pinned.change(self.order.pin or "", fixed, -1)

    async def _make_passes(self, work: JobWork) -> None:
        leave_out = partial(self._shared.pins.leave_out, self.order.pin) if self.order.pin else None
        comparisons = self._comparisons = Comparisons(self._context, work, leave_out)
        await comparisons.prepare()
        for number in range(_PASSES):
            await work.fetch(verify=number == 0)
            if replaced := await work.replaced():
                await work.size()
            await self._cache.settle()  # While the job's pages are held, so that its records displace other pages.
            missing = await work.count()
            if replaced:
                await self._hold_wanted(work)
            if mismatched := await comparisons.compare():
                await work.count()
            if not (missing or replaced or mismatched):
                return

    def _fits(self, work: JobWork) -> bool:
        """What a resumed job holds already counts as room for that job."""
        held = self._held, self._held_pages
        self._hold(set(), {})
        fits = work.fits(self._shared.promised(self))
        self._hold(*held)
        return fits

    async def _conclude(self, work: JobWork) -> str:
        progress, pin = self.progress, self.order.pin
        await work.fail_incomplete()
        if not progress.failures:
            progress.done_bytes = progress.total_bytes
        sound = [item.key for item in work.sound().values()]
        progress.pinned = bool(pin and sound)
        if pin and sound and not await self._shared.pins.add(pin, sound, self.order.pin_seconds, self.owner):
            self.reason = "the pin could not be saved, and lasts only until the daemon stops. See its log."
        return "failed" if progress.failures or self.reason else "done"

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

    async def _hold_wanted(self, work: JobWork) -> None:
        whole = {item.key for item in work.items.values() if item.whole}
        self._hold(whole, work.pages_outside(whole))
        await self._save_state()

    def _hold(self, keys: set[str], pages: dict[tuple[str, int], int]) -> None:
        """Hold these objects and these pages, in place of what the job held."""
        for key in keys ^ self._held:
            self._cache.hold(key, +1 if key in keys else -1)
        for held, change in ((pages, +1), (self._held_pages, -1)):
            for name, bits in held.items():
                self._cache.hold_pages(*name, bits, change)
        self._held, self._held_pages = keys, pages

    async def _end(self, state: str) -> None:
        self._hold(set(), {})
        if self._comparisons is not None:
            self._comparisons.close()
            self._comparisons = None
        self.touched = self._context.clock.wall()
        self.state, self.read_list, self._work = state, ReadList(), None
        if not (self.order.dry_run or self._left_for_later):
            log.info("job %s has ended: %s", self.id, self.reason or state, extra={"event": f"job_{state}"})
            await asyncio.shield(self._context.tasks.spawn("job", self._save_end(), must_finish=True))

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
        fields = {
            "id": self.id,
            "order": asdict(self.order),
            "state": self.state,
            "reason": self.reason,
            "created": self.created,
            "owner": self.owner,
            "held": list(self._held),
            "held_pages": list(self._held_pages),
            "urls_lost": self._withheld,
            "tally": vars(self.progress) | {"failures": list(self.progress.failures.items())},
        }
        page_sets = b"".join(pages.to_bytes(_PAGE_SET_BYTES) for pages in self._held_pages.values())
        await self._shared.folder.save(f"{self.id}.saved", fields, [zlib.compress(page_sets, 1)] if page_sets else [])

    async def forget(self) -> None:
        await self._shared.folder.remove(f"{self.id}.saved")

    @classmethod
    def restore(cls, shared: JobContext, saved: SavedFile, reads: SavedFile | None) -> "Job":
        fields = saved.fields
        job = cls(shared, fields["id"], JobOrder(**fields["order"]), fields.get("owner", ""))
        job.state, job.reason, job.created = fields["state"], fields["reason"], fields["created"]
        job.progress = JobProgress(**fields["tally"] | {"failures": dict(fields["tally"]["failures"])})
        job._withheld, job.touched = fields["urls_lost"], job.created
        if job.live and reads is None:
            job.state, job.reason = "failed", "its list of files was lost in a restart. Run it again."
        elif job.live and reads is not None:
            job.state = "sizing"
            job._restore_reads(reads)
            if "held_pages" in fields:  # Without that key, "held" also names objects of which few pages are wanted.
                page_sets = io.BytesIO(saved.data and zlib.decompress(saved.data))
                pages = {
                    (version_id, n): int.from_bytes(page_sets.read(_PAGE_SET_BYTES))
                    for version_id, n in fields["held_pages"]
                }
                job._hold(set(fields["held"]), pages)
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
        self.progress = JobProgress(files=len(read_list.urls), failures=lost)
