"""A client for a command: of the running daemon, or else of one that lives as long as the command."""

import contextlib
import fcntl
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator

import click

from rangefetch.cli.lease import lock, open_private, python
from rangefetch.client.client import Client
from rangefetch.client.control import hello
from rangefetch.errors import Invalid, Unavailable
from rangefetch.protocol import sockets

socket_option = click.option("--socket", metavar="PATH", help="The daemon's socket. [default: RANGEFETCH_SOCKET]")


@contextlib.contextmanager
def connected(socket: str | None) -> Iterator[Client]:
    with contextlib.ExitStack() as stack:
        if not hello(socket):
            socket = stack.enter_context(_temporary_daemon())
        yield stack.enter_context(Client(socket))


@contextlib.contextmanager
def with_cache(socket: str | None, *, queue: bool = False) -> Iterator[Client]:
    """For work on the cache itself, which only one daemon can have. Commands that `queue` take turns at it."""
    with contextlib.ExitStack() as stack:
        if queue and not hello(socket):
            with contextlib.suppress(OSError):  # Without a lock file, the second command is refused below.
                _await_turn(sockets.socket_path(socket), stack)
        temporary = not hello(socket)
        client = stack.enter_context(connected(socket))
        if temporary and (cache := client.control.status()["cache"])["state"] == "off":
            raise Unavailable(
                f"{cache['reason']}\nNo daemon is running on {sockets.socket_path(socket)}. "
                "Commands can share the cache only through one: start it first with `rangefetch serve`."
            )
        yield client


def _await_turn(path: str, stack: contextlib.ExitStack) -> None:
    os.makedirs(os.path.dirname(path) or ".", 0o700, exist_ok=True)
    sockets.check_default_folder(path)
    turn = open_private(f"{path}.turn")
    stack.callback(os.close, turn)
    if not lock(turn, fcntl.LOCK_EX):
        click.echo("Waiting for another prefetch. With `rangefetch serve` running, they would go together.", err=True)
        fcntl.flock(turn, fcntl.LOCK_EX)


@contextlib.contextmanager
def _temporary_daemon() -> Iterator[str]:
    """It has the usual settings and cache, but a socket of its own, so that nobody else comes to rely on it."""
    with (
        tempfile.TemporaryDirectory(prefix="rangefetch-", dir="/tmp") as folder,
        open(f"{folder}/log", "w+") as log,
    ):
        socket = f"{folder}/socket"
        command = [*python("rangefetch"), "serve", "--temporary", "--socket", socket]
        # It ends when this pipe closes, however this process ends. Its own session keeps Ctrl-C for us.
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True) as daemon:
            while not (os.path.exists(socket) and hello(socket)):
                if daemon.poll() is not None:
                    log.seek(0)
                    why = log.read().strip().rpartition("\n")[2].removeprefix("rangefetch: ")
                    raise (Invalid if daemon.returncode == 2 else Unavailable)(
                        f"no daemon is running, and a temporary one did not start: {why}"
                    )
                time.sleep(0.02)
            yield socket
