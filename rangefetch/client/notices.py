"""Saying why a read waits, as warnings of the logger `rangefetch`. One process's threads share one rate.

The daemon is asked on a second connection. A body has no room for a message, and reads that do not wait pay nothing.
"""

import json
import math
import os
import time
from collections.abc import Callable
from contextlib import closing

from rangefetch.client.connection import BadReply, DaemonConnection, is_socket_timeout
from rangefetch.errors import printable
from rangefetch.protocol import routes
from rangefetch.protocol.messages import WaitInfo
from rangefetch.units import format_duration

_FIRST_GAP, _LONGEST_GAP = 10.0, 60.0
_ASK_TIMEOUT = 1.0
_ASK_GAP = 1.0


class Pace:
    """Lets notices through at growing gaps, which start afresh after a quiet time."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self.reset()

    def reset(self) -> None:
        self._gap = _FIRST_GAP
        self._due_at = -math.inf

    @property
    def due(self) -> bool:
        return self._now() >= self._due_at

    def take(self) -> bool:
        if not self.due:
            return False
        now = self._now()
        self._gap = _FIRST_GAP if now - self._due_at > _LONGEST_GAP else min(2 * self._gap, _LONGEST_GAP)
        self._due_at = now + self._gap
        return True


_pace = Pace()
_asked_at = -math.inf


def say(text: str) -> None:
    """At any rate."""
    import logging

    logging.getLogger("rangefetch").warning("%s", printable(text, 4000))


def warn(text: str) -> None:
    if _pace.take():
        say(text)


def _whole(seconds: float) -> str:
    return format_duration(max(round(seconds), 1))


def in_words(wait: WaitInfo) -> str:
    tries, left = f"{wait['tries']:,} {'try' if wait['tries'] == 1 else 'tries'}", wait["gives_up_in_seconds"]
    return (
        f"waiting for {wait['url']}: no progress in {_whole(wait['stalled_seconds'])} and {tries}. "
        f"Last reply: {wait['cause']}." + ("" if left is None else f" It gives up in {_whole(left)}.")
    )


def daemon_is_away(path: str, why: str, waited: float, left: float) -> None:
    warn(f"waiting for the daemon on {path}: {why}, for {_whole(waited)} now. It gives up in {_whole(left)}.")


def explain_silence(path: str, waited: float, left: float) -> None:
    """Ask the daemon, on another connection, what this process waits for. Slow work that goes on needs no notice."""
    global _asked_at
    if not _pace.due or time.monotonic() - _asked_at < _ASK_GAP:
        return
    _asked_at = time.monotonic()
    try:
        with closing(DaemonConnection(path, _ASK_TIMEOUT)) as connection:
            body = connection.send("GET", routes.WAITS).body()
    except OSError as error:
        if not (error.errno or isinstance(error, BadReply) or is_socket_timeout(error)):
            raise  # It comes from the caller's signal handler.
        return daemon_is_away(path, "it is not answering", waited, left)
    for wait in json.loads(body)["waits"] if connection.status == 200 else ():
        warn(in_words(wait))


os.register_at_fork(after_in_child=lambda: _pace.reset())
