"""Writes one release's file in `fixtures/`, with that release's code. It needs a clone with history, and GNU tar:

python -m tests.release.make_fixtures COMMIT
"""

import json
import lzma
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.release import contents
from tests.release.released import archive_of
from tests.support import faults
from tests.support.daemon import Daemon
from tests.support.environment import REPOSITORY
from tests.support.origin import Origin
from tests.support.waiting import wait_until

_IMPORT = """
import sys
sys.path.insert(0, {folder!r})
import rangefetch
assert rangefetch.__file__.startswith({folder!r}), rangefetch.__file__
"""
_COMMAND = "from rangefetch.cli.main import main; main()"


class Release:
    """The released package, which runs only in other processes."""

    def __init__(self, commit, folder):
        folder.mkdir()
        subprocess.run(["tar", "-x", "-C", folder], input=output_of("git", "archive", commit, "rangefetch"), check=True)
        self.has_locks = (folder / "rangefetch/cli/lock.py").exists()
        self._import, self._path = _IMPORT.format(folder=str(folder)), {"PYTHONPATH": str(folder)}

    def daemon(self, *flags, env, **options):
        return Daemon(*flags, launcher=["-c", self._import + _COMMAND], env=env | self._path, **options)

    def cli(self, daemon, *arguments, status=0):
        return self.python(daemon, _COMMAND, *arguments, status=status)

    def python(self, daemon, code, *arguments, status=0):
        """Its standard output."""
        command = [sys.executable, "-c", self._import + code, *arguments]
        done = subprocess.run(command, env=daemon.environment, capture_output=True, text=True, check=False)
        assert done.returncode == status, done.stderr
        return done.stdout


def output_of(*command):
    return subprocess.run(command, cwd=REPOSITORY, check=True, stdout=subprocess.PIPE).stdout


def interrupt_a_get(release, daemon, origin, folder):
    """The origin breaks off inside the second piece that `get` writes, and stays down from there on."""
    begun, edge = contents.GET_BEGUN, contents.GET_WRITTEN + 8 * contents.PAGE

    def fault(request, reply):
        start, _ = request.span(len(begun.content)) or (0, None)
        return (faults.status(503) if start >= edge else faults.cut(edge - start))(request, reply)

    origin.fault = faults.on_path(begun.key, fault)
    release.cli(daemon, "get", contents.GET_DONE.url, begun.url, "-o", folder, status=1)
    origin.fault = None
    (part,) = folder.glob(".*.part")
    assert part.read_bytes() == begun.content[: contents.GET_WRITTEN], part.stat().st_size


def read_pages(release, daemon):
    objects = (*contents.READ.values(), contents.JOB_BEGUN)
    reads = [(one.url, start, end - start) for one in objects for start, end in one.spans]
    release.python(daemon, f"[rangefetch.Client().read(*read) for read in {reads!r}]")
    release.python(daemon, f"rangefetch.Client().tar({contents.TAR.url!r}).names()")
    release.cli(daemon, "prefetch", contents.PINNED.url, "--pin", contents.PIN)


def begin_a_job(release, daemon, origin):
    done, begun = contents.JOB_DONE, contents.JOB_BEGUN
    origin.fault = faults.on_path(begun.key, faults.stall())
    printed = release.cli(daemon, "prefetch", done.url, begun.url, "--pin", contents.JOB_PIN, "--detach", "--json")
    route = f"/-/jobs/{json.loads(printed)['id']}"
    stored = len(done.content)
    wait_until(lambda: daemon.get(route, over="socket").json()["done_bytes"] >= stored, "the job's first file")


def write_stored_data(release, folder):
    with Origin(contents.at_origin(), s3=True) as origin:
        options = {"env": contents.environment(origin), "config": contents.CONFIG, "cache_dir": folder / "cache"}
        with release.daemon("--deadline", "2s", **options) as daemon:
            interrupt_a_get(release, daemon, origin, folder / "get")
            assert daemon.stop() == 0
        with release.daemon(**options) as daemon:
            release.cli(daemon, "cache", "rm", "--all")
            read_pages(release, daemon)
            if release.has_locks:
                locked = (one.url for one in contents.LOCKED)
                release.cli(daemon, "lock", "--checksums", *locked, "-o", folder / "data.lock")
            begin_a_job(release, daemon, origin)
            assert daemon.stop() == 0
        env = contents.profile_environment(origin, folder.parent)
        with release.daemon(env=env, cache_dir=folder / "profile-cache") as daemon:
            release.cli(daemon, "prefetch", contents.BY_PROFILE.url, "--pin", contents.PIN)
            assert daemon.stop() == 0
    for lock in folder.glob("*/rangefetch-store/lock"):
        lock.write_text("the daemon with pid 1 on a-host\n")


def pack(folder):
    packed = output_of(
        *("tar", "--create", "--sparse", "--hole-detection=raw", "--sort=name", "--format=posix"),
        *("--pax-option=delete=atime,delete=ctime", "--owner=0", "--group=0", "--numeric-owner"),
        *("--directory", folder, *sorted(path.name for path in folder.iterdir())),
    )
    for local in (socket.gethostname(), tempfile.gettempdir() + "/", str(REPOSITORY), sys.prefix):
        assert local.encode() not in packed, f"the stored data mentions {local}"
    return packed


def main(commit):
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "stored")).mkdir()
        write_stored_data(Release(commit, Path(scratch, "release")), folder)
        archive_of(commit).write_bytes(lzma.compress(pack(folder)))


if __name__ == "__main__":
    main(*sys.argv[1:])
