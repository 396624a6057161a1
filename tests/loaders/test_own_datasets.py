"""TokenDataset and TarDataset under a real DataLoader, and the parsers against the libraries they follow."""

import io

import pytest

import rangefetch
from rangefetch.formats.wids import shards as wids
from rangefetch.parsers import samples, tar
from tests.formats.archives import archive
from tests.loaders import readers
from tests.loaders.corpora import SEQUENCE
from tests.loaders.processes import run


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_token_dataset_gives_olmo_s_instances(olmo_corpus, gateway, start_method):
    dataset = rangefetch.TokenDataset("s3://data/olmo/part-{0..2}.npy", SEQUENCE, "uint32", client=gateway.client())
    order, rows = run(readers.batches, dataset, start_method)
    assert len(order) == len(olmo_corpus.samples)
    assert rows == [olmo_corpus.samples[index] for index in order]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_tar_dataset_gives_what_webdataset_wrote(tar_corpus, gateway, start_method):
    dataset = rangefetch.TarDataset("web://tars/index.json", client=gateway.client())
    order, items = run(readers.batches, dataset, start_method, collate=list)
    assert len(order) == len(tar_corpus.samples)
    assert [{field: item[field] for field in ("__key__", "bin", "txt")} for item in items] == [
        tar_corpus.samples[index] for index in order
    ]


def test_samples_are_grouped_and_counted_as_webdataset_and_wids_do(tmp_path):
    from webdataset.tariterators import group_by_keys, tar_file_expander
    from wids.wids import compute_num_samples

    names = [
        "v1.0/a.seg.PNG",
        "README",
        "v1.0/a.txt",
        "./b.jpg",
        "__meta__/x.json",
        "./b.txt",
        "._c.jpg",
        "c.jpg",
    ]
    data = archive(dict.fromkeys([*names, "v1.0/plain", "v1.0/a.cls"], b"x"))
    members = tar.scan(lambda offset, length: data[offset : offset + length], len(data)).members
    theirs = group_by_keys(tar_file_expander([{"url": "", "stream": io.BytesIO(data)}]))
    assert [(sample.key, [extension for extension, _ in sample.fields]) for sample in samples.group(members)] == [
        (sample["__key__"], [field for field in sample if not field.startswith("__")]) for sample in theirs
    ]
    (tmp_path / "shard.tar").write_bytes(data)
    assert wids.count_samples(members) == compute_num_samples(str(tmp_path / "shard.tar"))
