"""An object as a seekable binary file."""

import errno
import io
import operator
import os

from rangefetch import urls
from rangefetch.client.reader import Buffer, RangeReader, writable_bytes
from rangefetch.ranges import PAGE, page_ceil, page_floor


class File(io.BufferedIOBase):
    """Reads are short only at the end. Small ones share a buffer of the pages that they touch, and no more."""

    mode = "rb"

    def __init__(self, client: RangeReader, url: str) -> None:
        self._client = client
        self._url = url
        self.size = client.size(url)
        self.name = urls.redact(url)
        self._position = 0
        self._buffer = b""
        self._buffer_at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        if self.closed:
            raise ValueError("I/O operation on closed file")
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        bases = {os.SEEK_SET: 0, os.SEEK_CUR: self.tell(), os.SEEK_END: self.size}
        if whence not in bases:
            raise ValueError(f"invalid whence ({whence})")
        position = bases[whence] + operator.index(offset)
        if position < 0:
            raise OSError(errno.EINVAL, f"cannot seek to byte {position} of {self.name}")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        start = self.tell()
        left = max(self.size - start, 0)
        count = left if size is None or size < 0 else min(operator.index(size), left)
        if count >= PAGE:
            data = self._client.read(self._url, start, count)
        else:
            skip = self._fill(start, count)
            data = self._buffer[skip : skip + count]
        self._position = start + count
        return data

    def readinto(self, buffer: Buffer) -> int:
        view = writable_bytes(buffer)[: max(self.size - self.tell(), 0)]
        if len(view) >= PAGE:
            self._client.read_into(self._url, self._position, view)
            self._position += len(view)
        else:
            view[:] = self.read(len(view))
        return len(view)

    def read1(self, size: int = -1) -> bytes:
        return self.read(PAGE if size < 0 else size)

    def peek(self, size: int = 0) -> bytes:
        if self.tell() >= self.size:
            return b""
        skip = self._fill(self._position, 1)
        return self._buffer[skip : skip + max(size, 512)]

    def _fill(self, start: int, count: int) -> int:
        """Make the buffer hold these bytes, and return their offset in it."""
        if count and not self._buffer_at <= start <= self._buffer_at + len(self._buffer) - count:
            first = page_floor(start)
            self._buffer = self._client.read(self._url, first, min(page_ceil(start + count), self.size) - first)
            self._buffer_at = first
        return start - self._buffer_at
