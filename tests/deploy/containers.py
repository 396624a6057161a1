"""podman, with the images that `tests/deploy/install` has built."""

import os
from pathlib import Path

import pytest

from tests.deploy import lab

PODMAN = Path(__file__).with_name("podman")
SAFE = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}


def podman(*words, **options):
    return lab.run(PODMAN, *words, env={"PATH": os.defpath + ":/usr/sbin"}, **options)


def variables(values):
    return [f"--env={name}={value}" for name, value in (SAFE | values).items()]


def require_podman():
    if (done := podman("run", "--rm", "--pull=never", "base", "true", check=False)).returncode:
        pytest.skip(f"podman cannot run a container here: {done.stderr}")


def remove_all():
    """The store of images is the tests' own, so all of these are theirs."""
    podman("rm", "--all", "--force", "--volumes", "--time", "0")
    podman("volume", "prune", "--force")
    podman("network", "prune", "--force")
