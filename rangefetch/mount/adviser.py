"""A process that has the kernel read windows in large requests, since the server may not touch its own mount."""

import contextlib
import json
import os
import socket
from typing import NamedTuple

_REQUEST = 1024 * 1024
_OLDER_REQUEST = 128 * 1024  # Older kernels cut advice to this. On newer ones, the repeated advice does nothing.


class Adviser(NamedTuple):
    """The server's link to that process."""

    link: socket.socket
    pid: int

    def advise(self, path: str, start: int, end: int) -> None:
        """Advice that finds no room is dropped."""
        with contextlib.suppress(OSError):
            self.link.send(json.dumps([path, start, end]).encode(), socket.MSG_DONTWAIT)


def run(link: socket.socket, folder: str) -> None:
    while message := link.recv(65536):
        path, start, end = json.loads(message)
        with contextlib.suppress(OSError), open(os.path.join(folder, path), "rb", buffering=0) as file:
            for offset in range(start, end, _OLDER_REQUEST):
                length = _OLDER_REQUEST if (offset - start) % _REQUEST else _REQUEST
                os.posix_fadvise(file.fileno(), offset, min(length, end - offset), os.POSIX_FADV_WILLNEED)
