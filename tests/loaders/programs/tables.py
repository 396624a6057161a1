"""`tables.py FOLDER...` prints the rows in each folder, as read by the library whose name the folder has."""

import json
import sys


def pandas(folder):
    import pandas

    rows = pandas.read_parquet(f"{folder}/train.parquet").to_dict("records")
    assert pandas.read_csv(f"{folder}/train.csv").to_dict("records") == rows
    return rows


def polars(folder):
    import polars

    rows = (
        polars.scan_parquet(folder + ("/*.parquet" if folder.startswith("s3") else "/train.parquet"))
        .collect()
        .to_dicts()
    )
    assert polars.read_csv(f"{folder}/train.csv").to_dicts() == rows
    return rows


def pyarrow(folder):
    import fsspec
    import pyarrow.parquet

    filesystem = fsspec.filesystem("http") if folder.startswith("http") else None
    return pyarrow.parquet.read_table(f"{folder}/train.parquet", filesystem=filesystem).to_pylist()


def zarr(folder):
    import zarr

    array = zarr.open_array(f"{folder}/train.zarr", mode="r")
    return [{"id": number, "text": text} for number, text in enumerate(array[:].tolist())]


def datasets(folder):
    import datasets

    if folder.startswith("hf://"):
        datasets.config.USE_PARQUET_EXPORT = False  # That call goes to another host.
        return list(datasets.load_dataset(folder.removeprefix("hf://datasets/"), split="train", streaming=True))
    return list(datasets.load_dataset("parquet", data_files=f"{folder}/train.parquet", split="train", streaming=True))


if __name__ == "__main__":
    print(json.dumps({folder: globals()[folder.rpartition("/")[2]](folder) for folder in sys.argv[1:]}))
