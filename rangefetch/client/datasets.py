"""Map-style datasets that read through the daemon. They need no torch, and keep nothing on disk."""

import bisect
import codecs
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, SupportsIndex, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rangefetch.client import indexes, tars
from rangefetch.client.arrays import beginning, layout_of
from rangefetch.client.client import Client
from rangefetch.client.threads import concurrently
from rangefetch.client.wids import load_index
from rangefetch.errors import Invalid, printable
from rangefetch.parsers import braces, npy
from rangefetch.parsers.samples import Sample
from rangefetch.parsers.tar_index import TarIndex
from rangefetch.urls import normalize, redact

Item = TypeVar("Item")

_SIZING_THREADS = 64
_INDEXING_THREADS = 8  # Each holds megabytes of its tar.


def _expand(shards: str | Iterable[str]) -> list[str]:
    urls: list[str] = []
    for pattern in [shards] if isinstance(shards, str) or not isinstance(shards, Iterable) else shards:
        if not isinstance(pattern, str):
            raise Invalid(f"a shard is given by its URL, as a string, not as {type(pattern).__name__}")
        if pattern.strip():
            urls += map(normalize, braces.expand(pattern.strip(), braces.MAX_NAMES - len(urls)))
    if not urls:
        raise Invalid("a dataset needs at least one shard, and the list is empty")
    return urls


class _Dataset(Generic[Item]):
    """Items numbered through a list of shards."""

    _client: Client

    def _number(self, urls: list[str], counts: Iterable[int]) -> None:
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
        if type(self).__getitem__ is _Dataset.__getitem__:
            return self._load(indices)
        return [self[index] for index in indices]  # A subclass's items are its own to make.

    def prefetch(self, order: Iterable[Any]) -> Any:
        """Have the daemon fetch ahead of a sampler. `order` yields indices, or batches of them."""
        return self._client.prefetch(self._ranges(_flatten(order)))

    def _locate(self, index: SupportsIndex) -> tuple[int, int]:
        """The shard's number, and the item's number within it."""
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"index {number} is out of range for a dataset of {len(self)} items")
        number %= len(self)
        shard = bisect.bisect_right(self._starts, number) - 1
        return shard, number - self._starts[shard]

    def _ranges(self, indices: Iterable[SupportsIndex]) -> Iterator[tuple[str, int, int]]:
        raise NotImplementedError

    def _load(self, indices: Sequence[SupportsIndex]) -> list[Item]:
        raise NotImplementedError


def _flatten(order: Iterable[Any]) -> Iterator[SupportsIndex]:
    for entry in order:
        if isinstance(entry, list | tuple | range) or getattr(entry, "ndim", 0) > 0:
            yield from entry
        else:
            yield entry


