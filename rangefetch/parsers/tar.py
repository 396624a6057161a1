"""The members of an uncompressed tar, and where their data lies.

`scan` agrees with `tarfile` on ustar, GNU and pax archives, but never stops quietly: whatever keeps the
archive from ending in a full end marker and then only zeros comes back as a Defect, beside the whole members
before it.
"""

import enum
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rangefetch import sniff
from rangefetch.errors import printable

BLOCK = 512
MAX_EXTENDED = 1024 * 1024
"""The most that the long names and pax records of one member may take up."""

# Small members are read through in growing pieces. Past _BIG, a new request costs less than the bytes.
_SMALLEST_PIECE = 64 * 1024
_LARGEST_PIECE = 8 * 1024 * 1024
_BIG = 2 * 1024 * 1024

_ZEROS = bytes(BLOCK)


class Kind(enum.IntEnum):
    """What a member is. Stored indexes hold these numbers."""

    FILE = 0
    DIRECTORY = 1
    HARD_LINK = 2
    SYMBOLIC_LINK = 3
    SPARSE = 4
    OTHER = 5


_KINDS = {
    b"0": Kind.FILE,
    b"\0": Kind.FILE,
    b"7": Kind.FILE,
    b"5": Kind.DIRECTORY,
    b"1": Kind.HARD_LINK,
    b"2": Kind.SYMBOLIC_LINK,
    b"S": Kind.SPARSE,
}
_WITHOUT_DATA = frozenset((b"1", b"2", b"3", b"4", b"5", b"6"))
_LONG_FIELDS = {b"L": b"path", b"K": b"linkpath"}
_EXTENDED = frozenset((b"L", b"K", b"x", b"X", b"g"))
_PAX_FIELDS = frozenset((b"path", b"linkpath", b"size", b"GNU.sparse.name"))
_PAX_SPARSE = frozenset((b"GNU.sparse.map", b"GNU.sparse.size", b"GNU.sparse.major"))


class Member(NamedTuple):
    """`offset` and `size` locate the data. Bytes of a name that are not UTF-8 become surrogates."""

    name: str
    kind: Kind
    offset: int
    size: int
    link: str = ""


class Flaw(enum.Enum):
    COMPRESSED = "compressed"
    BAD_HEADER = "bad header"
    TRUNCATED = "truncated"
    NO_END_MARKER = "no end marker"
    HALF_END_MARKER = "half an end marker"
    DATA_AFTER_END = "data after the end marker"


@dataclass(frozen=True)
class Defect:
    """What ended a scan, at which byte. `expected` and `found` are printable phrases."""

    flaw: Flaw
    offset: int
    expected: str
    found: str

    @property
    def fatal(self) -> bool:
        """Whether a member is certainly lost. After the other flaws, members may be."""
        return self.flaw in (Flaw.COMPRESSED, Flaw.BAD_HEADER, Flaw.TRUNCATED)

    def __str__(self) -> str:
        return f"{self.flaw.value} at byte {self.offset}: expected {self.expected}, found {self.found}"


@dataclass(frozen=True)
class Listing:
    members: list[Member]
    defect: Defect | None


def scan(read: Callable[[int, int], bytes], size: int) -> Listing:
    """Every whole member, in order. Only what `read` raises is raised."""
    members: list[Member] = []
    try:
        for member in _walk(_Buffer(read, size)):
            members.append(member)
    except _ScanEnded as ended:
        return Listing(members, Defect(*ended.args))
    return Listing(members, None)


class _ScanEnded(Exception):
    """Carries the fields of a Defect out of the walk."""


