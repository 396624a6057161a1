import contextlib

import pytest

from rangefetch.corpus import Store, read_corpus
from rangefetch.formats.table import FORMATS


def _no_daemon():
    raise AssertionError("this needs no daemon")


@pytest.fixture
def read(tmp_path, monkeypatch):
    """`read(*arguments, **options)` in an empty folder, with no daemon to ask."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, **options: read_corpus(
        [str(one) for one in arguments], Store(_no_daemon), FORMATS, **options
    )


@pytest.fixture
def read_through():
    """`read_through(daemon, *arguments, **options)`"""

    def read(daemon, *arguments, **options):
        return read_corpus(arguments, Store(lambda: contextlib.nullcontext(daemon.client())), FORMATS, **options)

    return read
