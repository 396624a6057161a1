import json
import shutil
from contextlib import closing

import pytest

from rangefetch.cache.store import StoreFolder
from rangefetch.protocol.segment import FORMAT


@pytest.mark.parametrize("text", ['{"format": 1e999}', "[" * 4000], ids=["infinite", "nested"])
def test_a_format_mark_that_makes_no_sense_is_written_again(tmp_path, text):
    with closing(StoreFolder(tmp_path, None)) as store:
        store.open()
        (store.root / "FORMAT").write_text(text)
        store.open()
        assert json.loads((store.root / "FORMAT").read_text()) == {"format": FORMAT}


def test_a_lock_that_lost_its_permissions_gets_them_back(tmp_path):
    with closing(StoreFolder(tmp_path, None)) as store:
        store.open()
        (store.root / "lock").chmod(0)
        store.open()
        assert (store.root / "lock").stat().st_mode & 0o777 == 0o600


DAMAGE = {
    "a link to itself": lambda root: (shutil.rmtree(root), root.symlink_to(root)),
    "no permissions": lambda root: root.chmod(0),
    "read-only objects": lambda root: (root / "objects").chmod(0o500),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_folder_that_became_unusable_is_noticed_and_opened_again(tmp_path, damage):
    with closing(StoreFolder(tmp_path, None)) as store:
        store.open()
        damage(store.root)
        assert not store.is_intact()
        store.open()
        assert store.is_intact()
