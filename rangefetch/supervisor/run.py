"""Running a command beside a daemon, with signals passed on to it and the daemon replaced if it goes."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from rangefetch.client import notices
from rangefetch.client.channel import Channel
from rangefetch.client.client import Client
from rangefetch.client.connection import NOTICE_AFTER
from rangefetch.client.control import ControlClient, NoDaemon, hello, poll_status
from rangefetch.config import Settings
from rangefetch.errors import Error, Invalid, printable
from rangefetch.protocol.messages import DaemonStatus
from rangefetch.supervisor import sharing
from rangefetch.supervisor.lease import FORWARDED, DaemonLease, SupervisorOrder
from rangefetch.supervisor.redirects import reachable, variables
from rangefetch.supervisor.sharing import is_taken
from rangefetch.supervisor.totals import RunTotals
from rangefetch.units import format_duration

_TICK = 0.5
_OWNER_GRACE = 10.0  # For whoever runs a daemon by hand to restart it, before this run takes its socket.
_FROM_THE_TERMINAL = 0x80  # Linux's SI_KERNEL.


class SupervisedRun:
    def __init__(
        self,
        lease: DaemonLease,
        settings: Settings,
        flags: dict[str, Any],
        command: Sequence[str],
        say: Callable[[str], None],
    ) -> None:
        """Returns once a daemon serves that the command may use. `say` gets notices for the user."""
        self._lease, self._settings, self._say = lease, settings, say
        usual = None if "listen" in settings.given_by else settings.listen
        named_by = sharing.what_names(usual, command, os.environ) if usual else ""
        advice = (
            f"{named_by} names {usual}, which is not the address of this run's daemon. Use $RANGEFETCH_URL or "
            "--redirect there. If the command does not read from that address, give --listen 127.0.0.1:0."
        )
        if usual and named_by and is_taken(usual) and not hello(lease.socket):
            raise Invalid(advice)
        first = lease.begin(SupervisorOrder(flags, any_port=bool(usual and not named_by)))
        self.totals = RunTotals(first)
        base = next((reachable(url) for url in first["listen"] if url.startswith("http://")), None)
        if usual and named_by and not usual.is_named_in(base or ""):
            raise Invalid(advice)
        with Client(lease.socket) as client:
            if not lease.started:
                sharing.require_same(client.control, settings, first, lease.supervised)
            self.url = base and base + client.control.secret_step
        if base and (settings.listen is None or not base.endswith(f":{settings.listen.port}")):
            # A later daemon must listen where the command has been told to read.
            flags = flags | {"listen": base.removeprefix("http://"), "no_listen": False}
        self._order = SupervisorOrder(flags, any_port=False)
        self._ended = threading.Event()

    def execute(
        self,
        command: Sequence[str],
        redirects: Collection[str],
        beside: Callable[[threading.Event], None] | None = None,
    ) -> int:
        """Run the command to its end, and return its exit status as a shell would.

        `beside` runs on a thread meanwhile, and is given the event of that end.
        """
        if self._lease.descriptor is not None:  # If this process is killed, the command keeps the daemon alive.
            os.set_inheritable(self._lease.descriptor, True)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it was ignored, the exit status would be lost.
        with tempfile.TemporaryDirectory(prefix="rangefetch-run-", ignore_cleanup_errors=True) as folder:
            environment = os.environ | variables(self._lease.socket, self.url, redirects, os.environ, Path(folder))
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
            try:
                child = subprocess.Popen(
                    command,
                    env=environment,
                    close_fds=False,  # MPI launchers talk to their ranks over an inherited descriptor.
                    preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask),
                )
            except OSError as error:
                self._say(f"{printable(command[0])}: {error.strerror}")
                raise SystemExit(126) from None
            threading.Thread(target=_forward_signals, args=(child,), daemon=True).start()
            (watcher := threading.Thread(target=self._watch, daemon=True)).start()
            (helper := threading.Thread(target=beside, args=(self._ended,), daemon=True)).start()
            status = child.wait()
        self._ended.set()
        watcher.join(10.0)
        helper.join(2.0)
        return status if status >= 0 else 128 - status

    def count_from_now(self) -> None:
        with contextlib.suppress(Error):
            self.totals = RunTotals(poll_status(self._lease.socket, 10.0))

    def final_totals(self) -> RunTotals:
        with contextlib.suppress(Error):
            self.totals.add(poll_status(self._lease.socket, 10.0))
        return self.totals

    def _watch(self) -> None:
        """Follow the daemon's counters, and start a supervisor if the daemon and its supervisor have both gone.

        That happens when they were started in another Slurm job, which kills all its processes as it ends.
        """
        seen_at, complaint = time.monotonic(), ""
        lock_digest, pid = self.totals.last["lock_digest"], self.totals.last["pid"]
        while not self._ended.wait(_TICK):
            try:
                self.totals.add(status := poll_status(self._lease.socket, 2.0))
                seen_at, complaint = time.monotonic(), ""
                if status["lock_digest"] != lock_digest:
                    lock_digest = status["lock_digest"]
                    self._say("the daemon was restarted with another lock, which now decides what new readers get")
                if pid != (pid := status["pid"]):
                    self._warn_of_other_stores(status)
                for wait in status["waits"]:
                    # A loader that reads by URL cannot say so itself, as a Client does.
                    if not (wait["pid"] or wait["job"]) and wait["stalled_seconds"] >= NOTICE_AFTER:
                        notices.warn(f"{wait['reader']} is {notices.in_words(wait)}")
            except NoDaemon:
                try:
                    due = self._lease.supervised or time.monotonic() - seen_at > _OWNER_GRACE
                    if due and self._lease.start(self._order):
                        self._say("the daemon had gone, so this run started one")
                except OSError as error:
                    if not complaint:
                        self._say(complaint := f"the daemon has gone, and so far cannot be replaced: {error}")
                    self._ended.wait(2.0)
            except Error as error:
                if (away := time.monotonic() - seen_at) > NOTICE_AFTER:
                    failure = self._lease.failure()
                    why = f"the daemon does not start, and is tried again: {failure}" if failure else error
                    notices.warn(f"reads have had to wait for {format_duration(round(away))}, because {why}")

    def _warn_of_other_stores(self, status: DaemonStatus) -> None:
        with contextlib.closing(Channel(self._lease.socket, timeout=2.0)) as channel:
            if differing := sharing.other_stores(ControlClient(channel), self._settings, status, of_a_run=False):
                self._say(
                    f"the daemon was restarted, and now differs from this run in {printable(', '.join(differing))}"
                )


def _forward_signals(child: subprocess.Popen[bytes]) -> None:
    while not hasattr(signal, "sigwaitinfo"):
        child.send_signal(signal.sigwait(FORWARDED))
    while sent := signal.sigwaitinfo(FORWARDED):
        # Ctrl-C has reached the command already, and many programs take a second one as "do not clean up".
        if sent.si_code != _FROM_THE_TERMINAL or sent.si_signo == signal.SIGHUP:
            child.send_signal(sent.si_signo)
