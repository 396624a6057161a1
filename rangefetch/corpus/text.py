"""Text, lines and JSON as people save them."""

import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator

from rangefetch.corpus.locations import show
from rangefetch.corpus.store import PIECE, Store
from rangefetch.decoding import decode_text, lines_of
from rangefetch.errors import Error, Invalid
from rangefetch.units import format_size

MAX_DOCUMENT = 256 << 20
EMPTY = "it is empty"
GZIP = b"\x1f\x8b"

_INVISIBLE = " \t\u00a0\u200b\ufeff\x1a"
_QUOTES = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}
_COMMENT = re.compile(r"(^|\s)#.*")
_NOTHING_OR_OPEN_STRING = re.compile(r'\s*|"[^"\\]*(?:\\.[^"\\]*)*\\?')


class BadLine(Invalid):
    """Its message starts with the number of the line."""


def decode(data: bytes) -> str:
    """Bytes that are not valid UTF-8 are kept, as they are in file names."""
    try:
        return decode_text(data, "surrogateescape")
    except UnicodeDecodeError as error:
        raise Invalid(f"byte {error.start:,} is not valid {error.encoding}") from None


def read_text(store: Store, location: str, limit: int = MAX_DOCUMENT) -> str:
    if (size := store.size(location)) > limit:
        raise Invalid(f"it has {format_size(size)}, over the limit of {format_size(limit)}")
    return decode(unpacked(b"".join(store.stream(location, 0, size)), limit))


def unpacked(data: bytes, limit: int) -> bytes:
    """The data itself, unless it is gzipped."""
    if not data.startswith(GZIP):
        return data
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            while file.read(PIECE):  # It is measured first, so that too much is never in memory.
                if file.tell() > limit:
                    raise Invalid(f"it unpacks to more than the limit of {format_size(limit)}")
            size = file.tell()
            file.seek(0)
            return file.read(size)
    except Invalid:
        raise
    except (OSError, EOFError, zlib.error) as error:
        raise Invalid(f"it is not whole, valid gzip: {error}") from None


def unpacked_start(data: bytes, most: int) -> bytes:
    """Unpacks the start of a gzipped file. Empty if the start is damaged."""
    try:
        return zlib.decompressobj(wbits=31).decompress(data, most)
    except zlib.error:
        return b""


def lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number, and without its comment, padding and quotes."""
    for number, line in enumerate(lines_of(text), 1):
        line = line.rstrip("\r\n")
        if "#" in line:
            line = _COMMENT.sub("", line)
        line = line.strip(_INVISIBLE).rstrip(",;" + _INVISIBLE)
        if len(line) > 1 and _QUOTES.get(line[0]) == line[-1] and line[0] not in line[1:-1]:
            line = line[1:-1].strip(_INVISIBLE)
        if line and not line.startswith("```"):
            yield number, line


@contextlib.contextmanager
def at_line(number: int) -> Iterator[None]:
    try:
        yield
    except Invalid as error:
        raise BadLine(f"line {number}: {error}") from None


def parse_json(text: str) -> object:
    if not text or text.isspace():
        raise Invalid(EMPTY)
    try:
        return json.loads(text.rstrip(_INVISIBLE + "\r\n"))
    except json.JSONDecodeError as error:
        cut = " The file seems to be cut short." if _NOTHING_OR_OPEN_STRING.fullmatch(text, error.pos) else ""
        raise BadLine(f"line {error.lineno}, column {error.colno} is not valid JSON ({error.msg}).{cut}") from None
    except (ValueError, RecursionError):
        raise Invalid("its JSON nests too deeply or holds too long a number") from None


def read_json(store: Store, location: str) -> object:
    """An error names the file."""
    try:
        return parse_json(read_text(store, location))
    except Invalid as error:
        raise in_file(show(location), error) from None


def in_file(shown: str, error: Error) -> Invalid:
    """The error, with the file's name in front of it once."""
    if str(error).startswith(shown):
        return Invalid(str(error))
    return Invalid(f"{shown}{', ' if isinstance(error, BadLine) else ': '}{error}")
