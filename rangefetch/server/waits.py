"""The waits under way, as `status`, a job and a waiting Client are told of them."""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass

from rangefetch.clock import Clock
from rangefetch.protocol.messages import WaitInfo
from rangefetch.server.call import Call
from rangefetch.server.callers import describe
from rangefetch.stats import Wait, Waits

_MOST = 10
_STALLED = 2.0  # Less than a Client waits before it asks.


@dataclass
class WaitReports:
    _waits: Waits
    _clock: Clock

    async def oldest(self) -> list[WaitInfo]:
        """Readers' waits, and then one for each job that is stalled."""
        of_jobs = {wait.caller.job: wait for wait in reversed(self._stalled(self._waits.of_jobs)) if wait.caller.job}
        return await self._describe([*_oldest(self._waits.of_readers), *_oldest(of_jobs.values())])

    async def of_job(self, id: str) -> list[WaitInfo]:
        return await self._describe(self._stalled(wait for wait in self._waits.of_jobs if wait.caller.job == id)[:1])

    async def of_run(self, run: object) -> list[WaitInfo]:
        """The oldest stalled wait of a reader by URL, which cannot ask as a Client does."""
        by_url = (wait for wait in self._waits.of_readers if wait.run is run and not wait.caller.pid)
        return await self._describe(self._stalled(by_url)[:1])

    async def serve(self, call: Call) -> dict[str, list[WaitInfo]]:
        """The oldest stalled wait of the process that asks."""
        own = (wait for wait in self._waits.of_readers if wait.caller == call.caller)
        return {"waits": await self._describe(self._stalled(own)[:1])}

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
