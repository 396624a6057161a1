"""Damage to the cache folder: it costs a download, never a wrong byte, a failed read or a failed start."""

import os
import random
import shutil

import pytest

from rangefetch.ranges import PAGE
from tests.faults.shards import Shard, each
from tests.support import damage
from tests.support.daemon import Daemon
from tests.support.damage import HEADER, SUM, TABLE, page_at
from tests.support.waiting import wait_until

LAST = 64
"""The number of a shard's last page, which is short."""


@pytest.fixture(scope="module")
def shared():
    with Daemon("--deadline", "60s") as daemon:
        yield daemon


def corruptions(daemon):
    return daemon.metric("rangefetch_cache_corruptions_total")


def zero_fill(path):
    damage.overwrite(path, 0, bytes(path.stat().st_size))


COUNTED = {
    "a bit in a page": lambda path: damage.flip(path, page_at(LAST) + 100),
    "a bit in a sum": lambda path: damage.flip(path, HEADER + LAST * SUM),
    "two pages swapped with their sums": lambda path: damage.swap_pages(path, LAST - 1, 3),
    "a page zeroed": lambda path: damage.overwrite(path, page_at(LAST - 1), bytes(PAGE)),
    "truncated to nothing": lambda path: os.truncate(path, 0),
    "truncated inside the table": lambda path: os.truncate(path, HEADER + 100),
    "truncated inside a page": lambda path: os.truncate(path, page_at(30) + 7170),
    "one byte short": lambda path: os.truncate(path, page_at(LAST) + 122),
    "zero-filled": zero_fill,
    "noise": lambda path: path.write_bytes(random.Random(0).randbytes(path.stat().st_size)),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("reader", ["client", "http"])
@each("harm", COUNTED)
def test_damage_is_counted_and_repaired_within_the_read(shared, shard, harm, reader):
    [path] = shard.cache(shared)
    before = corruptions(shared)
    harm(path)
    if reader == "client":
        shard.read_all(shared.client())
    else:
        shard.get(shared, 0, shard.size)
    if path.exists() and harm is not COUNTED["deleted"]:
        wait_until(lambda: corruptions(shared) > before, "the damage to be counted", timeout=20)
    shard.cache(shared)


def test_a_flip_after_a_good_hit_is_seen_by_a_read_of_another_part_of_the_page(shared, origin, shard):
    [path] = shard.cache(shared)
    client = shared.client()
    for read in (lambda: shard.read(client, 5 * PAGE, 10), lambda: shard.get(shared, 5 * PAGE, 10)):
        read()
        origin.clear_log()
        damage.flip(path, page_at(6) - 1)
        read()
        assert origin.bytes_sent == PAGE
        shard.cache(shared)


def test_a_valid_file_of_another_object_version_or_place_proves_nothing(shared, origin):
    one, other, large = Shard(origin), Shard(origin), Shard(origin, 4096 * PAGE + 64 * PAGE)
    [one_path], [other_path] = one.cache(shared), other.cache(shared)
    old = one_path.read_bytes()
    other_path.write_bytes(old)
    other.read_all(shared.client())

    [first], [second] = large.cache(shared, 0, PAGE), large.cache(shared, 4096 * PAGE, PAGE)
    second.write_bytes(first.read_bytes())
    large.read(shared.client(), 4096 * PAGE)

    one.replace()
    one_path.unlink()
    [new_path] = one.cache(shared)
    new_path.write_bytes(old)
    one.read_all(shared.client())
    new_path.write_bytes(old)
    one.get(shared, 0, one.size)


def become(kind):
    def harm(path):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        kind(path)

    return harm


ODD_FILES = {
    "a folder": become(os.mkdir),
    "a named pipe": become(os.mkfifo),
    "a link to itself": become(lambda path: path.symlink_to(path)),
    "in a folder that is now a file": lambda path: become(lambda folder: folder.touch())(path.parent),
    "with a ruined header": lambda path: damage.overwrite(path, 0, b"\xff" * HEADER),
    "with an empty table": lambda path: damage.overwrite(path, HEADER, bytes(TABLE)),
    "with bytes appended": lambda path: damage.overwrite(path, path.stat().st_size, b"x" * PAGE),
}


@each("harm", ODD_FILES)
def test_a_segment_that_is_something_else_is_replaced(shared, shard, harm):
    [path] = shard.cache(shared)
    harm(path)
    shard.read_all(shared.client())
    shard.cache(shared)


def test_a_link_in_place_of_a_segment_is_not_written_through(shared, shard, tmp_path):
    [path] = shard.cache(shared)
    (precious := tmp_path / "checkpoint").write_bytes(b"weights")
    path.unlink()
    path.symlink_to(precious)
    shard.read_all(shared.client())
    shard.cache(shared)
    assert precious.read_bytes() == b"weights"


def ruin_files(folder, content):
    for path in folder.rglob("*"):
        if path.is_file():
            path.write_bytes(content(path))


def litter(store):
    for name in ("stray", "zz/stray", "00/not-a-version/x.seg", "00/0000/99999999999999999999999.seg"):
        (store / "objects" / name).parent.mkdir(parents=True, exist_ok=True)
        (store / "objects" / name).write_text("?")


WRECKS = {
    "the whole folder deleted": lambda store: shutil.rmtree(store.parent),
    "objects is a file": lambda store: become(lambda path: path.touch())(store / "objects"),
    "the catalog is noise": lambda store: ruin_files(store / "catalog", lambda _: b"noise" * 2000),
    "the catalog is a file": lambda store: become(lambda path: path.touch())(store / "catalog"),
    "every file cut in half": lambda store: ruin_files(store, lambda path: (old := path.read_bytes())[: len(old) // 2]),
    "every file is noise": lambda store: ruin_files(store, lambda _: b"\xff\x00noise" * 1000),
    "the lock and FORMAT are folders": lambda store: [become(os.mkdir)(store / name) for name in ("lock", "FORMAT")],
    "stray files": litter,
}


def test_no_wreck_stops_the_daemon_from_starting_and_caching(daemon, origin):
    for name, wreck in WRECKS.items():
        print(name)
        old = Shard(origin)
        old.cache(daemon)
        daemon.stop()
        wreck(daemon.cache_dir / "rangefetch-store")
        old.read_all(daemon.start().client())
        old.cache(daemon)


def test_no_wreck_stops_a_running_daemon_and_what_it_caches_afterwards_lasts(daemon, origin):
    client = daemon.client()
    for name in ("the catalog is noise", "objects is a file", "stray files", "the whole folder deleted"):
        print(name)
        old = Shard(origin)
        old.cache(daemon)
        old.read_all(client)
        with daemon.paused():  # Or it mends the folder while the wreck is still being made.
            WRECKS[name](daemon.cache_dir / "rangefetch-store")
        old.read_all(client)
        old.get(daemon, 0, old.size)
        wait_until(lambda: Shard(origin).cache(daemon), "new segment files")
    last = Shard(origin)
    last.cache(daemon)
    assert last.is_hit(daemon.restart())


def test_a_newer_cache_format_is_left_untouched_and_reads_pass_through(daemon, shard):
    shard.cache(daemon)
    daemon.stop()
    store = daemon.cache_dir / "rangefetch-store"
    text = (store / "FORMAT").read_text()
    (store / "FORMAT").write_text(text.replace("2", "99"))

    def snapshot():
        return {path: path.read_bytes() for path in store.rglob("*") if path.is_file() and path.name != "lock"}

    before = snapshot()
    shard.read_all(daemon.start().client())
    Shard(shard.origin).get(daemon)
    daemon.stop()
    assert snapshot() == before
    assert "format" in daemon.log.lower()


def test_a_cache_folder_that_cannot_be_made_is_done_without_until_it_can(start_daemon, shard, tmp_path):
    (tmp_path / "mount").write_text("a file")
    daemon = start_daemon(cache_dir=tmp_path / "mount" / "cache")
    shard.read_all(daemon.client())
    (tmp_path / "mount").unlink()
    assert shard.cache(daemon)


def test_the_scrub_repairs_damage_before_a_reader_meets_it(daemon, origin, shard):
    [path] = shard.cache(daemon)
    daemon.stop()
    damage.flip(path, page_at(7))
    origin.clear_log()
    daemon.start()
    wait_until(lambda: corruptions(daemon) == 1, "the scrub to find the damage")
    wait_until(lambda: damage.read(path, page_at(7), PAGE) == shard.content[7 * PAGE : 8 * PAGE], "the repair")
    wait_until(lambda: daemon.status()["load"]["bytes_in_flight"] == 0, "writes to finish")
    assert origin.bytes_sent <= 2 * PAGE
    assert shard.is_hit(daemon)


def test_cache_ls_verify_and_rm(daemon, origin):
    kept, removed = Shard(origin), Shard(origin)
    [path], [removed_path] = kept.cache(daemon), removed.cache(daemon)
    listing = daemon.cli("cache", "ls").stdout
    assert kept.url in listing
    assert removed.url in listing
    assert daemon.cli("cache", "verify").returncode == 0

    damage.flip(path, page_at(7))
    result = daemon.cli("cache", "verify")
    assert "Traceback" not in result.stderr
    assert corruptions(daemon) == 1
    kept.cache(daemon)

    assert daemon.cli("cache", "rm", removed.url).returncode == 0
    assert not removed_path.exists()
    assert removed.url not in daemon.cli("cache", "ls").stdout
    assert kept.is_hit(daemon)
    assert not removed.is_hit(daemon)
