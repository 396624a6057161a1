"""The real libraries' corpora through a daemon: checked, copied by `get`, and read from the copy."""

import json

import pytest

from tests.loaders import corpora


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("s3", [False, True], ids=["http", "s3"])
def test_each_corpus_is_sound_and_copies_exactly(
    s3,
    corpus_root,
    tar_corpus,
    mds_corpus,
    litdata_corpus,
    levanter_corpus,
    start_origin,
    start_daemon,
    tmp_path,
):
    origin = start_origin(folder=corpus_root, s3=s3)
    daemon = start_daemon(env=origin.aws_environment | {"WIDS_CACHE": tmp_path / "none"})
    for corpus in (tar_corpus, mds_corpus, litdata_corpus, levanter_corpus):
        folder = f"s3://{corpus.key}/" if s3 else origin.url(corpus.key + "/")
        done = daemon.cli("check", folder, "--vocab-size", corpora.VOCABULARY, "--json")
        report = json.loads(done.stdout)
        assert (done.returncode, report["findings"]) == (0, [])
        assert corpus is tar_corpus or report["tokens_scanned"] == sum(map(len, corpus.samples))
        assert daemon.cli("get", folder, "-o", tmp_path / corpus.key).returncode == 0
        assert contents(tmp_path / corpus.key) == contents(corpus.folder)

    dataset = corpora.mosaicml().StreamingDataset(local=str(tmp_path / mds_corpus.key), batch_size=1)
    assert [dataset[number]["tokens"].tolist() for number in range(len(dataset))] == mds_corpus.samples
