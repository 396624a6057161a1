"""One of Levanter's arrays, block by block.

Opening it with tensorstore would turn a missing file into zeros, which is the very fault to find, and would
bypass the daemon. So the bytes are fetched here, and tensorstore only decodes them, in memory.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rangefetch.check.subject import Damaged, Subject
from rangefetch.corpus import kinds, locations
from rangefetch.errors import Invalid, NotFound
from rangefetch.formats import levanter

REBUILD = "Restore the cache from a good copy, or delete it and build it again."

_ABSENT = (2**64 - 1, 2**64 - 1)
_MAX_METADATA = 1 << 20
_BLOSC_HEADER = 16
_ITEM_SIZES = {"bool": 1, "bfloat16": 2} | {
    f"{kind}{8 * size}": size for kind in ("int", "uint", "float") for size in (1, 2, 4, 8)
}


class Unreadable(Exception):
    """The array may be sound, but is not one that we can read."""


class Block(NamedTuple):
    start: int
    length: int
    file: str
    span: tuple[int, int] | None
    """Its offset and size in the file; None if it was never written."""


class Array:
    """`path` is relative to the ledger, which is the subject."""

    def __init__(self, subject: Subject, path: str) -> None:
        self._store = subject.context.store
        self._folder = locations.folder_of(subject.shard.location)
        self.path = path
        name = f"{path}/zarr.json"
        try:
            location = locations.inside(self._folder, name)
            text = self._store.read(location, 0, min(self._store.size(location), _MAX_METADATA))
            layout = levanter.parse_layout(kinds.parse_json(kinds.decode(text)))
        except NotFound:
            raise Damaged("missing", name, "the array's metadata", "no such file", REBUILD) from None
        except Invalid as error:
            raise Damaged("bad-header", name, "zarr metadata", f"that {error}", REBUILD) from None
        if layout is None or layout.dtype not in _ITEM_SIZES:
            raise Unreadable(f"another layout in {name}")
        self.layout = layout
        self._block_size = layout.block_length * _ITEM_SIZES[layout.dtype]
        self._index = _Decoder("uint64", [layout.blocks, 2], layout.index_codecs, name)
        self._values = _Decoder(layout.dtype, [layout.block_length], layout.codecs, name)

    def blocks(self, length: int) -> Iterator[Block]:
        """Those that hold the first `length` values. An absent file counts as one absent block."""
        layout = self.layout
        for number, first in enumerate(range(0, length, layout.file_length)):
            file, end = f"{self.path}/c/{number}", min(length, first + layout.file_length)
            location = locations.inside(self._folder, file)
            if not self._store.exists(location):
                yield Block(first, end - first, file, None)
                continue
            room = self._store.size(location) - layout.index_size
            if room < 0:
                expected = f"at least the {layout.index_size:,} bytes of its index"
                raise Damaged("truncated", file, expected, room + layout.index_size, REBUILD)
            index = self._index.decode(self._store.read(location, room, layout.index_size), file)
            for start, (offset, size) in zip(range(first, end, layout.block_length), index.tolist(), strict=False):
                absent = (offset, size) == _ABSENT
                if not absent and (offset + size > room or size > self._block_size + _BLOSC_HEADER):
                    found = f"{size:,} bytes at {offset:,}"
                    raise Damaged("bad-offsets", file, f"a block within its {room:,} bytes", found, REBUILD)
                yield Block(start, min(layout.block_length, end - start), file, None if absent else (offset, size))

    def read(self, block: Block) -> NDArray[Any]:
        assert block.span is not None
        data = self._store.read(locations.inside(self._folder, block.file), *block.span)
        # Blosc allocates whatever its header claims.
        claimed = int.from_bytes(data[4:8], "little")
        if self.layout.codecs[-1]["name"] == "blosc" and claimed != self._block_size:
            raise Damaged("bad-compression", block.file, f"a block of {self._block_size:,} bytes", claimed, REBUILD)
        return self._values.decode(data, block.file)[: block.length]


class _Decoder:
    """An array in memory whose only chunk is whatever is to be decoded."""

    def __init__(self, dtype: str, shape: list[int], codecs: list[Any], source: str) -> None:
        import tensorstore

        grid = {"name": "regular", "configuration": {"chunk_shape": shape}}
        metadata = {"shape": shape, "data_type": dtype, "chunk_grid": grid, "codecs": codecs}
        self._key = "c" + "/0" * len(shape)
        try:
            spec = {"driver": "zarr3", "kvstore": "memory://", "metadata": metadata}
            self._array = tensorstore.open(spec, create=True).result()
        except (ValueError, TypeError, OverflowError, RuntimeError) as error:
            raise Damaged("bad-header", source, "valid codecs", _brief(error), REBUILD) from None

    def decode(self, data: bytes, file: str) -> NDArray[Any]:
        self._array.kvstore.write(self._key, data).result()
        try:
            return np.asarray(self._array.read().result())
        except ValueError as error:
            advice = f"The file is truncated or corrupt. {REBUILD}"
            raise Damaged("bad-chunk", file, "bytes that decode", _brief(error), advice) from None


def _brief(error: Exception) -> str:
    """Without tensorstore's source locations."""
    return f"'{str(error).partition(' [')[0].rpartition('memory://')[2][-200:]}'"
