"""What the datasets share: items numbered through a list of shards."""

import bisect
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, SupportsIndex, TypeVar

from rangefetch.client.client import Client
from rangefetch.client.plans import Plan, Read
from rangefetch.errors import Invalid
from rangefetch.parsers import braces
from rangefetch.urls import normalize

Item = TypeVar("Item")


def expand_shards(shards: str | Iterable[str]) -> list[str]:
    urls: list[str] = []
    for pattern in [shards] if isinstance(shards, str) or not isinstance(shards, Iterable) else shards:
        if not isinstance(pattern, str):
            raise Invalid(f"a shard is given by its URL, as a string, not as {type(pattern).__name__}")
        if pattern.strip():
            urls += map(normalize, braces.expand(pattern.strip(), braces.MAX_NAMES - len(urls)))
    if not urls:
        raise Invalid("a dataset needs at least one shard, and the list is empty")
    return urls


class ShardedDataset(Generic[Item]):
    _client: Client

    def _set_shards(self, urls: list[str], counts: Iterable[int]) -> None:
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
        """Have the daemon fetch ahead of a sampler. `order` yields indices, or batches of them."""
        return self._client.prefetch(map(self._range_of, _flatten(order)))

    def _locate(self, index: SupportsIndex) -> tuple[int, int]:
        """The shard's number, and the item's number within it."""
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"index {number} is out of range for a dataset of {len(self)} items")
        number %= len(self)
        shard = bisect.bisect_right(self._starts, number) - 1
        return shard, number - self._starts[shard]

    def _range_of(self, index: SupportsIndex) -> Read:
        raise NotImplementedError

    def _load(self, indices: Sequence[SupportsIndex]) -> list[Item]:
        raise NotImplementedError


def _flatten(order: Iterable[Any]) -> Iterator[SupportsIndex]:
    for entry in order:
        if isinstance(entry, list | tuple | range) or getattr(entry, "ndim", 0) > 0:
            yield from entry
        else:
            yield entry
