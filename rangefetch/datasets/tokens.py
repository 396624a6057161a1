"""A dataset of token sequences."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rangefetch.client.arrays import layout_of, size_and_head
from rangefetch.client.client import Client, SharingClient
from rangefetch.client.plans import Read
from rangefetch.client.threads import concurrently
from rangefetch.datasets.dataset import whole
from rangefetch.datasets.sharded import ShardedDataset
from rangefetch.datasets.shards import Shards, expand_shards
from rangefetch.errors import Invalid
from rangefetch.parsers import npy
from rangefetch.protocol.lock import LockedFile
from rangefetch.urls import redact

_SIZING_THREADS = 64


class TokenDataset(ShardedDataset[NDArray[Any]]):
    """Sequences of `sequence_length` tokens, numbered as OLMo does: shard by shard, without each shard's tail.

    `shards` holds URLs, patterns, prefixes or a lock, of `.npy`, llm.c or headerless files. The last need `dtype`.
    Sequences begin `stride` tokens apart, from the byte `offset` of each file or else from the end of its header.
    """

    def __init__(
        self,
        shards: Shards,
        sequence_length: int,
        dtype: DTypeLike | None = None,
        *,
        stride: int | None = None,
        offset: int | None = None,
        client: Client | None = None,
    ) -> None:
        self.sequence_length = whole("sequence_length", sequence_length, 1)
        self._stride = step = self.sequence_length if stride is None else whole("stride", stride, 1)
        offset = None if offset is None else whole("offset", offset, 0)
        wanted = None if dtype is None else npy.parse_dtype(dtype)
        self._client = SharingClient() if client is None else client
        urls, locked = expand_shards(shards, self._client, (".npy", ".bin"))
        distinct = list(dict.fromkeys(urls))
        unknown = [url for url in distinct if url not in locked or locked[url].array is None]
        heads = dict(
            zip(unknown, concurrently(partial(size_and_head, self._client), unknown, _SIZING_THREADS), strict=True)
        )
        # Headers are parsed in this thread: NumPy uses `ast`, which is not thread-safe in some Python releases.
        found = [
            layout_of(self._client, url, wanted, *heads[url], offset)
            if url in heads
            else _locked_layout(locked[url], wanted, offset)
            for url in distinct
        ]
        layouts = dict(zip(distinct, found, strict=True))
        self.dtype = found[0].dtype.newbyteorder("=")
        for url, layout in layouts.items():
            if not layout.row_major:
                raise Invalid(f"{redact(url)} is in Fortran order, so its sequences are not contiguous")
            if layout.dtype.newbyteorder("=") != self.dtype:
                raise Invalid(f"{redact(url)} holds {layout.dtype}, but {redact(urls[0])} holds {self.dtype}")
        self._layouts = [layouts[url] for url in urls]
        self._set_shards(
            urls, (max((one.count - self.sequence_length) // step + 1, 0) for one in self._layouts), locked
        )
        if not len(self):
            longest = max(layout.count for layout in found)
            raise Invalid(f"no shard holds a sequence of {sequence_length} tokens: the longest has {longest}")

    def _facts(self) -> dict[str, object]:
        shape = {"sequence_length": self.sequence_length, "stride": self._stride, "offset": self._layouts[0].offset}
        return super()._facts() | shape | {"dtype": self.dtype.name}

    def _range(self, shard: int, number: int) -> Read:
        first, width = number * self._stride, self.dtype.itemsize
        return self._urls[shard], self._layouts[shard].offset + first * width, self.sequence_length * width

    def _range_of(self, index: SupportsIndex) -> Read:
        return self._range(*self._locate(index))

    def _sequence(self, shard: int, number: int) -> NDArray[Any]:
        url, offset, length = self._range(shard, number)
        self._client.read_into(url, offset, memory := np.empty(length, np.uint8))
        return memory.view(self._layouts[shard].dtype).astype(self.dtype, copy=False)

    def _load(self, indices: Sequence[SupportsIndex]) -> Iterator[NDArray[Any]]:
        places = [self._locate(index) for index in indices]
        self._require_locked(self._urls[shard] for shard, _ in places)
        if len(places) == 1:
            return iter([self._sequence(*places[0])])
        pieces = self._client.read_many([self._range(*place) for place in places])
        return (
            np.frombuffer(piece, self._layouts[shard].dtype).astype(self.dtype)
            for (shard, _), piece in zip(places, pieces, strict=True)
        )


def _locked_layout(file: LockedFile, wanted: np.dtype[Any] | None, offset: int | None) -> npy.Layout:
    try:
        header = (
            npy.Layout(npy.parse_dtype(file.array[0]), (file.array[2],), False, file.array[1]) if file.array else None
        )
        return npy.complete_layout(header, file.size, wanted, offset)
    except Invalid as error:
        raise Invalid(f"{redact(file.url)}: {error}") from None
