"""A mapped or streamed file on our mount, rclone's and s3fs's, all of one S3 endpoint."""

import contextlib
import hashlib
import mmap
import os
import subprocess
import tempfile
import time
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import loops, machine, readers
from benchmarks.peers import OTHER, OURS, RCLONE_MOUNT, S3FS
from benchmarks.processes import program, together
from benchmarks.shards import SMALL, Failed, GiB, MiB, scaled, written
from benchmarks.trials import PAIRED_ROUNDS, interleave
from tests.support import s3
from tests.support.content import File
from tests.support.daemon import Daemon
from tests.support.environment import program_of
from tests.support.mount import Mount, forget_pages, why_no_fuse
from tests.support.origin import Origin
from tests.support.waiting import wait_until

BUCKET = "corpus"


class Mounted(NamedTuple):
    folder: Path
    pids: tuple[int, ...]
    """These and their children do its work."""


@contextlib.contextmanager
def ours(endpoint, fresh_for=86400, flags=(), name="", checkout=None):
    """`flags` go to the daemon and the mount. Without a `name`, it shows the whole bucket."""
    options = program_of(checkout)
    options["env"] = options.get("env", {}) | s3.environment(endpoint)
    with (
        Daemon("--revalidate", f"{fresh_for}s", *flags, **options) as daemon,
        Mount(daemon, *flags, f"s3://{BUCKET}/{name}") as mount,
    ):
        yield Mounted(mount.folder, (daemon.pid, mount.process.pid))


@contextlib.contextmanager
def _peer(make_command, endpoint, fresh_for=86400):
    with tempfile.TemporaryDirectory(prefix="rf-peer-") as home:
        (folder := Path(home, "mount")).mkdir()
        command = make_command(endpoint, str(folder), home, fresh_for)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, env=os.environ | s3.environment(endpoint), **quiet) as process:
            try:
                wait_until(lambda: process.poll() is not None or folder.is_mount(), "the mount")
                if process.poll() is not None:
                    raise Failed(f"it exited with status {process.returncode}")
                yield Mounted(folder, (process.pid,))
            finally:
                process.kill()
                subprocess.run([program("fusermount3"), "-uqz", folder], check=False)


def _rclone(endpoint, folder, home, fresh_for):
    command = [program("rclone"), "mount", f":s3:{BUCKET}", folder, "--config=", f"--cache-dir={home}/cache"]
    command += ["--s3-provider=Other", f"--s3-endpoint={endpoint}", "--s3-list-version=2", "--use-server-modtime"]
    command += ["--s3-access-key-id=dummy", "--s3-secret-access-key=dummy", f"--dir-cache-time={fresh_for}s"]
    return [*command, "--read-only", "--vfs-cache-mode=full", "--vfs-fast-fingerprint"]


def _s3fs(endpoint, folder, home, fresh_for):
    options = f"ro,url={endpoint},use_path_request_style,listobjectsv2,use_cache={home}/cache"
    return [program("s3fs"), BUCKET, folder, "-f", "-o", f"{options},stat_cache_expire={fresh_for}"]


MOUNTS = {OURS: ours, RCLONE_MOUNT: partial(_peer, _rclone), S3FS: partial(_peer, _s3fs)}


class _Uploaded(File):
    """S3 gives a file that was uploaded in one piece its MD5 as the ETag, which spares rclone a request."""

    @cached_property
    def tag(self):
        return hashlib.md5(self[:]).hexdigest() if len(self) < 8 * MiB else super().tag


@contextlib.contextmanager
def bucket_of(paths):
    """Yields an S3 endpoint that has these files, under their names."""
    if why := why_no_fuse():
        raise Failed(why)
    with Origin({f"{BUCKET}/{Path(path).name}": _Uploaded(Path(path)) for path in paths}, s3=True) as origin:
        yield origin


@contextlib.contextmanager
def _served(size):
    with written(1, size) as shards, bucket_of(shards.paths[:1]) as origin:
        yield shards, origin


def _slices(_, path, shards, plan):
    """Slices a second."""
    forget_pages(path)
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        started = time.perf_counter()
        got = [mapped[offset : offset + length] for _, offset, length in plan]
        seconds = time.perf_counter() - started
    truth = readers.pread(shards.paths)
    for data, read in zip(got, plan, strict=True):
        loops.check(data, truth, read)
    return len(plan) / seconds


def _stream(_, path, shards):
    """MiB a second."""
    forget_pages(path)
    memory = memoryview(machine.touched_memory(shards.size))
    with open(path, "rb", buffering=0) as file:
        started = time.perf_counter()
        for offset in range(0, shards.size, MiB):
            file.readinto(memory[offset : offset + MiB])
        seconds = time.perf_counter() - started
    if bytes(memory) != Path(shards.paths[0]).read_bytes():
        raise Failed("wrong bytes")
    return shards.size / MiB / seconds


def origin_bytes(scale, length, shift):
    with _served(scaled(GiB, scale)) as (shards, origin):

        def trial(mount, number):
            plan = shards.plan(length, number, shift)[:100]
            origin.clear_log()
            with mount(origin.base) as mounted:
                together(_slices, (mounted.folder / shards.names[0], shards, plan))
            return origin.bytes_sent / (length * len(plan))

        return interleave({name: partial(trial, mount) for name, mount in MOUNTS.items()}, 3)


def _warm(scale, other, measure):
    mounts = {OURS: ours, OTHER: partial(ours, checkout=other)} if other else MOUNTS
    with _served(scaled(256 * MiB, scale)) as (shards, origin), contextlib.ExitStack() as stack:
        folders = {name: stack.enter_context(mount(origin.base)).folder for name, mount in mounts.items()}
        paths = {name: folder / shards.names[0] for name, folder in folders.items()}
        for path in paths.values():
            together(_stream, (path, shards))
        sent = origin.bytes_sent
        trials = {name: partial(measure, path, shards) for name, path in paths.items()}
        samples = interleave(trials, PAIRED_ROUNDS if other else 9)
        if origin.bytes_sent - sent > MiB:
            raise Failed("a cache was not warm")
        return samples


def warm_slices(scale, other=None):
    def trial(path, shards, number):
        return together(_slices, (path, shards, shards.plan(SMALL, number)[:1000]))[0]

    return _warm(scale, other, trial)


def warm_stream(scale, other=None):
    return _warm(scale, other, lambda path, shards, _: together(_stream, (path, shards))[0])
