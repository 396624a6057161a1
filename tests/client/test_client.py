import io
import itertools
import os
import random
import subprocess
import sys

import pytest

import rangefetch
from rangefetch.ranges import PAGE, SEGMENT
from tests.support.waiting import wait_until

numbers = itertools.count()


@pytest.fixture
def client(module_daemon):
    return module_daemon.client()


def add(origin, size):
    key = f"shard-{next(numbers)}"
    return origin.url(key), origin.add_virtual(key, size)


def test_cached_pages_are_read_directly_and_reported(daemon, origin):
    client, (url, content) = daemon.client(), add(origin, SEGMENT + 3 * PAGE + 5)
    spans = [(0, PAGE), (7, 3), (PAGE - 1, 2), (SEGMENT - 5, PAGE), (SEGMENT + 3 * PAGE, 5)]
    for start, length in spans * 2:
        assert client.read(url, start, length) == content[start : start + length]
    direct = lambda: daemon.metric("rangefetch_served_bytes_total", source="direct")  # noqa: E731
    wait_until(lambda: direct() >= sum(length for _, length in spans), "the hits to be reported")
    daemon.kill()
    for start, length in spans:
        assert client.read(url, start, length) == content[start : start + length]


def test_read_many_keeps_order_and_merges_neighbours(client, origin):
    (one, first), (other, second) = add(origin, 4 << 20), add(origin, 1000)
    client.size(one), client.size(other), origin.clear_log()
    ranges = [(one, page * PAGE, PAGE) for page in random.Random(1).sample(range(10, 60), 50)]
    ranges += [(other, 1, 999), (one, 5, 0), (one, (2 << 20) + 1, 700_000)]
    expected = [(first if url == one else second)[at : at + length] for url, at, length in ranges]
    assert client.read_many(iter(ranges)) == expected
    assert len(origin.requests) <= 4
    assert client.read_many(ranges) == expected and client.read_many([]) == []


def test_a_batch_may_be_larger_than_one_request_to_the_daemon(client, origin):
    url, content = add(origin, 1 << 20)
    assert b"".join(client.read_many((url, at, 100) for at in range(0, 300_000, 100))) == content[:300_000]


def test_a_range_outside_the_object_is_an_error_never_a_short_read(client, origin):
    url, _ = add(origin, 1000)
    for offset, length in [(990, 11), (1000, 1), (1001, 0), (0, 2**70)] * 2:
        with pytest.raises(rangefetch.OutOfRange):
            client.read(url, offset, length)
        with pytest.raises(rangefetch.OutOfRange):
            client.read_many([(url, 0, 1), (url, offset, length)])
    assert client.read(url, 1000, 0) == b""
    with pytest.raises(rangefetch.NotFound, match="missing"):
        client.read_many([(url, 0, 1), (origin.url("missing"), 0, 1)])


def test_a_file_behaves_like_a_local_one(client, origin):
    url, content = add(origin, 5 * PAGE + 7)
    chance, model = random.Random(2), io.BytesIO(content[:])
    with client.open(url) as file:
        for _ in range(300):
            call, *arguments = chance.choice(
                [
                    ("read", chance.choice([0, 1, 100, PAGE, 3 * PAGE, -1])),
                    ("readline",),
                    ("seek", chance.randrange(6 * PAGE)),
                    ("seek", -9, os.SEEK_END),
                    ("tell",),
                ]
            )
            assert getattr(file, call)(*arguments) == getattr(model, call)(*arguments)
    with pytest.raises(ValueError, match="closed"):
        file.read(1)


def test_a_sequential_reader_gets_readahead(client, origin):
    url, content = add(origin, 512 * PAGE)
    for at in range(0, 512 * PAGE, PAGE):
        assert client.read(url, at, PAGE) == content[at : at + PAGE]
    assert len(origin.requests) < 64


def test_with_no_daemon_it_says_how_to_start_one(short_path):
    with pytest.raises(rangefetch.Unavailable, match="rangefetch serve"):
        rangefetch.Client(short_path / "none").size("http://127.0.0.1:1/x")


@pytest.mark.skipif(sys.version_info >= (3, 11), reason="the command works here")
def test_the_command_says_that_it_needs_a_newer_python():
    done = subprocess.run([sys.executable, "-m", "rangefetch", "status"], capture_output=True, text=True)
    assert done.returncode == 1 and "needs Python 3.11" in done.stderr and "Traceback" not in done.stderr
