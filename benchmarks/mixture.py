"""A trainer resumes on a cold mixture of token files that are far away, beside MosaicML streaming."""

import contextlib
import functools
import json
import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import xxhash

from benchmarks.distant import Gauges, Link, distant_origin
from benchmarks.peers import MOSAICML, OURS
from benchmarks.shards import PRIMER, SMALL, Failed, MiB, scaled
from benchmarks.trials import interleave
from tests.support import s3
from tests.support.daemon import Daemon
from tests.support.environment import REPOSITORY

FAR_ON, IN_MEMORY = f"{OURS}, step 50 million", "tokens in memory"
_FILES = {"web": 12, "code": 4}
_ROUNDS, _STEP_SECONDS, _FIRST_STEPS = 3, 0.5, 5
_PYTHON = REPOSITORY / ".venv-loaders/bin/python"


class _Cost(NamedTuple):
    first_batch: float
    waiting: float
    """The share of the time after the first steps."""
    traffic: float


def _trainer(*arguments, env):
    if not _PYTHON.exists():
        raise Failed("the trainer needs torch: run make .venv-loaders/installed")
    command = [_PYTHON, "-m", "benchmarks.trainer", *arguments]
    done = subprocess.run(command, env=os.environ | env, cwd=REPOSITORY, capture_output=True, text=True, timeout=300)
    if done.returncode:
        raise Failed(f"the trainer failed: {done.stderr[-2000:]}")
    return done.stdout


@contextlib.contextmanager
def _corpora(size):
    """The files in both forms, and the digests of their rows. A row is one page."""
    with tempfile.TemporaryDirectory(prefix="rf-mixture-") as folder:
        chance, rows = np.random.default_rng(0), set()
        for name, count in _FILES.items():
            for number in range(count):
                (tokens := chance.integers(100_000, size=size // 4, dtype="int32")).tofile(
                    f"{folder}/{name}-{number}.bin"
                )
                rows.update(map(xxhash.xxh3_64_intdigest, tokens.reshape(-1, SMALL // 4)))
        _trainer("write", folder, env={})
        Path(folder, PRIMER).write_bytes(bytes(SMALL))
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        names = [str(path.relative_to(folder)) for path in paths]
        yield SimpleNamespace(folder=folder, paths=paths, names=names, rows=rows)


def _trial(files, settings, _):
    gauges = Gauges()
    with contextlib.ExitStack() as stack:
        base = stack.enter_context(distant_origin(files, Link(latency=0.050, rate=80 * MiB, gauges=gauges)))
        env = s3.environment(base) | {"S3_ENDPOINT_URL": base}
        if settings["loader"] == "ours":
            daemon = stack.enter_context(Daemon(env=env))
            daemon.client().read(f"s3://bucket/{PRIMER}", 0, SMALL)
            env |= {"RANGEFETCH_SOCKET": daemon.socket}
        places = {
            "urls": {name: f"s3://bucket/{name}-{{0..{count - 1}}}.bin" for name, count in _FILES.items()},
            "local": stack.enter_context(tempfile.TemporaryDirectory(prefix="rf-mosaicml-")),
            "folder": files.folder,
        }
        told = json.loads(_trainer("train", json.dumps(settings | places), env=env))
    if (batches := len(told["waits"])) != settings["steps"]:
        raise Failed(f"the trainer got {batches} batches of {settings['steps']}")
    if wrong := set(told["rows"]) - files.rows:
        raise Failed(f"the trainer got {len(wrong)} rows that no file has")
    later = told["waits"][_FIRST_STEPS:]
    waiting = sum(later) / (sum(later) + len(later) * _STEP_SECONDS)
    return _Cost(told["waits"][0], waiting, gauges.sent.value / (len(set(told["rows"])) * SMALL))


@functools.cache
def _costs(scale):
    size = scaled(64 * MiB, scale)
    epoch = sum(_FILES.values()) * size // (2 * MiB)  # A step reads so much.
    usual = {"start_step": epoch // 2, "steps": max(epoch // 8, 8), "step_seconds": _STEP_SECONDS, "length": None}
    ways = {
        OURS: {"loader": "ours"},
        MOSAICML: {"loader": "mosaicml"},
        IN_MEMORY: {"loader": "memory"},
        FAR_ON: {"loader": "ours", "start_step": 50_000_000, "steps": 16, "length": 10**11},
    }
    with _corpora(size) as files:
        return interleave({name: functools.partial(_trial, files, usual | way) for name, way in ways.items()}, _ROUNDS)


def waiting(scale):
    return {name: [100 * cost.waiting for cost in _costs(scale)[name]] for name in (OURS, MOSAICML, IN_MEMORY)}


def traffic(scale):
    return {name: [cost.traffic for cost in _costs(scale)[name]] for name in (OURS, MOSAICML)}


def first_batch(scale):
    return {name: [cost.first_batch for cost in costs] for name, costs in _costs(scale).items()}
