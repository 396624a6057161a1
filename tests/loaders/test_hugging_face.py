import fsspec
import pyarrow.parquet
import pytest

from tests.loaders import readers
from tests.loaders.processes import run


@pytest.mark.parametrize(("format", "pattern"), [("parquet", "*.parquet"), ("json", "*.jsonl")])
def test_datasets_streams_prefixed_urls(table_corpus, faulty, gateway, format, pattern):
    names = table_corpus.names(pattern)
    local = run(readers.hugging_face, format, [str(table_corpus.folder / name) for name in names])
    assert sorted(local, key=lambda row: row["id"]) == table_corpus.samples
    remote = [gateway.address(faulty.url(f"{table_corpus.key}/{name}")) for name in names]
    assert run(readers.hugging_face, format, remote) == local


def test_pyarrow_reads_parquet_through_fsspec(table_corpus, gateway):
    fs = fsspec.filesystem("rangefetch", socket=gateway.socket)
    tables = [pyarrow.parquet.ParquetFile(fs.open(path)).read() for path in fs.glob("s3://data/tables/*.parquet")]
    assert [row for table in tables for row in table.to_pylist()] == table_corpus.samples
