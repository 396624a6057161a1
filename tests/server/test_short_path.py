"""How much of the package a later cold read touches. `pytest -s` prints the files."""

from tests.support.read_path import FULL, STORED, cold_read_files, describe


def test_a_later_cold_read_runs_code_in_few_files():
    files = cold_read_files()
    print(describe(files))
    assert "cache/files.py" in files[STORED], "the disk's threads are not counted"
    assert "origin/http/connection.py" in files[FULL]
    assert len(files[FULL]) <= 30 and len(files[STORED]) <= 30
