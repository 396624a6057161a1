"""Any damage gives a report: no traceback, no huge allocation, nothing unprintable."""

import contextlib
import functools
import gzip
import json
import os
import struct
import tracemalloc

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from rangefetch import Invalid
from rangefetch.corpus import Store, read_corpus
from rangefetch.formats.table import FORMATS
from tests.check import datasets
from tests.check.damage import damaged
from tests.check.datasets import VOCABULARY, check, codes, edit_json, patch, tar_of, tokens

EXAMPLES = int(os.environ.get("RANGEFETCH_TEST_EXAMPLES", "60"))


def plain(name, write):
    def writer(folder):
        write(folder / name)
        return folder / name

    return writer


WRITERS = {
    "tokens": plain("a.npy", tokens(100, "uint32").tofile),
    "npy": plain("a.npy", lambda path: np.save(path, tokens(100))),
    "tar": plain("a.tar", lambda path: path.write_bytes(tar_of(2))),
    "tgz": plain("a.tgz", lambda path: path.write_bytes(gzip.compress(tar_of(2), mtime=0))),
    "jsonl.zst": plain("a.jsonl.zst", lambda path: path.write_bytes(zstandard.compress(b'{"text": "a"}\n' * 99))),
    "parquet": plain("a.parquet", lambda path: path.write_bytes(datasets.parquet_of(100))),
    "safetensors": plain("a.safetensors", lambda path: save_file({"a": tokens(100)}, path)),
    "wids": functools.partial(datasets.write_wids, digests=False),
    "mds": functools.partial(datasets.write_mds, digests=False),
    "mds zstd": functools.partial(datasets.write_mds, digests=False, packed=True),
    "litdata": datasets.write_litdata,
} | {
    f"litdata {level}": functools.partial(datasets.write_litdata, bare=False, level=level)
    for level in (None, "chunk", "batch", "sample")
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_damage_gives_a_report(tmp_path, write):
    argument = write(tmp_path)
    originals = {path: path.read_bytes() for path in sorted(tmp_path.iterdir())}
    verdicts = set()

    @settings(max_examples=EXAMPLES)
    @given(st.data())
    def run(data):
        victim = data.draw(st.sampled_from(list(originals)))
        victim.write_bytes(data.draw(damaged(victim.name, originals[victim])))
        try:
            report = check(argument, **data.draw(st.sampled_from([{"vocab_size": VOCABULARY, "max_length": 40}, {}])))
        finally:
            victim.write_bytes(originals[victim])
        assert all(str(finding).isprintable() for finding in report.findings)
        verdicts.add(json.loads(json.dumps(report.as_json()))["ok"])

    run()
    assert False in verdicts


@pytest.mark.parametrize("write", [datasets.write_wids, datasets.write_mds])
def test_with_digests_no_change_to_a_shard_passes(tmp_path, write):
    index = write(tmp_path)
    victim = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    original = victim.read_bytes()

    @settings(max_examples=EXAMPLES)
    @given(damaged(victim.name, original))
    def run(data):
        victim.write_bytes(data)
        assert check(index).ok == (data == original)

    run()


DOCUMENTS = {
    "list.txt": b"# mine\nhttps://host/{0..3}.npy::s3://bucket/a.npy\nhttp://host:80/b.tar?x=1\n",
    "mix.txt": b"a,data/{TOKENIZER}/0.npy\nb,data/{TOKENIZER}/1.npy\n",
    "run.yaml": b"r: &r s3://b\nseed: 1\ndata:\n  drop_last: true\n  paths: ['${r}/a', *r, '${oc.env:X,}']\n",
    "run.json": json.dumps(
        {
            "model": {"vocab_size": 9, "embedding_size": 9, "max_sequence_length": 2},
            "evaluators": [{"data": {"datasets": {"a": ["a.npy"]}}}],
            "data": {
                "paths": ["b.npy"],
                "label_mask_paths": ["c.npy"],
                "memmap_dtype": "uint32",
                "drop_last": True,
            },
            "save_folder": "${data.paths.0}",
        }
    ).encode(),
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_damaged_list_or_config_is_read_or_refused(tmp_path, name):
    def connect():
        raise Invalid("no daemon")

    @settings(max_examples=2 * EXAMPLES)
    @given(damaged(name, DOCUMENTS[name]))
    def run(data):
        (tmp_path / name).write_bytes(data)
        with contextlib.suppress(Invalid):
            assert read_corpus([str(tmp_path / name)], Store(connect), FORMATS, mix_base="s3://b", tokenizer="t").shards

    run()


def test_lying_lengths_and_a_zstd_bomb_allocate_nothing(tmp_path):
    counted, long, bomb = (datasets.write_mds(tmp_path / name, digests=False, packed=name == "c") for name in "abc")
    patch(counted.with_name("shard.mds"), 0, struct.pack("<I", 2**24))
    edit_json(counted, lambda document: document["shards"][0].update(samples=2**24))
    patch(long.with_name("shard.mds"), 28, b"\xff\xff\xff\xff")
    packed = bomb.with_name("shard.mds.zstd")
    packed.write_bytes(packed.read_bytes() + zstandard.compress(bytes(1 << 24)) * 1000)
    edit_json(bomb, lambda document: document["shards"][0]["zip_data"].update(bytes=packed.stat().st_size))
    tracemalloc.start()
    try:
        report = check(counted, long, bomb, vocab_size=VOCABULARY)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert codes(report) == ["error truncated", "error truncated", "error wrong-size"]
    assert peak < 16 << 20
