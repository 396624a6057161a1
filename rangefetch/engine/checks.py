"""Asking an origin which version of an object it has, once for all who want to know.

A check ends at the first reply of the version that is expected, and any reply will do if none is. Everything else is
asked again until `ObjectState` believes it. Readers of cached bytes wait for a check only while its origin answers.
"""

import contextlib
import math
from collections.abc import Awaitable, Callable, Collection
from typing import NamedTuple

from rangefetch.engine.context import EngineContext
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import Reader
from rangefetch.engine.state import Answer, ObjectState, Verdict
from rangefetch.engine.work import Work
from rangefetch.errors import Denied, Error, NotFound, Unavailable
from rangefetch.origin.attempt import Again
from rangefetch.origin.backend import Demand
from rangefetch.origin.faults import ARCHIVED, Fault, fault_of
from rangefetch.origin.health import SLOW_FOR
from rangefetch.origin.target import Target
from rangefetch.origin.version import ProbeResult, Version, sample_of
from rangefetch.ranges import PAGE, Span

FLAPPING = (
    "Its ETag keeps changing, as on a CDN whose nodes disagree. If the bytes never change, make it a source with "
    "immutable = true."
)

BRIEF_WAIT = 2.0
_SILENCE = 10.0
_MOST_UNAWAITED = 256
_FAILOVER = 0.1  # If a mirror's answer takes longer, every check would wait that long for the origin first.
_LEAST_PAUSE, _MOST_PAUSE = 0.05, 8.0  # Between two questions.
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


class Expected(NamedTuple):
    """A version that is known to have existed."""

    state: ObjectState
    fits: Callable[[Version], bool]
    version: Version | None = None
    """None if only a reader's name for it is known."""


class Finding(NamedTuple):
    target: Target
    """It leads to an old revision if the locked version was found there."""
    answer: ProbeResult | NotFound
    verdict: Verdict


Conclude = Callable[[Finding, Demand], Awaitable[ObjectHandle]]
"""Acts on a finding, and returns the current version."""


