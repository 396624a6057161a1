"""A client for a command: of the running daemon, or else of one that lives as long as the command."""

import contextlib
import fcntl
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from subprocess import DEVNULL

from rangefetch import child
from rangefetch.client.client import Client
from rangefetch.client.control import hello, poll_status
from rangefetch.config import OPTIONS
from rangefetch.errors import Invalid, Unavailable
from rangefetch.protocol import sockets
from rangefetch.supervisor.lease import open_private, try_lock

log = logging.getLogger(__name__)

_STATUS_TIMEOUT = 60.0


@contextlib.contextmanager
def connected(socket: str | None) -> Iterator[Client]:
    with contextlib.ExitStack() as stack:
        if not hello(socket):
            absent, socket = sockets.socket_path(socket), stack.enter_context(_temporary_daemon())
            cache = poll_status(socket, _STATUS_TIMEOUT)["cache"]
            using = f"no cache: {cache['reason']}" if cache["state"] == "off" else f"the cache in {cache['dir']}"
            log.info("no daemon is running on %s, so a temporary one is used, with %s", absent, using)
        client = stack.enter_context(Client(socket))
        require_offline_if_asked(client)
        yield client


def require_offline_if_asked(client: Client) -> None:
    """The variable reaches only a daemon that a command starts."""
    asked = os.environ.get("RANGEFETCH_OFFLINE", "").strip()
    if asked and not client.control.offline and OPTIONS["offline"].parse(asked):
        raise Invalid(
            "RANGEFETCH_OFFLINE is set, but the running daemon is online. Restart it with --offline, or stop it."
        )


@contextlib.contextmanager
def with_cache(socket: str | None, on_wait: Callable[[], None] | None = None) -> Iterator[Client]:
    """For work on the cache, which only one daemon can have. Commands with `on_wait` take turns at it."""
    with contextlib.ExitStack() as stack:
        if on_wait and not hello(socket):
            with contextlib.suppress(OSError):  # Without a lock file, the second command is refused below.
                _await_turn(sockets.socket_path(socket), stack, on_wait)
        temporary = not hello(socket)
        client = stack.enter_context(connected(socket))
        if temporary and (cache := client.control.status()["cache"])["state"] == "off":
            raise Unavailable(
                f"{cache['reason']}\nNo daemon is running on {sockets.socket_path(socket)}. "
                "Commands can share the cache only through one: start it first with `rangefetch serve`."
            )
        yield client


def _await_turn(path: str, stack: contextlib.ExitStack, on_wait: Callable[[], None]) -> None:
    os.makedirs(os.path.dirname(path) or ".", 0o700, exist_ok=True)
    sockets.check_default_folder(path)
    turn = open_private(f"{path}.turn")
    stack.callback(os.close, turn)
    if not try_lock(turn, fcntl.LOCK_EX):
        on_wait()
        fcntl.flock(turn, fcntl.LOCK_EX)


@contextlib.contextmanager
def _temporary_daemon() -> Iterator[str]:
    """The daemon has the usual settings and cache, but a socket of its own, so that nobody else comes to rely on it."""
    with tempfile.TemporaryDirectory(prefix="rangefetch-", dir="/tmp") as folder:
        # In a session of its own, the daemon gets no Ctrl-C.
        options = {"stdout": DEVNULL, "stderr": DEVNULL, "start_new_session": True}
        socket = f"{folder}/socket"
        daemon = child.Child(child.program("rangefetch", "serve", "--temporary", "--socket", socket, **options))
        try:
            daemon.wait_until_ready("no daemon is running, and a temporary one did not start")
            yield socket
        finally:
            child.stop([daemon])
