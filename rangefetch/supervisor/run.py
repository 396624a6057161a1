"""Running a command, with this process's signals passed on to it."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence

from rangefetch.supervisor.lease import FORWARDED

_FROM_THE_TERMINAL = 0x80  # Linux's SI_KERNEL.


class Command:
    """Make it before any other thread, since a thread that does not block a signal would be killed by it."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._starting = threading.Lock()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it was ignored, the exit status would be lost.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
        threading.Thread(target=self._forward_signals, daemon=True).start()

    def start(
        self,
        words: Sequence[str],
        environment: Mapping[str, str],
        claims: Iterable[int | None],
        prepare: Callable[[], None],
    ) -> None:
        """The command inherits the `claims`, so that it keeps its daemon if this process is killed.

        `prepare` runs in the new process, before the command.
        """

        def before() -> None:
            prepare()
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

        for descriptor in filter(None, claims):
            os.set_inheritable(descriptor, True)
        with self._starting:
            self._child = subprocess.Popen(
                words,
                env=environment,
                close_fds=False,  # MPI launchers talk to their ranks over an inherited descriptor.
                preexec_fn=before,
            )

    def wait(self) -> int:
        """The exit status, as a shell would give it."""
        assert self._child is not None
        status = self._child.wait()
        return status if status >= 0 else 128 - status

    def _forward_signals(self) -> None:
        while True:
            if hasattr(signal, "sigwaitinfo"):
                number, sender = (sent := signal.sigwaitinfo(FORWARDED)).si_signo, sent.si_code
            else:
                number, sender = signal.sigwait(FORWARDED), 0
            with self._starting:
                if self._child is None:  # The signal is for this process.
                    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
                    signal.raise_signal(number)
                    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
                # Ctrl-C has reached the command already, and many programs take a second one as "do not clean up".
                elif sender != _FROM_THE_TERMINAL or number == signal.SIGHUP:
                    self._child.send_signal(number)
