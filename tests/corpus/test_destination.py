"""Local copies, where every step of a download can be watched."""

import errno
import fcntl
import os
import sys
from pathlib import Path

import pytest

from rangefetch.corpus import Corpus, Shard, Store
from rangefetch.corpus.destination import part_name
from rangefetch.corpus.download import download_corpus
from rangefetch.corpus.meter import SilentMeter
from rangefetch.corpus.store import PIECE
from tests.check.datasets import no_daemon, patch
from tests.support.content import Virtual

DATA = Virtual("data", 3 * PIECE + 5)[:]


class Counting(SilentMeter):
    """Fails like a broken disk after `limit` bytes."""

    def __init__(self, limit=None):
        self.copied, self.limit = 0, limit

    def advance(self, count=0, **_):
        self.copied += count
        if count and self.limit is not None and self.copied >= self.limit:
            raise OSError(5, "Input/output error")


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("source").write_bytes(DATA)
    os.mkdir("out")
    os.mkdir("outside")
    Path("outside/precious").write_bytes(b"mine")
    yield
    assert os.listdir("outside") == ["precious"] and Path("outside/precious").read_bytes() == b"mine"


def get(*names, meter=None, **options):
    corpus = Corpus(tuple(Shard("source", name=name) for name in names))
    return [
        outcome.failure
        for outcome in download_corpus(corpus, Store(no_daemon), "out", meter or SilentMeter(), **options)
    ]


def copied(name="a", **options):
    meter = Counting()
    assert get(name, meter=meter, **options) == [None]
    assert Path("out", name).read_bytes() == Path("source").read_bytes() and os.listdir("out") == [name]
    return meter.copied


def interrupt():
    assert "Input/output error" in get("a", meter=Counting(2 * PIECE))[0]
    assert not os.path.exists("out/a")


def test_a_copy_resumes_and_a_finished_one_is_left_alone():
    interrupt()
    assert (copied(), copied()) == (PIECE + 5, 0)


@pytest.mark.parametrize(
    "change",
    [
        lambda part: patch("source", 0, b"new version"),
        lambda part: patch(part, PIECE, bytes(4096)),
        lambda part: os.truncate(part, PIECE),
        lambda part: os.unlink(part + "-record"),
        lambda part: Path(part + "-record").write_text('{"length": -1e999}'),
    ],
    ids=["another version", "torn part", "short part", "no record", "damaged record"],
)
def test_a_part_that_cannot_be_trusted_is_started_again(change):
    interrupt()
    os.utime("source", ns=(0, os.stat("source").st_mtime_ns))
    change("out/" + part_name("a"))
    if Path("source").read_bytes() != DATA:
        os.utime("source", (1, 1))  # The clock's tick may be coarser than this test.
    assert copied() == len(DATA)


def edit_a_copy():
    copied()
    patch("out/a", 7, b"x")


@pytest.mark.parametrize(
    "work",
    [edit_a_copy, lambda: Path("out/a").write_text("lr: 3e-4"), lambda: Path("out/a").write_bytes(DATA[:-1] + b"x")],
    ids=["an edited copy", "another size", "the same size"],
)
def test_a_file_that_get_did_not_write_stays_unless_it_may_be_overwritten(work):
    work()
    mine = Path("out/a").read_bytes()
    refused, other = get("a", "b")
    assert "out/a has other contents" in refused and other is None
    assert Path("out/a").read_bytes() == mine and sorted(os.listdir("out")) == ["a", "b"]
    os.unlink("out/b")
    assert copied(overwrite=True) == len(DATA)


def test_a_file_that_appears_during_the_copy_stays():
    class Interfering(SilentMeter):
        def advance(self, count=0, **_):
            if count:
                Path("out/a").write_text("mine")

    assert "--overwrite" in get("a", meter=Interfering())[0] and Path("out/a").read_text() == "mine"
    assert copied(overwrite=True) == 0


def test_somebody_s_equal_file_counts_as_there_and_stays_theirs():
    Path("out/a").write_bytes(DATA)
    assert copied() == 0
    Path("source").write_bytes(b"another version")
    assert "--overwrite" in get("a")[0]


@pytest.mark.skipif(sys.platform != "linux", reason="Python has extended attributes only on Linux")
def test_an_untouched_copy_of_an_earlier_version_is_replaced():
    copied()
    Path("source").write_bytes(b"another version")
    assert copied() == 15


@pytest.mark.parametrize("name", ["../outside/x", "a/../../outside/x", "/outside/x", "", ".", "a\0", "x" * 300])
def test_an_unsafe_name_fails_alone(name):
    bad, good = get(name, "good")
    assert bad and not good and os.listdir("out") == ["good"]


def test_a_linked_folder_is_not_entered():
    os.symlink("../outside", "out/link")
    assert "symbolic link" in get("link/precious")[0]


@pytest.mark.parametrize("name", ["a", part_name("a"), part_name("a") + "-record"])
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_in_a_file_s_place_is_not_written_through(name, link):
    link(os.path.abspath("outside/precious"), f"out/{name}")
    if name == "a":
        assert "--overwrite" in get("a")[0]
    assert copied(overwrite=name == "a") == len(DATA)


def test_names_that_collide_are_refused():
    first, second, file, inner = get("a", "a", "b", "b/c")
    assert (first, inner) == (None, None) and "also needed" in second and "also needed" in file


def test_without_locks_two_copies_at_once_do_not_share_a_part(monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    class Overtaken(Counting):
        def advance(self, count=0, **_):
            if (self.copied, count) == (PIECE, PIECE):
                assert "Input/output error" in get("a", meter=Counting(PIECE))[0]
            super().advance(count)

    monkeypatch.setattr(fcntl, "flock", no_locks)
    assert get("a", meter=Overtaken()) == [None]
    assert os.listdir("out") == ["a"] and Path("out/a").read_bytes() == DATA


def test_a_copy_of_another_file_is_not_replaced():
    copied()
    Path("other").write_bytes(b"another file")
    (outcome,) = download_corpus(Corpus((Shard("other", name="a"),)), Store(no_daemon), "out", SilentMeter())
    assert "--overwrite" in outcome.failure and Path("out/a").read_bytes() == DATA


def test_a_saved_message_is_not_copied_as_a_shard():
    Path("a.npy").write_text("Too Many Requests")
    (outcome,) = download_corpus(Corpus((Shard("a.npy", name="a"),)), Store(no_daemon), "out", SilentMeter())
    assert "only the error message" in outcome.failure
