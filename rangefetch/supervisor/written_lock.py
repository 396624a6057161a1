"""The lock of what a run has read, from the rows that its daemons recorded (`engine/run_versions.py`)."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from rangefetch import urls
from rangefetch.errors import Unavailable
from rangefetch.protocol.lock import LockedFile


class WrittenLock(NamedTuple):
    read: list[LockedFile]
    listed: list[LockedFile]
    """The files that the run only saw in listings. Without them, its globs would find less on another day."""
    written: int
    """How many files were read, but are left out because the run also wrote them."""


def from_rows(rows: Iterable[bytes]) -> WrittenLock:
    by_kind: dict[str, dict[str, LockedFile | None]] = {"read": {}, "listed": {}, "written": {}}
    for kind, key, fields in map(json.loads, rows):
        by_kind[kind][key] = fields and LockedFile(**fields)
    written = by_kind["written"].keys()
    read = {file.url: file for key, file in by_kind["read"].items() if file and key not in written}
    listed = {file.url: file for key, file in by_kind["listed"].items() if file and key not in written}
    if secret := next(filter(urls.has_secrets, read), None):
        raise Unavailable(
            f"the run read {urls.redact(secret)}, and a lock holds no query or password. Put those in a source, or "
            "give it ignore_query = true."
        )
    unread = [file for url, file in listed.items() if url not in read]
    return WrittenLock(list(read.values()), unread, len(by_kind["read"].keys() & written))
