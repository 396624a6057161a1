"""Runs the command line with a disk, locks and a resolver that fail on demand.

    python -P sabotage.py FOLDER serve ...

The orders are JSON in the target of the link FOLDER/orders, so that they change atomically and reading them
needs no descriptor. Each fault that takes effect leaves a file in FOLDER. `Sabotage` is the test's side.

    write, read   {"errno": "EIO", "share": 0.1} or {"delay": 5}; a write can also be {"short": true},
                  and {"from": 16384} or {"below": 16384} spares those at other offsets
    open, flock   {"errno": "EMFILE"}; flock can also be {"ignore": true}
    statvfs       the fields to overwrite
    dns           {"error": "EAI_AGAIN"}, {"hang": true} or {"addresses": [...]}, for the name localhost
"""

import errno
import fcntl
import json
import os
import random
import runpy
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from rangefetch.engine import state


class Sabotage:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self.launcher = ["-P", __file__, self.folder]
        self.heal()

    def order(self, **orders):
        for mark in self.folder.glob("struck-*"):
            mark.rmdir()
        (self.folder / "next").symlink_to(json.dumps(orders))
        (self.folder / "next").replace(self.folder / "orders")

    def heal(self):
        self.order()

    def struck(self, call):
        return (self.folder / f"struck-{call}").exists()


def _install(folder):
    chance = random.Random(0)

    def current(call):
        return json.loads(os.readlink(folder / "orders")).get(call, {})

    def strike(call):
        """Raise or wait as ordered, and return the order for what else it says."""
        order = current(call)
        if not order or chance.random() >= order.get("share", 1):
            return {}
        with suppress(OSError):
            (folder / f"struck-{call}").mkdir()
        until = time.monotonic() + order.get("delay", 3600 if "hang" in order else 0)
        while time.monotonic() < until and current(call) == order:
            time.sleep(0.02)
        if "errno" in order:
            number = getattr(errno, order["errno"])
            raise OSError(number, os.strerror(number))
        return order

    def patch(module, *names):
        def install(replacement):
            for name in filter(lambda name: hasattr(module, name), names):
                real = getattr(module, name)
                setattr(module, name, lambda *args, _real=real, **named: replacement(_real, *args, **named))

        return install

    real_pwrite = os.pwrite

    @patch(os, "pwrite", "pwritev")
    def _(real, descriptor, data, offset, *flags):
        order = current("write")
        if order.get("from", 0) <= offset < order.get("below", sys.maxsize) and strike("write").get("short"):
            data = b"".join(data) if isinstance(data, list | tuple) else bytes(data)
            return real_pwrite(descriptor, data[: len(data) // 2], offset)
        return real(descriptor, data, offset, *flags)

    @patch(os, "pread", "preadv")
    def _(real, descriptor, buffers, offset, *flags):
        if any(flags) and "delay" in current("read"):
            raise BlockingIOError(errno.EAGAIN, "RWF_NOWAIT does not wait for a slow disk")
        strike("read")
        return real(descriptor, buffers, offset, *flags)

    @patch(os, "open")
    def _(real, path, *args, **named):
        if os.fsdecode(path).endswith(".seg"):
            strike("open")
        return real(path, *args, **named)

    @patch(os, "statvfs", "fstatvfs")
    def _(real, path):
        fields = "bsize frsize blocks bfree bavail files ffree favail flag namemax".split()  # noqa: SIM905
        truth, lies = real(path), strike("statvfs")
        return os.statvfs_result([lies.get(f"f_{name}", getattr(truth, f"f_{name}")) for name in fields])

    @patch(fcntl, "flock")
    def _(real, *args):
        if not strike("flock").get("ignore"):
            real(*args)

    @patch(socket, "getaddrinfo")
    def _(real, host, *args, **named):
        order = strike("dns") if host in ("localhost", b"localhost") else {}
        if "error" in order:
            raise socket.gaierror(getattr(socket, order["error"]), "Temporary failure in name resolution")
        return [found for name in order.get("addresses", [host]) for found in real(name, *args, **named)]


if __name__ == "__main__":
    _install(Path(sys.argv.pop(1)))
    state._CHANGE = state._MINUTE = 0.02  # A test with many replacements would take minutes.
    runpy.run_module("rangefetch", run_name="__main__", alter_sys=True)
