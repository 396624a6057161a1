"""The waits under way, as `status`, a job and a waiting Client are told of them."""

import heapq
import math
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any

from rangefetch.clock import Clock
from rangefetch.protocol.messages import WaitInfo
from rangefetch.server.call import Call
from rangefetch.server.callers import describe
from rangefetch.shards.siblings import Siblings
from rangefetch.stats import Caller, Wait, Waits

_MOST = 10
_ANSWER_WITHIN = 0.5
_STALLED = 2.0  # Less than a Client waits before it asks.


@dataclass
class WaitReports:
    _waits: Waits
    _clock: Clock
    _siblings: Siblings

    async def oldest(self) -> list[WaitInfo]:
        """Readers' waits, and then one for each job that is stalled."""
        found = await self._of_all(WaitReports.own_oldest)
        of_jobs = {wait["job"]: wait for wait in reversed(found) if wait["job"]}
        return [wait for wait in found if not wait["job"]][:_MOST] + list(reversed(of_jobs.values()))[:_MOST]

    async def own_oldest(self) -> list[WaitInfo]:
        of_jobs = {wait.caller.job: wait for wait in reversed(self._stalled(self._waits.of_jobs)) if wait.caller.job}
        return await self._describe([*_oldest(self._waits.of_readers), *_oldest(of_jobs.values())])

    async def of_job(self, id: str) -> list[WaitInfo]:
        return (await self._of_all(WaitReports.own_of, Caller(job=id)))[:1]

    async def of_run(self, run: object) -> list[WaitInfo]:
        """The oldest stalled wait of a reader by URL, which cannot ask as a Client does."""
        by_url = (wait for wait in self._waits.of_readers if wait.run is run and not wait.caller.pid)
        return await self._describe(self._stalled(by_url)[:1])

    async def serve(self, call: Call) -> dict[str, list[WaitInfo]]:
        """The oldest stalled wait of the process that asks."""
        return {"waits": (await self._of_all(WaitReports.own_of, call.caller))[:1]}

    async def own_of(self, caller: Caller) -> list[WaitInfo]:
        waits = self._waits.of_jobs if caller.job else self._waits.of_readers
        return await self._describe(self._stalled(wait for wait in waits if wait.caller == caller)[:1])

    async def _of_all(
        self, method: Callable[..., Coroutine[Any, Any, list[WaitInfo]]], *given: object
    ) -> list[WaitInfo]:
        """The oldest first."""
        answers = await self._siblings.those_in_time(_ANSWER_WITHIN, method, *given)
        return sorted((wait for some in answers.values() for wait in some), key=lambda wait: -wait["seconds"])

    def _stalled(self, waits: Iterable[Wait]) -> list[Wait]:
        latest = self._clock.now() - _STALLED
        found = (wait for wait in waits if wait.since <= latest and wait.describe().stalled >= _STALLED)
        return sorted(found, key=lambda wait: wait.since)

    async def _describe(self, waits: list[Wait]) -> list[WaitInfo]:
        now, states = self._clock.now(), [wait.describe() for wait in waits]
        return [
            {
                "reader": await describe(wait.caller),
                "pid": wait.caller.pid,
                "job": wait.caller.job,
                "url": state.url,
                "origin": wait.origin,
                "seconds": round(now - wait.since, 3),
                "stalled_seconds": round(state.stalled, 3),
                "cause": state.cause,
                "tries": state.tries,
                "gives_up_in_seconds": round(state.gives_up_in, 3) if math.isfinite(state.gives_up_in) else None,
            }
            for wait, state in zip(waits, states, strict=True)
        ]


def _oldest(waits: Iterable[Wait]) -> list[Wait]:
    return heapq.nsmallest(_MOST, waits, key=lambda wait: wait.since)
