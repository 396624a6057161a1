"""Making and removing a FUSE mount: by the system calls where we may, and else through `fusermount3`."""

import contextlib
import ctypes
import errno
import fcntl
import logging
import os
import queue
import re
import shutil
import socket
import stat
import struct
import subprocess
import sys
import threading
from pathlib import Path

from rangefetch import mount_table
from rangefetch.errors import SHOWN_PATH, Invalid, Unavailable, printable

log = logging.getLogger(__name__)

_TYPE = "fuse.rangefetch"
_READ_ONLY_NO_SUID_NO_DEV = 1 | 2 | 4
_DETACH = 2
_CLONE = 0x8004E500
SYS_ADMIN = 21
_ANSWER_WITHIN = 3.0
INSTEAD = "Without FUSE, `rangefetch get CORPUS -o DIR` writes the files instead."
NO_HELPER = "this user cannot mount without a setuid fusermount3, which is in the package fuse3"


def _has_the_right() -> bool:
    """As root has, or the first process of a user namespace."""
    effective = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text(errors="replace"))
    return not os.geteuid() or bool(effective and int(effective[1], 16) >> SYS_ADMIN & 1)


def needs_namespace() -> bool:
    if sys.platform != "linux" or _has_the_right():
        return False
    return not ((helper := shutil.which("fusermount3")) and os.stat(helper).st_mode & stat.S_ISUID)


def require_fuse() -> None:
    if sys.platform != "linux":
        lacking = "mounting needs Linux"
    elif not os.path.exists("/dev/fuse"):
        lacking = "this machine has no /dev/fuse. A container needs --device /dev/fuse and the right to mount"
    elif not os.access("/dev/fuse", os.R_OK | os.W_OK):
        lacking = "this user may not open /dev/fuse"
    elif needs_namespace():
        lacking = f"{NO_HELPER}. `rangefetch run --mount` does not need it, and nor does a shell from `unshare -Urm`"
    else:
        return
    raise Unavailable(f"{lacking}. {INSTEAD}")


def warn_of_timeouts() -> None:
    for name in ("default_request_timeout", "max_request_timeout"):
        with contextlib.suppress(OSError, ValueError):
            if seconds := int(Path("/proc/sys/fs/fuse", name).read_text()):
                log.warning("fs.fuse.%s is set, so a read that waits for %d s will end the whole mount", name, seconds)


def _source_of(folder: str) -> re.Match[str] | None:
    top = {mount.point: mount for mount in mount_table.read()}.get(folder)
    return re.fullmatch(r"rangefetch:([0-9]+):?([0-9]*)", top.source) if top and top.kind == _TYPE else None


def _pid_namespace() -> str:
    return str(os.stat("/proc/self/ns/pid").st_ino)


def owner_of(folder: str) -> int | None:
    """The pid that made the mount on this folder, if it is one of ours."""
    return int(source[1]) if (source := _source_of(folder)) else None


