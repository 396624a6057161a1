"""One job's life, and its stored form.

receiving -> sizing -> fetching -> done, or failed if anything is missing
                    -> refused, if it cannot fit
Any of the first three can be cancelled. A dry run ends after sizing, in the state that it foresees.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from rangefetch import urls
from rangefetch.engine.itinerary import Itinerary
from rangefetch.engine.pins import Pins, keep
from rangefetch.engine.prefetch import Prefetch, Tally
from rangefetch.engine.saved import Document, Folder
from rangefetch.errors import Invalid
from rangefetch.protocol.pieces import Columns, Piece
from rangefetch.units import format_size

if TYPE_CHECKING:
    from rangefetch.engine.engine import Engine

log = logging.getLogger(__name__)

_ROUNDS = 3
_LIVE = ("receiving", "sizing", "fetching")


@dataclass(frozen=True, slots=True)
class Order:
    name: str = ""
    pin: str | None = None
    pin_seconds: float | None = None
    rate: int | None = None
    dry_run: bool = False


@dataclass(frozen=True, slots=True)
class Shared:
    """What all jobs have in common."""

    engine: "Engine"
    folder: Folder
    pins: Pins
    promised: Callable[["Job"], Mapping[str, int]]
    """What the other jobs have yet to fetch, by key."""


class Job:
    def __init__(self, shared: Shared, id: str, order: Order) -> None:
        self.id = id
        self.order = order
        self.state = "receiving"
        self.reason = ""
        self.created = self.touched = time.time()
        self.itinerary = Itinerary()
        self.tally = Tally()
        self.task: asyncio.Task[None] | None = None
        self._shared = shared
        self._engine = shared.engine
        self._work: Prefetch | None = None
        self._held: set[str] = set()
        self._withheld = 0
        """How many URLs a restart has taken."""

    @property
    def live(self) -> bool:
        return self.state in _LIVE

    def outstanding(self) -> dict[str, int]:
        items = self._work.items.values() if self._work and self.state == "fetching" else ()
        return {item.key: item.missing for item in items if item.missing}

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "kind": "job",
            "name": self.order.name,
            "state": "running" if self.live else self.state,
            "phase": self.state if self.live else None,
            "reason": self.reason,
            "created": self.created,
            "pin": self.order.pin,
            "dry_run": self.order.dry_run,
            "urls_lost": self._withheld,
            **vars(self.tally),
            "failures": len(self.tally.failures),
        }

    async def receive(self, piece: Piece) -> None:
        self.touched = time.time()
        if not await self.itinerary.add(piece) or self.state != "receiving":
            return
        self.tally.files = len(self.itinerary.urls)
        if self.itinerary.complete:
            self.state = "sizing"
            self.task = asyncio.create_task(self._run(saved=False))

    def resume(self) -> None:
        self.task = asyncio.create_task(self._run(saved=True))

    async def cancel(self) -> None:
        if self.live:
            if self.task is not None:
                self.task.cancel()
            await self._end("cancelled")

    async def _run(self, *, saved: bool) -> None:
        try:
            if not saved:
                await self.save()
            await self._end(await self._prefetch())
        except Exception as bug:
            log.exception("job %s crashed", self.id)
            self.reason = f"internal error ({type(bug).__name__}); see the daemon's log"
            await self._end("failed")

    async def _prefetch(self) -> str:
        health, tally = self._engine.cache.health, self.tally
        work = self._work = Prefetch(self._engine, self.itinerary, tally, self.order.rate)
        if health.state == "sick" or self._held:
            await work.await_cache()
        if health.state != "ok":
            self.reason = f"nothing can be cached, because {health.reason.rstrip('.')}."
            return "refused"
        await work.size()
        missing = await work.count(first=True)
        probed = sum(item.probed for item in work.items.values() if item.space)
        tally.cached_bytes = max(tally.total_bytes - missing - probed, 0)
        if not work.fits(self._shared.promised(self)):
            self.reason = self._refusal()
            return "refused"
        if self.order.dry_run:
            return "failed" if tally.failures else "done"
        await self._admit(work)
        for round in range(_ROUNDS):
            await work.fetch(verify=round == 0)
            if replaced := await work.replaced():
                await work.size()
            await self._engine.watcher.settle()  # While its pages are held, so that others make way for its records.
            if not await work.count() and not replaced:
                break
        # Versions are free to change until here. One that the origin has dropped could never be completed.
        fixed = self._held if self.order.pin else set()
        keep(self._engine, fixed, +1)
        try:
            return await self._conclude(work)
        finally:
            keep(self._engine, fixed, -1)

    async def _conclude(self, work: Prefetch) -> str:
        tally = self.tally
        await work.fail_incomplete()
        if not tally.failures:
            tally.done_bytes = tally.total_bytes
        sound = [item.key for number, item in work.items.items() if number not in tally.failures]
        pin = self.order.pin
        tally.pinned = bool(pin and sound)
        if pin and sound and not await self._shared.pins.add(pin, sound, self.order.pin_seconds):
            self.reason = "the pin could not be saved, and lasts only until the daemon stops. See its log."
        return "failed" if tally.failures or self.reason else "done"

    async def _admit(self, work: Prefetch) -> None:
        # Nothing waits between `fits` and the hold, or two jobs could be promised the same room.
        excess = self.tally.needed_bytes + work.surplus() - self.tally.available_bytes
        keys = {item.key for item in work.items.values()}
        free = {key for key in keys if not self._engine.cache.ledger.is_held(key)} if excess > 0 else set()
        self._hold(keys)
        self.state = "fetching"
        if excess > 0:
            await work.shed(excess, free.__contains__)
        await self._save_state()

    def _refusal(self) -> str:
        tally, health = self.tally, self._engine.cache.health
        by_disk = health.disk_limit < health.max_size - health.overhead
        limit = (
            f"its disk has {format_size(health.free)} free, and --min-free keeps {format_size(health.floor)}"
            if by_disk
            else f"--max-size is {format_size(health.max_size)}"
        )
        if (others := health.capacity - tally.available_bytes) > health.capacity / 100 + 65536:
            limit += f"; pins and other jobs take {format_size(others)}"
        return (
            f"it does not fit: {format_size(tally.total_bytes)} ({tally.total_bytes:,} bytes) need "
            f"{format_size(tally.needed_bytes)} of cache, and there is room for "
            f"{format_size(tally.available_bytes)} ({limit}). "
            f"{'Free some space' if by_disk else 'Raise --max-size'}, end a pin, or prefetch a part of it."
        )

    def _hold(self, keys: set[str]) -> None:
        for key in keys ^ self._held:
            self._engine.cache.ledger.hold(key, +1 if key in keys else -1)
        self._held = keys

    async def _end(self, state: str) -> None:
        self._hold(set())
        self.touched = time.time()
        self.state, self.itinerary, self._work = state, Itinerary(), None
        if not self.order.dry_run:
            log.info("job %s has ended: %s", self.id, self.reason or state, extra={"event": f"job_{state}"})
            await self._save_state()
            await self._shared.folder.remove(f"{self.id}.reads.saved")

    async def save(self) -> None:
        if self.order.dry_run or self.state == "receiving":
            return
        if self.live:
            listed = self.itinerary.urls
            secret = {number for number, url in enumerate(listed) if urls.has_secrets(url)}
            pieces = [columns for _, columns in self.itinerary.pieces]
            fields = {
                "urls": [urls.redact(url) if n in secret else url for n, url in enumerate(listed)],
                "withheld": list(secret),
                "sizes": list(self.itinerary.sizes.items()),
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
            "held": list(self._held),
            "urls_lost": self._withheld,
            "tally": vars(self.tally) | {"failures": list(self.tally.failures.items())},
        }
        await self._shared.folder.save(f"{self.id}.saved", fields)

    async def forget(self) -> None:
        await self._shared.folder.remove(f"{self.id}.saved")

    @classmethod
    def restore(cls, shared: Shared, fields: Any, reads: Document | None) -> "Job":
        """One that had not ended holds its objects at once, and is resumed from sizing."""
        job = cls(shared, fields["id"], Order(**fields["order"]))
        job.state, job.reason, job.created = fields["state"], fields["reason"], fields["created"]
        job.tally = Tally(**fields["tally"] | {"failures": dict(fields["tally"]["failures"])})
        job._withheld, job.touched = fields["urls_lost"], job.created
        if job.live and reads is None:
            job.state, job.reason = "failed", "its list of files was lost in a restart. Run it again."
        elif job.live and reads is not None:
            job.state = "sizing"
            job._hold(set(fields["held"]))
            job._restore_reads(reads)
        return job

    def _restore_reads(self, reads: Document) -> None:
        itinerary, (fields, data) = self.itinerary, reads
        itinerary.urls, itinerary.sizes = fields["urls"], dict(fields["sizes"])
        for count, size in fields["pieces"]:
            itinerary.append(Columns(count, bytes(data[:size])))
            data = data[size:]
        self._withheld = len(fields["withheld"])
        why = "the daemon restarted, and it never stores a URL's query or password. Run the prefetch again."
        lost = {number: f"{itinerary.urls[number]}: {why}" for number in fields["withheld"]}
        self.tally = Tally(files=len(itinerary.urls), failures=lost)


def read_order(fields: Mapping[str, Any]) -> Order:
    """From a request's JSON."""
    order = Order(**{name: fields[name] for name in Order.__match_args__ if name in fields})
    if not (
        isinstance(order.name, str)
        and isinstance(order.pin, str | None)
        and isinstance(order.dry_run, bool)
        and (order.rate is None or (type(order.rate) is int and 0 < order.rate < 2**63))
        and (order.pin_seconds is None or (type(order.pin_seconds) in (int, float) and 0 < order.pin_seconds < 1e12))
    ):
        raise Invalid("a job takes a name and a pin (text), a rate and pin_seconds (above 0), and dry_run")
    return order
