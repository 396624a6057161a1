"""`check` on what the real libraries write, and on the damage behind each real crash."""

import json
import shutil

import numpy as np
import pytest
import tensorstore
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.check.damage import damaged
from tests.check.datasets import check, codes, edit_json
from tests.formats.archives import archive
from tests.loaders import corpora
from tests.loaders.corpora import VOCABULARY


@pytest.fixture(autouse=True)
def wids_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WIDS_CACHE", str(tmp_path / "wids"))
    return tmp_path / "wids"


def copy(corpus, tmp_path):
    return shutil.copytree(corpus.folder, tmp_path / "copy")


def assert_sound(argument, samples=(), **options):
    for scan in ({}, {"vocab_size": VOCABULARY}):
        report = check(argument, **scan, **options)
        assert (report.findings, report.sound) == ((), report.files)
    assert report.tokens == sum(map(len, samples))


# OLMo


def test_a_config_that_olmo_saved_is_read_as_olmo_reads_it(olmo_corpus, tmp_path):
    from olmo.config import DataConfig, ModelConfig, TrainConfig

    paths = [str(olmo_corpus.folder / name) for name in olmo_corpus.names("*.npy")]
    model = ModelConfig(vocab_size=VOCABULARY, max_sequence_length=corpora.SEQUENCE)
    TrainConfig(model=model, data=DataConfig(paths=paths, memmap_dtype="uint32")).save(tmp_path / "config.yaml")
    report = check(tmp_path / "config.yaml")
    assert (report.findings, report.sound) == ((), 3)
    assert report.tokens == sum(map(len, olmo_corpus.samples)) + 300


@pytest.mark.parametrize("tokenizer", ["allenai/dolma2-tokenizer", "allenai/gpt-neox-olmo-dolma-v1_5"])
def test_every_published_mix_gives_olmo_core_s_own_urls(tokenizer):
    import olmo_core.data.mixes as mixes

    from rangefetch.corpus import Store, read_corpus
    from rangefetch.formats.table import FORMATS
    from rangefetch.urls import normalize

    for mix in mixes.DataMix:
        path = f"{mixes.__path__[0]}/{mix}.txt"
        corpus = read_corpus([path], Store(None), FORMATS, mix_base="s3://base", tokenizer=tokenizer)
        assert list(corpus.sequence) == [normalize(url) for url in mix.build("s3://base", tokenizer)[0]], mix


# webdataset and wids


def test_webdataset_s_shards_and_their_index_are_sound(tar_corpus):
    assert_sound(tar_corpus.folder / "shard-{000000..000003}.tar")
    assert_sound(tar_corpus.folder / "index.json")


def test_webdataset_silently_loses_what_check_calls_truncated(tar_corpus, tmp_path):
    import tarfile

    import webdataset

    shard = copy(tar_corpus, tmp_path) / "shard-000000.tar"
    with tarfile.open(shard) as tar:
        cut = tar.getmembers()[10].offset
    shard.write_bytes(shard.read_bytes()[:cut])
    assert sum(1 for _ in webdataset.WebDataset(str(shard), shardshuffle=False)) == 5
    assert codes(check(shard)) == ["error truncated"]


def read_wids(index):
    import wids

    dataset = wids.ShardListDataset(str(index), transformations=[])
    return [dataset[number][".bin"].read() for number in range(len(dataset))]


def test_the_wids_crash_from_its_cache_is_named_and_repaired(tar_corpus, wids_cache):
    index = tar_corpus.folder / "index.json"
    expected = [sample["bin"] for sample in tar_corpus.samples]
    assert read_wids(index) == expected
    assert check(index).findings == ()
    (cached,) = wids_cache.glob("*shard-000002.tar")
    cached.write_bytes(cached.read_bytes()[: 64 * 1024])
    with pytest.raises(IndexError, match="list index out of range"):
        read_wids(index)

    (finding,) = check(index).findings
    assert (finding.code, finding.found) == ("wids-cache", "65,536") and cached.name in finding.place
    assert codes(check(index, repair=True)) == ["repaired wids-cache"]
    assert read_wids(index) == expected


def test_the_wids_crash_from_a_wrong_nsamples_is_named(tar_corpus, tmp_path):
    index = copy(tar_corpus, tmp_path) / "index.json"
    edit_json(index, lambda document: document["shardlist"][1].update(nsamples=11))
    with pytest.raises(IndexError, match="list index out of range"):
        read_wids(index)
    (finding,) = check(index).findings
    assert finding.file.endswith("shard-000001.tar") and (finding.code, finding.found) == (
        "wrong-count",
        "10",
    )


