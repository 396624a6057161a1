"""litdata: the index, and chunks that are plain, or in zstd as a whole, by batches or by samples.

A plain chunk is a u32 count n, n + 1 absolute u32 offsets and the items. An item is one u32 size for each
leaf, then the leaves; under TokensLoader it is bare tokens.
"""

import json
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rangefetch.check.file import CheckedFile, Damaged, Options
from rangefetch.check.format import Format
from rangefetch.check.unpack import ForwardReader, unpack
from rangefetch.check.vocabulary import TOKEN_NAMES, Outliers, SampleScan, arrays, token_columns
from rangefetch.corpus import Shard, locations
from rangefetch.corpus.format import Document
from rangefetch.formats import offsets
from rangefetch.parsers import fields

_FRAMED = b"LDFZ01\0\0"
_FRAMED_HEADER = struct.Struct("<8sHHIII")
_FRAME = np.dtype([("first", "<u4"), ("items", "<u4"), ("start", "<u8"), ("packed", "<u4"), ("length", "<u4")])
_ARROW_FOOTER = b"LDARW01\0"
_NUMPY = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_TORCH = {11: "uint8", 12: "int8", 13: "int16", 14: "int16", 15: "int32", 16: "int32"}
_TORCH |= {17: "int64", 18: "int64", 20: "uint16"}
_INTEGER_LEAVES = {f"no_header_numpy:{code}": name for code, name in enumerate(_NUMPY)} | {
    f"no_header_tensor:{code}": name for code, name in _TORCH.items()
}
"""The dtype of each kind of leaf that is a bare array of integers."""


@dataclass(frozen=True, slots=True)
class ChunkConfig:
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
    config: ChunkConfig

    @property
    def sizes(self) -> tuple[int, int]:
        """Before any compression of the whole file. Old writers left the offset table out of `size`."""
        return self.size, self.size + 4 * (self.items + 2)

    @property
    def packed(self) -> bool:
        """Whether the file is compressed as a whole."""
        return self.config.compression is not None and f".{self.config.compression}." in self.name


def _read(document: Document) -> None:
    shards, folder = [], locations.folder_of(document.location)
    if listed := fields.items(document.json.get("chunks"), "chunks"):
        config = _config(fields.table(document.json.get("config"), "config"))
    for number, item in enumerate(listed):
        place = f"chunks[{number}]"
        entry = fields.table(item, place)
        chunk = Chunk(
            fields.file_name(entry.get("filename"), f"{place}.filename"),
            fields.count(entry.get("chunk_size"), f"{place}.chunk_size"),
            fields.count(entry.get("chunk_bytes"), f"{place}.chunk_bytes"),
            None if entry.get("dim") is None else fields.count(entry["dim"], f"{place}.dim"),
            config,
        )
        sizes = () if chunk.packed else chunk.sizes
        shards.append(Shard(locations.inside(folder, chunk.name), sizes, facts=chunk, source=document.location))
    document.add_as_index(shards)


