"""Running a prefetch job or plan to its end, and sending it again if a restart of the daemon has lost it."""

import contextlib
import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping

from rangefetch.client import notices
from rangefetch.client.connection import NOTICE_AFTER
from rangefetch.client.control import ControlClient, NoSuchJob
from rangefetch.client.plans import Expected, Plan, Read, pack
from rangefetch.protocol.messages import JobInfo, JobRequest

Watch = Callable[[Iterator[JobInfo]], JobInfo]
"""Goes through a job's updates, and returns the last."""

_REFUSAL_WAIT = 2.0  # A detached job is watched for this long, so that a quick refusal is still reported.
_MOST_LOSSES = 100


def updates(control: ControlClient, id: str) -> Iterator[JobInfo]:
    """The job's state, polled until it has ended."""
    pause = 0.01
    while (job := control.job(id))["state"] == "running":
        for wait in job.get("waits", ()):
            if wait["stalled_seconds"] >= NOTICE_AFTER:
                notices.warn(notices.in_words(wait))
        yield job
        time.sleep(pause := min(pause * 1.5, 0.2))
    yield job


def run_job(
    control: ControlClient,
    request: JobRequest,
    reads: Callable[[], Iterable[Read]],
    expected: Mapping[str, Expected],
    watch: Watch | None,
) -> JobInfo:
    """The job as it ended or, without `watch`, as it began. An interrupt cancels a watched job."""
    id = ""

    def watched() -> Iterator[JobInfo]:
        nonlocal id
        for losses in itertools.count():
            id = control.create_job(request)
            try:
                for piece in pack(reads(), expected):
                    control.add_reads(id, piece)
                for job in updates(control, id):
                    if job["urls_lost"]:
                        break
                    yield job
                else:
                    return
            except NoSuchJob:
                if losses >= _MOST_LOSSES:
                    raise
            control.abandon(id)

    try:
        return (watch or _once_sized)(watched())
    except KeyboardInterrupt:
        if id and watch:
            control.abandon(id)
        raise


def _once_sized(jobs: Iterator[JobInfo]) -> JobInfo:
    job, began = next(jobs), time.monotonic()
    while job["phase"] == "sizing" and time.monotonic() - began < _REFUSAL_WAIT:
        job = next(jobs)
    return job


def run_plan(control: ControlClient, name: str, reads: Iterable[Read], watch: Watch | None) -> JobInfo:
    """With `watch`, it lasts until the reader reaches the end, however long that pauses, or until an interrupt."""
    if watch is None:
        plan = Plan(control, reads, name)
        plan.wait()
        return control.job(plan.id)

    def watched() -> Generator[JobInfo, None, None]:
        passed = 0
        while True:
            position = 0
            with Plan(control, itertools.islice(reads, passed, None), name) as plan, contextlib.suppress(NoSuchJob):
                for job in updates(control, plan.id):
                    position = job["position"]
                    if plan.error:
                        raise plan.error
                    yield job
                if job["state"] != "expired":
                    return
            passed += position

    with contextlib.closing(watched()) as jobs:
        return watch(jobs)
