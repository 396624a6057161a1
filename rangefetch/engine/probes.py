"""Sharing the request that learns an object's version among all who wait for it."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from rangefetch.clock import Clock
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import Reader, SharedTask
from rangefetch.errors import Error
from rangefetch.origin.faults import FetchState
from rangefetch.origin.target import Replica, Target
from rangefetch.stats import Stats
from rangefetch.tasks import Tasks

_RANGE_FAULTS = {
    "server_error",
    "truncated",
    "bad_range",
    "disconnected",
    "checksum",
    "html",
    "error_text",
    "malformed",
}

_Work = Callable[[FetchState], Coroutine[Any, Any, ObjectHandle]]


@dataclass(eq=False)
class Probes:
    _clock: Clock
    _stats: Stats
    _tasks: Tasks

    def __post_init__(self) -> None:
        self._probes: dict[tuple[Replica, bool, bool, int | None], SharedTask[ObjectHandle]] = {}

    def _running(self, target: Target, reader: Reader, page: int | None = None) -> SharedTask[ObjectHandle] | None:
        shared = self._probes.get((target.replicas[0], reader.privileged, reader.pays, page))
        return None if shared is None or shared.task.done() or shared.task.cancelling() else shared

    def _share(self, target: Target, reader: Reader, work: _Work, page: int | None = None) -> SharedTask[ObjectHandle]:
        """The probe of this object that is under way, or else a new one that does `work`."""
        if (shared := self._running(target, reader, page)) is None:
            name = (target.replicas[0], reader.privileged, reader.pays, page)
            shared = self._probes[name] = SharedTask(target, reader, self._clock, self._stats)
            shared.attach(self._tasks.spawn("probe", work(shared.state), expected=(Error,)))
            shared.task.add_done_callback(lambda _: self._probes.get(name) is shared and self._probes.pop(name))
        return shared

    async def wait(self, target: Target, reader: Reader, work: _Work, page: int | None = None) -> ObjectHandle:
        """`page` is where this reader's own probe would begin."""
        joined = page is not None and self._running(target, reader) is not None
        shared, since = self._share(target, reader, work), self._clock.now()

        def range_fails() -> bool:
            reasons = {fault.reason for fault in shared.state.faults.values()}
            return shared.state.tries >= 4 and bool(reasons) and reasons <= _RANGE_FAULTS

        if not await shared.finish(reader, since, str(target), unless=range_fails if joined else None):
            # The shared probe may be failing on another reader's range. Probe ours.
            shared = self._share(target, reader, work, page)
            await shared.finish(reader, since, str(target))
        if reader.urgent:
            self._stats.wait.observe(self._clock.now() - since)
        return shared.result(str(target))
