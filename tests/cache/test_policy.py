"""The real ledger and policy, at sizes that no test could write to a disk."""

import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rangefetch.cache import ledger
from rangefetch.cache.holds import Holds, page_set
from rangefetch.cache.policy import Claim
from rangefetch.ranges import PAGE, SEGMENT
from tests.faults.shards import GIB, MIB, each
from tests.simulation.eviction import LAYOUTS, ModelCache, shards

TIB = 1024 * GIB
ONE_FOLDER = LAYOUTS["one folder"]


@each("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("capacity", "size", "length"), [(64 * MIB, MIB, MIB), (32 * MIB, MIB, PAGE), (32 * GIB, 128 * MIB, 128 * MIB)]
)
def test_half_a_reshuffled_corpus_cached_gives_nearly_half_of_it_as_hits(layout, capacity, size, length):
    cache, corpus = ModelCache(capacity), shards(2 * capacity // size, size, layout)
    assert min([cache.epoch(corpus, length, seed) for seed in range(3)][1:]) >= 0.47
    assert cache.ledger.allocated <= capacity


@pytest.mark.parametrize(
    ("layout", "capacity", "reads"), [("one folder", 4 * TIB, 70_000), ("hashed names", TIB // 4, 20_000)]
)
def test_a_full_cache_of_up_to_4_tib_writes_nothing_for_small_random_reads(layout, capacity, reads):
    size, chance = capacity // 64, random.Random(0)
    cache, corpus = ModelCache(capacity), shards(128, size, LAYOUTS[layout])
    for start in range(0, size, SEGMENT):
        for record in corpus:
            cache.offer(record, start, start + SEGMENT // 2)
    for number in chance.sample(range(2 * capacity // PAGE), reads):
        index, start = divmod(number * PAGE, size)
        cache.read(corpus[index], start, start + PAGE)
    assert cache.written_bytes == cache.ledger.allocated == capacity
    assert cache.hit_bytes / cache.read_bytes == pytest.approx(0.5, abs=0.01)


@each("name", {"other names": lambda n: f"other/part-{n:03}.npy", "the same names": lambda n: ONE_FOLDER(1000 + n)})
def test_a_new_corpus_that_fits_takes_over_a_full_cache(name):
    cache, size = ModelCache(32 * GIB), 128 * MIB
    for seed in range(2):
        cache.epoch(shards(512, size, ONE_FOLDER), size, seed)
    assert [cache.epoch(shards(192, size, name), size, seed) for seed in range(4)][-1] >= 0.95


def test_a_full_cache_learns_to_serve_ranks_that_follow_each_other():
    cache, corpus = ModelCache(GIB), shards(1024, 8 * MIB, ONE_FOLDER)
    for leading, following in zip(corpus[2:], corpus, strict=False):
        cache.read(leading, 0, leading.size)
        cache.read(following, 0, following.size)
    assert cache.hit_bytes / cache.read_bytes >= 0.45


def test_what_was_fetched_ahead_outlasts_what_was_read():
    cache, (ahead, *others) = ModelCache(64 * MIB), shards(100, 8 * MIB, ONE_FOLDER)
    cache.offer(ahead, 0, ahead.size, Claim.AHEAD)
    for record in others:
        cache.offer(record, 0, record.size, Claim.REPEAT)
    cache.read(ahead, 0, ahead.size)
    assert cache.hit_bytes == ahead.size


def test_an_object_costs_the_ledger_under_160_bytes():
    book, records = ledger.Ledger(float), shards(10_000, 4096, ONE_FOLDER)
    for record in records[:5000]:
        book.resize(record, 0, 8192)
    tracemalloc.start()
    for record in records[5000:]:
        book.resize(record, 0, 8192)
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown / 5000 < 160


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3), st.sampled_from([0, 0, 4096, 8192]))))
def test_the_ledger_counts_as_a_dict_does_while_it_reuses_its_rows(changes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ledger, "_MAX_ABSENT", 2)
        book, records, model = ledger.Ledger(float), shards(6, GIB, ONE_FOLDER), {}
        for index, number, allocated in changes:
            book.resize(records[index], number, allocated)
            model[records[index].version_id, number] = allocated
    model = {name: allocated for name, allocated in model.items() if allocated}
    parts = {(one.version_id, part.number): part.allocated for one in book.versions() for part in book.segments(one)}
    assert {name: allocated for name, allocated in parts.items() if allocated} == model
    assert all(book.find(*name).allocated == allocated for name, allocated in model.items())
    assert (book.allocated, book.files) == (sum(model.values()), len(model))


def test_pages_that_two_jobs_hold_count_once_and_stay_held_until_both_end():
    holds, name = Holds(), ("a" * 40, 1)
    first, second = (page_set([(SEGMENT + a * PAGE, SEGMENT + b * PAGE)]) for a, b in ((0, 4), (2, 6)))
    holds.hold_pages(name, first, +1)
    assert holds.space_to_hold(name, second) == 2 * PAGE
    holds.hold_pages(name, second, +1)
    holds.hold_pages(name, first, -1)
    assert holds.pages(name) == 0b111100
    holds.hold_pages(name, second, -1)
    assert (holds.page_space, holds.pages(name), holds.version_ids) == (0, 0, {})
