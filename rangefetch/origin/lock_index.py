"""The files of the daemon's lock, found by any spelling of their URLs or of a folder above them. No I/O.

Only folders are resolved, so a lock of a million files is indexed in about a second.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from rangefetch import schemes, urls
from rangefetch.origin import places
from rangefetch.origin.backend import ListedObject
from rangefetch.origin.backends import Backends
from rangefetch.origin.http.responses import http_time
from rangefetch.origin.target import Replica, Target
from rangefetch.origin.version import Validator
from rangefetch.protocol.lock import LockedFile


class _Folder(NamedTuple):
    url: str
    endpoint: str
    files: dict[str, LockedFile]
    """By decoded name."""


class _Listing(Sequence[ListedObject]):
    """Makes each entry when it is asked for, since a page needs only a few of a million."""

    def __init__(self, files: dict[str, LockedFile]) -> None:
        self._files, self._keys = files, sorted(files)

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, number: int) -> ListedObject:  # type: ignore[override]
        file = self._files[key := self._keys[number]]
        validator = Validator(file.etag, file.modified, file.identity)
        return ListedObject(key, file.size, http_time(file.modified) or 0.0, validator)


class LockIndex:
    def __init__(self, files: Iterable[LockedFile], resolve: Callable[[str], Target], backends: Backends) -> None:
        self._backends = backends
        by_url = defaultdict[str, dict[str, LockedFile]](dict)
        for file in files:
            url, name = _split(file.url)
            by_url[url][name] = file
        self._folders = defaultdict[str, list[_Folder]](list)
        """By place."""
        for url, named in by_url.items():
            target = resolve(url)
            for place in self._places(target.replicas, places.HUB_REVISION):
                self._folders[place].append(_Folder(target.url, target.endpoint, named))
        self._folders_at = lru_cache(maxsize=1024)(self._find_folders)
        self.listing = lru_cache(maxsize=16)(self._listing)

    def _places(self, folders: Sequence[Replica], revision: re.Pattern[str]) -> Iterator[str]:
        for folder in folders:
            yield from places.of_folder(folder, self._backends.of(folder.url).endpoint(folder.site), revision)

    def _find_folders(self, folders: tuple[Replica, ...]) -> list[_Folder]:
        return [found for place in self._places(folders, places.HUB_COMMIT) for found in self._folders.get(place, ())]

    def find(self, replicas: Sequence[Replica], endpoint: str) -> LockedFile | None:
        """The version that the object with these replicas must have, if the lock has the object."""
        url, name = _split(replicas[0].url)
        folders = self._folders_at(tuple(Replica(_split(replica.url)[0], replica.site) for replica in replicas))
        holders = [folder for folder in folders if name in folder.files]
        if own := next((folder for folder in holders if (folder.url, folder.endpoint) == (url, endpoint)), None):
            return own.files[name]
        if not holders:
            if "+" not in replicas[0].url or schemes.of(url).literal:
                return None
            # S3 reads a plus in a web address as a space, and its console writes spaces that way.
            return self.find([Replica(replicas[0].url.replace("+", "%20"), replicas[0].site)], endpoint)
        files = [folder.files[name] for folder in holders]
        file = next((file for file in files if f"/resolve/{file.revision}/" in url), files[0])
        # A mirror has other revisions, and whoever names a commit must not be given the bytes of another commit.
        return replace(file, revision="")

    def _listing(self, folders: tuple[Replica, ...]) -> Sequence[ListedObject]:
        """The locked files at any depth below a folder, sorted, with keys that are relative to the folder."""
        files: dict[str, LockedFile] = {}
        for start in reversed(list(self._places(folders, places.HUB_COMMIT))):  # The most exact place wins.
            for place in filter(lambda place: place.startswith(start), self._folders):
                for folder in self._folders[place]:
                    files |= {place[len(start) :] + name: file for name, file in folder.files.items()}
        return _Listing(files)


def _split(url: str) -> tuple[str, str]:
    """The folder's URL, with its slash and no query, and the file's decoded name."""
    if schemes.of(url).literal:
        folder, _, name = url.rpartition("/")
        return f"{folder}/", name
    folder, _, name = url.partition("?")[0].rpartition("/")
    inner, slash, name = unquote(name).rpartition("/")  # GCS's addresses encode the slashes of a key.
    return f"{folder}/{urls.encode(inner + slash) if slash else ''}", name
