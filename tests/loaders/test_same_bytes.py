"""Real loaders on a lock, offline, on a resumed run, and under the OLMo page's own commands."""

import itertools
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import yaml

import rangefetch
from tests.loaders import readers
from tests.loaders.corpora import SEQUENCE, tokens
from tests.loaders.processes import run
from tests.loaders.test_olmo_plan import save_olmo_config
from tests.support.environment import REPOSITORY
from tests.support.gcs import Gcs
from tests.support.ports import free_port
from tests.support.waiting import wait_until

LENGTH = 4096

# OLMo's script is not in its package, and needs GPUs. This one loads its config and data as that does.
TRAIN = """
import json, os, pathlib, sys, time
import rangefetch
from olmo.config import TrainConfig
from olmo.data import build_train_dataloader
from olmo.util import clean_opt

config = TrainConfig.load(sys.argv[1], [clean_opt(word) for word in sys.argv[2:]])
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
config.device_train_batch_size = config.global_train_batch_size // world
config.save_folder = f"{config.save_folder}/rank{rank}"
loader = build_train_dataloader(config, world_size=world, rank=rank, fs_local_rank=0)
done = int(config.load_path.rpartition("step")[2]) if config.load_path else 0
loader.dataset.start_index, loader.dataset.num_threads = done * config.global_train_batch_size, 0
control = rangefetch.Client().control
for _ in range(600 * ("RANGEFETCH_URL" in os.environ)):
    if control.jobs()["plans"]:
        pathlib.Path(f"planned-{done}").touch()
    if os.path.exists(f"planned-{done}"):
        break
    time.sleep(0.1)
steps = [batch["input_ids"][:, :3].tolist() for batch, _ in zip(loader, range(3))]
pathlib.Path(f"steps-{done}-{rank}.json").write_text(json.dumps([steps, config.optimizer.learning_rate]))
"""


def test_after_a_prefetch_of_the_lock_olmo_and_our_dataset_finish_offline(
    olmo_corpus, corpus_root, start_origin, daemon, tmp_path
):
    origin = start_origin(folder=corpus_root)
    urls = [origin.url(f"{olmo_corpus.key}/{name}") for name in olmo_corpus.names("*.npy")]
    path = tmp_path / "data.lock"
    assert daemon.cli("lock", *urls, "-o", path).returncode == 0
    assert daemon.cli("prefetch", path).returncode == 0
    daemon.flags += ["--offline", "--locked", str(path), "--revalidate", "1ms"]
    daemon.restart()
    origin.clear_log()
    local = [str(olmo_corpus.folder / name) for name in olmo_corpus.names("*.npy")]
    assert run(readers.olmo, [daemon.address(url) for url in urls]) == run(readers.olmo, local)
    dataset = rangefetch.TokenDataset(path, SEQUENCE, "uint32", client=daemon.client())
    assert [item.tolist() for item in dataset] == olmo_corpus.samples
    assert not origin.requests and not daemon.status()["origins"]


def test_prefetch_does_not_move_a_stateful_sampler_before_or_after_a_resume(origin, daemon):
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    url = origin.add("a.npy", np.repeat(np.arange(200, dtype="<u2"), 8192).tobytes())
    dataset = rangefetch.TokenDataset(url, 8192, "uint16", client=daemon.client())

    def batches(prefetch, state=None, count=None):
        sampler = StatefulDistributedSampler(dataset, num_replicas=2, rank=0, seed=3)
        loader = StatefulDataLoader(
            dataset, batch_size=4, sampler=sampler, collate_fn=lambda items: [int(one[0]) for one in items]
        )
        if state:
            loader.load_state_dict(state)
        if prefetch:
            dataset.prefetch(sampler).wait()
            wait_until(lambda: origin.bytes_sent > 20 * 16384, "reads to be fetched ahead")
        return list(itertools.islice(loader, count)), loader.state_dict()

    first, state = batches(True, count=7)
    assert first + batches(True, state)[0] == batches(False)[0]


@pytest.fixture
def stores(start_origin, tls):
    with Gcs() as gcs:
        yield {"https": start_origin(tls=tls), "s3": start_origin(s3=True), "gs": gcs}


def test_the_olmo_pages_commands_train_and_resume_through_the_daemon(stores, tls, node, tmp_path):
    page = (REPOSITORY / "docs/olmo.md").read_text().partition("\n## Prefetching chosen steps")[0]
    commands = "\n".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    local, remote = [], []
    for number, (scheme, store) in enumerate(stores.items()):
        (file := tmp_path / f"part {number}.npy").write_bytes(tokens(300 * LENGTH + 5, number, np.uint32).tobytes())
        url = store.add(key := f"public/v1/part-{number}.npy", file.read_bytes())
        local.append(str(file))
        remote.append(url if scheme == "https" else f"{scheme}://{key}")
    env = node.environment | stores["s3"].aws_environment | stores["gs"].environment()
    env |= {
        "PATH": f"{os.path.dirname(sys.executable)}:{env['PATH']}",
        "GPUS": "2",
        "PET_MASTER_PORT": str(free_port()),
    }
    env |= {"RANGEFETCH_CA_FILE": str(tls.ca_file), "PYTHONPATH": str(REPOSITORY), "PET_MASTER_ADDR": "127.0.0.1"}
    plain = "\n".join(re.findall(r"torchrun .*", commands.replace("\\\n", "")))

    results = []
    for name, paths, script in (("local", local, plain), ("remote", remote, commands)):
        (folder := tmp_path / name).joinpath("scripts").mkdir(parents=True)
        (folder / "scripts/train.py").write_text(TRAIN)
        config = save_olmo_config(folder, {"paths": paths}, LENGTH, batch=4)
        config.write_text(text := config.read_text() + "optimizer:\n  learning_rate: 3e-4\n")
        done = subprocess.run(["bash", "-ec", script], cwd=folder, env=env, capture_output=True, text=True, timeout=280)
        assert done.returncode == 0, done.stderr[-5000:]
        results.append({file.name: json.loads(file.read_text()) for file in folder.glob("steps-*.json")})
        assert config.read_text() == text and yaml.safe_load(text)["data"]["paths"] == paths

    assert results[0] == results[1] and len(results[0]) == 4
    assert re.findall(r"reads ahead, from step (\d+)", done.stderr) == ["1", "101"]
    assert len(list(folder.glob("planned-*"))) == 2
    served = [float(size) for size in re.findall(r"rangefetch: served ([\d.]+) KiB", done.stderr)]
    assert len(served) == 2 and min(served) >= 3 * 4 * 16  # Three steps of four sequences.