class _Buffer:
    """Serves small reads, at rising offsets, out of large ones."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self.size = size
        self._read = read
        self._start = 0
        self._held = b""
        self._piece = 4 * _SMALLEST_PIECE

    def take(self, offset: int, length: int) -> bytes:
        """Short only at the end of the file."""
        end = min(offset + length, self.size)
        if end <= offset:
            return b""
        if end > self._start + len(self._held):
            self._held = self._read(offset, min(max(length, self._piece), self.size - offset))
            self._start = offset
            self._piece = min(4 * self._piece, _LARGEST_PIECE)
        return self._held[offset - self._start : end - self._start]

    def skip(self, length: int) -> None:
        if length > _BIG:
            self._piece = _SMALLEST_PIECE

    def require(self, offset: int, length: int, what: str) -> None:
        if offset + length > self.size:
            found = f"the end of the file after {self.size - offset}"
            raise _ScanEnded(Flaw.TRUNCATED, offset, f"{length} bytes of {what}", found)


def _walk(buffer: _Buffer) -> Iterator[Member]:
    position = extended = 0
    shared: dict[bytes, bytes] = {}
    own: dict[bytes, bytes] = {}
    while True:
        block = buffer.take(position, BLOCK)
        if not extended and _ZEROS.startswith(block):
            _check_end(buffer, position)
            return
        header = _parse_header(buffer, position, block)
        flag, offset = block[156:157], position + BLOCK
        if flag in _EXTENDED:
            if (total := extended + BLOCK + header.size) > MAX_EXTENDED:
                expected = f"at most {MAX_EXTENDED} bytes of extended headers"
                raise _ScanEnded(Flaw.BAD_HEADER, position, expected, str(total))
            buffer.require(offset, _padded(header.size), "an extended header")
            body = buffer.take(offset, header.size)
            if flag == b"g":
                shared.update(_parse_pax(body, offset))
            else:
                long = _LONG_FIELDS.get(flag)
                own = ({long: body.partition(b"\0")[0]} if long else _parse_pax(body, offset)) | own
                extended = total
            position = offset + _padded(header.size)
            continue
        more_sparse_map = flag == b"S" and block[482]
        while more_sparse_map:
            buffer.require(offset, BLOCK, "a sparse map")
            more_sparse_map = buffer.take(offset, BLOCK)[504]
            offset += BLOCK
        member = _member(header, flag, offset, shared | own)
        if offset + _padded(member.size) > buffer.size:
            buffer.require(offset, member.size, f"'{printable(member.name)}'")
            buffer.require(offset, _padded(member.size), f"'{printable(member.name)}' with its padding")
        yield member
        buffer.skip(member.size)
        position, extended, own = offset + _padded(member.size), 0, {}


def _parse_header(buffer: _Buffer, position: int, block: bytes) -> tarfile.TarInfo:
    try:
        header = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError as error:
        if position == 0 and (name := sniff.compression(block)):
            found = f"{name} data. Compressed shards have no random access"
            raise _ScanEnded(Flaw.COMPRESSED, 0, "an uncompressed tar", found) from None
        buffer.require(position, BLOCK, "a header")
        raise _ScanEnded(Flaw.BAD_HEADER, position, "a tar header", f"{block[:24]!r} ({error})") from None
    if header.size < 0:
        raise _ScanEnded(Flaw.BAD_HEADER, position, "a member's size", str(header.size))
    return header


def _parse_pax(body: bytes, offset: int) -> dict[bytes, bytes]:
    """The records on names and places. Each is `LENGTH KEY=VALUE\\n`, and LENGTH counts all of it."""
    fields = {}
    start = 0
    while start < len(body) and body[start]:
        digits = body[start : start + 20].partition(b" ")[0]
        end = start + int(digits) if digits.isdigit() else start
        key, equals, value = body[start + len(digits) + 1 : end].partition(b"=")
        sound = equals and end <= len(body) and value.endswith(b"\n")
        value = value[:-1]
        if key == b"size" and value.isdigit():
            value = value.lstrip(b"0") or b"0"
        if not sound or (key == b"size" and not (value.isdigit() and len(value) <= 20)):
            raise _ScanEnded(Flaw.BAD_HEADER, offset + start, "a pax record", repr(body[start : start + 24]))
        if key in _PAX_FIELDS or key in _PAX_SPARSE:
            fields[key] = value.partition(b"\0")[0]  # As for GNU tar, a name ends at a NUL.
        start = end
    return fields


def _member(header: tarfile.TarInfo, flag: bytes, offset: int, fields: dict[bytes, bytes]) -> Member:
    name, link, size, kind = header.name, header.linkname, header.size, _KINDS.get(flag, Kind.OTHER)
    if fields:
        if path := fields.get(b"GNU.sparse.name") or fields.get(b"path"):
            name = path.decode("utf-8", "surrogateescape")
        if target := fields.get(b"linkpath"):
            link = target.decode("utf-8", "surrogateescape")
        size = int(fields.get(b"size", size))
        if not _PAX_SPARSE.isdisjoint(fields):
            kind = Kind.SPARSE
    if flag == b"\0" and (name.endswith("/") if b"path" in fields else header.isdir()):
        flag, kind = b"5", Kind.DIRECTORY  # The oldest tars mark a directory by its trailing slash alone.
    if kind is Kind.DIRECTORY:
        name = name.rstrip("/")
    return Member(name, kind, offset, 0 if flag in _WITHOUT_DATA else size, link)


def _check_end(buffer: _Buffer, position: int) -> None:
    expected = f"an end marker of {2 * BLOCK} zero bytes"
    left = buffer.size - position
    if buffer.size == 0:
        raise _ScanEnded(Flaw.TRUNCATED, 0, "a tar", "an empty file")
    if left == 0:
        raise _ScanEnded(Flaw.NO_END_MARKER, position, f"another member or {expected}", "the end of the file")
    for offset in range(position, buffer.size, _SMALLEST_PIECE):
        piece = buffer.take(offset, _SMALLEST_PIECE)
        if piece.count(0) == len(piece):
            continue
        data = offset + len(piece) - len(piece.lstrip(b"\0"))
        if left <= 2 * BLOCK and data >= position + BLOCK:  # Some Java archivers leave old bytes in the second block.
            raise _ScanEnded(Flaw.HALF_END_MARKER, position, expected, "one zeroed block, then padding")
        if data < position + 2 * BLOCK:
            raise _ScanEnded(Flaw.BAD_HEADER, position, f"a tar header or {expected}", "one zeroed block, then data")
        raise _ScanEnded(Flaw.DATA_AFTER_END, data, "only zeros", f"{buffer.size - data} more bytes")
    if left < 2 * BLOCK:
        raise _ScanEnded(Flaw.HALF_END_MARKER, position, expected, f"only {left}")


def _padded(size: int) -> int:
    return size + -size % BLOCK
