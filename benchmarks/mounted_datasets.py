"""Small files, whole files and weights on our mount, rclone's and s3fs's."""

import contextlib
import functools
import os
import random
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
from xxhash import xxh3_64_intdigest as digest

from benchmarks import machine, mounts
from benchmarks.distant import Link, distant_origin
from benchmarks.growth import series
from benchmarks.peers import FOUR, OURS, S5CMD
from benchmarks.processes import cpu_used, program, together
from benchmarks.shards import Failed, GiB, KiB, MiB, scaled, written
from benchmarks.trials import interleave
from tests.support import s3
from tests.support.mount import forget_pages

STEPS = STAT, FIRST, LATER = "stat", "first epoch", "a later epoch"
_READERS = 4
_FRESH_FOR = 60
_FAR = Link(latency=0.030, rate=80 * MiB)
_TENSORS = 128


def _bytes(path):
    """The kernel forgets the file afterwards, as it must with a corpus that is larger than memory."""
    with open(path, "rb") as file:
        data = file.read()
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return data


def _array(path):
    """As DLIO reads a sample of 3D U-Net."""
    with open(path, "rb") as file:
        array = np.load(file)["x"]
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return array


def _in_pieces(path):
    forget_pages(path)
    with open(path, "rb", buffering=0) as file:
        return b"".join(iter(partial(file.read, MiB), b""))


def _read_all(_, read, folder, files, threads):
    def check(name, expected):
        if digest(read(folder / name)) != expected:
            raise Failed(f"wrong bytes in {name}")

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(check, *zip(*files, strict=True)))


def _epoch(mounted, read, digests, seed, threads=1):
    """The CPU seconds of each of the mount's processes."""
    files = random.Random(seed).sample(sorted(digests.items()), len(digests))
    with contextlib.ExitStack() as stack:
        used = [stack.enter_context(cpu_used(pid)) for pid in mounted.pids]
        together(_read_all, *[(read, mounted.folder, files[n::_READERS], threads) for n in range(_READERS)])
    return [seconds for each in used for seconds in each.values()]


def _digests(paths, read):
    return {Path(path).name: digest(read(path)) for path in paths}


@functools.cache
def _small_files(scale):
    """By mount and step, the requests and the CPU seconds for each file."""

    def trial(mount, _):
        origin.clear_log()
        with mount(origin.base, fresh_for) as mounted:
            if sum(path.stat().st_size for path in mounted.folder.iterdir()) != shards.count * shards.size:
                raise Failed("wrong sizes")
            figures = {STAT: (len(origin.requests) / shards.count, 0)}
            for step, pause in ((FIRST, 0), (LATER, fresh_for)):
                time.sleep(pause)
                origin.clear_log()
                parts = [dict(list(digests.items())[n::4]) for n in range(4)]  # Each ends within a reader's time.
                seconds = sum(sum(_epoch(mounted, _bytes, part, step)) for part in parts)
                figures[step] = len(origin.requests) / shards.count, seconds / shards.count
        return figures

    fresh_for = max(round(_FRESH_FOR * scale), 2)
    with written(max(round(20_000 * scale), 100), 100 * KiB) as shards, mounts.bucket_of(shards.paths[:-1]) as origin:
        digests = _digests(shards.paths[:-1], _bytes)
        return interleave({name: partial(trial, mount) for name, mount in mounts.MOUNTS.items()}, 1)


def requests_a_file(scale):
    return {
        series(step, name): [figures[step][0] for figures in rounds]
        for step in STEPS
        for name, rounds in _small_files(scale).items()
    }


def _small_cpu(step, scale):
    return {name: [figures[step][1] * 1e6 for figures in rounds] for name, rounds in _small_files(scale).items()}


@functools.cache
def _npz_files(scale):
    """By mount and step, the CPU seconds for each GiB."""

    def trial(mount, number):
        machine.prepare_free_memory(shards.count * shards.size)
        with mount(origin.base) as mounted:
            seconds = {step: sum(_epoch(mounted, _array, digests, f"{step} {number}")) for step in (FIRST, LATER)}
        return {step: each * GiB / (shards.count * shards.size) for step, each in seconds.items()}

    with written(28, scaled(35 * MiB, scale)) as shards:
        paths = replace(shards, suffix=".npz").paths[:-1]
        for raw, path in zip(shards.paths, paths, strict=False):
            np.savez(path, x=np.fromfile(raw, np.uint8), y=[0])
            os.unlink(raw)
        digests = _digests(paths, _array)
        with mounts.bucket_of(paths) as origin:
            return interleave({name: partial(trial, mount) for name, mount in mounts.MOUNTS.items()}, 3)


def _npz_cpu(step, scale):
    return {name: [figures[step] for figures in rounds] for name, rounds in _npz_files(scale).items()}


small_cold, small_warm = partial(_small_cpu, FIRST), partial(_small_cpu, LATER)
npz_cold, npz_warm = partial(_npz_cpu, FIRST), partial(_npz_cpu, LATER)


def busiest(scale):
    """Per cent."""

    def trial(number):
        seconds = _epoch(mounted, _in_pieces, digests, number, threads=8)
        return 100 * max(seconds) / sum(seconds)

    with (
        written(32, scaled(16 * MiB, scale)) as shards,
        mounts.bucket_of(shards.paths[:-1]) as origin,
        mounts.ours(origin.base, flags=("--workers", 4)) as mounted,
    ):
        digests = _digests(shards.paths[:-1], _bytes)
        for number in (-1, -2):  # A cache may skip what it cannot write in time.
            trial(number)
        return interleave({FOUR: trial}, 5)


def _load(_, path, digests):
    """Seconds. The tensors are taken in the order of their names, which is not the file's."""
    started = time.perf_counter()
    with safetensors.safe_open(path, "numpy") as file:
        got = {name: digest(file.get_tensor(name)) for name in sorted(digests, key=lambda name: name[::-1])}
    seconds = time.perf_counter() - started
    if got != digests:
        raise Failed("wrong bytes")
    return seconds


def weights(scale):
    """Seconds."""

    def mounted(_):
        with mounts.ours(endpoint, name=name) as mount:
            machine.prepare_free_memory(2 * shards.size)
            return together(_load, (mount.folder / name, digests))[0]

    def downloaded(_):
        with tempfile.TemporaryDirectory(prefix="rf-peer-") as folder:
            command = [program("s5cmd"), f"--endpoint-url={endpoint}", "cp", f"s3://{mounts.BUCKET}/{name}", folder]
            machine.prepare_free_memory(2 * shards.size)
            started = time.perf_counter()
            done = subprocess.run(command, env=os.environ | s3.environment(endpoint), capture_output=True, text=True)
            if done.returncode:
                raise Failed(done.stderr[-1000:])
            return time.perf_counter() - started + together(_load, (Path(folder, name), digests))[0]

    with written(1, scaled(GiB, scale)) as raw:
        shards = replace(raw, suffix=".safetensors")
        parts = np.split(np.fromfile(raw.paths[0], np.uint8), _TENSORS)
        safetensors.numpy.save_file(tensors := {f"layer.{n}": part for n, part in enumerate(parts)}, shards.paths[0])
        name, digests = shards.names[0], {key: digest(tensor) for key, tensor in tensors.items()}
        with distant_origin(shards, _FAR) as endpoint:
            return interleave({OURS: mounted, S5CMD: downloaded}, 5)
