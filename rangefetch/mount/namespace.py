"""A user namespace for a run's mounts, where the user may not mount otherwise. In it, the user stays who they are.

Only the mounts and the command enter it. The methods that do so are for a new process, before its program starts.
"""

import contextlib
import ctypes
import os
from pathlib import Path

from rangefetch.mount.device import SYS_ADMIN

_NEW_USER, _NEW_MOUNTS = 0x10000000, 0x20000
_CAPABILITIES_V3 = 0x20080522
_AMBIENT, _RAISE = 47, 2

_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: object) -> None:
    if getattr(_libc, name)(*arguments):
        raise OSError(ctypes.get_errno(), name)


class Namespace:
    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self._cleanup = cleanup
        self._descriptors: list[int] = []

    @property
    def number(self) -> int:
        """Tells apart the places in which one folder can have different mounts."""
        return os.stat(self._descriptors[-1] if self._descriptors else "/proc/self/ns/mnt").st_ino

    def take_from(self, pid: int) -> None:
        """From now on it is that of this process."""
        for kind in () if self._descriptors else ("user", "mnt"):
            self._descriptors.append(descriptor := os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY))
            self._cleanup.callback(os.close, descriptor)

    def enter(self) -> None:
        if self._descriptors:
            folder = os.getcwd()
            for descriptor in self._descriptors:
                _call("setns", descriptor, 0)
            os.chdir(folder)

    def enter_to_mount(self) -> None:
        """The namespace is made if there is none yet. The right to mount outlasts the start of the program."""
        if self._descriptors:
            self.enter()
        else:
            user, group = os.geteuid(), os.getegid()
            _call("unshare", _NEW_USER | _NEW_MOUNTS)
            for name, text in (
                ("setgroups", "deny"),
                ("uid_map", f"{user} {user} 1"),
                ("gid_map", f"{group} {group} 1"),
            ):
                Path("/proc/self", name).write_text(text)
        _call("capset", (ctypes.c_uint32 * 2)(_CAPABILITIES_V3, 0), (ctypes.c_uint32 * 6)(*[1 << SYS_ADMIN] * 3))
        _call("prctl", *map(ctypes.c_ulong, (_AMBIENT, _RAISE, SYS_ADMIN, 0, 0)))