@pytest.mark.parametrize(
    "names",
    [
        ["x" * 100 + f"{n}.txt" for n in range(3)],
        ["x" * 97 + f"{n}.txt" for n in range(3)],
        ["é.a", "è.a", "e.a"],
        ["a.x", "._a.x", "a.y", "__meta__.json", "README"],
        ["v1.0/a.x", "v1.0/b", "v1.0/b.x", "a.x", "b.x", "a.x"],
    ],
)
def test_odd_names_are_counted_as_wids_counts_them(tmp_path, names):
    from wids.wids import compute_num_samples

    (tmp_path / "0.tar").write_bytes(archive([(name, b"1") for name in names]))
    shard = {"url": "0.tar", "nsamples": compute_num_samples(str(tmp_path / "0.tar"))}
    (tmp_path / "index.json").write_text(json.dumps({"wids_version": 1, "shardlist": [shard]}))
    found = codes(check(tmp_path / "index.json"))
    assert found and "error wrong-count" not in found


# MosaicML Streaming


@pytest.mark.parametrize(
    ("encoding", "dtype", "options"),
    [
        ("ndarray:int32", "int32", {}),
        ("ndarray:int32", "int32", {"compression": "zstd:7", "hashes": ["sha1", "xxh3_64", "xxh64"]}),
        ("ndarray:uint16:512", "uint16", {"compression": "gz"}),
        ("ndarray", "int64", {"compression": "bz2", "hashes": ["md5"]}),
        ("bytes", "int64", {"size_limit": None}),
    ],
)
def test_mds_writer_s_shards_are_sound(tmp_path, encoding, dtype, options):
    rows = [corpora.tokens(512, n, dtype) for n in range(60)]
    samples = corpora.write_mds(tmp_path / "mds", rows, encoding, **options)
    assert_sound(tmp_path / "mds/index.json", samples, max_length=512)


def test_a_merged_mds_index_of_mixed_columns_is_sound(tmp_path):
    streaming = corpora.mosaicml()
    from streaming.base.util import merge_index

    columns = {
        "input_ids": "ndarray:int32",
        "labels": "ndarray:int64",
        "id": "int",
        "text": "str",
        "x": "pkl",
    }
    rows = [corpora.tokens(n + 1, n) for n in range(20)]
    for part in "01":
        with streaming.MDSWriter(out=str(tmp_path / "mds" / part), columns=columns) as writer:
            for row in rows:
                writer.write({"input_ids": row, "labels": np.full(3, -100), "id": 1, "text": "é", "x": {1}})
    merge_index(str(tmp_path / "mds"), keep_local=True)
    assert_sound(tmp_path / "mds", rows * 2)


def stream_mds(folder):
    dataset = corpora.mosaicml().StreamingDataset(local=str(folder), batch_size=1, shuffle=False)
    return [torch.from_numpy(dataset[number]["tokens"].astype("int64")) for number in range(len(dataset))]


def test_the_embedding_crash_is_named_down_to_the_token(tmp_path):
    rows = [corpora.tokens(512, n) for n in range(100)]
    rows[77][300] = 50276
    rows[5] = corpora.tokens(2048, 5)
    corpora.write_mds(tmp_path / "mds", rows, size_limit=1 << 20)
    samples = stream_mds(tmp_path / "mds")
    with pytest.raises(IndexError, match="index out of range in self"):
        torch.nn.Embedding(50272, 4)(torch.cat(samples))
    with pytest.raises(IndexError, match="index out of range in self"):
        torch.nn.Embedding(1024, 4)(torch.arange(len(samples[5])))

    outside, long = check(tmp_path / "mds/index.json", vocab_size=50272, max_length=1024).findings
    assert (outside.code, outside.place, outside.found) == (
        "id-outside-vocabulary",
        "sample 77, token 300",
        "50276",
    )
    assert (long.code, long.place, long.found) == ("sample-too-long", "sample 5", "2048")


# litdata


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "zstd", "compression_level": "chunk"},
        {"as_tokens": False},
        {"as_tokens": False, "compression": "zstd", "compression_batch_size": 4},
        {"as_tokens": False, "compression": "zstd:4", "compression_level": "chunk"},
        {"as_tokens": False, "compression": "zstd", "compression_level": "sample"},
    ],
    ids=str,
)
def test_litdata_s_chunks_are_cleared_and_a_truncated_one_is_caught(tmp_path, options):
    folder = tmp_path / "litdata"
    assert_sound(folder / "index.json", corpora.write_litdata(folder, **options))
    chunk = sorted(folder.glob("*.bin"))[2]
    chunk.write_bytes(chunk.read_bytes()[:-100])
    report = check(folder / "index.json")
    assert "error truncated" in codes(report) and {finding.file for finding in report.findings} == {str(chunk)}


# Levanter


def zarr(folder, array):
    return tensorstore.open({"driver": "zarr3", "kvstore": f"file://{folder}/input_ids/{array}"}).result()


def test_a_levanter_cache_is_sound(levanter_corpus):
    assert_sound(levanter_corpus.folder, levanter_corpus.samples)
    assert_sound(levanter_corpus.folder / "shard_ledger.json", levanter_corpus.samples)


