"""The daemon's own folder inside `--cache-dir`: its format mark, its lock and its permissions. All of it blocks."""

import contextlib
import errno
import fcntl
import json
import logging
import os
import socket
import stat
import time
from collections.abc import Callable
from pathlib import Path

from rangefetch.errors import Error, printable
from rangefetch.protocol.segment import FORMAT

log = logging.getLogger(__name__)

STORE = "rangefetch-store"

_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# Backup programs may skip this cache.\n"
_NAMED_WITHIN = 0.3
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.ESTALE)


class InUse(Error):
    """Another daemon has the folder."""

    by_another_host = False


def set_aside(path: str | Path, wanted: Callable[[int], bool]) -> None:
    """Rename whatever sits at one of our paths but is the wrong kind of thing. It may be the user's, so it stays.

    The right kind of thing gets its owner's permissions back, if it has lost them.
    """
    with contextlib.suppress(FileNotFoundError):
        mode = os.lstat(path).st_mode
        needed = 0o700 if stat.S_ISDIR(mode) else 0o600
        if not wanted(mode):
            os.rename(path, f"{path}.stray-{time.time_ns()}")
        elif mode & needed != needed:
            with contextlib.suppress(OSError):
                os.chmod(path, stat.S_IMODE(mode) | needed)


def take(cache_dir: Path, group: int | None) -> int | None:
    """Opens the folder, and returns its lock for a StoreFolder to `adopt`. Raises as `StoreFolder.open` does."""
    with contextlib.closing(StoreFolder(cache_dir, group)) as store:
        try:
            store.open()
        except InUse:  # Its holder may have taken it just now, and not yet have replaced the earlier one's name.
            time.sleep(_NAMED_WITHIN)
            store.open()
        lock, store._lock = store._lock, None
        return lock


class StoreFolder:
    def __init__(self, cache_dir: Path, group: int | None) -> None:
        self.root = cache_dir / STORE
        self.objects = str(self.root / "objects")
        self.group = group
        self._lock: int | None = None

    def share(self, path: str | Path | int, mode: int) -> None:
        """Give the owner `mode`, and the group, if there is one, the same without writing."""
        if self.group is not None:
            os.chown(path, -1, self.group)
            mode |= (mode & 0o500) >> 3
        os.chmod(path, mode)

    def make_folder(self, path: str | Path) -> None:
        set_aside(path, stat.S_ISDIR)
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
        self.share(path, 0o700)

    def open(self) -> None:
        """Raises InUse, or an OSError that says why there can be no cache."""
        if not self.is_intact():
            self.close()
        if not self.root.parent.is_dir():
            self.root.parent.mkdir(0o700, parents=True)
            self.share(self.root.parent, 0o700)
        found = self._format()
        if found is not None and found > FORMAT:
            raise OSError(
                f"it has format {found}, from a newer rangefetch, and this one reads format {FORMAT}. It is left "
                "untouched: upgrade, or choose another --cache-dir"
            )
        if self.root.is_dir() and self.root.stat().st_uid != os.geteuid():
            raise OSError("it belongs to another user")
        self.make_folder(self.root)
        set_aside(self.root / "lock", stat.S_ISREG)
        if self._lock is None:
            self._take_lock()
        if found != FORMAT:  # Before any file moves (`scan.py`), so that an earlier release leaves the folder alone.
            for name, text in (("FORMAT", json.dumps({"format": FORMAT}) + "\n"), ("CACHEDIR.TAG", _TAG)):
                set_aside(self.root / name, stat.S_ISREG)
                (self.root / name).write_text(text)
        self.make_folder(self.objects)

    def _format(self) -> int | None:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
            if (self.root / "FORMAT").is_file():
                with open(self.root / "FORMAT", "rb") as file:
                    mark = json.loads(file.read(4096))
                return int(mark if isinstance(mark, int) else mark["format"])
        return None

    def _take_lock(self) -> None:
        lock = os.open(self.root / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                holder = printable(os.read(lock, 200).decode(errors="replace").strip()) or "another daemon"
                os.close(lock)
                refusal = InUse(
                    f"{self.root.parent} is in use by {holder}. Use that daemon, or choose another --cache-dir."
                )
                refusal.by_another_host = holder.rpartition(" on ")[2] not in (holder, socket.gethostname())
                raise refusal from None
            log.warning(
                "%s cannot be locked (%s), as on some network file systems. Give each daemon its own --cache-dir, "
                "on a local disk if you can.",
                self.root,
                error.strerror,
            )
        self._lock = lock
        with contextlib.suppress(OSError):
            os.ftruncate(lock, 0)
            os.write(lock, f"the daemon with pid {os.getpid()} on {socket.gethostname()}\n".encode())
            os.fsync(lock)  # For other hosts to read.

    def adopt(self, lock: int | None) -> None:
        self._lock = lock

    def is_intact(self) -> bool:
        """False once somebody has removed or replaced the folder, or taken its permissions away."""
        try:
            return (
                self._lock is not None
                and os.path.samestat(os.fstat(self._lock), os.lstat(self.root / "lock"))
                and stat.S_ISDIR(os.lstat(self.objects).st_mode)
                and all(os.lstat(path).st_mode & 0o700 == 0o700 for path in (self.root, self.objects))
                and os.path.exists(self.root / "FORMAT")
            )
        except OSError as error:
            if error.errno in _GONE:
                return False
            raise

    def test_write(self, process: int) -> None:
        """Raise unless a write to the disk reads back."""
        path, data = self.root / f"probe-{process}", os.urandom(65536)
        set_aside(path, stat.S_ISREG)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            if os.pwrite(descriptor, data, 0) != len(data) or os.pread(descriptor, len(data), 0) != data:
                raise OSError(errno.EIO, "a test file did not read back")
        finally:
            os.close(descriptor)
            os.unlink(path)

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None
