"""Asking a parent until it answers, and doing without it while it is down."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any, TypeVar

from rangefetch import urls
from rangefetch.clock import Clock
from rangefetch.errors import Denied, Error, NotFound, ObjectChanged, Unavailable
from rangefetch.origin.backend import Request
from rangefetch.origin.faults import Fault
from rangefetch.origin.probe import ProbeResult
from rangefetch.origin.stores.parent import ParentBackend, StillWaiting
from rangefetch.stats import Stats

log = logging.getLogger(__name__)

T = TypeVar("T")

_TRIES = 3  # Going to the origin fails no read, so that may be decided quickly.
_RETRY_DOWN_AFTER = 5.0
_STUCK_AFTER = 1.0
_MISSED_FOR = 60.0


class _ParentDown(Exception):
    pass


class Parent:
    def __init__(self, backend: ParentBackend, clock: Clock, stats: Stats) -> None:
        self.label = backend.label
        self.down = False
        self._backend = backend
        self._clock = clock
        self._stats = stats
        self._counts = stats.origin(self.label)
        self._retry_at = 0.0
        self._missed_until = 0.0
        self._has_answered = False

    async def fetch(self, request: Request, direct: Callable[[], Coroutine[Any, Any, T]]) -> ProbeResult | T:
        """Pages within one segment, of the version `request.known` if that is given, or else the result of `direct`.

        A node may have no way to the origin, or no right to read there. So the parent is asked again for as long as
        `direct` gets nowhere, and the origin's refusal counts only once the parent has been missed for a while.
        """
        with contextlib.suppress(_ParentDown):
            return await self._ask(request)
        again = replace(request, state=replace(request.state, faults={}))
        returned = asyncio.create_task(self._ask_when_stuck(again, request))
        bypass = asyncio.create_task(self._bypass(direct))
        try:
            await asyncio.wait([returned, bypass], return_when=asyncio.FIRST_COMPLETED)
            error = bypass.exception() if bypass.done() else None
            return returned.result() if returned.done() and (error or not bypass.done()) else bypass.result()
        finally:
            for task in (returned, bypass):
                if not task.cancel() and not task.cancelled():
                    task.exception()

    async def _bypass(self, direct: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """A refusal that does not count yet may pass, so the origin is asked again meanwhile."""
        while True:
            try:
                return await direct()
            except Error as error:
                if isinstance(error, NotFound | ObjectChanged) or self._clock.now() >= self._missed_until:
                    raise
            await asyncio.sleep(_STUCK_AFTER)

    async def _ask_when_stuck(self, request: Request, watched: Request) -> ProbeResult:
        while True:
            await asyncio.sleep(_STUCK_AFTER)
            if self._clock.now() - watched.state.progress_at >= _STUCK_AFTER:
                with contextlib.suppress(_ParentDown):
                    return await self._ask(request)

    async def _ask(self, request: Request) -> ProbeResult:
        if self.down:
            if self._clock.now() < self._retry_at:
                raise _ParentDown
            self._retry_at = self._clock.now() + _RETRY_DOWN_AFTER  # Only this read finds out whether it is back.
        state, url, failures = request.state, urls.redact(request.replica.public_url), 0
        while True:
            state.tries += 1
            self._counts.requests += 1
            began, paused = self._clock.now(), self._clock.paused()
            try:
                reply = await self._backend.read(request)
                break
            except StillWaiting as fault:
                self._answered(request, began)
                state.faults[""], state.refetches = fault, False  # It has dropped its copy, and is fetching.
                await asyncio.sleep(0.05)
            except Fault as fault:
                if self._clock.paused() - paused <= 1.0:
                    weight = _TRIES if self.down or fault.reason == "loop" else 2 if fault.reason == "timeout" else 1
                    self._failed(url, fault, failures := failures + weight)
                    await asyncio.sleep(0.1 * (failures - 1))
            except Error as error:
                self._answered(request, began)
                if request.known is None or not isinstance(error, Unavailable) or error.reason == "range_ignored":
                    raise
                state.faults[""] = Fault(error.reason, str(error))  # The parent has less patience with a new object.
                await asyncio.sleep(_STUCK_AFTER)
        assert reply.version is not None
        self._answered(request, began)
        self._counts.answered(state.answered_in)
        if request.known is not None and not request.known.admits(reply.version):
            raise ObjectChanged(f"{url}: the parent has {reply.version}, where the object had {request.known}.")
        state.progress_at = self._clock.now()
        state.faults.clear()
        return ProbeResult(reply.version, reply.head.start, bytes(await reply.body.receive()))

    def _answered(self, request: Request, began: float) -> None:
        self.down, self._has_answered, request.state.answered_in = False, True, self._clock.now() - began

    def _failed(self, url: str, fault: Fault, failures: int) -> None:
        """Count a fault, and raise unless the parent should be asked again."""
        self._stats.fail(self.label, self._clock.wall(), url, fault.reason, fault.detail)
        if fault.reason in ("certificate", "protocol") and not self._has_answered:
            raise Denied(f"{url}: the parent cannot be used: {fault.detail}.") from None
        if failures >= _TRIES:
            message = "the parent %s failed (%s), so reads go to the origin"
            log.warning(message, self.label, fault.detail, extra={"event": "parent_down"})
            if self._has_answered and not self.down:
                self._missed_until = self._clock.now() + _MISSED_FOR
            self.down, self._retry_at = True, self._clock.now() + _RETRY_DOWN_AFTER
            raise _ParentDown from None
        self._counts.retries += 1
