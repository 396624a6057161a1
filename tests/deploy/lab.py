"""What `tests/deploy/install` and `tests/deploy/run` provide, and the data that the tests read."""

import hashlib
import random
import re
import subprocess

from tests.support.environment import REPOSITORY

INSTALLED = REPOSITORY / ".tools/deploy"
PROGRAMS = INSTALLED / "programs"
ADDRESS = "10.77.0.254"
"""Of the tests themselves, on the bridge `lab`."""
DISK = "/run/disk"

SHARDS = {f"part-{number:03}.npy": random.Random(number).randbytes(2 << 20) for number in range(4)}
DIGESTS = {name: hashlib.sha256(content).hexdigest() for name, content in SHARDS.items()}
FIRST = "part-000.npy"


def run(*command, check=True, timeout=240, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=timeout, **options)
    assert not (check and done.returncode), f"{command} exited with {done.returncode}:\n{done.stdout}\n{done.stderr}"
    return done


def commands_in(page, heading=None):
    """The first block of shell commands on a page, or under one of its headings."""
    text = (REPOSITORY / page).read_text()
    text = text[text.index(f"# {heading}\n") :] if heading else text
    return re.search(r"```sh\n(.*?)```", text, re.DOTALL)[1]
