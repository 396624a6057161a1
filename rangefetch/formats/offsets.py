"""The table that opens an MDS shard and a litdata chunk: a u32 count n, then n + 1 u32 offsets."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rangefetch.check.file import CheckedFile, Damaged
from rangefetch.check.unpack import ForwardReader

MAX_SAMPLES = 1 << 24
MAX_SAMPLE = 256 << 20
"""Bytes. A sample is the most that is ever held at once."""


def too_many(file: CheckedFile, samples: int) -> bool:
    if samples > MAX_SAMPLES:
        file.unchecked(f"at most {MAX_SAMPLES:,} samples", f"{samples:,}", "Only its size was checked.")
    return samples > MAX_SAMPLES


def require_count(found: int, expected: int) -> None:
    if found != expected:
        raise Damaged("wrong-count", "its header", f"{expected:,} samples, as its index says", found)


def read_offsets(reader: ForwardReader, count: int) -> NDArray[Any]:
    offsets = np.frombuffer(reader.take(4 * (count + 1), "offsets"), "<u4")
    falls = offsets[1:] < offsets[:-1]
    if falls.any():
        at = int(falls.argmax())
        raise Damaged("bad-offsets", f"sample {at:,}", f"an end at or after {offsets[at]:,}", int(offsets[at + 1]))
    return offsets


def read_table(reader: ForwardReader, count: int) -> NDArray[Any]:
    require_count(int.from_bytes(reader.take(4, "the sample count"), "little"), count)
    return read_offsets(reader, count)


def require_end(offsets: NDArray[Any], size: int, start: int = 0) -> None:
    """The samples must end where the file does."""
    end = start + int(offsets[-1])
    if end > size:
        sample = max(0, int(np.searchsorted(offsets, max(0, size - start), "right")) - 1)
        raise Damaged("truncated", f"sample {sample:,}", f"samples up to byte {end:,}", f"the end at {size:,}")
    if end < size:
        raise Damaged("bad-offsets", "the last offset", f"the size, {size:,}", end)


def samples(file: CheckedFile, reader: ForwardReader, offsets: NDArray[Any]) -> Iterator[tuple[int, memoryview]]:
    """Each sample and its number. The reader must be at the start of the first."""
    for number, length in enumerate(map(int, np.diff(offsets))):
        if length > MAX_SAMPLE:
            found = f"{length:,} in sample {number:,}"
            file.unchecked(f"samples of at most {MAX_SAMPLE:,} bytes", found, "The rest was not scanned.")
            return
        yield number, reader.take(length, f"sample {number:,}")


def require_length(reader: ForwardReader, size: int) -> None:
    """Reads an unpacked stream to its end, which must be at `size`."""
    reader.skip(size + 1 - reader.position)
    if reader.position != size:
        short = reader.position < size
        found = reader.position if short else "more"
        raise Damaged("truncated" if short else "wrong-size", "", f"{size:,} bytes once unpacked", found)
