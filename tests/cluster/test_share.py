import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rangefetch.cli.ray import prefetch_everywhere
from rangefetch.cluster.ray_nodes import node_arguments
from rangefetch.cluster.ray_task import NodeTask
from rangefetch.cluster.share import Share, own_part, parse_share
from rangefetch.corpus import Corpus, Shard
from rangefetch.errors import Invalid
from tests.support.ports import bind
from tests.support.waiting import wait_until

SLURM = {"SLURM_NODEID": "2", "SLURM_JOB_NUM_NODES": "8"}


@given(st.lists(st.booleans(), max_size=60), st.integers(1, 20))
def test_every_remote_shard_is_in_exactly_one_even_share(remote, nodes):
    shards = tuple(Shard(f"{'s3://bucket' if far else ''}/{n}") for n, far in enumerate(remote))
    corpus = Corpus(shards, indexes=(Shard("s3://bucket/index.json"),))
    parts = [own_part(corpus, Share(node, nodes)) for node in range(nodes)]
    dealt = [shard.location for part in parts for shard in part.shards]
    assert sorted(dealt) == sorted(shard.location for shard in shards if shard.remote)
    assert max(len(part.shards) for part in parts) - min(len(part.shards) for part in parts) <= 1
    assert all("s3://bucket/index.json" in part.urls for part in parts)


@pytest.mark.parametrize(
    ("text", "environment", "share"),
    [
        (" 1 / 4 ", SLURM, Share(1, 4)),
        ("Auto", SLURM, Share(2, 8)),
        ("auto", SLURM | {"SLURM_STEP_NUM_NODES": "3"}, Share(2, 3)),
        ("auto", {"SLURM_NODEID": "0", "SLURM_NNODES": "1"}, Share(0, 1)),
        ("auto", SLURM | {"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "2"}, Share(0, 2)),
    ],
)
def test_a_share_comes_from_the_flag_or_the_launcher(text, environment, share):
    assert parse_share(text, environment) == share


@pytest.mark.parametrize(
    ("text", "environment", "message"),
    [
        *((bad, {}, "counted from 0") for bad in ("4/4", "0/0", "-1/4", "1", "", "1/2/3")),
        ("auto", {"SLURM_NODEID": "1"}, "neither torchrun's"),
        ("auto", SLURM | {"SLURM_NODEID": "x"}, "SLURM_NODEID/SLURM_JOB_NUM_NODES is 'x/8'"),
    ],
)
def test_a_share_that_is_none_is_refused(text, environment, message):
    with pytest.raises(Invalid, match=message):
        parse_share(text, environment)


def test_ranks_must_divide_among_the_nodes():
    assert Share(1, 4).ranks(32) == tuple(range(8, 16))
    with pytest.raises(Invalid, match="30 ranks cannot be split evenly among 4 nodes"):
        Share(1, 4).ranks(30)


def test_prefetch_takes_a_share_only_when_asked(origin, daemon):
    for number in range(5):
        origin.add(f"{number}.bin", bytes(100))

    def fetched(*flags):
        origin.clear_log()
        done = daemon.cli("prefetch", origin.base + "/{0..4}.bin", *flags, env=SLURM)
        assert done.returncode == 0, done.stderr
        return sorted({request.key[0] for request in origin.requests})

    assert fetched("--share", "7/8") == []
    assert fetched("--share", "auto") == ["2"]
    assert fetched("--share", "1/2") == ["1", "3"]
    assert fetched() == ["0", "1", "2", "3", "4"]  # Cached files are asked for their current version.


def test_each_ray_node_gets_the_arguments_with_its_own_share():
    given = ["--ray=auto", "a", "--share", "auto", "--json", "--pin", "p", "--ray", "h:1", "--", "--ray"]
    assert node_arguments(given, "1/2") == ["--json", "--share", "1/2", "a", "--pin", "p", "--", "--ray"]
    assert node_arguments(["--ray", "auto", "a"], None) == ["--json", "a"]


def test_a_nodes_task_reports_progress_and_an_interrupt_cancels_its_job(origin, daemon, tmp_path):
    origin.add_virtual("a.bin", 64 << 20)
    flags = ["--json", "--socket", daemon.socket, "--limit-rate", "256KiB"]
    task = NodeTask([*flags, origin.url("a.bin")], str(tmp_path), b"")
    try:
        wait_until(lambda: task.report().total == 64 << 20, "a progress line")
    finally:
        task.interrupt()
    assert wait_until(lambda: task.report().status) != 0
    assert '"running"' not in json.dumps(daemon.status()["jobs"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ray", "local"], "expected the head's HOST:PORT"),
        (["--ray", "http://127.0.0.1:8265"], "expected the head's HOST:PORT"),
        (["--ray", "auto", "--share", "0/2"], "each node has a share of its own"),
    ],
)
def test_a_wrong_use_of_ray_is_refused_before_ray_is_loaded(module_daemon, flags, message):
    done = module_daemon.cli("prefetch", "http://127.0.0.1:1/a", *flags)
    assert done.returncode == 2 and message in done.stderr


def test_a_missing_ray_and_a_missing_cluster_are_named(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["rangefetch", "prefetch"])
    with bind() as closed:
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setitem(sys.modules, "ray", None)
        with pytest.raises(Invalid, match="pip install ray"):
            prefetch_everywhere(address, shared=False, as_json=False)
        monkeypatch.setitem(sys.modules, "ray", object())
        with pytest.raises(OSError, match=f"cannot join the Ray cluster at {address}: .*refused"):
            prefetch_everywhere(address, shared=False, as_json=False)
