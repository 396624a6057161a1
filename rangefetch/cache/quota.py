"""Quotas, which refuse writes while the disk still shows room. All of it blocks.

The kernel tells of a user's, a group's or a project's quota on a local disk. Any other shows only when a write fails.
"""

import contextlib
import ctypes
import json
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_QUOTACTL_FD = 443  # On every architecture, since Linux 5.14.
_GET_QUOTA = 0x800007 << 8
_USER, _GROUP = 0, 1
_BLOCK = 1024
_REPLY = struct.Struct("3Q48x")
_FORMAT = 1
_REMEMBERED_FOR = 86400.0

_syscall = ctypes.CDLL(None).syscall if sys.platform == "linux" else None


class Quota(NamedTuple):
    total: int
    free: int
    grace: int = 0
    """How much more may be written for some days, where the limit is a soft one."""


def reported(path: Path) -> Quota | None:
    """The one that leaves the least room."""
    with contextlib.suppress(OSError):
        return min((*_of_owners(path), *_of_project(path)), key=lambda quota: quota.free, default=None)
    return None


def _of_owners(path: Path) -> Iterator[Quota]:
    folder = os.open(path, os.O_RDONLY)
    try:
        status, reply = os.fstat(folder), ctypes.create_string_buffer(_REPLY.size)
        for kind, owner in ((_USER, status.st_uid), (_GROUP, status.st_gid)):
            numbers = map(ctypes.c_long, (_QUOTACTL_FD, folder, _GET_QUOTA | kind, owner))
            if _syscall is not None and _syscall(*numbers, reply) == 0:
                hard, soft, used = _REPLY.unpack(reply.raw)
                if limit := (soft or hard) * _BLOCK:
                    yield Quota(limit, max(limit - used, 0), max((hard * _BLOCK or sys.maxsize) - max(limit, used), 0))
    finally:
        os.close(folder)


def _of_project(path: Path) -> Iterator[Quota]:
    """Such a folder seems to be on a smaller disk than the mount that it is in."""
    real = path.resolve()
    top = next(folder for folder in (real, *real.parents) if os.path.ismount(folder))
    ours, whole = os.statvfs(real), os.statvfs(top)
    if ours.f_blocks < 0.9 * whole.f_blocks:
        yield Quota(ours.f_blocks * ours.f_frsize, ours.f_bavail * ours.f_frsize)


class LearntQuota:
    """What the cache held when a quota refused a write. It is kept for a day, so that not every run hits it again."""

    def __init__(self, store: Path) -> None:
        self._path = store / "quota"
        self._room, self._at = 0, 0.0
        self._saved = True

    def room(self, now: float) -> int:
        """0 if none is known."""
        return self._room if 0 <= now - self._at < _REMEMBERED_FOR else 0

    def learn(self, room: int, now: float) -> None:
        """It does not block. With 0, the quota is forgotten."""
        self._room, self._at, self._saved = room, now, False

    def load(self) -> None:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, OverflowError):
            if self._saved and self._path.is_file():
                stored = json.loads(self._path.read_bytes())
                if stored["format"] == _FORMAT:
                    self._room, self._at = int(stored["room"]), float(stored["at"])

    def save(self) -> None:
        """It fails until the cache has given some space back, so it is called again and again."""
        with contextlib.suppress(OSError):
            if not self._saved:
                self._path.unlink(missing_ok=True)
                if self._room:
                    self._path.write_text(json.dumps({"format": _FORMAT, "room": self._room, "at": self._at}))
                self._saved = True
