"""Where the numbers lie in a `.npy` file, an llm.c file or a headerless token file.

The magic bytes tell them apart, never the suffix: OLMo's `.npy` files have no header. Errors are Invalid
and do not name the file, which only the caller knows.
"""

import io
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rangefetch.errors import Invalid, printable

MAGIC = b"\x93NUMPY"
MAX_HEADER = 256 * 1024
FIRST_READ = 256
"""The length of the one read, at offset 0, that all but unusually long headers take."""

LLMC_DTYPES = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}
"""By its magic number and version. The count follows them, in a header of 1,024 bytes."""

_LLMC_HEADER = 1024
_LENGTH_BYTES = {(1, 0): 2, (2, 0): 4, (3, 0): 4}


class PickledArray(Invalid):
    """The file may be sound, but reading it would run code."""


@dataclass(frozen=True)
class Layout:
    """An array's place in a file. `offset` is where the numbers begin, so 0 means that there is no header."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran_order: bool
    offset: int

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        return self.offset + self.count * self.dtype.itemsize

    @property
    def row_major(self) -> bool:
        """Whether the numbers lie in C order, as those of a Fortran array with only one long axis also do."""
        return not self.fortran_order or self.count == 0 or sum(length > 1 for length in self.shape) <= 1


def read_header(read: Callable[[int, int], bytes], size: int) -> Layout | None:
    """What the header declares, or None without one. Only `complete_layout` checks it against the size."""
    start = read(0, min(size, FIRST_READ)) if size else b""
    if start[:8] in LLMC_DTYPES:
        count = int.from_bytes(start[8:12], "little")
        return Layout(np.dtype(LLMC_DTYPES[start[:8]]), (count,), False, _LLMC_HEADER)
    if not start.startswith(MAGIC):
        return None
    if size < 12:
        raise Invalid(f"the file ends inside its .npy header, after {size} bytes")
    version = start[6], start[7]
    if version not in _LENGTH_BYTES:
        raise Invalid(f"the .npy format is version {version[0]}.{version[1]}; expected 1.0, 2.0 or 3.0")
    text_start = 8 + _LENGTH_BYTES[version]
    length = int.from_bytes(start[8:text_start], "little")
    offset = text_start + length
    if length > MAX_HEADER:
        raise Invalid(f"the .npy header declares {length} bytes, over the limit of {MAX_HEADER}")
    if offset > size:
        raise Invalid(f"the file ends inside its .npy header: expected {offset} bytes, found {size}")
    text = start[text_start:offset] if offset <= len(start) else read(text_start, length)
    shape, fortran_order, dtype = _parse(text, "utf-8" if version == (3, 0) else "latin-1")
    if dtype.hasobject:
        raise PickledArray("the .npy file holds pickled Python objects, which rangefetch never loads")
    if any(axis < 0 for axis in shape):
        raise Invalid(f"the .npy header declares a negative shape, {printable(str(shape))}")
    return Layout(dtype, tuple(map(int, shape)), fortran_order, offset)


def _parse(text: bytes, encoding: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    # NumPy has no public reader for version 3.0. That is 2.0 in UTF-8, which escapes turn into plain 2.0.
    try:
        escaped = text.decode(encoding).encode("ascii", "backslashreplace")
        framed = io.BytesIO(len(escaped).to_bytes(4, "little") + escaped)
        return np.lib.format.read_array_header_2_0(framed, max_header_size=len(escaped))
    except Exception as error:  # A literal can fail to parse in many ways, RecursionError among them.
        raise Invalid(f"the .npy header is malformed: {printable(str(error), 200)}") from None


def parse_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """A user's dtype, if plain bytes can be read as it."""
    try:
        parsed = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise Invalid(f"'{printable(str(dtype))}' is not a NumPy dtype. Write it like uint16 or <i4.") from None
    if parsed.hasobject or parsed.itemsize == 0 or parsed.shape:
        raise Invalid(f"dtype {parsed} is not a single value of fixed size. Use one like uint16.")
    return parsed


def complete_layout(
    header: Layout | None, size: int, wanted: np.dtype[Any] | None, offset: int | None = None
) -> Layout:
    """`wanted` is required without a header. With an `offset`, the numbers are flat and begin at that byte."""
    if header is not None:
        _require_fit(header, size, wanted)
        if offset is None or not header.row_major:
            return header
        wanted, size = header.dtype, header.end
    if wanted is None:
        raise Invalid("the file has no .npy header, so its dtype is unknown. Pass one, such as dtype='uint16'.")
    if offset is None and size % wanted.itemsize:
        raise Invalid(
            f"the file has no .npy header, and its {size} bytes are not a multiple of {wanted.itemsize}, "
            f"the size of {wanted}. It is truncated, or the dtype is wrong."
        )
    if offset is not None and (size < offset or (size - offset) % wanted.itemsize):
        raise Invalid(f"its bytes from the offset {offset} to {size} are not a whole number of {wanted}")
    return Layout(wanted, ((size - (offset or 0)) // wanted.itemsize,), False, offset or 0)


def _require_fit(header: Layout, size: int, wanted: np.dtype[Any] | None) -> None:
    if wanted is not None and wanted.newbyteorder("<") != header.dtype.newbyteorder("<"):
        raise Invalid(f"dtype {wanted} was asked for, but the header says {printable(str(header.dtype))}")
    if header.end > size:
        raise Invalid(
            f"the file is truncated: shape {printable(str(header.shape))} of {printable(str(header.dtype))} "
            f"needs {_decimal(header.end)} bytes, found {size}"
        )


def _decimal(number: int) -> str:
    return str(number) if number < 2**128 else "more than 2^128"  # str() refuses very long integers.
