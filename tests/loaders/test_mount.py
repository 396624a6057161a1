"""Loaders that want a local path, on a mount of an origin that fails often."""

import tarfile

import numpy as np
import pytest

from tests.loaders import corpora, readers
from tests.loaders.processes import run


@pytest.fixture
def mounted(gateway, faulty, mount):
    """`mounted(folder, pattern)` gives the paths on a mount for those of a corpus's folder."""

    def paths(folder, pattern):
        names = sorted(path.name for path in folder.glob(pattern))
        place = mount(gateway, *(faulty.url(f"data/{folder.name}/{name}") for name in names)).folder
        return [str(place / name) for name in names]

    return paths


def memmap_in_workers(paths):
    """Mapped before the workers are forked."""
    from torch.utils.data import ConcatDataset

    rows = [np.memmap(path, np.uint32, "r") for path in paths]
    rows = [row[: len(row) - len(row) % corpora.SEQUENCE].reshape(-1, corpora.SEQUENCE) for row in rows]
    return [row.tolist() for row in readers.in_workers(ConcatDataset(rows), shuffle=True)]


def write_megatron(prefix, documents):
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=np.int32)
    for document in documents:
        builder.add_document(torch.tensor(document), [len(document)])
    builder.finalize(f"{prefix}.idx")


def megatron(prefix):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    return [[row.tolist() for row in IndexedDataset(prefix, mmap=mapped)] for mapped in (True, False)]


def tar_members(paths):
    found = {}
    for path in paths:
        with tarfile.open(path) as tar:
            found |= {member.name: tar.extractfile(member).read() for member in tar}
    return found


def parquet(paths):
    import pyarrow.parquet

    return [pyarrow.parquet.read_table(paths, memory_map=mapped).to_pylist() for mapped in (True, False)]


def tensors(path):
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name).numpy().tobytes() for name in list(file.keys())}


def test_memmap_in_forked_workers(olmo_corpus, mounted):
    assert sorted(run(memmap_in_workers, mounted(olmo_corpus.folder, "*.npy"))) == sorted(olmo_corpus.samples)


def test_olmo_with_local_paths(olmo_corpus, mounted):
    assert sorted(run(readers.olmo, mounted(olmo_corpus.folder, "*.npy"))) == sorted(olmo_corpus.samples)


def test_megatron(corpus_root, mounted):
    (folder := corpus_root / "data/megatron-mounted").mkdir(parents=True)
    documents = [corpora.tokens(500 + 91 * n, n).tolist() for n in range(60)]
    run(write_megatron, folder / "text", documents)
    assert run(megatron, mounted(folder, "text.*")[0].removesuffix(".bin")) == [documents, documents]


def test_tarfile(tar_corpus, mounted):
    local = tar_members(sorted(tar_corpus.folder.glob("*.tar")))
    assert len(local) == 2 * len(tar_corpus.samples)
    assert run(tar_members, mounted(tar_corpus.folder, "*.tar")) == local


def test_pyarrow(table_corpus, mounted):
    assert run(parquet, mounted(table_corpus.folder, "*.parquet")) == [table_corpus.samples] * 2


def test_safetensors(corpus_root, mounted):
    from safetensors.numpy import save_file

    (folder := corpus_root / "data/weights").mkdir(parents=True)
    weights = {f"layer.{n}": np.random.default_rng(n).random((300, 1000), np.float32) for n in range(4)}
    save_file(weights, folder / "model.safetensors")
    (path,) = mounted(folder, "*.safetensors")
    assert run(tensors, path) == {name: array.tobytes() for name, array in weights.items()}