class Check(Work[ObjectHandle]):
    answers = 0
    """Those that were not believed."""
    _verdict = Verdict.CONFIRM

    def __init__(
        self,
        context: EngineContext,
        target: Target,
        demand: Demand,
        expected: Expected | None,
        others: Collection["Check"],
    ) -> None:
        """`others` is a view of the checks under way. Unless they are many, this one outlasts its readers a while."""
        super().__init__(context, target, demand)
        self.started = self.wanted_at
        self._expected = expected
        self._others = others
        self._may_last = expected is not None and len(others) < _MOST_UNAWAITED

    async def run(self, span: Span, conclude: Conclude) -> ObjectHandle:
        answer: ProbeResult | NotFound
        try:
            answer = await self._context.origins.probe(
                self.target, self.progress, span, self._expected and self._review
            )
        except NotFound as missing:
            answer = missing
        finally:
            if self._expected is not None:
                self._expected.state.end_check()
        return await conclude(Finding(self.target, answer, self._verdict), self.progress.demand)

    async def _review(self, answer: ProbeResult | Error) -> None:
        assert self._expected is not None
        state, progress, now = self._expected.state, self.progress, self._now()
        if isinstance(answer, ProbeResult):
            self._note_speed(answer, now)
            if self.target.locked is not None:  # A lock compares the first page too.
                answer.version.sample = sample_of(answer.data)
        elif answer.reason == ARCHIVED:
            raise answer
        heard, fault = _classify(self._expected, answer, self.target)
        if heard not in (Answer.SAME, Answer.UNCLEAR) and (old := await self._old_revision()):
            self.target = old
            raise Again(pause=0.0, target=old)
        may_be_gated = isinstance(answer, Denied) and progress.demand.may_use_quota and not progress.demand.privileged
        if may_be_gated and self._context.origins.has_token_for(self.target):
            progress.widen(Demand(urgent=False, privileged=True))
            raise Again(pause=0.0)
        found = answer.version if isinstance(answer, ProbeResult) else None
        self._verdict = state.hear(heard, now, now - progress.asked_at, found)
        if self._verdict is Verdict.FLAPPING:
            raise Unavailable(f"{self.target}: {fault}. {FLAPPING}")
        if self._verdict is Verdict.ASK_AGAIN:
            self.answers += 1
            progress.widen(Demand(urgent=False, suspects_change=True))
            due_in = math.inf if heard is Answer.UNCLEAR else state.believed_in()
            lasted = now - (state.doubt.since if state.doubt else self.started)
            raise Again(fault, max(min(lasted / 2, _MOST_PAUSE, due_in), _LEAST_PAUSE) + 0.001, due_in)

    async def _old_revision(self) -> Target | None:
        """The way to the locked version, if the store still has it.

        The current version is asked for first, because an old one needs a further right. Also, a store that has dropped
        the old version says only 404, and the error should name the new version.
        """
        locked, origins = self.target.locked, self._context.origins
        if self._expected and locked and locked.revision and not self.target.replicas[0].revision:
            old = origins.at_revision(self.target, locked.revision)
            with contextlib.suppress(NotFound, Denied):
                if self._expected.fits((await origins.probe(old, self.progress, (0, PAGE))).version):
                    return old
        return None

    def _note_speed(self, answer: ProbeResult, now: float) -> None:
        health, progress = self._context.origins.health(self.target), self.progress
        from_mirror = min(answer.version.validators)
        if from_mirror and now - progress.asked_at > _FAILOVER:
            health.slow_at = now
        elif progress.last_try_took < BRIEF_WAIT and (answer.data or answer.start % PAGE):  # It may stall each body.
            # A parent answers at once from its cache, even while it waits for the origin about other objects.
            may_hide_an_outage = health.slow and self._context.origins.registry.parent and self._others_are_late(now)
            health.slow_at = health.slow_at if may_hide_an_outage else -math.inf

    def _others_are_late(self, now: float) -> bool:
        others = (check for check in self._others if check is not self and check.target.origin == self.target.origin)
        return any(not check.answers and now - check.started >= BRIEF_WAIT for check in others)

    def is_wanted(self) -> bool:
        doubt, now = self._expected and self._expected.state.doubt, self._now()
        unanswered = not self.answers and now - self.wanted_at < SLOW_FOR
        goes_on = unanswered or (doubt is not None and now - doubt.since < 3 * SLOW_FOR)
        return (self._may_last and goes_on) or super().is_wanted()

    def fails_on_its_range(self) -> bool:
        """Whether a probe of other pages might do better."""
        reasons = {fault.reason for fault in self.progress.faults.values()}
        return self.progress.tries >= 4 and bool(reasons) and reasons <= _RANGE_FAULTS

    def worth_waiting(self, thorough: bool) -> float:
        """For how much longer a reader that can do without the origin should wait.

        A `thorough` reader waits for any verdict that is on its way, and longer for a silent origin.
        """
        doubt, progress, now = self._expected and self._expected.state.doubt, self.progress, self._now()
        for_a_change = self._context.timing.believed_after(Answer.CHANGED) + BRIEF_WAIT
        if doubt is not None and (thorough or doubt.answer is Answer.CHANGED):
            return math.inf if thorough else doubt.since + for_a_change - now
        if self.answers:
            return 0.0
        if (own := progress.faults.get("")) and own.reason == "changed":  # A parent needs its own time to confirm it.
            return self.started + for_a_change + BRIEF_WAIT - now
        if thorough:
            return progress.alive_at() + (BRIEF_WAIT if progress.faults else _SILENCE) - now
        return 0.0 if progress.faults and progress.tries >= 4 else self.started + BRIEF_WAIT - now

    def keeps_a_child_waiting(self, reader: Reader, since: float) -> bool:
        """A child daemon soon learns that a change is being confirmed, and asks again."""
        doubt = self._expected and self._expected.state.doubt
        changing = doubt is not None and doubt.answer is Answer.CHANGED
        return bool(reader.via) and changing and self._now() - since > BRIEF_WAIT / 4


def _classify(expected: Expected, answer: ProbeResult | Error, target: Target) -> tuple[Answer, Fault | None]:
    if isinstance(answer, Error):
        return Answer.MISSING if isinstance(answer, NotFound) else Answer.UNCLEAR, fault_of(answer, target)
    known, found = expected.version, answer.version
    if expected.fits(found):
        return Answer.SAME, None
    if known is None:
        return Answer.CHANGED, Fault("changed", f"{found}, which is not the version that was read")
    replica = min(found.validators)  # The origin's own name is empty. A parent's answer may have several.
    if replica and ("" in known.validators or replica not in known.validators):
        return Answer.UNCLEAR, Fault("changed", f"a mirror has {found}, where the object has {known}")
    fault = Fault("changed", f"it was {known}, and now the reply is {found}")
    if known.validators.get(replica) and not found.validators[replica]:
        # A new version would have a validator too. A body under one page is taken for a proxy's message.
        return Answer.UNCLEAR if 0 < found.size < PAGE else Answer.UNLABELLED, fault
    return Answer.CHANGED, fault
