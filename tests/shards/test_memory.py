"""Under a limit on its address space, the daemon fetches less far ahead."""

import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.jobs import MiB, shards


def test_long_cold_reads_succeed_with_little_memory_to_spare(start_daemon, origin):
    daemon, files = start_daemon("--workers", "1"), shards(origin, 16, 16 * MiB)
    assert len(daemon.get(origin.add("first", bytes(MiB))).body) == MiB
    used = int(Path(f"/proc/{daemon.pid}/statm").read_text().split()[0]) * resource.getpagesize()
    resource.prlimit(daemon.pid, resource.RLIMIT_AS, (used + 64 * MiB,) * 2)
    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(lambda url: daemon.get(url).body == files[url][:], files))
