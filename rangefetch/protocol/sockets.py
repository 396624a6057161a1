"""Where the daemon's Unix socket is."""

import os
import sys

from rangefetch.errors import Denied, Invalid, printable

_MAX_SOCKET_PATH = 107 if sys.platform == "linux" else 103


def default_socket() -> str:
    # Not under XDG_RUNTIME_DIR or TMPDIR: both differ between a login shell and a Slurm job.
    return f"/tmp/rangefetch-{os.getuid()}/daemon.sock"


def socket_path(given: str | os.PathLike[str] | None = None) -> str:
    """The socket to use: the one given, else RANGEFETCH_SOCKET, else the default."""
    path = os.fspath(given or os.environ.get("RANGEFETCH_SOCKET", "").strip() or default_socket())
    path = os.path.expanduser(path)
    absolute = os.path.abspath(path)
    for candidate in (absolute, path):
        if len(os.fsencode(candidate)) <= _MAX_SOCKET_PATH:
            return candidate
    raise Invalid(
        f"the socket path {printable(path)} is too long: it has {len(os.fsencode(path))} bytes, and this "
        f"system allows {_MAX_SOCKET_PATH}. Choose a shorter one with --socket or RANGEFETCH_SOCKET."
    )


def check_default_folder(path: str) -> None:
    """Anyone can create folders in /tmp, so refuse a default socket whose folder is somebody else's."""
    folder = os.path.dirname(path)
    if path == default_socket() and os.lstat(folder).st_uid != os.getuid():
        raise Denied(f"{folder} belongs to another user. Choose a socket with RANGEFETCH_SOCKET.")
