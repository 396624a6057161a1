"""Everything in `surface.txt` still exists. See `surface` for how to add to the list."""

import pytest

from tests.release import surface


def test_the_list_is_sorted_and_has_no_repeats():
    assert surface.listed() == sorted(set(surface.listed()))


def test_nothing_on_the_list_is_gone(short_path):
    lines, failures = surface.collect(short_path)
    gone = [f"gone: {line}" for line in surface.listed() if line not in lines]
    if gone or failures:
        pytest.fail("\n".join([*gone, *failures]), pytrace=False)
