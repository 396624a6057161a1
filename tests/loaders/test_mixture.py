"""Mixture and BatchSampler under torchrun, DataLoader and StatefulDataLoader."""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import rangefetch
from tests.loaders.processes import run
from tests.loaders.runs import directly, torchrun
from tests.support import faults
from tests.support.children import children_of
from tests.support.environment import REPOSITORY
from tests.support.jobs import call
from tests.support.waiting import wait_until

QUIET = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
WEB, CODE = np.arange(200 * 64, dtype="uint16"), np.arange(30_000, 30_000 + 41 * 64, dtype="uint16")


@pytest.fixture
def urls(origin):
    return [origin.add("web.bin", WEB.tobytes()), origin.add("code.bin", CODE.tobytes())]


def family(pid):
    return [pid, *(one for child in children_of(pid) for one in family(child))]


def mix(daemon, way, folder, urls, ranks, halt=0):
    """Runs to its end, or is killed with all its processes after step `halt`. Returns the steps that it recorded."""
    folder.mkdir(exist_ok=True)
    (folder / "steps.jsonl").write_text("")
    command = torchrun(ranks, "tests/loaders/programs/mix.py", way, folder, halt, *urls)
    if halt:
        with subprocess.Popen(list(map(str, command)), env=daemon.environment | QUIET, cwd=REPOSITORY) as job:
            try:
                wait_until(
                    lambda: job.poll() is not None or len(list(folder.glob(f"halted-{halt}-*"))) == ranks, timeout=180
                )
                assert job.poll() is None
            finally:
                for pid in family(job.pid):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
    else:
        directly(daemon, command, QUIET)
    return [json.loads(line) for line in (folder / "steps.jsonl").read_text().splitlines()]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("way", ["start_step", "state_dict"])
def test_a_job_that_is_killed_on_2_ranks_and_then_on_4_ends_on_1_with_the_same_steps(
    daemon, origin, urls, tmp_path, way
):
    origin.fault = faults.Mix(0.1)
    unbroken = mix(daemon, way, tmp_path / "unbroken", urls, 1)
    local = rangefetch.Mixture([WEB.reshape(-1, 64), CODE.reshape(-1, 64)], [0.7, 0.3])
    rows = [
        [local[index].tolist() for index in batch] for batch in rangefetch.BatchSampler(local, 16, seed=1, steps=30)
    ]
    assert unbroken == [[step, batch] for step, batch in enumerate(rows, 1)]

    assert daemon.cli("cache", "rm", "--all").returncode == 0
    assert mix(daemon, way, tmp_path / "broken", urls, 2, halt=10) == unbroken[:10]
    assert mix(daemon, way, tmp_path / "broken", urls, 4, halt=19) == unbroken[8:19]  # The first epoch ends in these.
    assert mix(daemon, way, tmp_path / "broken", urls, 1) == unbroken[16:]
    wait_until(lambda: not call(daemon, "GET", "/-/jobs")["plans"], "the killed ranks' plans to expire")


@pytest.mark.timeout(600)
def test_the_example_trains_the_same_when_it_is_stopped_and_goes_on_with_other_ranks(node, urls, tmp_path):
    def losses(ranks, steps, checkpoint):
        command = torchrun(ranks, "examples/train.py", *urls, "--steps", steps, "--checkpoint", tmp_path / checkpoint)
        output = directly(node, [sys.executable, "-m", "rangefetch", "run", "--", *command], QUIET)
        return [float(loss) for loss in re.findall(r"^step \d+: loss (\S+)", output, re.MULTILINE)]

    unbroken = losses(1, 12, "unbroken.pt")
    assert len(unbroken) == 12 and unbroken[-1] < unbroken[0]
    # Ranks add their gradients in another order, and a loss is printed to four places.
    assert losses(2, 7, "broken.pt") + losses(1, 12, "broken.pt") == pytest.approx(unbroken, abs=2e-4)


def stateful(workers, state, count, persistent=False, **settings):
    """So many batches of a StatefulDataLoader, and its state after them."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    data = rangefetch.Mixture([range(50), range(100, 120)])
    batches = rangefetch.BatchSampler(data, 8, **({"micro_batch_size": 2, "steps": 12} | settings))
    loader = StatefulDataLoader(data, batch_sampler=batches, num_workers=workers, persistent_workers=persistent)
    loader.load_state_dict(state)
    return [batch.tolist() for batch in itertools.islice(loader, count)], loader.state_dict()


def resumed_again_and_again(workers, persistent):
    whole, state, taken = stateful(workers, {}, None, persistent, steps=15)[0], {}, []
    for count in 0, 1, 0, 6, 13, None, None:  # Also within a step, and after the end.
        some, state = stateful(workers, state, count, persistent)
        taken += some
    assert taken == whole[:48]
    assert stateful(workers, state, None, persistent, steps=15)[0] == whole[48:]
    with pytest.raises(rangefetch.Invalid, match="seed was 0, and is 5"):
        stateful(workers, state, 1, persistent, seed=5)


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_stateful_loader_goes_on_with_the_next_batch(workers, persistent):
    run(resumed_again_and_again, workers, persistent)


def asked_for_its_state_directly():
    from torch.utils.data import DataLoader
    from torchdata.stateful_dataloader import StatefulDataLoader

    batches = rangefetch.BatchSampler(range(100), 2)
    for kind in DataLoader, StatefulDataLoader:
        next(iter(kind(range(100), batch_sampler=batches, num_workers=1)))
        with pytest.raises(rangefetch.Invalid, match=r"would skip some\. Call state_dict\(step\)"):
            batches.state_dict()
        assert batches.state_dict(1)["step"] == 1
        next(iter(kind(range(100), batch_sampler=batches)))
        assert batches.state_dict() == batches.state_dict(1)


def test_a_sampler_gives_no_state_that_a_loader_s_workers_have_moved():
    run(asked_for_its_state_directly)


def made_before_the_process_group():
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    early = rangefetch.BatchSampler(range(8), 4)
    os.environ.update(RANK="0", WORLD_SIZE="2")
    dist.init_process_group("fake", rank=3, world_size=4, store=FakeStore())
    assert list(rangefetch.BatchSampler(range(8), 4, shuffle=False)) == [[3], [7]]
    with pytest.raises(rangefetch.Invalid, match=r"made as rank 0 of 1, but torch\.distributed now says rank 3 of 4"):
        iter(early)


def test_the_rank_is_that_of_torch_distributed():
    run(made_before_the_process_group)


def reads_behind(urls, socket):
    import torch
    from torch.utils.data import ConcatDataset, Subset

    from rangefetch.datasets.nesting import innermost

    web, code = (rangefetch.TokenDataset(url, 64, "uint16", client=rangefetch.Client(socket)) for url in urls)
    chosen = torch.tensor([230, -1, 5, 200, 199])
    data = rangefetch.Mixture([Subset(ConcatDataset([web, code]), chosen), rangefetch.Mixture([code, web])])
    for index, row in enumerate(data.__getitems__(range(len(data)))):
        dataset, item = innermost(data, index)
        assert dataset in (web, code) and dataset[item].tolist() == row.tolist()


def test_a_plan_sees_through_subsets_and_concatenations(daemon, urls):
    run(reads_behind, urls, daemon.socket)
