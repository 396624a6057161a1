"""What stands between a node and its parents: the shipped router, and a relay that can spoil the hop."""

import csv
import socket
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from tests.support.environment import REPOSITORY
from tests.support.ports import bind
from tests.support.programs import require
from tests.support.waiting import wait_until

CONFIG = REPOSITORY / "service/router/haproxy.cfg"


class Router:
    """HAProxy with the shipped config, and a site file for these loopback ports."""

    def __init__(self, ports, bind_options="", server_options=""):
        program = require("haproxy")
        self._folder = tempfile.TemporaryDirectory(prefix="rf-", dir="/tmp")
        folder = Path(self._folder.name)
        self._stats, self._log = str(folder / "stats.sock"), folder / "log"
        with bind() as listener, self._log.open("wb") as log:
            listener.listen(1024)
            self.port = listener.getsockname()[1]
            lines = ["global", f"stats socket {self._stats}", "maxconn 200", "listen parents"]
            lines.append(f"bind fd@{listener.fileno()} {bind_options}")
            for number, port in enumerate(ports):
                lines.append(f"server parent-{number} 127.0.0.1:{port} id {number + 1} {server_options}")
            (folder / "parents.cfg").write_text("\n".join([*lines, ""]))
            command = [program, "-db", "-f", CONFIG, "-f", folder / "parents.cfg"]
            self._process = subprocess.Popen(command, stdout=log, stderr=log, pass_fds=[listener.fileno()])
        self.base = f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return self._log.read_text()

    def parents(self):
        """HAProxy's figures for each parent."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self._stats)
            connection.sendall(b"show stat\n")
            with connection.makefile() as lines:
                return [row for row in csv.DictReader(lines) if row["svname"].startswith("parent-")]

    def alive(self):
        return [row["status"].startswith("UP") for row in self.parents()]

    def _is_ready(self):
        assert self._process.poll() is None, self.log
        with suppress(OSError):
            return self.parents()

    def __enter__(self):
        try:
            wait_until(self._is_ready, "the router to start")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()


class Relay:
    """Forwards TCP to a port. Each piece of a reply goes through `spoil(piece, bytes since the request)`."""

    def __init__(self, target):
        self.spoil = lambda piece, before: piece
        self._target = target
        self._listener = bind()
        self._listener.listen(128)
        self._open = [self._listener]
        self.port = self._listener.getsockname()[1]
        self.base = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far, replied = self._listener.accept()[0], socket.socket(), [0]
                self._open += [near, far]
                far.connect(("127.0.0.1", self._target))
                for ends in ((near, far, False), (far, near, True)):
                    threading.Thread(target=self._pump, args=(*ends, replied), daemon=True).start()

    def _pump(self, source, sink, is_reply, replied):
        with suppress(OSError):
            while piece := source.recv(1 << 16):
                before, replied[0] = replied[0], replied[0] + len(piece) if is_reply else 0
                sink.sendall(self.spoil(piece, before) if is_reply else piece)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def cut(self):
        """Drops every connection, and refuses new ones."""
        for one in self._open:
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cut()
        for one in self._open:
            one.close()
