"""The lock of what a run has read, from the rows that its daemons recorded (`engine/run_versions.py`)."""

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from itertools import filterfalse
from typing import Any, NamedTuple

from rangefetch import urls
from rangefetch.errors import Unavailable
from rangefetch.protocol.lock import NO_SECRETS, Listings, LockedFile


class WrittenLock(NamedTuple):
    read: list[LockedFile]
    listed: list[LockedFile]
    """The files that the run only saw in listings. Without them, its globs would find less on another day."""
    listings: Listings
    """Not those of a prefix under which the run wrote, which would hide a later run's checkpoints."""
    written: int
    """How many files were read, but are left out because the run also wrote them."""


def from_rows(rows: Iterable[bytes]) -> WrittenLock:
    by_kind = defaultdict[str, list[Any]](list)
    for kind, facts in map(json.loads, rows):
        by_kind[kind].append(facts)
    written = sorted(set(by_kind["written"]))
    read = {fields["url"]: LockedFile(**fields) for fields in by_kind["read"]}
    left_out = [read.pop(url) for url in written if url in read]
    if secret := next(filterfalse(urls.can_be_locked, read), None):
        raise Unavailable(f"the run read {urls.redact(secret)}, and {NO_SECRETS}")
    listed, folders = dict[str, LockedFile](), defaultdict[str, set[str]](set)
    for prefix, names, files in by_kind["listed"]:
        at = bisect_left(written, prefix)
        if not (urls.has_secrets(prefix) or "".join(written[at : at + 1]).startswith(prefix)):
            folders[prefix].update(names)
            listed |= {fields["url"]: LockedFile(**fields) for fields in files if fields["url"] not in read}
    listings = {prefix: sorted(names) for prefix, names in folders.items()}
    return WrittenLock(list(read.values()), list(listed.values()), listings, len(left_out))
