"""`python profiled.py SOCKET ARGS` runs `rangefetch ARGS`, and notes the package's files in which any thread runs code.

Each connection to SOCKET receives those files, one on a line, and empties the list.
"""

import socket
import sys
import threading
from pathlib import Path

import rangefetch.server.daemon
from rangefetch.cli.main import main

_PACKAGE = f"{Path(rangefetch.__file__).parent}/"
_seen = set()


def _note(frame, _event, _argument):
    _seen.add(frame.f_code.co_filename)


def _report(listener):
    global _seen
    while True:
        with listener.accept()[0] as connection:
            seen, _seen = _seen, set()
            names = [name.removeprefix(_PACKAGE) for name in list(seen) if name.startswith(_PACKAGE)]
            connection.sendall("\n".join(names).encode())


if __name__ == "__main__":
    server = socket.create_server(sys.argv.pop(1), family=socket.AF_UNIX)
    threading.Thread(target=_report, args=(server,), daemon=True).start()
    threading.setprofile(_note)
    sys.setprofile(_note)
    main()
