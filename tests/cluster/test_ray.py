"""`prefetch --ray` on a real cluster of two nodes, each with a daemon of its own."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cluster import ray_cluster
from tests.support.daemon import Daemon
from tests.support.environment import REPOSITORY, clean_environment
from tests.support.programs import require, skip_or_fail


@pytest.fixture(scope="module")
def cluster():
    """`prefetch(*arguments, given=)`, and the nodes' daemons."""
    if importlib.util.find_spec("ray") is None:
        skip_or_fail("Ray is not installed")
    require("unshare")
    if subprocess.run([*ray_cluster.ISOLATED, "true"], capture_output=True).returncode:
        skip_or_fail("Ray runs only in a network namespace, and this system allows none")
    with Daemon() as one, Daemon() as two, tempfile.TemporaryDirectory(prefix="rf-", dir="/tmp") as folder:
        log = Path(folder, "log")
        command = [*ray_cluster.ISOLATED, sys.executable, "-m", ray_cluster.__name__, folder, one.socket, two.socket]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            log.open("w") as errors,
            subprocess.Popen(command, env=clean_environment(folder), cwd=REPOSITORY, stderr=errors, **pipes) as inside,
        ):

            def prefetch(*arguments, given=""):
                words = ["prefetch", "--ray", ray_cluster.ADDRESS, *arguments]
                print(json.dumps([words, given]), file=inside.stdin, flush=True)
                answer = inside.stdout.readline()
                assert answer, log.read_text()[-5000:]
                return subprocess.CompletedProcess(words, *json.loads(answer))

            try:
                yield prefetch, (one, two)
            finally:
                inside.stdin.close()
                try:
                    inside.wait(30)
                finally:
                    inside.kill()


def test_ray_prefetches_on_every_node(origin, cluster):
    """One test, so that parallel workers do not each start a cluster."""
    prefetch, daemons = cluster
    shards = {origin.url(f"{n}.bin"): origin.add_virtual(f"{n}.bin", 1 << 20) for n in range(6)}

    done = prefetch("--share", "auto", "--json", "-", given="\n".join(shards))
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["ok"]
    assert [(node["status"], node["result"]["done_bytes"]) for node in report["nodes"]] == [(0, 3 << 20)] * 2
    assert [len(daemon.segments()) for daemon in daemons] == [3, 3]
    assert {origin.url(request.key) for request in origin.requests} == set(shards)

    # Every node takes all, and one file is missing.
    done = prefetch(origin.base + "/{0..6}.bin")
    assert done.returncode == 1
    assert "prefetch on 2 nodes: " in done.stderr
    (failure,) = (line for line in done.stderr.splitlines() if "6.bin" in line)
    assert " and 1 other: " in failure and "404" in failure
    assert done.stdout == "0 of 2 nodes succeeded; 12.0 MiB of 12.0 MiB is cached.\n"
    origin.stop()
    for daemon in daemons:
        assert all(daemon.client().read(url, 0, 1 << 20) == content[:] for url, content in shards.items())

    done = prefetch("--steps", "3", "absent.yaml")
    assert done.returncode == 2
    assert "absent.yaml" in done.stderr and "Traceback" not in done.stderr
