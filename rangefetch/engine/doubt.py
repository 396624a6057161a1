"""What an origin has been saying against a known version, and whether that has lasted long enough. No I/O."""

from typing import Literal

from rangefetch.origin.version import Version

Kind = Literal["", "missing", "changed", "unlabelled"]
"""With "", an answer says nothing about the object. An "unlabelled" one lacks the validator that the object had."""

_MINUTE = 60.0
_CHANGE = 3.0  # New readers wait for this verdict, so it is short.
_FLAPPING = 20.0


def change_patience(deadline: float) -> float:
    return min(_CHANGE, deadline / 3)


def missing_patience(deadline: float) -> float:
    return min(_MINUTE, deadline)


def missing_patience_within(deadline: float) -> float:
    """It ends before the reader's deadline, so that the reader gets the verdict rather than a timeout."""
    return missing_patience(0.9 * deadline)


class Doubt:
    def __init__(self, deadline: float) -> None:
        self.kind: Kind = ""
        self.lasted = 0.0
        self._agreeing = False
        self._latest: Version | None = None
        self._deadline = deadline

    def note(self, kind: Kind, seconds: float, version: Version | None = None) -> None:
        """An answer came, `seconds` after the one before."""
        same = kind == self.kind
        self._agreeing = same and (version is None or (self._latest is not None and self._latest.admits(version)))
        self.kind, self.lasted, self._latest = kind, self.lasted + seconds if same else 0.0, version

    @property
    def due_in(self) -> float:
        """How much longer it must last."""
        if not self.kind:
            return float("inf")
        return (change_patience if self.kind == "changed" else missing_patience)(self._deadline) - self.lasted

    @property
    def believed(self) -> bool:
        return self.due_in <= 0 and self._agreeing

    @property
    def flapping(self) -> bool:
        """Whether no two replies in a row have agreed, for long."""
        return self.due_in <= 0 and not self._agreeing and self.lasted >= min(_FLAPPING, self._deadline / 2)
