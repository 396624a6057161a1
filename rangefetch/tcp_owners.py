"""Which user owns a TCP socket of this machine. Linux tells any process that, through NETLINK_SOCK_DIAG."""

import contextlib
import socket
import struct
from pathlib import Path

_SOCK_DIAG, _BY_FAMILY, _IS_REQUEST = 4, 20, 1
_ALL_STATES, _LISTENING = 0xFFFFFFFF, 10
_NO_COOKIE = b"\xff" * 8
_REQUEST = struct.Struct("=IHHII BBxxI 2s2s16s16sI8s")  # nlmsghdr, inet_diag_req_v2 and its inet_diag_sockid.
_ANSWER = struct.Struct("=4xH10x xBxx 48x 12x II")  # The type of message, and the socket's state, uid and inode.

End = tuple[str, int]


class TcpOwners:
    """Where the system cannot be asked, no socket has a known owner."""

    def __init__(self) -> None:
        self._kernel: socket.socket | None = None
        self._unmapped: int | None = None
        with contextlib.suppress(AttributeError, OSError):
            self._unmapped = _uid_of_the_unmapped()
            self._kernel = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _SOCK_DIAG)

    def of_listener(self, address: End) -> int | None:
        return self._ask(address, ("::" if ":" in address[0] else "0.0.0.0", 0), listening=True)[0]

    def of_peer(self, connection: socket.socket) -> int | None:
        """None if the other end has been closed, or lies in another network namespace."""
        return self._peer(connection)[0]

    def inode_of_peer(self, connection: socket.socket) -> int:
        """0 where `of_peer` gives None."""
        return self._peer(connection)[1]

    def _peer(self, connection: socket.socket) -> tuple[int | None, int]:
        try:
            return self._ask(connection.getpeername()[:2], connection.getsockname()[:2], listening=False)
        except OSError:
            return None, 0

    def _ask(self, own: End, other: End, *, listening: bool) -> tuple[int | None, int]:
        """The uid and the inode."""
        if self._kernel is None:
            return None, 0
        family = socket.AF_INET6 if ":" in own[0] else socket.AF_INET
        head = _REQUEST.size, _BY_FAMILY, _IS_REQUEST, 0, 0, family, socket.IPPROTO_TCP, _ALL_STATES
        try:
            hosts = socket.inet_pton(family, own[0]), socket.inet_pton(family, other[0])
            self._kernel.send(_REQUEST.pack(*head, own[1].to_bytes(2), other[1].to_bytes(2), *hosts, 0, _NO_COOKIE))
            kind, state, uid, inode = _ANSWER.unpack_from(self._kernel.recv(4096, socket.MSG_DONTWAIT))
        except (OSError, struct.error):
            return None, 0
        # A closed socket has no inode, and shows as root's. For a connection that has gone, a listener may answer.
        found = kind == _BY_FAMILY and inode and (state == _LISTENING) == listening
        return (uid, inode) if found and uid != self._unmapped else (None, 0)

    def close(self) -> None:
        if self._kernel is not None:
            self._kernel.close()


def _uid_of_the_unmapped() -> int | None:
    """In a user namespace, all the users that it does not map show as one."""
    with contextlib.suppress(FileNotFoundError):  # This kernel has no user namespaces.
        if Path("/proc/self/uid_map").read_text().split() != ["0", "0", "4294967295"]:
            return int(Path("/proc/sys/kernel/overflowuid").read_text())
    return None
