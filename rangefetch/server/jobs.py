"""The control routes of prefetch jobs, plans and pins.

POST   /-/jobs            makes an empty job or plan
POST   /-/jobs/ID/reads   adds a piece of its reads; the last piece starts a job
GET    /-/jobs            all jobs, plans and pins
GET    /-/jobs/ID         one, with each failure once it has ended
DELETE /-/jobs/ID         cancels it
POST   /-/unpin           ends a pin
"""

from rangefetch.prefetch.job import Job
from rangefetch.prefetch.jobs import Jobs
from rangefetch.prefetch.plans import FollowedPlan
from rangefetch.protocol.messages import JobInfo, JobList, PinInfo
from rangefetch.protocol.pieces import Piece
from rangefetch.server.call import Call


def _in_full(entry: Job | FollowedPlan) -> JobInfo:
    failures = sorted(entry.progress.failures.items()) if isinstance(entry, Job) and not entry.live else []
    return entry.describe() | {"errors": [why for _, why in failures], "failed_files": [n for n, _ in failures]}


class JobRoutes:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs

    async def show(self, call: Call) -> JobInfo | JobList:
        if call.path:
            return _in_full(self._jobs.find(call.path))
        return {"jobs": self._jobs.summaries(), "plans": self._jobs.plans(), "pins": self._jobs.pins.summaries()}

    async def submit(self, call: Call) -> JobInfo:
        body = await call.json()
        if not call.path:
            return self._jobs.create(body).describe()
        entry = self._jobs.find(call.path.removesuffix("/reads"))
        accepted = await self._jobs.receive(entry, Piece.from_json(body))
        return entry.describe() | {"accepted": accepted}

    async def cancel(self, call: Call) -> JobInfo:
        entry = self._jobs.find(call.path)
        await self._jobs.cancel(entry)
        return _in_full(entry)

    async def unpin(self, call: Call) -> PinInfo:
        return await self._jobs.unpin(str((await call.json()).get("name", "")))
