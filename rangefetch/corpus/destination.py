"""Writing files below one folder, whatever their names say, so that each is whole or absent.

Every step of a name is opened relative to the one before and never through a symbolic link. A file grows as a
hidden part file in the same folder. A record beside it holds its version, length and sum, so a part that a crash
damaged, or that belongs to another version, is started again.
"""

import contextlib
import errno
import fcntl
import json
import os
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import xxhash

from rangefetch import urls
from rangefetch.corpus.locations import identity, is_encoded
from rangefetch.corpus.store import PIECE
from rangefetch.errors import Invalid, printable

_HIDDEN = ".rangefetch-"
_WRITTEN = "user.rangefetch.written"
"""The extended attribute that tells our copy of any version, while nobody has changed it."""
_RECORD_FORMAT = 1
_RECORD_SIZE = 256
_SECOND = 10**9


class _NoLocks(Exception):
    pass


def check_name(name: str) -> None:
    for step in name.split("/"):
        if step in ("", ".", "..") or "\0" in step or step.startswith(_HIDDEN):
            raise Invalid(f"'{printable(name)}' is not a safe name for a file inside the folder")


def part_name(name: str) -> str:
    """Of fixed length, since `name` may already be as long as a name can be."""
    folder, slash, base = name.rpartition("/")
    return f"{folder}{slash}{_HIDDEN}{xxhash.xxh3_128_hexdigest(os.fsencode(base))}.part"


