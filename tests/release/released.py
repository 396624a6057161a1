"""What each release stored, unpacked from `fixtures/`."""

import os
import tarfile
from decimal import Decimal
from pathlib import Path

RELEASES = ("44302ef", "f3d4c8d")
"""Their commits."""


def archive_of(release):
    return Path(__file__).parent / f"fixtures/{release}.tar.xz"


def unpack(release, folder):
    """Holes stay holes. Times keep their nanoseconds, in which `get` marks a finished file."""
    with tarfile.open(archive_of(release)) as packed:
        packed.extractall(folder, filter="data")
        for member in packed:
            if exact := member.pax_headers.get("mtime"):
                os.utime(folder / member.name, ns=(int(Decimal(exact) * 10**9),) * 2)
    return folder
