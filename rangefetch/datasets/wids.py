"""For wids: its index read through the daemon, and a hook that hands it only whole, verified shards."""

import fcntl
import os
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import xxhash

from rangefetch import urls
from rangefetch.client import tars
from rangefetch.client.client import Client
from rangefetch.client.indexes import index_of
from rangefetch.corpus import Store, locations
from rangefetch.corpus.text import read_json
from rangefetch.errors import Denied, NotFound
from rangefetch.formats.wids import index as wids

_RECORD = b"rangefetch-wids 1 xxh3-128 "


def load_index(client: Client, url: str) -> tuple[wids.WidsShard, ...]:
    """The shards of a wids index. They are looked for beside it, as wids does, and then under its `base`."""

    def load(reference: str) -> object:
        return read_json(Store(lambda: nullcontext(client)), locations.locate(reference, url))

    data = load(url)
    index = wids.parse_index(data, url, load)
    if index.base is not None:
        try:
            client.size(index.shards[0].url)
        except (NotFound, Denied):  # A bucket that may not be listed answers 403 for a missing key.
            return wids.parse_index(data, url, load, index.base).shards
    return index.shards


class WidsFiles:
    """A `localname=` for `wids.ShardListDataset`.

    wids trusts any file that exists. So each time it opens a shard, this checks the copy in `folder` against
    the sum taken when it was written, and makes a new copy if that fails. A copy appears only once it is
    complete.
    """

    def __init__(self, folder: str | os.PathLike[str], *, client: Client | None = None) -> None:
        self._folder = Path(folder).expanduser().absolute()
        self._client = Client() if client is None else client

    def __call__(self, url: str) -> str:
        url = urls.normalize(url)
        path = self._folder / f"{self._client.version(url)}.tar"
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(path.with_suffix(".sum"), os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as record:
            fcntl.flock(record, fcntl.LOCK_EX)
            try:
                if record.read(len(_RECORD) + 33) != _record_of(path):
                    written = self._copy(url, path)
                    record.seek(0)
                    record.truncate()
                    record.write(written)
            finally:
                with suppress(OSError):  # Closing would not release the lock if another thread had forked.
                    fcntl.flock(record, fcntl.LOCK_UN)
        return str(path)

    def _copy(self, url: str, path: Path) -> bytes:
        unfinished, digest = path.with_suffix(".part"), xxhash.xxh3_128()
        try:
            with unfinished.open("wb") as file:
                for piece in self._client.stream(url, 0, self._client.size(url)):
                    file.write(piece)
                    digest.update(piece)
            tars.report_defect(url, index_of(self._client, self._client.control, url).defect)
            unfinished.replace(path)  # Other workers may have the old file mapped, so it is not overwritten.
        finally:
            unfinished.unlink(missing_ok=True)
        return _RECORD + digest.hexdigest().encode()


def _record_of(path: Path) -> bytes | None:
    digest = xxhash.xxh3_128()
    try:
        with path.open("rb", buffering=0) as file:
            for piece in iter(partial(file.read, 1024 * 1024), b""):
                digest.update(piece)
    except OSError:
        return None
    return _RECORD + digest.hexdigest().encode()
