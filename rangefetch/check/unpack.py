"""A file's bytes in order, decompressed if need be, with memory bounded whatever a length field says."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import zstandard

from rangefetch.check.file import Damaged
from rangefetch.corpus.store import PIECE
from rangefetch.errors import Error

_ZSTD_STEP = 1024  # At most 32 MiB come out of so many bytes.
_OPENERS: dict[str, Callable[[Any], Any]] = {
    "zstd": lambda file: _PiecesFile(_unpack_zstd(file)),
    "gz": gzip.open,
    "gzip": gzip.open,
    "bz2": bz2.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
}
CODECS = frozenset(_OPENERS)


class ForwardReader:
    """Holds only bytes that have arrived, however many are asked for."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._held = memoryview(b"")
        self.position = 0

    def pieces(self, length: int) -> Iterator[memoryview]:
        """Fewer than `length` bytes only at the end."""
        while length > 0:
            if not self._held:
                if (piece := next(self._pieces, None)) is None:
                    return
                self._held = memoryview(piece)
            part, self._held = self._held[:length], self._held[length:]
            self.position += len(part)
            length -= len(part)
            yield part

    def read(self, length: int) -> memoryview:
        parts = list(self.pieces(length))
        return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))

    def take(self, length: int, what: str) -> memoryview:
        start, data = self.position, self.read(length)
        if len(data) < length:
            found = f"the end of the file after {len(data):,}"
            raise Damaged("truncated", f"byte {start:,}", f"{length:,} bytes of {what}", found)
        return data

    def skip(self, length: int) -> None:
        for _ in self.pieces(length):
            pass


class _PiecesFile(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._reader = ForwardReader(pieces)

    def read(self, size: int = -1) -> bytes:
        return bytes(self._reader.read(size if size >= 0 else PIECE))


def _unpack_zstd(file: _PiecesFile) -> Iterator[bytes]:
    """zstandard's own reader ends quietly where its input is cut short."""
    decompressor, frame = zstandard.ZstdDecompressor(max_window_size=1 << 31), None  # As `zstd --long=31` needs.
    while packed := file.read(_ZSTD_STEP):
        while packed:
            frame = frame or decompressor.decompressobj()
            yield frame.decompress(packed)
            packed, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame is not None:
        raise EOFError("the data ends inside a frame")


def unpack(codec: str, pieces: Iterator[bytes]) -> Iterator[bytes]:
    length = 0
    try:
        with _OPENERS[codec](_PiecesFile(pieces)) as file:
            while piece := file.read(PIECE):
                length += len(piece)
                yield piece
    except Error:
        raise
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        code = "truncated" if isinstance(error, EOFError) else "bad-compression"
        raise Damaged(code, f"after {length:,} unpacked bytes", f"valid {codec} data", f"'{error}'") from None
