"""The real loaders' corpora, written once for each run. Copy one before damaging it.

All lie under `corpus_root / "data"`, so that `start_origin(folder=corpus_root)` serves them at
`/data/NAME/...`, and with `s3=True` as the bucket `data`.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.loaders import corpora

os.environ.update(
    LITDATA_DISABLE_VERSION_CHECK="1",
    HF_HUB_OFFLINE="1",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    JAX_PLATFORMS="cpu",
)


@dataclass(frozen=True)
class Corpus:
    folder: Path
    samples: list

    @property
    def key(self):
        """Where an origin serves the folder."""
        return f"data/{self.folder.name}"

    def names(self, pattern):
        return sorted(path.name for path in self.folder.glob(pattern))


@pytest.fixture(scope="session")
def corpus_root(tmp_path_factory):
    return tmp_path_factory.mktemp("corpora")


def _corpus(name, write):
    @pytest.fixture(scope="session")
    def fixture(corpus_root):
        folder = corpus_root / "data" / name
        return Corpus(folder, write(folder))

    return fixture


olmo_corpus = _corpus("olmo", corpora.write_olmo)
tar_corpus = _corpus("tars", corpora.write_webdataset)
mds_corpus = _corpus("mds", corpora.write_mds)
litdata_corpus = _corpus("litdata", corpora.write_litdata)
levanter_corpus = _corpus("levanter", corpora.write_levanter)
table_corpus = _corpus("tables", corpora.write_tables)
