import re

from rangefetch.cli.progress import Activity, Progress
from rangefetch.corpus import Store
from tests.support.waiting import wait_until


def test_without_a_terminal_it_prints_plain_lines_with_rate_and_time_left(capsys):
    with Progress("Getting", 4 << 30, files=40, interval=0.01) as progress:
        progress.advance(1 << 20, files=12, skipped=1023 << 20)
        line = r"^Getting: 12/40 files, 1\.0 GiB of 4\.0 GiB \(25%\), [\d.]+ \w+/s, [\d.]+\w left$"
        wait_until(lambda: re.search(line, capsys.readouterr().err, re.MULTILINE))


def test_skipped_bytes_make_no_rate_and_quick_work_prints_nothing(capsys):
    with Progress("Getting", 2048, interval=3600) as progress:
        progress.advance(skipped=1024)
        assert progress.figures() == "1.0 KiB of 2.0 KiB (50%)"
    assert capsys.readouterr() == ("", "")


def test_work_of_unknown_length_shows_what_it_is_doing(tmp_path):
    for name in "abc":
        (tmp_path / name).touch()
    store = Store(connect=None)
    activity = Activity("Preparing", store.describe)
    assert len(list(store.walk(str(tmp_path)))) == 3
    assert re.fullmatch(r"reading the corpus, 3 files, \d+s", activity.figures())
    store.begin("shuffling")
    assert activity.figures().startswith("shuffling, ")
