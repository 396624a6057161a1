"""The listening sockets: bound here, or inherited from systemd or `rangefetch run`."""

import contextlib
import errno
import fcntl
import grp
import os
import socket
import stat
from collections.abc import Iterable
from dataclasses import dataclass

from rangefetch.config import Address, Settings, check_exposure
from rangefetch.errors import Error, Invalid, printable
from rangefetch.protocol import sockets

_BACKLOG = 4096
_FIRST_INHERITED = 3


class AlreadyRunning(Error):
    """A daemon is live on the socket."""


@dataclass
class Listeners:
    unix: socket.socket | None = None
    tcp: socket.socket | None = None
    tls: socket.socket | None = None
    metrics: socket.socket | None = None
    _own_path: str | None = None
    _lock: int | None = None

    def descriptors(self) -> list[tuple[int, str]]:
        """For a child's `adopt`."""
        return [(one.fileno(), kind) for kind, one in vars(self).items() if isinstance(one, socket.socket)]

    def close(self) -> None:
        if self._own_path is not None:
            with contextlib.suppress(OSError):
                os.unlink(self._own_path)
        for listener in (self.unix, self.tcp, self.tls, self.metrics):
            if listener is not None:
                listener.close()
        if self._lock is not None:
            os.close(self._lock)
        self._own_path = self._lock = None


def address_of(listener: socket.socket) -> Address:
    return Address(*listener.getsockname()[:2])


def group_id(name: str | None) -> int | None:
    if name is None:
        return None
    try:
        return int(name) if name.isascii() and name.isdigit() else grp.getgrnam(name).gr_gid
    except KeyError:
        raise Invalid(f"--group: there is no group called '{printable(name)}'") from None


def adopt(named: Iterable[tuple[int, str]]) -> Listeners:
    """From inherited descriptors, and the names that systemd or a supervisor gave them."""
    listeners = Listeners()
    for descriptor, name in named:
        listener = socket.socket(fileno=descriptor)
        listener.set_inheritable(False)
        kind = "unix" if listener.family == socket.AF_UNIX else "tcp"
        setattr(listeners, name if name in ("tls", "metrics") else kind, listener)
    return listeners


def inherit() -> Listeners:
    """The sockets passed by systemd's convention, if any."""
    count, pid, names = (os.environ.pop(f"LISTEN_{name}", "") for name in ("FDS", "PID", "FDNAMES"))
    if not count.isdigit() or pid not in ("", str(os.getpid())):
        return Listeners()
    labels = dict(enumerate(names.split(":")))
    return adopt((_FIRST_INHERITED + index, labels.get(index, "")) for index in range(int(count)))


def bind(settings: Settings, group: int | None, listeners: Listeners | None = None) -> Listeners:
    """Bind whatever the settings ask for and `listeners` does not have yet."""
    listeners = listeners or Listeners()
    try:
        if listeners.unix is None:
            _bind_unix(listeners, settings.socket, group)
        for kind, address in (
            ("tcp", settings.listen),
            ("tls", settings.tls_listen),
            ("metrics", settings.metrics_listen),
        ):
            if getattr(listeners, kind) is None and address is not None:
                setattr(listeners, kind, _bind_tcp(address))
        for listener in (listeners.tcp, listeners.tls):
            if listener is not None:
                check_exposure(settings, address_of(listener))
                skip_pacing(listener)
    except BaseException:
        listeners.close()
        raise
    return listeners


def skip_pacing(listener: socket.socket) -> None:
    """A host's default of BBR would pace replies with timers, though loopback has no queue to protect.

    Linux lets any user choose Reno, and accepted connections inherit the choice.
    """
    if hasattr(socket, "TCP_CONGESTION") and address_of(listener).is_loopback:
        with contextlib.suppress(OSError):
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def _bind_tcp(address: Address) -> socket.socket:
    try:
        return socket.create_server(
            address, family=socket.AF_INET6 if ":" in address.host else socket.AF_INET, backlog=_BACKLOG
        )
    except OSError as error:
        why = os.strerror(error.errno) if error.errno in errno.errorcode and error.errno else error.strerror
        raise Error(f"cannot listen on {address}: {why}. Choose another address, or use --no-listen.") from None


def _bind_unix(listeners: Listeners, path: str, group: int | None) -> None:
    folder = os.path.dirname(path) or "."
    try:
        created = not os.path.isdir(folder)
        os.makedirs(folder, 0o700, exist_ok=True)
        sockets.check_default_folder(path)
        if group is not None and (created or path == sockets.default_socket()):
            os.chown(folder, -1, group)
            os.chmod(folder, 0o710)
        listeners._lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        _claim(listeners._lock, path)
        listener = listeners.unix = socket.socket(socket.AF_UNIX)
        listener.bind(path)
        listeners._own_path = path
        if group is not None:
            os.chown(path, -1, group)
        os.chmod(path, 0o600 if group is None else 0o660)  # Nobody can connect before `listen`.
        listener.listen(_BACKLOG)
    except Error:
        raise
    except OSError as error:
        raise Error(f"cannot listen on {printable(path)}: {error.strerror}. Choose another --socket.") from None


def _claim(lock: int, path: str) -> None:
    """Make sure that no daemon is live on the path, and clear away a dead one's socket."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        pid = printable(os.read(lock, 20).decode(errors="replace").strip())
        raise AlreadyRunning(f"a daemon is already running on {path} (pid {pid})") from None
    except OSError:
        pass  # This file system has no locks. Connecting still tells.
    if os.path.lexists(path):
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise Error(f"{path} exists and is not a socket. Remove it, or choose another --socket.")
        if sockets.is_live(path):
            raise AlreadyRunning(f"a daemon is already running on {path}, or another program is")
        os.unlink(path)
    os.ftruncate(lock, 0)
    os.write(lock, f"{os.getpid()}\n".encode())
