"""The demo shows what it says."""

import subprocess
import sys

from tests.support.environment import REPOSITORY


def test_the_direct_loader_crashes_and_the_three_epochs_through_the_daemon_are_exact():
    result = subprocess.run([sys.executable, REPOSITORY / "examples/demo.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "expected 16384 bytes, got 7170" in result.stdout
    assert result.stdout.count("All 512 samples are exact") == 3
    assert "rangefetch_cache_corruptions_total 0" not in result.stdout
