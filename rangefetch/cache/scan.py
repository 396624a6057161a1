"""Listing the segment files of one slot, and bringing those of format 1 into format 2. It blocks.

Format 1 had a folder for each version, with the same files in it. Each is moved by one rename, so whenever a daemon
is killed, every file is in one place or the other, and the next scan finds it. Links are never followed.
"""

import contextlib
import os
import re
import stat
from typing import NamedTuple

from rangefetch.cache.files import SegmentFiles
from rangefetch.cache.record import Record
from rangefetch.cache.store import set_aside
from rangefetch.protocol.segment import NAME_COST

SLOTS = tuple(f"{number:02x}" for number in range(256))
"""Each is a folder, for the version ids that begin with it."""

_VERSION = re.compile(r"[0-9a-f]{40}")
_FORMER_NAME = re.compile(r"(0|[1-9][0-9]{0,8})\.seg")
_NAME = re.compile(rf"({_VERSION.pattern})\.(?:{_FORMER_NAME.pattern}|new)")


class ScannedFile(NamedTuple):
    record: Record
    number: int
    allocated: int


def scan(files: SegmentFiles, slot: str) -> list[ScannedFile]:
    """The version that was written longest ago comes first."""
    folder = f"{files.objects}/{slot}"
    if os.path.islink(folder) or not os.path.isdir(folder):
        return []
    set_aside(folder, stat.S_ISDIR)
    if not os.access(folder, os.R_OK):
        return []
    for entry in list(os.scandir(folder)):
        if entry.is_dir(follow_symlinks=False) and entry.name.startswith(slot) and _VERSION.fullmatch(entry.name):
            with contextlib.suppress(PermissionError):
                _flatten(entry.path)
    sizes: dict[str, dict[int, int]] = {}
    written: dict[str, float] = {}
    for entry in list(os.scandir(folder)):
        if (name := _NAME.fullmatch(entry.name)) and name[1].startswith(slot) and entry.is_file(follow_symlinks=False):
            with contextlib.suppress(OSError):
                if name[2] is None:  # A crash came before it was whole.
                    os.unlink(entry.path)
                    continue
                status = entry.stat(follow_symlinks=False)
                sizes.setdefault(name[1], {})[int(name[2])] = status.st_blocks * 512 + NAME_COST
                written[name[1]] = max(written.get(name[1], 0.0), status.st_mtime)
    found = []
    for version_id in sorted(sizes, key=lambda version_id: (written[version_id], version_id)):
        # Without a header only its space is known, until the catalog says more.
        record = files.record(version_id, sizes[version_id]) or Record(version_id, 0, "", "")
        found += [ScannedFile(record, *file) for file in sizes[version_id].items()]
    return found


def _flatten(folder: str) -> None:
    """A rename that fails for the disk's sake fails the scan, which is tried again."""
    set_aside(folder, stat.S_ISDIR)
    for entry in list(os.scandir(folder)) if os.access(folder, os.R_OK | os.W_OK) else ():
        if entry.is_file(follow_symlinks=False) and (entry.name == "new" or _FORMER_NAME.fullmatch(entry.name)):
            set_aside(f"{folder}.{entry.name}", stat.S_ISREG)
            os.rename(entry.path, f"{folder}.{entry.name}")
    with contextlib.suppress(OSError):  # It may hold something of the user's.
        os.rmdir(folder)
