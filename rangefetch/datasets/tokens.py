"""A dataset of token sequences."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rangefetch.client.arrays import layout_of, size_and_head
from rangefetch.client.client import Client
from rangefetch.client.plans import Read
from rangefetch.client.threads import concurrently
from rangefetch.datasets.sharded import ShardedDataset, expand_shards
from rangefetch.errors import Invalid, printable
from rangefetch.parsers import npy
from rangefetch.urls import redact

_SIZING_THREADS = 64


class TokenDataset(ShardedDataset[NDArray[Any]]):
    """Sequences of `sequence_length` tokens, numbered as OLMo does: shard by shard, without each shard's tail.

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
        urls = expand_shards(shards)
        distinct = list(dict.fromkeys(urls))
        heads = concurrently(partial(size_and_head, self._client), distinct, _SIZING_THREADS)
        # Headers are parsed in this thread: NumPy uses `ast`, which is not thread-safe in some Python releases.
        found = [layout_of(self._client, url, wanted, *start) for url, start in zip(distinct, heads, strict=True)]
        layouts = dict(zip(distinct, found, strict=True))
        self.dtype = found[0].dtype.newbyteorder("=")
        for url, layout in layouts.items():
            if not layout.row_major:
                raise Invalid(f"{redact(url)} is in Fortran order, so its sequences are not contiguous")
            if layout.dtype.newbyteorder("=") != self.dtype:
                raise Invalid(f"{redact(url)} holds {layout.dtype}, but {redact(urls[0])} holds {self.dtype}")
        self._layouts = [layouts[url] for url in urls]
        self._set_shards(urls, (layout.count // self.sequence_length for layout in self._layouts))
        if not len(self):
            longest = max(layout.count for layout in found)
            raise Invalid(f"no shard holds a sequence of {sequence_length} tokens: the longest has {longest}")

    def _range(self, shard: int, number: int) -> Read:
        length = self.sequence_length * self.dtype.itemsize
        return self._urls[shard], self._layouts[shard].offset + number * length, length

    def _range_of(self, index: SupportsIndex) -> Read:
        return self._range(*self._locate(index))

    def _load(self, indices: Sequence[SupportsIndex]) -> list[NDArray[Any]]:
        places = [self._locate(index) for index in indices]
        pieces = self._client.read_many([self._range(*place) for place in places])
        return [
            np.frombuffer(piece, self._layouts[shard].dtype).astype(self.dtype)
            for (shard, _), piece in zip(places, pieces, strict=True)
        ]
