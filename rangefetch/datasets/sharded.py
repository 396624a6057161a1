"""What the datasets share: items numbered through a list of shards."""

import bisect
import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex

import xxhash

from rangefetch.client.client import Client
from rangefetch.client.control import error_in
from rangefetch.client.plans import Plan, Read
from rangefetch.datasets.dataset import Dataset, Item
from rangefetch.datasets.samplers import indices_of
from rangefetch.errors import ObjectChanged
from rangefetch.protocol import routes
from rangefetch.protocol.lock import LockedFile
from rangefetch.urls import redact


class ShardedDataset(Dataset[Item]):
    _client: Client
    _unverified: dict[str, LockedFile]
    """The shards from a lock that this process has not yet found to be the locked versions."""

    def _set_shards(self, urls: list[str], counts: Iterable[int], locked: Mapping[str, LockedFile]) -> None:
        self._unverified = dict(locked)
        self._urls = urls
        self._starts = list(itertools.accumulate(counts, initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __repr__(self) -> str:
        return f"<rangefetch.{type(self).__name__} of {len(self)} items in {len(self._urls)} shards>"

    def prefetch(self, order: Iterable[Any]) -> Plan:
        """Have the daemon fetch ahead of a sampler. `order` yields indices, or batches of them, and is not moved."""
        return self._client.prefetch(map(self._range_of, indices_of(order, self)))

    def _facts(self) -> dict[str, object]:
        """A signature in a URL changes from run to run, and is a secret, so it is left out."""
        names = [redact(url).removesuffix("?...") for url in self._urls]
        digest = xxhash.xxh64_hexdigest(json.dumps([names, self._starts]).encode())
        return {"shards": f"{len(names)} from {names[0]} on, hash {digest}"}

    def _locate(self, index: SupportsIndex) -> tuple[int, int]:
        """The shard's number, and the item's number within it."""
        number = self._from_start(index)
        shard = bisect.bisect_right(self._starts, number) - 1
        return shard, number - self._starts[shard]

    def _require_locked(self, urls: Iterable[str]) -> None:
        """The client then keeps to those versions."""
        unverified = self._unverified
        files = [file for url in (set(urls) if unverified else ()) if (file := unverified.get(url))]
        for start in range(0, len(files), routes.MAX_VERSIONS):
            some = files[start : start + routes.MAX_VERSIONS]
            for file, answer in zip(some, self._client.control.versions("served", some), strict=True):
                if error := error_in(answer):
                    raise error
                if self._client.version(file.url) not in answer["names"]:
                    raise ObjectChanged(f"{redact(file.url)}: this client has seen another version than the lock has.")
                unverified.pop(file.url, None)

    def _range_of(self, index: SupportsIndex) -> Read:
        raise NotImplementedError
