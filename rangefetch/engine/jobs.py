"""The daemon's prefetch jobs, plans and pins."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rangefetch.cache.workers import Workers
from rangefetch.engine.job import Job, Shared, read_order
from rangefetch.engine.pins import Pins
from rangefetch.engine.plans import Plan
from rangefetch.engine.saved import Folder
from rangefetch.errors import Invalid, NotFound, printable
from rangefetch.protocol.pieces import MAX_READS, Piece

if TYPE_CHECKING:
    from rangefetch.engine.engine import Engine

_MAX_JOBS = 64
_MAX_PLANS = 64
_ENDED_KEPT = 50
_FAILURES_KEPT = 100_000  # Beyond the newest job's.
_MAX_WEIGHT = 96 * 1024 * 1024  # Of a job's reads, and of all plans' together: some 20 million at random.
_MAX_UNREACHED = 16_000_000
_ABANDONED = 600.0


class Jobs:
    def __init__(self, engine: "Engine") -> None:
        worker = Workers(1)
        self.pins = Pins(engine, Folder(engine.cache, "pins", worker))
        self._engine = engine
        self._shared = Shared(engine, Folder(engine.cache, "jobs", worker), self.pins, self._promised)
        self._jobs: dict[str, Job] = {}
        self._plans: dict[str, Plan] = {}
        self._lost = False
        self._tending: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await self._load()
        self._engine.cache.catalog.on_loss.append(lambda: setattr(self, "_lost", True))
        self._tending = asyncio.create_task(self._tend())

    async def close(self) -> None:
        """Jobs stay on disk as they are, and go on at the next start."""
        entries: list[Job | Plan] = [*self._jobs.values(), *self._plans.values()]
        tasks = [task for task in (self._tending, *(entry.task for entry in entries if entry.live)) if task]
        for task in tasks:
            task.cancel()
        if tasks := tasks + [entry.task for entry in entries if entry.task]:
            await asyncio.wait(tasks, timeout=2)

    async def _load(self) -> None:
        await self.pins.load()
        folder = self._shared.folder
        documents = await folder.load()
        states = [found.fields for name, found in documents.items() if not name.endswith(".reads.saved")]
        for fields in sorted(states, key=lambda fields: fields["created"]):
            reads = f"{fields['id']}.reads.saved"
            if fields["id"] not in self._jobs and reads not in folder.newer:
                job = self._jobs[fields["id"]] = Job.restore(self._shared, fields, documents.get(reads))
                if job.live:
                    job.resume()
        for name in documents:  # A crash can come between a job's two files.
            id, _, kind = name.partition(".")
            unwanted = id not in self._jobs or not self._jobs[id].live
            if kind == "reads.saved" and unwanted and f"{id}.saved" not in folder.newer:
                await folder.remove(name)

    async def _tend(self) -> None:
        while True:
            await asyncio.sleep(0.25)
            await self.pins.expire()
            if self._lost:  # The cache's folder is new, or has only now become usable.
                self._lost = False
                await self._load()
                await self.pins.save_all()
                for job in list(self._jobs.values()):
                    await job.save()
            await self._prune()

    async def _prune(self) -> None:
        for plan in [plan for plan in self._plans.values() if not plan.live][:-_ENDED_KEPT]:
            del self._plans[plan.id]
        ended = failures = 0
        for job in sorted(self._jobs.values(), key=lambda job: -job.touched):
            if job.state == "receiving" and time.time() - job.touched > _ABANDONED:
                await job.cancel()
            elif not job.live:
                if ended >= _ENDED_KEPT or failures > _FAILURES_KEPT:
                    del self._jobs[job.id]
                    await job.forget()
                ended, failures = ended + 1, failures + len(job.tally.failures)

    def _promised(self, asking: Job) -> Mapping[str, int]:
        promised: Counter[str] = Counter()
        for job in self._jobs.values():
            if job is not asking:
                promised |= Counter(job.outstanding())
        return promised

    def _live_plans(self) -> list[Plan]:
        return [plan for plan in self._plans.values() if plan.live]

    def create(self, fields: Any) -> Job | Plan:
        """An empty job or plan, which then receives its reads."""
        if not isinstance(fields, dict) or fields.get("kind") not in ("job", "plan"):
            raise Invalid('the body must be a JSON object whose "kind" is "job" or "plan"')
        order, id = read_order(fields), secrets.token_hex(4)
        order = replace(order, name=printable(order.name, 200))
        if fields["kind"] == "plan":
            if len(plans := self._live_plans()) >= _MAX_PLANS:  # Most likely they were abandoned.
                min(plans, key=lambda plan: plan.followed_at).cancel()
            self._plans[id] = Plan(self._engine, id, order.name, lambda: len(self._live_plans()))
            return self._plans[id]
        if order.pin is not None:
            self.pins.check(order.pin)
        if sum(job.live for job in self._jobs.values()) >= _MAX_JOBS:
            raise Invalid(f"{_MAX_JOBS} jobs are running, which is the limit. Wait for one, or cancel one.")
        self._jobs[id] = Job(self._shared, id, order)
        return self._jobs[id]

    def find(self, id: str) -> Job | Plan:
        if entry := self._jobs.get(id) or self._plans.get(id):
            return entry
        raise NotFound(f"there is no job '{printable(id, 40)}'. `rangefetch jobs` lists them.")

    async def receive(self, entry: Job | Plan, piece: Piece) -> bool:
        """False if a plan has no room for the piece yet."""
        if not entry.live:
            return True
        if isinstance(entry, Plan):
            crowded = sum(plan.itinerary.weight for plan in self._live_plans()) > _MAX_WEIGHT
            if entry.unreached >= (MAX_READS if crowded else _MAX_UNREACHED):
                return False
        elif entry.itinerary.weight > _MAX_WEIGHT:
            await entry.cancel()
            raise Invalid(f"{entry.itinerary.count:,} ranges are too many for one job. Split it, or use --follow.")
        await entry.receive(piece)
        return True

    async def cancel(self, entry: Job | Plan) -> None:
        if isinstance(entry, Plan):
            entry.cancel()
        else:
            await entry.cancel()

    async def unpin(self, name: str) -> dict[str, Any]:
        for job in self._jobs.values():
            if job.live and job.order.pin == name and not job.order.dry_run:
                raise Invalid(
                    f"job {job.id} is still making the pin '{name}'. Wait for it, or cancel it with "
                    f"`rangefetch jobs --cancel {job.id}`."
                )
        return await self.pins.remove(name)

    def summaries(self) -> list[dict[str, Any]]:
        """The jobs, oldest first."""
        return [job.describe() for job in self._jobs.values() if not job.order.dry_run]

    def plans(self) -> list[dict[str, Any]]:
        return [plan.describe() for plan in self._live_plans()]
