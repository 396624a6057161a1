"""What the datasets share: items numbered through a list of shards."""

import bisect
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, SupportsIndex, TypeVar

from rangefetch.client.client import Client
from rangefetch.client.control import error_in
from rangefetch.client.plans import Plan, Read
from rangefetch.datasets.samplers import indices_of
from rangefetch.errors import ObjectChanged
from rangefetch.protocol import routes
from rangefetch.protocol.lock import LockedFile
from rangefetch.urls import redact

Item = TypeVar("Item")


class ShardedDataset(Generic[Item]):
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

    def __getitem__(self, index: SupportsIndex) -> Item:
        return self._load([index])[0]

    def __getitems__(self, indices: Sequence[SupportsIndex]) -> list[Item]:
        """A batch, whose misses are fetched together. A DataLoader calls this."""
        if type(self).__getitem__ is ShardedDataset.__getitem__:
            return self._load(indices)
        return [self[index] for index in indices]  # A subclass overrides __getitem__, which must not be bypassed.

    def prefetch(self, order: Iterable[Any]) -> Plan:
        """Have the daemon fetch ahead of a sampler. `order` yields indices, or batches of them, and is not moved."""
        return self._client.prefetch(map(self._range_of, indices_of(order, self)))

    def _locate(self, index: SupportsIndex) -> tuple[int, int]:
        """The shard's number, and the item's number within it."""
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"index {number} is out of range for a dataset of {len(self)} items")
        number %= len(self)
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

    def _load(self, indices: Sequence[SupportsIndex]) -> list[Item]:
        raise NotImplementedError
