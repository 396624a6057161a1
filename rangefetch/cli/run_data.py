"""`rangefetch run --data`: from its arguments to what the run reads."""

import contextlib
import os
from collections.abc import Sequence

from rangefetch import urls
from rangefetch.client.client import Client
from rangefetch.corpus import Store, locations
from rangefetch.errors import Invalid
from rangefetch.protocol import lock
from rangefetch.supervisor.data import Data, is_prefix


def lock_among(arguments: Sequence[str]) -> str | None:
    """The first local lock. The daemon must have it, so it is looked for before the corpus is read."""
    for path in filter(os.path.isfile, arguments):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if f'{{"{lock.MARK}"'.encode() in file.read(64):
                return path
    return None


def prefixes_among(arguments: Sequence[str]) -> Data:
    data = Data()
    for url in map(urls.normalize, filter(is_prefix, arguments)):
        if urls.has_secrets(url):
            raise Invalid(f"--data {urls.redact(url)}: a prefix may not have a password. Put the password in a source")
        data.add_prefix(url)
    return data


def add_corpora(data: Data, arguments: Sequence[str], socket: str, locked: object, **mix: str | None) -> None:
    """Those that are no prefixes are read, through the daemon. `locked` is the path of the run's lock, if any."""
    if not (corpora := [text for text in arguments if not is_prefix(text)]):
        return
    from rangefetch.cli.corpus import not_remote, read_showing_progress  # It loads NumPy.

    with Store(lambda: Client(socket), current=True) as store:
        corpus = read_showing_progress(corpora, store, None, **mix)
    mentions = [one for file in (*corpus.shards, *corpus.indexes) for one in (file, *file.others)]
    if not any(locations.is_remote(one.location) for one in mentions):
        raise Invalid(f"--data: {not_remote(mentions[0], corpus)}")
    for source in {one.source for one in mentions if one.locked and one.source}:
        if locations.is_remote(source) or not locked or not os.path.samefile(source, str(locked)):
            raise Invalid(f"--data {locations.show(source)}: a run can have only one lock, which must be a local file")
    data.add_files(one.location for one in mentions)
    data.add_files({one.source for one in mentions if one.source})
