"""One scan of a tar serves every worker."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rangefetch import Unavailable
from rangefetch.client import indexes
from rangefetch.parsers import tar, tar_index
from rangefetch.protocol import routes
from tests.formats.archives import archive
from tests.support.waiting import wait_until

numbers = itertools.count()
DATA = archive({f"{number}.txt": b"%d" % number for number in range(100)})


@pytest.fixture
def url(origin):
    return origin.add(f"shared-{next(numbers)}.tar", DATA)


@pytest.fixture
def scans(monkeypatch):
    """Records each scan. No index is kept in memory, so that every caller is like a process of its own."""
    made, scan = [], tar.scan
    monkeypatch.setattr(tar, "scan", lambda *args: (made.append(threading.get_ident()), scan(*args))[1])
    monkeypatch.setattr(indexes.recent, "get", lambda _: None)
    monkeypatch.setattr(indexes, "LEASE", 120.0)
    return made


def ask(daemon, url, method, body=b""):
    return daemon.get(f"/-/indexes/{daemon.client().version(url)}", method=method, body=body, over="socket")


def test_32_workers_that_ask_at_once_make_one_scan(module_daemon, url, scans, monkeypatch):
    asking, scan = [], tar.scan

    def scan_once_all_have_asked(*args):
        wait_until(lambda: len(asking) == 32)
        return scan(*args)

    def work(number):
        client = module_daemon.client()
        client.size(url)
        asking.append(number)
        return client.tar(url).read(f"{number}.txt")

    monkeypatch.setattr(tar, "scan", scan_once_all_have_asked)
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(work, range(32))) == [b"%d" % number for number in range(32)]
    assert len(scans) == 1


def test_an_index_outlives_the_daemon_but_not_its_version(start_daemon, origin, url, scans):
    daemon = start_daemon()
    daemon.client().tar(url)
    daemon.flags += ["--revalidate", "0"]
    daemon.restart()
    assert daemon.client().tar(url).read("7.txt") == b"7"
    assert len(scans) == 1
    origin.add(url.rpartition("/")[2], archive({"7.txt": b"seven"}))
    assert daemon.client().tar(url).read("7.txt") == b"seven"


def test_the_lease_of_a_dead_builder_runs_out(module_daemon, url, scans):
    start = time.monotonic()
    assert ask(module_daemon, url, "POST", b"0.5").status == 201
    assert module_daemon.client().tar(url).read("7.txt") == b"7"
    assert time.monotonic() - start >= 0.5


def test_a_renewed_lease_keeps_others_waiting(module_daemon, url, scans):
    assert ask(module_daemon, url, "POST", b"0.01").status == 201
    start = time.monotonic()
    ask(module_daemon, url, "PATCH", b"0.5")
    module_daemon.client().tar(url)
    assert time.monotonic() - start >= 0.5


def test_a_builder_that_fails_gives_its_lease_back(module_daemon, url, scans, monkeypatch):
    def fail(*_):
        raise Unavailable("the origin is down")

    monkeypatch.setattr(tar, "scan", fail)
    with pytest.raises(Unavailable):
        module_daemon.client().tar(url)
    assert ask(module_daemon, url, "POST", b"1").status == 201


def test_a_damaged_index_is_rebuilt_and_replaced(module_daemon, url, scans):
    client = module_daemon.client()
    client.tar(url)
    stored = ask(module_daemon, url, "POST", b"1").body
    assert tar_index.is_sound(stored, client.version(url))
    ask(module_daemon, url, "PUT", stored[:-3])
    assert [client.tar(url).read("7.txt") for _ in range(2)] == [b"7", b"7"]
    assert len(scans) == 2


@pytest.mark.parametrize("lease", [b"", b"soon", b"nan", b"-1", b"1e9", b"\xff"])
def test_a_lease_has_a_sane_length(module_daemon, url, lease):
    assert ask(module_daemon, url, "POST", lease).status == 400


def test_indexes_cannot_be_planted_over_tcp(module_daemon, url):
    path = f"/-/indexes/{module_daemon.client().version(url)}"
    assert module_daemon.get(path, method="PUT", body=b"x").status in (401, 403)


def test_a_process_keeps_a_bounded_number_of_indexes(monkeypatch):
    index = tar_index.TarIndex(tar_index.encode(tar.Listing([], None), "v"))
    monkeypatch.setattr(indexes, "MEMORY", 3 * index.memory)
    recent = indexes.RecentIndexes()
    for version in "abcaad":
        if recent.get(version) is None:
            recent.keep(version, index)
    assert [version for version in "abcd" if recent.get(version)] == ["a", "c", "d"]


def test_an_index_beyond_a_control_body_is_kept_whichever_worker_gets_it(start_daemon):
    daemon, index = start_daemon("--workers", "2"), bytes(routes.MAX_CONTROL_BODY + 1)
    for version in "00" * 20, "01" * 20, "ff" * 20:
        daemon.client().control.end_index_lease(version, index)
        assert daemon.client().control.claim_index(version, 1) == index
