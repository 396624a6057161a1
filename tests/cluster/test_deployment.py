"""The Kubernetes manifests and the Slurm example, as far as they can be run without either."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from rangefetch import config
from rangefetch.cli.prefetch import prefetch
from rangefetch.cli.serve import serve
from rangefetch.cluster.share import Share, parse_share
from tests.cluster.network import CONFIG
from tests.support.environment import REPOSITORY, clean_environment
from tests.support.programs import require

SERVICE = REPOSITORY / "service"


def manifest(name):
    return list(yaml.safe_load_all((SERVICE / f"kubernetes/{name}.yaml").read_text()))


def container(workload):
    return workload["spec"]["template"]["spec"]["containers"][0]


@pytest.mark.parametrize("folder", ["router", "kubernetes"])
def test_haproxy_accepts_the_site_file(folder):
    command = [require("haproxy"), "-c", "-f", CONFIG, "-f", SERVICE / folder / "parents.cfg"]
    done = subprocess.run(command, env={"NAMESPACE": "default"}, capture_output=True, text=True)
    assert done.returncode == 0 and "WARNING" not in done.stderr, done.stderr


@pytest.mark.parametrize("name", ["nodes", "parents"])
def test_the_daemons_settings_are_valid_and_match_their_ports(name):
    pod = container(manifest(name)[0])
    variables = dict(one.split("=") for one in manifest("kustomization")[0]["configMapGenerator"][0]["literals"])
    variables |= {one["name"]: "secret" for one in pod["env"]}
    settings = config.build(serve.make_context("serve", pod["args"][1:]).params, variables, {})
    ports = {port["name"]: port["containerPort"] for port in pod["ports"]}
    assert ports == {"data": settings.listen.port, "metrics": settings.metrics_listen.port}
    router = manifest("router")[1]
    address = f"http://{router['metadata']['name']}:{router['spec']['ports'][0]['port']}"
    assert (settings.parent or "").rstrip("/") == (address if name == "nodes" else "")


def test_the_router_lists_every_parent_and_the_job_has_a_pod_for_every_share():
    parents = manifest("parents")[0]
    listed = re.findall(r'server \S+ "([\w-]+\.[\w-]+)\.', (SERVICE / "kubernetes/parents.cfg").read_text())
    name, spec = parents["metadata"]["name"], parents["spec"]
    assert listed == [f"{name}-{number}.{spec['serviceName']}" for number in range(spec["replicas"])]

    (job,) = manifest("prefetch")
    arguments = [word.replace("$(INDEX)", "0") for word in container(job)["args"][1:]]
    share = parse_share(prefetch.make_context("prefetch", arguments).params["share"], {})
    assert share == Share(0, job["spec"]["completions"])


def test_the_slurm_example_fetches_each_nodes_ranks_and_trains_through_its_daemon(origin, short_path):
    stand_ins = {
        "srun": """shift
            for node in 0 1; do
                SLURM_NODEID=$node RANGEFETCH_SOCKET=$PWD/$node.sock RANGEFETCH_CACHE_DIR=$PWD/$node "$@"
            done""",
        "torchrun": 'test "$http_proxy" = "$RANGEFETCH_URL"; echo "torchrun $*"',
    }
    for name, script in stand_ins.items():
        (short_path / name).write_text(f"#!/bin/bash -e\n{script}\n")
        (short_path / name).chmod(0o755)
    origin.add_virtual("a.npy", 1 << 30)
    run = {"global_train_batch_size": 4, "model": {"max_sequence_length": 8192}}
    (short_path / "my run.yaml").write_text(yaml.safe_dump(run | {"data": {"paths": [origin.url("a.npy")]}}))
    variables = {
        "PATH": os.pathsep.join([str(short_path), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "SLURM_JOB_NUM_NODES": 2,
        "SLURM_GPUS_ON_NODE": 2,
        "SLURMD_NODENAME": "head",
        "STEPS": 5,
        "RANGEFETCH_LISTEN": "127.0.0.1:0",
        "RANGEFETCH_MIN_FREE": 0,
    }
    done = subprocess.run(
        ["bash", SERVICE / "slurm/train.sbatch", "my run.yaml"],
        env=clean_environment(short_path, variables),
        cwd=short_path,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    assert re.findall(r"torchrun --nnodes 2 --node-rank (\d) .* my run.yaml", done.stdout) == ["0", "1"]
    spans = [request.span(1 << 30) for request in origin.requests if request.span(1 << 30)[0]]
    assert len(set(spans)) == 5 * 4
    assert len(spans) < 2 * 5 * 4  # Each node fetched only its own.
