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


def test_each_library_reads_from_s3_the_web_and_the_hub(files, minio, origin, node):
    """Each has a copy of its own, so the origin's bytes add up only if all of them read through the daemon."""
    on_the_web = [library for library in LIBRARIES if library not in ("pandas", "polars")]  # Those use no fsspec there.
    for name, content in files.items():
        for library in LIBRARIES:
            minio.put("tables", f"data/{library}/{name}", content)
            origin.add(f"data/{library}/{name}", content)
    folders = [f"s3://tables/data/{one}" for one in LIBRARIES] + [origin.url(f"data/{one}") for one in on_the_web]
    folders += ["hf://datasets/org/datasets"]
    direct = [origin.url("data/pandas")]
    with Hub() as hub:
        hub.commit("datasets/org/datasets", {"train.parquet": files["train.parquet"]})
        env = minio.aws_environment | hub.environment | {"HF_HUB_OFFLINE": "0", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        env |= {"HF_HUB_DISABLE_UPDATE_CHECK": "1", "https_proxy": "http://127.0.0.1:1", "no_proxy": "127.0.0.1"}
        command = sys.executable, "-m", "tests.loaders.programs.tables", *folders, *direct
        output, report = under_run(node, ["s3://tables/data/", origin.url("data/"), folders[-1]], command, env)
    assert json.loads(output) == dict.fromkeys(folders + direct, ROWS)
    expected = sum(size_for(folder.rpartition("/")[2], files) for folder in folders)
    assert report["read_bytes"] >= report["origin_bytes"] == expected
