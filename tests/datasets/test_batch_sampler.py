import collections
import itertools
import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rangefetch
from rangefetch import BatchSampler, Invalid, Mixture
from rangefetch.datasets import order
from rangefetch.datasets.ranks import rank_and_world_size
from tests.datasets.labelled import APART, assert_read_in_laps, labelled

seeds = st.integers(-5, 2**70)
sizes = st.lists(st.integers(1, 60), min_size=1, max_size=4)
datasets = st.builds(range, st.integers(1, 200)) | st.builds(
    lambda sizes, length: Mixture(labelled(sizes), range(1, len(sizes) + 1), length=length), sizes, st.integers(1, 200)
)


def joined(batches):
    return list(itertools.chain.from_iterable(batches))


@settings(max_examples=60)
@given(datasets, seeds, st.booleans(), *[st.integers(1, 4)] * 3, st.integers(0, 9), st.integers(0, 9))
def test_any_layout_and_any_start_give_the_same_steps(dataset, seed, shuffle, ranks, micro, each, start, steps):
    size, order = ranks * micro * each, {"seed": seed, "shuffle": shuffle}
    unbroken = list(BatchSampler(dataset, size, steps=start + steps, **order))
    layout = {"world_size": ranks, "micro_batch_size": micro, "start_step": start, "steps": steps}
    samplers = [BatchSampler(dataset, size, rank=rank, **layout, **order) for rank in range(ranks)]
    taken = [list(sampler) for sampler in samplers]
    assert {len(one) for one in samplers + taken} == {steps * each}
    assert all(len(batch) == micro for batch in joined(taken))
    assert [joined(joined(own[at : at + each] for own in taken)) for at in range(0, steps * each, each)] == unbroken[
        start:
    ]


@settings(max_examples=60)
@given(datasets, seeds, st.integers(1, 30))
def test_each_epoch_has_each_item_once(dataset, seed, size):
    count = len(dataset)
    indices = joined(BatchSampler(dataset, size, seed=seed, steps=3 * count // size + 1))
    for epoch in range(3):
        assert sorted(indices[epoch * count : (epoch + 1) * count]) == list(range(count))
    if size <= count:
        assert joined(BatchSampler(dataset, size, seed=seed)) == indices[: count - count % size]


@pytest.mark.parametrize("dataset", [range(60), Mixture(labelled([40, 20]))])
def test_each_epoch_and_seed_has_an_order_of_its_own(dataset):
    orders = {tuple(batch) for seed in range(3) for batch in BatchSampler(dataset, 60, seed=seed, steps=3)}
    assert len(orders) == 9
    assert joined(BatchSampler(dataset, 40, shuffle=False, steps=3)) == [*range(60), *range(60)]


@given(seeds)
@settings(max_examples=5)
def test_shuffling_a_mixture_keeps_its_shares_and_its_laps(seed):
    mixture = Mixture(labelled([10**9, 700, 30]), [0.7, 0.25, 0.05], length=10**12)
    steps = [mixture.__getitems__(batch) for batch in BatchSampler(mixture, 1000, seed=seed, steps=4)]
    assert_read_in_laps(joined(steps), [10**9, 700, 30])
    for items in steps:
        seen = collections.Counter(item // APART for item in items)
        assert all(abs(seen[number] - share) < 4 for number, share in enumerate([700, 250, 50]))


def test_a_run_that_repeats_a_part_of_its_data_is_told_how_to_read_all(caplog):
    for mixture, steps in (Mixture(labelled([90, 10])), 50), (Mixture(labelled([90, 10]), [1, 1]), 10):
        BatchSampler(mixture, 10, steps=steps)
    assert "Mixture" not in caplog.text
    BatchSampler(mixture, 10, steps=50)
    assert "leaves out 40 items" in caplog.text and "length=500" in caplog.text


def test_step_50_million_of_100_billion_items_takes_only_its_own_work(monkeypatch):
    hashes, real = itertools.count(), order.xxh64_intdigest
    monkeypatch.setattr(order, "xxh64_intdigest", lambda *given: (next(hashes), real(*given))[1])
    tracemalloc.start()
    try:
        mixture = Mixture(labelled([7 * 10**10, 3 * 10**10]))
        items = mixture.__getitems__(next(iter(BatchSampler(mixture, 1024, start_step=50_000_000))))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(set(items)) == 1024 and next(hashes) < 25 * 1024 and peak < 1 << 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rank": 0, "world_size": 24, "global_batch_size": 32}, "32 does not divide evenly among 24 ranks"),
        ({"rank": 0, "world_size": 2, "micro_batch_size": 8}, "micro_batch_size 8 does not divide a rank's 4 samples"),
        ({"rank": 2, "world_size": 2}, "rank 2 does not exist"),
        ({"rank": -1, "world_size": 2}, "rank must be a whole number from 0"),
        ({"world_size": 2}, "Give rank"),
        ({"rank": 1}, "rank 1 does not exist with a world_size of 1"),
        ({"global_batch_size": 0}, "global_batch_size must be a whole number above 0"),
        ({"global_batch_size": 101}, "100 items do not fill a global_batch_size of 101"),
        ({"micro_batch_size": 2.0}, "micro_batch_size must be"),
        ({"start_step": 13}, "past the first epoch's 12 steps"),
        ({"start_step": -1}, "start_step must be"),
        ({"steps": "5"}, "steps must be"),
        ({"seed": 0.5}, "seed must be"),
        ({"dataset": [], "steps": 1}, "is empty"),
        ({"dataset": iter([1])}, "must have a length"),
    ],
)
def test_what_cannot_be_meant_is_refused_by_name(arguments, message):
    with pytest.raises(Invalid, match=message):
        BatchSampler(**({"dataset": range(100), "global_batch_size": 8} | arguments))


def test_narrow_integers_do_not_overflow():
    narrow = BatchSampler(
        range(10**11), np.int32(1024), start_step=np.int32(50_000_000), steps=np.int8(1), shuffle=False
    )
    assert list(narrow) == [list(range(51_200_000_000, 51_200_001_024))]


SLURM = {"SLURM_JOB_ID": "9", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, (0, 1)),
        ({"RANK": "", "WORLD_SIZE": "1"}, (0, 1)),
        (SLURM, (0, 1)),
        (SLURM | {"SLURM_STEP_ID": "0", "SLURM_PROCID": "5"}, (5, 8)),
        (SLURM | {"SLURM_STEP_ID": "0", "RANK": "3", "WORLD_SIZE": "64"}, (3, 64)),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, (1, 2)),
        ({"PMI_RANK": "2", "PMI_SIZE": "3"}, (2, 3)),
    ],
)
def test_the_launcher_tells_the_rank(environment, expected):
    assert rank_and_world_size(None, None, environment) == expected


