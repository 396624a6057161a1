"""The README's command and the example script under Slurm, with torchrun, a shared home, and no setting of ours."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests.deploy import lab
from tests.support.waiting import wait_until

SLURMD = """for gpu in {0..7}; do mknod /dev/gpu$gpu c 1 3; done
    unshare --mount --propagation slave sh -ec 'mount --make-rshared /; mount -t tmpfs none /sys/fs/cgroup
        mkdir /sys/fs/cgroup/freezer; mount -t cgroup -o freezer none /sys/fs/cgroup/freezer; slurmd'"""

TRAIN = f"""
import hashlib, json, os, socket, boto3
s3, name = boto3.client("s3"), os.environ["SLURM_JOB_ID"] + "/" + os.environ["SLURM_PROCID"]
digests = {{
    key: hashlib.sha256(s3.get_object(Bucket="bucket", Key="tokens/" + key)["Body"].read()).hexdigest()
    for key in {list(lab.SHARDS)}
}}
s3.put_object(Bucket="bucket", Key="checkpoints/" + name, Body=json.dumps([socket.gethostname(), digests]))
"""

# OLMo's own script needs GPUs. This one has its config and its loader, in a group of processes that spans the nodes.
TRAIN_OLMO = """
import json, os, pathlib, sys
import torch.distributed as dist
from olmo.config import TrainConfig
from olmo.data import build_train_dataloader

dist.init_process_group("gloo")
config = TrainConfig.load(sys.argv[1])
config.device_train_batch_size = config.global_train_batch_size // dist.get_world_size()
loader = build_train_dataloader(config)
loader.dataset.num_threads = 0
rows = [row for _, batch in zip(range(int(os.environ["STEPS"])), loader) for row in batch["input_ids"].tolist()]
pathlib.Path(f"rank-{dist.get_rank()}.json").write_text(json.dumps(rows))
dist.barrier()
"""

WAIT_FOR_A_SIGNAL = """
import hashlib, pathlib, signal, sys
def save(*_):
    pathlib.Path("saved").write_text(hashlib.sha256(pathlib.Path(sys.argv[1]).read_bytes()).hexdigest())
    sys.exit()
signal.signal(signal.SIGTERM, save)
pathlib.Path("started").touch()
signal.pause()
"""

# It never retries, and always has a request under way.
READ_UNTIL_TOLD = """
import hashlib, os, pathlib, sys, urllib.request
url, digests = os.environ["RANGEFETCH_URL"] + "/s3/bucket/tokens/" + sys.argv[1], set()
while not os.path.exists(sys.argv[2] + ".end"):
    digests.add(hashlib.sha256(urllib.request.urlopen(url).read()).hexdigest())
    pathlib.Path(sys.argv[2] + ".reading").touch()
pathlib.Path(sys.argv[2] + ".digests").write_text(" ".join(digests))
"""


@pytest.fixture(scope="module")
def login(nodes):
    if "freezer" not in Path("/proc/self/cgroup").read_text():
        pytest.skip("Slurm in a container needs the freezer of cgroups version 1")
    nodes.install_trainer()
    for machine in nodes.all:
        machine.write("/etc/slurm/slurm.conf", Path(__file__).with_name("slurm.conf").read_text())
        machine.write("/etc/slurm/cgroup.conf", "CgroupPlugin=cgroup/v1\n")
        machine.write("/etc/slurm/gres.conf", "Name=gpu File=/dev/gpu[0-7]\n")
    nodes.first.run("systemctl start slurmctld")
    for machine in nodes.all:
        machine.run(SLURMD)
    wait_until(lambda: nodes.first.run("sinfo -ho '%D %T'", check=False).stdout == "2 idle\n", "both nodes")
    return nodes.first


def fetched(output):
    """What each run says that it has fetched, in MiB."""
    units = {"B": 2**-20, "KiB": 2**-10, "MiB": 1}
    return [float(number) * units[unit] for number, unit in re.findall(r"fetched ([\d.]+) (\w+) in", output)]


def assert_nothing_is_left(nodes, user):
    wait_until(lambda: not nodes.first.run("squeue -h").stdout, "the job to end")
    assert [machine.run(f"pgrep -au {user}", check=False).stdout for machine in nodes.all] == ["", ""]


