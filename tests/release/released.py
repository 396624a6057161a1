"""The released package and its stored data, unpacked from `fixtures/`. The package runs only in other processes."""

import os
import pickle
import sys
import tarfile
import textwrap
from decimal import Decimal
from pathlib import Path

from tests.support import forks
from tests.support.daemon import Daemon

PACKAGE = Path(__file__).parent / "fixtures/package.tar.xz"
STORED = Path(__file__).parent / "fixtures/stored.tar.xz"

_IMPORT = """
import sys
sys.path.insert(0, {folder!r})
import rangefetch
assert rangefetch.__file__.startswith({folder!r}), rangefetch.__file__
"""
_COMMAND = "from rangefetch.cli.main import main; main()"
_SCRIPT = """
import pickle
globals().update(pickle.load(sys.stdin.buffer))
with rangefetch.Client() as client:
{script}
files = [module.__file__ for name, module in sys.modules.items() if name.partition(".")[0] == "rangefetch"]
pickle.dump((result, files), sys.stdout.buffer)
"""


def unpack(archive, folder):
    """Holes stay holes. Times keep their nanoseconds, in which `get` marks a finished file."""
    with tarfile.open(archive) as packed:
        packed.extractall(folder, filter="data")
        for member in packed:
            if exact := member.pax_headers.get("mtime"):
                os.utime(folder / member.name, ns=(int(Decimal(exact) * 10**9),) * 2)
    return folder


class Release:
    def __init__(self, folder):
        self._folder = unpack(PACKAGE, folder)
        self._import = _IMPORT.format(folder=str(folder))

    def daemon(self, *flags, **options):
        """Not yet started. Its `cli` method runs today's command: use `Release.cli` for the released one."""
        return Daemon(*flags, launcher=["-c", self._import + _COMMAND], **options)

    def cli(self, daemon, *arguments, status=0):
        """The standard output of the released `rangefetch ARGUMENTS`."""
        return self._python(daemon, _COMMAND, arguments, b"", status).decode()

    def run(self, daemon, script, **values):
        """What `script` leaves in `result`. It has `rangefetch`, `pickle`, a `client` of the daemon, and `values`."""
        code = _SCRIPT.format(script=textwrap.indent(textwrap.dedent(script), "    "))
        result, files = pickle.loads(self._python(daemon, code, (), pickle.dumps(values), 0))
        assert files and all(Path(file).is_relative_to(self._folder) for file in files), files
        return result

    def _python(self, daemon, code, arguments, given, status):
        done = forks.run([sys.executable, "-c", self._import + code, *arguments], env=daemon.environment, input=given)
        assert done.returncode == status, done.stderr.decode()
        return done.stdout
