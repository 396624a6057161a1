"""A simulated trainer that resumes, for `mixture`. It runs in the loaders' environment, which has torch.

python -m benchmarks.trainer write FOLDER          # an MDS copy of each corpus's token files, beside them
python -m benchmarks.trainer train SETTINGS_JSON   # prints the times, and a digest of each row
"""

import itertools
import json
import sys
import time
from pathlib import Path

import boto3
import numpy as np
import xxhash
from torch.utils.data import DataLoader

import rangefetch
from tests.loaders.corpora import mosaicml

WEIGHTS = {"web": 0.7, "code": 0.3}
TOKENS, BATCH, WORKERS = 4096, 128, 4


def write(folder):
    for name in WEIGHTS:
        with mosaicml().MDSWriter(out=f"{folder}/{name}", columns={"tokens": f"ndarray:int32:{TOKENS}"}) as writer:
            for path in sorted(Path(folder).glob(f"{name}-*.bin")):
                for row in np.fromfile(path, "int32").reshape(-1, TOKENS):
                    writer.write({"tokens": row})


def _ours(urls, start_step, steps, length, **_):
    datasets = [rangefetch.TokenDataset(urls[name], TOKENS, "int32") for name in WEIGHTS]
    data = rangefetch.Mixture(datasets, WEIGHTS.values(), length=length)
    batches = rangefetch.BatchSampler(data, BATCH, start_step=start_step, steps=steps)
    return DataLoader(data, batch_sampler=batches, num_workers=WORKERS)


def _mosaicml(local, start_step, **_):
    streams = [
        mosaicml().Stream(remote=f"s3://bucket/{name}", local=f"{local}/{name}", proportion=weight)
        for name, weight in WEIGHTS.items()
    ]
    data = mosaicml().StreamingDataset(streams=streams, batch_size=BATCH, shuffle=True, num_canonical_nodes=1)
    data.load_state_dict(data.state_dict(start_step * BATCH, from_beginning=True) | {"epoch": 0})
    return DataLoader(data, BATCH, num_workers=WORKERS)


def _from_memory(folder, steps, **_):
    data = np.fromfile(f"{folder}/web-0.bin", "int32").reshape(-1, TOKENS)
    return DataLoader(data, batch_sampler=[range(BATCH)] * steps, num_workers=WORKERS)


def train(text):
    settings, waits, rows = json.loads(text), [], []
    make_loader = {"ours": _ours, "mosaicml": _mosaicml, "memory": _from_memory}[settings["loader"]]
    mosaicml(), rangefetch.TokenDataset, rangefetch.BatchSampler, boto3.client("s3")  # Loading code is not timed.
    asked = time.perf_counter()
    for batch in itertools.islice(make_loader(**settings), settings["steps"]):
        waits.append((came := time.perf_counter()) - asked)
        rows += map(xxhash.xxh3_64_intdigest, (batch["tokens"] if isinstance(batch, dict) else batch).numpy())
        time.sleep(max(came + settings["step_seconds"] - time.perf_counter(), 0))
        asked = time.perf_counter()
    print(json.dumps({"waits": waits, "rows": rows}))


if __name__ == "__main__":
    {"write": write, "train": train}[sys.argv[1]](sys.argv[2])
