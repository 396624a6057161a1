"""The daemon's log: one line an event on stderr, rate-limited, and written by a thread that may block.

A call names its event with `extra={"event": ..., "reason": ...}`. Lines with the same pair share a limit.
"""

import json
import logging
import os
import re
import select
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable
from datetime import UTC, datetime

from rangefetch.errors import printable

BURST = 10
WINDOW = 10.0
"""Each kind of event gets BURST lines in this many seconds, then one that counts the rest."""

_UNLIMITED = {"unpin", "pin_changed", "remove", "cancel"}  # Each is the only record of who did it.
_MAX_QUEUED = 1000
_MAX_MESSAGE = 4000
_FLUSH_TIMEOUT = 1.0
_USERINFO = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"\?(?!\.\.\.)\S+")
# What a peer can cause by sending nonsense or hanging up. Their texts quote the request.
_PEER_ERRORS = {"HttpProcessingError", "RequestPayloadError", "ConnectionError", "SSLError"}

Kind = tuple[str, str]


def configure(log_format: str) -> "Lines":
    """Send all logging, libraries' included, to stderr. `logging.shutdown()` writes out what is queued."""
    configure_with(lines := Lines(2, log_format))
    return lines


def configure_with(handler: logging.Handler) -> None:
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("rangefetch").setLevel(logging.INFO)
    logging.getLogger("aiohttp.access").disabled = True
    for sdk in ("aiobotocore", "azure", "botocore", "google"):  # Their failures are reported as faults.
        logging.getLogger(sdk).setLevel(logging.CRITICAL)


def describe(record: logging.LogRecord) -> tuple[str, Kind, str]:
    """The level, kind and text of a record. A library's text is cut down to what cannot quote a request."""
    error = record.exc_info[1] if record.exc_info else None
    level, library = record.levelname.lower(), record.name.partition(".")[0]
    kind = (str(getattr(record, "event", library)), str(getattr(record, "reason", "")))
    if library == "rangefetch":
        message = record.getMessage()
    elif library in ("aiohttp", "asyncio") and _PEER_ERRORS & {base.__name__ for base in type(error).__mro__}:
        message = f"a connection broke off or sent a malformed request ({type(error).__name__})"
        return "info", ("bad_connection", ""), message
    else:
        # Arguments, and the lines after asyncio's first, hold the reprs of requests and tasks.
        text = record.getMessage() if library == "py" else str(record.msg)
        message = _without_secrets(text.partition("\n")[0].partition("(<")[0].replace("%s", "..."))
    if error is not None:
        frames = traceback.walk_tb(error.__traceback__)
        path = ", ".join(f"{os.path.basename(frame.f_code.co_filename)}:{line}" for frame, line in frames)
        # Not the exception's own text, which can hold a header or a token.
        message += f". {type(error).__name__}. Traceback (most recent call last): {path}"
    return level, kind, printable(message, _MAX_MESSAGE)


def _without_secrets(text: str) -> str:
    return _QUERY.sub("?...", _USERINFO.sub("", text[:_MAX_MESSAGE]))


class Forwarded(logging.Handler):
    """A shard's lines go to its coordinator, so that the daemon has one log and one limit."""

    def __init__(self, add: Callable[[str, Kind, str], object]) -> None:
        super().__init__()
        self._add = add

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = describe(record)
        except (TypeError, ValueError):
            line = "error", ("log", ""), f"{record.name}:{record.lineno} cannot be logged"
        self._add(*line)


class Lines(Forwarded):
    def __init__(self, descriptor: int, log_format: str, window: float = WINDOW) -> None:
        super().__init__(self.add)
        self._descriptor = descriptor
        self._json = log_format == "json"
        self._window = window
        self._window_ends = time.monotonic() + window
        self._shown: Counter[Kind] = Counter()
        self._suppressed: Counter[Kind] = Counter()
        self._queue: deque[bytes] = deque()
        self._changed = threading.Condition()
        threading.Thread(target=self._write_forever, name="log", daemon=True).start()

    def add(self, level: str, kind: Kind, message: str) -> None:
        with self._changed:
            if (self._shown[kind] >= BURST and kind[0] not in _UNLIMITED) or len(self._queue) >= _MAX_QUEUED:
                self._suppressed[kind] += 1
                return
            self._shown[kind] += 1
            self._queue.append(self._line(level, kind, message))
            self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._count_suppressed()
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._queue, _FLUSH_TIMEOUT)

    def _line(self, level: str, kind: Kind, message: str, suppressed: int = 0) -> bytes:
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        event, reason = kind
        if not self._json:
            name = f"{event}/{reason}" if reason else event
            return f"{now} {level.upper()} {name}: {message}\n".encode()
        fields = {"time": now, "level": level, "event": event, "reason": reason, "message": message}
        given = {name: value for name, value in {**fields, "suppressed": suppressed}.items() if value}
        return json.dumps(given).encode() + b"\n"

    def _count_suppressed(self) -> None:
        for kind, count in self._suppressed.items():
            self._queue.append(self._line("warning", kind, f"{count} more like this were suppressed", count))
        self._suppressed.clear()

    def _write_forever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue, self._window_ends - time.monotonic())
                if time.monotonic() >= self._window_ends:
                    self._window_ends = time.monotonic() + self._window
                    self._shown.clear()
                    self._count_suppressed()
                if not self._queue:
                    continue
                line = self._queue[0]
            self._write(line)
            with self._changed:
                self._queue.popleft()
                self._changed.notify_all()

    def _write(self, line: bytes) -> None:
        # Not through sys.stderr: a thread blocked while holding its lock would abort the interpreter's exit.
        while line:
            try:
                line = line[os.write(self._descriptor, line) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError:
                return
