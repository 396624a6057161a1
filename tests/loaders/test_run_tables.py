"""Libraries for tables and arrays, unchanged under `rangefetch run --data`."""

import json
import random
import sys

import pandas
import pytest
import zarr

from tests.loaders.runs import under_run
from tests.support.hub import Hub

LIBRARIES = ["pandas", "polars", "pyarrow", "zarr", "datasets"]
ROWS = [{"id": number, "text": "x" + random.Random(number).randbytes(20).hex()} for number in range(300)]


@pytest.fixture
def files(tmp_path):
    table = pandas.DataFrame(ROWS)
    table.to_parquet(tmp_path / "train.parquet")
    table.to_csv(tmp_path / "train.csv", index=False)
    zarr.create_array(tmp_path / "train.zarr", shape=len(ROWS), chunks=100, dtype=str)[:] = table["text"].to_numpy()
    return {str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def size_for(library, files):
    kinds = {"pandas": ("parquet", "csv"), "polars": ("parquet", "csv"), "zarr": ("zarr",)}.get(library, ("parquet",))
    return sum(len(content) for name, content in files.items() if name.removeprefix("train.").startswith(kinds))


def test_each_library_reads_from_s3_the_web_and_the_hub(files, minio, origin, start_origin, tls, node):
    """Each has a copy of its own, so the origins' bytes add up only if all of them read through the daemon."""
    secure = start_origin(tls=tls)
    for name, content in files.items():
        for library in LIBRARIES:
            minio.put("tables", key := f"data/{library}/{name}", content)
            origin.objects[key] = secure.objects[key] = content
    # The proxy keeps datasets from the real hub's other hosts.
    env = {"https_proxy": "http://127.0.0.1:1", "no_proxy": "localhost", "SSL_CERT_FILE": str(tls.ca_file)}
    env |= {"HF_HUB_OFFLINE": "0", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    data = ["s3://tables/data/", origin.url("data/"), secure.url("data/").replace("127.0.0.1", "localhost")]
    folders = [prefix + library for prefix in data for library in LIBRARIES]
    folders.append(repository := "hf://datasets/org/datasets")
    direct = [data[2] + "pandas", data[2] + "polars"]  # They use no fsspec for the web, and no proxy can cache https.
    with Hub() as hub:
        hub.commit("datasets/org/datasets", {"train.parquet": files["train.parquet"]})
        command = sys.executable, "-m", "tests.loaders.programs.tables", *folders
        output, report = under_run(node, [*data, repository], command, env | minio.aws_environment | hub.environment)
    assert json.loads(output) == dict.fromkeys(folders, ROWS)
    expected = sum(size_for(folder.rpartition("/")[2], files) for folder in folders if folder not in direct)
    assert report["read_bytes"] >= report["origin_bytes"] == expected
