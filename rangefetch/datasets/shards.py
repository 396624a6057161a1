"""From what a dataset is given to the URLs of its shards."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterable
from typing import NamedTuple

from rangefetch.client.client import Client
from rangefetch.corpus import globs, locations, locks
from rangefetch.corpus.builder import require_room
from rangefetch.corpus.store import Store
from rangefetch.errors import Invalid
from rangefetch.parsers import braces
from rangefetch.protocol import lock
from rangefetch.protocol.lock import LockedFile
from rangefetch.urls import WEB, normalize, redact

_NO_SHARD = re.compile(r"\.(md|txt|json|ya?ml|csv|idx|py)$|^[A-Z_][A-Z0-9_]*$|^\.")
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zstd?|lz4|br|zip)$")

Shards = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class ShardList(NamedTuple):
    urls: list[str]
    locked: dict[str, LockedFile]


def expand_shards(shards: Shards, client: Client, endings: tuple[str, ...]) -> ShardList:
    """Of the files under a prefix, only those with these `endings` are shards."""
    found, store = ShardList([], {}), Store(lambda: contextlib.nullcontext(client))
    for given in [shards] if isinstance(shards, str) or not isinstance(shards, Iterable) else shards:
        name = os.fspath(given) if isinstance(given, os.PathLike) else given
        if not isinstance(name, str):
            raise Invalid(f"a shard is given by its URL, as a string, not as {type(given).__name__}")
        if _is_lock(name := name.strip()):
            files = locks.read(store, locations.locate(name))
            found.urls.extend(_only_shards(files, endings))
            found.locked.update({file.url: file for file in files})
        elif name:
            literal = locations.is_remote(name) and globs.has_literal_braces(name, store)
            for url in [name] if literal else braces.expand(name, braces.MAX_NAMES - len(found.urls)):
                found.urls.extend(_members(normalize(url), store, endings))
        require_room(len(found.urls))
    if not found.urls:
        raise Invalid("a dataset needs at least one shard, and the list is empty")
    return found


def _only_shards(files: list[LockedFile], endings: tuple[str, ...]) -> list[str]:
    """The lock of a folder has its README too."""
    names = {file.url: file.called.rpartition("/")[2] for file in files}
    wanted = [url for url in lock.sequence(files) if not _NO_SHARD.search(names[url])]
    others = [url for url in wanted if not names[url].lower().endswith(endings)]
    if 0 < len(others) < len(wanted):
        kinds = " or ".join(endings)
        raise Invalid(f"the lock has {kinds} files, and also {redact(others[0])}. Lock the shards alone, with a glob.")
    return wanted


def _is_lock(name: str) -> bool:
    if locations.base_name(name).endswith(".lock"):
        return True
    with contextlib.suppress(OSError, ValueError):
        if not locations.is_remote(name) and os.path.isfile(name):
            with open(name, "rb") as file:
                return lock.MARK.encode() in file.read(64)
    return False


def _members(url: str, store: Store, endings: tuple[str, ...]) -> list[str]:
    if url.partition("://")[0] in WEB:
        return [url]
    if globs.is_glob(url, "*?[", store):
        if (matching := list(globs.matches(url, store))) or "*" in url:
            return _some(matching, f"no file matches '{redact(url)}'")
    elif locations.is_folder_url(url) and store.can_list(url):
        files = list(store.data_files(url))
        wanted = [file for file in files if file.lower().endswith(endings)]
        if wanted and (packed := _only_compressed(files, endings)):
            warnings.warn(
                f"the dataset leaves out {len(packed):,} compressed files, such as {redact(packed[0])}. "
                "Decompress them, or name the shards with a glob.",
                stacklevel=1,
            )
        return _some(wanted, f"there is no {' or '.join(endings)} file under '{redact(url)}'")
    return [url]


def _only_compressed(files: list[str], endings: tuple[str, ...]) -> list[str]:
    """The shards that have no uncompressed form beside them."""
    names = {file.lower(): file for file in files}
    plain = {name: _COMPRESSED.sub("", name.replace(".tgz", ".tar.gz")) for name in names}
    return [names[name] for name, twin in plain.items() if twin.endswith(endings) and twin not in names]


def _some(urls: list[str], otherwise: str) -> list[str]:
    if not urls:
        raise Invalid(otherwise)
    return urls
