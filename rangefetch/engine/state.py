"""The states of one version of an object, and every transition between them. No I/O.

Only this file decides whether a version may be served without asking its origin, and when an origin is believed.
The architecture page has the diagram. `checks.py` asks the questions, and `versions.py` acts on the verdicts.
"""

import math
from enum import Enum, Flag, auto
from typing import NamedTuple

from rangefetch.origin.version import Version

_MINUTE = 60.0
_CHANGE = 3.0  # New readers wait for this verdict, so it is short.
_FLAPPING = 20.0
_FLAPS = 3  # An object that is replaced again while its first change is in doubt is not flapping.
_RECHECK_AFTER = 5.0
_LONGEST_LEASE = 86400.0


class Phase(Enum):
    UNKNOWN = auto()
    """No reply of the version has come yet."""
    FRESH = auto()
    DUE = auto()
    """The origin has not confirmed the version for `--revalidate`."""
    SUSPECT = auto()
    """The origin is contradicting the version, and is not believed yet."""
    GONE = auto()


class Hold(Flag):
    """What fixes a version. Under any hold it is served without asking the origin."""

    NONE = 0
    LOCK = auto()
    PIN = auto()
    OFFLINE = auto()
    IMMUTABLE = auto()


class Answer(Enum):
    SAME = auto()
    CHANGED = auto()
    UNLABELLED = auto()
    """The reply lacks the validator that the version had."""
    MISSING = auto()
    UNCLEAR = auto()
    """A refusal, or any other reply that says nothing about the object."""


class Verdict(Enum):
    CONFIRM = auto()
    ASK_AGAIN = auto()
    SUCCEED = auto()
    """What the origin has now, another version or nothing, takes this version's place."""
    REFUSE = auto()
    """The origin is believed, but a hold keeps the version. Reads of its missing pages fail."""
    FLAPPING = auto()
    """No two replies in a row have agreed, for long."""


# The holds that keep a version current although the origin is believed. The size of an immutable object is
# still compared. A run is no hold, since it keeps a version only for its own readers.
_KEEPS = Hold.LOCK | Hold.PIN | Hold.OFFLINE
_KEPT_BY = {Answer.CHANGED: _KEEPS, Answer.UNLABELLED: _KEEPS, Answer.MISSING: _KEEPS | Hold.IMMUTABLE}


class Timing(NamedTuple):
    revalidate: float
    deadline: float

    def believed_after(self, answer: Answer) -> float:
        """For how many seconds an origin must keep up this answer."""
        if answer is Answer.CHANGED:
            return min(_CHANGE, self.deadline / 3)
        return min(_MINUTE, self.deadline) if answer in _KEPT_BY else math.inf


class Doubt(NamedTuple):
    """What the origin has been saying against the version. Its times are by `Clock.now`."""

    answer: Answer
    since: float
    heard_at: float
    lasted: float
    found: Version | None
    flaps: int = 0
    """How many replies have differed from the one before."""