class TokenDataset(_Dataset[NDArray[Any]]):
    """Sequences of `sequence_length` tokens, numbered as OLMo does: shard by shard, without each shard's
    tail.

    `shards` holds URLs or brace patterns, of `.npy` or headerless files. The latter need `dtype`.
    """

    def __init__(
        self,
        shards: str | Iterable[str],
        sequence_length: int,
        dtype: DTypeLike | None = None,
        *,
        client: Client | None = None,
    ) -> None:
        if not isinstance(sequence_length, int | np.integer) or sequence_length < 1:
            raise Invalid(f"sequence_length must be a whole number above 0, not {printable(repr(sequence_length))}")
        self.sequence_length = int(sequence_length)
        wanted = None if dtype is None else npy.parse_dtype(dtype)
        self._client = Client() if client is None else client
        urls = _expand(shards)
        distinct = list(dict.fromkeys(urls))
        beginnings = concurrently(partial(beginning, self._client), distinct, _SIZING_THREADS)
        # Not in those threads: NumPy parses a header with `ast`, which some Python releases cannot share.
        found = [layout_of(self._client, url, wanted, *start) for url, start in zip(distinct, beginnings, strict=True)]
        layouts = dict(zip(distinct, found, strict=True))
        self.dtype = found[0].dtype.newbyteorder("=")
        for url, layout in layouts.items():
            if not layout.row_major:
                raise Invalid(f"{redact(url)} is in Fortran order, so its sequences are not contiguous")
            if layout.dtype.newbyteorder("=") != self.dtype:
                raise Invalid(f"{redact(url)} holds {layout.dtype}, but {redact(urls[0])} holds {self.dtype}")
        self._layouts = [layouts[url] for url in urls]
        self._number(urls, (layout.count // self.sequence_length for layout in self._layouts))
        if not len(self):
            longest = max(layout.count for layout in found)
            raise Invalid(f"no shard holds a sequence of {sequence_length} tokens: the longest has {longest}")

    def _range(self, shard: int, number: int) -> tuple[str, int, int]:
        length = self.sequence_length * self.dtype.itemsize
        return self._urls[shard], self._layouts[shard].offset + number * length, length

    def _ranges(self, indices: Iterable[SupportsIndex]) -> Iterator[tuple[str, int, int]]:
        return (self._range(*self._locate(index)) for index in indices)

    def _load(self, indices: Sequence[SupportsIndex]) -> list[NDArray[Any]]:
        places = [self._locate(index) for index in indices]
        pieces = self._client.read_many([self._range(*place) for place in places])
        return [
            np.frombuffer(piece, self._layouts[shard].dtype).astype(self.dtype)
            for (shard, _), piece in zip(places, pieces, strict=True)
        ]


class TarDataset(_Dataset[Any]):
    """WebDataset samples, each a dict of `__key__`, `__url__` and the bytes for each extension.

    `shards` holds URLs or brace patterns, or is the URL of a wids index (`.json`). Listed shards are indexed
    at once, to count their samples. Those of a wids index are indexed when first read. `transform` is applied
    to each sample.
    """

    def __init__(
        self,
        shards: str | Iterable[str],
        *,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        client: Client | None = None,
    ) -> None:
        self._client = Client() if client is None else client
        self._transform = transform
        self._versions: dict[int, str] = {}
        """The shards whose counts were found to be right."""
        urls = _expand(shards)
        if all(url.partition("?")[0].lower().endswith(".json") for url in urls):
            listed = [shard for url in urls for shard in load_index(self._client, url)]
            self._number([normalize(shard.url) for shard in listed], (shard.nsamples for shard in listed))
        else:
            distinct = list(dict.fromkeys(urls))
            counts = dict(zip(distinct, concurrently(self._count, distinct, _INDEXING_THREADS), strict=True))
            self._number(urls, (counts[url] for url in urls))
        if not len(self):
            raise Invalid(
                f"there is no sample in {redact(urls[0])}, or in any other shard. "
                "A sample's files are named KEY.EXTENSION."
            )

    def _count(self, url: str) -> int:
        index = indexes.index_of(self._client, url)
        if index.defect and index.defect.offset == 0 and self._starts_like_json(url):
            raise Invalid(
                f"{redact(url)} is JSON, not a tar. A wids index must end in .json, and be listed without tars."
            )
        tars.report(url, index.defect)
        return index.sample_count

    def _starts_like_json(self, url: str) -> bool:
        return beginning(self._client, url)[1].removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")

    def _at_hand(self, shard: int) -> TarIndex | None:
        return indexes.at_hand(self._versions[shard]) if shard in self._versions else None

    def _index(self, shard: int) -> TarIndex:
        url = self._urls[shard]
        index = indexes.index_of(self._client, url)
        expected = self._starts[shard + 1] - self._starts[shard]
        if index.sample_count != expected:
            cause = (
                f"The tar is flawed: {index.defect}."
                if index.defect
                else "The index is stale, or the shard was replaced."
            )
            raise Invalid(
                f"{redact(url)}: the index says {expected} samples, but the shard has {index.sample_count}. {cause}"
            )
        tars.report(url, index.defect)
        self._versions[shard] = self._client.version(url)
        return index

    def _samples(self, indices: Iterable[SupportsIndex]) -> list[tuple[str, Sample]]:
        places = [self._locate(index) for index in indices]
        wanted: dict[int, list[int]] = {}
        for shard, number in places:
            wanted.setdefault(shard, []).append(number)
        found: dict[tuple[int, int], Sample] = {}

        def look_up(shard: int, index: TarIndex) -> None:
            found.update({(shard, number): index.sample(number) for number in wanted[shard]})

        missing = []
        for shard in wanted:
            if index := self._at_hand(shard):
                look_up(shard, index)
            else:
                missing.append(shard)
        concurrently(lambda shard: look_up(shard, self._index(shard)), missing, _INDEXING_THREADS)
        return [(self._urls[place[0]], found[place]) for place in places]

    def _ranges(self, indices: Iterable[SupportsIndex]) -> Iterator[tuple[str, int, int]]:
        return (_range(*self._samples([index])[0]) for index in indices)

    def _load(self, indices: Sequence[SupportsIndex]) -> list[Any]:
        samples = self._samples(indices)
        pieces = self._client.read_many([_range(*sample) for sample in samples])
        items = [_unpack(*sample, piece) for sample, piece in zip(samples, pieces, strict=True)]
        return items if self._transform is None else [self._transform(item) for item in items]


def _range(url: str, sample: Sample) -> tuple[str, int, int]:
    first, last = sample.fields[0][1], sample.fields[-1][1]
    return url, first.offset, last.offset + last.size - first.offset


def _unpack(url: str, sample: Sample, data: bytes) -> dict[str, Any]:
    item: dict[str, Any] = {"__key__": sample.key, "__url__": url}
    base = sample.fields[0][1].offset
    for extension, member in sample.fields:
        tars.check_readable(url, member)
        if extension in item:
            raise Invalid(f"{redact(url)}: sample '{printable(sample.key)}' has '{printable(extension)}' twice")
        item[extension] = data[member.offset - base : member.offset - base + member.size]
    return item
