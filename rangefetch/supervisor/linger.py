"""`serve --linger`, for a service manager that starts the next daemon only once this process has exited.

The daemon runs in a child. This process passes signals on, and exits when the child has released the cache or died.
"""

import contextlib
import os
import signal
import socket
from functools import partial

from rangefetch.server import handover

_PATIENCE = 10  # A daemon that hangs would keep the cache from the next one. The unit waits for longer.


def fork_daemon() -> socket.socket:
    """Returns only in the child, with its end of the pair. It must be called before there are threads."""
    ours, theirs = socket.socketpair()
    forwarded = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, forwarded)
    parent, child = os.getpid(), os.fork()
    if child:
        for number in (*forwarded, signal.SIGALRM):
            signal.signal(number, partial(_pass_on, child))
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    (theirs if child else ours).close()
    if not child:
        if os.environ.get("LISTEN_PID") == str(parent):
            os.environ["LISTEN_PID"] = str(os.getpid())
        return theirs
    while (message := ours.recv(1)) == handover.SERVING:
        _notify_ready()
    status = 0 if message else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os._exit(status if status >= 0 else 128 - status)


def _pass_on(child: int, number: int, _: object) -> None:
    os.kill(child, signal.SIGKILL if number == signal.SIGALRM else number)
    if number in (signal.SIGTERM, signal.SIGINT):
        signal.alarm(_PATIENCE)


def _notify_ready() -> None:
    """As sd_notify(3) does."""
    if path := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(b"READY=1", "\0" + path[1:] if path.startswith("@") else path)