def _is_abandoned(folder: str) -> bool:
    """Whether its maker has gone, although its servers may go on."""
    if (source := _source_of(folder)) is None or source[2] != _pid_namespace():
        return False
    with contextlib.suppress(PermissionError):
        try:
            os.kill(int(source[1]), 0)
            return Path(f"/proc/{source[1]}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
        except (ProcessLookupError, FileNotFoundError):
            return True
    return False


def _is_dead(folder: str) -> bool:
    """A mount that is only suspended never answers, so it is asked on a thread."""
    answers = queue.SimpleQueue[int | None]()

    def ask() -> None:
        try:
            os.statvfs(folder)
            answers.put(None)
        except OSError as error:
            answers.put(error.errno)

    threading.Thread(target=ask, daemon=True).start()
    with contextlib.suppress(queue.Empty):
        return answers.get(timeout=_ANSWER_WITHIN) in (errno.ENOTCONN, errno.ECONNABORTED)
    return False


def _refuse_if_mounted(folder: str) -> None:
    if (pid := owner_of(folder)) is not None:
        raise Invalid(
            f"{printable(folder, SHOWN_PATH)} is already mounted, by the rangefetch with pid {pid}. "
            "Only runs with the same --mount and the same daemon share a folder. `fusermount3 -uz DIR` unmounts one."
        )


def prepare(given: str) -> str:
    """The absolute path of a folder that is empty or absent. A stale mount of ours is cleared away."""
    if not given:
        raise Invalid("name the folder to mount on")
    folder, shown = os.path.realpath(given), printable(given, SHOWN_PATH)
    if owner_of(folder) is not None and (_is_abandoned(folder) or _is_dead(folder)):
        log.info("clearing the stale mount on %s", shown)
        unmount(folder)
    _refuse_if_mounted(folder)
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        names = []
    except OSError as error:
        raise Invalid(f"{shown} cannot be mounted on: {error.strerror}") from None
    if names:
        raise Invalid(f"{shown} is not empty, and a mount would hide its files")
    return folder


def mount(folder: str, allow_other: bool, cleanup: contextlib.ExitStack) -> int:
    """The descriptor on which the kernel's requests arrive. `cleanup` unmounts, and then closes it."""
    options, source = ["allow_other"] if allow_other else [], f"rangefetch:{os.getpid()}:{_pid_namespace()}"
    _refuse_if_mounted(folder)
    try:
        os.makedirs(folder, exist_ok=True)
        claim = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise Invalid(f"{printable(folder, SHOWN_PATH)} cannot be mounted on: {error.strerror}") from None
    try:
        with contextlib.suppress(OSError):  # Of two that start together, the second must see the first's mount.
            fcntl.flock(claim, fcntl.LOCK_EX)
        _refuse_if_mounted(folder)
        device = (_by_system_call if _has_the_right() else _by_helper)(folder, source, options)
    finally:
        os.close(claim)
    cleanup.callback(os.close, device)
    cleanup.callback(unmount_if_made_by, os.getpid(), folder)
    return device


def clone(device: int) -> int:
    """Another descriptor for the same mount, with its own list of the requests under way. A copy will do too."""
    with contextlib.suppress(OSError), open("/dev/fuse", "r+b", buffering=0) as new:
        fcntl.ioctl(new, _CLONE, struct.pack("=I", device))
        return os.dup(new.fileno())
    return os.dup(device)


def unmount_if_made_by(pid: int, folder: str) -> None:
    if owner_of(folder) == pid:
        unmount(folder)


def _by_system_call(folder: str, source: str, options: list[str]) -> int:
    device = os.open("/dev/fuse", os.O_RDWR)
    data = ",".join([f"fd={device}", "rootmode=40000", f"user_id={os.getuid()}", f"group_id={os.getgid()}", *options])
    names = map(os.fsencode, (source, folder, _TYPE))
    if ctypes.CDLL(None, use_errno=True).mount(*names, ctypes.c_ulong(_READ_ONLY_NO_SUID_NO_DEV), data.encode()):
        why = os.strerror(ctypes.get_errno())
        os.close(device)
        raise Unavailable(f"cannot mount on {printable(folder, SHOWN_PATH)}: {why}. {INSTEAD}")
    return device


def _by_helper(folder: str, source: str, options: list[str]) -> int:
    ours, theirs = socket.socketpair()
    command = ["fusermount3", "-o", ",".join(["ro", "subtype=rangefetch", f"fsname={source}", *options]), "--", folder]
    with ours, theirs:
        environment = os.environ | {"_FUSE_COMMFD": str(theirs.fileno())}
        done = subprocess.run(command, env=environment, pass_fds=[theirs.fileno()], capture_output=True, text=True)
        if done.returncode:
            raise Unavailable(f"{printable(done.stderr.strip().rstrip('.'), SHOWN_PATH)}. {INSTEAD}")
        (device,) = socket.recv_fds(ours, 1, 1)[1]
    os.set_inheritable(device, False)
    return device


def unmount(folder: str) -> None:
    """Lazily, so that open files cannot prevent it."""
    if not _has_the_right():
        subprocess.run(["fusermount3", "-uqz", "--", folder], check=False)
    else:
        ctypes.CDLL(None).umount2(os.fsencode(folder), _DETACH)
