"""What the figures were measured on. Linux only, like the rest of the benchmark."""

import mmap
import os
import platform
import re
import subprocess
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

from tests.support import programs

_PACKAGES = ("rangefetch", "aiohttp", "uvloop", "fsspec", "requests", "obstore")
_PROGRAMS = {"nginx": "-v", "rclone": "version", "s3fs": "--version", "s5cmd": "version", "wrk": "-v", "curl": "-V"}


def _version(name):
    if path := programs.find(name):
        if package := next(Path(path).parents[1].glob(f"conda-meta/{name}-[0-9]*"), None):  # s5cmd's build says 0.0.0.
            return package.name.split("-")[1]
        done = subprocess.run([path, _PROGRAMS[name]], capture_output=True, text=True)
        if number := re.search(r"\d+(\.\d+)+", done.stdout + done.stderr):
            return number[0]
    return "not found"


def _filesystem(folder):
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    above = [mount for mount in reversed(mounts) if folder.is_relative_to(mount[1])]
    return max(above, key=lambda mount: len(mount[1]))[2]


def describe():
    processors = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", processors)
    virtual = ", a virtual machine" if " hypervisor" in processors else ""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    kernel, filesystem = (
        platform.release().partition("-")[0],
        _filesystem(Path(tempfile.gettempdir()).resolve()),
    )
    congestion = Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip()
    versions = [f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in _PACKAGES)]
    versions += [f"{name} {_version(name)}" for name in _PROGRAMS]
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}{virtual}, "
        f"{memory:.0f} GiB of memory, Linux {kernel} with TCP {congestion}, caches on {filesystem}.\n"
        f"{', '.join(versions)}."
    )


def busy_share():
    """How much of the processors' time goes to other work just now."""

    def ticks():
        counts = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
        return sum(counts), counts[3] + counts[4]

    total, idle = ticks()
    time.sleep(0.25)
    later_total, later_idle = ticks()
    return 1 - (later_idle - idle) / max(later_total - total, 1)


def touched_memory(size):
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE)


def prepare_free_memory(size):
    """A virtual machine may give free memory back to its host, which makes its next use ten times slower.

    Without this, a contestant's speed would depend on how much the one before it had just freed.
    """
    touched_memory(size * 3 // 2).close()
