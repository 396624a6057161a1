"""Real children, which are forks of the test."""

import errno
import os
import signal
import time

import pytest

from rangefetch import child
from rangefetch.child import Child, fork
from rangefetch.errors import Invalid, Unavailable

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def obedient(parent):
    parent.report_ready()
    while parent.receive().kind != "stop":
        parent.send("released")


def ended(process):
    while process.status is None:
        child.wait([process])
    return process


def raising(error):
    def work(_):
        raise error

    return work


@pytest.mark.parametrize(
    ("work", "kind", "text"),
    [
        (raising(Invalid("two\nlines")), Invalid, "two\nlines"),
        (raising(KeyError("a bug")), Unavailable, "KeyError: 'a bug'"),
        (lambda _: os.kill(os.getpid(), signal.SIGKILL), Unavailable, "it ended with status -9"),
    ],
)
def test_a_failed_start_raises_the_childs_own_error(work, kind, text):
    with pytest.raises(kind) as raised:
        Child(fork(work)).wait_until_ready("no start")
    assert str(raised.value) == f"no start: {text}"


def test_a_process_that_cannot_be_made_is_a_child_that_has_ended():
    def launch(*_):
        raise OSError(errno.EAGAIN, "no more processes")

    failed = Child(launch, "order")
    assert not child.wait([failed])
    child.stop([failed])
    assert "no more processes" in str(failed.successor().failure())


def test_a_successor_gets_the_same_order():
    first = ended(Child(fork(lambda parent: os._exit(parent.receive().body["status"])), {"status": 7}))
    assert first.status == ended(first.successor()).status == 7


def test_the_pause_grows_while_children_die_young_and_ends_when_one_has_lived(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: now)
    now, pauses = 0.0, []
    process = Child(fork(lambda _: None))
    for lifetime in [0] * 7 + [60, 0]:
        now += lifetime
        pauses.append(ended(process).pause)
        now += process.pause
        process = process.successor()
    ended(process)
    assert pauses == pytest.approx([0, 0.1, 0.3, 0.7, 1.5, 2, 2, 0, 0])


def test_the_end_of_a_child_is_seen_although_its_own_fork_lives():
    reading, writing = os.pipe()

    def work(_):
        if not os.fork():
            os.close(writing)
            os.read(reading, 1)

    with open(reading), open(writing, "w"):
        assert ended(Child(fork(work))).status == 0


def test_stop_waits_for_a_child_that_obeys_and_kills_one_that_is_frozen():
    obeying, frozen = Child(fork(obedient), "order"), Child(fork(obedient))
    assert [obeying.receive().kind, obeying.receive().kind, frozen.receive().kind] == ["ready", "released", "ready"]
    frozen.kill(signal.SIGSTOP)
    child.stop([obeying])
    child.stop([frozen], 0.05)
    assert (obeying.released, obeying.status, ended(frozen).status) == (True, 0, -signal.SIGKILL)
