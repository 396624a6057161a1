"""MosaicML Streaming's shards."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rangefetch.check import offsets, unpack
from rangefetch.check.formats import Claim
from rangefetch.check.subject import Damaged, Subject
from rangefetch.check.vocabulary import TOKEN_NAMES, Samples, token_columns
from rangefetch.corpus.digests import Digests
from rangefetch.errors import Invalid
from rangefetch.formats import mds
from rangefetch.parsers import fields

_MAX_CONFIG = 16 << 20


def claim(subject: Subject) -> Claim:
    if isinstance(subject.shard.facts, mds.Entry):
        return Claim.INDEX
    return Claim.NAME if ".mds" in subject.name else Claim.NONE


def check(subject: Subject) -> None:
    entry = subject.shard.facts
    subject.format = "MDS"
    if not isinstance(entry, mds.Entry):
        return subject.unchecked("an index that lists it", "none", "Check the dataset's index.json.")
    codec = entry.compression if entry.packed else None
    if entry.format != "mds" or (codec and codec not in unpack.CODECS):
        found = f"the format '{entry.format}'" if entry.format != "mds" else f"the compression '{codec}'"
        return subject.unchecked("MDS, plain or in zstd, gz or bz2", found, "Its samples were not checked.")
    if offsets.too_many(subject, entry.samples):
        return None
    if codec is None:
        pieces = subject.stream() if subject.options.scans_samples else subject.lazily()
        return _read(subject, entry, unpack.Cursor(pieces), subject.size)
    subject.format = f"MDS ({codec})"
    digests = Digests(() if subject.options.structure_only else entry.raw.digests)

    def unpacked() -> Iterator[bytes]:
        for piece in unpack.unpack(codec, subject.stream()):
            digests.update(piece)
            yield piece

    cursor = unpack.Cursor(unpacked())
    _read(subject, entry, cursor, entry.raw.size)
    offsets.require_length(cursor, entry.raw.size)
    if wrong := digests.mismatch():
        expected = f"the {wrong.algorithm} digest {wrong.expected}, as its index says"
        subject.error("wrong-digest", "once unpacked", expected, wrong.found)
    return None


def _read(subject: Subject, entry: mds.Entry, cursor: unpack.Cursor, size: int) -> None:
    table = offsets.read_table(cursor, entry.samples)
    length = int(table[0]) - cursor.position
    if not 0 < length <= _MAX_CONFIG:
        raise Damaged("bad-offsets", "sample 0", f"a start soon after byte {cursor.position:,}", int(table[0]))
    _compare_config(cursor.take(length, "its config"), entry.columns)
    offsets.require_end(table, size)
    with Samples(subject) as scan:
        if not subject.options.scans_samples:
            return
        columns = _token_columns(subject, entry.columns)
        for number, sample in offsets.samples(subject, cursor, table):
            try:
                values = mds.split_sample(sample, entry.columns)
                for at in columns:
                    scan.feed(number, _tokens(subject, values[at], entry.columns[at].encoding))
            except Invalid as error:
                raise Damaged("bad-sample", f"sample {number:,}", "a valid sample", f"that {error}") from None


def _compare_config(text: memoryview, columns: tuple[mds.Column, ...]) -> None:
    try:
        own = mds.parse_columns(fields.table(json.loads(bytes(text)), "the config"), "the config")
    except (ValueError, RecursionError):
        raise Damaged("bad-header", "its config", "JSON that names its columns", bytes(text[:40])) from None
    if own != columns:
        said, found = (", ".join(f"{one.name} ({one.encoding})" for one in side) for side in (columns, own))
        advice = "The index belongs to other shards. Restore it, or write the dataset again."
        raise Damaged("bad-header", "its config", f"the index's columns: {said}", found, advice)


def _token_columns(subject: Subject, columns: tuple[mds.Column, ...]) -> list[int]:
    integers = [
        at for at, one in enumerate(columns) if one.encoding.startswith("ndarray") and "float" not in one.encoding
    ]
    chosen = token_columns([column.name for column in columns], integers)
    if readable := [at for at in chosen if at in integers or columns[at].encoding == "bytes"]:
        return readable
    found = ", ".join(f"{column.name} ({column.encoding})" for column in columns)
    expected = f"an ndarray or bytes column called {' or '.join(TOKEN_NAMES)}"
    subject.unchecked(expected, found, "No token was scanned.")
    return []


def _tokens(subject: Subject, value: memoryview, encoding: str) -> NDArray[Any]:
    if encoding != "bytes":
        values = mds.decode_array(value, encoding)
        if values.dtype.kind == "f":
            raise Invalid(f"its tokens are {values.dtype.name}")
        return values
    dtype = np.dtype("<i8") if subject.options.dtype is None else subject.options.dtype
    if len(value) % dtype.itemsize:
        raise Invalid(f"its {len(value)} bytes of tokens are no whole number of {dtype.name}; see --dtype")
    return np.frombuffer(value, dtype)
