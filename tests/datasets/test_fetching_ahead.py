"""The plan that a BatchSampler makes."""

import itertools
import os
import signal
import threading

import pytest

import rangefetch
from rangefetch import BatchSampler, Mixture
from rangefetch.datasets import ahead
from rangefetch.ranges import PAGE
from tests.datasets.labelled import APART, labelled
from tests.formats.archives import archive
from tests.support.waiting import wait_until

PAGES = 1 << 16


class Corpus:
    """Two files whose samples are one page each. The second may be behind another daemon."""

    def __init__(self, origin, *daemons):
        self.origin, self.files = origin, [origin.add_virtual(f"{number}", PAGES * PAGE) for number in range(2)]
        self.parts = [
            rangefetch.TokenDataset(origin.url(f"{number}"), PAGE, "uint8", client=daemon.client())
            for number, daemon in zip(range(2), itertools.cycle(daemons))
        ]
        self.data, self._places = Mixture(self.parts, [2, 1]), Mixture(labelled([PAGES] * 2), [2, 1])
        origin.clear_log()

    def pages(self, batches):
        return {divmod(self._places[index], APART) for batch in batches for index in batch}

    def order(self, *given, **named):
        return list(BatchSampler(self._places, *given, **named))

    def asked(self):
        spans = [(int(request.key), request.span(PAGES * PAGE)) for request in self.origin.requests]
        return {(number, at // PAGE) for number, span in spans for at in range(*span, PAGE)}

    def read(self, batch):
        for index, row in zip(batch, self.data.__getitems__(batch), strict=True):
            number, page = divmod(self._places[index], APART)
            assert row.tobytes() == self.files[number][page * PAGE : (page + 1) * PAGE]


def plans(daemon):
    return daemon.get("/-/jobs", over="socket").json()["plans"]


@pytest.fixture
def planners():
    before = threading.enumerate()
    return lambda: [one for one in threading.enumerate() if one.name == "rangefetch-plan" and one not in before]


@pytest.mark.parametrize("daemons", [1, 2])
def test_exactly_this_rank_s_reads_are_fetched_before_they_are_asked_for(origin, start_daemon, daemons):
    corpus = Corpus(origin, *(start_daemon() for _ in range(daemons)))
    settings = {"rank": 1, "world_size": 4, "start_step": 900, "steps": 20}
    batches, pages = iter(BatchSampler(corpus.data, 32, **settings)), corpus.pages(corpus.order(32, **settings))
    first = next(batches)
    wait_until(lambda: corpus.asked() >= pages, "the plan to be fetched")
    for batch in [first, *batches]:
        corpus.read(batch)
    assert corpus.asked() == pages


@pytest.mark.parametrize("loss", ["stop", "kill", "shard"])
def test_the_plan_is_made_again_from_the_reader_s_place(origin, start_daemon, loss):
    daemon = start_daemon("--max-size", "8MiB", "--workers", 2 if loss == "shard" else 1)
    corpus = Corpus(origin, daemon)
    order, batches = corpus.order(8, steps=200), iter(BatchSampler(corpus.data, 8, steps=200))
    for batch in itertools.islice(batches, 50):
        corpus.read(batch)
    (lost,) = wait_until(lambda: plans(daemon))
    if loss == "shard":
        os.kill(daemon.shards()[0], signal.SIGKILL)
    else:
        getattr(daemon, loss)()
        daemon.start()
    (made,) = wait_until(lambda: [one for one in plans(daemon) if one["id"] != lost["id"] and one["reads"] == 150 * 8])
    assert made["name"] == "the sampler of rank 0"
    for step in range(50, 120):
        wait_until(lambda step=step: corpus.asked() >= corpus.pages([order[step]]), f"step {step} to be fetched")
        corpus.read(next(batches))


def test_a_plan_stays_close_to_its_sampler_and_ends_with_the_loop(origin, start_daemon, planners):
    daemon = start_daemon("--max-size", "1MiB")
    batches = iter(BatchSampler(Corpus(origin, daemon).data, 1024, steps=10**9))
    assert not plans(daemon) and not planners()
    for taken in 1, 2:
        next(batches)
        wait_until(lambda taken=taken: [plan["reads"] for plan in plans(daemon)] == [16384 + taken * 1024])
    del batches
    wait_until(lambda: not planners())
    assert not plans(daemon)


def test_a_dataset_that_is_never_read_costs_no_endless_search_for_its_reads(origin, daemon, monkeypatch):
    looked_up, real = [], ahead.innermost
    monkeypatch.setattr(ahead, "innermost", lambda *given: (looked_up.append(1), real(*given))[1])
    batches = iter(BatchSampler(Mixture([range(10**9), Corpus(origin, daemon).data], [1, 0]), 1024))
    next(batches)
    wait_until(lambda: len(looked_up) == 16384 + 1024)


def test_a_plan_that_somebody_cancels_stays_cancelled(origin, start_daemon, planners):
    daemon = start_daemon("--max-size", "1MiB")
    corpus = Corpus(origin, daemon)
    next(batches := iter(BatchSampler(corpus.data, 8)))
    (plan,) = wait_until(lambda: plans(daemon))
    assert daemon.cli("jobs", "--cancel", plan["id"]).returncode == 0
    wait_until(lambda: not planners())
    corpus.read(next(batches))
    assert not plans(daemon)


def test_the_sampler_does_not_wait_for_a_daemon_that_is_away(origin, daemon, planners):
    corpus = Corpus(origin, daemon)
    daemon.kill()
    assert list(BatchSampler(corpus.data, 8, steps=5)) == corpus.order(8, steps=5)
    wait_until(lambda: not planners())


def test_a_shard_that_cannot_be_planned_is_left_to_the_reader(origin, daemon, caplog, planners):
    origin.add("0.tar", archive({"a.txt": b"1"}))
    index = origin.add("index.json", b'{"wids_version": 1, "shardlist": [{"url": "0.tar", "nsamples": 2}]}')
    dataset = rangefetch.TarDataset(index, client=daemon.client())
    first = next(batches := iter(BatchSampler(dataset, 1)))
    wait_until(lambda: not planners())
    assert "has stopped fetching ahead" in caplog.text and sorted(first + next(batches)) == [0, 1]
    with pytest.raises(rangefetch.Invalid, match="the index says 2 samples"):
        dataset[0]


def test_prefetching_a_batch_sampler_makes_one_plan_and_leaves_its_state(origin, daemon):
    dataset = Corpus(origin, daemon).parts[0]
    sampler = BatchSampler(dataset, 8, start_step=3, steps=2)
    dataset.prefetch(sampler)
    assert [plan["reads"] for plan in plans(daemon)] == [16]
    assert sampler.state_dict()["step"] == 3
