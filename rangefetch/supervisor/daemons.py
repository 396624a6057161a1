"""Choosing a run's daemon: the first that would behave as the run's own, or else a new one beside the others."""

import itertools
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any

from rangefetch.config import Settings
from rangefetch.errors import printable
from rangefetch.protocol import sockets
from rangefetch.protocol.messages import DaemonStatus
from rangefetch.supervisor import sharing
from rangefetch.supervisor.lease import DaemonLease, SupervisorOrder, cache_warnings


class DaemonChoice:
    lease: DaemonLease
    status: DaemonStatus

    def __init__(self, settings: Settings, flags: dict[str, Any], say: Callable[[str], None], any_port: bool) -> None:
        """Without `any_port`, the first daemon must listen where the settings say."""
        self.stores: Collection[str] = ()
        """Those to which the daemon will pass the run's requests on."""
        self._settings, self._flags, self._say, self._any_port = settings, flags, say, any_port
        self._own_settings = any(value for name, value in flags.items() if name not in ("socket", "allow"))

    def choose(self) -> None:
        """Returns once a daemon serves."""
        why_not = ""
        for path in self._sockets():
            lease = DaemonLease(path)
            try:
                status = lease.begin(SupervisorOrder(self._flags | {"socket": path}, self._any_port or bool(why_not)))
                differing = [] if lease.started else sharing.differences(lease, self._settings, status, self.stores)
            except BaseException:
                lease.end()
                raise
            if not differing:
                break
            why_not = why_not or f"the daemon at {path} differs from this run in {', '.join(differing)}"
            lease.end()
        self.lease, self.status, cache = lease, status, status["cache"]["dir"]
        if why_not:
            self._say(printable(f"{why_not}, so this run uses the one at {path}, with the cache in {cache}", 2000))
        elif lease.started and os.path.basename(cache).startswith("beside-"):
            self._say(f"another daemon has the usual cache, so this run's is in {printable(cache)}")
        elif self._own_settings and not lease.started:
            self._say(f"a daemon is already running at {printable(path)}, and keeps its own settings")
        for warning in cache_warnings(status):
            self._say(warning)

    def confirm(self, status: DaemonStatus) -> None:
        """Choose again if the daemon, which has this status now, does not suit the run any more."""
        self.status, earlier = status, self.lease
        if sharing.differences(earlier, self._settings, status, self.stores):
            self.choose()
            earlier.end()

    def replace_if_lost(self) -> bool:
        """As `DaemonLease.replace_if_lost`, on the same port if that is free."""
        url = next((url for url in self.status["listen"] if url.startswith("http://")), None)
        port = {"listen": url.removeprefix("http://"), "no_listen": False} if url else {}
        return self.lease.replace_if_lost(SupervisorOrder(self._flags | port | {"socket": self.lease.socket}, True))

    def _sockets(self) -> Iterator[str]:
        own = self._settings.socket
        if "socket" not in self._settings.given_by and not self._own_settings and sockets.socket_path() != own:
            yield sockets.SYSTEM_SOCKET
        yield own
        if not os.access(os.path.dirname(own) or ".", os.W_OK):  # It is another user's.
            yield (own := sockets.default_socket())
        yield from (f"{own}-{number}" for number in itertools.count(2))
