"""Tar indexes, from the nearest place that has one: this process, the daemon's catalog, or a scan.

When several workers miss the catalog together, the daemon gives one a lease to scan, and the others wait for its
index. The lease only saves work: if it expires while its holder is scanning, two workers build the same bytes.
"""

import os
import threading
import time
from collections import OrderedDict

from rangefetch.client.control import ControlClient
from rangefetch.client.reader import RangeReader
from rangefetch.errors import Error
from rangefetch.parsers import tar, tar_index
from rangefetch.parsers.tar_index import TarIndex

MEMORY = 128 * 1024 * 1024
"""What the indexes kept by one process may take up: about 7 million members."""
LEASE = 10.0


class RecentIndexes:
    """The indexes used last, by object version."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._indexes: OrderedDict[str, TarIndex] = OrderedDict()
        self._memory = 0
        release = self._lock.release
        os.register_at_fork(before=self._lock.acquire, after_in_parent=release, after_in_child=release)

    def get(self, version: str) -> TarIndex | None:
        with self._lock:
            if version in self._indexes:
                self._indexes.move_to_end(version)
            return self._indexes.get(version)

    def keep(self, version: str, index: TarIndex) -> None:
        with self._lock:
            if self._indexes.setdefault(version, index) is index:
                self._memory += index.memory
            while self._memory > MEMORY and len(self._indexes) > 1:
                self._memory -= self._indexes.popitem(last=False)[1].memory


recent = RecentIndexes()


def index_of(client: RangeReader, control: ControlClient, url: str) -> TarIndex:
    """The index of the version that the client reads. It may have a defect."""
    version = client.version(url)
    if (index := recent.get(version)) is None:
        data = control.claim_index(version, LEASE)
        if data is None or not tar_index.is_sound(data, version):
            data = _build(client, control, url, version)
        recent.keep(version, index := TarIndex(data))
    return index


def _build(client: RangeReader, control: ControlClient, url: str, version: str) -> bytes:
    renewed = time.monotonic()

    def read(offset: int, length: int) -> bytes:
        nonlocal renewed
        if time.monotonic() - renewed > LEASE / 10:
            control.renew_index_lease(version, LEASE)
            renewed = time.monotonic()
        return client.read(url, offset, length)

    try:
        listing = tar.scan(read, client.size(url))
        if control.require_digests(url, version, if_cached=True):  # The scan has seen damaged bytes.
            listing = tar.scan(read, client.size(url))
        data = tar_index.encode(listing, version)
    except Error:
        control.end_index_lease(version, None)
        raise
    control.end_index_lease(version, data)
    return data
