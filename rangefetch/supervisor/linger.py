"""`serve --linger`, for a service manager that starts the next daemon only once this process has exited.

The daemon runs in a child. This process passes signals on, and exits when the child has released the cache or died.
"""

import contextlib
import os
import signal
import socket
from collections.abc import Callable

from rangefetch.child import Child, Parent, fork
from rangefetch.errors import printable

_RELEASE_TIMEOUT = 10  # A daemon that hangs would keep the cache from the next one. The unit waits for longer.


def linger(serve: Callable[[Parent], None]) -> int:
    """Returns the exit status."""
    daemon = Child(fork(serve))

    def pass_on(number: int, _: object) -> None:
        daemon.kill(signal.SIGKILL if number == signal.SIGALRM else number)
        if number in (signal.SIGTERM, signal.SIGINT):
            signal.alarm(_RELEASE_TIMEOUT)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGALRM):
        signal.signal(number, pass_on)
    while daemon.status is None and not daemon.released:
        if (message := daemon.receive()).kind == "ready":
            _notify_ready(message.body)
    if daemon.error:
        raise daemon.error
    status = daemon.status or 0
    return status if status >= 0 else 128 - status


def _notify_ready(status: str) -> None:
    """As sd_notify(3) does. `systemctl status` shows the status."""
    if path := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(
                f"READY=1\nSTATUS={printable(status, 2000)}".encode(errors="replace"),
                "\0" + path[1:] if path.startswith("@") else path,
            )
