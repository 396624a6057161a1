"""The image that service/Dockerfile builds, alone and under docker-compose.yml."""

import json
import os
import re
import subprocess
import urllib.error
import urllib.request

import pytest
import yaml

from rangefetch import release
from tests.deploy import lab
from tests.deploy.containers import PODMAN, SAFE, variables
from tests.support.environment import REPOSITORY
from tests.support.waiting import wait_until

URL = f"s3://bucket/tokens/{lab.FIRST}"
READ = f"""import hashlib, rangefetch
with rangefetch.Client() as client:
    print(*(hashlib.sha256(client.read('{URL}', 0, 2 << 20)).hexdigest() for _ in range(2)))"""


def test_every_package_in_it_has_its_pinned_version(podman):
    freeze = ("--python", "/opt/rangefetch/bin/python", "freeze", "--exclude", "rangefetch")
    installed = set(podman("run", "--rm", "--entrypoint", "pip", "rangefetch", *freeze).stdout.split())
    pinned = {line.partition(";")[0] for line in (REPOSITORY / "constraints.txt").read_text().splitlines()}
    assert len(installed) > 40 and installed <= pinned
    assert release.VERSION in podman("run", "--rm", "rangefetch", "--version").stdout


def test_it_mounts_as_its_own_user(podman, store):
    rights = ("--device", "/dev/fuse", "--cap-add", "SYS_ADMIN", *variables(store.aws_environment))
    run = (
        "run",
        "--mount",
        "s3://bucket/tokens/=/tmp/data",
        "--",
        "sh",
        "-c",
        f"id -u; sha256sum /tmp/data/{lab.FIRST}",
    )
    assert podman("run", "--rm", *rights, "rangefetch", *run).stdout.split()[:2] == ["7460", lab.DIGESTS[lab.FIRST]]


@pytest.fixture
def compose(podman, folder):
    """Only the daemon's service, since the others need images. Its limits cannot be above this machine's."""
    daemon = {"image": "localhost/rangefetch", "ulimits": {"nofile": 16384, "nproc": 4096}}
    daemon["environment"] = SAFE | {"RANGEFETCH_MIN_FREE": "0"}  # podman's volumes are not on the lab's disk.
    (override := folder / "override.yml").write_text(yaml.safe_dump({"services": {"rangefetch": daemon}}))
    environment = {"DOCKER_HOST": f"unix://{folder}/podman.sock", "HOME": folder, "PATH": os.defpath + ":/usr/sbin"}
    files = ("--env-file", os.devnull, "-f", REPOSITORY / "docker-compose.yml", "-f", override)
    command = [PODMAN, "system", "service", "--time", "0", environment["DOCKER_HOST"]]
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as service:
        try:
            wait_until((folder / "podman.sock").exists, "podman's socket")
            yield lambda *words, env: lab.run(
                lab.PROGRAMS / "bin/docker-compose", *files, *words, env=environment | env
            )
        finally:
            service.terminate()


def test_compose_serves_the_token_on_its_port_and_the_manuals_training_container_on_its_socket(compose, podman, store):
    settings = {"RANGEFETCH_TOKEN": "sesame", "RANGEFETCH_ALLOW": "s3://bucket/tokens/"} | store.aws_environment
    compose("up", "--detach", "--no-build", "--pull", "never", "rangefetch", env=settings)
    name = "rangefetch-rangefetch-1"
    wait_until(lambda: not podman("healthcheck", "run", name, check=False).returncode, "the health check to pass")

    (flags,) = re.findall(
        r"docker run (.*) my-training-image", (REPOSITORY / "docs/deployment.md").read_text(), re.DOTALL
    )
    trainer = (*flags.replace("\\\n", "").split(), "--user", "1000:1000", "--entrypoint", "python", "rangefetch")
    assert podman("run", "--rm", *trainer, "-c", READ).stdout.split() == [lab.DIGESTS[lab.FIRST]] * 2
    assert json.loads(podman("exec", name, "rangefetch", "status", "--json").stdout)["served_bytes"]["direct"]

    with urllib.request.urlopen(f"http://127.0.0.1:7460/~sesame/s3/bucket/tokens/{lab.FIRST}") as reply:
        assert reply.read() == lab.SHARDS[lab.FIRST]
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"http://127.0.0.1:7460/s3/bucket/tokens/{lab.FIRST}")
