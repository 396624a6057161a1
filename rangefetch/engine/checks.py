"""Asking an origin whether it still has a known version.

A check ends at the first reply of that version. Anything else is asked again until it has lasted long enough to be
believed, and a refusal never is. Readers of cached bytes wait for a check only while its origin is answering.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from rangefetch.clock import Clock
from rangefetch.engine.doubt import Doubt, Kind, change_patience
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import Reader, SharedTask
from rangefetch.errors import Error, NotFound, Unavailable
from rangefetch.origin.faults import Fault, FetchState, fault_of
from rangefetch.origin.origins import Origins
from rangefetch.origin.probe import ProbeResult
from rangefetch.origin.target import Replica, Target
from rangefetch.origin.version import Version
from rangefetch.ranges import PAGE
from rangefetch.stats import Stats
from rangefetch.tasks import Tasks

FLAPPING = (
    "Its ETag keeps changing, as on a CDN whose nodes disagree. If the bytes never change, make it a source with "
    "immutable = true."
)

BRIEF_WAIT = 2.0
_SILENCE = 10.0
_SILENT_FOR = 30.0  # How long after a check went unanswered its origin counts as silent, and the check goes on.
_SILENT_CHECK_EVERY = 2.0
_FAILOVER = 0.1  # If a mirror's answer takes longer, every check would wait that long for the origin first.
_MOST_UNAWAITED = 256
_LEAST_PAUSE, _MOST_PAUSE = 0.05, 8.0  # Between two questions.
_MOST_PAUSE_WHILE_AWAITED = 1.5
_VERDICT_GRACE = 3.0

Conclude = Callable[[Target, ObjectHandle | None, ProbeResult | NotFound, FetchState], ObjectHandle]
"""Acts on what a check has come to believe, and returns the current version."""


class Check(SharedTask[ObjectHandle]):
    def __init__(
        self, target: Target, reader: Reader, clock: Clock, stats: Stats, deadline: float, may_last: bool
    ) -> None:
        super().__init__(target, reader, clock, stats)
        self.doubt = Doubt(deadline)
        self.started = self.doubted_at = clock.now()
        self.answers = 0
        self.news: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._may_last = may_last

    def announce(self, _: object = None) -> None:
        self.news.set_result(None)
        self.news = self.news.get_loop().create_future()

    def is_wanted(self) -> bool:
        unanswered = not self.answers and self._now() - self.wanted_at < _SILENT_FOR
        if self._may_last and (unanswered or (self.doubt.kind and self._now() - self.doubted_at < 3 * _SILENT_FOR)):
            return True
        return super().is_wanted()

    def verdict_in(self) -> float:
        return self.doubt.due_in if self.doubt.kind == "missing" else math.inf

    def time_left(self, reader: Reader, since: float) -> float:
        """A verdict can be due just as the deadline passes, and it names the cause better."""
        near = self.doubt.due_in < _VERDICT_GRACE and not reader.via
        return super().time_left(reader, since) + (_VERDICT_GRACE if near else 0.0)


class SlowOrigins:
    """The origins whose checks no reader of cached bytes waits for: they are silent, or a mirror answers late."""

    def __init__(self, clock: Clock) -> None:
        self._now = clock.now
        self._noted_at: dict[str, float] = {}

    def note(self, origin: str) -> None:
        self._noted_at[origin] = self._now()

    def forget(self, origin: str) -> None:
        self._noted_at.pop(origin, None)

    def since(self, origin: str) -> float | None:
        """How long ago it was last noted. None if that no longer counts."""
        if (age := self._now() - self._noted_at.get(origin, -math.inf)) < _SILENT_FOR:
            return age
        self.forget(origin)
        return None

    def answered(self, origin: str, answer: ProbeResult | Error, took: float, last_try_took: float) -> None:
        from_mirror = isinstance(answer, ProbeResult) and min(answer.version.validators)
        if from_mirror and took > _FAILOVER:
            self.note(origin)
        elif last_try_took < BRIEF_WAIT and not isinstance(answer, Unavailable):
            self.forget(origin)


@dataclass(eq=False)
class Checks:
    _origins: Origins
    _conclude: Conclude
    _clock: Clock
    _stats: Stats
    _tasks: Tasks
    _deadline: float

    def __post_init__(self) -> None:
        self._running: dict[tuple[str, bool, Replica, bool], Check] = {}
        self.slow = SlowOrigins(self._clock)

    async def verdict(self, target: Target, handle: ObjectHandle | None, reader: Reader, since: float) -> ObjectHandle:
        """The current version, as the origin itself says. Without a handle, only the reader knows the object."""
        check = self._share(target, handle, reader)
        check.state.suspects_change = True
        await check.finish(reader, since, str(target))
        return check.result(str(target))

    async def verdict_if_quick(self, handle: ObjectHandle, reader: Reader) -> ObjectHandle | None:
        """As `verdict`, but None if there is none soon. The check then goes on in the background."""
        origin, now = handle.target.origin, self._clock.now
        if (slow_for := self.slow.since(origin)) is not None:
            if slow_for >= _SILENT_CHECK_EVERY:
                self.slow.note(origin)
                self._share(handle.target, handle, replace(reader, urgent=False))
            return None
        check, since = self._share(handle.target, handle, reader), now()
        waits = self._worth_waiting(check) > 0
        while not check.task.done() and self.slow.since(origin) is None and (left := self._worth_waiting(check)) > 0:
            if not await check.wait(check.news, reader, since, min(left, 0.25)) and not check.task.done():
                break
            if reader.via and check.doubt.kind == "changed" and now() - since > BRIEF_WAIT / 4:
                raise check.give_up(str(handle), reader)  # The child learns why it waits, and asks again.
        if not check.task.done():
            if waits and not check.answers and self._worth_waiting(check) <= 0:
                self.slow.note(origin)
            return None
        with contextlib.suppress(asyncio.CancelledError):
            if isinstance(error := check.task.exception(), Error) and not (isinstance(error, NotFound) and handle.gone):
                return None
            return check.task.result()
        return None

    async def verdict_unless_silent(self, handle: ObjectHandle, reader: Reader, within: float) -> ObjectHandle | None:
        """As `verdict`, but None if the origin refuses, is silent, or was found silent `within` so many seconds."""
        origin, now = handle.target.origin, self._clock.now
        if (slow_for := self.slow.since(origin)) is not None and slow_for < within:
            return None
        check, since = self._share(handle.target, handle, reader), now()
        check.state.suspects_change = True
        while not check.task.done():
            if not check.doubt.kind:
                if check.answers:
                    return None
                if now() - max(since, check.state.alive_at()) > (BRIEF_WAIT if check.state.faults else _SILENCE):
                    self.slow.note(origin)
                    return None
            if not await check.wait(check.news, reader, since, 0.25) and not check.task.done():
                return None
        return check.result(str(handle))

    def _worth_waiting(self, check: Check) -> float:
        """For how much longer a reader of cached bytes should wait."""
        if check.doubt.kind == "changed":
            return check.doubted_at + change_patience(self._deadline) + BRIEF_WAIT - self._clock.now()
        if not check.answers and (own := check.state.faults.get("")) and own.reason == "changed":
            # The parent daemon reports a change, and needs its own time to confirm it.
            return check.started + change_patience(self._deadline) + 2 * BRIEF_WAIT - self._clock.now()
        if check.answers or (check.state.faults and check.state.tries >= 4):
            return 0.0
        return check.started + BRIEF_WAIT - self._clock.now()

    def _share(self, target: Target, handle: ObjectHandle | None, reader: Reader) -> Check:
        target = reader.own or target
        name = (target.key, handle.version.private if handle else reader.privileged, target.replicas[0], reader.pays)
        check = self._running.get(name)
        if check is None or check.task.done() or check.task.cancelling():
            may_last = len(self._running) < _MOST_UNAWAITED
            check = self._running[name] = Check(target, reader, self._clock, self._stats, self._deadline, may_last)
            check.attach(self._tasks.spawn("probe", self._run(check, target, handle, name[1]), expected=(Error,)))
            check.task.add_done_callback(check.announce)
            check.task.add_done_callback(lambda _: self._running.get(name) is check and self._running.pop(name))
        check.wanted_at = self._clock.now()
        return check

    async def _run(self, check: Check, target: Target, handle: ObjectHandle | None, privileged: bool) -> ObjectHandle:
        state, doubt, now, pause = check.state, check.doubt, self._clock.now, 0.0
        while True:
            asked_at, progress_at = now(), state.progress_at
            answer = await self._ask(target, state, privileged)
            self.slow.answered(target.origin, answer, now() - asked_at, state.answered_in)
            if isinstance(answer, Error):
                kind: Kind = "missing" if isinstance(answer, NotFound) else ""
                fault = fault_of(answer, target)
            elif handle is None or handle.is_same(answer.version):
                return self._conclude(target, handle, answer, state)
            else:
                kind, fault = _difference(handle.version, answer.version)
            if kind and kind != doubt.kind:
                check.doubted_at = now()
            if kind:  # An outage between two answers is no evidence for them.
                doubt.note(kind, pause + min(now() - asked_at, 1.0), getattr(answer, "version", None))
            if doubt.believed:
                assert isinstance(answer, ProbeResult | NotFound)
                return self._conclude(target, handle, answer, state)
            if doubt.flapping:
                raise Unavailable(f"{target}: {fault}. {FLAPPING}")
            state.faults, state.progress_at, state.suspects_change = {"": fault}, progress_at, True
            check.answers += 1
            check.announce()
            pause = await self._pause(check, doubt.due_in if kind else math.inf)

    async def _ask(self, target: Target, state: FetchState, privileged: bool) -> ProbeResult | Error:
        try:
            return await self._origins.probe(target, state, 0, PAGE, privileged)
        except Error as error:
            return error

    async def _pause(self, check: Check, due_in: float) -> float:
        """Longer as the doubt lasts, but never past its verdict. Returns how long it was."""
        began = self._clock.now()
        wanted = max(min((began - check.doubted_at) / 2, _MOST_PAUSE, due_in), _LEAST_PAUSE)
        while True:
            await asyncio.sleep(min(began + wanted - self._clock.now() + 0.001, _MOST_PAUSE_WHILE_AWAITED))
            if (slept := self._clock.now() - began) >= wanted or check.waiters:
                return slept


def _difference(known: Version, found: Version) -> tuple[Kind, Fault]:
    replica = min(found.validators)  # The origin's own name is empty. A parent's answer may have several.
    if replica and ("" in known.validators or replica not in known.validators):
        return "", Fault("changed", f"a mirror has {found}, where the object has {known}")
    fault = Fault("changed", f"it was {known}, and now the reply is {found}")
    if known.validators.get(replica) and not found.validators[replica]:
        # A new version would have a validator too. A body under one page is taken for a proxy's message.
        return "" if 0 < found.size < PAGE else "unlabelled", fault
    return "changed", fault
