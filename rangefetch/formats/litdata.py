"""litdata's index.

A plain chunk is a u32 count n, n + 1 absolute u32 offsets and the items. An item is one u32 size for each
leaf, then the leaves; under TokensLoader it is bare tokens.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rangefetch.parsers import fields

_NUMPY = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_TORCH = {11: "uint8", 12: "int8", 13: "int16", 14: "int16", 15: "int32", 16: "int32"}
_TORCH |= {17: "int64", 18: "int64", 20: "uint16"}
INTEGER_LEAVES = {f"no_header_numpy:{code}": name for code, name in enumerate(_NUMPY)} | {
    f"no_header_tensor:{code}": name for code, name in _TORCH.items()
}
"""The dtype of each kind of leaf that is a bare array of integers."""


@dataclass(frozen=True, slots=True)
class Config:
    loader: str
    leaves: tuple[str, ...]
    leaf_names: tuple[str, ...]
    """The key of each leaf; empty where it has none."""
    compression: str | None
    compression_level: str
    """What one compressed frame holds: a chunk, a batch or a sample."""
    encrypted: bool


@dataclass(frozen=True, slots=True)
class Chunk:
    name: str
    items: int
    size: int
    tokens: int | None
    config: Config

    @property
    def sizes(self) -> tuple[int, int]:
        """Before any compression of the whole file. Old writers left the offset table out of `size`."""
        return self.size, self.size + 4 * (self.items + 2)

    @property
    def packed(self) -> bool:
        """Whether the file is compressed as a whole."""
        return self.config.compression is not None and f".{self.config.compression}." in self.name


def parse_index(document: dict[str, Any]) -> list[Chunk]:
    listed = fields.items(document.get("chunks"), "chunks")
    if not listed:
        return []
    config = _config(fields.table(document.get("config"), "config"))
    chunks = []
    for number, item in enumerate(listed):
        place = f"chunks[{number}]"
        chunk = fields.table(item, place)
        chunks.append(
            Chunk(
                fields.file_name(chunk.get("filename"), f"{place}.filename"),
                fields.count(chunk.get("chunk_size"), f"{place}.chunk_size"),
                fields.count(chunk.get("chunk_bytes"), f"{place}.chunk_bytes"),
                None if chunk.get("dim") is None else fields.count(chunk["dim"], f"{place}.dim"),
                config,
            )
        )
    return chunks


def _config(config: dict[str, Any]) -> Config:
    def word(key: str) -> str:
        return fields.text(config[key], f"config.{key}") if config.get(key) else ""

    leaves = fields.items(config.get("data_format") or [], "config.data_format")
    return Config(
        word("item_loader"),
        tuple(fields.text(leaf, "config.data_format") for leaf in leaves),
        _leaf_names(word("data_spec"), len(leaves)),
        word("compression") or None,
        word("compression_level") or "chunk",
        bool(config.get("encryption")),
    )


def _leaf_names(spec: str, count: int) -> tuple[str, ...]:
    """`spec` is the JSON of a PyTorch tree, in which a dict's context is the JSON of its keys."""

    def walk(node: Any, name: str) -> Iterator[str]:
        if node["type"] is None:
            yield name
        keys = json.loads(node["context"]) if node["type"] == "builtins.dict" else None
        for number, child in enumerate(node["children_spec"]):
            yield from walk(child, str(keys[number]) if keys else name)

    try:
        names = tuple(walk(json.loads(spec)[1], ""))
    except (ValueError, LookupError, TypeError, RecursionError):
        names = ()
    return names if len(names) == count else ("",) * count
