"""What a clean stop leaves, so that the next daemon need not count the cache. It blocks.

`counts`, on each disk, has a cell for each slot: its size, the time of its folder, and a stamp. The slot's owner
writes the cell, and the next owner clears it before it writes a page, so that a crash leaves none. A cell whose folder
has changed since is not believed. With the sizes alone, any number of shards can write while they count.

`ledger-N-of-M` has the rows of one shard. They are taken only if all its slots on all disks have their stamp.
"""

import contextlib
import json
import os
import stat
import struct
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import zstandard

from rangefetch.cache.store import StoreFolder, set_aside
from rangefetch.shared_table import Place

_CELL = struct.Struct("<QqQ")
_FLAGS = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK


class Counts(NamedTuple):
    used: set[str]
    """The slots that have a folder."""
    sizes: dict[str, int]
    """Of those, where it is known."""
    stamps: set[int]
    """Of all slots. 0 stands for none."""


class Snapshot(NamedTuple):
    head: Any
    parts: Sequence[bytes | memoryview]


def _changed_at(store: StoreFolder, slot: str) -> int:
    try:
        return os.lstat(f"{store.objects}/{slot}").st_ctime_ns
    except FileNotFoundError:
        return 0


def _write_cells(descriptor: int, cells: Mapping[str, bytes]) -> None:
    for slot, cell in cells.items():
        os.pwrite(descriptor, cell, int(slot, 16) * _CELL.size)


def take_counts(store: StoreFolder, slots: Sequence[str]) -> Counts:
    counts, path = Counts(set(slots).intersection(os.listdir(store.objects)), {}, set()), store.root / "counts"
    try:
        descriptor = os.open(path, _FLAGS)
    except OSError:
        return counts._replace(stamps={0})
    try:
        cells = os.pread(descriptor, 256 * _CELL.size, 0).ljust(256 * _CELL.size, b"\0")
        for slot in slots:
            size, changed_at, sealed = _CELL.unpack_from(cells, int(slot, 16) * _CELL.size)
            believed = sealed and changed_at == (_changed_at(store, slot) if slot in counts.used else 0)
            believed = believed and sealed & 0xFFFF == size % 0xFFF1 + 1
            counts.stamps.add(sealed >> 16 if believed else 0)
            if believed and slot in counts.used:
                counts.sizes[slot] = size
        _write_cells(descriptor, dict.fromkeys(slots, bytes(_CELL.size)))
        os.fsync(descriptor)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(path)
        return Counts(counts.used, {}, {0})
    finally:
        os.close(descriptor)
    return counts


def save_counts(store: StoreFolder, sizes: Mapping[str, int], stamp: int) -> None:
    """Below the stamp, a cell has a check of its size."""
    cells = {s: _CELL.pack(size, _changed_at(store, s), stamp << 16 | size % 0xFFF1 + 1) for s, size in sizes.items()}
    set_aside(store.root / "counts", stat.S_ISREG)
    descriptor = os.open(store.root / "counts", _FLAGS | os.O_CREAT, 0o600)
    try:
        _write_cells(descriptor, cells)
    finally:
        os.close(descriptor)


def _path(store: StoreFolder, place: Place) -> Path:
    return store.root / f"ledger-{place.number}-of-{place.shards}"


def remove_others(store: StoreFolder, place: Place) -> None:
    """The ledgers of another number of shards."""
    for path in store.root.glob("ledger-*-of-*[0-9]"):
        if not path.name.endswith(f"-of-{place.shards}"):
            with contextlib.suppress(OSError):
                path.unlink()


def save_ledger(store: StoreFolder, place: Place, snapshot: Snapshot) -> None:
    path, head = _path(store, place), json.dumps([snapshot.head, [len(part) for part in snapshot.parts]]).encode()
    parts = [head + b"\n", *snapshot.parts]
    set_aside(path, stat.S_ISREG)
    try:
        with (
            open(os.open(path, _FLAGS | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file,
            zstandard.ZstdCompressor(1, write_checksum=True).stream_writer(file, sum(map(len, parts))) as packed,
        ):
            for part in parts:
                packed.write(part)
    except (OSError, zstandard.ZstdError):
        path.unlink(missing_ok=True)


def take_ledger(store: StoreFolder, place: Place) -> Snapshot | None:
    path = _path(store, place)
    with contextlib.suppress(OSError, ValueError, MemoryError, zstandard.ZstdError):
        if stat.S_ISREG(path.lstat().st_mode):
            packed = path.read_bytes()
            path.unlink()
            data = zstandard.ZstdDecompressor().decompress(packed)
            head, lengths = json.loads(data[: (at := data.index(b"\n") + 1)])
            ends = list(accumulate(lengths, initial=at))
            return Snapshot(head, [memoryview(data)[start:end] for start, end in pairwise(ends)])
    return None
