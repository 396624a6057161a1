"""The figures that a user chooses by, for the manual and the README. They are ratios of the medians in RESULTS.md."""

import re
import statistics
from typing import NamedTuple

from benchmarks import report, uploads, warm
from benchmarks.peers import (
    FSSPEC,
    MOSAICML,
    NGINX_LARGE,
    NGINX_SMALL,
    OBSTORE_THREADS,
    OURS,
    RCLONE,
    RCLONE_MOUNT,
    RCLONE_TUNED,
    S3FS,
    S5CMD,
)
from benchmarks.rows import ROWS


class Headline(NamedTuple):
    row: str
    work: str
    measure: str
    peers: dict[str, str]
    """Each contestant's short name."""


_NGINX, _MOUNTS = {NGINX_SMALL: "nginx"}, {RCLONE_MOUNT: "rclone", S3FS: "s3fs"}
_ALL = (
    Headline("prefetch", "Prefetch over TLS", "speed", {S5CMD: "s5cmd"}),
    Headline("prefetch-cpu", "Prefetch over TLS", "CPU", {S5CMD: "s5cmd"}),
    Headline("cold-far", "A cold shard, 30 ms away", "speed", {RCLONE_TUNED: "tuned rclone", NGINX_LARGE: "nginx"}),
    Headline("cold-loopback", "A cold shard on loopback", "speed", {RCLONE: "rclone"}),
    Headline("cold-random", "Cold random 16 KiB", "CPU", _NGINX),
    Headline("cold-s3", "Cold random 112 KiB from S3", "CPU", {OBSTORE_THREADS: "obstore"}),
    Headline("client-1", "Warm random 16 KiB, `Client`", "speed", _NGINX | {warm.PREAD: "`pread`"}),
    Headline("requests", "Warm random 16 KiB, `requests.get`", "speed", _NGINX),
    Headline("client-1mib", "Warm random 1 MiB, `Client`", "speed", {NGINX_LARGE: "nginx", FSSPEC: "fsspec"}),
    Headline("upload", "A checkpoint under `run`", "speed", {uploads.DIRECT: "direct"}),
    Headline("mount-unaligned", "Mount, cold unaligned 16 KiB slices", "bytes fetched", _MOUNTS),
    Headline("mount-slices", "Mount, warm 16 KiB slices", "speed", _MOUNTS),
    Headline("mount-stream", "Mount, warm sequential read", "speed", _MOUNTS),
    Headline("mount-small-cold", "Mount, cold 100 KiB files", "CPU", _MOUNTS),
    Headline("mount-weights", "Mount, cold weights", "time", {S5CMD: "s5cmd"}),
    Headline("mixture-resume", "A cold mixture's first batch", "time", {MOSAICML: "MosaicML"}),
)
_IN_THE_README = ("prefetch", "cold-far", "cold-random", "client-1", "requests", "mount-unaligned", "mount-small-cold")
PAGES = {"docs/performance.md": _ALL, "README.md": [one for one in _ALL if one.row in _IN_THE_README]}
_CACHES = {OURS: f"{OURS} survives", RCLONE: "rclone", NGINX_SMALL: "nginx", FSSPEC: "fsspec"}


def _line(headline, samples):
    (row,) = (row for row in ROWS if row.name == headline.row)
    ours = statistics.median(samples[OURS])
    ratios = (
        f"{float(f'{ours / statistics.median(samples[peer]):.2g}'):g}x {name}" for peer, name in headline.peers.items()
    )
    return headline.work, headline.measure, "lower" if row.lower_is_better else "higher", ", ".join(ratios)


def _survivals(results_page):
    header, _, *faults, totals = report.part_of(results_page, "faults").splitlines()
    names, counts = (re.split(r" *\| *", line)[2:-1] for line in (header, totals))
    survived = {name: count.split()[0] for name, count in zip(names, counts, strict=True)}
    each = ", ".join(f"{words} {survived[name]}" for name, words in _CACHES.items() if name in survived)
    return f"Of {len(faults)} faults of origins and caches, {each}."


def rewrite(page, chosen, results_page):
    results = report.published(results_page)
    lines = (_line(headline, results[headline.row]["samples"]) for headline in chosen)
    table = report.table(("Work", "Measure", "Better is", "rangefetch's ratio"), *lines)
    return report.with_part(page, "headlines", f"{table}\n\n{_survivals(results_page)}")
