"""A process's children. Linux only."""

import contextlib
from pathlib import Path


def _state_and_parent(pid):
    with contextlib.suppress(OSError):
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
        return state, int(parent)
    return "Z", 0


def is_alive(pid):
    return _state_and_parent(pid)[0] not in "ZX"


def children_of(pid):
    pids = (int(path.name) for path in Path("/proc").iterdir() if path.name.isdigit())
    return [each for each in pids if _state_and_parent(each)[1] == pid and is_alive(each)]
