"""A folder on this machine, usually one of a slow shared file system. Links are followed only inside it."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rangefetch.errors import Denied, printable
from rangefetch.origin.faults import AT_ONCE, BRIEF, Fault
from rangefetch.origin.stores import trees
from rangefetch.origin.stores.blocking import BlockingBackend, Scanned, Status, changed_meanwhile
from rangefetch.sources import Site

_NAMES_AT_ONCE = 500
_PASS_THROUGH = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY  # A folder need not be readable to be entered.

_devices: dict[str, int] = {}
"""By folder, the file system on which it was last seen."""


class FolderBackend(BlockingBackend):
    def scope(self, site: Site) -> str:
        return site.root

    def read_piece(self, site: Site, key: str, start: int, end: int) -> tuple[Status, bytes]:
        with _opened(site, key) as file:
            before = os.fstat(file)
            if not stat.S_ISREG(before.st_mode) or key.endswith("/"):
                raise FileNotFoundError
            data = os.pread(file, max(min(end, before.st_size) - start, 0), start)
            if _status(os.fstat(file)) != _status(before):
                raise changed_meanwhile()
        return _status(before), data

    def scan(self, site: Site, folder: str, prefix: str) -> Scanned:
        try:
            with _opened(site, folder) as opened:
                names = [name for name in os.listdir(opened) if name.startswith(prefix)]
        except (FileNotFoundError, NotADirectoryError):
            return Scanned()
        except PermissionError:
            raise Fault(
                "denied", f"the daemon may not list {printable(os.path.join(site.root, folder))}", AT_ONCE, Denied
            ) from None
        batches = (names[at : at + _NAMES_AT_ONCE] for at in range(0, len(names), _NAMES_AT_ONCE))
        return Scanned(more=[partial(_describe, site, folder, batch) for batch in batches])


def _describe(site: Site, folder: str, names: list[str]) -> Scanned:
    files, folders = [], []
    with _opened(site, folder) as opened:
        for name in names:
            try:
                name.encode()
                if stat.S_ISLNK((found := os.stat(name, dir_fd=opened, follow_symlinks=False)).st_mode):
                    found = _follow(site, folder, name)
            except FileNotFoundError:  # It has just been removed.
                continue
            except (UnicodeError, Fault) as error:
                files.append(trees.left_out(name, str(error) if isinstance(error, Fault) else "its name is not UTF-8"))
                continue
            if stat.S_ISREG(found.st_mode):
                files.append(_status(found).listed(name))
            elif not stat.S_ISDIR(found.st_mode):
                files.append(trees.left_out(name, "it is neither a file nor a folder"))
            elif name != "lost+found":
                folders.append(name)
    return Scanned(files, folders)


def _follow(site: Site, folder: str, link: str) -> os.stat_result:
    try:
        with _opened(site, folder + link) as opened:
            found = os.fstat(opened)
    except (FileNotFoundError, NotADirectoryError):
        raise Fault("not_found", "it is a link to nothing") from None
    above = (Path(site.root, parent) for parent in Path(folder, link).parents)
    if stat.S_ISDIR(found.st_mode) and any(os.path.samestat(found, parent.stat()) for parent in above):
        raise Fault("denied", "it is a link to a folder that holds it")
    return found


def _status(found: os.stat_result) -> Status:
    """The change time shows a copy that has kept the modification time, and the inode a file of the same moment."""
    return Status(found.st_size, found.st_mtime, f"{found.st_ino:x}-{found.st_mtime_ns:x}-{found.st_ctime_ns:x}")


@contextlib.contextmanager
def _opened(site: Site, key: str) -> Iterator[int]:
    """Links are resolved first. The result is then opened step by step, so that no new link can lead elsewhere."""
    root = os.path.realpath(site.root)
    steps = Path(os.path.relpath(os.path.realpath(os.path.join(root, key)), root)).parts or (".",)
    if steps[0] == "..":
        raise Fault("denied", "it is a link that leads out of the source's folder", AT_ONCE, Denied)
    with contextlib.ExitStack() as stack:
        try:
            stack.callback(os.close, opened := os.open(root, _PASS_THROUGH))
        except (FileNotFoundError, NotADirectoryError):
            raise Fault(
                "connect", f"the source's folder {printable(site.root)} does not exist, or is no folder", BRIEF
            ) from None
        device = os.fstat(opened).st_dev
        if _devices.setdefault(root, device) != device:
            if not os.listdir(root):
                raise Fault("connect", f"{printable(site.root)} is empty, and its file system is no longer mounted")
            _devices[root] = device
        for flags, step in zip([*[_PASS_THROUGH] * (len(steps) - 1), os.O_RDONLY | os.O_NONBLOCK], steps, strict=True):
            try:
                stack.callback(os.close, opened := os.open(step, flags | os.O_NOFOLLOW, dir_fd=opened))
            except OSError as error:  # A loop of links, or a socket.
                raise FileNotFoundError if error.errno in (errno.ELOOP, errno.ENXIO) else error from None
        yield opened
