"""A dataset of the samples in tars."""

import codecs
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, SupportsIndex

from rangefetch.client import indexes, tars
from rangefetch.client.arrays import size_and_head
from rangefetch.client.client import Client, SharingClient
from rangefetch.client.plans import Read
from rangefetch.client.threads import concurrently
from rangefetch.datasets.sharded import ShardedDataset
from rangefetch.datasets.shards import Shards, expand_shards
from rangefetch.datasets.wids import load_index
from rangefetch.errors import Invalid, printable
from rangefetch.parsers.samples import Sample
from rangefetch.parsers.tar_index import TarIndex
from rangefetch.urls import normalize, redact

_INDEXING_THREADS = 8  # Each holds megabytes of its tar.


class TarDataset(ShardedDataset[Any]):
    """WebDataset samples, each a dict of `__key__`, `__url__` and the bytes for each extension.

    `shards` holds URLs, patterns, prefixes or a lock, or is the URL of a wids index (`.json`). A shard is indexed at
    once, to count its samples, unless a lock or an index has the count. `transform` is applied to each sample.
    """

    def __init__(
        self,
        shards: Shards,
        *,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        client: Client | None = None,
    ) -> None:
        self._client = SharingClient() if client is None else client
        self._transform = transform
        self._versions: dict[int, str] = {}
        """The version of each shard whose count of samples has been checked."""
        urls, locked = expand_shards(shards, self._client, (".tar",))
        self._sizes: dict[str, int | None] = {}
        self._digests = {url: list(file.digests.items()) for url, file in locked.items()}
        if all(url.partition("?")[0].lower().endswith(".json") for url in urls):
            listed = [shard for url in urls for shard in load_index(self._client, url)]
            named = [(normalize(shard.url), shard) for shard in listed]
            self._sizes = {url: shard.filesize for url, shard in named}
            self._digests = {url: [("md5", shard.md5sum)] for url, shard in named if shard.md5sum}
            self._set_shards([url for url, _ in named], (shard.nsamples for shard in listed), {})
        else:
            counts = {url: file.samples for url, file in locked.items() if file.samples is not None}
            unknown = [url for url in dict.fromkeys(urls) if url not in counts]
            counts.update(zip(unknown, concurrently(self._count, unknown, _INDEXING_THREADS), strict=True))
            self._set_shards(urls, (counts[url] for url in urls), locked)
        if not len(self):
            raise Invalid(
                f"there is no sample in {redact(urls[0])}, or in any other shard. "
                "A sample's files are named KEY.EXTENSION."
            )

    def _verified_index(self, url: str) -> TarIndex:
        """The scan reads most of a tar, so the daemon first compares all of it, once for all workers."""
        if (size := self._sizes.get(url)) not in (None, found := self._client.size(url)):
            raise Invalid(
                f"{redact(url)}: the index says {size:,} bytes, but the shard has {found:,}. "
                "The index is stale, or the shard was cut or replaced."
            )
        if digests := self._digests.get(url):
            self._client.control.require_digests(url, self._client.version(url), digests)
        return indexes.index_of(self._client, self._client.control, url)

    def _count(self, url: str) -> int:
        index = self._verified_index(url)
        if index.defect and index.defect.offset == 0 and self._starts_like_json(url):
            raise Invalid(
                f"{redact(url)} is JSON, not a tar. A wids index must end in .json, and be listed without tars."
            )
        if index.defect and not index.defect.fatal:
            raise Invalid(
                f"{tars.in_words(url, index.defect)} If it is whole, give the dataset a wids index, or a lock from "
                "rangefetch lock --checksums, which confirm its number of samples."
            )
        tars.report_defect(url, index.defect)
        return index.sample_count

    def _starts_like_json(self, url: str) -> bool:
        return size_and_head(self._client, url)[1].removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")

    def _index(self, shard: int) -> TarIndex:
        url = self._urls[shard]
        index = self._verified_index(url)
        expected = self._starts[shard + 1] - self._starts[shard]
        if index.sample_count != expected:
            cause = "The index is stale, or the shard was replaced."
            if index.defect:
                cause = f"The tar is flawed: {index.defect}."
            raise Invalid(
                f"{redact(url)}: the index says {expected} samples, but the shard has {index.sample_count}. {cause}"
            )
        tars.report_defect(url, index.defect)
        self._versions[shard] = self._client.version(url)
        return index

    def _samples(self, indices: Iterable[SupportsIndex]) -> list[tuple[str, Sample]]:
        places = [self._locate(index) for index in indices]
        self._require_locked(self._urls[shard] for shard, _ in places)
        wanted: dict[int, list[int]] = {}
        for shard, number in places:
            wanted.setdefault(shard, []).append(number)
        found: dict[tuple[int, int], Sample] = {}

        def look_up(shard: int, index: TarIndex) -> None:
            found.update({(shard, number): index.sample(number) for number in wanted[shard]})

        missing = []
        for shard in wanted:
            if shard in self._versions and (index := indexes.recent.get(self._versions[shard])):
                look_up(shard, index)
            else:
                missing.append(shard)
        concurrently(lambda shard: look_up(shard, self._index(shard)), missing, _INDEXING_THREADS)
        return [(self._urls[place[0]], found[place]) for place in places]

    def _range_of(self, index: SupportsIndex) -> Read:
        return _range(*self._samples([index])[0])

    def _load(self, indices: Sequence[SupportsIndex]) -> Iterator[Any]:
        samples = self._samples(indices)
        pieces = self._client.read_many([_range(*sample) for sample in samples])
        items = (_unpack(*sample, piece) for sample, piece in zip(samples, pieces, strict=True))
        return items if self._transform is None else (self._transform(item) for item in items)


def _range(url: str, sample: Sample) -> Read:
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
