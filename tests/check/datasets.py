"""Small datasets in each format, built from its description. tests/loaders has the real libraries'."""

import hashlib
import json
import struct

import numpy as np
import xxhash
import zstandard

from rangefetch.check import Finding, Options, check_corpus
from rangefetch.corpus import Store, read_corpus
from rangefetch.formats.table import FORMATS
from tests.formats.archives import archive

VOCABULARY = 50_000


def no_daemon():
    raise AssertionError("this needs no daemon")


def check(*arguments, connect=no_daemon, dtype=None, **options):
    earlier = []
    with Store(connect) as store:
        corpus = read_corpus(
            [str(argument) for argument in arguments],
            store,
            FORMATS,
            on_bad_index=lambda *bad: earlier.append(Finding.bad_index(*bad)),
        )
        return check_corpus(
            corpus, store, FORMATS, Options(dtype=dtype and np.dtype(dtype), **options), earlier=earlier
        )


def codes(report):
    return [f"{finding.severity} {finding.code}" for finding in report.findings]


def tokens(count, dtype="int32", seed=0):
    return np.random.default_rng(seed).integers(1, VOCABULARY, count).astype(dtype)


def patch(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def _table(items, between=b""):
    offsets = np.cumsum([4 * (len(items) + 2) + len(between), *map(len, items)]).astype("<u4")
    return struct.pack("<I", len(items)) + offsets.tobytes() + between + b"".join(items)


def _index(folder, document):
    (folder / "index.json").write_text(json.dumps(document))
    return folder / "index.json"


def tar_of(count, first=0):
    return archive(
        {f"{n:04}.{field}": bytes([n]) * 700 for n in range(first, first + count) for field in ("bin", "cls")}
    )


def write_wids(folder, tars=None, counts=None, digests=True):
    folder.mkdir(parents=True, exist_ok=True)
    shards = []
    for number, data in enumerate(tars or [tar_of(5), tar_of(5, 5)]):
        (folder / f"{number}.tar").write_bytes(data)
        known = {"filesize": len(data), "md5sum": hashlib.md5(data).hexdigest()} if digests else {}
        shards.append({"url": f"{number}.tar", "nsamples": counts[number] if counts else 5} | known)
    return _index(folder, {"wids_version": 1, "shardlist": shards})


def write_mds(folder, rows=None, packed=False, digests=True, column="tokens", encoding="ndarray:int32"):
    """One shard, `shard.mds` or `shard.mds.zstd`, with a fixed-size column before the tokens."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = [tokens(40, seed=n) for n in range(6)] if rows is None else rows
    columns = {
        "column_names": ["id", column],
        "column_encodings": ["int", encoding],
        "column_sizes": [8, None],
    }
    prefixed = encoding.startswith("ndarray")
    values = [(struct.pack("<BH", 5, len(row)) if prefixed else b"") + row.tobytes() for row in rows]
    raw = _table([struct.pack("<Iq", len(value), 7) + value for value in values], json.dumps(columns).encode())

    def describe(name, data):
        hashes = {"sha1": hashlib.sha1(data).hexdigest(), "xxh64": xxhash.xxh64_hexdigest(data)}
        return {"basename": name, "bytes": len(data), "hashes": hashes if digests else {}}

    name, stored = ("shard.mds.zstd", zstandard.compress(raw)) if packed else ("shard.mds", raw)
    (folder / name).write_bytes(stored)
    shard = columns | {"format": "mds", "samples": len(rows), "raw_data": describe("shard.mds", raw)}
    shard |= {
        "compression": "zstd:7" if packed else None,
        "zip_data": describe(name, stored) if packed else None,
    }
    return _index(folder, {"shards": [shard], "version": 2})


def write_litdata(folder, rows=None, bare=True, old=False, level=None):
    """One chunk. `level` is what a zstd frame holds: "chunk", "batch" or "sample"."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = [tokens(40, seed=n) for n in range(6)] if rows is None else rows
    items = [(b"" if bare else struct.pack("<I", row.nbytes)) + row.tobytes() for row in rows]
    data = _table([zstandard.compress(item) for item in items] if level == "sample" else items)
    if level == "batch":
        body = b"".join(items)
        data = struct.pack("<8sHHIII", b"LDFZ01", 1, 0, len(items), 256, 1)
        data += np.cumsum([0, *map(len, items)]).astype("<u4").tobytes()
        frame = zstandard.compress(body)
        data += struct.pack("<IIQII", 0, len(items), len(data) + 24, len(frame), len(body)) + frame
    name = "chunk.zstd.bin" if level == "chunk" else "chunk.bin"
    (folder / name).write_bytes(zstandard.compress(data) if level == "chunk" else data)
    chunk = {"filename": name, "chunk_size": len(rows), "dim": sum(map(len, rows)) if bare else None}
    chunk["chunk_bytes"] = sum(map(len, items)) if old else len(data)
    config = {"data_format": ["no_header_numpy:2"], "item_loader": "TokensLoader" if bare else "PyTreeLoader"}
    config |= {"compression": level and "zstd", "compression_level": level}
    return _index(folder, {"chunks": [chunk], "config": config})


def parquet_of(length):
    """Three rows in one column of `length` bytes, with a footer that has only the fields about those."""
    size = bytes([2 * length & 127 | 128, 2 * length >> 7])
    footer = b"\x15\x02\x26\x06\x19\x1c\x19\x1c\x3c\x76" + size + b"\x26\x08" + bytes(3) + b"\x28\x01a\x00"
    return b"PAR1" + bytes(length) + footer + struct.pack("<I", len(footer)) + b"PAR1"
