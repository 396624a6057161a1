"""Two Debian machines with systemd as PID 1, in containers. They share /home, and each has its own disk at /scratch."""

import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.deploy import lab
from tests.support import s3
from tests.support.environment import REPOSITORY
from tests.support.waiting import wait_until

USERS = {"ada": 2001, "bo": 2002, "cy": 2003}
TRAINER_PACKAGES = REPOSITORY / ".venv-loaders"

_SAFE = ("AWS_EC2_METADATA_DISABLED=true", "NO_GCE_CHECK=true", "HF_HUB_DISABLE_TELEMETRY=1", "WANDB_MODE=disabled")
# nspawn needs a /proc of its own, and cgroups that are only of version 2.
_BOOT = """echo $$ >"$0/cgroup.procs"
    exec unshare --mount --cgroup --pid --fork --mount-proc sh -ec 'umount /sys/fs/cgroup
        mount -t cgroup2 none /sys/fs/cgroup; mkdir -p /run/systemd; mount -t tmpfs none /run/systemd
        SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=1 exec systemd-nspawn "$@"' - "$@"
"""


class Machine:
    def __init__(self, number, folder, stack):
        self.name, self.address = f"n{number}", f"10.77.0.{number}"
        self.scratch = folder / f"scratch-{number}"
        self.scratch.mkdir()
        self.scratch.chmod(0o1777)
        self._group = Path("/sys/fs/cgroup") / f"{folder.name}-{self.name}"
        self._group.mkdir()
        self._connect(stack)
        flags = ["--boot", "--directory", lab.INSTALLED / "node", "--volatile=overlay", "--machine", self.name]
        flags += ["--register=no", "--keep-unit", "--link-journal=no", "--resolv-conf=off", "--console=passive"]
        flags += [f"--network-namespace-path=/run/netns/{self.name}", f"--bind={folder}/home:/home"]
        flags += [f"--bind={self.scratch}:/scratch", f"--bind-ro={lab.PROGRAMS}", f"--bind-ro={TRAINER_PACKAGES}"]
        flags += [f"--bind-ro={REPOSITORY}/service:/src/service"]
        self._log = folder / f"{self.name}.log"
        with self._log.open("wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._process = subprocess.Popen(["sh", "-ec", _BOOT, self._group, *flags], **streams)
        stack.callback(self._stop)

    def _connect(self, stack):
        lab.run("ip", "netns", "add", self.name)
        stack.callback(lab.run, "ip", "netns", "delete", self.name)
        lab.run("ip", "link", "add", self.name, "type", "veth", "peer", "name", "eth0", "netns", self.name)
        stack.callback(lab.run, "ip", "link", "delete", self.name)
        lab.run("ip", "link", "set", self.name, "master", "lab", "up")
        for words in (f"address add {self.address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            lab.run("ip", "-n", self.name, *words.split())

    def wait_until_booted(self):
        def init():
            if self._process.poll() is not None:
                pytest.skip(f"systemd-nspawn cannot boot a container here: {self._log.read_text()}")
            members = self._group / "payload/init.scope/cgroup.procs"
            return members.exists() and members.read_text().split()

        self._init = wait_until(init, f"systemd to start on {self.name}")[0]
        (self._group / "payload/shell").mkdir()
        states = ("running\n", "degraded\n")
        wait_until(lambda: self.run("systemctl is-system-running", check=False).stdout in states, "the boot to end")
        self.run("printf '127.0.0.1 localhost\\n10.77.0.1 n1\\n10.77.0.2 n2\\n' >/etc/hosts")
        self.run("mknod -m 666 /dev/fuse c 10 229")

    def _stop(self):
        (self._group / "cgroup.kill").write_text("1")
        self._process.wait()
        wait_until(lambda: "populated 0" in (self._group / "cgroup.events").read_text(), f"{self.name} to stop")

    def command(self, script, user="root"):
        home = "/root" if user == "root" else f"/home/{user}"
        variables = ["PATH=/usr/local/bin:/usr/sbin:/usr/bin", f"USER={user}", f"HOME={home}", *_SAFE]
        return [
            *("sh", "-ec", 'echo $$ >"$0"; exec "$@"', self._group / "payload/shell/cgroup.procs"),
            *("nsenter", "--all", "--target", self._init, "env", "-i", *variables),
            *("setpriv", "--reuid", user, "--regid", user, "--init-groups", "bash", "-o", "pipefail", "-ec"),
            f"cd; {script}",
        ]

    def run(self, script, user="root", **options):
        return lab.run(*self.command(script, user), **options)

    def write(self, path, text, user="root"):
        self.run(f"mkdir -p $(dirname {path}); cat >{path}", user, input=text)


class Nodes(ExitStack):
    def __init__(self, folder, store):
        """Each user has the store's keys and address where the AWS tools keep them, and no other settings."""
        super().__init__()
        self.home, self._folder = folder / "home", folder
        for user, uid in USERS.items():
            (aws := self.home / user / ".aws").mkdir(parents=True)
            keys = f"aws_access_key_id = {s3.ACCESS_KEY}\naws_secret_access_key = {s3.SECRET_KEY}"
            (aws / "credentials").write_text(f"[default]\n{keys}\n")
            (aws / "config").write_text(f"[default]\nregion = {s3.REGION}\nendpoint_url = {store.endpoint}\n")
            for path in (aws.parent, aws, *aws.iterdir()):
                shutil.chown(path, uid, uid)

    def __enter__(self):
        try:
            self.first, self.second = self.all = [Machine(number, self._folder, self) for number in (1, 2)]
            for machine in self.all:
                machine.wait_until_booted()
        except BaseException:
            self.close()
            raise
        return self

    def install_trainer(self):
        """`python` and `torchrun` then have the loaders' packages, and not rangefetch."""
        (packages,) = TRAINER_PACKAGES.glob("lib/python*/site-packages")
        script = f"""{lab.PROGRAMS}/bin/python -m venv --without-pip /opt/trainer
            echo {packages} >/opt/trainer/{os.path.relpath(packages, TRAINER_PACKAGES)}/loaders.pth
            printf '#!/bin/sh\\nexec /opt/trainer/bin/python "$@"\\n' >/usr/local/bin/python
            printf '#!/bin/sh\\nexec python -m torch.distributed.run "$@"\\n' >/usr/local/bin/torchrun
            chmod +x /usr/local/bin/python /usr/local/bin/torchrun"""
        for machine in self.all:
            machine.run(script)
