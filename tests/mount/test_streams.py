import random

import pytest

from rangefetch.mount.adviser import advice
from rangefetch.mount.streams import GAP, MOST_AHEAD, Read, Streams
from rangefetch.mount.tree import WEIGHTS

KIB, MIB = 2**10, 2**20
OTHER = 7


def follow(streams, offset, length, size, inode=1, thread=1, kind=OTHER, now=0):
    """As a server reports it."""
    if offset + -offset % GAP >= offset + length:
        return []
    return streams.follow(Read(inode, thread, offset, offset + length), size, kind, now)


class Reader:
    """Reads a mapping in order, as the kernel shows it: of a window, only the first page is asked for."""

    def __init__(self, streams, offset, size, **who):
        self.streams, self.offset, self.size, self.who, self.windows = streams, offset, size, who, []

    def step(self):
        self.windows += follow(self.streams, self.offset, 4 * KIB, self.size, **self.who)
        self.offset = dict(self.windows).get(self.offset, self.offset + 4 * KIB)

    def read_to(self, end):
        while self.offset < end:
            self.step()
        return self


def test_slices_at_random_fetch_nothing_ahead():
    streams, chance = Streams(), random.Random(0)
    for _ in range(1000):
        start = chance.randrange(2**18) * 4 * KIB
        for offset in range(start, start + chance.choice([16, 64, 256]) * KIB, 4 * KIB):
            assert follow(streams, offset, 4 * KIB, 2**31) == []


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_one_of_several_ranks_that_take_turns_fetches_nothing_ahead(ranks):
    streams = Streams()
    for offset in range(0, 20 * MIB, ranks * 16 * KIB):
        assert follow(streams, offset, 16 * KIB, 2**30) == []


def test_a_stream_among_random_reads_is_fetched_once_to_the_end_and_a_bounded_way_ahead():
    reader, chance = Reader(Streams(), 0, 200 * MIB + 5), random.Random(0)
    windows = reader.windows
    while reader.offset < reader.size:
        before = reader.offset
        reader.step()
        assert not windows or windows[-1][1] - before <= min(56 * MIB, 2 * before)
        for offset in chance.sample(range(0, 2**40, MIB), 100):
            assert follow(reader.streams, offset, 4 * KIB, 2**40, inode=2) == []
    assert [start for start, _ in windows[1:]] == [end for _, end in windows[:-1]]
    assert windows[0][0] < MIB and windows[-1][1] == reader.size and len(windows) < 40


def test_many_readers_share_the_budget_however_many_came_before():
    streams = Streams()
    for generation in range(5):
        readers = [Reader(streams, 0, 2**40, inode=64 * generation + n, now=60 * generation) for n in range(64)]
        for _ in range(200):
            for reader in readers:
                reader.step()
        assert all(len(reader.windows) > 30 for reader in readers)
        assert sum(reader.windows[-1][1] - reader.offset for reader in readers) <= 1.5 * MOST_AHEAD


def test_files_of_a_kind_that_is_read_through_get_a_head_start_until_their_readers_stop_early():
    streams = Streams()

    def requests(inode, end):
        found = (follow(streams, at, 256 * KIB, 36 * MIB, inode) for at in range(0, end, 256 * KIB))
        return [window for windows in found for window in windows]

    assert len(requests(1, 36 * MIB)) > 2 * len(requests(2, 36 * MIB)) > 0
    reaches = [requests(inode, MIB)[-1][1] for inode in range(3, 13)]
    assert reaches[0] > 16 * MIB and max(reaches[4:]) < 3 * MIB


@pytest.mark.parametrize(("kind", "tensors"), [(WEIGHTS, 1), (OTHER, 7)])
def test_a_file_that_is_read_tensor_by_tensor_is_wanted_whole_while_its_reader_goes_on(kind, tensors):
    streams, size = Streams(), 512 * MIB
    Reader(streams, 0, size, kind=kind).read_to(MIB)  # A long header.
    for number in range(tensors):
        assert not streams.wants_all(1, size, kind, 0)
        Reader(streams, start := (7 - number) * 60 * MIB + 30 * MIB, size, kind=kind).read_to(start + 20 * MIB)
    assert streams.wants_all(1, size, kind, 0) and not streams.wants_all(1, size, kind, 60)


@pytest.mark.parametrize("page", [4 * KIB, 64 * KIB])
@pytest.mark.parametrize(
    ("release", "usual"), [("4.18.0-553.el8", 0), ("5.4.0-1", 0), ("5.10.1", 128 * KIB), ("6.17", MIB)]
)
def test_advice_covers_its_span_although_the_kernel_cuts_each_call(release, usual, page):
    reached, end = page, 3 * MIB + 5
    for offset, length in advice(page, end, release, page):
        assert offset <= reached
        reached = max(reached, offset + min(length, max(usual, page)))
    assert reached == end
