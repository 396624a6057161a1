import collections
import itertools
import pickle
import resource
import subprocess
import sys
import threading
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rangefetch
from rangefetch import Invalid, Mixture
from rangefetch.datasets.order import Interleaving, shuffled
from tests.datasets.labelled import APART, assert_read_in_laps, labelled
from tests.formats.archives import archive
from tests.support import faults
from tests.support.waiting import wait_until

seeds = st.integers(-5, 2**70)
sizes = st.lists(st.integers(1, 60), min_size=1, max_size=6)
weights = st.lists(st.integers(0, 9) | st.integers(1, 10**12), min_size=1, max_size=40).filter(any)


@given(st.integers(1, 700), st.binary())
def test_a_shuffle_has_each_index_once(size, key):
    assert sorted(shuffled(index, size, key) for index in range(size)) == list(range(size))


def test_every_order_of_a_few_items_is_about_as_likely():
    seen = collections.Counter(tuple(shuffled(n, 4, b"%d" % key) for n in range(4)) for key in range(2400))
    assert len(seen) == 24
    assert sum((count - 100) ** 2 / 100 for count in seen.values()) < 50  # Chi-squared's 99.9th percentile.


@pytest.mark.parametrize("size", [20_000, 2**32, 10**11, sys.maxsize])
def test_neighbours_land_anywhere_in_the_whole_range(size):
    tenths = [shuffled(index, size, b"key") * 10 // size for index in range(10_001)]
    pairs = collections.Counter(itertools.pairwise(tenths))
    assert len(pairs) == 100
    assert sum((count - 100) ** 2 / 100 for count in pairs.values()) < 149


@given(weights, st.integers(0, 2**62))
def test_a_place_and_its_turn_lead_to_each_other(weights, place):
    interleaving = Interleaving(weights, b"key")
    source, turn = interleaving.turn_at(place)
    assert weights[source] and interleaving.place_of(source, turn) == place
    assert interleaving.turns(place)[source] == turn == interleaving.turns(place + 1)[source] - 1


@settings(max_examples=40)
@given(weights, seeds, st.integers(0, 10**11))
def test_any_thousand_items_keep_within_a_few_of_the_weights(weights, seed, start):
    mixture = Mixture(labelled([50] * len(weights)), weights, length=10**12, seed=seed)
    seen = collections.Counter(item // APART for item in mixture.__getitems__(range(start, start + 1000)))
    for number, weight in enumerate(weights):
        assert abs(seen[number] - Fraction(1000 * weight, sum(weights))) < (7 if weight else 1)


def test_a_small_weight_gets_its_share():
    assert Mixture(labelled([9, 9, 9]), [1, 1e-9, 0.5], length=15 * 10**11)._turns[1] in (999, 1000)
    mixture = Mixture(labelled([9, 9]), [0.9999, 0.0001], length=30_000)
    assert sum(item // APART for item in mixture) == 3


def test_no_stride_picks_one_dataset():
    mixture = Mixture(labelled([4000, 4000]))
    for first in range(8):
        assert 440 < sum(mixture[index] // APART for index in range(first, 8000, 8)) < 560


@given(st.lists(st.integers(0, 60), min_size=1, max_size=6).filter(any), seeds)
def test_by_default_a_mixture_has_each_item_once(sizes, seed):
    assert sorted(Mixture(labelled(sizes), seed=seed)) == list(itertools.chain(*labelled(sizes)))


@settings(max_examples=40)
@given(sizes, seeds, st.data())
def test_a_dataset_repeats_only_when_all_of_it_has_been_read(sizes, seed, data):
    weights = [data.draw(st.floats(0.01, 1)) for _ in sizes]
    assert_read_in_laps(Mixture(labelled(sizes), weights, length=400, seed=seed), sizes)


def test_each_lap_dataset_and_seed_has_an_order_of_its_own():
    orders = set()
    for seed, number in itertools.product(range(2), range(2)):
        items = [item % APART for item in Mixture(labelled([20, 20]), length=80, seed=seed) if item // APART == number]
        orders |= {tuple(items[:20]), tuple(items[20:])}
    assert len(orders | {tuple(range(20))}) == 9


def test_weights_count_only_by_their_ratio_and_the_length_changes_no_item():
    expected = list(Mixture(labelled([30, 30]), [0.7, 0.3], length=200))
    for weights in (
        [7, 3],
        (70.0, 30),
        [0.7, 1 - 0.7],
        np.array([0.7, 0.3]),
        np.uint8([210, 90]),
        iter([Fraction(7), 3]),
    ):
        assert list(Mixture(labelled([30, 30]), weights)) == expected[:60]


def test_it_is_indexed_as_a_list_is_and_can_be_pickled():
    mixture = pickle.loads(pickle.dumps(Mixture(labelled([150, 150]), seed=np.int8(3))))
    items = list(Mixture(labelled([150, 150]), seed=3))
    assert mixture.__getitems__([-1, np.uint8(255), 0, 0]) == [items[-1], items[255], items[0], items[0]]
    for index in 300, -301:
        with pytest.raises(IndexError, match="of 300 items"):
            mixture[index]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": [1]}, r"len\(datasets\) is 2 and len\(weights\) 1"),
        ({"weights": [0, 0.0]}, "all weights are 0"),
        *(({"weights": [1, bad]}, r"weights\[1\] must") for bad in (-1, -0.1, np.nan, np.inf, "0.3", None, 1j, [1])),
        *(({"weights": bad}, "weights must be a list") for bad in (0.5, "12", {0: 1, 1: 2}, {1, 2}, np.ones((2, 1)))),
        ({"datasets": [range(3), []], "weights": [1, 1]}, r"datasets\[1\] is empty"),
        ({"datasets": []}, "at least one dataset"),
        ({"datasets": [[], []]}, "at least one dataset"),
        ({"datasets": ["s3://bucket/web/"]}, r"datasets\[0\] must have a length .* type str"),
        ({"datasets": [range(3), iter([1])]}, r"datasets\[1\] must have a length"),
        ({"datasets": Mixture([range(10**12)])}, "must be a list of datasets"),
        ({"datasets": {"web": range(3)}}, "must be a list of datasets"),
        *(({"length": bad}, "length m") for bad in (0, 1e9, 2**63)),
        ({"seed": None}, "seed must be a whole number, not None"),
    ],
)
def test_what_makes_no_sense_is_refused_by_name(arguments, message):
    with pytest.raises(Invalid, match=message):
        Mixture(**({"datasets": labelled([3, 3])} | arguments))


def test_a_batch_s_misses_are_fetched_together_from_all_its_datasets(module_daemon, origin):
    files = [origin.add_virtual(f"together-{number}.bin", 1 << 30) for number in range(3)]
    first, *others = (
        rangefetch.TokenDataset(origin.url(f"together-{number}.bin"), 4096, "uint32", client=module_daemon.client())
        for number in range(3)
    )
    mixture, release = Mixture([first, Mixture(others)]), threading.Event()
    origin.clear_log()
    origin.fault = faults.hold(release)
    opener = threading.Thread(
        target=lambda: (
            wait_until(lambda: len({(r.key, r.span(1 << 30)) for r in origin.requests}) >= 9),
            release.set(),
        )
    )
    opener.start()
    rows = mixture.__getitems__(range(9))
    opener.join()
    assert release.is_set()
    whole, *parts = labelled([len(first)] * 3)
    places = [divmod(item, APART) for item in Mixture([whole, Mixture(parts)]).__getitems__(range(9))]
    assert [row.tobytes() for row in rows] == [files[number][at * 16384 : (at + 1) * 16384] for number, at in places]


def test_the_user_s_code_gives_the_items_and_runs_in_the_caller_s_thread(module_daemon, origin):
    threads, client = set(), module_daemon.client()

    def noted(value):
        threads.add(threading.current_thread())
        return value

    class Keys(rangefetch.TarDataset):
        def __getitem__(self, index):
            return noted(super().__getitem__(index)["__key__"])

    class Batched(list):
        def __getitems__(self, indices):
            return noted([self[index].upper() for index in indices])

    url = origin.add("own-code.tar", archive({"a.txt": b"1", "b.txt": b"2"}))
    texts = rangefetch.TarDataset(url, transform=lambda sample: noted(sample["txt"].decode()), client=client)
    mixture = Mixture([texts, Keys(url, client=client), Mixture([Batched("xy"), texts])])
    assert sorted(mixture.__getitems__(range(8))) == list("1122XYab")
    assert threads == {threading.current_thread()}


def test_a_hundred_datasets_need_few_descriptors_and_neither_torch_nor_an_option(module_daemon, origin):
    for number in range(400):
        origin.add(f"many/{number // 4}/{number % 4}.bin", number.to_bytes(2, "little") * 4)
    program = f"""
import pickle, resource, sys, rangefetch
resource.setrlimit(resource.RLIMIT_NOFILE, (256, {resource.getrlimit(resource.RLIMIT_NOFILE)[1]}))
datasets = [rangefetch.TokenDataset("{origin.url("many")}/%d/{{0..3}}.bin" % n, 4, "uint16") for n in range(100)]
data = pickle.loads(pickle.dumps(rangefetch.Mixture(datasets)))
for _ in range(2):
    rows = [row for batch in rangefetch.BatchSampler(data, 50) for row in data.__getitems__(batch)]
    assert sorted(row[0] for row in rows) == list(range(400))
files = [open("/dev/null") for _ in range(50)]
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], env=module_daemon.environment, check=True)


def test_datasets_that_share_connections_keep_to_their_own_versions(start_daemon, origin, monkeypatch):
    monkeypatch.setenv("RANGEFETCH_SOCKET", start_daemon("--revalidate", "0").socket)
    old = rangefetch.TokenDataset(origin.add("a.bin", b"old!"), 2, "uint8")
    new = rangefetch.TokenDataset(origin.add("a.bin", b"newer!"), 2, "uint8")
    assert (len(old), len(new), new[0].tobytes()) == (2, 3, b"ne")
