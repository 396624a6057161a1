"""A Levanter cache: its ledger, and the layout of its zarr arrays.

Each field is a folder with the arrays `offsets` and `data`. offsets[0] is the number of rows, and
offsets[i + 1] is where row i ends in `data`. An array is a run of files `c/<number>`, each holding many
compressed blocks and, at its end, their index. A file or a block that is absent reads as zeros.
"""

from dataclasses import dataclass
from typing import Any

from rangefetch.errors import Invalid, printable
from rangefetch.parsers import fields

LEDGER = "shard_ledger.json"
ARRAYS = ("offsets", "data", "shapes")

MAX_BLOCK = 1 << 23
"""Values in a block. Levanter writes 2**18."""
MAX_BLOCKS = 1 << 16
"""Blocks in a file. Levanter writes 512."""


@dataclass(frozen=True, slots=True)
class Ledger:
    rows: int
    finished: bool
    shard_rows: dict[str, int]
    finished_shards: tuple[str, ...]
    field_counts: dict[str, int]
    sharded: bool
    """Whether each shard stayed a cache of its own, in the folder of its name."""
    shard_field_counts: dict[str, dict[str, int]]


@dataclass(frozen=True, slots=True)
class Layout:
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


def parse_ledger(document: dict[str, Any]) -> Ledger:
    def counts(value: object, place: str) -> dict[str, int]:
        named = fields.table(value or {}, place)
        return {name: fields.count(count, f"{place}.{printable(name, 60)}") for name, count in named.items()}

    sharded = document.get("layout") == "sharded"
    finished_shards = fields.items(document.get("finished_shards") or [], "finished_shards")
    by_shard = fields.table(document.get("field_counts_by_shard") or {}, "field_counts_by_shard")
    ledger = Ledger(
        fields.count(document.get("total_num_rows"), "total_num_rows"),
        fields.flag(document.get("is_finished", False), "is_finished"),
        counts(document.get("shard_rows"), "shard_rows"),
        tuple(fields.file_name(name, "finished_shards") if sharded else str(name) for name in finished_shards),
        counts(document.get("field_counts"), "field_counts"),
        sharded,
        {name: counts(value, "field_counts_by_shard") for name, value in by_shard.items()},
    )
    for named in (ledger.field_counts, *ledger.shard_field_counts.values()):
        for name in filter(None, named):
            fields.file_name(name, "a key of field_counts")
    return ledger


def parse_layout(metadata: object) -> Layout | None:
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
    layout = Layout(
        dtype,
        fields.count(outer[0], "chunk_shape"),
        fields.count(inner[0], "the codec's chunk_shape"),
        fields.items(sharding.get("codecs"), "the codec's codecs"),
        fields.items(sharding.get("index_codecs"), "index_codecs"),
    )
    if not 0 < layout.block_length <= layout.file_length or layout.file_length % layout.block_length:
        raise Invalid(f"chunks of {layout.file_length} values cannot hold blocks of {layout.block_length}")
    usual = (
        layout.block_length <= MAX_BLOCK
        and layout.blocks <= MAX_BLOCKS
        and _names(layout.codecs) in (["bytes", "blosc"], ["blosc"], ["bytes"])
        and _names(layout.index_codecs) == ["bytes", "crc32c"]
        and sharding.get("index_location", "end") == "end"
        and array.get("chunk_key_encoding")
        in ({"name": "default"}, {"name": "default", "configuration": {"separator": "/"}})
    )
    return layout if usual else None


def _names(codecs: list[Any]) -> list[object]:
    return [fields.table(codec, "a codec").get("name") for codec in codecs]
