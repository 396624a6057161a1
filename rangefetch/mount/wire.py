"""The part of the kernel's FUSE protocol that a read-only file system needs. No I/O.

A request is a header and the operation's arguments. A reply is a header and the result, or a header with an error.
libfuse is not used, because it cannot take over the requests that a dead server has left.
"""

import mmap
import stat
import struct
from collections.abc import Iterable
from typing import NamedTuple

LOOKUP, FORGET, GETATTR, OPEN, READ, STATFS, RELEASE = 1, 2, 3, 14, 15, 17, 18
INIT, OPENDIR, READDIR, RELEASEDIR, INTERRUPT, DESTROY, BATCH_FORGET = 26, 27, 28, 29, 36, 38, 42

ROOT = 1
REQUEST_ROOM = 8192
"""The least that the kernel lets a request be read into. With no writes, none is longer."""
MAX_NAME = 255
MAX_BACKGROUND = 1024
"""Page faults count among these, so reads that wait out an outage must not use them up."""

MAX_READ = 1024 * 1024

_MINOR = 31
_BLOCK = 4096
_ASYNC_READ, _PARALLEL_DIROPS, _HAS_MAX_PAGES, _HAS_MORE_FLAGS = 1, 1 << 18, 1 << 22, 1 << 30
_MAPS_DIRECT_FILES = 1 << 4  # Among the further flags, since Linux 6.6.
_DIRECT_IO, _KEEP_CACHE = 1, 2
_BY_A_CALL = 2  # FUSE_READ_LOCKOWNER, which only direct reads have.

_REQUEST = struct.Struct("=IIQQIII4x")
_READ = struct.Struct("=QQII")
_REPLY = struct.Struct("=IiQ")
_ATTRIBUTES = struct.Struct("=6Q10I")
_DIRECTORY_ENTRY = struct.Struct("=QQII")
_ARGUMENTS = _REQUEST.size


class Attributes(NamedTuple):
    inode: int
    is_folder: bool
    size: int
    modified: float
    uid: int
    gid: int


def header(request: memoryview) -> tuple[int, int, int, int]:
    """The operation, the request's id, the inode that it is about, and the thread that asks."""
    _, operation, unique, inode, _, _, thread = _REQUEST.unpack_from(request)
    return operation, unique, inode, thread


def is_request(room: memoryview) -> bool:
    """False for zeroed room, since a request begins with its length."""
    return any(room[:4])


def read(request: memoryview) -> tuple[int, int, int, int]:
    """Of a READ or a READDIR: the handle that `opened` gave, the offset, the size, and flags for `is_direct`."""
    return _READ.unpack_from(request, _ARGUMENTS)


def is_direct(read_flags: int) -> bool:
    """False if the bytes are for the kernel's cache, as those of a mapping always are."""
    return bool(read_flags & _BY_A_CALL)


def open_flags(request: memoryview) -> int:
    return int(struct.unpack_from("=I", request, _ARGUMENTS)[0])


def name(request: memoryview) -> bytes:
    """What a LOOKUP asks for."""
    return bytes(request[_ARGUMENTS : _REQUEST.unpack_from(request)[0] - 1])


def interrupted(request: memoryview) -> int:
    return int(struct.unpack_from("=Q", request, _ARGUMENTS)[0])


def reply(unique: int, length: int = 0, error: int = 0) -> bytes:
    """The header for a result of this length, or for an errno."""
    return _REPLY.pack(_REPLY.size + length, -error, unique)


def can_map_direct_files(request: memoryview) -> bool:
    """By an INIT."""
    *_, offered, further = struct.unpack_from("=5I", request, _ARGUMENTS)
    return bool(offered & _HAS_MORE_FLAGS and further & _MAPS_DIRECT_FILES)


def initialised(request: memoryview, page: int = mmap.PAGESIZE) -> bytes:
    """The kernel reads ahead by one of its pages. With more a fault costs 128 KiB, and with less no advice works."""
    _, minor, _, offered = struct.unpack_from("=4I", request, _ARGUMENTS)
    flags = offered & (_ASYNC_READ | _PARALLEL_DIROPS | _HAS_MAX_PAGES | _HAS_MORE_FLAGS)
    limits = MAX_BACKGROUND, MAX_BACKGROUND, _BLOCK, 1, MAX_READ // page
    further = _MAPS_DIRECT_FILES * can_map_direct_files(request)
    return struct.pack("=4I2H2IH2xI28x", 7, min(minor, _MINOR), page, flags, *limits, further)


def _attributes(of: Attributes) -> bytes:
    mode, time = stat.S_IFDIR | 0o555 if of.is_folder else stat.S_IFREG | 0o444, max(int(of.modified), 0)
    sizes = of.size, -(-of.size // 512)
    # One link tells `find` that a folder's count says nothing about its subfolders.
    return _ATTRIBUTES.pack(of.inode, *sizes, time, time, time, 0, 0, 0, mode, 1, of.uid, of.gid, 0, _BLOCK, 0)


def _duration(seconds: float) -> tuple[int, int]:
    return int(seconds), int(seconds % 1 * 1e9)


def attributes(of: Attributes, valid_for: float) -> bytes:
    return struct.pack("=QI4x", *_duration(valid_for)) + _attributes(of)


def entry(of: Attributes, name_valid_for: float, valid_for: float) -> bytes:
    (name_seconds, name_nanoseconds), (seconds, nanoseconds) = _duration(name_valid_for), _duration(valid_for)
    return struct.pack("=4Q2I", of.inode, 0, name_seconds, seconds, name_nanoseconds, nanoseconds) + _attributes(of)


def opened(handle: int = 0, *, direct: bool = False) -> bytes:
    """What the kernel has of the inode stays, since that is of one version."""
    return struct.pack("=QI4x", handle, _KEEP_CACHE | _DIRECT_IO * direct)


def directory(entries: Iterable[tuple[bytes, int, bool]], first: int, room: int) -> bytes:
    """As many as fit, of entries that are a name, an inode and whether it is a folder. `first` is the first's place."""
    packed = bytearray()
    for place, (text, inode, is_folder) in enumerate(entries, first + 1):
        kind = (stat.S_IFDIR if is_folder else stat.S_IFREG) >> 12
        one = _DIRECTORY_ENTRY.pack(inode, place, len(text), kind) + text + bytes(-len(text) % 8)
        if len(packed) + len(one) > room:
            break
        packed += one
    return bytes(packed)


def file_system(files: int) -> bytes:
    """Its size is not known, because a file that was not listed is sized only when it is looked up."""
    return struct.pack("=5Q3I28x", 0, 0, 0, files, 0, _BLOCK, MAX_NAME, _BLOCK)