@pytest.mark.parametrize(
    ("user", "layout", "tasks"),
    [("ada", "--ntasks-per-node 1", 2), ("bo", "--ntasks-per-node 8 --gpus-per-task 1", 16)],
)
def test_the_readmes_command_fetches_each_byte_once_a_node_and_keeps_it(login, nodes, store, user, layout, tasks):
    login.write("train.py", TRAIN, user)
    command = lab.commands_in("README.md")
    assert command.endswith("-- torchrun train.py\n")
    done = login.run(
        f"srun --nodes 2 {layout} printenv SLURM_JOB_ID | sort -u; srun --nodes 2 {layout} {command}", user
    )
    job = int(done.stdout.split()[0]) + 1

    saved = [json.loads(store.request("GET", f"/bucket/checkpoints/{job}/{task}")[1]) for task in range(tasks)]
    assert saved == [[host, lab.DIGESTS] for host in ("n1", "n2") for _ in range(tasks // 2)]
    assert done.stderr.count("served 8.0 MiB") == tasks, done.stderr
    assert round(sum(fetched(done.stderr)) / 8) == 2, done.stderr  # The corpus has 8 MiB.
    assert_nothing_is_left(nodes, user)

    again = login.run(f"srun --nodes 2 --ntasks-per-node 1 {command}", user)
    assert len(fetched(again.stderr)) == 2 and max(fetched(again.stderr)) < 0.1, again.stderr


def test_the_example_script_fetches_only_what_each_nodes_ranks_read(login, nodes, store):
    length, batch, steps = 4096, 16, 5
    store.put("public", "counting.npy", np.arange(2000 * length, dtype="<u4").tobytes())
    data = {"paths": [f"{store.endpoint}/public/counting.npy"], "memmap_dtype": "uint32", "pin_memory": False}
    config = {"save_folder": "run", "save_overwrite": True, "global_train_batch_size": batch, "data": data}
    login.write("my-run.yaml", yaml.safe_dump(config | {"model": {"max_sequence_length": length}}), "cy")
    login.write("scripts/train.py", TRAIN_OLMO, "cy")
    script = "/src/service/slurm/train.sbatch my-run.yaml"
    done = login.run(f"STEPS={steps} sbatch --wait --nodes 2 -o out {script}", "cy", check=False)
    assert "Submitted" in done.stdout, done.stderr
    output = (nodes.home / "cy/out").read_text()
    assert done.returncode == 0, output

    rows = [row for file in (nodes.home / "cy").glob("rank-*.json") for row in json.loads(file.read_text())]
    assert len({row[0] for row in rows}) == len(rows) == steps * batch
    assert all(row == list(range(row[0], row[0] + length)) for row in rows)
    own_pages = steps * batch // 2
    assert [own_pages <= size * 64 <= own_pages + 2 for size in fetched(output)] == [True, True], output
    assert_nothing_is_left(nodes, "cy")


def test_the_end_of_the_job_that_started_the_daemon_breaks_no_read_of_another_job(login, nodes):
    login.write("read.py", READ_UNTIL_TOLD, "ada")
    home, jobs = nodes.home / "ada", {}
    for name in ("first", "second"):
        step = f"srun rangefetch run --data s3://bucket/tokens/ -- python read.py {lab.FIRST} {name}"
        jobs[name] = login.run(f"sbatch --parsable -w n1 -o {name}.out --wrap '{step}'", "ada").stdout.strip()
        wait_until((home / f"{name}.reading").exists, f"the {name} job to read")
    (home / "first.end").touch()
    wait_until(lambda: jobs["first"] not in login.run("squeue -ho %i").stdout.split(), "the first job to end")
    (home / "second.reading").unlink()
    wait_until((home / "second.reading").exists, "the second job to go on")
    (home / "second.end").touch()
    assert_nothing_is_left(nodes, "ada")
    assert "1 daemon restart" in (home / "second.out").read_text()
    assert (home / "second.digests").read_text() == lab.DIGESTS[lab.FIRST]


def test_a_cancelled_job_can_still_read_its_mount_to_save_and_leaves_nothing(login, nodes):
    login.write("wait.py", WAIT_FOR_A_SIGNAL, "cy")
    step = f"srun rangefetch run --mount s3://bucket/tokens/=data -- python wait.py data/{lab.FIRST}"
    job = login.run(f"sbatch --parsable --nodes 1 --wrap '{step}'", "cy").stdout
    wait_until((nodes.home / "cy/started").exists, "the job to start")
    login.run(f"scancel {job}", "cy")
    assert_nothing_is_left(nodes, "cy")
    assert (nodes.home / "cy/saved").read_text() == lab.DIGESTS[lab.FIRST]
    assert "/home/cy/data" not in login.run("srun --nodes 2 cat /proc/mounts", "cy").stdout