def _config(config: dict[str, Any]) -> ChunkConfig:
    def word(key: str) -> str:
        return fields.text(config[key], f"config.{key}") if config.get(key) else ""

    leaves = fields.items(config.get("data_format") or [], "config.data_format")
    return ChunkConfig(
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


def _check(file: CheckedFile, chunk: Chunk) -> None:
    file.format = "litdata"
    if variant := _unreadable(file, chunk):
        return file.unchecked("a plain or zstd chunk", variant, "Its samples were not checked.")
    if offsets.too_many(file, chunk.items):
        return None
    file.sample_count, file.token_count = chunk.items, chunk.tokens
    pieces = file.stream() if file.options.scans_samples or chunk.packed else file.lazily()
    reader = ForwardReader(unpack("zstd", pieces) if chunk.packed else pieces)
    if file.head.startswith(_FRAMED):
        file.format = "litdata (zstd)"
        table, frames = _framed_tables(file, chunk, reader)
        return _items(file, chunk, table, ForwardReader(_unframe(reader, frames)))
    table = offsets.read_table(reader, chunk.items)
    if table[0] != reader.position:
        raise Damaged("bad-offsets", "sample 0", f"a start at byte {reader.position:,}", int(table[0]))
    size = file.size
    if chunk.packed:
        file.format = "litdata (zstd)"
        size = int(table[-1]) if table[-1] in chunk.sizes else chunk.size
    offsets.require_end(table, size)
    _items(file, chunk, table, reader)
    if chunk.packed:
        offsets.require_length(reader, size)
    return None


def _unreadable(file: CheckedFile, chunk: Chunk) -> str | None:
    config = chunk.config
    if config.encrypted:
        return "an encrypted one"
    if config.loader not in ("", "PyTreeLoader", "TokensLoader"):
        return f"one for {config.loader}"
    if config.compression is not None and config.compression.partition(":")[0] != "zstd":
        return f"the compression '{config.compression}'"
    if file.head.startswith(_FRAMED[:4]) and not file.head.startswith(_FRAMED + b"\1\0"):
        return "a newer kind of zstd framing" if file.size > 10 else None
    tail = min(file.size, len(_ARROW_FOOTER))
    if file.context.store.read(file.shard.location, file.size - tail, tail) == _ARROW_FOOTER:
        return "rows in Arrow format"
    return None


def _framed_tables(file: CheckedFile, chunk: Chunk, reader: ForwardReader) -> tuple[NDArray[Any], NDArray[Any]]:
    """The offsets count unpacked bytes from the first item. Each frame is a zstd stream of whole items."""
    *_, items, _, count = _FRAMED_HEADER.unpack(reader.take(_FRAMED_HEADER.size, "its header"))
    offsets.require_count(items, chunk.items)
    if not 0 < count <= items:
        raise Damaged("bad-header", "its header", f"1 to {items:,} frames", count)
    table = offsets.read_offsets(reader, items)
    frames = np.frombuffer(reader.take(count * _FRAME.itemsize, "its table of frames"), _FRAME)
    position, item = reader.position, 0
    for number, frame in enumerate(frames):
        first, held, start, packed, length = frame.item()
        fits = (first, start) == (item, position) and first + held <= items
        if not fits or length != table[first + held] - table[first]:
            expected = f"a frame at byte {position:,} that holds the items from {item:,} on"
            raise Damaged("bad-offsets", f"frame {number:,}", expected, "another place or length")
        position, item = position + packed, item + held
    offsets.require_count(item, items)
    if position != file.size:
        code = "truncated" if position > file.size else "bad-offsets"
        raise Damaged(code, "", f"frames up to byte {position:,}", f"the end at {file.size:,}")
    return table, frames


def _unframe(reader: ForwardReader, frames: NDArray[Any]) -> Iterator[bytes]:
    for frame in frames:
        inner = ForwardReader(unpack("zstd", map(bytes, reader.pieces(int(frame["packed"])))))
        yield from map(bytes, inner.pieces(int(frame["length"])))
        offsets.require_length(inner, int(frame["length"]))


def _items(file: CheckedFile, chunk: Chunk, table: NDArray[Any], reader: ForwardReader) -> None:
    config = chunk.config
    each_packed = config.compression is not None and config.compression_level == "sample"
    dtypes = {at: np.dtype(_INTEGER_LEAVES[leaf]) for at, leaf in enumerate(config.leaves) if leaf in _INTEGER_LEAVES}
    bare = config.loader == "TokensLoader" or (not config.loader and chunk.tokens is not None)
    if bare and 0 in dtypes and not each_packed:
        return _bare_tokens(file, chunk, int(table[-1] - table[0]), dtypes[0], reader)
    with SampleScan(file) as scan:
        if not file.options.scans_samples:
            return None
        columns = [at for at in token_columns(config.leaf_names, list(dtypes)) if at in dtypes]
        if bare or not columns:
            expected = f"a flat array of integers called {' or '.join(TOKEN_NAMES)}"
            return file.unchecked(expected, ", ".join(config.leaves) or "none", "No token was scanned.")
        for number, item in offsets.samples(file, reader, table):
            if each_packed:
                item = ForwardReader(unpack("zstd", iter([bytes(item)]))).read(offsets.MAX_SAMPLE)
            leaves = _leaves(item, len(config.leaves), number)
            for at in columns:
                if len(leaves[at]) % dtypes[at].itemsize:
                    found = f"{len(leaves[at]):,} bytes"
                    raise Damaged("bad-sample", f"sample {number:,}", f"an array of {dtypes[at].name}", found)
                scan.feed(number, np.frombuffer(leaves[at], dtypes[at]))
    return None


def _leaves(item: memoryview, count: int, number: int) -> list[memoryview]:
    position, leaves = 4 * count, []
    for size in struct.unpack_from(f"<{count}I", item) if position <= len(item) else ():
        leaves.append(item[position : position + size])
        position += size
    if position != len(item):
        raise Damaged("bad-sample", f"sample {number:,}", f"leaves that add up to {len(item):,} bytes", position)
    return leaves


def _bare_tokens(file: CheckedFile, chunk: Chunk, length: int, dtype: np.dtype[Any], reader: ForwardReader) -> None:
    """TokensLoader cuts blocks of its own size out of all the items together, so no item is too long."""
    if chunk.tokens is not None and chunk.tokens * dtype.itemsize != length:
        expected = f"{chunk.tokens:,} tokens of {dtype.name}, as dim in its index says"
        raise Damaged("wrong-count", "", expected, length // dtype.itemsize)
    if file.options.vocab_size is not None:
        outliers, start = Outliers(file.options.vocab_size), 0
        for values in arrays(reader.pieces(length), dtype):
            outliers.feed(values, lambda at: f"token {start + at:,}")  # noqa: B023
            start += len(values)
        outliers.report(file)


def _reads_little(shard: Shard, options: Options) -> bool:
    return isinstance(shard.facts, Chunk) and not (shard.facts.packed or options.scans_samples)


FORMAT = Format(
    checks="offsets and counts",
    reads_little=_reads_little,
    index_name="index.json",
    index_key="chunks (litdata)",
    json_keys=r'"chunks"\s*:\s*\[',
    recognise_json=lambda root, name: "chunks" in root and (name == "index.json" or "config" in root),
    read=_read,
    check_listed={Chunk: _check},
)
