"""Small corpora, each written by the library that reads it. Every writer returns its samples."""

import hashlib
import importlib.util
import json
import subprocess
import sys

import numpy as np

from tests.support.environment import REPOSITORY
from tests.support.programs import skip_or_fail

VOCABULARY = 50_000
SEQUENCE = 4096
"""OLMo's instance length: as uint32, 16 KiB."""


def tokens(count, seed, dtype="int32"):
    return np.random.default_rng(seed).integers(1, VOCABULARY, count).astype(dtype)


def write_olmo(folder, instances=(40, 25, 31)):
    """`part-N.npy`: uint32 with no header, as OLMo has them. Each has a tail that is never read."""
    folder.mkdir(parents=True, exist_ok=True)
    written = []
    for number, count in enumerate(instances):
        data = tokens(count * SEQUENCE + 100, number, "uint32")
        data.tofile(folder / f"part-{number}.npy")
        written += data[: count * SEQUENCE].reshape(count, SEQUENCE).tolist()
    return written


def write_webdataset(folder, shards=4, per_shard=10):
    """`shard-000000.tar` and on, and a wids `index.json` with relative URLs, sizes and MD5 sums."""
    import webdataset
    from wids.wids import compute_num_samples

    folder.mkdir(parents=True, exist_ok=True)
    written = [
        {
            "__key__": f"sample{n:05}",
            "bin": tokens(2000 + 37 * n, n).tobytes(),
            "txt": f"caption {n}".encode(),
        }
        for n in range(shards * per_shard)
    ]
    with webdataset.ShardWriter(str(folder / "shard-%06d.tar"), maxcount=per_shard, verbose=0) as writer:
        for sample in written:
            writer.write(dict(sample))
    shardlist = [
        {
            "url": path.name,
            "nsamples": compute_num_samples(str(path)),
            "filesize": path.stat().st_size,
            "md5sum": hashlib.md5(path.read_bytes()).hexdigest(),
        }
        for path in sorted(folder.glob("*.tar"))
    ]
    index = {"__kind__": "wids-shard-index-v1", "wids_version": 1, "name": "tiny", "shardlist": shardlist}
    (folder / "index.json").write_text(json.dumps(index, indent=2))
    return written


def mosaicml():
    """The `streaming.base` package, unchanged.

    The top-level `streaming/__init__.py` only re-exports, and needs torchvision to do so; it is left out.
    """
    if "streaming" not in sys.modules:
        sys.modules["streaming"] = importlib.util.module_from_spec(importlib.util.find_spec("streaming"))
    return importlib.import_module("streaming.base")


def write_mds(folder, rows=None, encoding="ndarray:int32", **options):
    """One `tokens` column, as llm-foundry writes it. `options` go to MDSWriter."""
    rows = [tokens(512, n) for n in range(100)] if rows is None else rows
    options = {"size_limit": 48 * 1024} | options
    with mosaicml().MDSWriter(out=str(folder), columns={"tokens": encoding}, **options) as writer:
        for row in rows:
            writer.write({"tokens": row.tobytes() if encoding == "bytes" else row})
    return [row.tolist() for row in rows]


LITDATA_BLOCK = 512


def write_litdata(folder, rows=None, as_tokens=True, **options):
    """Chunks for TokensLoader, as litgpt writes them, or of ordinary items. `options` go to Cache."""
    import torch
    from litdata.streaming import Cache
    from litdata.streaming.item_loader import TokensLoader

    rows = [tokens(LITDATA_BLOCK, n) for n in range(40)] if rows is None else rows
    if as_tokens:
        options = {"item_loader": TokensLoader(), "chunk_size": 10 * LITDATA_BLOCK} | options
    folder.mkdir(parents=True, exist_ok=True)
    cache = Cache(str(folder), **({"chunk_size": 10} | options))
    for number, row in enumerate(rows):
        cache[number] = torch.from_numpy(row) if as_tokens else {"id": number, "tokens": row}
    cache.done()
    cache.merge()
    return [row.tolist() for row in rows]


_BEFORE = "import json, sys; given, result = json.load(sys.stdin), None"
_AFTER = "print(); print(json.dumps(result))"


def levanter(program, given, env=None):
    """Run a program in Levanter's environment, with `given` defined, and return the `result` it sets."""
    python = REPOSITORY / ".venv-levanter/bin/python"
    if not python.exists():
        skip_or_fail("Levanter is not installed in .venv-levanter")
    frame = f"{_BEFORE}\n{program}\n{_AFTER}"
    done = subprocess.run(
        [python, "-c", frame], input=json.dumps(given), env=env, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads(done.stdout.splitlines()[-1])


_WRITE_LEVANTER = """
import numpy as np
from levanter.store.cache import SerialCacheWriter

with SerialCacheWriter(given["folder"], {"input_ids": np.zeros(0, "int32")}) as writer:
    writer.write_batch([{"input_ids": np.array(row, "int32")} for row in given["rows"]])
"""


def write_levanter(folder, rows=None):
    """A finished TreeCache with one field, `input_ids`."""
    rows = [tokens(3000 + 500 * (n % 7), n) for n in range(100)] if rows is None else rows
    rows = [np.asarray(row).tolist() for row in rows]
    levanter(_WRITE_LEVANTER, {"folder": str(folder), "rows": rows})
    return rows


def write_tables(folder, shards=3, per_shard=200):
    """`train-N.parquet` and `train-N.jsonl`, with the same rows."""
    import datasets

    folder.mkdir(parents=True, exist_ok=True)
    written = [{"id": n, "text": tokens(40, n).tobytes().hex()} for n in range(shards * per_shard)]
    for number in range(shards):
        table = datasets.Dataset.from_list(written[number * per_shard : (number + 1) * per_shard])
        table.to_parquet(folder / f"train-{number}.parquet", batch_size=50)
        table.to_json(folder / f"train-{number}.jsonl")
    return written
