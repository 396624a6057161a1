"""docker-compose.yml: parsed by Compose, and its commands run as plain processes."""

import grp
import json
import os
import re
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import ExitStack

import pytest
import yaml

from tests.support import s3
from tests.support.daemon import Daemon
from tests.support.environment import REPOSITORY, clean_environment
from tests.support.ports import bind
from tests.support.programs import require
from tests.support.waiting import wait_until

DOCKERFILE = (REPOSITORY / "service/Dockerfile").read_text()


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    command = [
        require("docker-compose"),
        "--env-file",
        os.devnull,
        "--profile",
        "demo",
        "config",
        "--format",
        "json",
    ]
    environment = {"HOME": str(tmp_path_factory.mktemp("home")), "PATH": os.defpath, "RANGEFETCH_TOKEN": "sesame"}
    result = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def mounts(service):
    return {volume["target"]: volume["source"] for volume in service.get("volumes", ())}


def test_ports_are_published_on_loopback_only_and_mounted_files_exist(services):
    assert {name for name in services if "profiles" not in services[name]} == {
        "rangefetch",
        "prometheus",
        "grafana",
    }
    assert [port["host_ip"] for service in services.values() for port in service.get("ports", ())] == ["127.0.0.1"] * 3
    for service in services.values():
        assert all(os.path.exists(source) for source in mounts(service).values() if source.startswith("/"))


def test_the_services_name_each_other_rightly(services):
    def load(path):
        return yaml.safe_load((REPOSITORY / "service" / path).read_text())

    (target,) = load("prometheus/prometheus.yml")["scrape_configs"][0]["static_configs"][0]["targets"]
    host, port = target.split(":")
    assert f"--metrics-listen=0.0.0.0:{port}" in services[host]["command"]
    (source,) = load("grafana/provisioning/datasources/prometheus.yml")["datasources"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    (provider,) = load("grafana/provisioning/dashboards/rangefetch.yml")["providers"]
    assert os.listdir(mounts(services["grafana"])[provider["options"]["path"]]) == ["rangefetch.json"]
    socket_folder = re.search(r"RANGEFETCH_SOCKET=(\S+)/", DOCKERFILE)[1]
    assert mounts(services["reader"])[socket_folder] == mounts(services["rangefetch"])[socket_folder]


def test_the_image_is_not_root_and_copies_only_what_the_build_context_has():
    assert re.search(r"^USER [1-9]", DOCKERFILE, re.MULTILINE)
    copied = " ".join(re.findall(r"^COPY ([^-].*) \S+$", DOCKERFILE, re.MULTILINE)).split()
    assert copied == re.findall(r"^!(.*)", (REPOSITORY / ".dockerignore").read_text(), re.MULTILINE)
    assert all((REPOSITORY / name).exists() for name in copied)


def test_the_demo_runs_outside_docker(services, minio, tmp_path):
    with ExitStack() as stack:
        ports = {port: stack.enter_context(bind()).getsockname()[1] for port in ("7460", "7462", "8000")}

        def here(text):
            """The same words, with the containers' addresses on this host's loopback."""
            text = re.sub(r"(?:0\.0\.0\.0|flaky):(\d+)", lambda match: f"127.0.0.1:{ports[match[1]]}", text)
            return text.replace("minio:9000", minio.host)

        def start(name, variables):
            service = services[name]
            _, script = service["entrypoint"]
            command = [sys.executable, mounts(service)[script], *map(here, service["command"])]
            environment = clean_environment(tmp_path, variables)
            process = stack.enter_context(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True))
            stack.callback(process.kill)
            return process.stdout.readline()

        serve, config, *flags = map(here, services["rangefetch"]["command"])
        flags = [flag.replace("--listen=127.0.0.1", "--listen=0.0.0.0") for flag in flags]
        assert serve == "serve"
        with open(mounts(services["rangefetch"])[config.removeprefix("--config=")]) as file:
            settings = here(file.read())
        group = {"RANGEFETCH_GROUP": grp.getgrgid(os.getgid()).gr_name, "RANGEFETCH_TOKEN": "sesame"}
        assert {name for name, value in services["rangefetch"]["environment"].items() if value} == set(group)
        daemon = stack.enter_context(Daemon(*flags, config=settings, env=group))
        assert "faulty" in start("flaky", {})
        keys = {"MINIO_ROOT_USER": s3.ACCESS_KEY, "MINIO_ROOT_PASSWORD": s3.SECRET_KEY}
        assert set(keys) == set(services["reader"]["environment"])
        assert "every byte right" in start("reader", keys | {"RANGEFETCH_SOCKET": daemon.socket})

        # The origin's first fault is its 26th reply, and an epoch can need fewer.
        wait_until(lambda: daemon.metric("rangefetch_origin_failures_total", origin=here("http://flaky:8000")))
        assert daemon.get("/~sesame/minio/tokens.npy", {"Range": "bytes=0-9"}).status == 206
        assert daemon.get("/minio/tokens.npy").status == 401  # Docker's forwarding is root's, for every user.
        assert daemon.get(f"{minio.endpoint}/demo/tokens.npy", {"Authorization": "Bearer sesame"}).status == 403
        assert daemon.cli(*json.loads(re.search(r"HEALTHCHECK .* CMD (.*)", DOCKERFILE)[1])[1:]).returncode == 0
        with urllib.request.urlopen(here("http://0.0.0.0:7462/metrics")) as reply:
            assert b"rangefetch_origin_failures_total{" in reply.read()
        for route in ("minio/tokens.npy", "-/status"):
            with pytest.raises(urllib.error.HTTPError):
                urllib.request.urlopen(here(f"http://0.0.0.0:7462/{route}"))


def test_the_variables_of_every_store_reach_the_daemon(services):
    named = set(re.findall(r"`((?:AZURE|GOOGLE|STORAGE|HF)_[A-Z_]+)", (REPOSITORY / "docs/stores.md").read_text()))
    assert len(named) > 10 and named <= set(services["rangefetch"]["environment"])
