"""What a cache that is smaller than its corpus saves from the second epoch on. Nothing here is timed."""

import random
import tarfile
from concurrent.futures import ProcessPoolExecutor

import rangefetch
from benchmarks import peers
from benchmarks.processes import CONTEXT
from benchmarks.shards import SMALL, Failed, GiB, KiB, MiB, written
from rangefetch.units import format_size
from tests.formats.archives import archive
from tests.simulation.eviction import LAYOUTS, ModelCache, shards
from tests.support.daemon import Daemon

SAMPLES, LEAST = "samples of 100 KiB", "the least"
_SHAPES = (  # Of the cache, a shard and a read.
    (64 * MiB, MiB, MiB),
    (64 * MiB, MiB, SMALL),
    (GiB, 64 * MiB, SMALL),
    (200 * GiB, 256 * MiB, 256 * MiB),
    (200 * GiB, 4 * GiB, 4 * MiB),
    (4096 * GiB, GiB, GiB),
    (4096 * GiB, 64 * GiB, 8 * MiB),
)


def _sample(key):
    return random.Random(key).randbytes(100 * KiB)


def tar_traffic(scale):
    count, each = 80, max(round(160 * scale), 20)
    with written(0, 0) as files, peers.fast_origin(files) as origin:
        for shard in range(count):
            keys = (f"{shard}-{number}" for number in range(each))
            tar = archive({f"{key}.bin": _sample(key) for key in keys}, tarfile.USTAR_FORMAT)
            (files.folder / f"{shard}.tar").write_bytes(tar)
        with Daemon("--max-size", count * len(tar) // 10) as daemon:
            ratios = []
            for seed in range(2):  # A process of its own for each epoch, as a loader has, remembers no index.
                with ProcessPoolExecutor(1, CONTEXT) as pool:
                    before = daemon.metric("rangefetch_origin_received_bytes_total")
                    pool.submit(_tar_epoch, daemon.socket, f"{origin}/{{0..{count - 1}}}.tar", seed).result()
                received = daemon.metric("rangefetch_origin_received_bytes_total") - before
                ratios.append(received / (count * each * 100 * KiB))
    return {SAMPLES: ratios[1:]}


def _tar_epoch(socket, pattern, seed):
    dataset = rangefetch.TarDataset(pattern, client=rangefetch.Client(socket))
    for index in random.Random(seed).sample(range(len(dataset)), len(dataset)):
        if (item := dataset[index])["bin"] != _sample(item["__key__"]):
            raise Failed(f"wrong bytes in sample {item['__key__']}")


def _hits(capacity, size, length, layout):
    cache, records = ModelCache(capacity), shards(2 * capacity // size, size, LAYOUTS[layout])
    return 100 * min([cache.epoch(records, length, seed) for seed in range(4)][1:])


def hits(scale):
    """The worst epoch after the first, with one sample for each layout."""
    with ProcessPoolExecutor(mp_context=CONTEXT) as pool:
        runs = {
            f"{format_size(capacity)} cache, reads of {format_size(length)}": [
                pool.submit(_hits, capacity, size, length, layout) for layout in LAYOUTS
            ]
            for capacity, size, length in _SHAPES[: max(round(len(_SHAPES) * scale), 2)]
        }
        found = {name: [run.result() for run in each] for name, each in runs.items()}
    return found | {LEAST: [min(map(min, found.values()))]}
