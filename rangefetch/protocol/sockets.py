"""Where the daemon's Unix socket is."""

import errno
import os
import socket
import sys

from rangefetch.errors import Denied, Invalid, printable

SYSTEM_SOCKET = "/run/rangefetch/daemon.sock"
MAX_PATH = 107 if sys.platform == "linux" else 103


def default_socket() -> str:
    # Not under XDG_RUNTIME_DIR or TMPDIR: both differ between a login shell and a Slurm job.
    return f"/tmp/rangefetch-{os.getuid()}/daemon.sock"


def _usual_socket() -> str:
    """The system's daemon stands in while the user has none, if the user may use it."""
    own = default_socket()
    return SYSTEM_SOCKET if os.access(SYSTEM_SOCKET, os.W_OK) and not is_live(own) and is_live(SYSTEM_SOCKET) else own


def is_live(path: str) -> bool:
    """Whether anything listens there, however busy it is."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(path) not in (errno.ECONNREFUSED, errno.ENOENT, errno.ENOTDIR)


def socket_path(given: str | os.PathLike[str] | None = None) -> str:
    """The socket to use: the one given, else RANGEFETCH_SOCKET, else the user's or the system's."""
    path = os.fspath(given or os.environ.get("RANGEFETCH_SOCKET", "").strip() or _usual_socket())
    path = os.path.expanduser(path)
    absolute = os.path.abspath(path)
    for candidate in (absolute, path):
        if len(os.fsencode(candidate)) <= MAX_PATH:
            return candidate
    raise Invalid(
        f"the socket path {printable(path)} is too long: it has {len(os.fsencode(path))} bytes, and this "
        f"system allows {MAX_PATH}. Choose a shorter one with --socket or RANGEFETCH_SOCKET."
    )


def check_default_folder(path: str) -> None:
    """Anyone can create folders in /tmp, so refuse a default socket whose folder is somebody else's."""
    folder = os.path.dirname(path)
    if path == default_socket() and os.lstat(folder).st_uid != os.getuid():
        raise Denied(f"{folder} belongs to another user. Choose a socket with RANGEFETCH_SOCKET.")
