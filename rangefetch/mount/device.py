"""Making and removing a FUSE mount: as root by the system calls, and else through `fusermount3`."""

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
_ANSWER_WITHIN = 3.0
_INSTEAD = "Without FUSE, `rangefetch get CORPUS -o DIR` writes the files instead."


def require_fuse() -> None:
    if sys.platform != "linux":
        lacking = "mounting needs Linux"
    elif not os.path.exists("/dev/fuse"):
        lacking = "this machine has no /dev/fuse. A container needs --device /dev/fuse and the right to mount"
    elif not os.access("/dev/fuse", os.R_OK | os.W_OK):
        lacking = "this user may not open /dev/fuse"
    elif os.geteuid() and not shutil.which("fusermount3"):
        lacking = "only root can mount without fusermount3, which is in the package fuse3"
    else:
        return
    raise Unavailable(f"{lacking}. {_INSTEAD}")


def warn_of_timeouts() -> None:
    for name in ("default_request_timeout", "max_request_timeout"):
        with contextlib.suppress(OSError, ValueError):
            if seconds := int(Path("/proc/sys/fs/fuse", name).read_text()):
                log.warning("fs.fuse.%s is set, so a read that waits for %d s will end the whole mount", name, seconds)


def owner_of(folder: str) -> int | None:
    """The pid that made the mount on this folder, if it is one of ours."""
    top = {mount.point: mount for mount in mount_table.read()}.get(folder)
    own = re.fullmatch(r"rangefetch:([0-9]+)", top.source) if top and top.kind == _TYPE else None
    return int(own[1]) if own else None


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
            "Give each run a folder of its own. `fusermount3 -uz DIR` unmounts one."
        )


def prepare(given: str) -> str:
    """The absolute path of a folder that is empty or absent. A stale mount of ours is cleared away."""
    if not given:
        raise Invalid("name the folder to mount on")
    folder, shown = os.path.realpath(given), printable(given, SHOWN_PATH)
    if owner_of(folder) is not None and _is_dead(folder):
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
    options, source = ["allow_other"] if allow_other else [], f"rangefetch:{os.getpid()}"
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
        device = (_by_helper if os.geteuid() else _as_root)(folder, source, options)
    finally:
        os.close(claim)
    cleanup.callback(os.close, device)
    cleanup.callback(unmount_if_made_by, os.getpid(), folder)
    return device


def unmount_if_made_by(pid: int, folder: str) -> None:
    if owner_of(folder) == pid:
        unmount(folder)


def _as_root(folder: str, source: str, options: list[str]) -> int:
    device = os.open("/dev/fuse", os.O_RDWR)
    data = ",".join([f"fd={device}", "rootmode=40000", f"user_id={os.getuid()}", f"group_id={os.getgid()}", *options])
    names = map(os.fsencode, (source, folder, _TYPE))
    if ctypes.CDLL(None, use_errno=True).mount(*names, ctypes.c_ulong(_READ_ONLY_NO_SUID_NO_DEV), data.encode()):
        why = os.strerror(ctypes.get_errno())
        os.close(device)
        raise Unavailable(f"cannot mount on {printable(folder, SHOWN_PATH)}: {why}. {_INSTEAD}")
    return device


def _by_helper(folder: str, source: str, options: list[str]) -> int:
    ours, theirs = socket.socketpair()
    command = ["fusermount3", "-o", ",".join(["ro", "subtype=rangefetch", f"fsname={source}", *options]), "--", folder]
    with ours, theirs:
        environment = os.environ | {"_FUSE_COMMFD": str(theirs.fileno())}
        done = subprocess.run(command, env=environment, pass_fds=[theirs.fileno()], capture_output=True, text=True)
        if done.returncode:
            raise Unavailable(f"{printable(done.stderr.strip().rstrip('.'), SHOWN_PATH)}. {_INSTEAD}")
        (device,) = socket.recv_fds(ours, 1, 1)[1]
    os.set_inheritable(device, False)
    return device


def unmount(folder: str) -> None:
    """Lazily, so that open files cannot prevent it."""
    if os.geteuid():
        subprocess.run(["fusermount3", "-uqz", "--", folder], check=False)
    else:
        ctypes.CDLL(None).umount2(os.fsencode(folder), _DETACH)
