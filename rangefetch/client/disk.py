"""Calls to the cache's disks that cannot hang their caller.

What the kernel has in memory is read with calls that refuse to wait. They raise BlockingIOError, and the caller then
lets another thread do the waiting.
"""

import contextlib
import ctypes
import errno
import io
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from queue import Empty, SimpleQueue

from rangefetch import mount_table
from rangefetch.address_space import try_thread

NOWAIT = 8 if sys.platform == "linux" else 0
"""Linux's RWF_NOWAIT."""
UNSUPPORTED = (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS)

_TIMEOUT = 1.0
_IDLE = 0.25
_VAIN_TRIPS = 16
_REMOTE = ("nfs", "fuse", "cifs", "smb", "lustre", "ceph", "gpfs", "beegfs", "wekafs")
_OPENAT2, _AT_FDCWD, _RESOLVE_CACHED = 437, -100, 0x20
_libc = ctypes.CDLL(None, use_errno=True)
_OpenHow = ctypes.c_uint64 * 3

_Answer = SimpleQueue[bytes | None]
_Inbox = SimpleQueue[tuple[Callable[[], bytes | None], _Answer]]


def _preadv2(descriptor: int, buffers: tuple[bytearray | memoryview, ...], offset: int, flags: int) -> int:
    """For a Python that was built against an old C library, as conda's are. Its `os.preadv` takes no flags."""
    if not flags:
        return os.preadv(descriptor, buffers, offset)
    if not hasattr(_libc, "preadv2"):
        raise OSError(errno.ENOSYS, "the C library lacks preadv2")
    parts = [(ctypes.addressof(ctypes.c_char.from_buffer(part)), len(part)) for part in buffers if part]
    vectors = (ctypes.c_size_t * (2 * len(parts)))(*(number for part in parts for number in part))
    if (got := _libc.preadv2(descriptor, vectors, len(parts), ctypes.c_int64(offset), flags)) < 0:
        raise OSError(ctypes.get_errno(), "it cannot be read now")
    return int(got)


preadv = os.preadv if hasattr(os, "RWF_NOWAIT") else _preadv2


def read(descriptor: int, count: int, offset: int, flags: int) -> bytes:
    """As `os.pread`, with the flags of `os.preadv`. With NOWAIT it may give only what is in memory."""
    if not flags:
        return os.pread(descriptor, count, offset)
    buffer = io.BytesIO(bytes(count))  # It gives its bytes back without a copy.
    if (got := preadv(descriptor, (buffer.getbuffer(),), offset, flags)) < count:
        buffer.truncate(got)
    return buffer.getvalue()


@cache
def _open_how(flags: int) -> tuple[object, object]:
    return _OpenHow(flags | os.O_CLOEXEC, 0, _RESOLVE_CACHED), ctypes.c_size_t(ctypes.sizeof(_OpenHow))


def open_now(path: str, flags: int) -> int:
    """As `os.open`, if the kernel knows the answer without asking the disk."""
    if not NOWAIT:
        return os.open(path, flags)
    if (descriptor := _libc.syscall(_OPENAT2, _AT_FDCWD, os.fsencode(path), *_open_how(flags))) >= 0:
        return int(descriptor)
    number = ctypes.get_errno()  # Any other may mean that this kernel, or its sandbox, lacks the call.
    raise OSError(number if number in (errno.ENOENT, errno.EACCES) else errno.EAGAIN, "it cannot be opened now")


def is_remote(folder: str) -> bool:
    """Whether any call to its file system may wait for a server. This one may, too."""
    with contextlib.suppress(OSError):
        kinds = {mount.device: mount.kind for mount in mount_table.read()}
        device = os.stat(folder).st_dev
        return kinds.get(f"{os.major(device)}:{os.minor(device)}", "").startswith(_REMOTE)
    return False


class Disk:
    """One of the cache's folders. Each has its own threads, so that one that hangs holds up no read of another."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.remote: bool | None = None
        """Whether it is on a network or FUSE file system, once that is known."""
        self.nowait = NOWAIT
        self.threads = DiskThreads()
        self._vain_trips = 0

    def wait_for(self, read: Callable[[], bytes | None]) -> bytes | None:
        """While reads keep missing, most skip this. The daemon serves whatever is cached after all."""
        self._vain_trips += 1
        if self._vain_trips > _VAIN_TRIPS and self._vain_trips % _VAIN_TRIPS:
            return None
        if data := self.threads.call(read):
            self._vain_trips = 0
        return data


class DiskThreads:
    """Threads that wait for the disk in their callers' place. One is kept only for as long as it is in use."""

    def __init__(self) -> None:
        self._idle: list[_Inbox] = []
        self._overdue: list[_Answer] = []

    def call(self, function: Callable[[], bytes | None]) -> bytes | None:
        """None if it takes too long, and at once for as long as such a call has not returned."""
        if any(answer.empty() for answer in self._overdue):
            return None
        self._overdue.clear()
        answer = _Answer()
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = _Inbox()
            if not try_thread(partial(self._work, inbox), "rangefetch-disk"):
                return None
        inbox.put((function, answer))
        try:
            return answer.get(timeout=_TIMEOUT)
        except Empty:
            self._overdue.append(answer)
            return None

    def _work(self, inbox: _Inbox) -> None:
        timeout = None
        while True:
            try:
                function, answer = inbox.get(timeout=timeout)
            except Empty:
                with contextlib.suppress(ValueError):  # A caller has just taken this thread.
                    return self._idle.remove(inbox)
                continue
            result, timeout = None, _IDLE
            try:
                result = function()
                self._idle.append(inbox)
            finally:
                answer.put(result)
            del function, answer, result
