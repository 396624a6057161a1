"""The control routes of prefetch jobs, plans and pins.

POST   /-/jobs            makes an empty job or plan
POST   /-/jobs/ID/reads   adds a piece of its reads; the last piece starts a job
GET    /-/jobs            all jobs, plans and pins
GET    /-/jobs/ID         one, with each failure once it has ended
DELETE /-/jobs/ID         cancels it
POST   /-/unpin           ends a pin
"""

from typing import Any

from rangefetch.engine.job import Job
from rangefetch.engine.plans import Plan
from rangefetch.protocol.pieces import Piece
from rangefetch.server.call import Call


def _in_full(entry: Job | Plan) -> dict[str, Any]:
    failures = sorted(entry.tally.failures.items()) if isinstance(entry, Job) and not entry.live else []
    return entry.describe() | {
        "errors": [why for _, why in failures],
        "failed_files": [n for n, _ in failures],
    }


async def show(call: Call) -> dict[str, Any]:
    jobs = call.engine.jobs
    if call.path:
        return _in_full(jobs.find(call.path))
    return {"jobs": jobs.summaries(), "plans": jobs.plans(), "pins": jobs.pins.summaries()}


async def submit(call: Call) -> dict[str, Any]:
    body, jobs = await call.json(), call.engine.jobs
    if not call.path:
        return jobs.create(body).describe()
    entry = jobs.find(call.path.removesuffix("/reads"))
    accepted = await jobs.receive(entry, Piece.from_json(body))
    return entry.describe() | {"accepted": accepted}


async def cancel(call: Call) -> dict[str, Any]:
    entry = call.engine.jobs.find(call.path)
    await call.engine.jobs.cancel(entry)
    return _in_full(entry)


async def unpin(call: Call) -> dict[str, Any]:
    return await call.engine.jobs.unpin(str((await call.json()).get("name", "")))


ROUTES = {
    ("GET", "jobs"): show,
    ("POST", "jobs"): submit,
    ("DELETE", "jobs"): cancel,
    ("POST", "unpin"): unpin,
}
