"""How much of the package a later cold read touches. `pytest -s` prints the files."""

import os
import tempfile

from tests.support.read_path import FULL, STORED, cold_read_files, describe


def reads_files_without_waiting():
    """Conda's Python cannot, nor can every file system. A read then needs a cursor, which asks for spare memory."""
    with tempfile.TemporaryFile(dir="/tmp", buffering=0) as file:
        file.write(b"x")
        try:
            return os.preadv(file.fileno(), [bytearray(1)], 0, os.RWF_NOWAIT) == 1
        except (AttributeError, OSError):
            return False


def test_a_later_cold_read_runs_code_in_few_files():
    files = cold_read_files()
    print(describe(files))
    assert "cache/files.py" in files[STORED], "the disk's threads are not counted"
    assert "origin/http/connection.py" in files[FULL]
    of_a_cursor = set() if reads_files_without_waiting() else {"engine/cursor.py", "address_space.py"}
    assert len(files[FULL]) <= 30 and len(set(files[STORED]) - of_a_cursor) <= 34
