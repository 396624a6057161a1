import threading

import pytest

from rangefetch.client.threads import concurrently


def test_calls_overlap_and_results_keep_their_order():
    together = threading.Barrier(4, timeout=60)
    assert concurrently(lambda number: (together.wait(), number)[1], range(12), 4) == list(range(12))


def test_an_error_does_not_wait_for_a_call_that_hangs():
    release, finished = threading.Event(), []

    def call(number):
        if number:
            raise KeyError(number)
        finished.append(release.wait(60))

    with pytest.raises(KeyError):
        concurrently(call, [0, 1], 2)
    assert not finished
    release.set()


@pytest.mark.parametrize("allowed", [0, 2])
def test_a_limit_on_threads_costs_only_time(monkeypatch, allowed):
    starts = iter([threading.Thread.start] * allowed)

    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", lambda thread: next(starts, refuse)(thread))
    assert concurrently(str, range(12), 4) == list(map(str, range(12)))
