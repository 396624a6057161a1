"""A cache of format 1 becomes one of format 2 by renames alone, wherever the daemon is killed."""

import itertools
import os
import shutil
import signal
from contextlib import closing

from rangefetch.cache.files import SegmentFiles
from rangefetch.cache.scan import SLOTS, scan
from rangefetch.cache.store import StoreFolder
from tests.release.contents import CACHED
from tests.release.released import RELEASES, unpack
from tests.release.test_stored_data import assert_served, assert_undamaged, serving


def migrate(cache):
    with closing(StoreFolder(cache, None)) as store:
        store.open()
        return sorted((file.record.url, file.number) for slot in SLOTS for file in scan(SegmentFiles(store), slot))


def is_killed(cache, step):
    """Migrate in a process that kills itself before its `step`th change to the folder."""
    if not (child := os.fork()):
        steps = itertools.count()

        def counted(call):
            return lambda *args: os.kill(os.getpid(), signal.SIGKILL) if next(steps) == step else call(*args)

        try:
            os.rename, os.rmdir, os.unlink, os.write = map(counted, (os.rename, os.rmdir, os.unlink, os.write))
            migrate(cache)
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


def inodes(cache, pattern):
    return {path.stat().st_ino for path in cache.glob(f"*/objects/{pattern}")}


def test_the_next_start_finishes_a_migration_that_was_killed_at_any_step(tmp_path):
    original = unpack(RELEASES[-1], tmp_path) / "cache"
    files = inodes(original, "*/*/*.seg")

    def copy(name):
        linked = shutil.copytree(original, tmp_path / name, copy_function=os.link)
        for mark in linked.glob("*/FORMAT"):
            text = mark.read_text()
            mark.unlink(), mark.write_text(text)
        return linked

    expected = migrate(copy("whole"))
    for step in itertools.count():
        if not is_killed(cache := copy(f"step-{step}"), step):
            break
        assert "2" in (cache / "rangefetch-store/FORMAT").read_text() or inodes(cache, "*/*/*.seg") == files
        assert migrate(cache) == expected and inodes(cache, "*/*") == files
    assert step > len(files) == len(expected)


def test_a_half_migrated_cache_is_served_with_the_origin_off(tmp_path):
    assert is_killed(unpack(RELEASES[-1], tmp_path) / "cache", 6)
    with serving(tmp_path, "--deadline", "5s") as (daemon, _):
        for one in CACHED.values():
            assert_served(daemon, one)
        assert_undamaged(daemon)
