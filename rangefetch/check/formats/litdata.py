"""litdata's chunks: plain, or in zstd as a whole, by batches or by samples."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rangefetch.check import offsets, unpack
from rangefetch.check.formats import Claim
from rangefetch.check.subject import Damaged, Subject
from rangefetch.check.vocabulary import TOKEN_NAMES, Outliers, Samples, arrays, token_columns
from rangefetch.formats import litdata

_FRAMED = b"LDFZ01\0\0"
_FRAMED_HEADER = struct.Struct("<8sHHIII")
_FRAME = np.dtype([("first", "<u4"), ("items", "<u4"), ("start", "<u8"), ("packed", "<u4"), ("length", "<u4")])
_ARROW_FOOTER = b"LDARW01\0"


def claim(subject: Subject) -> Claim:
    return Claim.INDEX if isinstance(subject.shard.facts, litdata.Chunk) else Claim.NONE


def check(subject: Subject) -> None:
    chunk = subject.shard.facts
    assert isinstance(chunk, litdata.Chunk)
    subject.format = "litdata"
    if variant := _unreadable(subject, chunk):
        return subject.unchecked("a plain or zstd chunk", variant, "Its samples were not checked.")
    if offsets.too_many(subject, chunk.items):
        return None
    pieces = subject.stream() if subject.options.scans_samples or chunk.packed else subject.lazily()
    cursor = unpack.Cursor(unpack.unpack("zstd", pieces) if chunk.packed else pieces)
    if subject.head.startswith(_FRAMED):
        subject.format = "litdata (zstd)"
        table, frames = _framed_tables(subject, chunk, cursor)
        return _items(subject, chunk, table, unpack.Cursor(_unframe(cursor, frames)))
    table = offsets.read_table(cursor, chunk.items)
    if table[0] != cursor.position:
        raise Damaged("bad-offsets", "sample 0", f"a start at byte {cursor.position:,}", int(table[0]))
    size = subject.size
    if chunk.packed:
        subject.format = "litdata (zstd)"
        size = int(table[-1]) if table[-1] in chunk.sizes else chunk.size
    offsets.require_end(table, size)
    _items(subject, chunk, table, cursor)
    if chunk.packed:
        offsets.require_length(cursor, size)
    return None


def _unreadable(subject: Subject, chunk: litdata.Chunk) -> str | None:
    config = chunk.config
    if config.encrypted:
        return "an encrypted one"
    if config.loader not in ("", "PyTreeLoader", "TokensLoader"):
        return f"one for {config.loader}"
    if config.compression is not None and config.compression.partition(":")[0] != "zstd":
        return f"the compression '{config.compression}'"
    if subject.head.startswith(_FRAMED[:4]) and not subject.head.startswith(_FRAMED + b"\1\0"):
        return "a newer kind of zstd framing" if subject.size > 10 else None
    tail = min(subject.size, len(_ARROW_FOOTER))
    if subject.context.store.read(subject.shard.location, subject.size - tail, tail) == _ARROW_FOOTER:
        return "rows in Arrow format"
    return None


def _framed_tables(subject: Subject, chunk: litdata.Chunk, cursor: unpack.Cursor) -> tuple[NDArray[Any], NDArray[Any]]:
    """The offsets count unpacked bytes from the first item. Each frame is a zstd stream of whole items."""
    *_, items, _, count = _FRAMED_HEADER.unpack(cursor.take(_FRAMED_HEADER.size, "its header"))
    offsets.require_count(items, chunk.items)
    if not 0 < count <= items:
        raise Damaged("bad-header", "its header", f"1 to {items:,} frames", count)
    table = offsets.read_offsets(cursor, items)
    frames = np.frombuffer(cursor.take(count * _FRAME.itemsize, "its table of frames"), _FRAME)
    position, item = cursor.position, 0
    for number, frame in enumerate(frames):
        first, held, start, packed, length = frame.item()
        fits = (first, start) == (item, position) and first + held <= items
        if not fits or length != table[first + held] - table[first]:
            expected = f"a frame at byte {position:,} that holds the items from {item:,} on"
            raise Damaged("bad-offsets", f"frame {number:,}", expected, "another place or length")
        position, item = position + packed, item + held
    offsets.require_count(item, items)
    if position != subject.size:
        code = "truncated" if position > subject.size else "bad-offsets"
        raise Damaged(code, "", f"frames up to byte {position:,}", f"the end at {subject.size:,}")
    return table, frames


def _unframe(cursor: unpack.Cursor, frames: NDArray[Any]) -> Iterator[bytes]:
    for frame in frames:
        inner = unpack.Cursor(unpack.unpack("zstd", map(bytes, cursor.pieces(int(frame["packed"])))))
        yield from map(bytes, inner.pieces(int(frame["length"])))
        offsets.require_length(inner, int(frame["length"]))


def _items(subject: Subject, chunk: litdata.Chunk, table: NDArray[Any], cursor: unpack.Cursor) -> None:
    config = chunk.config
    each_packed = config.compression is not None and config.compression_level == "sample"
    dtypes = {
        at: np.dtype(litdata.INTEGER_LEAVES[leaf])
        for at, leaf in enumerate(config.leaves)
        if leaf in litdata.INTEGER_LEAVES
    }
    bare = config.loader == "TokensLoader" or (not config.loader and chunk.tokens is not None)
    if bare and 0 in dtypes and not each_packed:
        return _bare_tokens(subject, chunk, int(table[-1] - table[0]), dtypes[0], cursor)
    with Samples(subject) as scan:
        if not subject.options.scans_samples:
            return None
        columns = [at for at in token_columns(config.leaf_names, list(dtypes)) if at in dtypes]
        if bare or not columns:
            expected = f"a flat array of integers called {' or '.join(TOKEN_NAMES)}"
            return subject.unchecked(expected, ", ".join(config.leaves) or "none", "No token was scanned.")
        for number, item in offsets.samples(subject, cursor, table):
            if each_packed:
                item = unpack.Cursor(unpack.unpack("zstd", iter([bytes(item)]))).read(offsets.MAX_SAMPLE)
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


def _bare_tokens(
    subject: Subject, chunk: litdata.Chunk, length: int, dtype: np.dtype[Any], cursor: unpack.Cursor
) -> None:
    """TokensLoader cuts blocks of its own size out of all the items together, so no item is too long."""
    if chunk.tokens is not None and chunk.tokens * dtype.itemsize != length:
        expected = f"{chunk.tokens:,} tokens of {dtype.name}, as dim in its index says"
        raise Damaged("wrong-count", "", expected, length // dtype.itemsize)
    if subject.options.vocab_size is not None:
        outliers, start = Outliers(subject.options.vocab_size), 0
        for values in arrays(cursor.pieces(length), dtype):
            outliers.feed(values, lambda at: f"token {start + at:,}")  # noqa: B023
            start += len(values)
        outliers.report(subject)
