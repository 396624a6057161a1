"""One of Levanter's arrays, block by block.

Opening it with tensorstore would turn a missing file into zeros, which is the very fault to find, and would
bypass the daemon. So the bytes are fetched here, and tensorstore only decodes them, in memory.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rangefetch.check.file import CheckedFile, Damaged
from rangefetch.corpus import locations
from rangefetch.corpus.text import parse_json, read_text
from rangefetch.errors import Invalid, NotFound
from rangefetch.parsers import fields

REBUILD = "Restore the cache from a good copy, or delete it and build it again."

_ABSENT = (2**64 - 1, 2**64 - 1)
_MAX_METADATA = 1 << 20
_MAX_BLOCK = 1 << 23
"""Values in a block. Levanter writes 2**18."""
_MAX_BLOCKS = 1 << 16
"""Blocks in a file. Levanter writes 512."""
_BLOSC_HEADER = 16
_ITEM_SIZES = {"bool": 1, "bfloat16": 2} | {
    f"{kind}{8 * size}": size for kind in ("int", "uint", "float") for size in (1, 2, 4, 8)
}


class OtherLayout(Exception):
    """The array may be sound, but has a layout that Levanter does not write."""


class ZarrLayout(NamedTuple):
    dtype: str
    file_length: int
    block_length: int
    codecs: list[Any]
    index_codecs: list[Any]

    @property
    def blocks(self) -> int:
        return self.file_length // self.block_length

    @property
    def index_size(self) -> int:
        """A u64 offset and a u64 length for each block, then a crc32c."""
        return 16 * self.blocks + 4


class ZarrBlock(NamedTuple):
    start: int
    length: int
    name: str
    span: tuple[int, int] | None
    """Its offset and size in the file; None if it was never written."""


class ZarrArray:
    """`path` is relative to the folder of `ledger`."""

    def __init__(self, ledger: CheckedFile, path: str) -> None:
        self._store = ledger.context.store
        self._folder = locations.folder_of(ledger.shard.location)
        self.path = path
        name = f"{path}/zarr.json"
        try:
            text = read_text(self._store, locations.inside(self._folder, name), _MAX_METADATA)
            layout = _parse_layout(parse_json(text))
        except NotFound:
            raise Damaged("missing", name, "the array's metadata", "no such file", REBUILD) from None
        except Invalid as error:
            raise Damaged("bad-header", name, "zarr metadata", f"that {error}", REBUILD) from None
        if layout is None or layout.dtype not in _ITEM_SIZES:
            raise OtherLayout(f"another layout in {name}")
        self.layout = layout
        self._block_size = layout.block_length * _ITEM_SIZES[layout.dtype]
        self._index = _Decoder("uint64", [layout.blocks, 2], layout.index_codecs, name)
        self._values = _Decoder(layout.dtype, [layout.block_length], layout.codecs, name)

    def blocks(self, length: int) -> Iterator[ZarrBlock]:
        """Those that hold the first `length` values. An absent file counts as one absent block."""
        layout = self.layout
        for number, first in enumerate(range(0, length, layout.file_length)):
            name, end = f"{self.path}/c/{number}", min(length, first + layout.file_length)
            location = locations.inside(self._folder, name)
            if not self._store.exists(location):
                yield ZarrBlock(first, end - first, name, None)
                continue
            room = self._store.size(location) - layout.index_size
            if room < 0:
                expected = f"at least the {layout.index_size:,} bytes of its index"
                raise Damaged("truncated", name, expected, room + layout.index_size, REBUILD)
            index = self._index.decode(self._store.read(location, room, layout.index_size), name)
            for start, (offset, size) in zip(range(first, end, layout.block_length), index.tolist(), strict=False):
                absent = (offset, size) == _ABSENT
                if not absent and (offset + size > room or size > self._block_size + _BLOSC_HEADER):
                    found = f"{size:,} bytes at {offset:,}"
                    raise Damaged("bad-offsets", name, f"a block within its {room:,} bytes", found, REBUILD)
                yield ZarrBlock(start, min(layout.block_length, end - start), name, None if absent else (offset, size))

    def read(self, block: ZarrBlock) -> NDArray[Any]:
        assert block.span is not None
        data = self._store.read(locations.inside(self._folder, block.name), *block.span)
        # Blosc allocates whatever its header claims.
        claimed = int.from_bytes(data[4:8], "little")
        if self.layout.codecs[-1]["name"] == "blosc" and claimed != self._block_size:
            raise Damaged("bad-compression", block.name, f"a block of {self._block_size:,} bytes", claimed, REBUILD)
        return self._values.decode(data, block.name)[: block.length]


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

    def decode(self, data: bytes, name: str) -> NDArray[Any]:
        self._array.kvstore.write(self._key, data).result()
        try:
            return np.asarray(self._array.read().result())
        except ValueError as error:
            advice = f"The file is truncated or corrupt. {REBUILD}"
            raise Damaged("bad-chunk", name, "bytes that decode", _brief(error), advice) from None


def _parse_layout(metadata: object) -> ZarrLayout | None:
    """What an array's zarr.json says, or None if it is sound but not laid out as Levanter does it."""

    def setting(owner: object, place: str) -> dict[str, Any]:
        return fields.table(fields.table(owner, place).get("configuration"), f"{place}.configuration")

    array = fields.table(metadata, "the document")
    dtype = fields.text(array.get("data_type"), "data_type")
    outer = fields.items(setting(array.get("chunk_grid"), "chunk_grid").get("chunk_shape"), "chunk_shape")
    codecs = fields.items(array.get("codecs"), "codecs")
    if len(outer) != 1 or _names(codecs) != ["sharding_indexed"] or array.get("fill_value") != 0:
        return None
    sharding = setting(codecs[0], "codecs[0]")
    inner = fields.items(sharding.get("chunk_shape"), "the codec's chunk_shape")
    if len(inner) != 1:
        raise Invalid(f"the codec's chunk_shape has {len(inner)} dimensions; expected 1")
    layout = ZarrLayout(
        dtype,
        fields.count(outer[0], "chunk_shape"),
        fields.count(inner[0], "the codec's chunk_shape"),
        fields.items(sharding.get("codecs"), "the codec's codecs"),
        fields.items(sharding.get("index_codecs"), "index_codecs"),
    )
    if not 0 < layout.block_length <= layout.file_length or layout.file_length % layout.block_length:
        raise Invalid(f"chunks of {layout.file_length} values cannot hold blocks of {layout.block_length}")
    usual = (
        layout.block_length <= _MAX_BLOCK
        and layout.blocks <= _MAX_BLOCKS
        and _names(layout.codecs) in (["bytes", "blosc"], ["blosc"], ["bytes"])
        and _names(layout.index_codecs) == ["bytes", "crc32c"]
        and sharding.get("index_location", "end") == "end"
        and array.get("chunk_key_encoding")
        in ({"name": "default"}, {"name": "default", "configuration": {"separator": "/"}})
    )
    return layout if usual else None


def _names(codecs: list[Any]) -> list[object]:
    return [fields.table(codec, "a codec").get("name") for codec in codecs]


def _brief(error: Exception) -> str:
    """Without tensorstore's source locations."""
    return f"'{str(error).partition(' [')[0].rpartition('memory://')[2][-200:]}'"