class ObjectState:
    """Freshness is by `Clock.elapsed`, which goes on during a pause."""

    __slots__ = ("_contradicted_at", "_fresh_until", "_timing", "doubt", "fixed", "gone", "holds", "written_at")

    def __init__(self, timing: Timing) -> None:
        self.holds = Hold.NONE
        self.fixed = False
        """Whether it has any hold."""
        self.gone = False
        self.doubt: Doubt | None = None
        self.written_at: float | None = None
        """By `Clock.now`, when a run last wrote the object, unless the version has been confirmed since."""
        self._timing = timing
        self._fresh_until = -math.inf
        self._contradicted_at = math.inf

    def phase(self, now: float) -> Phase:
        if self.gone:
            return Phase.GONE
        if self.may_serve(now):
            return Phase.FRESH
        return Phase.SUSPECT if self.doubt else Phase.UNKNOWN if self._fresh_until == -math.inf else Phase.DUE

    def may_serve(self, now: float, kept_by_run: bool = False) -> bool:
        """Whether a new reader gets the version without a check."""
        return not self.gone and (self.fixed or kept_by_run or now < self._fresh_until)

    def fresh_for(self, now: float, kept_by_run: bool = False) -> float:
        """How long a Client may read the version from the cache's files."""
        if not kept_by_run and (self.gone or not self.fixed):
            return 0.0 if self.gone else min(max(self._fresh_until - now, 0.0), _LONGEST_LEASE)
        may_end = not self.holds & ~Hold.PIN
        return max(self._timing.revalidate, _MINUTE) if may_end else _LONGEST_LEASE

    def can_be_replaced(self) -> bool:
        return self._believe(Answer.CHANGED) is Verdict.SUCCEED

    def hold(self, holds: Hold) -> None:
        self.holds, self.fixed = holds, bool(holds)

    def confirm(self, asked_at: float) -> None:
        """A request that was sent at this time has shown that the version is current."""
        self._fresh_until = max(self._fresh_until, asked_at + self._timing.revalidate)

    def see_listed(self, asked_at: float) -> bool:
        """As `confirm`, for a listing. False if there is a doubt, which only a check may settle."""
        if is_believed := not (self.gone or self.doubt or self.written_at is not None):
            self.confirm(asked_at)
        return is_believed

    def borrow(self, until: float) -> None:
        """The shard that owns the version takes it to be current until then."""
        self._fresh_until = until

    def deliver(self) -> None:
        """Bytes of the version have arrived."""
        self._contradicted_at = math.inf

    def expire(self) -> None:
        """There is a reason to ask before the next read."""
        self._fresh_until = min(self._fresh_until, 0.0)

    def note_write(self, now: float) -> None:
        """The origin's next answer is believed at once. It may be this version, if the same bytes were written."""
        self.written_at = now
        self.expire()

    def postpone(self, now: float) -> None:
        """A reader has had no verdict in time. The version stays in use, and is soon checked again."""
        self._fresh_until = max(self._fresh_until, now + min(self._timing.revalidate, _RECHECK_AFTER))

    def end_check(self) -> None:
        self.doubt = None

    def retire(self) -> None:
        self.gone = True

    def hear(self, answer: Answer, now: float, took: float, found: Version | None = None) -> Verdict:
        """The origin has answered a check, `took` seconds after it was asked, with the version `found` if any."""
        earlier = self.doubt
        if answer is Answer.UNCLEAR or (self.written_at is not None and now - took < self.written_at):
            return Verdict.ASK_AGAIN
        if answer is Answer.SAME:
            self.doubt = self.written_at = None
            return Verdict.CONFIRM
        if self.written_at is not None:
            return self._believe(answer)
        if earlier is None or earlier.answer is not answer:
            self.doubt = Doubt(answer, now, now, 0.0, found)
            return Verdict.ASK_AGAIN
        # An outage between two answers is no evidence for them.
        lasted = earlier.lasted + max(now - earlier.heard_at - max(took - 1.0, 0.0), 0.0)
        agrees = found is None or (earlier.found is not None and earlier.found.admits(found))
        self.doubt = Doubt(answer, earlier.since, now, lasted, found, earlier.flaps + (not agrees))
        if self.believed_in() > 0:
            return Verdict.ASK_AGAIN
        if agrees:
            return self._believe(answer)
        is_flapping = self.doubt.flaps >= _FLAPS and lasted >= min(_FLAPPING, self._timing.deadline / 2)
        return Verdict.FLAPPING if is_flapping else Verdict.ASK_AGAIN

    def contradict(self, now: float) -> Verdict:
        """The origin has sent other bytes than the version has, under labels that a check has just confirmed."""
        self._contradicted_at = min(self._contradicted_at, now)
        if now - self._contradicted_at < self._timing.believed_after(Answer.CHANGED):
            return Verdict.ASK_AGAIN
        return self._believe(Answer.CHANGED)

    def believed_in(self) -> float:
        """How much longer the doubt must last."""
        return math.inf if self.doubt is None else self._timing.believed_after(self.doubt.answer) - self.doubt.lasted

    def _believe(self, answer: Answer) -> Verdict:
        return Verdict.REFUSE if self.holds & _KEPT_BY[answer] else Verdict.SUCCEED
