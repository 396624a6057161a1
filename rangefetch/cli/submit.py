"""Handing reads to the daemon, and again if a restart has made it lose them."""

import contextlib
import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rangefetch.cli.watch import Job, updates, with_progress
from rangefetch.client.plans import Plan, Read, cancel, pack, send
from rangefetch.errors import NotFound

if TYPE_CHECKING:
    from rangefetch.client.client import Client

_VERDICT_WAIT = 2.0  # For which --detach stays, so that a quick refusal is still an exit status.
_MOST_LOSSES = 100


def run_job(
    client: "Client",
    order: Mapping[str, Any],
    reads: Callable[[], Iterable[Read]],
    sizes: Mapping[str, Sequence[int]],
    *,
    detach: bool,
) -> Job:
    """Returns the job as it ended or, with `detach`, as it began. An interrupt cancels it."""
    id = ""

    def watched() -> Iterator[Job]:
        nonlocal id
        for losses in itertools.count():
            id = client._channel.call("POST", "/-/jobs", {"kind": "job", **order})["id"]
            try:
                for piece in pack(reads(), sizes):
                    send(client, id, piece)
                for job in updates(client, id):
                    if job["urls_lost"]:
                        break
                    yield job
                else:
                    return
            except NotFound:
                if losses >= _MOST_LOSSES:
                    raise
            cancel(client, id)

    try:
        if not detach:
            return with_progress(watched())
        jobs = watched()
        job, began = next(jobs), time.monotonic()
        while job["phase"] == "sizing" and time.monotonic() - began < _VERDICT_WAIT:
            job = next(jobs)
        return job
    except KeyboardInterrupt:
        if id and not detach:
            cancel(client, id)
        raise


def run_plan(client: "Client", name: str, reads: Iterable[Read], *, detach: bool) -> Job:
    """Stays until the reader reaches the end, however long it pauses. An interrupt cancels the plan."""
    if detach:
        plan = Plan(client, reads, name)
        plan.wait()
        return next(updates(client, plan.id))

    def watched() -> Generator[Job, None, None]:
        passed = 0
        while True:
            plan, position = Plan(client, itertools.islice(reads, passed, None), name), 0
            try:
                for job in updates(client, plan.id):
                    position = job["position"]
                    if plan.error and not isinstance(plan.error, NotFound):
                        raise plan.error
                    yield job
                if job["state"] != "expired":
                    return
            except NotFound:
                pass
            finally:
                plan.cancel()
            passed += position

    with contextlib.closing(jobs := watched()):
        return with_progress(jobs)