@pytest.mark.parametrize("environment", [{"WORLD_SIZE": "8"}, {"RANK": "3"}, {"RANK": "x", "WORLD_SIZE": "2"}])
def test_half_a_layout_is_not_taken_for_one_process(environment):
    with pytest.raises(Invalid, match=r"RANK is .* and WORLD_SIZE is"):
        rank_and_world_size(None, None, environment)
    assert rank_and_world_size(1, 2, environment) == (1, 2)


# State


def state_after(count, sampler):
    collections.deque(itertools.islice(sampler, count), 0)
    return json.loads(json.dumps(sampler.state_dict()))


@given(st.integers(0, 40))
def test_a_state_resumes_at_the_next_batch(count):
    first, second = (BatchSampler(range(50), 8, rank=1, world_size=2, micro_batch_size=2, steps=20) for _ in range(2))
    second.load_state_dict(state := state_after(count, first))
    assert second.state_dict() == state and len(second) == 40 - count
    assert list(second) == list(second) == list(first)[count:]


def test_a_state_between_steps_fits_any_layout_and_one_within_a_step_only_its_own():
    old = BatchSampler(range(100), 8, rank=1, world_size=2, micro_batch_size=2)
    new = BatchSampler(range(100), 8, rank=3, world_size=4)
    expected = list(new)[3:]
    for state in state_after(6, old), old.state_dict(3):
        new.load_state_dict(state)
        assert list(new) == expected
    with pytest.raises(Invalid, match="middle of step 3, so it needs its world_size 2 and micro_batch_size 2, not 4"):
        new.load_state_dict(state_after(7, old))


def test_a_state_from_other_data_or_settings_is_refused_with_the_difference(module_daemon, origin):
    urls = [origin.add(f"state-{name}.bin", bytes(4000)) for name in ("web", "code", "wiki")]

    def sampler(order=(0, 1), tokens=10, weights=None, mixture_seed=0, query="", size=4, **more):
        client = module_daemon.client()
        parts = [rangefetch.TokenDataset(urls[n] + query, tokens, "uint16", client=client) for n in order]
        return BatchSampler(Mixture(parts, weights, seed=mixture_seed), size, **more)

    state = sampler(query="?Signature=secret").state_dict(7)
    assert "secret" not in str(state)
    sampler().load_state_dict(state)
    for other, message in [
        (sampler(seed=1), ": seed was 0, and is 1. To go on all the same, give start_step=7"),
        (sampler(size=8), "global_batch_size was 4, and is 8"),
        (sampler(shuffle=False), "shuffle was True, and is False"),
        (sampler(weights=[0.7, 0.3]), "dataset.weights was 1:1, and is 7:3"),
        (sampler(mixture_seed=2), "dataset.seed was 0, and is 2"),
        (sampler(tokens=20), "dataset.parts[0].sequence_length was 10, and is 20"),
        (sampler(order=(1, 0)), f"dataset.parts[0].shards was 1 from {urls[0]} on"),
        (sampler(order=(0, 2)), f"and is 1 from {urls[2]} on"),
        (sampler(order=(0, 1, 2)), "dataset.parts[2].length was absent, and is 200"),
        (sampler(order=(0,)), "dataset.parts[1].length was 200, and is absent"),
        (sampler(steps=6), "at step 7, past its end at 6"),
    ]:
        before = other.state_dict()
        with pytest.raises(Invalid) as caught:
            other.load_state_dict(state)
        assert message in str(caught.value) and other.state_dict() == before


def test_a_newer_state_or_something_else_is_refused():
    sampler = BatchSampler(range(8), 2)
    with pytest.raises(Invalid, match=r"has format 2, .* Upgrade"):
        sampler.load_state_dict({"format": 2})
    for other in {}, None, {"yielded": 3}, sampler.state_dict() | {"step": -1}, sampler.state_dict() | {"step": "1"}:
        with pytest.raises(Invalid, match="not the state of"):
            sampler.load_state_dict(other)
