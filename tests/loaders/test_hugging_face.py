import duckdb
import fsspec
import pyarrow.dataset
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


@pytest.mark.parametrize("name", ["s3://data/tables/*.jsonl", "{web}/data/tables/{first}"])
def test_datasets_reads_a_rangefetch_name_only_through_the_daemon(
    table_corpus, corpus_root, start_origin, start_daemon, name
):
    store, names = start_origin(folder=corpus_root, s3=True), table_corpus.names("*.jsonl")
    daemon = start_daemon(env=store.aws_environment)
    files = "rangefetch://" + name.format(web=store.base, first=names[0])
    local = [str(table_corpus.folder / one) for one in (names if "*" in name else names[:1])]
    rows = run(readers.hugging_face, "json", [files], env={"RANGEFETCH_SOCKET": daemon.socket})
    assert rows == run(readers.hugging_face, "json", local)
    assert store.requests and all("rangefetch" in request.headers["user-agent"] for request in store.requests)


def test_pyarrow_reads_parquet_through_fsspec(table_corpus, gateway):
    fs = fsspec.filesystem("rangefetch", socket=gateway.socket)
    tables = [pyarrow.parquet.ParquetFile(fs.open(path)).read() for path in fs.glob("s3://data/tables/*.parquet")]
    assert [row for table in tables for row in table.to_pylist()] == table_corpus.samples


@pytest.mark.parametrize("folder", ["s3://data/tables", "nfs://tables"])
def test_pyarrow_and_duckdb_find_and_read_a_folder_through_fsspec(
    table_corpus, corpus_root, start_origin, start_daemon, folder
):
    store = start_origin(folder=corpus_root, s3=True)
    daemon = start_daemon("--source", f"nfs={table_corpus.folder.parent.as_uri()}", env=store.aws_environment)
    fs = fsspec.filesystem("rangefetch", socket=daemon.socket)
    others = table_corpus.names("*.jsonl")
    dataset = pyarrow.dataset.dataset(folder, filesystem=fs, format="parquet", ignore_prefixes=others)
    assert dataset.to_table().to_pylist() == table_corpus.samples
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        database.register_filesystem(fs)
        rows = database.sql(f"select * from read_parquet('rangefetch://{folder}/*.parquet') order by id")
        assert [dict(zip(rows.columns, row, strict=True)) for row in rows.fetchall()] == table_corpus.samples
