"""How fast `check` scans a cached corpus for bad token ids, against just reading it.

    python -m benchmarks.token_scan [--shard-size 128MiB] [--rounds 21] [--json]

Both go through one client and one warm cache, a thread for each shard, in turns. "Reading" is the faster of
two ways that discard the bytes. Memory is the real command's peak resident size, on small and on full shards.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

from rangefetch.check import Options, check_corpus
from rangefetch.client.threads import concurrently
from rangefetch.corpus import Store, read_corpus
from rangefetch.formats.table import FORMATS
from rangefetch.units import format_size, parse_size
from tests.support.daemon import Daemon
from tests.support.origin import Origin

SHARDS = 4
VOCABULARY = 100_278
MiB = 1 << 20
SMALL = 16 * MiB

# VmHWM starts again at exec, while ru_maxrss would still count this process.
_PEAK = """
import atexit, runpy, sys
peak = lambda: open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
atexit.register(lambda: print(peak(), file=sys.stderr))
runpy.run_module("rangefetch", run_name="__main__")
"""


def write_shards(origin, name, size):
    for number in range(SHARDS):
        block = np.random.default_rng(number).integers(1, VOCABULARY, MiB // 4, "uint32").tobytes()
        with (origin.folder / f"{name}-{number}.npy").open("wb") as file:
            file.writelines(block for _ in range(size // MiB))
    return [origin.url(f"{name}-{number}.npy") for number in range(SHARDS)]


def peak_memory(daemon, urls):
    command = [sys.executable, "-c", _PEAK, "check", *urls, "--dtype=uint32", f"--vocab-size={VOCABULARY}"]
    done = subprocess.run(command, env=daemon.environment, capture_output=True, text=True, check=True)
    return int(done.stderr.split()[-1]) * 1024


def measure(shard_size=128 * MiB, rounds=21):
    size = max(MiB, shard_size - shard_size % MiB)
    with tempfile.TemporaryDirectory() as folder, Origin(folder=folder) as origin, Daemon() as daemon:
        urls, small = write_shards(origin, "full", size), write_shards(origin, "small", SMALL)
        client = daemon.client()
        store = Store(lambda: contextlib.nullcontext(client))
        corpus = read_corpus(urls, store, FORMATS)

        def by_stream(url):
            assert sum(map(len, store.stream(url, 0, size))) == size

        def by_reads(url):
            assert sum(len(client.read(url, offset, MiB)) for offset in range(0, size, MiB)) == size

        def scan():
            report = check_corpus(corpus, store, FORMATS, Options(np.dtype("uint32"), VOCABULARY))
            assert report.ok and report.tokens == SHARDS * size // 4

        ways = {
            "stream": lambda: concurrently(by_stream, urls, SHARDS),
            "reads": lambda: concurrently(by_reads, urls, SHARDS),
            "scan": scan,
        }
        ways["stream"]()
        scan()
        origin.clear_log()
        rates = {name: [] for name in ways}
        for _ in range(rounds):
            for name, way in ways.items():
                start = time.perf_counter()
                way()
                rates[name].append(SHARDS * size / (time.perf_counter() - start))
        assert origin.bytes_sent == 0, "the corpus was not cached"
        peak_memory(daemon, small)  # Caches them.
        median = {name: statistics.median(values) for name, values in rates.items()}
        read = max(median["stream"], median["reads"])
        return {
            "corpus_bytes": SHARDS * size,
            "read_bytes_per_second": read,
            "scan_bytes_per_second": median["scan"],
            "ratio": median["scan"] / read,
            "small_corpus_bytes": SHARDS * SMALL,
            "small_peak_bytes": peak_memory(daemon, small),
            "peak_bytes": peak_memory(daemon, urls),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shard-size", type=parse_size, default="128MiB")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    result = measure(arguments.shard_size, arguments.rounds)
    if arguments.json:
        print(json.dumps(result, indent=2))
        return
    shown = {name: format_size(value) for name, value in result.items()}
    print(f"read    {shown['read_bytes_per_second']}/s")
    print(f"scan    {shown['scan_bytes_per_second']}/s")
    print(f"ratio   {result['ratio']:.2f} (target: 0.5 or more)")
    print(f"memory  {shown['small_peak_bytes']} for {shown['small_corpus_bytes']} of tokens, ", end="")
    print(f"{shown['peak_bytes']} for {shown['corpus_bytes']}")


if __name__ == "__main__":
    main()
