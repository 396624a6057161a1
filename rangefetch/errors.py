"""The error family.

Each error is built from one string and nothing else, because that is how a DataLoader rebuilds a worker's
exception in the main process.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import Self


class Error(OSError):
    """The base of every rangefetch error."""

    reason = ""
    """The origin's fault behind it, if any, as in the metrics' `reason` label."""
    store_code = ""
    """The store's own code for it, if any. Only the daemon has it."""

    def because(self, reason: str) -> Self:
        self.reason = reason
        return self


class NotFound(Error, FileNotFoundError):
    """The origin says that the object does not exist."""


class Denied(Error):
    """The origin, or the daemon's access rules, refused the read."""


class OutOfRange(Error):
    """The range reaches past the end of the object."""


class ObjectChanged(Error):
    """The origin no longer has the version that this reader began with."""


class Unavailable(Error):
    """No trustworthy bytes arrived in time."""


class Invalid(Error, ValueError):
    """A URL, an argument, a setting or a file's contents cannot be used as given."""


SHOWN_PATH = 1200
"""How much of a path or a URL a message shows. An S3 key alone may have 1,024 bytes."""


def printable(text: str, limit: int = 300) -> str:
    """Someone else's text, made safe for one line of a log or a terminal."""
    if len(text) > limit:
        text = text[:limit] + "..."
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
