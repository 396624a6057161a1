"""Recognising a version by a name that the daemon has no record of.

A version's ETag comes from the first reply about it. After the loss of a cache another replica may answer first, and
a reader's ETag then differs although the object does not.
"""

import asyncio
import itertools
from dataclasses import replace

from rangefetch.clock import Clock
from rangefetch.engine.doubt import missing_patience_within
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import Reader, SharedTask
from rangefetch.errors import Error, NotFound
from rangefetch.origin.faults import Fault, backoff
from rangefetch.origin.origins import Origins
from rangefetch.origin.target import Replica
from rangefetch.stats import Stats
from rangefetch.tasks import Tasks


async def learn_names(
    handle: ObjectHandle, etag: str, reader: Reader, origins: Origins, clock: Clock, stats: Stats, tasks: Tasks
) -> None:
    """Learn how the replicas label this version, until one's label explains `etag` or all have answered."""
    target, version, shared = handle.target, handle.version, SharedTask[None](handle.target, reader, clock, stats)
    believed_at = clock.now() + missing_patience_within(reader.deadline)

    async def ask(replica: Replica) -> None:
        for failures in itertools.count(1):
            shared.state.tries += 1
            try:
                found = await origins.probe_replica(target, replica, replace(shared.state), version.private)
            except Error as error:
                lacking, fault = isinstance(error, NotFound), Fault(error.reason, str(error))
            else:
                if not version.admits(found):
                    return
                version.learn(replica.name, found.validator)
                version.sample = version.sample or found.sample
                if found.validator or target.immutable or not found.size or handle.is_called(etag):
                    return
                lacking, fault = True, Fault("changed", f"{found}, which may not be the version that was read")
            if lacking and clock.now() >= believed_at:
                return
            shared.state.faults[replica.name] = fault
            await asyncio.sleep(backoff(failures))

    async def ask_all() -> None:
        unknown = [one for one in target.replicas if not (version.validators.get(one.name) and version.sample)]
        asking = [tasks.spawn("probe", ask(replica)) for replica in unknown]
        try:
            while not handle.is_called(etag) and (pending := [task for task in asking if not task.done()]):
                await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in asking:
                task.cancel()

    shared.attach(tasks.spawn("probe", ask_all()))
    await shared.finish(reader, clock.now(), str(handle))
