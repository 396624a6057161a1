"""The units, installed by the manual's commands on a machine that several users share."""

import hashlib
import json
import re
import subprocess

import pytest

from tests.deploy import lab
from tests.support import s3
from tests.support.waiting import wait_until

URL = f"s3://bucket/tokens/{lab.FIRST}"
ENVIRONMENT = "/etc/rangefetch/environment"


@pytest.fixture(scope="module")
def machine(nodes, store):
    """ada and bo are in the daemon's group, and cy is not. The package is installed already."""
    machine, variables = nodes.first, s3.environment(store.endpoint) | {"AWS_EC2_METADATA_DISABLED": "true"}
    variables |= {"NO_GCE_CHECK": "true", "RANGEFETCH_CONFIG": "/etc/rangefetch/config.toml", "RANGEFETCH_WORKERS": 2}
    machine.write(ENVIRONMENT, "".join(f"{name}={value}\n" for name, value in variables.items()))
    machine.write("/etc/rangefetch/config.toml", 'min_free = "1MiB"\n')
    commands = re.sub(r".*pip install.*\n", "", lab.commands_in("docs/deployment.md", "systemd"))
    machine.run(f'cd /src; sudo() {{ "$@"; }}; USER=ada\n{commands}\nusermod -aG rangefetch bo')
    return machine


def status(machine):
    return json.loads(machine.run("rangefetch status --json", "ada").stdout)


def restart(machine, **options):
    return machine.run("systemctl restart rangefetch.service", **options)


def test_systemd_has_no_complaint_about_the_units(machine):
    done = machine.run("systemd-analyze verify --man=no /etc/systemd/system/rangefetch*")
    assert done.stdout + done.stderr == ""


def test_the_daemon_serves_its_group_from_inside_its_sandbox(machine, store):
    assert lab.DIGESTS[lab.FIRST] in machine.run(f"rangefetch cat {URL} | sha256sum", "ada").stdout
    now = status(machine)
    assert (now["socket"], now["workers"], now["cache"]["state"]) == ("/run/rangefetch/daemon.sock", 2, "ok")
    process = machine.run(f"cat /proc/{now['pid']}/status").stdout
    assert {"Seccomp:\t2", "NoNewPrivs:\t1", "CapBnd:\t0000000000000000"} <= set(process.splitlines())

    get = f"curl -so /dev/null -w '%{{http_code}}' localhost:7460/http/{store.host}/public/tokens/{lab.FIRST} || true"
    assert [machine.run(get, user).stdout for user in ("bo", "cy")] == ["200", "403"]
    refused = machine.run("rangefetch status --socket /run/rangefetch/daemon.sock", "cy", check=False)
    assert refused.returncode == 1 and "Traceback" not in refused.stderr


def test_only_its_owner_or_root_ends_a_pin(machine):
    machine.run(f"rangefetch prefetch {URL} --pin mine", "ada")
    for command in ("cache unpin mine", f"prefetch {URL} --pin mine --pin-for 1s"):
        refused = machine.run(f"rangefetch {command}", "bo", check=False)
        assert refused.returncode == 1 and "the pin 'mine' belongs to ada" in refused.stderr
    assert "Kept 1 object" in machine.run("rangefetch cache rm --all", "bo").stdout
    machine.run(f"rangefetch cache unpin mine; rangefetch prefetch {URL} --pin mine", "ada")
    assert "Unpinned" in machine.run("rangefetch cache unpin mine").stdout


def test_a_reload_takes_the_config_file_and_config_shows_that(machine):
    machine.run("echo 'max_size = \"3GiB\"' >>/etc/rangefetch/config.toml; systemctl reload rangefetch")
    assert re.search(r"max_size +the config file +3.0 GiB", machine.run("rangefetch config --running", "bo").stdout)


def test_a_restart_cuts_no_reply_of_a_reader_that_never_retries(machine, store):
    store.put("public", "large", content := lab.SHARDS[lab.FIRST] * 32)
    before = status(machine)["pid"]
    slow = f"curl -s localhost:7460/http/{store.host}/public/large | (head -c 1; read -r _ <&3; cat) 3<&4"
    command = machine.command(f"exec 4<&0; {slow}", "ada")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as reader:
        first = reader.stdout.read(1)
        restart(machine)
        assert status(machine)["pid"] != before and machine.run(f"test -d /proc/{before}")
        rest, _ = reader.communicate(b"\n")
    assert hashlib.sha256(first + rest).digest() == hashlib.sha256(content).digest()
    wait_until(lambda: machine.run(f"test -d /proc/{before}", check=False).returncode, "the old daemon to end")


def test_the_metrics_socket_serves_another_host(machine, nodes):
    machine.run("systemctl enable rangefetch-metrics.socket")
    restart(machine)
    assert "rangefetch_build_info" in nodes.second.run("curl -fs n1:7462/metrics", "cy").stdout
    assert re.search(r"metrics_listen .*:7462", machine.run("rangefetch config --running", "ada").stdout)


def test_a_cache_outside_the_sandbox_is_named_at_the_start_and_works_once_it_is_allowed(machine):
    machine.run("install -d -o rangefetch -g rangefetch -m 750 /scratch/cache")
    machine.run(f"echo RANGEFETCH_CACHE_DIR=/scratch/cache >>{ENVIRONMENT}")
    restart(machine)
    said = machine.run("systemctl show --value --property StatusText rangefetch").stdout
    assert "Nothing new is cached in /scratch/cache" in said and "Read-only" in said and "ReadWritePaths=" in said

    machine.write("/etc/systemd/system/rangefetch.service.d/cache.conf", "[Service]\nReadWritePaths=/scratch/cache\n")
    machine.run("systemctl daemon-reload")
    restart(machine)
    machine.run(f"rangefetch prefetch {URL}", "ada")
    assert list(machine.scratch.rglob("*.seg"))


def test_a_start_with_a_bad_setting_fails_and_the_journal_has_the_cause(machine):
    machine.run(f"echo RANGEFETCH_MAX_SIZE=lots >>{ENVIRONMENT}")
    assert restart(machine, check=False).returncode
    wait_until(lambda: "RANGEFETCH_MAX_SIZE" in machine.run("journalctl -u rangefetch").stdout, "the journal")
    machine.run(f"sed -i /MAX_SIZE/d {ENVIRONMENT}; systemctl reset-failed 'rangefetch*'; systemctl start rangefetch")
    assert status(machine)["cache"]["state"] == "ok"
