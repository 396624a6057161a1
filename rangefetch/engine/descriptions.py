"""Asking a store for a version's digests, where the reply that taught us the version could not have them."""

import contextlib
from dataclasses import dataclass, replace

from rangefetch.cache.cache import Cache
from rangefetch.clock import Clock
from rangefetch.engine.checks import BRIEF_WAIT, SlowOrigins
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import GaveUp, Reader, SharedTask
from rangefetch.errors import Error
from rangefetch.origin.faults import FetchState
from rangefetch.origin.origins import Origins
from rangefetch.stats import Stats
from rangefetch.tasks import Tasks

_ASK_AGAIN_AFTER = 30.0


@dataclass(eq=False)
class Descriptions:
    _origins: Origins
    _cache: Cache
    _slow: SlowOrigins
    _clock: Clock
    _stats: Stats
    _tasks: Tasks

    def __post_init__(self) -> None:
        self._asking: dict[str, SharedTask[None]] = {}

    async def complete(self, handle: ObjectHandle, reader: Reader, *, pinned: bool = False) -> None:
        """A reader that could do without the origin waits for it as briefly as for a revalidation.

        If the object is `pinned`, such a reader does not ask at all.
        """
        if not handle.lacks_digests or self._origins.offline or self._clock.now() < handle.undescribed_until:
            return
        target = handle.target
        has_answered = handle.record.checked >= reader.began
        needs_origin = has_answered or bool(await self._cache.gaps(handle.record, 0, handle.record.size))
        if pinned and not needs_origin:
            return
        # A mirror can serve the read in the origin's place. A child daemon decides for itself how long it waits.
        if reader.via or (needs_origin and not target.has_mirrors):
            await self._share(handle, reader).finish(reader, self._clock.now(), str(handle))
        elif self._slow.since(target.origin) is not None:
            self._slow.note(target.origin)
            self._share(handle, replace(reader, urgent=False))
        else:
            try:
                brief = replace(reader, deadline=min(reader.deadline, BRIEF_WAIT))
                await self._share(handle, reader).finish(brief, self._clock.now(), str(handle))
            except GaveUp:
                self._slow.note(target.origin)

    def _share(self, handle: ObjectHandle, reader: Reader) -> SharedTask[None]:
        etag = handle.record.etag
        shared = self._asking.get(etag)
        if shared is None or shared.task.done() or shared.task.cancelling():
            shared = self._asking[etag] = SharedTask(handle.target, reader, self._clock, self._stats)
            shared.attach(self._tasks.spawn("probe", self._ask(handle, shared.state)))
            shared.task.add_done_callback(lambda _: self._asking.get(etag) is shared and self._asking.pop(etag))
        return shared

    async def _ask(self, handle: ObjectHandle, state: FetchState) -> None:
        with contextlib.suppress(Error):  # A refusal, or the object's removal, is for its reads to meet.
            handle.version.learn_digests(await self._origins.describe(handle.target, state, handle.version))
            self._slow.forget(handle.target.origin)
        if handle.lacks_digests:
            handle.undescribed_until = self._clock.now() + _ASK_AGAIN_AFTER
        elif not handle.gone:
            handle.save(self._cache)
