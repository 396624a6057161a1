"""The default number of shards, on made-up machines."""

import os
import resource

import pytest

from rangefetch.config_files import load_settings
from rangefetch.shards import count

GiB = 1 << 30
V2, V1 = "0::/job/step\n", "4:cpu,cpuacct:/job\n3:memory:/job\n2:pids:/job\n"


@pytest.fixture
def on_64_cores(tmp_path, monkeypatch):
    monkeypatch.delenv("RANGEFETCH_WORKERS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 1024 * GiB // 4096, "SC_PAGE_SIZE": 4096}.get)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)

    def shards(groups="", limits=None, **flags):
        files = {f"sys/fs/cgroup/{name}": text for name, text in (limits or {}).items()}
        for name, text in (files | {"proc/self/cgroup": groups}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n" if name in files else text)
        return count.of(load_settings({"max_size": "4TiB"} | flags), tmp_path)

    return shards


@pytest.mark.parametrize(
    ("groups", "limits", "expected"),
    [
        ("", {}, 32),
        (V2, {"job/step/cpu.max": "max 100000", "job/step/memory.max": "max"}, 32),
        (V2, {"job/step/cpu.max": "800000 100000"}, 4),
        (V2, {"job/step/cpu.max": "800000 100000", "job/cpu.max": "400000 100000"}, 2),
        (V2, {"cpu.max": "50000 100000"}, 1),
        (V2, {"job/memory.max": 12 * GiB}, 3),
        (V2, {"job/pids.max": 256}, 2),
        (V1, {"cpu/job/cpu.cfs_quota_us": -1, "cpu/job/cpu.cfs_period_us": 100_000}, 32),
        (V1, {"cpu/job/cpu.cfs_quota_us": 600_000, "cpu/job/cpu.cfs_period_us": 100_000}, 3),
        (V1, {"memory/job/memory.limit_in_bytes": 8 * GiB}, 2),
    ],
)
def test_the_default_follows_the_control_groups_limits(on_64_cores, groups, limits, expected):
    assert on_64_cores(groups, limits) == expected


def test_a_small_cache_gets_one_process_unless_more_are_asked_for(on_64_cores):
    assert on_64_cores(max_size="10GiB") == on_64_cores(workers="0") == 1
    assert on_64_cores(max_size="10GiB", workers="5") == 5
