"""When a mount's process is to stop: at a signal, or with the `rangefetch run` that started it."""

import os
import select
import signal

_STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class Lifetime:
    """Its forks inherit handlers that do nothing, so a signal to the whole group stops the mount in order."""

    def __init__(self, *, with_input: bool) -> None:
        """`with_input` ignores signals, since a command may need its files while it saves its state."""
        self._with_input = with_input
        self._signals, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        for number in (*_STOPPING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)
        signal.set_wakeup_fd(writing)
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))

    def wait(self) -> bool:
        """Until something has happened. False if it is time to stop."""
        ready = select.select([self._signals, 0] if self._with_input else [self._signals], [], [])[0]
        if 0 in ready:
            return False
        received = os.read(self._signals, 64)
        return self._with_input or not any(number in received for number in _STOPPING)
