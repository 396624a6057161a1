"""The router's files, as far as they can be checked without `make test-deploy`."""

import re
import subprocess

import pytest
import yaml

from tests.cluster.network import CONFIG
from tests.support.environment import REPOSITORY
from tests.support.programs import require

SERVICE = REPOSITORY / "service"


@pytest.mark.parametrize("folder", ["router", "kubernetes"])
def test_haproxy_accepts_the_site_file(folder):
    command = [require("haproxy"), "-c", "-f", CONFIG, "-f", SERVICE / folder / "parents.cfg"]
    done = subprocess.run(command, env={"NAMESPACE": "default"}, capture_output=True, text=True)
    assert done.returncode == 0 and "WARNING" not in done.stderr, done.stderr


def test_the_router_lists_every_parent():
    parents = next(yaml.safe_load_all((SERVICE / "kubernetes/parents.yaml").read_text()))
    listed = re.findall(r'server \S+ "([\w-]+\.[\w-]+)\.', (SERVICE / "kubernetes/parents.cfg").read_text())
    name, spec = parents["metadata"]["name"], parents["spec"]
    assert listed == [f"{name}-{number}.{spec['serviceName']}" for number in range(spec["replicas"])]
