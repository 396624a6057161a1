import random

import pytest

from rangefetch.mount.streams import MOST_AHEAD, Streams
from rangefetch.ranges import page_ceil

KIB, MIB = 2**10, 2**20


class Reader:
    """Reads in order, as the kernel shows it: of a window, only the first page is asked for."""

    def __init__(self, streams, offset, size, inode=1):
        self.streams, self.offset, self.size, self.inode, self.windows = streams, offset, size, inode, []

    def step(self):
        self.windows += self.streams.follow(self.inode, self.offset, self.offset + 4 * KIB, self.size, 0)
        self.offset = next((end for start, end in self.windows if start == self.offset), self.offset + 4 * KIB)


def test_slices_at_random_fetch_nothing_ahead():
    streams, chance = Streams(), random.Random(0)
    for _ in range(300):
        start = chance.randrange(2**24) * 4 * KIB
        for offset in range(start, start + chance.choice([16, 64, 256]) * KIB, 4 * KIB):
            assert streams.follow(1, offset, offset + 4 * KIB, 2**37, 0) == []


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_one_of_several_ranks_that_take_turns_fetches_nothing_ahead(ranks):
    streams = Streams()
    for offset in range(0, 20 * MIB, ranks * 16 * KIB):
        assert streams.follow(1, offset, offset + 16 * KIB, 2**30, 0) == []


def test_a_stream_among_random_reads_is_fetched_once_to_the_end_and_a_bounded_way_ahead():
    reader, chance = Reader(Streams(), 0, 200 * MIB + 5), random.Random(0)
    windows = reader.windows
    while reader.offset < reader.size:
        reader.step()
        ahead = windows[-1][1] - page_ceil(reader.offset) if windows else 0
        assert ahead <= 3 * min(8 * MIB, page_ceil(reader.offset // 2))
        for offset in chance.sample(range(0, 2**40, MIB), 100):
            assert reader.streams.follow(2, offset, offset + 4 * KIB, 2**40, 0) == []
    assert [start for start, _ in windows[1:]] == [end for _, end in windows[:-1]]
    assert windows[0][0] < MIB and windows[-1][1] == reader.size and len(windows) < 50


def test_many_readers_share_the_budget_however_many_came_before():
    streams = Streams()
    for generation in range(5):
        readers = [Reader(streams, (generation * 64 + number) * 2**30, 2**40) for number in range(64)]
        for _ in range(170):
            for reader in readers:
                reader.step()
        assert all(len(reader.windows) > 30 for reader in readers)
        assert sum(reader.windows[-1][1] - reader.offset for reader in readers) <= MOST_AHEAD
