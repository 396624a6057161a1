"""The files in which a real daemon runs code for a cold read of an object that it knows, by HTTP with keep-alive.

python -m tests.support.read_path [CHECKOUT]
"""

import itertools
import socket
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

from rangefetch.protocol import segment
from rangefetch.urls import to_route
from tests.support.daemon import Daemon
from tests.support.environment import REPOSITORY, program_of
from tests.support.origin import Origin
from tests.support.waiting import wait_until

STORED, FULL = "the page is stored", "the cache is full"
ROUTED = "the page is stored, and each request has a new header, so that it takes the full route"
_PAGE, _MIB = 16 * 1024, 1 << 20
_CACHE = 4 * _MIB
_READS = 9
_FIRST = 63  # In MiB: the read that makes the object known. If its page is stored, the others look into that file.


def _take_files(report):
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile() as lines:
        connection.connect(report)
        return lines.read().split()


def _files_of_misses(daemon, origin, report, key, *, stored, routed=False):
    """The files that most of the reads ran, which leaves out the timers that happened to fire.

    None if the cache should have been full, and took a page.
    """
    shard, counts = origin.add_virtual(key, 64 * _MIB), Counter()

    with closing(daemon.connect()) as connection:

        def read(offset):
            asked = len(origin.requests)
            headers = {"Range": f"bytes={offset}-{offset + _PAGE - 1}"}
            connection.request("GET", route, headers=headers | ({"If-None-Match": f'"{offset}"'} if routed else {}))
            assert connection.getresponse().read() == shard[offset : offset + _PAGE]
            assert len(origin.requests) > asked, "the read was not a miss"

        route = to_route(origin.url(key))
        read(_FIRST * _MIB)
        for number in range(_READS, 0, -1):  # Backwards, so that nothing is read ahead.
            _take_files(report)
            read(number * _MIB)
            if stored:
                wait_until(lambda: _holds(daemon, shard, number * _MIB), "the page's write", interval=0.002)  # noqa: B023
            counts.update(_take_files(report))
    if not stored and any(_holds(daemon, shard, number * _MIB) for number in (*range(1, _READS + 1), _FIRST)):
        return None
    return sorted(name for name, count in counts.items() if count > _READS / 2)


def _holds(daemon, shard, offset):
    """Looks at the files, since asking the daemon would make it run more code."""
    for path in daemon.segments():
        with path.open("rb") as file:
            file.seek(segment.DATA_AT + offset)
            if file.read(_PAGE) == shard[offset : offset + _PAGE]:
                return True
    return False


def cold_read_files(checkout=None):
    """Paths under `rangefetch/`, for STORED, ROUTED and FULL."""
    with tempfile.TemporaryDirectory(prefix="rf-", dir="/tmp") as folder, Origin() as origin:
        report = f"{folder}/files.sock"
        launcher = ("-P", REPOSITORY / "tests/support/profiled.py", report)
        with Daemon("--max-size", _CACHE, "--workers", 0, launcher=launcher, **program_of(checkout)) as daemon:
            files = {STORED: _files_of_misses(daemon, origin, report, "shard-0.bin", stored=True)}
            files[ROUTED] = _files_of_misses(daemon, origin, report, "shard-3.bin", stored=True, routed=True)
            numbers = itertools.count(10)

            def fill_and_count():
                filler = origin.add_virtual(key := f"shard-{next(numbers)}.bin", _CACHE)
                assert daemon.get(origin.url(key)).body == filler[:]
                wait_until(lambda: not daemon.status()["load"]["bytes_in_flight"], "the writes")
                return _files_of_misses(daemon, origin, report, f"shard-{next(numbers)}.bin", stored=False)

            return files | {FULL: wait_until(fill_and_count, "a full cache")}


def describe(files):
    return "\n".join(f"{len(names)} files when {case}: {' '.join(names)}" for case, names in files.items())


if __name__ == "__main__":
    print(describe(cold_read_files(*map(Path, sys.argv[1:]))))
