"""The transitions of a version's state, with no I/O."""

import pytest

from rangefetch.engine.state import Answer, Hold, ObjectState, Phase, Timing, Verdict
from rangefetch.origin.version import Validator, Version

HOLDS = [hold for hold in Hold if hold]


def version(etag):
    return Version(10, {"": Validator(etag)})


def confirmed(holds=Hold.NONE, deadline=600):
    state = ObjectState(Timing(revalidate=60, deadline=deadline))
    state.hold(holds)
    state.confirm(1000)
    return state


def verdict_and_time(state, answer, found=lambda second: None):
    """When the origin gives this answer once a second."""
    for second in range(1000):
        if (verdict := state.hear(answer, second, 0.01, found(second))) is not Verdict.ASK_AGAIN:
            return verdict, second
    return Verdict.ASK_AGAIN, None


def test_a_version_passes_through_every_phase():
    state = ObjectState(Timing(60, 600))
    assert state.phase(1000) is Phase.UNKNOWN
    state.confirm(1000)
    assert (state.phase(1059), state.phase(1060)) == (Phase.FRESH, Phase.DUE)
    state.hear(Answer.MISSING, 1060, 0.01)
    assert state.phase(1060) is Phase.SUSPECT
    assert state.hear(Answer.SAME, 1061, 0.01) is Verdict.CONFIRM and state.phase(1061) is Phase.DUE
    state.retire()
    state.confirm(1062)
    assert state.phase(1062) is Phase.GONE and not state.may_serve(1062) and not state.fresh_for(1062)


def test_a_slow_reply_confirms_only_the_time_of_its_request():
    state = confirmed()
    state.confirm(900)
    assert state.fresh_for(1010) == 50


def test_a_version_with_no_verdict_is_asked_about_again_within_five_seconds():
    state = confirmed()
    state.postpone(2000)
    assert state.may_serve(2004.9) and not state.may_serve(2005)


@pytest.mark.parametrize("hold", HOLDS)
def test_nothing_but_its_end_makes_a_held_version_due(hold):
    state = confirmed(hold)
    state.expire()
    assert state.may_serve(1e9) and state.fresh_for(1e9) >= 60
    state.hold(Hold.NONE)
    assert state.phase(1001) is Phase.DUE


@pytest.mark.parametrize(
    ("answer", "deadline", "seconds"),
    [
        (Answer.CHANGED, 600, 3),
        (Answer.CHANGED, 3, 1),
        (Answer.MISSING, 600, 60),
        (Answer.MISSING, 20, 20),
        (Answer.UNLABELLED, 600, 60),
        (Answer.UNCLEAR, 20, None),
    ],
)
def test_an_answer_is_believed_once_it_has_lasted(answer, deadline, seconds):
    expected = Verdict.SUCCEED if seconds else Verdict.ASK_AGAIN
    assert verdict_and_time(confirmed(deadline=deadline), answer) == (expected, seconds)


@pytest.mark.parametrize(
    ("hold", "when_changed", "when_missing"),
    [
        (Hold.LOCK, Verdict.REFUSE, Verdict.REFUSE),
        (Hold.PIN, Verdict.REFUSE, Verdict.REFUSE),
        (Hold.IMMUTABLE, Verdict.SUCCEED, Verdict.REFUSE),
        (Hold.IMMUTABLE | Hold.PIN, Verdict.REFUSE, Verdict.REFUSE),
    ],
)
def test_a_hold_decides_whether_a_believed_origin_ends_the_version(hold, when_changed, when_missing):
    assert verdict_and_time(confirmed(hold), Answer.CHANGED)[0] is when_changed
    assert verdict_and_time(confirmed(hold), Answer.MISSING)[0] is when_missing


def test_an_outage_between_two_answers_counts_for_one_second():
    state = confirmed()
    state.hear(Answer.MISSING, 0, 0.01)
    assert state.hear(Answer.MISSING, 72, 70) is Verdict.ASK_AGAIN
    assert state.believed_in() == 57


def test_another_answer_begins_the_count_again():
    state = confirmed()
    for second in range(50):
        state.hear(Answer.MISSING, second, 0.01)
    assert state.hear(Answer.CHANGED, 50, 0.01, version("b")) is Verdict.ASK_AGAIN
    assert state.believed_in() == 3


def test_replies_that_never_agree_are_flapping():
    assert verdict_and_time(confirmed(), Answer.CHANGED, lambda n: version(str(n))) == (Verdict.FLAPPING, 20)


def test_a_second_change_at_a_slow_origin_is_not_flapping():
    state, replies = confirmed(), ((0, "second"), (30, "third"), (31, "third"))
    verdicts = [state.hear(Answer.CHANGED, now, 0.0, version(name)) for now, name in replies]
    assert verdicts == [Verdict.ASK_AGAIN, Verdict.ASK_AGAIN, Verdict.SUCCEED]


def test_other_bytes_under_the_same_labels_are_believed_unless_sound_bytes_come_between():
    state = confirmed()
    assert state.contradict(0) is Verdict.ASK_AGAIN
    state.deliver()
    assert [state.contradict(now) for now in (10, 12, 13)] == [Verdict.ASK_AGAIN] * 2 + [Verdict.SUCCEED]
