"""A Ray cluster of two nodes, in namespaces of its own.

Ray probes the network for its address and for cloud metadata as it starts, and has no switch for all of that.
Here it has only a loopback of its own, and reaches the daemons by their socket files. Its processes end with
the namespace's first, which runs this file: a loop that takes a command on each line and answers on the next.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
ADDRESS = "127.0.0.2:6379"

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_raylet_start_wait_time_s": "120",
}
_SMALL = ["--num-cpus=0", "--num-gpus=0", "--object-store-memory=80000000", "--disable-usage-stats"]


def _serve(folder, *sockets):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", _IFF_UP))
    os.environ.update(_SETTINGS, RAY_TMPDIR=folder, HOME=folder)
    roles = (["--head", "--port=6379", "--include-dashboard=false"], [f"--address={ADDRESS}"])
    for number, (role, path) in enumerate(zip(roles, sockets, strict=True)):
        ports = [f"--min-worker-port={11000 + 100 * number}", f"--max-worker-port={11099 + 100 * number}"]
        command = [Path(sys.executable).with_name("ray"), "start", *role, *_SMALL, *ports]
        command.append(f"--node-ip-address=127.0.0.{2 + number}")
        environment = os.environ | {"RANGEFETCH_SOCKET": path}
        subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, stdout=sys.stderr, check=True)
    for line in sys.stdin:
        arguments, given = json.loads(line)
        command = [sys.executable, "-m", "rangefetch", *arguments]
        done = subprocess.run(command, input=given, capture_output=True, text=True, timeout=200)
        print(json.dumps([done.returncode, done.stdout, done.stderr]), flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
