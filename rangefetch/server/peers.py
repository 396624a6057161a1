"""Whether the user at the other end of a loopback connection may read: the daemon's own, root, or one of its group."""

import asyncio
import contextlib
import copy
import os
import pwd
import secrets
import socket
import time
from functools import partial

from rangefetch.server.access import Peer
from rangefetch.tasks import on_thread, unobserved
from rangefetch.tcp_owners import TcpOwners

_MEMBERSHIP_KEPT = 30.0
_LOOKUP_TIMEOUT, _REFRESH_TIMEOUT = 5.0, 0.5  # A user database on the network can hang.


class Peers:
    def __init__(self, owners: TcpOwners, group: int | None) -> None:
        self.owners = owners
        self._group = group
        self._always = {0, os.geteuid()}
        self._run_owners: set[int | None] = set()
        self._members: set[int] = set()
        self._lookups: dict[int, tuple[asyncio.Future[bool], float]] = {}

    def with_owner(self, uid: int | None) -> "Peers":
        """For the listener of this user's run."""
        peers = copy.copy(self)
        peers._run_owners = {0, os.geteuid() if uid is None else uid}
        return peers

    def can_identify(self, listener: socket.socket) -> bool:
        return self.owners.of_listener(listener.getsockname()[:2]) is not None

    def standing_now(self, uid: int | None) -> Peer | None:
        """None if the user database has to be asked."""
        if uid in self._run_owners:
            return "owner"
        if uid in self._always:
            return "trusted"
        if uid is None or self._group is None:
            return "stranger"
        if uid not in self._lookups or not self._lookups[uid][0].done() or self._lookups[uid][1] < time.monotonic():
            return None
        return "trusted" if uid in self._members else "stranger"

    async def standing(self, uid: int | None) -> Peer:
        """While the user database does not answer, its last answer stands."""
        if (known := self.standing_now(uid)) is not None:
            return known
        assert uid is not None and self._group is not None
        if uid not in self._lookups or self._lookups[uid][0].done():
            lookup = unobserved(on_thread(partial(_is_member, uid, self._group)))
            lookup.add_done_callback(partial(self._note, uid))
            self._lookups[uid] = lookup, time.monotonic() + _MEMBERSHIP_KEPT
        await asyncio.wait(
            [self._lookups[uid][0]], timeout=_REFRESH_TIMEOUT if uid in self._members else _LOOKUP_TIMEOUT
        )
        return "trusted" if uid in self._members else "stranger"

    def _note(self, uid: int, lookup: asyncio.Future[bool]) -> None:
        if lookup.exception() is None:
            (self._members.add if lookup.result() else self._members.discard)(uid)


def _is_member(uid: int, group: int) -> bool:
    try:
        user = pwd.getpwuid(uid)
    except KeyError:
        return False
    return group in os.getgrouplist(user.pw_name, user.pw_gid)


def address_key(socket_path: str) -> str:
    """A secret for the addresses that `url` and `run` give out, where peers cannot be identified.

    It is kept beside the socket, so that those addresses outlast a restart.
    """
    key = secrets.token_hex(16)

    def opener(path: str, flags: int) -> int:
        return os.open(path, flags | os.O_NOFOLLOW, 0o600)

    with contextlib.suppress(OSError, UnicodeError), open(f"{socket_path}.key", "a+", opener=opener) as file:
        status = os.fstat(file.fileno())
        if status.st_uid == os.geteuid() and not status.st_mode & 0o077:
            file.seek(0)
            if len(stored := file.read(len(key))) == len(key) and stored.isalnum():
                return stored
            file.truncate(0)
            file.write(key)
    return key
