"""Where the cache is when no folder is given. Nodes often share a home folder, and each needs a cache of its own.

A host keeps to a cache that it has made for itself. Otherwise it takes the usual folder, if that is on a local disk or
already has a cache, and no other host is using it. Otherwise it makes its own, on a local disk if it finds one.
"""

import contextlib
import getpass
import itertools
import os
import re
import shutil
import socket
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rangefetch import mount_table
from rangefetch.cache.store import STORE, InUse, StoreFolder, take
from rangefetch.config import Settings

_DISKS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs"}
_LOCAL = {*_DISKS, "overlay", "tmpfs", "ecryptfs"}
_SCRATCH = ("/scratch", "/local", "/localscratch", "/raid", "/var/tmp", "/tmp")


class Claim(NamedTuple):
    folder: Path
    lock: int | None = None
    """The folder's lock, if it had to be taken in order to choose."""


def claim(usual: Path, group: int | None) -> Claim:
    *shared, own = candidates(usual)
    if shared:
        try:
            return Claim(usual, take(usual, group))
        except OSError as error:
            if not (isinstance(error, InUse) and error.by_another_host):  # The daemon will say why it has no cache.
                return Claim(usual)
    with contextlib.suppress(OSError):
        own.mkdir(0o700, parents=True)
        StoreFolder(own, group).share(own, 0o700)
    return Claim(own if _is_ours(own) else _in_home(usual))


def claim_or_beside(folder: Path, group: int | None) -> Claim:
    """The first of FOLDER, FOLDER/beside-2, FOLDER/beside-3 and so on that no daemon has."""
    for number in itertools.count(1):
        candidate = folder / f"beside-{number}" if number > 1 else folder
        try:
            return Claim(candidate, take(candidate, group))
        except InUse:
            continue
        except OSError:  # The daemon will say why it has no cache.
            break
    return Claim(candidate)


def candidates(usual: Path) -> list[Path]:
    """The last is this host's own. One before it is for whichever host comes first."""
    kinds = _file_systems()
    on_disks = [folder for folder in _on_local_disks(kinds) if _is_ours(folder) or not os.path.lexists(folder)]
    if made := [folder for folder in (_in_home(usual), *on_disks) if os.path.isdir(folder / STORE)]:
        return made[:1]
    if not kinds or _kind_of(usual, kinds) in _LOCAL:
        return [usual, _in_home(usual)]
    own = max(on_disks, key=lambda folder: shutil.disk_usage(folder.parent).total, default=_in_home(usual))
    return [usual, own] if os.path.isdir(usual / STORE) else [own]


def _host() -> str:
    return re.sub(r"[^\w.-]", "_", socket.gethostname())


def _in_home(usual: Path) -> Path:
    return usual / f"host-{_host()}"


def _is_ours(folder: Path) -> bool:
    """In a folder that anybody may write to, somebody else could have taken the name."""
    with contextlib.suppress(OSError):
        return stat.S_ISDIR((status := folder.lstat()).st_mode) and status.st_uid == os.geteuid()
    return False


def _file_systems() -> dict[str, str]:
    """The kind of each mount point. Empty where the system does not say."""
    with contextlib.suppress(OSError):
        return {mount.point: mount.kind for mount in mount_table.read()}
    return {}


def _kind_of(path: Path, kinds: dict[str, str]) -> str:
    real = Path(os.path.realpath(path))
    return next((kinds[str(folder)] for folder in (real, *real.parents) if str(folder) in kinds), "")


def _on_local_disks(kinds: dict[str, str]) -> Iterator[Path]:
    """In the places that are plainly meant for scratch files: open to everybody as /tmp is, or named after the user."""
    user = ""
    with contextlib.suppress(KeyError, OSError):
        user = getpass.getuser()
    places = [point for point, kind in kinds.items() if kind in _DISKS and point not in _SCRATCH]
    for place in map(Path, (*places, *_SCRATCH)):
        with contextlib.suppress(OSError):
            if _kind_of(place, kinds) in _DISKS:
                folder = place / user if user and _is_ours(place / user) and place.parent != place else place
                is_scratch = folder != place or folder.stat().st_mode & 0o1002 == 0o1002
                if is_scratch and os.access(folder, os.W_OK):
                    yield folder / f"rangefetch-{os.geteuid()}-{_host()}"


def claim_all(settings: Settings, group: int | None, shares_node: bool) -> list[Claim]:
    """A daemon that `shares_node` takes a folder beside the usual one if another daemon has that."""
    claims = [
        Claim(folder) if "cache_dirs" in settings.given_by else claim(folder, group) for folder in settings.cache_dirs
    ]
    return [claim_or_beside(one.folder, group) if shares_node and one.lock is None else one for one in claims]
