import asyncio
import gc
import os

import diskcache
import pytest

from rangefetch.cache.catalog import Catalog
from rangefetch.cache.disk import DiskQueue
from rangefetch.clock import Clock
from rangefetch.stats import Stats
from rangefetch.tasks import Tasks
from tests.support.waiting import wait_until


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def opened(folder):
    catalog = Catalog(folder, DiskQueue(1, Clock()), Tasks(Stats()))
    catalog.enable(True)
    return catalog


def test_a_pickled_row_is_never_loaded_and_the_catalog_goes_on(tmp_path):
    with diskcache.Cache(tmp_path / "catalog") as planted:
        planted["name"] = Bomb(tmp_path / "ran")

    async def use():
        catalog = opened(tmp_path / "catalog")
        assert await catalog.get("name") is None
        assert await catalog.put("name", b"value")
        assert await catalog.get("name") == b"value"

    asyncio.run(use())
    assert not (tmp_path / "ran").exists()


def test_a_value_that_rotted_is_absent(tmp_path):
    asyncio.run(opened(tmp_path / "catalog").put("size", b"1048576"))
    database = tmp_path / "catalog/cache.db"
    assert asyncio.run(opened(database.parent).get("size")) == b"1048576"
    database.write_bytes(database.read_bytes().replace(b"1048576", b"1048570"))
    assert asyncio.run(opened(database.parent).get("size")) is None


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_something_else_in_place_of_the_journal_is_set_aside(tmp_path, make):
    asyncio.run(opened(tmp_path / "catalog").put("size", b"1"))
    journal = tmp_path / "catalog/cache.db-journal"
    journal.unlink(missing_ok=True)
    make(journal)
    assert asyncio.run(opened(journal.parent).put("other", b"2"))
    assert asyncio.run(opened(journal.parent).get("size")) == b"1"


def test_lost_permissions_are_given_back(tmp_path):
    asyncio.run(opened(tmp_path / "catalog").put("size", b"1"))
    database = tmp_path / "catalog/cache.db"
    database.chmod(0), database.parent.chmod(0)
    assert asyncio.run(opened(database.parent).get("size")) == b"1"
    assert (database.parent.stat().st_mode & 0o777, database.stat().st_mode & 0o777) == (0o700, 0o600)


def test_a_thread_that_ends_leaves_no_connection_open(tmp_path, monkeypatch):
    monkeypatch.setattr("rangefetch.cache.disk._IDLE", 0.05)
    catalog = opened(tmp_path / "catalog")
    assert asyncio.run(catalog.put("name", b"value"))
    before = len(os.listdir("/dev/fd"))
    gc.disable()
    try:
        for _ in range(5):
            wait_until(lambda: not catalog._queue._threads, "the idle thread to end")
            assert asyncio.run(catalog.get("name")) == b"value"
        assert len(os.listdir("/dev/fd")) <= before + 3  # The database, its log and its index.
    finally:
        gc.enable()
