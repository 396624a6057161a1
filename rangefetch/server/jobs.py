"""The control routes of prefetch jobs, plans and pins.

POST   /-/jobs            makes an empty job or plan
POST   /-/jobs/ID/reads   adds a piece of its reads; the last piece starts a job
GET    /-/jobs            all jobs, plans and pins
GET    /-/jobs/ID         one, with each failure once it has ended
DELETE /-/jobs/ID         cancels it
POST   /-/unpin           ends a pin
"""

from typing import Any

import msgspec

from rangefetch.errors import Invalid
from rangefetch.prefetch.job import Job
from rangefetch.prefetch.jobs import Jobs
from rangefetch.prefetch.plan import Plan
from rangefetch.protocol.messages import JobInfo, JobList, PinInfo
from rangefetch.protocol.pieces import MAX_READS, Columns, Piece
from rangefetch.server.call import Call
from rangefetch.server.callers import log_action
from rangefetch.server.owners import user_of
from rangefetch.server.waits import WaitReports

_PIECE = tuple[int, list[str], int, bytes, bool, dict[str, list[int]], dict[str, list[tuple[str, str]]]]


def _read_piece(body: dict[str, Any]) -> Piece:
    """The reverse of `Piece.to_json`."""
    try:
        number, urls, count, columns, last, sizes, digests = msgspec.convert(body.get("piece"), _PIECE)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Invalid(f"the body is not a piece of a list of reads: {error}") from None
    if not len(urls) <= count <= MAX_READS:
        raise Invalid(f"the piece has {count} reads, but needs one for each new URL and may have {MAX_READS}")
    return Piece(number, urls, Columns(count, columns), last, sizes, digests)


def _in_full(entry: Job | Plan) -> JobInfo:
    failures = sorted(entry.progress.failures.items()) if isinstance(entry, Job) and not entry.live else []
    return entry.describe() | {"errors": [why for _, why in failures], "failed_files": [n for n, _ in failures]}


class JobRoutes:
    def __init__(self, jobs: Jobs, waits: WaitReports) -> None:
        self._waits = waits
        self._jobs = jobs

    async def show(self, call: Call) -> JobInfo | JobList:
        await self._jobs.refresh_plans(call.path)
        if call.path:
            waits, info = await self._waits.of_job(call.path), _in_full(self._jobs.find(call.path))
            return info | {"waits": waits} if waits and info["state"] == "running" else info
        return {"jobs": self._jobs.summaries(), "plans": self._jobs.plans(), "pins": await self._jobs.pins.summaries()}

    async def submit(self, call: Call) -> JobInfo:
        body, user = await call.json(), await user_of(call.caller)
        if not call.path:
            user.require_right_to_pin(self._jobs, body.get("pin"), "Give your pin another name.")
            return self._jobs.create(body, user.name).describe()
        entry = self._jobs.find(call.path.removesuffix("/reads"))
        user.require_right_to(f"the job {entry.id}", entry.owner)
        accepted = await self._jobs.receive(entry, _read_piece(body))
        return entry.describe() | {"accepted": accepted}

    async def cancel(self, call: Call) -> JobInfo:
        entry, user = self._jobs.find(call.path), await user_of(call.caller)
        user.require_right_to(f"the job {entry.id}", entry.owner)
        # Clients cancel their own plans all the time, so that is not logged.
        if entry.live and (isinstance(entry, Job) or entry.owner != user.name):
            await log_action(call.caller, "cancel", f"cancelled the job {entry.id}{_of(entry.owner)}")
        await self._jobs.cancel(entry)
        return _in_full(entry)

    async def unpin(self, call: Call) -> PinInfo:
        name, user = str((await call.json()).get("name", "")), await user_of(call.caller)
        user.require_right_to_pin(self._jobs, name)
        pin = await self._jobs.unpin(name)
        await log_action(call.caller, "unpin", f"ended the pin '{pin['name']}'{_of(pin['owner'])}")
        return pin


def _of(owner: str) -> str:
    return f" of {owner}" if owner else ""
