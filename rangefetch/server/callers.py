"""Who is at the other end of a connection, and the log of what they changed or were refused."""

import asyncio
import contextlib
import logging
import pwd
import re
import socket
import struct
from pathlib import Path
from typing import get_args

from cachetools.func import ttl_cache

from rangefetch import urls
from rangefetch.config import Address
from rangefetch.errors import Error, printable
from rangefetch.forbidden import Forbidden, Rule
from rangefetch.origin.faults import LINK_LOCAL
from rangefetch.server.replies import Refusal
from rangefetch.stats import Caller, Stats
from rangefetch.tasks import on_thread, unobserved

log = logging.getLogger(__name__)

_CREDENTIALS = struct.Struct("iII")
_USERINFO = re.compile(r"^(/?https?(?::/)?/|)[^/]*(?:@|%40)", re.IGNORECASE)
_NAME_TIMEOUT = 0.5  # A user database on the network can hang.
_NAMES_KEPT = 60.0  # A look-up that has failed must not keep a user from their pins for long.
_RULES_BY_STATUS = {405: "write", 413: "size", 414: "size", 431: "size"}
RULES = (*get_args(Rule), "link_local", "write", "size")


def caller_of(transport: asyncio.BaseTransport, tcp_uid: int | None = None) -> Caller:
    if isinstance(peer := transport.get_extra_info("peername"), tuple):
        return Caller(tcp_uid, address=str(Address(*peer[:2])))
    return caller_on(transport.get_extra_info("socket"))


def caller_on(unix: socket.socket) -> Caller:
    """Only Linux says who is on a Unix socket. It gives no pid for a process outside the daemon's container."""
    with contextlib.suppress(OSError, AttributeError):
        pid, uid, _ = _CREDENTIALS.unpack(unix.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
        return Caller(uid, pid or None)
    return Caller()


@ttl_cache(maxsize=1024, ttl=_NAMES_KEPT)
def _look_up(uid: int) -> asyncio.Future[str]:
    return unobserved(on_thread(lambda: pwd.getpwuid(uid).pw_name))


async def name_of(caller: Caller) -> str:
    """The user's name, or else the host's address."""
    if caller.uid is None:
        return caller.address.rpartition(":")[0] or "a local user"
    if not (name := _look_up(caller.uid)).done():
        await asyncio.wait([name], timeout=_NAME_TIMEOUT)
    return printable(name.result()) if name.done() and not name.exception() else f"uid {caller.uid}"


async def describe(caller: Caller) -> str:
    """`USER (python, pid 4242)`, `USER (127.0.0.1:51234)`, `10.0.0.7:51234` or `job 8149c068`."""
    if caller.job:
        return f"job {caller.job}"
    if caller.address:
        return caller.address if caller.uid is None else f"{await name_of(caller)} ({caller.address})"
    if caller.pid is None:
        return await name_of(caller)
    program = ""
    with contextlib.suppress(OSError):
        program = printable(Path(f"/proc/{caller.pid}/comm").read_text(errors="replace").strip()) + ", "
    return f"{await name_of(caller)} ({program}pid {caller.pid})"


async def log_action(caller: Caller, event: str, what: str) -> None:
    log.info("%s %s", await describe(caller), what, extra={"event": event})


async def note_refusal(stats: Stats, caller: Caller, method: str, path: str, error: Error) -> None:
    """Count and log an error, if it is a refusal by the daemon's own rules."""
    rule = error.rule if isinstance(error, Forbidden) else "link_local" if error.store_code == LINK_LOCAL else None
    if name := rule or _RULES_BY_STATUS.get(error.status if isinstance(error, Refusal) else 0):
        stats.refusals[name] += 1
        asked = printable(_USERINFO.sub(r"\1", path.partition("?")[0][: urls.MAX_URL]))
        extra = {"event": "refused", "reason": name}
        log.warning(
            "%s was refused %s %s: %s", await describe(caller), printable(method, 20), asked, error, extra=extra
        )
