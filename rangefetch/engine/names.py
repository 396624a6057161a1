"""Recognising a version by a name that the daemon has no record of.

A version's name comes from the first reply about it. After the loss of a cache another replica may answer first, and
a reader's name for the version then differs although the object does not.
"""

import asyncio
import contextlib

from rangefetch.engine.context import EngineContext
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import Reader
from rangefetch.engine.state import Answer, ObjectState, Verdict
from rangefetch.engine.work import Work
from rangefetch.errors import Error, NotFound
from rangefetch.origin.attempt import Again
from rangefetch.origin.backend import Demand
from rangefetch.origin.faults import Fault, fault_of
from rangefetch.origin.retry import Progress
from rangefetch.origin.target import Replica
from rangefetch.origin.version import ProbeResult
from rangefetch.ranges import PAGE


async def learn_names(context: EngineContext, handle: ObjectHandle, name: str, reader: Reader) -> None:
    """Learn how the replicas label this version, until a label explains `name` or all have answered."""
    target, version, now = handle.target, handle.version, context.clock.now
    work = Work[None](context, target, Demand(reader.urgent, reader.pays, reader.via, version.private))

    async def ask(replica: Replica) -> None:
        state, progress = ObjectState(context.timing), Progress(work.progress.demand, now())

        async def review(answer: ProbeResult | Error) -> None:
            if isinstance(answer, Error):
                heard = Answer.MISSING if isinstance(answer, NotFound) else Answer.UNCLEAR
                fault = fault_of(answer, target)
            elif not version.admits(found := answer.version):
                return
            else:
                version.learn_labels(found)
                if replica.name not in found.validators and not handle.is_called(name):
                    progress.widen(Demand(urgent=False, suspects_change=True))  # The parent then asks the origin again.
                    raise Again(Fault("changed", f"the parent has reached only a mirror, which has {found}"))
                if found.validator or target.immutable or not found.size or handle.is_called(name):
                    return
                heard, fault = (
                    Answer.UNLABELLED,
                    Fault("changed", f"{found}, which may not be the version that was read"),
                )
            if state.hear(heard, now(), now() - progress.asked_at) is Verdict.ASK_AGAIN:
                raise Again(fault, believed_in=state.believed_in())

        work.progress.behind = work.progress.behind or progress
        with contextlib.suppress(NotFound):  # This node may have no way to the origin, so a parent is asked for that.
            await context.origins.probe(
                target.only(replica, through_parent=not replica.name), progress, (0, PAGE), review
            )

    async def ask_all() -> None:
        unknown = [one for one in target.replicas if not (version.validators.get(one.name) and version.sample)]
        pending = {context.tasks.spawn("probe", ask(replica)) for replica in unknown}
        try:
            while pending and not handle.is_called(name):
                _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in pending:
                task.cancel()

    await work.launch("probe", ask_all()).finish(reader, handle)
