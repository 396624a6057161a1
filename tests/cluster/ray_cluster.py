"""A Ray cluster of two nodes, in namespaces of its own.

Ray probes the network for its address and for cloud metadata as it starts, and has no switch for all of that.
Here it has only a loopback of its own, and reaches the daemons by their socket files. Its processes end with
the namespace's first, which runs this file: a loop that takes a command on each line and answers on the next.
"""

import fcntl
import json
import multiprocessing
import os
import socket
import struct
import sys
import tempfile
from contextlib import ExitStack

from tests.support.waiting import wait_until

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
_SMALL += ["--include-log-monitor=false"]


def _serve(folder, *sockets):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", _IFF_UP))
    os.environ.update(_SETTINGS, RAY_TMPDIR=folder, HOME=folder)
    roles = (["--head", "--port=6379", "--include-dashboard=false", "--no-monitor"], [f"--address={ADDRESS}"])
    import ray.scripts.scripts  # Once, for all the forks. It reads the settings as it loads.

    for number, (role, path) in enumerate(zip(roles, sockets, strict=True)):
        ports = [f"--min-worker-port={11000 + 100 * number}", f"--max-worker-port={11099 + 100 * number}"]
        arguments = ["start", *role, *_SMALL, *ports, f"--node-ip-address=127.0.0.{2 + number}"]
        status, *said = _fork(ray.scripts.scripts.main, arguments, RANGEFETCH_SOCKET=path)
        assert status == 0, said
    for line in sys.stdin:
        print(json.dumps(_fork(_rangefetch, *json.loads(line))), flush=True)


def _rangefetch():
    from rangefetch.cli import main, progress

    progress.Progress.__init__.__kwdefaults__["interval"] = 0.1  # So that even a short prefetch shows its progress.
    main.main()


def _fork(main, arguments, given="", **variables):
    """The exit status and the two outputs of a command, which starts sooner as a fork than as a new interpreter."""

    def run():
        for number, stream in enumerate(streams):
            os.dup2(stream.fileno(), number)
        os.environ.update(variables)
        sys.stdin, sys.argv = open(0), ["command", *arguments]  # noqa: SIM115
        main()

    with ExitStack() as stack:
        streams = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(3)]
        os.pwrite(streams[0].fileno(), given.encode(), 0)
        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        wait_until(lambda: process.exitcode is not None, arguments[0], timeout=200)
        return process.exitcode, *(os.pread(stream.fileno(), 1 << 20, 0).decode() for stream in streams[1:])


if __name__ == "__main__":
    _serve(*sys.argv[1:])
