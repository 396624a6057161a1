"""The real loaders' corpora, written once for each run. Copy one before damaging it.

All lie under `corpus_root / "data"`, so that `start_origin(folder=corpus_root)` serves them at
`/data/NAME/...`, and with `s3=True` as the bucket `data`.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.loaders import corpora
from tests.support import faults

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


@pytest.fixture
def faulty(start_origin, corpus_root):
    """The corpora, over HTTP and as S3. The first reply about each object is bad, as are 20% of the rest."""
    seen, others = set(), faults.Mix(0.2)
    firsts = faults.in_turn(faults.html_page(502), faults.cut(100, "reset"), faults.short_body(100))

    def fault(request, reply):
        if request.key in seen:
            return others(request, reply)
        seen.add(request.key)
        return firsts(request, reply)

    yield start_origin(folder=corpus_root, s3=True, fault=fault)
    assert seen, "nothing reached the origin"


@pytest.fixture
def gateway(start_daemon, faulty):
    """A daemon that serves `faulty` by URL, as the bucket `data`, and as the source `web`."""
    flags = "--allow", "s3://data", "--allow", faulty.base, "--source", f"web={faulty.base}/data/"
    return start_daemon(*flags, env=faulty.aws_environment)
