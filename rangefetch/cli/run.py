"""`rangefetch run`: a command with a daemon beside it."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import click

from rangefetch.cli.lease import FORWARDED, Lease, Order
from rangefetch.cli.progress import counted
from rangefetch.cli.redirects import REDIRECTS, reachable, variables
from rangefetch.cli.serve import serve_options
from rangefetch.cli.tally import Tally
from rangefetch.client.control import NoDaemon, poll_status
from rangefetch.config import OPTIONS, Settings
from rangefetch.config_files import load_settings
from rangefetch.errors import Error, Invalid, printable

_TICK = 0.5
_OWNER_GRACE = 10.0  # For whoever runs a daemon by hand to restart it, before this run takes its socket.
_FROM_THE_TERMINAL = 0x80  # Linux's SI_KERNEL.


@click.command(context_settings={"allow_interspersed_args": False}, options_metavar="[OPTIONS] --")
@click.option(
    "--redirect",
    "redirects",
    multiple=True,
    type=click.Choice(list(REDIRECTS), case_sensitive=False),
    help="Point unmodified loaders at the daemon through their own variables. Repeatable.",
)
@serve_options
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="COMMAND...")
def run(command: tuple[str, ...], redirects: tuple[str, ...], **flags: Any) -> None:
    """Run a command with a daemon beside it.

    It uses the running daemon, or starts one with these options and restarts it if it dies. Runs on one node
    share a daemon, which stays until the last has ended. The command gets RANGEFETCH_SOCKET and
    RANGEFETCH_URL, and its exit status becomes this one's.
    """
    settings = load_settings(flags)
    if redirects and settings.listen is None:
        raise Invalid("--redirect needs the daemon's TCP listener, so it cannot go with --no-listen")
    if shutil.which(command[0]) is None:
        found = "/" in command[0] and os.path.exists(command[0])
        _say(f"{printable(command[0])}: {'not executable' if found else 'command not found'}")
        raise SystemExit(126 if found else 127)
    lease = Lease(settings.socket)
    try:
        chosen = flags.get("listen") or os.environ.get("RANGEFETCH_LISTEN")
        first = lease.begin(Order(flags, not chosen and str(settings.listen) == OPTIONS["listen"].default))
        url = next((reachable(address) for address in first["listen"] if address.startswith("http://")), None)
        _advise(lease, settings, flags, redirects, url)
        # A successor must listen where the command has been told to read.
        if url and (settings.listen is None or not url.endswith(f":{settings.listen.port}")):
            flags = flags | {"listen": url.removeprefix("http://"), "no_listen": False}
        tally = Tally(first)
        watch = _Watch(lease, Order(flags, False), tally)
        with tempfile.TemporaryDirectory(prefix="rangefetch-run-", ignore_cleanup_errors=True) as folder:
            environment = os.environ | variables(settings.socket, url, redirects, os.environ, Path(folder))
            status = _supervise(command, environment, lease, watch)
        for line in watch.summary():
            _say(line)
    finally:
        stopped = lease.end()
    if stopped and tally.running_jobs:
        _say(f"the daemon stopped with {counted(tally.running_jobs, 'job')} unfinished, which its next start resumes")
    raise SystemExit(status)


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # A closed stderr must not cost the command its daemon or its exit status.
        os.write(2, f"rangefetch: {line}\n".encode(errors="replace"))


def _advise(
    lease: Lease, settings: Settings, flags: dict[str, Any], redirects: tuple[str, ...], url: str | None
) -> None:
    if not lease.started:
        if any(value for name, value in flags.items() if name != "socket"):
            _say(f"a daemon is already running at {printable(settings.socket)}, and keeps its own settings")
        return
    if url and settings.listen and settings.listen.port and not url.endswith(f":{settings.listen.port}"):
        _say(f"{settings.listen} is taken, so the daemon is at {url}, which is in RANGEFETCH_URL")
    if {"s3", "levanter"} & set(redirects) and not (settings.allow or settings.sources):
        _say("the S3 endpoint will refuse every read until you name a bucket: add --allow s3://BUCKET")


class _Watch:
    """Follows the daemon's counters, and starts a keeper if the daemon and its keeper have both gone.

    That happens when they were started in another Slurm job, which kills all its processes as it ends.
    """

    def __init__(self, lease: Lease, order: Order, tally: Tally) -> None:
        self._lease, self._order, self._tally = lease, order, tally
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def _follow(self) -> None:
        seen_at, complaint = time.monotonic(), ""
        while not self._ended.wait(_TICK):
            try:
                self._tally.add(poll_status(self._lease.socket, 2.0))
                seen_at, complaint = time.monotonic(), ""
            except NoDaemon:
                try:
                    due = self._lease.kept or time.monotonic() - seen_at > _OWNER_GRACE
                    if due and self._lease.start(self._order):
                        _say("the daemon had gone, so this run started one")
                except OSError as error:
                    if not complaint:
                        _say(complaint := f"the daemon has gone, and so far cannot be replaced: {error}")
                    self._ended.wait(2.0)
            except Error:
                pass

    def summary(self) -> list[str]:
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join(10.0)
        with contextlib.suppress(Error):
            self._tally.add(poll_status(self._lease.socket, 10.0))
        return self._tally.lines()


def _supervise(command: tuple[str, ...], environment: dict[str, str], lease: Lease, watch: _Watch) -> int:
    """Run the command to its end, and return its exit status as a shell would."""
    if lease.descriptor is not None:  # If this process is killed, the command keeps the daemon alive by itself.
        os.set_inheritable(lease.descriptor, True)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it was ignored, the exit status would be lost.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
    try:
        # Inherited descriptors pass on, because MPI launchers talk to their ranks over one.
        child = subprocess.Popen(
            command,
            env=environment,
            close_fds=False,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask),
        )
    except OSError as error:
        _say(f"{printable(command[0])}: {error.strerror}")
        raise SystemExit(126) from None
    threading.Thread(target=_forward, args=(child,), daemon=True).start()
    watch.start()
    status = child.wait()
    return status if status >= 0 else 128 - status


def _forward(child: subprocess.Popen[bytes]) -> None:
    while True:
        if not hasattr(signal, "sigwaitinfo"):
            child.send_signal(signal.sigwait(FORWARDED))
            continue
        sent = signal.sigwaitinfo(FORWARDED)
        # Ctrl-C has reached the command already, and many programs take a second one as "do not clean up".
        if sent.si_code != _FROM_THE_TERMINAL or sent.si_signo == signal.SIGHUP:
            child.send_signal(sent.si_signo)