_READ_ROW = """
import numpy as np
from levanter.store.cache import TreeCache

try:
    TreeCache.load(given, {"input_ids": np.zeros(0, "int32")}).store.get_batch_sync([2])
except IndexError as error:
    result = str(error)
"""


def test_the_levanter_crash_is_named_with_its_own_numbers(levanter_corpus, tmp_path):
    folder = copy(levanter_corpus, tmp_path)
    zarr(folder, "offsets")[3:5].write(0).result()
    message = "(6500, -1) do not specify a valid closed index interval"
    assert message in corpora.levanter(_READ_ROW, str(folder))
    (finding,) = check(folder).findings
    assert (finding.code, finding.place) == ("bad-offsets", "input_ids/offsets[3], the end of row 2")
    assert message in finding.advice


def cut(path):
    path.write_bytes(path.read_bytes()[:-1])


@pytest.mark.parametrize(
    ("damage", "code", "place"),
    [
        (lambda folder: (folder / "input_ids/data/c/0").unlink(), "missing-chunk", "input_ids/data/c/0"),
        (
            lambda folder: (folder / "input_ids/offsets/c/0").unlink(),
            "missing-chunk",
            "input_ids/offsets/c/0",
        ),
        (
            lambda folder: zarr(folder, "data")[2**18 : 2**19].write(0).result(),
            "missing-chunk",
            "input_ids/data/c/0",
        ),
        (
            lambda folder: (folder / "input_ids/data/zarr.json").unlink(),
            "missing",
            "input_ids/data/zarr.json",
        ),
        (lambda folder: cut(folder / "input_ids/data/c/0"), "bad-chunk", "input_ids/data/c/0"),
        (lambda folder: zarr(folder, "offsets")[0].write(99).result(), "wrong-count", "input_ids/offsets[0]"),
        (
            lambda folder: zarr(folder, "offsets")[100].write(2**50).result(),
            "wrong-count",
            "input_ids/offsets[100]",
        ),
        (
            lambda folder: zarr(folder, "data")[300_000].write(VOCABULARY).result(),
            "id-outside-vocabulary",
            "input_ids/data[300000]",
        ),
    ],
)
def test_damage_to_a_levanter_cache_is_placed(levanter_corpus, tmp_path, damage, code, place):
    damage(folder := copy(levanter_corpus, tmp_path))
    report = check(folder, vocab_size=VOCABULARY)
    assert [(finding.code, finding.place) for finding in report.findings] == [(code, place)]
    assert (report.ok, report.sound) == (False, 0)


def test_a_ledger_of_an_older_levanter_and_a_sharded_one(levanter_corpus, tmp_path):
    ledger = json.loads((levanter_corpus.folder / "shard_ledger.json").read_text())
    old = copy(levanter_corpus, tmp_path)
    edit_json(old / "shard_ledger.json", lambda document: document.update(field_counts={}))
    assert_sound(old, levanter_corpus.samples)

    for part in "ab":
        shutil.copytree(levanter_corpus.folder, tmp_path / "sharded" / part)
    counts = ledger["field_counts"]
    ledger |= {"layout": "sharded", "total_num_rows": 200, "shard_rows": {"a": 100, "b": 100}}
    ledger |= {"finished_shards": ["a", "b"], "field_counts_by_shard": {"a": counts, "b": counts}}
    ledger["field_counts"] = {"input_ids": 2 * counts["input_ids"]}
    (tmp_path / "sharded/shard_ledger.json").write_text(json.dumps(ledger))
    assert_sound(tmp_path / "sharded", levanter_corpus.samples * 2)


def test_any_damage_to_a_levanter_cache_gives_a_report(levanter_corpus, tmp_path):
    folder = copy(levanter_corpus, tmp_path)
    originals = {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}
    verdicts = set()

    @settings(max_examples=200)
    @given(st.data())
    def run(data):
        victim = data.draw(st.sampled_from(list(originals)))
        victim.write_bytes(data.draw(damaged(victim.name, originals[victim])))
        try:
            verdicts.add(check(folder, vocab_size=VOCABULARY).ok)
        finally:
            victim.write_bytes(originals[victim])

    run()
    assert False in verdicts


# Parquet


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False, "write_page_index": True, "compression": "zstd"}])
@pytest.mark.parametrize("rows", [0, 5000])
def test_a_parquet_file_is_as_long_as_pyarrow_says(tmp_path, options, rows):
    import pyarrow
    import pyarrow.parquet

    columns = {f"c{number}": [number * row % 7 for row in range(rows)] for number in range(20)}
    table = pyarrow.table(columns | {"text": [str(row) for row in range(rows)], "nested": [{"a": [1.5]}] * rows})
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet", row_group_size=300, **options)
    report, data = check(path), path.read_bytes()
    assert (report.findings, report.checked[0].samples) == ((), rows)
    path.write_bytes(data[:10] + data[len(data) // 3 :] if rows else data[:-1])
    assert codes(check(path)) == ["error truncated"]
