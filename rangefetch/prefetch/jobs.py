"""The daemon's prefetch jobs, plans and pins."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from rangefetch.errors import Invalid, NotFound, printable
from rangefetch.prefetch.context import PrefetchContext
from rangefetch.prefetch.job import Job, JobContext, JobOrder
from rangefetch.prefetch.pins import Pins
from rangefetch.prefetch.plan import Plan
from rangefetch.prefetch.pool import RateLimits
from rangefetch.protocol.messages import JobInfo, PinInfo
from rangefetch.protocol.pieces import MAX_READS, Piece
from rangefetch.shards.siblings import together

_MAX_JOBS = 64
_MAX_PLANS = 64
_ENDED_KEPT = 50
_FAILURES_KEPT = 100_000  # Of the ended jobs other than the newest.
_MAX_WEIGHT = 96 * 1024 * 1024  # Of a job's reads, and of all plans' together: some 20 million at random.
_MAX_UNREACHED = 16_000_000
_ABANDONED = 600.0
_BETWEEN_SAVES = 5.0


class Jobs:
    def __init__(self, context: PrefetchContext) -> None:
        self.pins = Pins(context)
        self._context = context
        folder = context.cache.saved_folder("jobs")
        self._shared = JobContext(context, folder, self.pins, asyncio.Lock())
        context.siblings.provide(self.pins, RateLimits(context.clock))
        self._jobs: dict[str, Job] = {}
        self._plans: dict[str, Plan] = {}

    async def load(self) -> None:
        """Add the pins and jobs on disk to those known, and resume the jobs that had not ended."""
        self._generation = self._context.cache.generation
        await self.pins.load()
        folder = self._shared.folder
        saved = await folder.load()
        states = [found for name, found in saved.items() if not name.endswith(".reads.saved")]
        for state in sorted(states, key=lambda state: state.fields["created"]):
            id = state.fields["id"]
            if id not in self._jobs and f"{id}.reads.saved" not in folder.newer:
                job = self._jobs[id] = Job.restore(self._shared, state, saved.get(f"{id}.reads.saved"))
                if job.live:
                    await together(map(job.hold_in, self._context.siblings.shards))
                    job.resume()
        for name in saved:  # A crash can come between a job's two files.
            id, _, kind = name.partition(".")
            unwanted = id not in self._jobs or not self._jobs[id].live
            if kind == "reads.saved" and unwanted and f"{id}.saved" not in folder.newer:
                await folder.remove(name)

    async def keep_up(self) -> None:
        """Expire pins, forget old jobs, and save what a failing disk or a new folder lacks, for ever."""
        now, save_at = self._context.clock.now, 0.0
        while True:
            await self._context.cache.changed(1.0)  # Pins expire by the wall clock, which a timer cannot follow.
            if now() >= save_at:
                save_at = now() + _BETWEEN_SAVES
                await self._shared.folder.catch_up()
                await self.pins.catch_up()
            await self.pins.expire()
            if self._generation != self._context.cache.generation:
                await self.load()
                await self.pins.save_all()
                for job in list(self._jobs.values()):
                    await job.save()
            await self._prune()

    async def _prune(self) -> None:
        for plan in [plan for plan in self._plans.values() if not plan.live][:-_ENDED_KEPT]:
            del self._plans[plan.id]
        ended = failures = 0
        for job in sorted(self._jobs.values(), key=lambda job: -job.touched):
            if job.state == "receiving" and self._context.clock.wall() - job.touched > _ABANDONED:
                await job.cancel()
            elif not job.live:
                if ended >= _ENDED_KEPT or failures > _FAILURES_KEPT:
                    del self._jobs[job.id]
                    await job.forget()
                ended, failures = ended + 1, failures + len(job.progress.failures)

    async def hold_in(self, shard: int) -> None:
        """Give a shard that has just started the pins and the jobs' holds. Whoever made a plan has to make it again."""
        self._plans, lost = {}, self._plans
        for plan in lost.values():
            plan.cancel()
        await self.pins.hold_in(shard)
        for job in list(self._jobs.values()):
            await job.hold_in(shard)

    async def refresh_plans(self, id: str) -> None:
        """Somebody asks about the plan with this id, or with no id about all."""
        for plan in self._live_plans():
            if id == plan.id:
                plan.note_sender()
            if id in ("", plan.id):
                await plan.refresh()

    def _live_plans(self) -> list[Plan]:
        return [plan for plan in self._plans.values() if plan.live]

    def create(self, fields: Mapping[str, Any], owner: str) -> Job | Plan:
        """An empty job or plan, which then receives its reads."""
        if fields.get("kind") not in ("job", "plan"):
            raise Invalid('the body must be a JSON object whose "kind" is "job" or "plan"')
        try:
            order = msgspec.convert(fields, JobOrder)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise Invalid(f"the body does not describe a job: {error}") from None
        order, id = replace(order, name=printable(order.name, 200)), secrets.token_hex(4)
        if fields["kind"] == "plan":
            if len(plans := self._live_plans()) >= _MAX_PLANS:  # Most likely they were abandoned.
                counts = Counter([owner, *(plan.owner for plan in plans)])  # The user who has the most loses one.
                min(plans, key=lambda plan: (-counts[plan.owner], plan.followed_at)).cancel()
            self._plans[id] = Plan(self._context, id, order.name, owner, attended=bool(fields.get("attended")))
            return self._plans[id]
        if order.pin is not None:
            self.pins.check(order.pin)
        if sum(job.live for job in self._jobs.values()) >= _MAX_JOBS:
            raise Invalid(f"{_MAX_JOBS} jobs are running, which is the limit. Wait for one, or cancel one.")
        self._jobs[id] = Job(self._shared, id, order, owner)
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
            crowded = sum(plan.weight for plan in self._live_plans()) > _MAX_WEIGHT
            if entry.unreached >= (MAX_READS if crowded else _MAX_UNREACHED):
                return False
        elif entry.read_list.weight > _MAX_WEIGHT:
            await entry.cancel()
            raise Invalid(f"{entry.read_list.count:,} ranges are too many for one job. Split it, or use --follow.")
        await entry.receive(piece)
        return True

    async def cancel(self, entry: Job | Plan) -> None:
        if isinstance(entry, Plan):
            entry.cancel()
        else:
            await entry.cancel()

    def _makers_of(self, pin: str) -> list[Job]:
        return [job for job in self._jobs.values() if job.live and job.order.pin == pin and not job.order.dry_run]

    def owner_of_pin(self, name: str) -> str | None:
        """A name belongs to the first job that asks for it. None if the name is free."""
        owner = self.pins.owner_of(name)
        return next((job.owner for job in self._makers_of(name)), None) if owner is None else owner

    async def unpin(self, name: str) -> PinInfo:
        if makers := self._makers_of(name):
            raise Invalid(
                f"job {makers[0].id} is still making the pin '{name}'. Wait for the job, or cancel it with "
                f"`rangefetch jobs --cancel {makers[0].id}`."
            )
        return await self.pins.remove(name)

    def summaries(self) -> list[JobInfo]:
        """The jobs, oldest first."""
        return [job.describe() for job in self._jobs.values() if not job.order.dry_run]

    def plans(self) -> list[JobInfo]:
        return [plan.describe() for plan in self._live_plans()]
