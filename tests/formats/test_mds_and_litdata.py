"""MDS shards, litdata chunks and Levanter ledgers."""

import functools
import json
import struct

import pytest
import zstandard

from tests.check.datasets import VOCABULARY, check, codes, edit_json, patch, tokens, write_litdata, write_mds

WRITERS = {
    "mds": functools.partial(write_mds, digests=False),
    "mds zstd": functools.partial(write_mds, digests=False, packed=True),
    "litdata tokens": write_litdata,
    "litdata old": functools.partial(write_litdata, old=True),
    "litdata old zstd": functools.partial(write_litdata, old=True, level="chunk"),
    "litdata items": functools.partial(write_litdata, bare=False),
    "litdata zstd chunk": functools.partial(write_litdata, bare=False, level="chunk"),
    "litdata zstd batch": functools.partial(write_litdata, bare=False, level="batch"),
    "litdata zstd sample": functools.partial(write_litdata, bare=False, level="sample"),
}
each_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


def shard_of(index):
    (shard,) = (path for path in index.parent.iterdir() if path != index)
    return shard


@each_writer
def test_a_healthy_dataset_is_sound_and_every_token_is_seen(tmp_path, write):
    report = check(write(tmp_path), vocab_size=VOCABULARY, max_length=40)
    assert (report.findings, report.sound, report.tokens) == ((), 1, 240)


@each_writer
def test_an_id_outside_the_vocabulary_is_placed(tmp_path, write):
    rows = [tokens(40, seed=n) for n in range(6)]
    rows[4][7] = VOCABULARY
    index = write(tmp_path, rows)
    assert check(index).ok
    (finding,) = check(index, vocab_size=VOCABULARY).findings
    assert finding.found == "50000" and finding.place in ("sample 4, token 7", "token 167")


@each_writer
@pytest.mark.parametrize("keep", [3, 30, -1])
def test_truncation_is_found_without_a_scan(tmp_path, write, keep):
    shard = shard_of(index := write(tmp_path))
    shard.write_bytes(shard.read_bytes()[:keep])
    assert {"error truncated", "error bad-compression"} & set(codes(check(index)))


@each_writer
def test_a_count_that_differs_from_the_index(tmp_path, write):
    index = write(tmp_path)
    index.write_text(index.read_text().replace('"samples": 6', '"samples": 7').replace('_size": 6', '_size": 7'))
    assert "error wrong-count" in codes(check(index))


@pytest.mark.parametrize("write", [WRITERS["mds"], WRITERS["litdata items"]])
def test_falling_offsets_and_sizes_that_do_not_add_up(tmp_path, write):
    shard = shard_of(index := write(tmp_path))
    (first,) = struct.unpack_from("<I", shard.read_bytes(), 4)
    patch(shard, first, b"\xff\xff\xff\xff")
    assert codes(check(index, vocab_size=VOCABULARY)) == ["error bad-sample"]
    patch(shard, 16, bytes(4))
    (finding,) = check(index).findings
    assert (finding.code, finding.place) == ("bad-offsets", "sample 2")


@pytest.mark.parametrize("write", [WRITERS["mds zstd"], WRITERS["litdata zstd batch"]])
def test_samples_over_the_length(tmp_path, write):
    (finding,) = check(write(tmp_path, [tokens(n) for n in (40, 41, 9, 90)]), max_length=40).findings
    assert (finding.code, finding.place) == ("sample-too-long", "sample 1")
    assert finding.found == "41, the first of 2 such samples (the longest has 90)"


@pytest.mark.parametrize(("packed", "part"), [(False, "raw_data"), (True, "raw_data"), (True, "zip_data")])
@pytest.mark.parametrize("algorithm", ["sha1", "xxh64"])
def test_each_mds_digest_is_verified(tmp_path, packed, part, algorithm):
    index = write_mds(tmp_path, packed=packed)
    assert check(index).ok
    edit_json(index, lambda document: document["shards"][0][part]["hashes"].update({algorithm: "00"}))
    assert codes(check(index)) == ["error wrong-digest"]


def test_mds_columns_of_bytes_are_int64_unless_told_otherwise(tmp_path):
    assert check(write_mds(tmp_path, [tokens(9, "int64")], encoding="bytes"), vocab_size=VOCABULARY).tokens == 9
    index = write_mds(tmp_path, [tokens(9, "uint16")], encoding="bytes")
    assert codes(check(index, vocab_size=VOCABULARY)) == ["error bad-sample"]
    assert check(index, vocab_size=VOCABULARY, dtype="uint16").tokens == 9


def test_an_mds_index_of_other_columns(tmp_path):
    index = write_mds(tmp_path)
    index.write_text(index.read_text().replace("int32", "int64"))
    assert codes(check(index)) == ["error bad-header"]


def test_a_local_mds_copy_that_streaming_has_unpacked(tmp_path):
    shard = shard_of(index := write_mds(tmp_path, packed=True))
    shard.with_name("shard.mds").write_bytes(zstandard.decompress(shard.read_bytes()))
    shard.unlink()
    assert check(index).sound == 1


def test_variants_that_cannot_be_read_are_never_sound(tmp_path):
    indexes = [write_mds(tmp_path / "a", encoding="pkl"), write_mds(tmp_path / "b", packed=True)]
    indexes += [write_litdata(tmp_path / "c"), write_litdata(tmp_path / "d")]
    edit_json(indexes[1], lambda document: document["shards"][0].update(compression="snappy"))
    edit_json(indexes[2], lambda document: document["config"].update(encryption={"level": "chunk"}))
    edit_json(indexes[3], lambda document: document["config"].update(item_loader="ParquetLoader"))
    report = check(*indexes, vocab_size=VOCABULARY)
    assert (codes(report), report.sound) == (["unchecked unchecked"] * 4, 0)


def test_litdata_s_dim_must_match_its_tokens(tmp_path):
    edit_json(index := write_litdata(tmp_path), lambda document: document["chunks"][0].update(dim=241))
    assert codes(check(index)) == ["error wrong-count"]


def test_a_levanter_ledger_is_judged_before_its_arrays(tmp_path):
    ledger = {"total_num_rows": 6, "shard_rows": {"a": 2, "b": 3}, "is_finished": False}
    (tmp_path / "shard_ledger.json").write_text(json.dumps(ledger))
    report = check(tmp_path)
    assert codes(report)[:2] == ["error unfinished", "error wrong-count"] and report.sound == 0


def test_levanter_arrays_with_no_ledger_are_unfinished(tmp_path):
    (tmp_path / "input_ids/offsets").mkdir(parents=True)
    (tmp_path / "input_ids/offsets/zarr.json").write_text("{}")
    assert codes(check(tmp_path)) == ["error unfinished"]
