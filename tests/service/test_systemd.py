import os
import pwd
import re
import shutil
import subprocess
import sys
import urllib.request

from tests.support.daemon import Daemon
from tests.support.environment import REPOSITORY
from tests.support.ports import bind
from tests.support.programs import require
from tests.support.users import STRANGER, get_as, sockets_of
from tests.support.waiting import wait_until

UNITS = REPOSITORY / "service/systemd"


def test_systemd_has_no_complaint_about_the_units(tmp_path):
    shutil.copytree(UNITS, tmp_path, dirs_exist_ok=True)
    service = tmp_path / "rangefetch.service"
    # It insists that the program exists.
    service.write_text(re.sub(r"/opt/\S+", sys.executable, service.read_text()))
    command = [require("systemd-analyze"), "verify", *tmp_path.iterdir()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "rangefetch" not in result.stdout + result.stderr


def test_the_daemon_serves_on_sockets_that_systemds_own_activator_passes(origin):
    origin.add("a.bin", b"tokens")
    member = next(user for user in pwd.getpwall() if user.pw_uid and user.pw_gid)
    sockets_of(STRANGER)[0].close()  # Only root can give the daemon's files to that user's group.
    assert "Environment=RANGEFETCH_GROUP=" in (UNITS / "rangefetch.service").read_text()
    daemon = Daemon(env={"RANGEFETCH_GROUP": member.pw_gid})
    metrics_name = re.search(r"FileDescriptorName=(.*)", (UNITS / "rangefetch-metrics.socket").read_text())[1]
    arguments = re.search(r"ExecStart=\S+ (.*)", (UNITS / "rangefetch.service").read_text())[1].split()
    with bind() as data, bind() as metrics:
        daemon.port, metrics_port = data.getsockname()[1], metrics.getsockname()[1]
        command = [
            require("systemd-socket-activate"),
            *(f"--listen=127.0.0.1:{port}" for port in (metrics_port, daemon.port)),
            f"--listen={daemon.socket}",
            f"--fdname={metrics_name}:rangefetch.socket:rangefetch.socket",
            *(f"--setenv={name}" for name in daemon.environment),
            *(sys.executable, "-m", "rangefetch", *arguments),
        ]
        daemon.process = subprocess.Popen(command, env=daemon.environment)
        try:
            wait_until(daemon._is_ready, "the daemon to start", timeout=120)
            assert daemon.get(origin.url("a.bin")).body == b"tokens"
            statuses = [get_as(uid, daemon.port, origin.url("a.bin")).status for uid in (member.pw_uid, STRANGER)]
            assert (statuses, get_as(STRANGER, metrics_port, "/metrics").status) == ([200, 403], 200)
            assert daemon.base in daemon.status()["listen"]
            with urllib.request.urlopen(f"http://127.0.0.1:{metrics_port}/metrics") as reply:
                assert b"rangefetch_build_info" in reply.read()
            assert daemon.stop() == 0
            assert os.path.exists(daemon.socket)
        finally:
            daemon.close()
