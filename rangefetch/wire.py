"""What daemon, client and parent agree on beyond plain HTTP: where the socket is, some headers, some limits."""

import os
import sys
from collections.abc import Iterable
from urllib.parse import quote, unquote

import xxhash

from rangefetch.errors import Denied, Invalid, printable

ERROR = "Rangefetch-Error"
"""Reply: the class of the error."""
MESSAGE = "Rangefetch-Message"
"""Reply: the error's text, percent-encoded. It is a header because some error replies must have no body."""
FRESH = "Rangefetch-Fresh"
"""Reply: the seconds for which this version may be used without asking again."""
DEADLINE = "Rangefetch-Deadline"
"""Request: give up after this many seconds without progress, if that is sooner than `--deadline`."""
VIA = "Rangefetch-Via"
"""Request: the daemons that are waiting for this read."""
CHILD = "Rangefetch-Child"
"""Request: a daemon asks its parent, and wants the next two headers. JSON."""
VERSION = "Rangefetch-Version"
"""Reply to a child: the origin's own size and validators. JSON."""
CHECKSUM = "Rangefetch-Checksum"
"""Reply to a child: see `checksum`."""
BLAME = "Rangefetch-Blame"
"""Error reply: `wait` if the origin is still being tried, `loop` if the request came back to a daemon."""

MAX_BATCH_RANGES = 1024
MAX_BATCH_RANGE = 256 * 1024
MAX_CONTROL_BODY = 32 * 1024 * 1024
MAX_HOP = 8 * 1024 * 1024
"""The most that a child may ask of its parent at once."""

_MAX_SOCKET_PATH = 107 if sys.platform == "linux" else 103


def encode_message(message: str) -> str:
    return quote(message[:2000], safe=" !\"#$&'()*+,/:;<=>?@[]^`{|}", errors="replace")


def decode_message(header: str) -> str:
    return printable(unquote(header), 2000)


def checksum(version: str, start: int, body: Iterable[bytes | memoryview]) -> str:
    """What a parent vouches for: these bytes, at this offset, of the version in its header."""
    digest = xxhash.xxh3_64(f"{version} {start} ".encode())
    for piece in body:
        digest.update(piece)
    return digest.hexdigest()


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
