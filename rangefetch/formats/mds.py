"""MosaicML Streaming: the index, and the samples of an MDS shard.

A shard is a u32 count n, n + 1 absolute u32 offsets, a JSON config and the samples. A sample is one u32 size
for each column of variable size, then the columns.
"""

import json
import math
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rangefetch.check.file import CheckedFile, Damaged, Options
from rangefetch.check.format import Format
from rangefetch.check.unpack import CODECS, ForwardReader, unpack
from rangefetch.check.vocabulary import TOKEN_NAMES, SampleScan, token_columns
from rangefetch.corpus import Shard, locations
from rangefetch.corpus.format import Claim, Document
from rangefetch.digests import Digests
from rangefetch.errors import Invalid, printable
from rangefetch.formats import offsets
from rangefetch.parsers import fields

_MAX_CONFIG = 16 << 20
_VALUE_TYPES = {8: "uint8", 9: "int8"} | {
    bits + at: f"{kind}{bits}" for bits in (16, 32, 64) for at, kind in enumerate(("uint", "int", "float"))
}


@dataclass(frozen=True, slots=True)
class Column:
    name: str
    encoding: str
    size: int | None


@dataclass(frozen=True, slots=True)
class MdsShard:
    format: str
    samples: int
    columns: tuple[Column, ...]
    raw: Shard
    """The file once unpacked."""
    codec: str | None = None


def _read(document: Document) -> None:
    if (version := document.json.get("version")) != 2:
        raise Invalid(f"version is {printable(repr(version), 40)}; expected 2")
    shards = []
    for number, item in enumerate(fields.items(document.json.get("shards"), "shards")):
        place = f"shards[{number}]"
        entry = fields.table(item, place)
        kind = fields.text(entry.get("format"), f"{place}.format")
        samples = fields.count(entry.get("samples"), f"{place}.samples")
        columns = _columns(entry, place) if kind == "mds" else ()
        codec = entry.get("compression") and fields.text(entry["compression"], f"{place}.compression").partition(":")[0]
        # The JSON and CSV formats keep each shard's offsets in a second file.
        for part in ("data", "meta") if entry.get("raw_meta") else ("data",):
            raw = _file(entry.get(f"raw_{part}"), f"{place}.raw_{part}", document.location)
            forms = [replace(raw, facts=MdsShard(kind, samples, columns, raw))]
            if codec:
                packed = _file(entry.get(f"zip_{part}"), f"{place}.zip_{part}", document.location)
                forms.insert(0, replace(packed, facts=MdsShard(kind, samples, columns, raw, codec)))
            # Streaming unpacks a local copy in place, and then keeps the packed file only if asked to.
            shards += [form for form in forms if not form.remote and os.path.exists(form.location)] or forms[:1]
    document.add_as_index(shards)


def _columns(config: dict[str, Any], place: str) -> tuple[Column, ...]:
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


def _file(value: object, place: str, index: str) -> Shard:
    info = fields.table(value, place)
    hashes = fields.table(info.get("hashes") or {}, f"{place}.hashes")
    return Shard(
        locations.inside(locations.folder_of(index), fields.file_name(info.get("basename"), f"{place}.basename")),
        (fields.count(info.get("bytes"), f"{place}.bytes"),),
        tuple((name, fields.text(digest, f"{place}.hashes").strip().lower()) for name, digest in hashes.items()),
        source=index,
    )


def _check_unlisted(file: CheckedFile) -> None:
    file.format = "MDS"
    file.unchecked("an index that lists it", "none", "Check the dataset's index.json.")


def _check(file: CheckedFile, entry: MdsShard) -> None:
    file.format, codec = "MDS", entry.codec
    if entry.format != "mds" or (codec and codec not in CODECS):
        found = f"the format '{entry.format}'" if entry.format != "mds" else f"the compression '{codec}'"
        return file.unchecked("MDS, plain or in zstd, gz or bz2", found, "Its samples were not checked.")
    if offsets.too_many(file, entry.samples):
        return None
    file.sample_count = entry.samples
    if codec is None:
        pieces = file.stream() if file.options.scans_samples else file.lazily()
        return _check_samples(file, entry, ForwardReader(pieces), file.size)
    file.format = f"MDS ({codec})"
    digests = Digests(() if file.options.structure_only else entry.raw.digests)

    def unpacked() -> Iterator[bytes]:
        for piece in unpack(codec, file.stream()):
            digests.update(piece)
            yield piece

    reader = ForwardReader(unpacked())
    _check_samples(file, entry, reader, entry.raw.sizes[0])
    offsets.require_length(reader, entry.raw.sizes[0])
    if wrong := digests.mismatch():
        expected = f"the {wrong.algorithm} digest {wrong.expected}, as its index says"
        file.error("wrong-digest", "once unpacked", expected, wrong.found)
    return None


