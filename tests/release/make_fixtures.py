"""Writes `fixtures/` with the released code. Run it by hand, in a clone with history and with GNU tar:

python -m tests.release.make_fixtures
"""

import json
import lzma
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.release import contents
from tests.release.released import PACKAGE, STORED, Release
from tests.support import faults
from tests.support.environment import REPOSITORY
from tests.support.origin import Origin
from tests.support.waiting import wait_until

COMMIT = "44302ef"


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
    release.run(daemon, "result = [client.read(*read) for read in reads]", reads=reads)
    release.run(daemon, "result = client.tar(url).names()", url=contents.TAR.url)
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
            begin_a_job(release, daemon, origin)
            assert daemon.stop() == 0
    (folder / "cache/rangefetch-store/lock").write_text("the daemon with pid 1 on a-host\n")


def pack(folder):
    packed = output_of(
        *("tar", "--create", "--sparse", "--hole-detection=raw", "--sort=name", "--format=posix"),
        *("--pax-option=delete=atime,delete=ctime", "--owner=0", "--group=0", "--numeric-owner"),
        *("--directory", folder, "cache", "get"),
    )
    for local in (socket.gethostname(), tempfile.gettempdir() + "/", str(REPOSITORY), sys.prefix):
        assert local.encode() not in packed, f"the stored data mentions {local}"
    return packed


def main():
    PACKAGE.write_bytes(lzma.compress(output_of("git", "archive", COMMIT, "rangefetch")))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_stored_data(Release(folder / "release"), folder)
        STORED.write_bytes(lzma.compress(pack(folder)))


if __name__ == "__main__":
    main()
