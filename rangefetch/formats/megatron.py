"""Megatron's indexed datasets: a `.bin` of bare tokens, and an `.idx` that says where each sequence lies.

After its header, the index has each sequence's length (int32), each one's byte offset (int64), the sequence numbers at
which documents start followed by the total (int64), and, for multimodal data, one byte for each sequence.
"""

import contextlib
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rangefetch.check.file import CheckedFile, Damaged
from rangefetch.check.findings import REPLACE
from rangefetch.check.format import Format
from rangefetch.corpus.format import Claim
from rangefetch.corpus.locations import show
from rangefetch.corpus.store import Store
from rangefetch.errors import Error, NotFound
from rangefetch.formats.tokens import check_values
from rangefetch.parsers import npy

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_BLOCK = 1 << 20


class _Index(NamedTuple):
    location: str
    dtype: np.dtype[Any]
    sequences: int
    marks: int

    def read(self, store: Store, table: int, first: int, count: int) -> NDArray[Any]:
        """Of the lengths (0), the offsets (1) or the marks (2)."""
        start, kind = _HEADER.size + (0, 4, 12)[table] * self.sequences, np.dtype("<i8" if table else "<i4")
        return np.frombuffer(store.read(self.location, start + first * kind.itemsize, count * kind.itemsize), kind)


def _sibling(location: str, ending: str) -> str:
    name, mark, query = location.partition("?") if location.startswith(("http://", "https://")) else (location, "", "")
    return name[:-4] + ending + mark + query


def _read_index(store: Store, location: str) -> _Index:
    size = store.size(location)
    head = store.read(location, 0, min(size, _HEADER.size))
    if size < _HEADER.size:
        raise Damaged("truncated", "byte 0", f"a header of {_HEADER.size} bytes", size)
    _, version, code, sequences, marks = _HEADER.unpack(head)
    if version != 1 or code not in _DTYPES:
        raise Damaged("bad-header", "byte 9", "version 1 and a dtype from 1 to 8", f"{version} and {code}")
    needed = _HEADER.size + 12 * sequences + 8 * marks
    if size not in (needed, needed + sequences):
        expected = f"{needed:,} bytes, for {sequences:,} sequences and {marks:,} document marks"
        raise Damaged("truncated" if size < needed else "wrong-size", "", expected, size)
    return _Index(location, np.dtype(_DTYPES[code]), sequences, marks)


def _claim(file: CheckedFile) -> Claim:
    if file.head.startswith(_MAGIC):
        return Claim.CONTENT
    if file.name.endswith(".bin") and not file.head.startswith(npy.MAGIC) and file.head[:8] not in npy.LLMC_DTYPES:
        with contextlib.suppress(Error):
            if file.context.store.read(_sibling(file.shard.location, ".idx"), 0, len(_MAGIC)) == _MAGIC:
                return Claim.CONTENT
    return Claim.NONE


def _check(file: CheckedFile) -> None:
    if file.head.startswith(_MAGIC):
        _check_index(file)
    else:
        _check_tokens(file)


def _check_index(file: CheckedFile) -> None:
    file.format, store = "Megatron index", file.context.store
    index, end = _read_index(store, file.shard.location), 0
    for first in range(0, index.sequences, _BLOCK):
        count = min(_BLOCK, index.sequences - first)
        sizes = index.read(store, 0, first, count).astype(np.int64) * index.dtype.itemsize
        offsets, ends = index.read(store, 1, first, count), end + np.cumsum(sizes)
        if (wrong := (sizes < 0) | (offsets != ends - sizes)).any():
            at = int(wrong.argmax())
            expected = f"a sequence at byte {ends[at] - sizes[at]:,}"
            raise Damaged(
                "bad-offsets", f"sequence {first + at:,}", expected, f"{sizes[at]:,} bytes at {offsets[at]:,}"
            )
        end = int(ends[-1])
    last = 0
    for first in range(0, index.marks, _BLOCK):
        marks = index.read(store, 2, first, min(_BLOCK, index.marks - first))
        if (wrong := (np.diff(marks, prepend=last) < 0) | (marks > index.sequences)).any():
            at = int(wrong.argmax())
            raise Damaged(
                "bad-offsets", f"document {first + at:,}", f"marks that rise to {index.sequences:,}", int(marks[at])
            )
        last = int(marks[-1])
    if last != index.sequences:
        advice = "The sequences after it belong to no document, so a run never reads them."
        file.warn("wrong-count", "its last document mark", index.sequences, last, advice)
    file.sample_count, tokens = index.sequences, _sibling(file.shard.location, ".bin")
    try:
        _require_size(store.size(tokens), end, show(tokens))
    except NotFound:
        file.error("missing", "", f"its tokens in {show(tokens)}", "no such file", "Upload it, or correct its name.")


def _check_tokens(file: CheckedFile) -> None:
    file.format, store = "Megatron tokens", file.context.store
    try:
        index = _read_index(store, _sibling(file.shard.location, ".idx"))
    except Damaged:
        return file.unchecked("a sound .idx beside it", "a damaged one", "Check that file.")
    last = [int(index.read(store, table, index.sequences - 1, 1)[0]) if index.sequences else 0 for table in (0, 1)]
    _require_size(file.size, last[1] + last[0] * index.dtype.itemsize, "")
    return check_values(file, npy.Layout(index.dtype, (file.size // index.dtype.itemsize,), False, 0))


def _require_size(size: int, end: int, place: str) -> None:
    if size != end:
        advice = f"The .bin is truncated, or the two files are from different runs. {REPLACE}"
        expected = f"{end:,} bytes of tokens, as the .idx says"
        raise Damaged("truncated" if size < end else "wrong-size", place, expected, size, advice)


FORMAT = Format(claim=_claim, check=_check, checks="the index against the tokens' size")
