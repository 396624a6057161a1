"""Who gets readahead."""

import random

import pytest

from rangefetch.engine.readahead import advise, follow
from rangefetch.ranges import PAGE


def advice(pages):
    """What is fetched ahead after each read of a page."""
    streams = []
    for page in pages:
        stream = follow(streams, page * PAGE, page * PAGE + PAGE)
        yield stream and advise(stream, 64 * PAGE)


def test_the_third_read_in_a_row_starts_it():
    assert list(advice([7, 8, 9])) == [None, None, (10 * PAGE, 22 * PAGE)]


@pytest.mark.parametrize("readers", [2, 3, 4])
def test_sequential_readers_that_take_turns_each_get_it(readers):
    pages = [1000 * reader + turn for turn in range(5) for reader in range(readers)]
    assert {span[0] // PAGE // 1000 for span in advice(pages) if span} == set(range(readers))


def test_a_sequential_reader_gets_it_beside_a_random_one():
    strays = random.Random(0).sample(range(1000, 100_000), 100)
    spans = [span for span in advice(page for pair in enumerate(strays) for page in pair) if span]
    assert spans[0][0] <= 5 * PAGE
    assert 100 * PAGE < spans[-1][1] <= 164 * PAGE


def test_shuffled_reads_of_small_objects_get_next_to_none():
    chance, objects, pages = random.Random(0), 500, 64
    spans = [span for _ in range(objects) for span in advice(chance.sample(range(pages), pages)) if span]
    assert sum(end - start for start, end in spans) <= 0.02 * objects * pages * PAGE
