"""Tar indexes, from the nearest place that has one: this process, the daemon's catalog, or a scan.

Of all the workers that miss the catalog together, the daemon gives one a lease to scan and holds the others
until the index arrives. The lease only saves work. If it runs out under a live builder, two build the same
bytes.
"""

from __future__ import annotations

import os
import threading
import time
from collections import OrderedDict
from contextlib import suppress
from http import HTTPStatus
from typing import TYPE_CHECKING

from rangefetch.errors import Error
from rangefetch.parsers import tar, tar_index
from rangefetch.parsers.tar_index import TarIndex

if TYPE_CHECKING:
    from rangefetch.client.client import Client

MEMORY = 128 * 1024 * 1024
"""What the indexes kept by one process may take up: about 7 million members."""

LEASE = 10.0


class _Recent:
    """The indexes used last, by object version."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._indexes: OrderedDict[str, TarIndex] = OrderedDict()
        self._memory = 0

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

    def survive_forks(self) -> None:
        release = self._lock.release
        os.register_at_fork(before=self._lock.acquire, after_in_parent=release, after_in_child=release)


_recent = _Recent()
_recent.survive_forks()


def index_of(client: Client, url: str) -> TarIndex:
    """The index of the version that the client reads. It may have a defect."""
    version = client.version(url)
    if (index := _recent.get(version)) is None:
        index = TarIndex(_fetch_or_build(client, url, version))
        _recent.keep(version, index)
    return index


def at_hand(version: str) -> TarIndex | None:
    return _recent.get(version)


def _fetch_or_build(client: Client, url: str, version: str) -> bytes:
    exchange, path, lease = client._channel.exchange, f"/-/indexes/{version}", str(LEASE).encode()
    status: int = HTTPStatus.ACCEPTED
    while status == HTTPStatus.ACCEPTED:
        status, data = exchange("POST", path, lease)
    if status == HTTPStatus.OK and tar_index.is_sound(data, version):
        return data
    renewed = time.monotonic()

    def read(offset: int, length: int) -> bytes:
        nonlocal renewed
        if time.monotonic() - renewed > LEASE / 10:
            exchange("PATCH", path, lease)
            renewed = time.monotonic()
        return client.read(url, offset, length)

    try:
        data = tar_index.encode(tar.scan(read, client.size(url)), version)
    except Error:
        with suppress(Error):
            exchange("DELETE", path, b"")
        raise
    with suppress(Error):  # The catalog is a cache: the index serves this process without it.
        exchange("PUT", path, data)
    return data
