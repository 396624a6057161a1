"""The mounts that this process sees, as Linux lists them."""

import os
import re
from pathlib import Path
from typing import NamedTuple

TABLE = Path("/proc/self/mountinfo")


class MountEntry(NamedTuple):
    device: str
    """As MAJOR:MINOR."""
    point: str
    kind: str
    source: str


def read() -> list[MountEntry]:
    """A later entry hides an earlier one at the same point. Raises OSError on a system that has no such table."""
    return [_entry(line) for line in TABLE.read_bytes().split(b"\n") if line]


def _entry(line: bytes) -> MountEntry:
    mount, file_system = (half.split(b" ") for half in line.split(b" - ", 1))
    return MountEntry(*map(_unescaped, (mount[2], mount[4], *file_system[:2])))


def _unescaped(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda digits: bytes([int(digits[1], 8)]), field))
