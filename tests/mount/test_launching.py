"""Mounts as jobs start them: a run for each rank, no right to mount, and what a killed job has left."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.children import is_alive
from tests.support.mount import is_mounted, require_fuse
from tests.support.programs import require, skip_or_fail
from tests.support.waiting import wait_until

# It says that it has begun, waits for its turn, and then reads a file that nobody has read yet.
RANK = 'touch "$1.begun"; until [ -e "$1.go" ]; do sleep 0.05; done; cat "$0/$(basename "$1").bin"'


@pytest.fixture(params=["with the right to mount", "in a user namespace"])
def run(request, daemon, tmp_path):
    require_fuse()
    prefix, environment = [], daemon.environment
    if "namespace" in request.param:
        require("unshare")
        prefix = [shutil.which("unshare"), "--map-user=54321", "--map-group=54321"]
        if subprocess.run([*prefix, "true"], capture_output=True).returncode:
            skip_or_fail("this machine makes no user namespaces")
        (tools := tmp_path / "tools").mkdir()
        for name in ("sh", "cat", "touch", "sleep", "basename", "id"):
            (tools / name).symlink_to(shutil.which(name))
        environment |= {"PATH": str(tools)}

    def run(*lines):
        """The runs that these shell lines start are of one user."""
        command = [*prefix, shutil.which("sh"), "-c", "\n".join(lines), sys.executable]
        return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    run.user = 54321 if prefix else os.geteuid()
    return run


def test_ranks_share_a_mount_that_outlasts_the_one_that_made_it(start_origin, run, tmp_path):
    origin = start_origin({f"{rank}.bin": b"of %d\n" % rank for rank in range(3)})
    start = f"\"$0\" -m rangefetch run '--mount={origin.base}/{{0..2}}.bin=data' -- sh -c '{RANK}' data"
    done = run(
        f"{start} 0 & first=$!",
        "until [ -e 0.begun ]; do sleep 0.05; done",
        f"{start} 1 & second=$!",
        f"{start} 2 &",
        "until [ -e 1.begun -a -e 2.begun ]; do sleep 0.05; done",
        "touch 0.go; wait $first; touch 1.go; wait $second; touch 2.go; wait",
    )
    assert done.stdout == "of 0\nof 1\nof 2\n" and done.stderr.count("shared a mount") == 2, done.stderr
    assert "restarted" not in done.stderr and not is_mounted(tmp_path / "data") and not os.listdir(tmp_path / "data")


@pytest.mark.parametrize("other", ["SLURM_JOB_ID=2 SLURM_STEP_ID=0", "SLURM_JOB_ID=1 SLURM_STEP_ID=1"])
def test_no_run_relies_on_a_mount_that_would_end_with_another_slurm_step(start_origin, run, other):
    origin = start_origin({f"{rank}.bin": b"of %d\n" % rank for rank in range(2)})
    start = f"\"$0\" -m rangefetch run '--mount={origin.base}/{{0..1}}.bin=data' -- sh -c '{RANK}' data"
    done = run(
        f"SLURM_JOB_ID=1 SLURM_STEP_ID=0 {start} 0 &",
        "until [ -e 0.begun ]; do sleep 0.05; done",
        f"touch 1.go; {other} {start} 1; touch 0.go; wait",
    )
    has_its_own_namespace = run.user != os.geteuid()
    assert done.stdout == ("of 1\nof 0\n" if has_its_own_namespace else "of 0\n"), done.stderr
    assert ("another Slurm job" in done.stderr) != has_its_own_namespace and "shared a mount" not in done.stderr


def test_a_command_sees_all_its_mounts_as_its_own_user(start_origin, run):
    origin = start_origin({"a.bin": b"a", "b.bin": b"b"})
    mounts = f"--mount={origin.url('a.bin')}=one --mount={origin.url('b.bin')}=two"
    done = run(f"\"$0\" -m rangefetch run {mounts} -- sh -c 'cat one/a.bin two/b.bin; id -u'")
    assert (done.returncode, done.stdout) == (0, f"ab{run.user}\n"), done.stderr


def test_ranks_that_start_at_once_all_get_the_mount(start_origin, daemon, tmp_path):
    require_fuse()
    given = f"--mount={start_origin({'a.bin': b'a'}).url('a.bin')}={tmp_path}/data"
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda _: daemon.cli("run", given, "--", "cat", f"{tmp_path}/data/a.bin"), range(4)))
    assert [done.stdout for done in runs] == ["a"] * 4 and not is_mounted(tmp_path / "data"), runs


@pytest.mark.parametrize("killed", ["all", "all but the servers"])
def test_a_mount_that_a_killed_job_has_left_does_not_break_the_next(start_origin, daemon, mount, killed):
    origin = start_origin({"a.bin": b"a", "b.bin": b"b"})
    left = mount(daemon, origin.url("a.bin"))
    wait_until(left.servers, "its server")
    servers = left.servers()
    left.stop(signal.SIGKILL) if killed == "all" else (left.process.kill(), left.process.wait())
    done = daemon.cli("run", f"--mount={origin.url('b.bin')}={left.folder}", "--", "cat", str(left.folder / "b.bin"))
    assert (done.returncode, done.stdout) == (0, "b") and not is_mounted(left.folder), done.stderr
    wait_until(lambda: not any(map(is_alive, servers)), "the abandoned server to end")