@contextlib.contextmanager
def output_path(root: str, name: str, source: str) -> Iterator["OutputPath"]:
    """Makes the folders on the way to `name`, which is for a copy of the file at the location `source`."""
    check_name(name)
    *folders, base = name.split("/")
    parent = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for step in folders:
            with contextlib.suppress(FileExistsError):
                os.mkdir(step, dir_fd=parent)
            if not stat.S_ISDIR(os.stat(step, dir_fd=parent, follow_symlinks=False).st_mode):
                raise Invalid(f"'{printable(step)}' is a symbolic link or a file, where a folder must be")
            inner = os.open(step, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            os.close(parent)
            parent = inner
        yield OutputPath(parent, base, source)
    finally:
        os.close(parent)


class OutputPath:
    """One name in an open folder."""

    def __init__(self, folder: int, name: str, source: str) -> None:
        self.folder = folder
        self.name = name
        query = urls.public_query(source) if is_encoded(source) else ""
        self._source = xxhash.xxh3_128_hexdigest(os.fsencode(identity(source).partition("?")[0] + query))

    def as_written(self, status: os.stat_result) -> bytes:
        return f"{_RECORD_FORMAT} {self._source} {status.st_size} {status.st_mtime_ns}".encode()

    def status(self) -> os.stat_result | None:
        """None unless a regular file has this name."""
        try:
            status = os.stat(self.name, dir_fd=self.folder, follow_symlinks=False)
        except FileNotFoundError:
            return None
        return status if stat.S_ISREG(status.st_mode) else None

    def holds_other_work(self, version: str) -> bool:
        """Whether the name is taken by anything but our own unchanged copy, of `version` or an earlier one."""
        try:
            status = os.stat(self.name, dir_fd=self.folder, follow_symlinks=False)
        except FileNotFoundError:
            return False
        if stat.S_ISREG(status.st_mode):
            if status.st_mtime_ns == stamp(status, version):
                return False
            with contextlib.suppress(OSError, AttributeError), self._open() as file:
                return os.getxattr(file.fileno(), _WRITTEN) != self.as_written(status)
        return True

    def pieces(self) -> Iterator[bytes]:
        with self._open() as file:
            yield from iter(lambda: file.read(PIECE), b"")

    def has_bytes(self, pieces: Iterable[bytes]) -> bool:
        """Stops at the first difference."""
        with self._open() as file:
            return all(file.read(len(piece)) == piece for piece in pieces)

    def _open(self) -> BinaryIO:
        return open(os.open(self.name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=self.folder), "rb")

    @contextlib.contextmanager
    def part(self, version: str) -> Iterator["PartFile"]:
        """Waits for any other process that is writing this file. Without locks, each has a part of its own."""
        with contextlib.ExitStack() as files:
            name, private = part_name(self.name), False
            try:
                data = files.enter_context(self._locked(name, must_lock=True))
            except _NoLocks:
                name, private = part_name(f"{self.name} {secrets.token_hex(8)}"), True
                data = files.enter_context(self._locked(name))
            part = PartFile(self, name, data, files.enter_context(self._locked(name + "-record")), version)
            try:
                yield part
            finally:
                if part.finished or private or not part.length:
                    os.unlink(name + "-record", dir_fd=self.folder)
                    if not part.finished:
                        os.unlink(name, dir_fd=self.folder)

    @contextlib.contextmanager
    def _locked(self, name: str, must_lock: bool = False) -> Iterator[int]:
        while True:
            try:
                file = os.open(name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666, dir_fd=self.folder)
            except OSError as error:
                if error.errno != errno.ELOOP:
                    raise
                os.unlink(name, dir_fd=self.folder)
                continue
            try:
                if not lock(file) and must_lock:
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(name, dir_fd=self.folder)
                    raise _NoLocks
                try:
                    status = os.stat(name, dir_fd=self.folder, follow_symlinks=False)
                except FileNotFoundError:
                    continue  # Whoever held the lock has renamed or removed it.
                if not os.path.samestat(status, os.fstat(file)):
                    continue
                if stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
                    yield file
                    return
                os.unlink(name, dir_fd=self.folder)  # A hard link could lead out of the folder.
            finally:
                os.close(file)


class PartFile:
    """A file being written, from its start to its end."""

    def __init__(self, path: OutputPath, name: str, data: int, record: int, version: str) -> None:
        self._path = path
        self._name = name
        self._data = data
        self._record = record
        self.version = version
        self._sum = xxhash.xxh3_128()
        self.length = os.fstat(data).st_size
        self.finished = False

    def resume(self, see: Callable[[bytes], None]) -> bool:
        """Passes the recorded bytes to `see`, and keeps them. False if they did not match and were discarded."""
        stored = os.pread(self._record, _RECORD_SIZE, 0)
        try:
            length = min(int(json.loads(stored)["length"]), self.length)
        except (ValueError, LookupError, TypeError, OverflowError):
            length = 0
        for offset in range(0, length if self._tag().encode() in stored else 0, PIECE):
            piece = os.pread(self._data, min(PIECE, length - offset), offset)
            self._sum.update(piece)
            see(piece)
        self.length = length
        if stored != self._describe():
            self.discard()
            return False
        os.ftruncate(self._data, length)
        return True

    def append(self, piece: bytes) -> None:
        written = 0
        while written < len(piece):
            written += os.pwrite(self._data, memoryview(piece)[written:], self.length + written)
        self.length += written
        self._sum.update(piece)
        os.pwrite(self._record, self._describe(), 0)

    def discard(self) -> None:
        os.ftruncate(self._data, 0)
        self.length, self._sum = 0, xxhash.xxh3_128()

    def finish(self) -> None:
        status = os.fstat(self._data)
        with contextlib.suppress(OSError):  # Without the stamp, the next run compares the file's bytes.
            os.utime(self._data, ns=(status.st_atime_ns, stamp(status, self.version)))
        with contextlib.suppress(OSError, AttributeError):  # Without this, a newer version needs --overwrite.
            os.setxattr(self._data, _WRITTEN, self._path.as_written(os.fstat(self._data)))
        os.fsync(self._data)
        folder = self._path.folder
        os.rename(self._name, self._path.name, src_dir_fd=folder, dst_dir_fd=folder)
        self.finished = True

    def _tag(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.version.encode())

    def _describe(self) -> bytes:
        record = {"format": _RECORD_FORMAT, "version": self._tag(), "length": self.length}
        return json.dumps(record | {"xxh3": self._sum.hexdigest()}).encode().ljust(_RECORD_SIZE)


def stamp(status: os.stat_result, version: str) -> int:
    """The modification time that marks a file as a finished copy of `version`.

    The mark is the fraction of the second. Any later write erases it, and it needs no extra file in the folder.
    """
    second = status.st_mtime_ns // _SECOND
    mark = xxhash.xxh3_64_intdigest(f"{_RECORD_FORMAT} {version} {status.st_size} {second}".encode())
    return second * _SECOND + mark % _SECOND


def lock(file: int) -> bool:
    """False on a file system that has no locks, as some clusters' have not."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
            raise
        return False
    return True
