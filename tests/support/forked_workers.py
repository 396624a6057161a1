"""A pytest plugin that makes xdist's workers forks of one process, which has already imported every test file.

Importing takes seconds, and is then done once for all workers. They also share one fork server: see `forks`.
"""

import io
import os
import subprocess
import sys
from contextlib import redirect_stdout

import pytest
from execnet import gateway_base, gateway_io

from tests.support import fork_server, forks


def pytest_xdist_setupnodes(config):
    ignored = [f"--ignore={path}" for path in config.getoption("ignore") or ()]
    server = forks.Server(dict(os.environ), [__name__, *config.args, *ignored])

    def connect(self, command, execmodel):
        streams = subprocess.PIPE, subprocess.PIPE, None
        self.popen = forks.Fork(command, dict(os.environ), streams, server)
        gateway_base.Popen2IO.__init__(self, self.popen.stdin, self.popen.stdout, execmodel)

    patch = pytest.MonkeyPatch()
    patch.setattr(gateway_io.Popen2IOMaster, "__init__", connect)
    config.add_cleanup(patch.undo)
    config.add_cleanup(server.close)


def _become_worker(streams, arguments, env, cwd, new_session):
    fork_server.settle(streams, env, cwd, new_session)
    exec(arguments[-1], {"__name__": "__main__"})


if __name__ == "__main__":
    shared = forks.share()
    with redirect_stdout(io.StringIO()):  # A file that cannot be imported fails again in the workers, which report it.
        pytest.main(["--collect-only", "-qq", "--capture=no", "-p", "no:cacheprovider", *sys.argv[1:]])
    fork_server.import_everything()
    fork_server.serve(_become_worker)
    shared.close()
    os._exit(0)