def _check_samples(file: CheckedFile, entry: MdsShard, reader: ForwardReader, size: int) -> None:
    table = offsets.read_table(reader, entry.samples)
    length = int(table[0]) - reader.position
    if not 0 < length <= _MAX_CONFIG:
        raise Damaged("bad-offsets", "sample 0", f"a start soon after byte {reader.position:,}", int(table[0]))
    _compare_config(reader.take(length, "its config"), entry.columns)
    offsets.require_end(table, size)
    with SampleScan(file) as scan:
        if not file.options.scans_samples:
            return
        columns = _token_columns(file, entry.columns)
        for number, sample in offsets.samples(file, reader, table):
            try:
                values = _split_sample(sample, entry.columns)
                for at in columns:
                    scan.feed(number, _tokens(file, values[at], entry.columns[at].encoding))
            except Invalid as error:
                raise Damaged("bad-sample", f"sample {number:,}", "a valid sample", f"that {error}") from None


def _compare_config(text: memoryview, columns: tuple[Column, ...]) -> None:
    try:
        own = _columns(fields.table(json.loads(bytes(text)), "the config"), "the config")
    except (ValueError, RecursionError):
        raise Damaged("bad-header", "its config", "JSON that names its columns", bytes(text[:40])) from None
    if own != columns:
        said, found = (", ".join(f"{one.name} ({one.encoding})" for one in side) for side in (columns, own))
        advice = "The index belongs to other shards. Restore it, or write the dataset again."
        raise Damaged("bad-header", "its config", f"the index's columns: {said}", found, advice)


def _token_columns(file: CheckedFile, columns: tuple[Column, ...]) -> list[int]:
    integers = [
        at for at, one in enumerate(columns) if one.encoding.startswith("ndarray") and "float" not in one.encoding
    ]
    chosen = token_columns([column.name for column in columns], integers)
    if readable := [at for at in chosen if at in integers or columns[at].encoding == "bytes"]:
        return readable
    found = ", ".join(f"{column.name} ({column.encoding})" for column in columns)
    expected = f"an ndarray or bytes column called {' or '.join(TOKEN_NAMES)}"
    file.unchecked(expected, found, "No token was scanned.")
    return []


def _tokens(file: CheckedFile, value: memoryview, encoding: str) -> NDArray[Any]:
    if encoding != "bytes":
        values = _decode_array(value, encoding)
        if values.dtype.kind == "f":
            raise Invalid(f"its tokens are {values.dtype.name}")
        return values
    dtype = np.dtype("<i8") if file.options.dtype is None else file.options.dtype
    if len(value) % dtype.itemsize:
        raise Invalid(f"its {len(value)} bytes of tokens are no whole number of {dtype.name}; see --dtype")
    return np.frombuffer(value, dtype)


def _split_sample(sample: memoryview, columns: tuple[Column, ...]) -> list[memoryview]:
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


def _decode_array(value: memoryview, encoding: str) -> NDArray[Any]:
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


def _reads_little(shard: Shard, options: Options) -> bool:
    return isinstance(shard.facts, MdsShard) and not (shard.facts.codec or options.scans_samples)


FORMAT = Format(
    checks="offsets and columns",
    reads_little=_reads_little,
    index_name="index.json",
    index_key="shards (MDS)",
    json_keys=r'"shards"\s*:\s*\[',
    recognise_json=lambda root, name: "shards" in root and (name == "index.json" or "version" in root),
    read=_read,
    check_listed={MdsShard: _check},
    claim=lambda file: Claim.NAME if ".mds" in file.name else Claim.NONE,
    check=_check_unlisted,
)
