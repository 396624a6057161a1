"""MosaicML Streaming: the index, and the samples of an MDS shard.

A shard is a u32 count n, n + 1 absolute u32 offsets, a JSON config and the samples. A sample is one u32 size
for each column of variable size, then the columns.
"""

import math
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rangefetch.errors import Invalid, printable
from rangefetch.parsers import fields

_VALUE_TYPES = {
    8: "uint8",
    9: "int8",
    16: "uint16",
    17: "int16",
    18: "float16",
    32: "uint32",
    33: "int32",
    34: "float32",
    64: "uint64",
    65: "int64",
    66: "float64",
}


@dataclass(frozen=True, slots=True)
class File:
    name: str
    size: int
    digests: tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True)
class Column:
    name: str
    encoding: str
    size: int | None


@dataclass(frozen=True, slots=True)
class Entry:
    """One file of a dataset. Where `packed` is set, that is the file that the writer uploaded."""

    format: str
    samples: int
    columns: tuple[Column, ...]
    compression: str | None
    raw: File
    packed: File | None


def parse_index(document: dict[str, Any]) -> list[Entry]:
    if document.get("version") != 2:
        raise Invalid(f"version is {printable(repr(document.get('version')), 40)}; expected 2")
    entries = []
    for number, item in enumerate(fields.items(document.get("shards"), "shards")):
        place = f"shards[{number}]"
        shard = fields.table(item, place)
        kind = fields.text(shard.get("format"), f"{place}.format")
        samples = fields.count(shard.get("samples"), f"{place}.samples")
        columns = parse_columns(shard, place) if kind == "mds" else ()
        compression = None
        if shard.get("compression"):
            compression = fields.text(shard["compression"], f"{place}.compression").partition(":")[0]
        # The JSON and CSV formats keep each shard's offsets in a second file.
        for part in ("data", "meta") if shard.get("raw_meta") else ("data",):
            raw = _file(shard.get(f"raw_{part}"), f"{place}.raw_{part}")
            packed = _file(shard.get(f"zip_{part}"), f"{place}.zip_{part}") if compression else None
            entries.append(Entry(kind, samples, columns, compression, raw, packed))
    return entries


def parse_columns(config: dict[str, Any], place: str) -> tuple[Column, ...]:
    names, encodings, sizes = (
        fields.items(config.get(key), f"{place}.{key}") for key in ("column_names", "column_encodings", "column_sizes")
    )
    if not len(names) == len(encodings) == len(sizes):
        raise Invalid(f"{place} has {len(names)} column names, {len(encodings)} encodings and {len(sizes)} sizes")
    return tuple(
        Column(
            fields.text(name, f"{place}.column_names"),
            fields.text(encoding, f"{place}.column_encodings"),
            None if size is None else fields.count(size, f"{place}.column_sizes"),
        )
        for name, encoding, size in zip(names, encodings, sizes, strict=True)
    )


def _file(value: object, place: str) -> File:
    info = fields.table(value, place)
    hashes = fields.table(info.get("hashes") or {}, f"{place}.hashes")
    return File(
        fields.file_name(info.get("basename"), f"{place}.basename"),
        fields.count(info.get("bytes"), f"{place}.bytes"),
        tuple((name, fields.text(digest, f"{place}.hashes").strip().lower()) for name, digest in hashes.items()),
    )


def split_sample(sample: memoryview, columns: tuple[Column, ...]) -> list[memoryview]:
    """The bytes of each column. Raises Invalid unless their sizes add up to the sample's."""
    variable = sum(column.size is None for column in columns)
    position = 4 * variable
    if position > len(sample):
        raise Invalid(f"it has {len(sample)} bytes, too few for the sizes of its {variable} columns")
    stored = iter(struct.unpack_from(f"<{variable}I", sample))
    values = []
    for column in columns:
        size = next(stored) if column.size is None else column.size
        values.append(sample[position : position + size])
        position += size
    if position != len(sample):
        raise Invalid(f"its columns add up to {position} bytes, but its offsets give it {len(sample)}")
    return values


def decode_array(value: memoryview, encoding: str) -> NDArray[Any]:
    """A column of encoding `ndarray[:DTYPE[:SHAPE]]`, flattened and not copied."""
    _, name, shape = (*encoding.split(":"), "", "")[:3]
    position = 0
    try:
        if not name:
            name, position = _VALUE_TYPES.get(value[0], f"code {value[0]}"), 1
        if shape:
            length = math.prod(int(side) for side in shape.split(","))
        else:
            rank, width = divmod(value[position], 4)
            length = math.prod(struct.unpack_from(f"<{rank}{'BHIQ'[width]}", value, position + 1))
            position += 1 + rank * 2**width
    except (IndexError, ValueError, struct.error):
        raise Invalid(f"its {len(value)} bytes hold no shape for '{printable(encoding, 60)}'") from None
    if name not in _VALUE_TYPES.values():
        raise Invalid(f"its array has the unknown dtype '{printable(name, 40)}'")
    dtype = np.dtype(name).newbyteorder("<")
    if length * dtype.itemsize != len(value) - position:
        raise Invalid(f"its array's shape does not fit its {len(value) - position} bytes of {name}")
    return np.frombuffer(value, dtype, offset=position)
