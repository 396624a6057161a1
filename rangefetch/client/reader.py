"""What files, arrays and tars need of a `Client`."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

Buffer = Any
"""Anything with the buffer protocol, which has no type of its own before Python 3.12."""


class RangeReader(Protocol):
    def size(self, url: str) -> int: ...
    def version(self, url: str) -> str: ...
    def read(self, url: str, offset: int, length: int) -> bytes: ...
    def read_into(self, url: str, offset: int, buffer: Buffer) -> None: ...
    def read_many(self, ranges: Iterable[tuple[str, int, int]]) -> list[bytes]: ...
    def stream(self, url: str, offset: int, length: int) -> Iterator[bytes]: ...


def writable_bytes(buffer: Buffer) -> memoryview:
    """A flat view of a buffer that can be read into. Any other is a TypeError, as for a file's `readinto`."""
    view = memoryview(buffer)
    if view.readonly:
        why = "is read-only. Give a bytearray, or a writable array"
    elif not view.c_contiguous:
        why = "is not contiguous in C order. Read into one that is, and copy from there"
    elif "O" in view.format and "O" in re.sub(":[^:]*:", "", view.format):  # Between colons are the names of fields.
        why = "holds Python objects. Give an array of numbers"
    else:
        return view.cast("B") if view.nbytes else memoryview(bytearray())
    raise TypeError(f"cannot read into this {type(buffer).__name__}: it {why}.")
