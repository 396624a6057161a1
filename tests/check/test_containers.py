"""Files that say where they end."""

import bz2
import gzip
import lzma
import random

import pytest
import zstandard
from safetensors.numpy import save

from tests.check.datasets import check, codes, parquet_of, tar_of, tokens

TEXT = b"".join(b'{"text": "%d"}\n' % random.Random(number).getrandbits(99) for number in range(9000))
SOUND = {
    "a.jsonl.zst": zstandard.compress(TEXT),
    "frames.zst": b"\x50\x2a\x4d\x18\x01\0\0\0x" + zstandard.compress(TEXT[:99]) + zstandard.compress(TEXT[99:]),
    "a.json.gz": gzip.compress(TEXT[:99]) + gzip.compress(TEXT[99:]),
    "a.bz2": bz2.compress(TEXT),
    "a.xz": lzma.compress(TEXT),
    "no-extension": gzip.compress(TEXT),
    "a.tar.gz": gzip.compress(tar_of(20)),
    "a.tar.zst": zstandard.ZstdCompressor(write_checksum=True).compress(tar_of(20)),
    "a.parquet": parquet_of(4000),
    "a.safetensors": save({"a": tokens(500), "b": tokens(9)}, {"note": "x"}),
}


def found(folder, name, data):
    (folder / name).write_bytes(data)
    return [code.removeprefix("error ") for code in codes(check(folder / name))]


@pytest.mark.parametrize("name", SOUND)
def test_a_whole_file_is_sound_and_a_cut_one_is_an_error(tmp_path, name):
    data = SOUND[name]
    assert not found(tmp_path, name, data)
    for length in 30, len(data) // 2, len(data) - 1:
        assert found(tmp_path, name, data[:length]) == ["truncated"]


def test_other_wrong_lengths(tmp_path):
    table, tensors = SOUND["a.parquet"], SOUND["a.safetensors"]
    assert found(tmp_path, "a.parquet", table[:100] + table[101:]) == ["truncated"]
    assert found(tmp_path, "a.safetensors", tensors + b"\0") == ["data-after-end"]
    assert found(tmp_path, "a.jsonl.gz", bytes(9000)) == ["bad-compression"]


def test_zstd_with_a_long_window_is_sound(tmp_path):
    packer = zstandard.ZstdCompressor(
        compression_params=zstandard.ZstdCompressionParameters(window_log=31)
    ).compressobj()
    assert not found(tmp_path, "a.zst", packer.compress(TEXT) + packer.flush())
