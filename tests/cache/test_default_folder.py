"""Which folder a host takes for its cache. The hosts and their mounts are made up, and the locks are real."""

import os
import socket
import time

import pytest

from rangefetch import mount_table
from rangefetch.cache import default_folder
from rangefetch.cache.store import STORE, InUse, StoreFolder


class Site:
    def __init__(self, folder, monkeypatch):
        self.folder, self.usual, self._monkeypatch = folder, folder / "home/.cache/rangefetch", monkeypatch
        self.running = []
        monkeypatch.setattr(mount_table, "TABLE", folder / "mounts")
        monkeypatch.setattr(default_folder, "_SCRATCH", ())

    def mount(self, home, **disks):
        """Each disk is given by its permissions."""
        lines = [f"30 1 0:40 / {self.folder}/home rw shared:2 - {home} server:/home rw"]
        for name, mode in disks.items():
            (disk := self.folder / f"{name} disk").mkdir()
            disk.chmod(mode)
            lines.append(f"31 1 8:1 / {self.folder}/{name}\\040disk rw - xfs /dev/{name} rw")
        (self.folder / "mounts").write_text("\n".join(lines) + "\n")

    def start(self, host):
        self._monkeypatch.setattr(socket, "gethostname", lambda: host)
        claim = default_folder.claim(self.usual, None)
        self.running.append(store := StoreFolder(claim.folder, None))
        store.adopt(claim.lock)
        store.open()
        return claim.folder

    def stop_all(self):
        for store in self.running:
            store.close()


@pytest.fixture
def site(tmp_path, monkeypatch):
    yield (site := Site(tmp_path, monkeypatch))
    site.stop_all()


def test_a_home_on_a_local_disk_has_the_cache_whatever_the_host_is_called(site):
    site.mount("ext4", scratch=0o1777)
    assert site.start("a") == site.usual
    site.stop_all()
    assert site.start("renamed") == site.usual
    with pytest.raises(InUse):
        site.start("renamed")


def test_with_a_shared_home_the_cache_is_on_a_scratch_disk_and_private(site):
    site.mount("nfs4", data=0o755, scratch=0o1777)
    folder = site.start("a")
    assert folder == site.folder / f"scratch disk/rangefetch-{os.geteuid()}-a"
    assert folder.stat().st_mode & 0o777 == 0o700 and not site.usual.exists()


def test_with_no_local_disk_each_host_has_a_folder_in_the_home(site):
    site.mount("lustre")
    assert [site.start(host) for host in ("a", "b/..")] == [site.usual / "host-a", site.usual / "host-b_.."]


def test_a_name_that_somebody_has_planted_is_not_used(site):
    site.mount("nfs", scratch=0o1777)
    (site.folder / f"scratch disk/rangefetch-{os.geteuid()}-a").symlink_to(site.folder)
    assert site.start("a") == site.usual / "host-a"


def test_a_cache_in_the_usual_folder_goes_to_the_first_host_and_the_others_keep_their_own(site):
    site.mount("nfs", scratch=0o1777)
    (site.usual / STORE).mkdir(parents=True)
    first, second = site.start("a"), site.start("b")
    assert first == site.usual and second.parent.name == "scratch disk"
    site.stop_all()
    assert (site.start("b"), site.start("a")) == (second, first)


def test_a_daemon_with_no_folder_given_reloads_without_needing_a_restart(node):
    node.env["RANGEFETCH_CACHE_DIR"] = None
    (own := node.folder / f"xdg-cache/rangefetch/host-{socket.gethostname()}" / STORE).mkdir(parents=True)
    node.hold()
    assert node.status()["cache"]["dir"] == str(own.parent)
    assert node.client().control.reload() == {"changed": [], "needs_restart": []}
    assert str(own.parent) in node.cli("config").stdout


@pytest.mark.parametrize("earlier", ["", "the daemon with pid 1 on b\n"])
def test_a_holder_on_this_host_that_has_yet_to_write_its_name_is_not_taken_for_another_host(site, monkeypatch, earlier):
    site.mount("ext4")
    lock = site.start("a") / STORE / "lock"
    name = lock.read_text()
    lock.write_text(earlier)
    monkeypatch.setattr(time, "sleep", lambda _: lock.write_text(name))
    assert default_folder.claim(site.usual, None) == (site.usual, None)
